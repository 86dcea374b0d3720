// Conversions, wide loads and stores, and shuffles for every scalar type. Needs no CUDA header.
#pragma once

#include "common/scalar.h"

constexpr u32 kFullWarpMask = 0xffffffffu;

template <class T>
KERNEL_INLINE Acc<T> widen(T x) {
  if constexpr (is_same<T, Half>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
  } else if constexpr (is_same<T, BFloat16>) {
    return __uint_as_float(u32(x.bits) << 16);
  } else {
    return x;
  }
}

template <class T>
KERNEL_INLINE T narrow(Acc<T> x) {
  if constexpr (is_same<T, Half>) {
    Half rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
    return rounded;
  } else if constexpr (is_same<T, BFloat16>) {
    BFloat16 rounded;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    rounded.bits = round_to_bfloat16(__float_as_uint(x)) >> 16;
#endif
    return rounded;
  } else {
    return x;
  }
}

// Kernels compile with -fmad=false and fuse only here, so that every variant gives the same bits.
template <class A>
KERNEL_INLINE A multiply_add(A a, A b, A sum) {
  if constexpr (is_same<A, float> || is_same<A, double>) {
    return fma(a, b, sum);
  } else {
    return a * b + sum;
  }
}

template <int Bytes>
struct WordType {
  using type = uint4;
};
template <>
struct WordType<8> {
  using type = uint2;
};
template <>
struct WordType<4> {
  using type = u32;
};
template <>
struct WordType<2> {
  using type = unsigned short;
};

// N scalars that are loaded and stored in the widest possible words, and require that alignment.
template <class T, int N>
union Vector {
  using Word = typename WordType<N * sizeof(T)>::type;
  static constexpr int kWords = N * sizeof(T) / sizeof(Word);

  Word words[kWords];
  T items[N];
  u32 pairs[(N * sizeof(T) + 3) / 4];

  __device__ void load(const T* from) {
#pragma unroll
    for (int k = 0; k < kWords; ++k) words[k] = __ldg(reinterpret_cast<const Word*>(from) + k);
  }

  // A streaming store: the kernel does not read its results, so they should not evict source rows from L2.
  __device__ void stream_to(T* to) const {
#pragma unroll
    for (int k = 0; k < kWords; ++k) __stcs(reinterpret_cast<Word*>(to) + k, words[k]);
  }

  __device__ Acc<T> operator[](int k) const {
    if constexpr (is_same<T, BFloat16> && N > 1) {  // one instruction an element
      return __uint_as_float(k % 2 ? pairs[k / 2] & 0xffff0000u : pairs[k / 2] << 16);
    } else {
      return widen(items[k]);
    }
  }
};

// The value of `x` in lane `lane` of this group of Lanes lanes. All lanes of the warp must call this.
template <int Lanes, class A>
KERNEL_INLINE A shuffle_from_lane(A x, int lane) {
  if constexpr (is_complex<A>) {
    return {shuffle_from_lane<Lanes>(x.real, lane), shuffle_from_lane<Lanes>(x.imag, lane)};
  } else {
    return Lanes == 1 ? x : __shfl_sync(kFullWarpMask, x, lane, Lanes);
  }
}
