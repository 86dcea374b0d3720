// Plan traversal: a group of adjacent lanes processes one task.
#pragma once

#include "common/plan.h"
#include "cuda/vector.cuh"

// Resident threads per SM for a kernel that is fastest with 48 registers. Before sm_80 the hardware limit is 1024.
constexpr int kMaxResidentThreads = __CUDA_ARCH__ >= 800 ? 1280 : 1024;

KERNEL_INLINE i64 get_thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

KERNEL_INLINE Task make_empty_task() { return {0, -1, kUnsplitRow}; }

// Divides by split_length, which is a power of two.
KERNEL_INLINE i64 divide_by_split_length(const Plan& plan, i64 nnz) { return nnz >> (__ffs(plan.split_length) - 1); }

// The last index below `end` that satisfies `predicate`, which must be true on a non-empty prefix of the indices.
template <class Condition>
KERNEL_INLINE i64 find_last_index(i64 end, Condition predicate) {
  i64 last = 0;
  while (end - last > 1) {
    const i64 middle = (last + end) / 2;
    (predicate(middle) ? last : end) = middle;
  }
  return last;
}

// An implicit plan has row_count + nnz / split_length tasks and at most 2 * (nnz / split_length) partial results. The
// last row_count tasks are the rows' first splits. Each other task finds the row that contains one multiple of
// split_length among the entry indices, and takes that row's next split, if any.
KERNEL_INLINE Task compute_implicit_task(const Plan& plan, i64 index) {
  i64 row = index - (plan.task_count - plan.row_count), split_index = 0;
  if (row < 0) {
    const i64 entry = (index + 1) * plan.split_length;
    row = find_last_index(plan.row_count, [&](i64 row) { return plan.rowptr[row] <= entry; });
    split_index = divide_by_split_length(plan, entry - plan.rowptr[row] + plan.split_length - 1);
    if (split_index == 0 || plan.rowptr[row] + split_index * plan.split_length >= plan.rowptr[row + 1])
      return make_empty_task();
  }
  const i64 begin = plan.rowptr[row];
  if (plan.rowptr[row + 1] - begin <= plan.split_length) return make_split_task(plan, row, 0, kUnsplitRow);
  return make_split_task(plan, row, split_index, 2 * divide_by_split_length(plan, begin) + split_index);
}

// Groups beyond task_count get an empty task, so that all lanes of a warp take part in its shuffles.
template <int Lanes>
KERNEL_INLINE Task get_group_task(const Plan& plan) {
  const i64 index = get_thread_index() / Lanes;
  if (index >= plan.task_count) return make_empty_task();
  if (!plan.tasks) return compute_implicit_task(plan, index);
  Vector<Task, 1> task;
  task.load(plan.tasks + index);
  return task.items[0];
}

// The last of split_count arrivals resets the counter to zero.
KERNEL_INLINE bool is_last_arrival(u32* counter, u32 split_count) {
  return atomicInc(counter, split_count - 1) == split_count - 1;
}

// Signals that the group has written its partial result. Returns the long row to the last group to arrive, and one with
// split_count = 0 to the others. `arrival_counters` holds slice_count zeros per partial result, on entry and on exit.
// All lanes of the warp must call this.
template <int Lanes>
KERNEL_INLINE LongRow arrive_at_long_row(const Plan& plan, const Task& task, u32* arrival_counters, int slice,
                                         int slice_count) {
  __threadfence();
  __syncwarp();
  LongRow long_row{};
  int is_last = 0;
  if (task.partial_index != kUnsplitRow) {
    const i64 begin = plan.rowptr[task.row], nnz = plan.rowptr[task.row + 1] - begin;
    const i64 first_partial = task.partial_index - divide_by_split_length(plan, get_first_entry(task) - begin);
    long_row = {task.row, nnz, first_partial, divide_by_split_length(plan, nnz + plan.split_length - 1)};
    if (threadIdx.x % Lanes == 0)
      is_last = is_last_arrival(arrival_counters + first_partial * slice_count + slice, long_row.split_count);
    __threadfence();
  }
  __syncwarp();
  return shuffle_from_lane<Lanes>(is_last, 0) ? long_row : LongRow{};
}

// Computes a row's address in one instruction; the compiler would generate five.
template <class T>
KERNEL_INLINE const T* get_row_address(const T* first_row, u32 row, u32 row_bytes) {
  const T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first_row));
  return address;
}

KERNEL_INLINE bool any_in_warp(bool condition) { return __any_sync(kFullWarpMask, condition); }
