// Graph attention (contract: common/attention.h). A group of lanes keeps one head of one task in registers.
// Blocks run head by head, so a head's features can stay in L2.
//
// Compiled for:  SCALAR         the type of the features
//                PASS           forward, target_grad or source_grad
//                V2             whether the scores are GATv2's
//                HAS_DROPOUT    whether there is dropout
//                HAS_EDGE_TERM  whether the scores have an edge term
//                ITEMS          scalars per load; divides the width
//                LANES          lanes in a group, a power of two up to 32
//                LOADS          loads per lane that cover the width
#include "common/attention_passes.h"
#include "cuda/rows.cuh"

using T = SCALAR;
using A = Acc<T>;

constexpr Pass kPass = Pass::PASS;
constexpr int kPerLane = LOADS * ITEMS;
// Wider heads are stored in local memory, and their loops are not unrolled.
constexpr int kUnrolledLoads = kPerLane <= 32 ? LOADS : 1;
constexpr int kGatheredRegisters = (V2 && kPass == Pass::source_grad ? 2 : 1) * LOADS * ((ITEMS * sizeof(T) + 3) / 4);

class Worker {
 public:
  using Scalar = T;
  using Part = A;
  static constexpr int kBatch = kGatheredRegisters <= 8 ? 4 : kGatheredRegisters <= 16 ? 2 : 1;

  struct Row {
    A items[kPerLane];

    MEMBER_INLINE A& operator[](int f) { return items[f]; }
    MEMBER_INLINE A operator[](int f) const { return items[f]; }
  };

 private:
  const AttentionArgs& args_;
  const Task task_;
  const int head_;
  i32 next_columns_[kBatch];

  KERNEL_INLINE int get_lane() { return threadIdx.x % LANES; }

  // Calls visit(load, its first feature) for this lane's loads within the width.
  template <class Visit>
  MEMBER_INLINE void visit_loads(Visit visit) const {
#pragma unroll kUnrolledLoads
    for (int load = 0; load < LOADS; ++load) {
      const int feature = (load * LANES + get_lane()) * ITEMS;
      if (feature < int(args_.width)) visit(load, feature);
    }
  }

  template <class Stored>
  MEMBER_INLINE Row load_row(const Stored* from) const {
    Row row{};
    visit_loads([&](int load, int feature) {
      Vector<Stored, ITEMS> stored;
      stored.load(from + feature);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) row[load * ITEMS + item] = stored[item];
    });
    return row;
  }

  MEMBER_INLINE void prefetch_columns(int offset) {
    const i32* columns = args_.plan.col + get_first_entry(task_) + offset;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) next_columns_[k] = offset + k < get_length(task_) ? __ldg(columns + k) : 0;
  }

 public:
  struct Batch {
    const Worker& worker;
    i64 first;
    int count;
    u32 columns[kBatch];

    MEMBER_INLINE bool has_entry(int k) const { return k < count; }

    template <class Visit>
    MEMBER_INLINE void visit_entries(Visit visit) const {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) visit(k);
    }

    struct EdgeValues {
      A items[kBatch];

      MEMBER_INLINE A operator[](int k) const { return items[k]; }
    };

    // Zero for the padding entries.
    MEMBER_INLINE EdgeValues load_edge_values(const AttentionArgs& args) const {
      EdgeValues values{};
      if constexpr (HAS_EDGE_TERM) {
        visit_entries([&](int k) {
          if (has_entry(k)) values.items[k] = __ldg(static_cast<const A*>(args.edge_values) + first + k);
        });
      }
      return values;
    }

    struct Rows {
      Vector<T, ITEMS> stored[kBatch][LOADS];

      MEMBER_INLINE A operator()(int k, int f) const { return stored[k][f / ITEMS][f % ITEMS]; }
    };

    MEMBER_INLINE Rows gather(const void* features, i64) const {
      const u32 width = worker.args_.width, row_bytes = u32(worker.args_.head_count) * width * sizeof(T);
      const T* head = static_cast<const T*>(features) + worker.head_ * width;
      Rows rows{};
      worker.visit_loads([&](int load, int feature) {
        visit_entries([&](int k) {
          if (has_entry(k)) rows.stored[k][load].load(get_row_address(head + feature, columns[k], row_bytes));
        });
      });
      return rows;
    }

    MEMBER_INLINE TargetStats<A> load_target_stats(const TargetStats<A>* all_stats, int k) const {
      Vector<TargetStats<A>, 1> stats;
      stats.load(all_stats + columns[k] * worker.args_.head_count + worker.head_);
      return stats.items[0];
    }
  };

  MEMBER_INLINE Worker(const AttentionArgs& args, const Task& task, int head) : args_(args), task_(task), head_(head) {
    prefetch_columns(0);
  }

  template <class Visit>
  MEMBER_INLINE void visit_batches(Visit visit) {
    for (int offset = 0; any_in_warp(offset < get_length(task_)); offset += kBatch) {
      Batch batch{*this, get_first_entry(task_) + offset, get_length(task_) - offset};
      batch.visit_entries([&](int k) { batch.columns[k] = next_columns_[k]; });
      prefetch_columns(offset + kBatch);
      visit(batch);
    }
  }

  template <class Visit>
  MEMBER_INLINE void visit_parts(Visit visit) const {
#pragma unroll kUnrolledLoads
    for (int load = 0; load < LOADS; ++load) {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) visit(load * ITEMS + item);
    }
  }

  // All lanes of the warp must call this.
  template <class Add>
  MEMBER_INLINE A reduce_parts(Add add) const {
    A total = 0;
    visit_parts([&](int f) { total = add(f, total); });
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) total += __shfl_xor_sync(kFullWarpMask, total, step);
    return total;
  }

  MEMBER_INLINE Row get_source_weights() const {
    return load_row(static_cast<const A*>(args_.source_weights) + head_ * args_.width);
  }
  MEMBER_INLINE Row get_target_weights() const {
    return load_row(static_cast<const A*>(args_.target_weights) + head_ * args_.width);
  }
  MEMBER_INLINE Row get_edge_weights() const {
    return load_row(static_cast<const A*>(args_.edge_weights) + head_ * args_.width);
  }
  MEMBER_INLINE Row make_zero_row() const { return {}; }
  MEMBER_INLINE Row load(const T* from) const { return load_row(from); }

  template <class Stored, class Value>
  MEMBER_INLINE void store(Stored* to, Value value) const {
    visit_loads([&](int load, int feature) {
      Vector<Stored, ITEMS> rounded;
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) rounded.items[item] = narrow<Stored>(value(load * ITEMS + item));
      rounded.stream_to(to + feature);
    });
  }

  MEMBER_INLINE void store_unrounded(A* to, const Row& row) const {
    store(to, [&](int f) { return row[f]; });
  }

  KERNEL_INLINE void store_partial(A* partial, int row, int f, A x) {
    partial[(row * kPerLane + f) * LANES + get_lane()] = x;
  }
  KERNEL_INLINE A load_partial(const A* partial, int row, int f) {
    return partial[(row * kPerLane + f) * LANES + get_lane()];
  }

  KERNEL_INLINE bool is_first_lane() { return get_lane() == 0; }
  KERNEL_INLINE A broadcast(A x) { return x; }
  KERNEL_INLINE A multiply_add(A a, A b, A sum) { return ::multiply_add(a, b, sum); }
  KERNEL_INLINE A select_if_positive(A x, A if_true, A if_false) { return x > 0 ? if_true : if_false; }
  KERNEL_INLINE A select_scalar(bool condition, A if_true, A if_false) { return condition ? if_true : if_false; }
  KERNEL_INLINE A compute_log(A x) { return log(x); }
  KERNEL_INLINE bool has_dropout(const DropoutParams&) { return HAS_DROPOUT; }
  KERNEL_INLINE bool has_edge_term(const AttentionArgs&) { return HAS_EDGE_TERM; }
  KERNEL_INLINE double compute_exp(double x) { return exp(x); }

  // The relative error grows with -x, where the result is negligible beside exp(0) = 1 of the maximum score.
  KERNEL_INLINE float compute_exp(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
  }

  KERNEL_INLINE void apply_exp(A (&x)[kBatch], A offset) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) x[k] = compute_exp(x[k] - offset);
  }
};

extern "C" __global__ void __launch_bounds__(128) attention(const AttentionArgs args) {
  const int head = blockIdx.z * gridDim.y + blockIdx.y;
  if (head >= args.head_count) return;
  const Task task = get_group_task<LANES>(args.plan);
  Worker worker(args, task, head);
  RowAccumulator<kPass, V2, HAS_EDGE_TERM, Worker> accumulator(args, worker, maximum(task.row, 0), head);
  accumulator.accumulate_entries();

  bool is_complete = task.partial_index == kUnsplitRow;
  if (any_in_warp(!is_complete)) {
    if (!is_complete) accumulator.save_partial(task.partial_index);
    const LongRow long_row = arrive_at_long_row<LANES>(args.plan, task, args.arrival_counters, head, args.head_count);
    accumulator.combine_splits(long_row);
    is_complete |= long_row.split_count > 0;
  }
  if (is_complete && task.row >= 0) accumulator.write(task.row);
}
