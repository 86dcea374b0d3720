// The masked sparse product (contract: common/spspmm.h). For each entry of the mask, several threads scan one operand's
// row together and search for each of its columns in the other operand.
//
// Compiled for:  SCALAR             the type of the values and sums
//                TRANSPOSED         MaskedProduct::right_is_transposed
//                THREADS_PER_ENTRY  threads per entry of the mask, a power of two up to 32
//                BLOCK              threads in a block
//                BUCKET             entries per bucket of a directory
//                DIRECTORY_LANES    lanes per task in the `directory` kernel
#include "cuda/spspmm.cuh"

using A = SCALAR;

// A directory narrows the binary search in a row. A row has one bucket per multiple of kBucket among its entry indices.
// The buckets partition the column range evenly, and each stores the offset of the row's first column that belongs to
// it or to a later bucket.
constexpr int kBucket = BUCKET;

struct Buckets {
  i64 first;
  u32 count, scale;

  __device__ Buckets(i64 begin, i64 end, u32 column_scale)
      : first(u64(begin + kBucket - 1) / kBucket),
        count(u64(end + kBucket - 1) / kBucket - first),
        scale(column_scale) {}
  __device__ u32 find_bucket(i32 column) const { return __umulhi(column * scale, count); }
};

struct Directory {
  const i32* offsets;  // [ceil(nnz / kBucket)]
  i64 column_scale;    // floor((2^32 - 1) / column_count)
};

struct DirectoryArgs {
  Plan plan;
  i32* offsets;
  i64 column_scale;
};

// A group of lanes for each task.
extern "C" __global__ void directory(const DirectoryArgs args) {
  const Task task = get_group_task<DIRECTORY_LANES>(args.plan);
  if (get_length(task) == 0) return;
  const i64 begin = args.plan.rowptr[task.row], end = args.plan.rowptr[task.row + 1];
  const Buckets row(begin, end, args.column_scale),
      task_buckets(get_first_entry(task), get_first_entry(task) + get_length(task), 0);
  for (u32 k = threadIdx.x % DIRECTORY_LANES; k < task_buckets.count; k += DIRECTORY_LANES) {
    const u32 bucket = task_buckets.first - row.first + k;
    int low = 0;
    for (int high = end - begin; low < high;) {
      const int middle = low + (high - low) / 2;
      row.find_bucket(__ldg(args.plan.col + begin + middle)) < bucket ? low = middle + 1 : high = middle;
    }
    args.offsets[task_buckets.first + k] = low;
  }
}

struct CudaMaskedArgs {
  MaskedProduct product;
  Directory left, right;
  const i32 *mask_row, *mask_col;
  i64 nnz;
};

// The index of the entry with `column` in the complete row [begin, end), or -1.
KERNEL_INLINE i64 find_entry(const i32* col, const Directory& directory, i64 begin, i64 end, i32 column) {
  int low = 0, high = end - begin;
  if (high > 2 * kBucket) {
    const Buckets buckets(begin, end, directory.column_scale);
    const u32 bucket = buckets.find_bucket(column);
    low = __ldg(directory.offsets + buckets.first + bucket);
    if (bucket + 1 < buckets.count) high = __ldg(directory.offsets + buckets.first + bucket + 1);
  }
  for (col += begin; low < high;) {
    const int middle = low + (high - low) / 2;
    const i32 middle_column = __ldg(col + middle);
    if (middle_column == column) return begin + middle;
    middle_column < column ? low = middle + 1 : high = middle;
  }
  return -1;
}

extern "C" __global__ void __launch_bounds__(BLOCK) masked_spspmm(const CudaMaskedArgs args) {
  // Adjacent lanes search for adjacent columns of one row. With a transposed operand they process consecutive steps of
  // one scan; otherwise the same step of consecutive mask entries.
  constexpr int kEntriesPerBlock = BLOCK / THREADS_PER_ENTRY;
  const int entry_thread = TRANSPOSED ? threadIdx.x % THREADS_PER_ENTRY : threadIdx.x / kEntriesPerBlock;
  const i64 entry = i64(blockIdx.x) * kEntriesPerBlock +
                    (TRANSPOSED ? threadIdx.x / THREADS_PER_ENTRY : threadIdx.x % kEntriesPerBlock);
  const Csr &left = args.product.left, &right = args.product.right;

  A sum{};
  if (entry < args.nnz) {
    const i32 row = args.mask_row[entry], column = args.mask_col[entry];
    const i64 begin = left.rowptr[row], end = left.rowptr[row + 1];
    const auto intersect = [&](const Csr& scanned, i64 first, i64 last, const Csr& other, auto find_match) {
      for (i64 step = first + entry_thread; step < last; step += THREADS_PER_ENTRY) {
        const A value = read_value<A>(scanned, step);
        const i64 match = find_match(__ldg(scanned.col + step));
        if (match >= 0) sum = multiply_add(value, read_value<A>(other, match), sum);
      }
    };
    if (!TRANSPOSED) {
      intersect(left, begin, end, right,
                [&](i32 k) { return find_entry(right.col, args.right, right.rowptr[k], right.rowptr[k + 1], column); });
    } else if (const i64 first = right.rowptr[column], last = right.rowptr[column + 1]; end - begin < last - first) {
      intersect(left, begin, end, right, [&](i32 k) { return find_entry(right.col, args.right, first, last, k); });
    } else {
      intersect(right, first, last, left, [&](i32 k) { return find_entry(left.col, args.left, begin, end, k); });
    }
  }

  if (TRANSPOSED) {
#pragma unroll
    for (int half = THREADS_PER_ENTRY / 2; half > 0; half /= 2)
      sum = sum + shuffle_from_lane<THREADS_PER_ENTRY>(sum, entry_thread ^ half);
  } else {
    __shared__ A sums[BLOCK];
    sums[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; entry_thread == 0 && other < THREADS_PER_ENTRY; ++other)
      sum = sum + sums[threadIdx.x + other * kEntriesPerBlock];
  }
  if (entry_thread == 0 && entry < args.nnz) static_cast<A*>(args.product.out)[entry] = sum;
}
