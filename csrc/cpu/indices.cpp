// Copies and inspects indices (contract: common/indices.h).
#include <omp.h>

#include "cpu/kernels.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kSerialIndices = 1 << 14;

KERNEL_INLINE IndexStats accumulate_entry(const IndicesArgs& args, i64 entry, IndexStats stats) {
  inspect_entry(args, entry, stats);
  return stats;
}

// The loop vectorizes because the index types are compile-time constants and every entry has a predecessor.
template <bool ColIsInt64, int RowBytes>
IndexStats inspect_entries(IndicesArgs args, i64 begin, i64 end) {
  args.col.is_int64 = ColIsInt64, args.row.is_int64 = RowBytes == 8;
  if (bool(args.row.data) != bool(RowBytes)) __builtin_unreachable();
  IndexStats stats{};
  if (begin == 0 && end > 0) inspect_entry(args, 0, stats);
  u64 max_col = stats.max_col, max_row = stats.max_row;
  i64 unsorted_count = 0, duplicate_count = 0;
#pragma omp simd reduction(max : max_col, max_row) reduction(+ : unsorted_count, duplicate_count)
  for (i64 entry = maximum<i64>(begin, 1); entry < end; ++entry) {
    const IndexStats next = accumulate_entry(args, entry, {max_col, max_row, 0, unsorted_count, duplicate_count});
    max_col = next.max_col, max_row = next.max_row, unsorted_count = next.unsorted_count,
    duplicate_count = next.duplicate_count;
  }
  return {max_col, max_row, 0, unsorted_count, duplicate_count};
}

template <bool ColIsInt64>
auto select_inspector(const Indices& row) {
  return !row.data      ? inspect_entries<ColIsInt64, 0>
         : row.is_int64 ? inspect_entries<ColIsInt64, 8>
                        : inspect_entries<ColIsInt64, 4>;
}

}  // namespace

void run(const IndicesArgs& shared, LaunchConfig launch) {
  const i64 pointer_count = shared.rowptr.data ? shared.row_count + 1 : 0;
  const auto inspect_range =
      shared.col.is_int64 ? select_inspector<true>(shared.row) : select_inspector<false>(shared.row);
#pragma omp parallel num_threads(launch.thread_count) if (shared.nnz + pointer_count > kSerialIndices)
  {
    const IndicesArgs args = shared;  // a local copy, which no store can alias
    const i64 part_count = omp_get_num_threads(), part = omp_get_thread_num();
    IndexStats local = inspect_range(args, args.nnz * part / part_count, args.nnz * (part + 1) / part_count);
#pragma omp for nowait
    for (i64 row = 0; row < pointer_count; ++row) inspect_row(args, row, local);
#pragma omp critical
    {
      IndexStats& total = *args.stats;
      total = {maximum(total.max_col, local.max_col), maximum(total.max_row, local.max_row),
               total.rowptr_error_count + local.rowptr_error_count, total.unsorted_count + local.unsorted_count,
               total.duplicate_count + local.duplicate_count};
    }
  }
}

}  // namespace INSTRUCTION_SET
