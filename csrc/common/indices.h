// Copies a user's indices to a pattern's index types and collects validation statistics, in one pass.
#pragma once

#include "common/scalar.h"

struct Indices {
  const void* data;  // null if absent
  i64 is_int64;      // otherwise int32
};

KERNEL_INLINE i64 read_index(const Indices& indices, i64 position) {
  return indices.is_int64 ? static_cast<const i64*>(indices.data)[position]
                          : static_cast<const i32*>(indices.data)[position];
}

// Zero on entry. The maxima are unsigned, so a negative index exceeds every valid one.
struct IndexStats {
  u64 max_col, max_row;
  i64 rowptr_error_count;  // decreases in rowptr, plus a first element other than 0 or a last other than nnz
  i64 unsorted_count;      // entries that sort before their predecessor
  i64 duplicate_count;     // entries that equal their predecessor
};

struct IndicesArgs {
  Indices row, rowptr, col;  // exactly one of row and rowptr is non-null
  i64 row_count, nnz;        // row_count is used only with rowptr
  i64* rowptr_copy;
  i32* col_copy;
  IndexStats* stats;
};

// Compares an entry with its predecessor as if both were in one row. sign = -1 undoes the comparison.
KERNEL_INLINE void compare_columns(const IndicesArgs& args, i64 entry, int sign, IndexStats& stats) {
  const i64 column = read_index(args.col, entry), previous = read_index(args.col, entry - 1);
  stats.unsorted_count += sign * (column < previous);
  stats.duplicate_count += sign * (column == previous);
}

KERNEL_INLINE void inspect_entry(const IndicesArgs& args, i64 entry, IndexStats& stats) {
  const i64 column = read_index(args.col, entry);
  args.col_copy[entry] = i32(column);
  stats.max_col = maximum<u64>(stats.max_col, column);
  bool same_row = true;
  if (args.row.data) {
    const i64 row = read_index(args.row, entry), previous = read_index(args.row, maximum<i64>(entry - 1, 0));
    stats.max_row = maximum<u64>(stats.max_row, row);
    stats.unsorted_count += row < previous;
    same_row = row == previous;
  }
  if (entry > 0) compare_columns(args, entry, same_row, stats);
}

// Called for each of the row_count + 1 elements of rowptr.
KERNEL_INLINE void inspect_row(const IndicesArgs& args, i64 row, IndexStats& stats) {
  const i64 begin = read_index(args.rowptr, row);
  const i64 end = row < args.row_count ? read_index(args.rowptr, row + 1) : args.nnz;
  args.rowptr_copy[row] = begin;
  stats.rowptr_error_count += end < begin || (row == 0 && begin != 0) || (row == args.row_count && begin != end);
  if (0 < begin && begin < minimum(end, args.nnz)) compare_columns(args, begin, -1, stats);
}
