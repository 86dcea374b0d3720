// SDDMM (contract: common/sddmm.h). Several entries of a row share each load of its left operand.
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

constexpr int kEntriesPerBatch = 4;

template <class P, bool OnlySelected, int Count>
KERNEL_INLINE void dot_entries(const SddmmArgs& args, const LastPack<P>& last_pack, i64 row, i64 first,
                               const i32* columns, const i32* prefetch_columns) {
  using T = typename P::Scalar;
  const i64 width = args.width;
  const T* const all_left = static_cast<const T*>(args.left);
  const T* const all_right = static_cast<const T*>(args.right);
  const T *left = all_left + row * width, *right[Count], *prefetch_rows[Count];
  typename P::Lanes sums[Count];
#pragma GCC unroll 4
  for (int k = 0; k < Count; ++k) {
    sums[k] = typename P::Lanes{};
    right[k] = all_right + columns[k] * width;
    prefetch_rows[k] = all_right + prefetch_columns[k] * width;
  }

  const auto add_pack = [&](i64 start, auto load) LAMBDA_INLINE {
    const auto left_pack = load(left, all_left + args.left_row_count * width);
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) {
      __builtin_prefetch(prefetch_rows[k] + start);
      const auto right_pack = load(right[k], all_right + args.right_row_count * width);
      if constexpr (OnlySelected) {
        const i32* arg_indices = args.arg_indices + row * width;
        const auto selected_ids = load_clamped<EntryPack<T>>(arg_indices + start, arg_indices + width);
        sums[k] += zero_unless(selected_ids == i32(first + k), left_pack * right_pack);
      } else {
        sums[k] = multiply_add(left_pack, right_pack, sums[k]);
      }
    }
  };
  for (i64 start = 0; start + P::kLanes <= width; start += P::kLanes) {
    add_pack(start, [&](const T* from, const T*) { return P::load(from + start); });
  }
  if (width % P::kLanes) {
    add_pack(last_pack.start, [&](const T* from, const T* end) { return last_pack.load(from, end); });
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) __builtin_prefetch(prefetch_rows[k] + width - 1);
  }

#pragma GCC unroll 4
  for (int k = 0; k < Count; ++k) {
    const Acc<T> dot = sum_lanes<P>(sums[k]);
    if (sizeof(T) == 2 && args.out_is_half) {
      static_cast<T*>(args.out)[first + k] = narrow<T>(dot);
    } else {
      static_cast<Acc<T>*>(args.out)[first + k] = dot;
    }
  }
}

template <class P, bool OnlySelected>
void sddmm(const SddmmArgs& shared, int thread_count) {
  visit_chunks(shared.plan, shared.width, thread_count, [&](const Chunk chunk) {
    const SddmmArgs args = shared;  // a local copy, which no store can alias
    const LastPack<P> last_pack(args.width);
    const Task* lookahead = chunk.first + kTaskPrefetchDistance;
    chunk.visit_tasks(
        get_prefetch_distance(args.width * sizeof(typename P::Scalar)),
        [&](Task task, const i32* columns, const i32* prefetch_columns) LAMBDA_INLINE {
          if (args.plan.col_offsets && lookahead < chunk.last) {
            using T = typename P::Scalar;
            prefetch_row(static_cast<const T*>(args.left), lookahead->row, args.width);
            __builtin_prefetch(static_cast<char*>(args.out) +
                               get_first_entry(*lookahead++) * (args.out_is_half ? sizeof(T) : sizeof(Acc<T>)));
          }
          const i64 first = get_first_entry(task), count = get_length(task);
          i64 k = 0;
          for (; k + kEntriesPerBatch <= count; k += kEntriesPerBatch) {
            dot_entries<P, OnlySelected, kEntriesPerBatch>(args, last_pack, task.row, first + k, columns + k,
                                                           prefetch_columns + k);
          }
          for (; k < count; ++k)
            dot_entries<P, OnlySelected, 1>(args, last_pack, task.row, first + k, columns + k, prefetch_columns + k);
        });
  });
}

}  // namespace

void run(const SddmmArgs& args, LaunchConfig launch) {
  dispatch_scalar_type(launch.type, [&](auto scalar) {
    using T = decltype(scalar);
    if constexpr (!is_complex<T> && !is_same<T, i64>) {  // only gradients use arg_indices
      if (args.arg_indices) return sddmm<Pack<T>, true>(args, launch.thread_count);
    }
    sddmm<FastestPack<T>, false>(args, launch.thread_count);
  });
}

}  // namespace INSTRUCTION_SET
