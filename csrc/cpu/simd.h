// Packs: runs of stored scalars as registers of accumulators. The only code that differs by instruction set.
#pragma once

#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/scalar.h"

namespace INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorType<T, Lanes>::type;

using Floats = Vector<float>;
using Words = Vector<u32>;
using HalfBits = Vector<unsigned short, kVectorBytes / 4>;

template <class V>
KERNEL_INLINE V read(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
KERNEL_INLINE void write(void* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class V>
KERNEL_INLINE V multiply_add(V a, V b, V sum) {
  return a * b + sum;
}

#if defined(__AVX512F__)
KERNEL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
// The forms with a mask avoid a false warning about uninitialised lanes in GCC 12.
KERNEL_INLINE Words zero_extend(HalfBits bits) { return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits))); }
KERNEL_INLINE Floats from_half(HalfBits bits) { return _mm512_maskz_cvtph_ps(-1, __m256i(bits)); }
KERNEL_INLINE HalfBits to_half(Floats x) { return HalfBits(_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
KERNEL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
KERNEL_INLINE Words zero_extend(HalfBits bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }
KERNEL_INLINE Floats from_half(HalfBits bits) { return _mm256_cvtph_ps(__m128i(bits)); }
KERNEL_INLINE HalfBits to_half(Floats x) { return HalfBits(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
KERNEL_INLINE Words zero_extend(HalfBits bits) { return __builtin_convertvector(bits, Words); }

constexpr u32 kExponentShift = (127 - 15) << 23;

KERNEL_INLINE Floats from_half(HalfBits bits) {
  const Words word = zero_extend(bits), magnitude = word & 0x7fff;
  const Words subnormal = Words(__builtin_convertvector(Vector<i32>(magnitude), Floats) * 0x1p-24f);
  const Words normal = magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000 : (magnitude << 13) + kExponentShift;
  return Floats((magnitude < 0x400 ? subnormal : normal) | (word & 0x8000) << 16);
}

KERNEL_INLINE HalfBits to_half(Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  // Adding a half leaves the subnormal's bits, rounded to nearest even, at the bottom of the float.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - kExponentShift + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = magnitude >= 0x47800000 ? special : magnitude < 0x38800000 ? subnormal : normal;
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), HalfBits);
}
#endif

// Equivalent to round_to_bfloat16, in half the instructions. Every x is the result of arithmetic, so a NaN is quiet and
// remains NaN after truncation.
KERNEL_INLINE Words round_bfloat16_bits(Floats x) {
  const Words bits = Words(x);
  return bits + ((0x7fff + (bits >> 16 & 1)) & Words(x == x));
}

// A store that bypasses the caches, to an address aligned to its size. finish_streaming must follow the last.
template <class V>
KERNEL_INLINE void stream(void* to, V x) {
#ifdef __AVX512F__
  if constexpr (sizeof x == 64) return _mm512_stream_si512(static_cast<__m512i*>(to), read<__m512i>(&x));
#endif
#ifdef __AVX2__
  if constexpr (sizeof x == 32) return _mm256_stream_si256(static_cast<__m256i*>(to), read<__m256i>(&x));
  if constexpr (sizeof x == 16) return _mm_stream_si128(static_cast<__m128i*>(to), read<__m128i>(&x));
#endif
  write(to, x);
}

KERNEL_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// The most significant bit of each of 64 bytes.
KERNEL_INLINE u64 extract_sign_bits(const unsigned char* bytes) {
#ifdef __AVX2__
  const auto extract_half = [&](int first) { return u64(u32(_mm256_movemask_epi8(read<__m256i>(bytes + first)))); };
  return extract_half(0) | extract_half(32) << 32;
#else
  u64 bits = 0;
  // The product gathers eight top bits in its highest byte.
  for (int k = 0; k < 8; ++k)
    bits |= (read<u64>(bytes + 8 * k) & 0x8080808080808080) * 0x0002040810204081 >> 56 << 8 * k;
  return bits;
#endif
}

// One bit per lane, set where the comparison result is true.
template <class Flags>
KERNEL_INLINE u32 pack_lane_flags(Flags flags) {
#ifdef __AVX512F__
  if constexpr (sizeof flags == 64) return _mm512_movepi32_mask(__m512i(flags));
#endif
#ifdef __AVX2__
  if constexpr (sizeof flags == 32) return _mm256_movemask_ps(__m256(flags));
#endif
  u32 bits = 0;
  for (unsigned lane = 0; lane < sizeof flags / 4; ++lane) bits |= flags[lane] & 1 << lane;
  return bits;
}

// Returns an unspecified value for 0, where the builtin has undefined behaviour.
KERNEL_INLINE int count_trailing_zeros(u64 word) {
#ifdef __AVX2__
  return _tzcnt_u64(word);
#else
  return __builtin_ctzll(word | u64(1) << 63);
#endif
}

// kLanes scalars in their stored order, in one register.
template <class T>
struct Pack {
  using Scalar = T;
  using Lanes = Vector<Acc<T>>;
  static constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);
  static constexpr int kRegisters = 1;

  // Subtracting zero copies x to every lane and, unlike adding it, keeps the sign of -0.
  static Lanes broadcast(Acc<T> x) { return x - Lanes{}; }

  static Lanes load(const T* from) {
    if constexpr (is_same<T, Half>) {
      return from_half(read<HalfBits>(from));
    } else if constexpr (is_same<T, BFloat16>) {
      return Floats(zero_extend(read<HalfBits>(from)) << 16);
    } else {
      return read<Lanes>(from);
    }
  }

  // Converts the lanes to the storage type.
  static auto round(Lanes x) {
    if constexpr (is_same<T, Half>) {
      return to_half(x);
    } else if constexpr (is_same<T, BFloat16>) {
      return __builtin_convertvector(round_bfloat16_bits(x) >> 16, HalfBits);
    } else {
      return x;
    }
  }

  static Lanes load_unrounded(const Acc<T>* from) { return read<Lanes>(from); }
  static void store_unrounded(Acc<T>* to, Lanes x) { write(to, x); }
};

template <class Component>
struct Pack<Complex<Component>> {
  using Scalar = Complex<Component>;
  using Lanes = Scalar;
  static constexpr int kLanes = 1;
  static constexpr int kRegisters = 4;

  static Lanes broadcast(Scalar x) { return x; }
  static Lanes load(const Scalar* from) { return read<Lanes>(from); }
  static Lanes round(Lanes x) { return x; }
  static void store_unrounded(Scalar* to, Lanes x) { write(to, x); }
};

struct EvenOddLanes {
  Floats even, odd;
};

KERNEL_INLINE EvenOddLanes multiply_add(EvenOddLanes a, EvenOddLanes b, EvenOddLanes sum) {
  return {multiply_add(a.even, b.even, sum.even), multiply_add(a.odd, b.odd, sum.odd)};
}

KERNEL_INLINE EvenOddLanes operator+(EvenOddLanes a, EvenOddLanes b) { return {a.even + b.even, a.odd + b.odd}; }
KERNEL_INLINE EvenOddLanes operator*(EvenOddLanes a, EvenOddLanes b) { return {a.even * b.even, a.odd * b.odd}; }
KERNEL_INLINE EvenOddLanes operator/(EvenOddLanes a, float b) { return {a.even / b, a.odd / b}; }

template <class V>
KERNEL_INLINE V select_if_positive(V x, V if_true, V if_false) {
  return x > 0 ? if_true : if_false;
}

KERNEL_INLINE EvenOddLanes select_if_positive(EvenOddLanes x, EvenOddLanes if_true, EvenOddLanes if_false) {
  return {select_if_positive(x.even, if_true.even, if_false.even),
          select_if_positive(x.odd, if_true.odd, if_false.odd)};
}

// A full register of bfloat16, split into even and odd elements: a shift and a mask, and no shuffle.
struct BFloat16Pairs {
  using Scalar = BFloat16;
  using Lanes = EvenOddLanes;
  static constexpr int kLanes = kVectorBytes / 2;
  static constexpr int kRegisters = 2;

  static Lanes broadcast(float x) { return {x - Floats{}, x - Floats{}}; }

  static Lanes load(const BFloat16* from) {
    const Words pairs = read<Words>(from);
    return {Floats(pairs << 16), Floats(pairs & 0xffff0000)};
  }

  static Words round(Lanes x) { return round_bfloat16_bits(x.even) >> 16 | (round_bfloat16_bits(x.odd) & 0xffff0000); }

  static Lanes load_unrounded(const float* from) {
    Lanes x;
    for (int pair = 0; pair < kLanes / 2; ++pair) x.even[pair] = from[2 * pair], x.odd[pair] = from[2 * pair + 1];
    return x;
  }

  static void store_unrounded(float* to, Lanes x) {
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      to[2 * pair] = x.even[pair];
      to[2 * pair + 1] = x.odd[pair];
    }
  }
};

// The fastest pack for operations that are independent of the lane order.
template <class T>
struct FastestPackType {
  using type = Pack<T>;
};
template <>
struct FastestPackType<BFloat16> {
  using type = BFloat16Pairs;
};
template <class T>
using FastestPack = typename FastestPackType<T>::type;

// Loads a pack from a row narrower than a pack. The extra lanes hold the following elements, or zeros beyond `end`.
template <class P>
KERNEL_INLINE typename P::Lanes load_clamped(const typename P::Scalar* from, const typename P::Scalar* end) {
  if (__builtin_expect(end - from >= P::kLanes, 1)) return P::load(from);
  typename P::Scalar padded[P::kLanes] = {};
  std::memcpy(padded, from, (end - from) * sizeof *from);
  return P::load(padded);
}

template <class T, int Lanes>
KERNEL_INLINE T sum_halves(Vector<T, Lanes> x) {
  if constexpr (Lanes == 2) {
    return x[0] + x[1];
  } else {
    const union {
      Vector<T, Lanes> full;
      Vector<T, Lanes / 2> halves[2];
    } parts{x};
    return sum_halves<T, Lanes / 2>(parts.halves[0] + parts.halves[1]);
  }
}

template <class P>
KERNEL_INLINE Acc<typename P::Scalar> sum_lanes(typename P::Lanes x) {
  if constexpr (P::kLanes == 1) {
    return x;
  } else if constexpr (is_same<P, BFloat16Pairs>) {
    return sum_halves<float, P::kLanes / 2>(x.even + x.odd);
  } else {
    return sum_halves<Acc<typename P::Scalar>, P::kLanes>(x);
  }
}

// Loads the last pack of a row. It overlaps the previous pack or, in a narrow row, extends beyond the row; those lanes
// are zeroed.
template <class P>
class LastPack {
  using T = typename P::Scalar;
  using Bytes = Vector<unsigned char, P::kLanes * sizeof(T)>;
  struct Raw {
    using Scalar = T;
    using Lanes = Bytes;
    enum { kLanes = P::kLanes };
    static Bytes load(const T* from) { return read<Bytes>(from); }
  };
  Bytes lane_mask_{};

 public:
  const i64 start;

  explicit LastPack(i64 width) : start(maximum<i64>(width - P::kLanes, 0)) {
    for (unsigned byte = 0; byte < sizeof lane_mask_; ++byte) {
      const i64 feature = start + byte / sizeof(T);
      lane_mask_[byte] = feature >= width - width % P::kLanes && feature < width ? 0xff : 0;
    }
  }

  MEMBER_INLINE typename P::Lanes load(const T* row, const T* end) const {
    const Bytes masked = load_clamped<Raw>(row + start, end) & lane_mask_;
    return P::load(reinterpret_cast<const T*>(&masked));
  }
};

// Entry indices, one per lane of Pack<T>.
template <class T>
struct EntryPack {
  using Scalar = i32;
  using Lanes = Vector<i32, Pack<T>::kLanes>;
  static constexpr int kLanes = Pack<T>::kLanes;

  static Lanes load(const i32* from) { return read<Lanes>(from); }
};

// x in the lanes where `mask` is set, and zero elsewhere, even where x is NaN.
template <class Mask, class V>
KERNEL_INLINE V zero_unless(Mask mask, V x) {
  return __builtin_convertvector(mask, decltype(x == x)) ? x : V{};
}

}  // namespace INSTRUCTION_SET

template <class T>
KERNEL_INLINE Acc<T> widen(T x) {
  using namespace INSTRUCTION_SET;
  if constexpr (is_same<T, Half>) {
    return from_half(HalfBits{x.bits})[0];
  } else if constexpr (is_same<T, BFloat16>) {
    const u32 bits = u32(x.bits) << 16;
    return read<float>(&bits);
  } else {
    return x;
  }
}

template <class T>
KERNEL_INLINE T narrow(Acc<T> x) {
  using namespace INSTRUCTION_SET;
  if constexpr (is_same<T, Half>) {
    return {to_half(Floats{x})[0]};
  } else if constexpr (is_same<T, BFloat16>) {
    return {static_cast<unsigned short>(round_to_bfloat16(read<u32>(&x)) >> 16)};
  } else {
    return x;
  }
}
