// Scalar types, for the host compiler and for NVRTC. Nothing in common/ includes a system header.
#pragma once

#ifdef __CUDACC__
#define KERNEL_INLINE static __device__ __forceinline__
#define MEMBER_INLINE __device__ __forceinline__
#define LAMBDA_INLINE
#define FLOAT_INFINITY __int_as_float(0x7f800000)
#define UNROLL _Pragma("unroll")
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
#define MEMBER_INLINE __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define FLOAT_INFINITY __builtin_inff()
#define UNROLL _Pragma("GCC unroll 16")
#endif

using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imag;
};
using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

template <class Real>
KERNEL_INLINE Complex<Real> operator+(Complex<Real> a, Complex<Real> b) {
  return {a.real + b.real, a.imag + b.imag};
}

template <class Real>
KERNEL_INLINE Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

template <class Real>
KERNEL_INLINE Complex<Real> operator/(Complex<Real> a, Real b) {
  return {a.real / b, a.imag / b};
}

template <class T>
struct Traits {
  using Acc = T;
  using Real = T;
};
template <>
struct Traits<Half> : Traits<float> {};
template <>
struct Traits<BFloat16> : Traits<float> {};
template <class Component>
struct Traits<Complex<Component>> {
  using Acc = Complex<Component>;
  using Real = Component;
};

// The accumulator type for T.
template <class T>
using Acc = typename Traits<T>::Acc;
template <class T>
using Real = typename Traits<T>::Real;

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;
template <class T>
inline constexpr bool is_complex = !is_same<Acc<T>, Real<T>>;

// Each device defines these conversions.
template <class T>
KERNEL_INLINE Acc<T> widen(T x);
template <class T>
KERNEL_INLINE T narrow(Acc<T> x);

template <class T>
KERNEL_INLINE T minimum(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KERNEL_INLINE T maximum(T a, T b) {
  return a < b ? b : a;
}

KERNEL_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Rounds a float's bits to nearest even, leaving the bfloat16 in the upper half. Accepts SIMD vectors.
template <class Bits>
KERNEL_INLINE Bits round_to_bfloat16(Bits bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? Bits{} + 0x7fc00000u : bits + 0x7fffu + ((bits >> 16) & 1u);
}
