// Plan traversal: distributes tasks among threads and prefetches source rows.
#pragma once

#include <algorithm>

#include "common/plan.h"

namespace INSTRUCTION_SET {

// A row's fixed cost (its store, and a mispredicted loop exit), counted in entries.
constexpr i64 kRowCost = 4;
// In entries times features. Less work does not justify waking a thread or scheduling a separate chunk.
constexpr i64 kChunkWork = 1 << 19;
constexpr i64 kChunksPerThread = 16;
// A locality schedule defeats the hardware prefetcher, so a task's own data is prefetched this many tasks ahead.
constexpr int kTaskPrefetchDistance = 4;
constexpr int kCacheLine = 64;

// The prefetch distance, in entries, for rows of `bytes`. Measured on Zen 3, with graphs smaller and larger than L3.
KERNEL_INLINE i64 get_prefetch_distance(i64 bytes) { return minimum<i64>(maximum<i64>(4096 / bytes, 12), 64); }

// Consecutive tasks, whose columns are contiguous from `col`.
struct Chunk {
  const Task *first, *last;
  const i32 *col, *plan_end;

  // Calls visit(task, its columns, the columns `distance` entries ahead).
  template <class Visit>
  MEMBER_INLINE void visit_tasks(i64 distance, Visit visit) const {
    const i32* columns = col;
    for (const Task* next = first; next < last; ++next) {
      const Task task = *next;
      const i32* end = columns + get_length(task);
      visit(task, columns, plan_end - end >= distance ? columns + distance : columns);
      columns = end;
    }
  }
};

// Calls body(chunk) on chunks of about equal work, in parallel.
template <class Body>
static void visit_chunks(const Plan& plan, i64 width, int thread_count, Body body) {
  const Task* end = plan.tasks + plan.task_count;
  const i32* plan_end = plan.col + plan.nnz;
  const i64 work = plan.nnz + kRowCost * plan.task_count, effective_width = maximum<i64>(width, 32);
  if (thread_count == 1 || work < kChunkWork / effective_width) return body(Chunk{plan.tasks, end, plan.col, plan_end});

  const i64 rounds =
      std::clamp(work / ceil_div(kChunkWork, effective_width) / thread_count / 2, i64(1), kChunksPerThread);
  const i64 chunk_count = thread_count * rounds, chunk_work = ceil_div(work, chunk_count);
  const auto get_col_offset = [&](const Task& task) {
    return plan.col_offsets ? plan.col_offsets[&task - plan.tasks] : get_first_entry(task);
  };
  const auto find_chunk_start = [&](i64 chunk) {
    return std::partition_point(plan.tasks, end, [&](const Task& task) {
      return get_col_offset(task) + kRowCost * (&task - plan.tasks) < chunk * chunk_work;
    });
  };
  i64 next_chunk = thread_count;
  // Each thread starts with the same chunk on every call, so a small problem stays in its private cache.
#pragma omp parallel for schedule(static, 1) num_threads(thread_count)
  for (int thread = 0; thread < thread_count; ++thread) {
    for (i64 chunk = thread; chunk < chunk_count; chunk = __atomic_fetch_add(&next_chunk, 1, __ATOMIC_RELAXED)) {
      const Task *first = find_chunk_start(chunk), *last = find_chunk_start(chunk + 1);
      if (first < last) body(Chunk{first, last, plan.col + get_col_offset(*first), plan_end});
    }
  }
}

KERNEL_INLINE void prefetch(const void* from, i64 bytes) {
  const char* first = static_cast<const char*>(from);
#pragma GCC unroll 16
  for (i64 offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(first + offset);
}

// Prefetches up to 16 cache lines; the hardware prefetcher handles the rest of a longer row.
template <class T>
KERNEL_INLINE void prefetch_row(const T* rows, i64 row, i64 width) {
  const char* line = reinterpret_cast<const char*>(u64(rows + row * width) & -kCacheLine);
  const char* end = minimum(reinterpret_cast<const char*>(rows + (row + 1) * width), line + 16 * kCacheLine);
  for (; line < end; line += kCacheLine) __builtin_prefetch(line);
}

}  // namespace INSTRUCTION_SET
