// SpMM (contract: common/spmm.h). A group of lanes keeps one slice of one task's output in registers.
// Blocks run slice by slice, so a narrow slice of x can stay in L2.
//
// Compiled for:  SCALAR, VALUE  the types of x and of the values (void for ones)
//                REDUCE       sum (also used for mean), min, max or selected
//                ITEMS        scalars that a lane loads per instruction; divides x's stride
//                LANES        lanes in a group, a power of two up to 32
//                PADDED       whether x's stride exceeds the width
//                BLOCK        threads in a block
#include "common/spmm.h"
#include "cuda/rows.cuh"

using T = SCALAR;
using A = Acc<T>;
constexpr Reduce kReduce = Reduce::REDUCE;

// Source rows that a lane loads before using the first, and the target number of resident threads per SM. Measured on
// an H100: half types need their registers anyway, and the other types gain from higher occupancy.
constexpr bool kDeepPipeline = sizeof(T) == 2 && kReduce != Reduce::selected;
constexpr int kInFlight = kDeepPipeline && LANES > 4 ? 8 : 4;  // fewer lanes hold more columns each, and would spill
constexpr int kResidentThreads = kDeepPipeline || kReduce != Reduce::sum || sizeof(A) > 4 ? 1024 : kMaxResidentThreads;
constexpr int kBatch = LANES > kInFlight ? LANES : kInFlight;
constexpr int kPerLane = kBatch / LANES;

// The next kBatch entries of a task, distributed over its lanes so that one coalesced load reads them.
template <class Value>
struct Batch {
  static constexpr bool kWeighted = !is_same<Value, void>;
  i32 columns[kPerLane], entry_ids[kPerLane];
  A weights[kPerLane];

  __device__ Batch(const SpmmArgs& args, const Task& task, int offset) {
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      const int position = offset + k * LANES + threadIdx.x % LANES;
      const i64 entry = get_first_entry(task) + position;
      columns[k] = 0, entry_ids[k] = i32(entry), weights[k] = {};
      if (position >= get_length(task)) continue;
      columns[k] = __ldg(args.plan.col + entry);
      if constexpr (kWeighted) weights[k] = widen(static_cast<const Value*>(args.value)[entry]);
      if (kReduce == Reduce::selected && args.entry_ids) entry_ids[k] = __ldg(args.entry_ids + entry);
    }
  }

  template <class Item>
  KERNEL_INLINE Item broadcast_item(const Item (&items)[kPerLane], int k) {
    return shuffle_from_lane<LANES>(items[kPerLane == 1 ? 0 : k / LANES], k % LANES);
  }
  __device__ u32 get_column(int k) const { return broadcast_item(columns, k); }
  __device__ i32 get_entry_id(int k) const { return broadcast_item(entry_ids, k); }
  __device__ A get_weight(int k) const { return kWeighted ? broadcast_item(weights, k) : A{1}; }
};

// With kDeepPipeline no registers are free to hold the task during the loop, and a spill would be written to L2.
__shared__ Task saved_tasks[kDeepPipeline ? BLOCK / LANES : 1];

// Staging buffer for each lane's items, sized for the largest item type.
__shared__ Vector<char, ITEMS * (sizeof(A) > 4 ? sizeof(A) : 4)> staging[PADDED ? BLOCK / 32 : 1][32];

// Writes each lane's items into `row` (null to write nothing). All lanes of the warp must call this.
template <class Item>
KERNEL_INLINE void store_slice(Item* row, int slice_start, int width, const Vector<Item, ITEMS>& lane_items) {
  const int lane = threadIdx.x % LANES;
  if constexpr (PADDED) {
    // The output's rows are not aligned, so transpose: neighbouring lanes then write neighbouring scalars.
    auto* staged = reinterpret_cast<Vector<Item, ITEMS>*>(staging[threadIdx.x / 32]) + threadIdx.x % 32;
    __syncwarp();
    *staged = lane_items;
    __syncwarp();
    const Item* slice = reinterpret_cast<const Item*>(staged - lane);
    const int count = row ? minimum(width - slice_start, ITEMS * LANES) : 0;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      if (k * LANES + lane < count) row[slice_start + k * LANES + lane] = slice[k * LANES + lane];
    }
  } else if (row && slice_start + lane * ITEMS < width) {
    lane_items.stream_to(row + slice_start + lane * ITEMS);
  }
}

template <Reduce R>
KERNEL_INLINE void reduce_slice(const SpmmArgs& args) {
  Task task = get_group_task<LANES>(args.plan);
  if (kDeepPipeline && threadIdx.x % LANES == 0) saved_tasks[threadIdx.x / LANES] = task;
  const int slice_start = (blockIdx.z * gridDim.y + blockIdx.y) * (LANES * ITEMS);
  const int width = args.width, feature = slice_start + threadIdx.x % LANES * ITEMS;
  const int lane_length = feature < width ? get_length(task) : 0;
  const T* x = static_cast<const T*>(args.x) + feature;
  const u32 stride = args.stride;

  Vector<A, ITEMS> totals{};
  Vector<i32, ITEMS> arg_indices;
  if constexpr (is_extremum<R>) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (lane_length) totals.items[item] = get_reduction_identity<R, A>();
      arg_indices.items[item] = i32(get_first_entry(task));
    }
  }

  Batch<VALUE> next(args, task, 0);
  for (int offset = 0; any_in_warp(offset < get_length(task)); offset += kBatch) {
    const Batch<VALUE> batch = next;
    next = Batch<VALUE>(args, task, offset + kBatch);
#pragma unroll
    for (int step = 0; step < kBatch; step += kInFlight) {
      if (step > 0 && !any_in_warp(offset + step < get_length(task))) break;
      const int remaining = lane_length - offset - step;
      Vector<T, ITEMS> sources[kInFlight];
      Vector<i32, ITEMS> selected_ids[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const u32 column = batch.get_column(step + k);
        if (k >= remaining) continue;
        sources[k].load(get_row_address(x, column, stride * sizeof(T)));
        if (R == Reduce::selected)
          selected_ids[k].load(args.arg_indices + u64(args.entry_ids ? column : task.row) * stride + feature);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int position = step + k;
        const A weight = batch.get_weight(position);
        const i32 entry_id =
            R == Reduce::selected ? batch.get_entry_id(position) : i32(u32(get_first_entry(task)) + offset + position);
        if (k >= remaining) continue;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
          A& total = totals.items[item];
          if constexpr (is_extremum<R>) {
            const A term = weight * sources[k][item];
            if (should_replace<R>(term, total)) total = term, arg_indices.items[item] = entry_id;
          } else if (R == Reduce::sum || selected_ids[k].items[item] == entry_id) {
            total = multiply_add(weight, sources[k][item], total);
          }
        }
      }
    }
  }

  if (kDeepPipeline) __syncwarp(), task = saved_tasks[threadIdx.x / LANES];
  const bool is_unsplit = task.partial_index == kUnsplitRow, is_active = task.row >= 0;
  const i64 target = (is_unsplit ? task.row : task.partial_index) * args.width;
  if (any_in_warp(!is_unsplit)) {
    store_slice(is_unsplit ? nullptr : static_cast<A*>(args.partial) + target, slice_start, width, totals);
  }
  if (R == Reduce::sum && args.reduce == Reduce::mean && lane_length > 1) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) totals.items[item] = totals.items[item] / Real<T>(lane_length);
  }
  if (R == Reduce::sum && args.bias && is_active && feature < width) {
    const T* from = static_cast<const T*>(args.bias) + task.row * args.bias_stride + feature;
    Vector<T, ITEMS> bias;
    if (!PADDED) bias.load(from);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (PADDED && feature + item >= width) break;
      totals.items[item] = add_bias(args, totals.items[item], PADDED ? widen(from[item]) : bias[item]);
    }
  }
  Vector<T, ITEMS> rounded;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) rounded.items[item] = narrow<T>(totals.items[item]);
  store_slice(is_unsplit && is_active ? static_cast<T*>(args.out) + target : nullptr, slice_start, width, rounded);
  if (is_extremum<R> && args.arg_indices) {
    i32* row = (is_unsplit ? args.arg_indices : args.partial_arg_indices) + target;
    store_slice(is_active ? row : nullptr, slice_start, width, arg_indices);
  }
  if (any_in_warp(!is_unsplit) && slice_start < width) {
    constexpr int kSliceWidth = LANES * ITEMS;
    const int slice_count = (width + kSliceWidth - 1) / kSliceWidth;
    const LongRow long_row =
        arrive_at_long_row<LANES>(args.plan, task, args.arrival_counters, slice_start / kSliceWidth, slice_count);
    constexpr int kCount = ITEMS < 4 ? ITEMS : 4;  // more would spill registers
#pragma unroll 1
    for (int item = 0; long_row.split_count && item < ITEMS; item += kCount) {
      combine_splits<R, T, kCount>(args, long_row, slice_start + item * LANES + threadIdx.x % LANES, LANES);
    }
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK, kResidentThreads / BLOCK) spmm(const SpmmArgs args) {
  reduce_slice<kReduce>(args);
}
