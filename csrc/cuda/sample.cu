// Runs a step of neighbour sampling (contract: common/sample.h), a thread for each index.
#include "common/sample_steps.h"
#include "cuda/rows.cuh"

KERNEL_INLINE void atomic_or(u64* word, u64 bits) { atomicOr(word, bits); }
KERNEL_INLINE void atomic_max(i32* address, i32 other) { atomicMax(address, other); }
KERNEL_INLINE int count_bits(u64 word) { return __popcll(word); }
KERNEL_INLINE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

extern "C" __global__ void sample(const SampleArgs args) {
  if (get_thread_index() < get_step_size(args)) run_step(args, get_thread_index());
}
