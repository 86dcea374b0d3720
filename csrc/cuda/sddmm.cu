// SDDMM (contract: common/sddmm.h). A group of lanes keeps one slice of a left row in registers and computes LANES dot
// products at a time. Each launch accumulates a range of slices, so a narrow slice can stay in L2.
//
// Compiled for:  SCALAR, OUT  the types of the operands and of the result
//                ITEMS        scalars that a lane loads per instruction; divides the width
//                LANES        lanes in a group, a power of two up to 32
//                SELECTED     whether only the terms in arg_indices count
//                BLOCK        threads in a block
#include "common/sddmm.h"
#include "cuda/rows.cuh"

using T = SCALAR;
using A = Acc<T>;

// Reduce-scatter: returns in lane k the sum of all lanes' sums[k], with LANES - 1 shuffles.
template <int Stride = LANES / 2>
KERNEL_INLINE A sum_across_lanes(A (&sums)[LANES], int lane) {
  if constexpr (Stride == 0) {
    return sums[0];
  } else {
    const bool upper = lane & Stride;
#pragma unroll
    for (int k = 0; k < Stride; ++k) {
      const A low = sums[k], high = sums[k + Stride];
      sums[k] = (upper ? high : low) + shuffle_from_lane<LANES>(upper ? low : high, lane ^ Stride);
    }
    return sum_across_lanes<Stride / 2>(sums, lane);
  }
}

struct CudaSddmmArgs {
  SddmmArgs common;
  A* partial;  // [nnz]: the sum of the previous slices; may alias the output
  i64 first_slice, end_slice;
};

constexpr int kInFlight = LANES < 4 ? LANES : 4;
constexpr int kSliceWidth = LANES * ITEMS;

KERNEL_INLINE void add_slice(const CudaSddmmArgs& launch, const Task& task, int slice_start) {
  const SddmmArgs& args = launch.common;
  const int lane = threadIdx.x % LANES, width = args.width, feature = slice_start + lane * ITEMS;
  const int lane_length = feature < width ? get_length(task) : 0;
  const T* right = static_cast<const T*>(args.right) + feature;
  const auto read_column = [&](int position) {
    return position < get_length(task) ? __ldg(args.plan.col + get_first_entry(task) + position) : 0;
  };
  i32 next_column = read_column(lane);
  Vector<T, ITEMS> left_items{};
  Vector<i32, ITEMS> selected_ids{};
  if (lane_length) left_items.load(static_cast<const T*>(args.left) + task.row * args.width + feature);
  if (lane_length && SELECTED) selected_ids.load(args.arg_indices + task.row * args.width + feature);

  for (int offset = 0; any_in_warp(offset < get_length(task)); offset += LANES) {
    const i64 first = get_first_entry(task) + offset;
    const i32 column = next_column;
    next_column = read_column(offset + LANES + lane);
    const bool has_entry = offset + lane < get_length(task);
    const A previous_sum = has_entry && slice_start > 0 ? launch.partial[first + lane] : A{};

    A sums[LANES] = {};
#pragma unroll
    for (int step = 0; step < LANES; step += kInFlight) {
      if (step > 0 && !any_in_warp(offset + step < get_length(task))) break;
      const int remaining = lane_length - offset - step;
      Vector<T, ITEMS> right_items[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const u32 row = shuffle_from_lane<LANES>(column, step + k);
        right_items[k] = {};
        if (k < remaining) right_items[k].load(get_row_address(right, row, width * sizeof(T)));
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
          if (SELECTED && selected_ids.items[item] != i32(first + step + k)) continue;
          sums[step + k] = multiply_add(left_items[item], right_items[k][item], sums[step + k]);
        }
      }
    }
    const A dot = previous_sum + sum_across_lanes(sums, lane);
    if (!has_entry) continue;
    if (slice_start + kSliceWidth < width) {
      launch.partial[first + lane] = dot;
    } else {
      static_cast<OUT*>(args.out)[first + lane] = narrow<OUT>(dot);
    }
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1024 / BLOCK) sddmm(const CudaSddmmArgs args) {
  const Task task = get_group_task<LANES>(args.common.plan);
#pragma unroll 1
  for (int slice = args.first_slice; slice < args.end_slice; ++slice) add_slice(args, task, slice * kSliceWidth);
}
