// The values of sparse times sparse (contract: common/spspmm.h), for a precomputed pattern. A warp accumulates one
// split of a result row in shared memory, without atomics, in an order that depends only on the patterns.
//
// Compiled for:  SCALAR            the result's type
//                A_VALUE, B_VALUE  the operands' types: SCALAR, its accumulator type, or void for ones
//                MAX_SPLIT_LENGTH  the upper bound of split_length, a power of two
//                BLOCK             threads in a block
#include "cuda/spspmm.cuh"

using T = SCALAR;
using A = Acc<T>;

struct ValueArgs {
  Product product;
  i64 nnz, split_length;  // of the result; split_length is a power of two
};

// A row of b of at least this length occupies a warp by itself, and its columns are distinct, so cannot conflict.
constexpr int kLongRun = 64;
constexpr int kTermsInFlight = 4;

template <class Value>
KERNEL_INLINE A read_typed_value(const Csr& matrix, i64 entry) {
  if constexpr (is_same<Value, void>) {
    return A{1};
  } else {
    return widen(static_cast<const Value*>(matrix.value)[entry]);
  }
}

struct RowSplit {
  i32* columns;  // padded with the largest integer
  A* sums;
  int levels;  // of the binary search
  i32 low;
  bool has_gaps;

  // The positions of `queries`, all of which must be in `columns`.
  template <int N>
  __device__ void find_positions(const i32 (&queries)[N], int (&positions)[N]) const {
#pragma unroll
    for (int k = 0; k < N; ++k) positions[k] = has_gaps ? 0 : queries[k] - low;
    if (!has_gaps) return;
#pragma unroll 1  // unrolled, the kernel outgrows the instruction cache
    for (int step = (1 << levels) / 2; step > 0; step /= 2) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (columns[positions[k] + step] <= queries[k]) positions[k] += step;
      }
    }
  }
};

template <int N>
KERNEL_INLINE void add_segment(const Csr& b, const RowSplit& split, i64 begin, int length, A scale) {
  i32 columns[N];
  A values[N];
  int positions[N];
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const int position = k * kWarpSize + get_lane_index();
    columns[k] = position < length ? __ldg(b.col + begin + position) : split.low;
    values[k] = position < length ? read_typed_value<B_VALUE>(b, begin + position) : A{};
  }
  split.find_positions(columns, positions);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k * kWarpSize + get_lane_index() < length)
      split.sums[positions[k]] = multiply_add(scale, values[k], split.sums[positions[k]]);
  }
}

KERNEL_INLINE void add_long_run(const Csr& b, const RowSplit& split, i64 begin, int length, A scale) {
  for (; length > 2 * kWarpSize; begin += kTermsInFlight * kWarpSize, length -= kTermsInFlight * kWarpSize) {
    add_segment<kTermsInFlight>(b, split, begin, length, scale);
  }
  if (length > kWarpSize) {
    add_segment<2>(b, split, begin, length, scale);
  } else if (length > 0) {
    add_segment<1>(b, split, begin, length, scale);
  }
  __syncwarp();
}

// Adds one term per active lane. Terms with the same index are serialized in lane order.
KERNEL_INLINE void add_serialized(const RowSplit& split, bool active, int index, A scale, A value) {
  u32 conflicts = __ballot_sync(kFullWarpMask, active) & ((1u << get_lane_index()) - 1);
#pragma unroll 1
  for (int bit = 1; bit < 1 << split.levels; bit *= 2) {
    const u32 set = __ballot_sync(kFullWarpMask, index & bit);
    conflicts &= index & bit ? set : ~set;
  }
  for (int round = active ? __popc(conflicts) : -1; any_in_warp(round >= 0); --round) {
    if (round == 0) split.sums[index] = multiply_add(scale, value, split.sums[index]);
    __syncwarp();
  }
}

template <int N>
KERNEL_INLINE void add_concatenated_segment(const Csr& b, const RowSplit& split, const ConcatenatedRuns& runs,
                                            int start, A lane_scale) {
  i32 columns[N];
  A factors[N], values[N];
  int positions[N];
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const int position = start + k * kWarpSize + get_lane_index(), source_lane = runs.find_lane(position);
    const i64 entry = runs.get_entry(position, source_lane);
    factors[k] = shuffle_from_lane<kWarpSize>(lane_scale, source_lane);
    columns[k] = position < runs.total ? __ldg(b.col + entry) : split.low;
    values[k] = position < runs.total ? read_typed_value<B_VALUE>(b, entry) : A{};
  }
  split.find_positions(columns, positions);
#pragma unroll
  for (int k = 0; k < N; ++k)
    add_serialized(split, start + k * kWarpSize + get_lane_index() < runs.total, positions[k], factors[k], values[k]);
}

// Each lane supplies one short run.
KERNEL_INLINE void add_short_runs(const Csr& b, const RowSplit& split, i64 begin, int length, A lane_scale) {
  const ConcatenatedRuns runs(begin, length);
  int start = 0;
  for (; runs.total - start > (kTermsInFlight - 1) * kWarpSize; start += kTermsInFlight * kWarpSize) {
    add_concatenated_segment<kTermsInFlight>(b, split, runs, start, lane_scale);
  }
  for (; start < runs.total; start += kWarpSize) add_concatenated_segment<1>(b, split, runs, start, lane_scale);
}

// The part of a row of b within the split's column range, and the value of a that scales it.
struct Run {
  i64 begin;
  int length;
  A scale;
};

// Restricts a run to the columns in [low, high]. The two binary searches are interleaved to hide memory latency.
KERNEL_INLINE void clip_run(const i32* col, Run& run, i32 low, i32 high) {
  const i32* columns = col + run.begin;
  u32 begin_offset = 0, end_offset = 0;
  for (u32 step = 0x80000000u >> __clz(max(run.length, 1)); step > 0; step /= 2) {
    const i32 first = begin_offset + step <= run.length ? __ldg(columns + (begin_offset + step - 1)) : 0x7fffffff;
    const i32 last = end_offset + step <= run.length ? __ldg(columns + (end_offset + step - 1)) : 0x7fffffff;
    begin_offset += first < low ? step : 0;
    end_offset += last <= high ? step : 0;
  }
  run.begin += begin_offset;
  run.length = end_offset - begin_offset;
}

// Each lane supplies one run.
KERNEL_INLINE void add_runs(const Csr& b, const RowSplit& split, const Run& run) {
  for (u32 long_runs = __ballot_sync(kFullWarpMask, run.length >= kLongRun); long_runs; long_runs &= long_runs - 1) {
    const int source_lane = __ffs(long_runs) - 1;
    add_long_run(b, split, shuffle_from_lane<kWarpSize>(run.begin, source_lane),
                 shuffle_from_lane<kWarpSize>(run.length, source_lane),
                 shuffle_from_lane<kWarpSize>(run.scale, source_lane));
  }
  add_short_runs(b, split, run.begin, run.length < kLongRun ? run.length : 0, run.scale);
}

// The row that contains `entry`, by a 32-ary search.
KERNEL_INLINE i64 find_row(const i64* rowptr, i64 row_count, i64 entry) {
  i64 row = 0;
  for (i64 span = row_count; span > 1;) {
    span = ceil_div(span, kWarpSize);
    const i64 probe = row + get_lane_index() * span;
    row += (__popc(__ballot_sync(kFullWarpMask, probe < row_count && rowptr[probe] <= entry)) - 1) * span;
  }
  return row;
}

// A row's splits start at multiples of split_length from its first entry. The last row_count warps take the rows' first
// splits. Each other warp covers split_length entries, in which at most one further split can start.
KERNEL_INLINE Task get_warp_task(const ValueArgs& args) {
  const i64* rowptr = args.product.rowptr;
  const i64 warp = get_thread_index() / kWarpSize, length = args.split_length,
            segment_count = ceil_div(args.nnz, length);
  const bool is_continuation = warp < segment_count;
  const i64 row = is_continuation ? find_row(rowptr, args.product.a.row_count, warp * length) : warp - segment_count;
  if (row >= args.product.a.row_count) return {};
  const i64 begin = rowptr[row], end = rowptr[row + 1];
  const i64 first = is_continuation ? warp * length + (begin & (length - 1)) : begin;
  if (first >= end || (is_continuation && first == begin)) return {};
  return {first << 16 | minimum(length, end - first), i32(row), end - begin > length ? 0 : kUnsplitRow};
}

extern "C" __global__ void __launch_bounds__(BLOCK, sizeof(A) > 4 ? 1 : kMaxResidentThreads / BLOCK)
    spspmm(const ValueArgs args) {
  __shared__ i32 all_columns[BLOCK / kWarpSize][MAX_SPLIT_LENGTH];
  __shared__ A all_sums[BLOCK / kWarpSize][MAX_SPLIT_LENGTH];
  const Task task = get_warp_task(args);
  const int lane = get_lane_index(), count = get_length(task);
  if (count == 0) return;

  const Csr &a = args.product.a, &b = args.product.b;
  const i64 first = a.rowptr[task.row], last = a.rowptr[task.row + 1];
  const i32* col = args.product.col + get_first_entry(task);
  const i32 low = __ldg(col), high = __ldg(col + count - 1);
  const RowSplit split{all_columns[threadIdx.x / kWarpSize], all_sums[threadIdx.x / kWarpSize], 32 - __clz(count - 1),
                       low, high - low >= count};
#pragma unroll 4
  for (int index = lane; index < 1 << split.levels; index += kWarpSize) {
    split.columns[index] = index < count ? __ldg(col + index) : 0x7fffffff;
    split.sums[index] = A{};
  }
  __syncwarp();

  for (i64 entry = first + lane; entry - lane < last; entry += kWarpSize) {
    Run run{};
    if (entry < last) {
      const i64* source = b.rowptr + __ldg(a.col + entry);
      run = {source[0], int(source[1] - source[0]), read_typed_value<A_VALUE>(a, entry)};
    }
    if (task.partial_index != kUnsplitRow) clip_run(b.col, run, low, high);
    add_runs(b, split, run);
  }

  T* out = static_cast<T*>(args.product.value) + get_first_entry(task);
  for (int index = lane; index < count; index += kWarpSize) out[index] = narrow<T>(split.sums[index]);
}
