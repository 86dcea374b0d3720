// The pattern of sparse times sparse (contract: common/spspmm.h). A warp sorts the columns of a row with few
// products in its registers; a block sets those of any other row in a bitmap, a window of columns at a time.
//
// Compiled for:  FILL         0 to count each row's columns, 1 to write them
//                BLOCK        threads in a block of sort_rows
//                WIDE_BLOCK   threads in a block of bitmap_rows
#include "cuda/spspmm.cuh"

struct PatternArgs {
  Product product;
  i32* wide_rows;  // [a.row_count]: the rows that the count step of sort_rows defers to bitmap_rows
  u64* counters;   // zero before counting; see Counter
};

enum Counter { kWideRowCount, kCountedNnz, kNextToCount, kNextToFill };

constexpr int kMaxKeysPerLane = 16;
constexpr int kMaxSortedProducts = kMaxKeysPerLane * kWarpSize;
constexpr i32 kNoColumn = 0x7fffffff;

// Sorts Keys * 32 keys, of which lane l holds those from index l * Keys. This bitonic network has only ascending
// comparators: each merge starts by comparing mirrored positions.
template <int Keys>
KERNEL_INLINE void sort_in_warp(i32 (&keys)[Keys]) {
#pragma unroll
  for (int size = 2; size <= Keys * kWarpSize; size *= 2) {
#pragma unroll
    for (int half = size / 2; half > 0; half /= 2) {
      const int flip = half == size / 2 ? size - 1 : half;
      const bool upper_lane = get_lane_index() & (half / Keys);
      i32 others[Keys];
#pragma unroll
      for (int k = 0; k < Keys; ++k) {
        others[k] = keys[k ^ (flip % Keys)];
        if (half >= Keys) others[k] = __shfl_xor_sync(kFullWarpMask, others[k], flip / Keys);
      }
#pragma unroll
      for (int k = 0; k < Keys; ++k) {
        const bool upper = half >= Keys ? upper_lane : (k & half) != 0;
        keys[k] = upper ? max(keys[k], others[k]) : min(keys[k], others[k]);
      }
    }
  }
}

// Returns the number of distinct columns in `list` and, if FILL, writes them back in ascending order.
template <int Keys>
KERNEL_INLINE int sort_distinct(i32* list, int length) {
  if constexpr (Keys < kMaxKeysPerLane) {
    if (length > Keys * kWarpSize) return sort_distinct<2 * Keys>(list, length);
  }
  const int lane = get_lane_index();
  i32 keys[Keys];
#pragma unroll
  for (int k = 0; k < Keys; ++k) keys[k] = k * kWarpSize + lane < length ? list[k * kWarpSize + lane] : kNoColumn;
  sort_in_warp(keys);

  const i32 previous_key = __shfl_up_sync(kFullWarpMask, keys[Keys - 1], 1);
  const auto is_new = [&](int k) {
    return keys[k] != kNoColumn && keys[k] != (k ? keys[k - 1] : lane ? previous_key : -1);
  };
  int lane_count = 0;
#pragma unroll
  for (int k = 0; k < Keys; ++k) lane_count += is_new(k);
  const int end = scan_warp(lane_count);
  if (FILL) {
    __syncwarp();
    int position = end - lane_count;
#pragma unroll
    for (int k = 0; k < Keys; ++k) {
      if (is_new(k)) list[position++] = keys[k];
    }
    __syncwarp();
  }
  return shuffle_from_lane<kWarpSize>(end, kWarpSize - 1);
}

// A warp for each row.
extern "C" __global__ void __launch_bounds__(BLOCK) sort_rows(const PatternArgs args) {
  __shared__ i32 lists[BLOCK / kWarpSize][kMaxSortedProducts];
  const Csr &a = args.product.a, &b = args.product.b;
  const i64 row = get_thread_index() / kWarpSize;
  if (row >= a.row_count) return;
  const int lane = get_lane_index();
  i32* list = lists[threadIdx.x / kWarpSize];

  int product_count = 0, max_length = 0;
  for (i64 first = a.rowptr[row], end = a.rowptr[row + 1]; first < end && product_count <= kMaxSortedProducts;
       first += kWarpSize) {
    i64 begin = 0;
    int length = 0;
    if (first + lane < end) {
      const i64* source = b.rowptr + a.col[first + lane];
      begin = source[0], length = source[1] - begin;
    }
    max_length = max(max_length, length);
    const ConcatenatedRuns runs(begin, min(length, kMaxSortedProducts + 1));
    if (product_count + runs.total <= kMaxSortedProducts) {
      for (int position = lane; position - lane < runs.total; position += kWarpSize) {
        const i64 entry = runs.get_entry(position, runs.find_lane(position));
        if (position < runs.total) list[product_count + position] = b.col[entry];
      }
    }
    product_count += runs.total;
  }
  __syncwarp();

  if (product_count <= kMaxSortedProducts) {
    const int count = sort_distinct<1>(list, product_count);
    if (!FILL && lane == 0) args.product.rowptr[row + 1] = count;
    for (int k = lane; FILL && k < count; k += kWarpSize) args.product.col[args.product.rowptr[row] + k] = list[k];
  } else if (!FILL) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2)
      max_length = max(max_length, __shfl_xor_sync(kFullWarpMask, max_length, step));
    if (lane > 0) return;
    args.product.rowptr[row + 1] = max_length;  // a lower bound, until bitmap_rows has counted
    args.wide_rows[atomicAdd(args.counters + kWideRowCount, 1)] = row;
  }
}

constexpr int kWarps = WIDE_BLOCK / kWarpSize;
// Keeps sizeof(Shared) within the 48 KB of static shared memory that every GPU supports.
constexpr int kWindowWords = 7168;
constexpr int kLongRun = 128;  // the entire block processes a row of b of at least this length
constexpr int kShortRunLanes = 8;

struct Shared {
  u32 bits[kWindowWords];  // all zero between windows
  union {
    struct {
      i64 begins[WIDE_BLOCK];
      i32 lengths[WIDE_BLOCK];
    } runs;  // long runs are stored from the front, short runs from the back
    unsigned short staged[kWarps][kWarpSize * 32];
  };
  int long_runs, short_runs, warp_counts[kWarps];
  i32 next_column;  // the smallest column beyond the window
  i64 row;
};

// Sets the bits of the row's columns in [low, high).
KERNEL_INLINE void mark_window(const Product& product, i64 row, i32 low, i32 high, Shared& shared) {
  const Csr &a = product.a, &b = product.b;
  const auto mark_run = [&](int run, int first, int stride) {
    const i32* col = b.col + shared.runs.begins[run];
    const int length = shared.runs.lengths[run];
#pragma unroll 4
    for (int k = first; k < length; k += stride) {
      const u32 column = __ldg(col + k) - low;
      atomicOr(shared.bits + column / 32, 1u << column % 32);
    }
  };
  for (i64 first = a.rowptr[row], last = a.rowptr[row + 1]; first < last; first += WIDE_BLOCK) {
    if (threadIdx.x == 0) shared.long_runs = shared.short_runs = 0;
    __syncthreads();
    if (first + threadIdx.x < last) {
      const i64* source = b.rowptr + a.col[first + threadIdx.x];
      const i64 begin = low > 0 ? lower_bound(b.col, source[0], source[1], low) : source[0];
      const i64 end = high < b.column_count ? lower_bound(b.col, begin, source[1], high) : source[1];
      if (end < source[1]) atomicMin(&shared.next_column, b.col[end]);
      const int run =
          end - begin >= kLongRun ? atomicAdd(&shared.long_runs, 1) : WIDE_BLOCK - 1 - atomicAdd(&shared.short_runs, 1);
      shared.runs.begins[run] = begin, shared.runs.lengths[run] = end - begin;
    }
    __syncthreads();
    for (int run = threadIdx.x / kShortRunLanes; run < shared.short_runs; run += WIDE_BLOCK / kShortRunLanes) {
      mark_run(WIDE_BLOCK - 1 - run, threadIdx.x % kShortRunLanes, kShortRunLanes);
    }
    if (shared.long_runs >= kWarps * 2) {
      for (int run = threadIdx.x / kWarpSize; run < shared.long_runs; run += kWarps)
        mark_run(run, get_lane_index(), kWarpSize);
    } else {
      for (int run = 0; run < shared.long_runs; ++run) mark_run(run, threadIdx.x, WIDE_BLOCK);
    }
    __syncthreads();
  }
}

// Counts the window's columns, writes them to `out` when filling, and clears their bits.
KERNEL_INLINE int drain_window(i32 low, i32 high, i32* out, Shared& shared) {
  const int lane = get_lane_index(), warp = threadIdx.x / kWarpSize, word_count = ceil_div(high - low, 32);
  const int words_per_warp = ceil_div(word_count, WIDE_BLOCK) * kWarpSize, first = warp * words_per_warp,
            last = min(first + words_per_warp, word_count);
  int lane_count = 0;
  for (int word = first + lane; word < last; word += kWarpSize) {
    lane_count += __popc(shared.bits[word]);
    if (!FILL) shared.bits[word] = 0;
  }
  lane_count = scan_warp(lane_count);
  if (lane == kWarpSize - 1) shared.warp_counts[warp] = lane_count;
  __syncthreads();
  int count = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (FILL && other == warp) out += count;
    count += shared.warp_counts[other];
  }

  // Each lane unpacks one word into shared memory, so that the warp's writes are coalesced.
  unsigned short* staged = shared.staged[warp];
  for (int start = first; FILL && start < last; start += kWarpSize) {
    u32 word = start + lane < last ? shared.bits[start + lane] : 0;
    if (!any_in_warp(word != 0)) continue;
    if (word) shared.bits[start + lane] = 0;
    const int end = scan_warp(__popc(word)), total = shuffle_from_lane<kWarpSize>(end, kWarpSize - 1);
    for (int position = end - __popc(word); word; word &= word - 1) staged[position++] = lane * 32 + __ffs(word) - 1;
    __syncwarp();
    for (int k = lane; k < total; k += kWarpSize) out[k] = low + start * 32 + staged[k];
    __syncwarp();
    out += total;
  }
  return count;
}

// Accepts any number of blocks, which take rows from wide_rows through an atomic counter.
extern "C" __global__ void __launch_bounds__(WIDE_BLOCK) bitmap_rows(const PatternArgs args) {
  __shared__ Shared shared;
  const Product& product = args.product;
  const u64 wide_row_count = args.counters[kWideRowCount];
  if (blockIdx.x >= wide_row_count) return;
  for (int word = threadIdx.x; word < kWindowWords; word += WIDE_BLOCK) shared.bits[word] = 0;

  for (i64 counted = 0;;) {
    if (threadIdx.x == 0) {
      const u64 next = atomicAdd(args.counters + (FILL ? kNextToFill : kNextToCount), 1);
      const bool exceeds_limit = !FILL && i64(atomicAdd(args.counters + kCountedNnz, counted)) > product.max_nnz;
      shared.row = next < wide_row_count && !exceeds_limit ? args.wide_rows[next] : -1;
    }
    __syncthreads();
    const i64 row = shared.row;
    if (row < 0) return;
    counted = 0;
    for (i32 low = 0; low != kNoColumn;) {
      const i32 high = minimum(i64(low) + kWindowWords * 32, product.b.column_count);
      if (threadIdx.x == 0) shared.next_column = kNoColumn;
      mark_window(product, row, low, high, shared);
      const i32 next = shared.next_column;
      counted += drain_window(low, high, FILL ? product.col + product.rowptr[row] + counted : nullptr, shared);
      low = next;
    }
    if (!FILL && threadIdx.x == 0) product.rowptr[row + 1] = counted;
  }
}
