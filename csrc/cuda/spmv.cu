// The sum or mean of an SpMM of width 1 (contract: common/spmm.h). A block computes the terms of one tile in entry
// order, across row boundaries, and then reduces them by row.
//
// On an H100 the kernel is bound by cache-line requests: one gathered scalar costs as much as 32 column indices. Each
// warp therefore starts its index loads at a line boundary, which saves 5% of the time.
//
// Compiled for:  SCALAR, VALUE  the types of x and of the values (void for ones)
//                BLOCK          threads in a block
#include "common/spmm.h"
#include "cuda/tiles.cuh"

using T = SCALAR;
using A = Acc<T>;
constexpr int kMaxTerms = TILE_STEPS + TILE_SLACK + 32, kInFlight = kMaxTerms / BLOCK;
constexpr int kMaxTermsPerLane = 32;  // a longer row is reduced by its entire warp
static_assert(kMaxTerms % BLOCK == 0);

__shared__ A terms[kMaxTerms];

// A range of indices into `terms`, whose element 0 is entry `first`.
struct Span {
  int begin, end;
};

KERNEL_INLINE void compute_terms(const SpmmArgs& args, i64 first, Span tile) {
  const auto is_inside = [&](int k) { return u32(k * BLOCK + threadIdx.x - tile.begin) < tile.end - tile.begin; };
  const i64 thread_entry = first + threadIdx.x;
  i32 columns[kInFlight];
  A weights[kInFlight];
  Vector<T, 1> sources[kInFlight];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (!is_inside(k)) continue;
    columns[k] = __ldg(args.plan.col + thread_entry + k * BLOCK),
    weights[k] = read_weight<VALUE, A>(args, thread_entry + k * BLOCK);
  }
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (is_inside(k)) sources[k].load(static_cast<const T*>(args.x) + columns[k]);
  }
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (is_inside(k)) terms[k * BLOCK + threadIdx.x] = weights[k] * sources[k][0];
  }
}

// Sums a row with a group of `lanes` lanes, a power of two. All lanes of the warp must call this.
KERNEL_INLINE A add_terms(Span row, int lanes) {
  A total{};
#pragma unroll 4
  for (int position = row.begin + (threadIdx.x & (lanes - 1)); position < row.end; position += lanes)
    total = total + terms[position];
  for (int step = lanes / 2; step > 0; step /= 2) total = total + shuffle_from_lane<32>(total, threadIdx.x ^ step);
  return total;
}

// The result is in each group's first lane.
KERNEL_INLINE A add_row(Span row, int lanes) {
  const bool is_long = lanes < 32 && row.end - row.begin > kMaxTermsPerLane * lanes;
  A total = add_terms(is_long ? Span{} : row, lanes);
  for (u32 pending = __ballot_sync(kFullWarpMask, is_long && !(threadIdx.x & (lanes - 1))); pending;
       pending &= pending - 1) {
    const int source_lane = __ffs(pending) - 1;
    const A sum =
        add_terms({shuffle_from_lane<32>(row.begin, source_lane), shuffle_from_lane<32>(row.end, source_lane)}, 32);
    if (threadIdx.x % 32 == source_lane) total = sum;
  }
  return total;
}

KERNEL_INLINE void finish_split(const SpmmArgs& args, const LongRow& long_row, A total) {
  const i64 first_tile = long_row.first_partial / 2;
  static_cast<A*>(args.partial)[long_row.first_partial + blockIdx.x - first_tile] = total;
  __threadfence();
  if (is_last_arrival(args.arrival_counters + first_tile, long_row.split_count)) {
    __threadfence();
    combine_splits<Reduce::sum, T>(args, long_row, 0);
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK, sizeof(A) > 4 ? 1 : 1024 / BLOCK) spmv(const SpmmArgs args) {
  const Plan& plan = args.plan;
  const TileStart start = get_tile_start(plan, blockIdx.x), next = get_tile_start(plan, blockIdx.x + 1);
  const i64 first = start.entry & ~i64(31);
  const Span tile{int(start.entry - first), int(next.entry - first)};
  const int row_count = minimum(next.row + 1, plan.row_count) - start.row;
  const int shift = minimum(31 - __clz(maximum(BLOCK / row_count, 1)), 5), lanes = 1 << shift;
  const auto get_row = [&](int index) { return start.row + minimum(index, row_count - 1); };

  int index = threadIdx.x >> shift;
  i64 begin = __ldg(plan.rowptr + get_row(index)), end = __ldg(plan.rowptr + get_row(index) + 1);
  compute_terms(args, first, tile);
  __syncthreads();

  while (any_in_warp(index < row_count)) {
    const Span span{int(maximum<i64>(begin - first, tile.begin)), int(minimum<i64>(end - first, tile.end))};
    const A total = add_row(index < row_count ? span : Span{}, lanes);
    if (index < row_count && !(threadIdx.x & (lanes - 1))) {
      if (begin >= start.entry && get_row(index) < next.row) {
        write_result<Reduce::sum, T>(args, get_row(index), end - begin, 0, total);
      } else if (begin < next.entry) {
        finish_split(args, get_tile_long_row(get_row(index), begin, end), total);
      }
    }
    index += BLOCK >> shift;
    if (index < row_count) begin = __ldg(plan.rowptr + get_row(index)), end = __ldg(plan.rowptr + get_row(index) + 1);
  }
}
