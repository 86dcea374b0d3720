// ReLU with dropout (contract: common/dropout.h). A thread takes 8 elements and one byte of the mask.
// Compiled for one SCALAR. x and out are aligned to 16 bytes.
#include "common/dropout.h"
#include "cuda/rows.cuh"

using T = SCALAR;
constexpr int kItems = 8;

extern "C" __global__ void dropout(const DropoutArgs args) {
  const i64 first = get_thread_index() * kItems, remaining = args.count - first;
  if (remaining <= 0) return;
  const T* x = static_cast<const T*>(args.x) + first;
  T* out = static_cast<T*>(args.out) + first;
  Vector<T, kItems> items{};
  if (remaining >= kItems) {
    items.load(x);
  } else {
#pragma unroll
    for (int k = 0; k < kItems; ++k) items.items[k] = k < remaining ? x[k] : T{};
  }

  u32 mask = 0;
  if (args.reuse_mask) {
    mask = args.mask[first / kItems];
  } else {
    const u64 seed = args.dropout.seed ? *args.dropout.seed : 0;
#pragma unroll
    for (u32 k = 0; k < kItems; ++k) {
      const bool is_retained = !args.dropout.seed || get_random_bits(seed, first, k) >= u32(args.dropout.threshold);
      mask |= u32((items[k] > 0 && is_retained) || items[k] != items[k]) << k;
    }
    if (args.mask) args.mask[first / kItems] = mask;
  }

  Vector<T, kItems> result;
  const Acc<T> scale = args.dropout.scale;
#pragma unroll
  for (int k = 0; k < kItems; ++k) result.items[k] = narrow<T>(mask >> k & 1 ? items[k] * scale : 0);
  if (remaining >= kItems) {
    *reinterpret_cast<Vector<T, kItems>*>(out) = result;
    return;
  }
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (k < remaining) out[k] = result.items[k];
  }
}
