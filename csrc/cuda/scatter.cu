// out[g] = the sum or maximum of the rows i of x with index[i] == g; 0 for an empty group. Integer atomics are
// order-independent, so no sort is needed: each sum is accumulated in fixed point, scaled to its largest term. Each
// step is one launch with one thread per element.
//
// Compiled for:  SCALAR     float or a half type
//                IS_MAX     1 for the maximum, which skips the step `add`
//                TERM_BITS  a scaled term is below 2^TERM_BITS, so that the sum fits in 63 bits
#include "common/indices.h"
#include "cuda/rows.cuh"

using T = SCALAR;

enum class ScatterStep : i64 { find_max, add, write };

struct CudaScatterArgs {
  Indices index;  // validated by the caller
  const T* x;
  T* out;
  u32* max_keys;  // shaped like `out`, zero on entry: the maximum key of each element
  u64* totals;    // shaped like `out`, zero on entry: the fixed-point sums
  i64 width;
  ScatterStep step;
  i64 count;  // elements of `x`, or of `out` when writing
};

constexpr u32 kSign = 0x80000000, kInfinity = 0x7f800000;
// A sum with a non-finite term records only these flags. NaN sets both.
constexpr u64 kPositiveInfinity = 1, kNegativeInfinity = 2;

// Keys increase with magnitude (sum) or value (maximum), and NaN has the largest. For a maximum, 0 marks an empty
// group.
KERNEL_INLINE u32 encode_key(float term) {
  const u32 bits = __float_as_uint(term);
  if (!IS_MAX) return bits & ~kSign;
  return term != term ? ~0u : bits & kSign ? ~bits : bits | kSign;
}

KERNEL_INLINE int get_scale_exponent(u32 max_key) { return TERM_BITS - (int(max_key >> 23) - 126); }

KERNEL_INLINE float decode_result(const CudaScatterArgs& args, u32 out_index) {
  const u32 max_key = args.max_keys[out_index];
  if (IS_MAX) return max_key ? __uint_as_float(max_key & kSign ? max_key & ~kSign : ~max_key) : 0;
  const u64 total = args.totals[out_index];
  if (max_key < kInfinity) return scalbnf(float(i64(total)), -get_scale_exponent(max_key));
  return (total & kPositiveInfinity ? FLOAT_INFINITY : 0) - (total & kNegativeInfinity ? FLOAT_INFINITY : 0);
}

extern "C" __global__ void scatter(const CudaScatterArgs args) {
  const u32 element = get_thread_index(), width = args.width;
  if (element >= args.count) return;
  if (args.step == ScatterStep::write) {
    args.out[element] = narrow<T>(decode_result(args, element));
    return;
  }
  const u32 out_index = read_index(args.index, element / width) * width + element % width;
  const float term = widen(args.x[element]);
  const u32 key = encode_key(term),
            max_key = args.max_keys[out_index];  // a stale value only costs an atomic in find_max
  if (args.step == ScatterStep::find_max) {
    if (key > max_key) atomicMax(args.max_keys + out_index, key);
  } else if (max_key < kInfinity) {
    atomicAdd(args.totals + out_index, u64(__float2ll_rn(scalbnf(term, get_scale_exponent(max_key)))));
  } else if (key >= kInfinity) {
    atomicOr(args.totals + out_index, (term < 0 ? 0 : kPositiveInfinity) | (term > 0 ? 0 : kNegativeInfinity));
  }
}
