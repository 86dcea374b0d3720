// The sum or mean of an SpMM of width 1 (contract: common/spmm.h), where a register cannot be filled with features.
#pragma once

#include "common/spmm.h"
#include "cpu/rows.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {

// Entries per iteration, with those beyond the row's end masked out. A loop over single entries mispredicts its exit
// far more often: on Zen 3 it took 1.4 times as long on social graphs and 2.3 times on road networks.
constexpr int kAccumulatorCount = 4;

// clamp_position maps a position in the task, possibly beyond its end, to one that is safe to read.
template <class T, class Value, class ClampPosition>
KERNEL_INLINE Acc<T> dot_task(const SpmmArgs& args, Task task, const i32* columns, ClampPosition clamp_position) {
  using A = Acc<T>;
  const auto get_weight = [&](i64 k) { return read_weight<Value, A>(args, get_first_entry(task) + clamp_position(k)); };
  const auto get_source = [&](i64 k) {
    return widen(read<T>(static_cast<const T*>(args.x) + columns[clamp_position(k)]));
  };
  if constexpr (is_complex<T>) {
    A total{};
    for (i64 k = 0; k < get_length(task); ++k) total = total + get_weight(k) * get_source(k);
    return total;
  } else {
    using Accumulators = Vector<A, kAccumulatorCount>;
    Accumulators sums{};
    for (i64 k = 0; k < get_length(task); k += kAccumulatorCount) {
      const Accumulators weights{get_weight(k), get_weight(k + 1), get_weight(k + 2), get_weight(k + 3)};
      const Accumulators terms =
          weights * Accumulators{get_source(k), get_source(k + 1), get_source(k + 2), get_source(k + 3)};
      const auto is_inside = Vector<i32, kAccumulatorCount>{0, 1, 2, 3} < i32(get_length(task) - k);
      sums += __builtin_convertvector(is_inside, decltype(terms == terms)) ? terms : Accumulators{};
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

// Writes the result or the partial result of a sum of width 1.
template <class T>
KERNEL_INLINE void finish_task(const SpmmArgs& args, const Task& task, Acc<T> total) {
  if (task.partial_index == kUnsplitRow)
    return write_result<Reduce::sum, T>(args, task.row, get_length(task), 0, total);
  static_cast<Acc<T>*>(args.partial)[task.partial_index] = total;
}

template <class T, class Value>
__attribute__((flatten)) void dot_rows(const SpmmArgs& shared, Chunk chunk) {
  const SpmmArgs args = shared;  // a local copy, which no store can alias
  chunk.visit_tasks(0, [&](Task task, const i32* columns, const i32*) {
    const i64 count = get_length(task),
              remaining = minimum<i64>(chunk.plan_end - columns, args.plan.nnz - get_first_entry(task));
    finish_task<T>(args, task,
                   count + kAccumulatorCount <= remaining
                       ? dot_task<T, Value>(args, task, columns, [](i64 k) { return k; })
                       : dot_task<T, Value>(args, task, columns, [=](i64 k) { return minimum(k, count - 1); }));
  });
}

template <class T>
auto select_spmv_kernel(const SpmmArgs& args) {
  return !args.value ? dot_rows<T, void> : args.value_is_half ? dot_rows<T, T> : dot_rows<T, Acc<T>>;
}

}  // namespace INSTRUCTION_SET
