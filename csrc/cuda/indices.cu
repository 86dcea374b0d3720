// Copies and inspects indices (contract: common/indices.h). Grid-stride loops allow any number of threads.
#include "common/indices.h"
#include "cuda/rows.cuh"

template <bool IsMax, class Count>
KERNEL_INLINE void reduce_to_global(Count* total, u64 local) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u64 other = __shfl_xor_sync(kFullWarpMask, local, step);
    local = IsMax ? maximum(local, other) : local + other;
  }
  if (threadIdx.x % 32 > 0 || local == 0) return;
  IsMax ? atomicMax(reinterpret_cast<u64*>(total), local) : atomicAdd(reinterpret_cast<u64*>(total), local);
}

extern "C" __global__ void indices(const IndicesArgs args) {
  const i64 thread_count = i64(gridDim.x) * blockDim.x;
  IndexStats local{};
  for (i64 entry = get_thread_index(); entry < args.nnz; entry += thread_count) inspect_entry(args, entry, local);
  for (i64 row = get_thread_index(); args.rowptr.data && row <= args.row_count; row += thread_count)
    inspect_row(args, row, local);
  reduce_to_global<true>(&args.stats->max_col, local.max_col);
  reduce_to_global<true>(&args.stats->max_row, local.max_row);
  reduce_to_global<false>(&args.stats->rowptr_error_count, local.rowptr_error_count);
  reduce_to_global<false>(&args.stats->unsorted_count, local.unsorted_count);
  reduce_to_global<false>(&args.stats->duplicate_count, local.duplicate_count);
}
