// Runs a step of neighbour sampling (contract: common/sample.h).
#include "common/sample_steps.h"
#include "cpu/kernels.h"

KERNEL_INLINE void atomic_or(u64* word, u64 bits) { __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
KERNEL_INLINE int count_bits(u64 word) { return __builtin_popcountll(word); }
KERNEL_INLINE u64 multiply_high(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

KERNEL_INLINE void atomic_max(i32* address, i32 other) {
  i32 current = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (current < other &&
         !__atomic_compare_exchange_n(address, &current, other, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kIndicesPerChunk = 512;
constexpr i64 kPrefetchDistance = 24;

// The address of an element that may be out of bounds, which is safe for a prefetch.
KERNEL_INLINE const void* get_index_address(const Indices& indices, i64 position) {
  return reinterpret_cast<const void*>(u64(indices.data) + position * (indices.is_int64 ? 8 : 4));
}

}  // namespace

void run(const SampleArgs& shared, LaunchConfig launch) {
  const i64 count = get_step_size(shared);
#pragma omp parallel for schedule(dynamic) num_threads(launch.thread_count) if (count > kIndicesPerChunk)
  for (i64 first = 0; first < count; first += kIndicesPerChunk) {
    const SampleArgs args = shared;  // a local copy, which no store can alias
    for (i64 index = first; index < minimum(first + kIndicesPerChunk, count); ++index) {
      const i64 lookahead = minimum(index + kPrefetchDistance, count - 1);
      if (args.step == SampleStep::fetch)
        __builtin_prefetch(get_index_address(args.graph_col, args.entry_ids[lookahead]));
      if (args.step <= SampleStep::select)
        __builtin_prefetch(get_index_address(args.graph_rowptr, args.visited[lookahead]));
      run_step(args, index);
    }
  }
}

}  // namespace INSTRUCTION_SET
