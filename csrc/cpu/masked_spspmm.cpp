// The masked sparse product (contract: common/spspmm.h), as intersections of one marked row with many others.
#include <omp.h>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

// A binary search costs about as much as a linear scan of this many entries.
constexpr i64 kSearchCost = 24;
constexpr i64 kTaskChunksPerThread = 256;
constexpr int kMatchesPerChunk = 256;

// A sorted run of columns that other runs are intersected with.
class MarkedRow {
  const i32* col_;
  i64 length_;
  i32* positions_;  // per column, its position in this row plus one, or 0; null if there are too many columns

 public:
  MarkedRow(const i32* col, i64 length, i32* positions) : col_(col), length_(length), positions_(positions) {
    for (i64 position = 0; positions_ && position < length_; ++position) positions_[col_[position]] = i32(position + 1);
  }

  ~MarkedRow() {
    for (i64 position = 0; positions_ && position < length_; ++position) positions_[col_[position]] = 0;
  }

  // Calls match(position in this row, entry of `other`) for each common column, in ascending order.
  template <class Match>
  MEMBER_INLINE void intersect(const i32* other, i64 begin, i64 end, Match match) const {
    if (end - begin > kSearchCost * length_ && length_ > 1) {
      begin = lower_bound(other, begin, end, col_[0]);
      end = lower_bound(other, begin, end, col_[length_ - 1] + 1);
    }
    if (end - begin > (positions_ ? kSearchCost * length_ : length_)) {
      for (i64 position = 0; position < length_; ++position) {
        begin = lower_bound(other, begin, end, col_[position]);
        if (begin < end && other[begin] == col_[position]) match(position, begin);
      }
    } else if (!positions_) {
      for (i64 entry = begin, position = 0; entry < end; ++entry) {
        position = lower_bound(col_, position, length_, other[entry]);
        if (position < length_ && col_[position] == other[entry]) match(position, entry);
      }
    } else {
      // Matches are compacted first, because a branch per entry would be unpredictable.
      for (; begin < end; begin += kMatchesPerChunk) {
        i32 match_offsets[kMatchesPerChunk];
        int count = 0;
        for (i32 offset = 0, stop = minimum<i64>(kMatchesPerChunk, end - begin); offset < stop; ++offset) {
          match_offsets[count] = offset;
          count += positions_[other[begin + offset]] != 0;
        }
        for (int k = 0; k < count; ++k)
          match(positions_[other[begin + match_offsets[k]]] - 1, begin + match_offsets[k]);
      }
    }
  }
};

template <class A>
void multiply_task(const MaskedArgs& args, const Task& task, i32* positions) {
  const Csr left = args.product.left, right = args.product.right;
  const i64 begin = left.rowptr[task.row], end = left.rowptr[task.row + 1];
  const i32* mask = args.mask.col + get_first_entry(task);
  A* out = static_cast<A*>(args.product.out) + get_first_entry(task);
  for (int position = 0; position < get_length(task); ++position) out[position] = A{};
  if (get_length(task) == 0 || begin == end) return;

  if (args.product.right_is_transposed) {
    const MarkedRow marked(left.col + begin, end - begin, positions);
    for (int position = 0; position < get_length(task); ++position) {
      A sum{};
      marked.intersect(right.col, right.rowptr[mask[position]], right.rowptr[mask[position] + 1],
                       [&](i64 left_position, i64 right_entry) {
                         sum = sum + read_value<A>(left, begin + left_position) * read_value<A>(right, right_entry);
                       });
      out[position] = sum;
    }
    return;
  }
  const MarkedRow marked(mask, get_length(task), positions);
  const bool is_split = task.partial_index != kUnsplitRow;
  for (i64 entry = begin; entry < end; ++entry) {
    const A scale = read_value<A>(left, entry);
    i64 first = right.rowptr[left.col[entry]], last = right.rowptr[left.col[entry] + 1];
    if (is_split) {
      first = lower_bound(right.col, first, last, mask[0]);
      last = lower_bound(right.col, first, last, mask[get_length(task) - 1] + 1);
    }
    marked.intersect(right.col, first, last, [&](i64 position, i64 right_entry) {
      out[position] = out[position] + scale * read_value<A>(right, right_entry);
    });
  }
}

template <class A>
void multiply_masked(const MaskedArgs& args, int thread_count) {
  const i64 task_count = args.mask.task_count, chunk = ceil_div(task_count, thread_count * kTaskChunksPerThread);
#pragma omp parallel num_threads(thread_count)
  {
    i32* positions = args.positions ? args.positions + omp_get_thread_num() * args.column_count : nullptr;
    if (positions) std::memset(positions, 0, args.column_count * sizeof(i32));
#pragma omp for schedule(dynamic, chunk)
    for (i64 task = 0; task < task_count; ++task) multiply_task<A>(args, args.mask.tasks[task], positions);
  }
}

}  // namespace

void run(const MaskedArgs& args, LaunchConfig launch) {
  const int thread_count = minimum<i64>(launch.thread_count, args.thread_count);
  dispatch_scalar_type(launch.type, [&](auto scalar) { multiply_masked<Acc<decltype(scalar)>>(args, thread_count); });
}

}  // namespace INSTRUCTION_SET
