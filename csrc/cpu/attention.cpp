// Graph attention (contract: common/attention.h). A thread processes a row head by head, with its sums in L1.
#include <cmath>
#include <vector>

#include "common/attention_passes.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kWorkPerFeature = 4;  // relative to SpMM

// e^x for x < 88, accurate to 2 ulp. Subnormal results are flushed to zero.
KERNEL_INLINE Floats compute_exps(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
  const Floats shifted = multiply_add(x, Floats{} + 1.44269504f, Floats{} + kShift), power = shifted - kShift;
  const Floats remainder =
      multiply_add(power, Floats{} + 2.12194440e-4f, multiply_add(power, Floats{} - 0.693359375f, x));
  Floats series = Floats{} + 1.f / 5040;
  UNROLL
  for (const float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = multiply_add(series, remainder, Floats{} + factor);
  }
  return x < -86.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

template <bool IsLast>
struct PartIndex {
  int index;
  operator int() const { return index; }
};

template <class P>
class Worker {
 public:
  using Scalar = typename P::Scalar;
  using Part = typename P::Lanes;
  using Row = Part*;
  static constexpr int kBatch = 16;

 private:
  using T = Scalar;
  using A = Acc<T>;
  static constexpr int kMaxScratchRows = 5;  // upper bound on the rows that a RowAccumulator allocates

  const i64 head_count_, width_;
  const int full_part_count_, part_count_;
  const LastPack<P> last_;
  std::vector<Part> memory_;  // two weight rows per head, followed by the scratch rows
  Part* next_free_ = nullptr;
  i64 head_ = 0;
  Task task_{};
  const i32 *columns_ = nullptr, *prefetch_columns_ = nullptr;

  MEMBER_INLINE Part load_part(const T* row, const T*, PartIndex<false> f) const {
    return P::load(row + f * P::kLanes);
  }
  MEMBER_INLINE Part load_part(const T* row, const T* end, PartIndex<true>) const { return last_.load(row, end); }
  MEMBER_INLINE Row allocate_row() { return (next_free_ += part_count_) - part_count_; }

  // Copies one head's weights to the lane layout of load_part.
  void pack_weights(const A* weights, Part* to) const {
    for (int index = 0; index < part_count_; ++index) {
      const i64 first = index * i64(P::kLanes), start = index < full_part_count_ ? first : last_.start;
      A lanes[P::kLanes] = {};
      for (i64 feature = first; feature < minimum(width_, first + P::kLanes); ++feature) {
        lanes[feature - start] = weights[feature];
      }
      to[index] = P::load_unrounded(lanes);
    }
  }

 public:
  struct Batch {
    const Worker& worker;
    i64 first;
    int count;
    const i32 *columns, *prefetch_columns;

    static bool has_entry(int) { return true; }

    template <class Visit>
    MEMBER_INLINE void visit_entries(Visit visit) const {
      for (int k = 0; k < count; ++k) visit(k);
    }

    struct EdgeValues {
      const A* values;  // may be null, and is then never read
      i64 first;

      MEMBER_INLINE A operator[](int k) const { return values[first + k]; }
    };

    MEMBER_INLINE EdgeValues load_edge_values(const AttentionArgs& args) const {
      return {static_cast<const A*>(args.edge_values), first};
    }

    struct Rows {
      const Worker& worker;
      const T *end, *rows[kBatch];

      template <class Index>
      MEMBER_INLINE Part operator()(int k, Index f) const {
        return worker.load_part(rows[k], end, f);
      }
    };

    MEMBER_INLINE Rows gather(const void* features, i64 node_count) const {
      const i64 head_count = worker.head_count_, head = worker.head_, width = worker.width_;
      const T* base = static_cast<const T*>(features);
      Rows gathered{worker, base + node_count * head_count * width};
      visit_entries([&](int k) LAMBDA_INLINE {
        prefetch_row(base, prefetch_columns[k] * head_count + head, width);
        gathered.rows[k] = base + (columns[k] * head_count + head) * width;
      });
      return gathered;
    }

    MEMBER_INLINE TargetStats<A> load_target_stats(const TargetStats<A>* base, int k) const {
      __builtin_prefetch(base + prefetch_columns[k] * worker.head_count_ + worker.head_);
      return base[columns[k] * worker.head_count_ + worker.head_];
    }
  };

  __attribute__((noinline)) explicit Worker(const AttentionArgs& args)
      : head_count_(args.head_count),
        width_(args.width),
        full_part_count_(width_ / P::kLanes),
        part_count_(ceil_div(width_, P::kLanes)),
        last_(width_),
        memory_((2 * head_count_ + kMaxScratchRows) * part_count_) {
    const A* second_weights = static_cast<const A*>(args.is_v2 ? args.edge_weights : args.target_weights);
    for (head_ = 0; head_ < head_count_; ++head_) {
      pack_weights(static_cast<const A*>(args.source_weights) + head_ * width_, get_source_weights());
      if (second_weights) pack_weights(second_weights + head_ * width_, get_target_weights());
    }
  }

  MEMBER_INLINE void start_head(i64 head, Task task, const i32* columns, const i32* prefetch_columns) {
    head_ = head, task_ = task, columns_ = columns, prefetch_columns_ = prefetch_columns;
    next_free_ = memory_.data() + 2 * head_count_ * part_count_;
  }

  template <class Visit>
  MEMBER_INLINE void visit_batches(Visit visit) const {
    for (int offset = 0; offset < get_length(task_); offset += kBatch) {
      const int count = minimum(kBatch, get_length(task_) - offset);
      visit(Batch{*this, get_first_entry(task_) + offset, count, columns_ + offset, prefetch_columns_ + offset});
    }
  }

  template <class Visit>
  MEMBER_INLINE void visit_parts(Visit visit) const {
    for (int index = 0; index < full_part_count_; ++index) visit(PartIndex<false>{index});
    if (part_count_ > full_part_count_) visit(PartIndex<true>{full_part_count_});
  }

  template <class Add>
  MEMBER_INLINE A reduce_parts(Add add) const {
    Part total{};
    visit_parts([&](auto f) LAMBDA_INLINE { total = add(f, total); });
    return sum_lanes<P>(total);
  }

  MEMBER_INLINE Row get_source_weights() { return memory_.data() + head_ * part_count_; }
  MEMBER_INLINE Row get_target_weights() { return get_source_weights() + head_count_ * part_count_; }
  // Only GAT has target weights and only GATv2 has a row of edge weights, so they share their memory.
  MEMBER_INLINE Row get_edge_weights() { return get_target_weights(); }

  MEMBER_INLINE Row make_zero_row() {
    const Row row = allocate_row();
    for (int index = 0; index < part_count_; ++index) row[index] = Part{};
    return row;
  }

  MEMBER_INLINE Row load(const T* from) {
    const Row row = allocate_row();
    visit_parts([&](auto f) LAMBDA_INLINE { row[f] = load_part(from, from + width_, f); });
    return row;
  }

  // The last part is stored first, since the previous part holds the valid values of the overlapping lanes.
  template <class Value>
  MEMBER_INLINE void store(T* to, Value value) const {
    if (part_count_ > full_part_count_) {
      const auto rounded = P::round(value(PartIndex<true>{full_part_count_}));
      if (full_part_count_) {
        write(to + last_.start, rounded);
      } else {
        std::memcpy(to, &rounded, width_ * sizeof(T));
      }
    }
    for (int index = 0; index < full_part_count_; ++index)
      write(to + index * P::kLanes, P::round(value(PartIndex<false>{index})));
  }

  MEMBER_INLINE void store_unrounded(A* to, Row row) const {
    for (int index = 0; index < full_part_count_; ++index) P::store_unrounded(to + index * P::kLanes, row[index]);
    if (part_count_ == full_part_count_) return;
    A lanes[P::kLanes];
    P::store_unrounded(lanes, row[full_part_count_]);
    const i64 first = full_part_count_ * i64(P::kLanes);
    std::memcpy(to + first, lanes + (first - last_.start), (width_ - first) * sizeof(A));
  }

  MEMBER_INLINE void store_partial(A* partial, int row, int f, Part x) const {
    write(partial + (row * part_count_ + f) * P::kLanes, x);
  }
  MEMBER_INLINE Part load_partial(const A* partial, int row, int f) const {
    return read<Part>(partial + (row * part_count_ + f) * P::kLanes);
  }

  static bool is_first_lane() { return true; }
  KERNEL_INLINE Part broadcast(A x) { return P::broadcast(x); }
  KERNEL_INLINE Part multiply_add(Part a, Part b, Part sum) { return INSTRUCTION_SET::multiply_add(a, b, sum); }
  KERNEL_INLINE Part select_if_positive(Part x, Part if_true, Part if_false) {
    return INSTRUCTION_SET::select_if_positive(x, if_true, if_false);
  }
  KERNEL_INLINE bool has_dropout(const DropoutParams& dropout) { return dropout.seed; }
  KERNEL_INLINE bool has_edge_term(const AttentionArgs& args) { return args.edge_weights; }
  KERNEL_INLINE A compute_log(A x) { return std::log(x); }

  // Branchless, since the condition is unpredictable.
  KERNEL_INLINE A select_scalar(bool condition, A if_true, A if_false) {
    const A choices[] = {if_false, if_true};
    return choices[condition];
  }

  KERNEL_INLINE A compute_exp(A x) {
    if constexpr (is_same<A, float>) {
      return compute_exps(Floats{x})[0];
    } else {
      return std::exp(x);
    }
  }

  KERNEL_INLINE void apply_exp(A (&x)[kBatch], A offset) {
    if constexpr (is_same<A, float>) {
      UNROLL
      for (int k = 0; k < kBatch; k += kVectorBytes / 4) write(x + k, compute_exps(read<Floats>(x + k) - offset));
    } else {
      for (A& value : x) value = std::exp(value - offset);
    }
  }
};

// Processes a task or, if long_row is non-null, combines its splits. One instantiation for both halves the compile
// time.
template <class P, Pass kPass, bool kV2, bool kEdgeTerm>
__attribute__((noinline)) void process_row(const AttentionArgs& args, Worker<P>& worker, Task task, const i32* columns,
                                           const i32* prefetch_columns, const LongRow* long_row) {
  for (i64 head = 0; head < args.head_count; ++head) {
    worker.start_head(head, task, columns, prefetch_columns);
    RowAccumulator<kPass, kV2, kEdgeTerm, Worker<P>> accumulator(args, worker, task.row, head);
    long_row ? accumulator.combine_splits(*long_row) : accumulator.accumulate_entries();
    task.partial_index == kUnsplitRow ? accumulator.write(task.row) : accumulator.save_partial(task.partial_index);
  }
}

// GAT's edge term costs one predictable branch per entry, so a single instantiation covers both cases and saves compile
// time. GATv2's is in the loops over features.
template <class P, Pass kPass>
auto select_kernel(const AttentionArgs& args) {
  if (!args.is_v2) return process_row<P, kPass, false, true>;
  return args.edge_weights ? process_row<P, kPass, true, true> : process_row<P, kPass, true, false>;
}

template <class P>
void attend(const AttentionArgs& args, int thread_count) {
  const auto kernel = args.pass_id == Pass::forward       ? select_kernel<P, Pass::forward>(args)
                      : args.pass_id == Pass::target_grad ? select_kernel<P, Pass::target_grad>(args)
                                                          : select_kernel<P, Pass::source_grad>(args);
  const i64 feature_count = args.head_count * args.width,
            distance = get_prefetch_distance(feature_count * sizeof(typename P::Scalar));
  visit_chunks(args.plan, kWorkPerFeature * feature_count, thread_count, [&](const Chunk chunk) {
    Worker<P> worker(args);
    chunk.visit_tasks(distance, [&](Task task, const i32* columns, const i32* prefetch_columns) {
      kernel(args, worker, task, columns, prefetch_columns, nullptr);
    });
  });

  if (args.plan.long_row_count == 0) return;
  Worker<P> worker(args);  // one thread suffices, since each partial result covers thousands of entries
  for (const LongRow* long_row = args.plan.long_rows; long_row < args.plan.long_rows + args.plan.long_row_count;
       ++long_row) {
    kernel(args, worker, {0, i32(long_row->row), kUnsplitRow}, nullptr, nullptr, long_row);
  }
}

}  // namespace

void run(const AttentionArgs& args, LaunchConfig launch) {
  dispatch_scalar_type(launch.type, [&](auto scalar) {
    using T = decltype(scalar);
    if constexpr (!is_complex<T> && !is_same<T, i64>) attend<FastestPack<T>>(args, launch.thread_count);
  });
}

}  // namespace INSTRUCTION_SET
