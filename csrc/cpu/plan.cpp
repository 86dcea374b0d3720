// Builds plans (contract: common/plan.h).
#include <cstring>

#include "cpu/kernels.h"

namespace INSTRUCTION_SET {

// Divides rows into tasks, in entry order. O(row_count + number of splits).
void run(const PlanArgs& args, LaunchConfig) {
  const Plan plan = args.plan;
  Task* task = const_cast<Task*>(plan.tasks);
  LongRow* long_row = const_cast<LongRow*>(plan.long_rows);
  i64 partial_count = 0;
  for (i64 row = 0; row < plan.row_count; ++row) {
    const i64 nnz = plan.rowptr[row + 1] - plan.rowptr[row];
    if (nnz <= plan.split_length) {
      *task++ = make_split_task(plan, row, 0, kUnsplitRow);
      continue;
    }
    const i64 split_count = ceil_div(nnz, plan.split_length);
    *long_row++ = {row, nnz, partial_count, split_count};
    for (i64 split_index = 0; split_index < split_count; ++split_index)
      *task++ = make_split_task(plan, row, split_index, partial_count++);
  }
  args.counts[0] = task - plan.tasks, args.counts[1] = long_row - plan.long_rows;
}

void run(const GatherColumnsArgs& args, LaunchConfig launch) {
  const Plan& plan = args.plan;
#pragma omp parallel for schedule(dynamic, 4096) num_threads(launch.thread_count)
  for (i64 index = 0; index < plan.task_count; ++index) {
    const Task& task = plan.tasks[index];
    std::memcpy(const_cast<i32*>(plan.col) + plan.col_offsets[index], args.source_col + get_first_entry(task),
                get_length(task) * sizeof(i32));
  }
}

}  // namespace INSTRUCTION_SET
