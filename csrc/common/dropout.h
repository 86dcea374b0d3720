// Fused out = dropout(relu(x)), or the application of a saved mask to a gradient.
#pragma once

#include "common/scalar.h"

struct DropoutParams {
  const u64* seed;  // in device memory, so that each CUDA graph replay reads a new seed; null disables dropout
  i64 threshold;    // an element whose 32 random bits are below this is dropped
  double scale;     // factor for the retained elements
};

struct DropoutArgs {
  const void* x;  // [count] of T
  void* out;      // [count] of T
  i64 count;
  // One bit per element, set where it is retained, padded to a multiple of 64 bits. May be null.
  unsigned char* mask;
  i64 reuse_mask;  // if set, `mask` is an input and no ReLU is applied
  DropoutParams dropout;
};

// The MurmurHash3 finalizer: a bijection with full avalanche. Accepts SIMD vectors.
template <class Bits>
KERNEL_INLINE Bits hash_bits(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The random bits of element `first + offset`, a pure function of that index and the seed. `first` must be a multiple
// of a power of two that exceeds every offset.
template <class Bits>
KERNEL_INLINE Bits get_random_bits(u64 seed, i64 first, Bits offset) {
  return hash_bits(hash_bits((offset + u32(first)) ^ u32(seed)) + (u32(seed >> 32) + u32(first >> 32) * 0x9e3779b9u));
}
