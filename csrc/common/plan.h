// A plan divides a pattern into tasks: complete rows, and splits of the rows that have more than split_length entries.
// The result is bitwise independent of the order in which tasks run.
//
// Every field of a kernel's argument struct is 8 bytes wide, so Python passes the struct as a sequence of integers.
// gnnsparse/kernels/structs.py declares the same fields.
#pragma once

#include "common/scalar.h"

constexpr i32 kUnsplitRow = -1;

struct alignas(16) Task {
  i64 span;           // first entry << 16 | number of entries
  i32 row;            // negative in a padding task
  i32 partial_index;  // the row of scratch memory for a split's partial result, or kUnsplitRow
};

KERNEL_INLINE i64 get_first_entry(const Task& task) { return task.span >> 16; }
KERNEL_INLINE int get_length(const Task& task) { return int(task.span & 0xffff); }

struct LongRow {
  i64 row, nnz, first_partial, split_count;  // the splits have consecutive partial indices
};

struct alignas(16) TileStart {
  i64 row, entry;
};

struct Plan {
  const i64* rowptr;
  const i32* col;
  i64 row_count, nnz, split_length;
  const Task* tasks;  // may be null on a GPU: see compute_implicit_task
  i64 task_count;
  const LongRow* long_rows;  // CPU only
  i64 long_row_count;
  // CPU only. Null if the tasks are in entry order. Otherwise `col` is a copy in task order, and this holds the offset
  // of each task's columns in it.
  const i64* col_offsets;
  const TileStart* tiles;  // GPU only; the last element marks the end. Null if `tasks` is. See cuda/tiles.cuh.
};

struct PlanArgs {
  Plan plan;    // `tasks` and `long_rows` are outputs, allocated for the maximum possible counts
  i64* counts;  // output: task_count and long_row_count
};

struct GatherColumnsArgs {
  Plan plan;  // `col` is the output
  const i32* source_col;
};

// The task for split `split_index` of `row`. A row of at most split_length entries has only split 0.
KERNEL_INLINE Task make_split_task(const Plan& plan, i64 row, i64 split_index, i64 partial_index) {
  const i64 first = plan.rowptr[row] + split_index * plan.split_length;
  return {first << 16 | minimum(plan.split_length, plan.rowptr[row + 1] - first), i32(row), i32(partial_index)};
}
