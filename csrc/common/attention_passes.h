// The passes of common/attention.h, for both devices. A device's Worker defines how one head's features are stored:
//
//   Row, Part            a head's features, and the subset that one instruction processes (see visit_parts)
//   visit_batches        visits a task's entries, up to kBatch at a time
//   batch.visit_entries  visits a batch's entries. A GPU also visits the padding, whose gathered rows are zeros.
#pragma once

#include "common/attention.h"

// Row, or an empty type if it is unused. A GPU stores wide rows in local memory, where even unused ones are zeroed.
template <bool kIsUsed, class Row>
struct OptionalRow {
  using type = Row;
};
template <class Row>
struct OptionalRow<false, Row> {
  struct type {};
};

// Accumulates the entries of one row and head, or the partial results of a long row, and writes the result.
// kEdgeTerm compiles the edge term in. For GAT, Worker::has_edge_term can still disable it at run time.
template <Pass kPass, bool kV2, bool kEdgeTerm, class Worker>
class RowAccumulator {
  using T = typename Worker::Scalar;
  using A = Acc<T>;
  using Part = typename Worker::Part;
  using Row = typename Worker::Row;
  using Batch = typename Worker::Batch;
  using EdgeValues = typename Batch::EdgeValues;
  static constexpr int kBatch = Worker::kBatch, kScalarCount = 4;
  static constexpr bool kHasPrimary = kV2 || kPass != Pass::target_grad, kHasSecondary = kV2 && kPass != Pass::forward;
  static constexpr bool kHasEdgeSums = kV2 && kEdgeTerm && kPass == Pass::source_grad;

  const AttentionArgs& args_;
  Worker& worker_;
  const i64 head_, row_head_index_;  // row_head_index_ is row * head_count + head
  const A slope_;
  Row weights_, features_{}, grad_{};
  // Sums per feature. In forward, primary_ is the result. In target_grad, primary_ and secondary_ are the two terms of
  // the gradient. In source_grad, they become `out` and `weight_grad_terms`.
  Row primary_{}, secondary_{};
  A row_score_ = 0, log_sum_ = 0, scalars_[kScalarCount] = {};
  A edge_weight_ = 0;  // GAT
  typename OptionalRow<kV2 && kEdgeTerm, Row>::type edge_weights_;
  typename OptionalRow<kHasEdgeSums, Row>::type edge_sums_;  // becomes `edge_grad_terms`

  // Indices into scalars_ for Pass::forward, Pass::target_grad and Pass::source_grad.
  enum { kMaxScore, kExpSum };
  enum { kProbabilitySum, kGradSum, kSlopeSum, kSlopeGradSum };
  enum { kScoreGrad, kEdgeWeightGrad };

  MEMBER_INLINE const T* get_head_features(const void* features, i64 row_head_index) const {
    return static_cast<const T*>(features) + row_head_index * args_.width;
  }

  KERNEL_INLINE Part multiply_add(Part a, Part b, Part sum) { return Worker::multiply_add(a, b, sum); }
  MEMBER_INLINE Part get_slopes(Part x) const {
    return Worker::select_if_positive(x, Worker::broadcast(1), Worker::broadcast(slope_));
  }
  MEMBER_INLINE A get_slope(A x) const { return Worker::select_scalar(x > 0, 1, slope_); }

  MEMBER_INLINE A dot(const Row& left, const Row& right) const {
    return worker_.reduce_parts([&](auto f, Part sum) LAMBDA_INLINE { return multiply_add(left[f], right[f], sum); });
  }

  template <class Rows>
  MEMBER_INLINE A dot(const Row& left, const Rows& right, int k) const {
    return worker_.reduce_parts([&](auto f, Part sum)
                                    LAMBDA_INLINE { return multiply_add(left[f], right(k, f), sum); });
  }

  MEMBER_INLINE bool has_scalar_edge_term() const { return !kV2 && kEdgeTerm && Worker::has_edge_term(args_); }

  MEMBER_INLINE A add_scalar_edge_term(A raw_score, const EdgeValues& edge_values, int k) const {
    return has_scalar_edge_term() ? raw_score + edge_values[k] * edge_weight_ : raw_score;
  }

  MEMBER_INLINE Part add_vector_edge_term(Part node_sum, const EdgeValues& edge_values, int k, int f) const {
    if constexpr (kV2 && kEdgeTerm) {
      return multiply_add(Worker::broadcast(edge_values[k]), edge_weights_[f], node_sum);
    } else {
      return node_sum;
    }
  }

  // The score before GAT's leaky ReLU. `neighbors` holds the features gathered for the batch's entries.
  template <class Rows>
  MEMBER_INLINE A compute_raw_score(const Rows& neighbors, const EdgeValues& edge_values, int k) const {
    if constexpr (kV2) {
      return worker_.reduce_parts([&](auto f, Part sum) LAMBDA_INLINE {
        const Part preactivation = add_vector_edge_term(features_[f] + neighbors(k, f), edge_values, k, f);
        return multiply_add(weights_[f], preactivation * get_slopes(preactivation), sum);
      });
    } else {
      return add_scalar_edge_term(dot(weights_, neighbors, k) + row_score_, edge_values, k);
    }
  }

  // The derivative of the score with respect to raw_score, which also equals score / raw_score.
  MEMBER_INLINE A get_score_slope(A raw_score) const { return kV2 ? 1 : get_slope(raw_score); }

  MEMBER_INLINE A get_dropout_factor(const Batch& batch, int k) const {
    if (!Worker::has_dropout(args_.dropout) || !batch.has_entry(k)) return 1;
    i64 entry = batch.first + k;
    if constexpr (kPass == Pass::source_grad) {
      entry = args_.entry_ids_are_int64 ? static_cast<const i64*>(args_.entry_ids)[entry]
                                        : static_cast<const i32*>(args_.entry_ids)[entry];
    }
    const bool is_retained =
        get_random_bits(*args_.dropout.seed, entry * args_.head_count + head_, 0u) >= u32(args_.dropout.threshold);
    return Worker::select_scalar(is_retained, args_.dropout.scale, 0);
  }

  // Online softmax: the sums are relative to the running maximum. Returns the factor that rescales them.
  MEMBER_INLINE A update_max_score(A max_score) {
    const A rescale = Worker::compute_exp(scalars_[kMaxScore] - max_score);
    scalars_[kMaxScore] = max_score, scalars_[kExpSum] *= rescale;
    return rescale;
  }

  MEMBER_INLINE void accumulate_forward(const Batch& batch) {
    const EdgeValues edge_values = batch.load_edge_values(args_);
    const auto sources = batch.gather(args_.sources, args_.source_count);
    A probabilities[kBatch] = {}, max_score = scalars_[kMaxScore];
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      const A raw_score = compute_raw_score(sources, edge_values, k);
      probabilities[k] = batch.has_entry(k) ? raw_score * get_score_slope(raw_score) : -FLOAT_INFINITY;
      max_score = maximum(max_score, probabilities[k]);
    });
    const Part rescale = Worker::broadcast(update_max_score(max_score));
    Worker::apply_exp(probabilities, max_score);
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      scalars_[kExpSum] += probabilities[k], probabilities[k] *= get_dropout_factor(batch, k);
    });
    worker_.visit_parts([&](auto f) LAMBDA_INLINE {
      Part sum = primary_[f] * rescale;
      batch.visit_entries(
          [&](int k) LAMBDA_INLINE { sum = multiply_add(Worker::broadcast(probabilities[k]), sources(k, f), sum); });
      primary_[f] = sum;
    });
  }

  // A score's gradient is probability * (grad - mean_grad). mean_grad is known only after the last entry, so the two
  // terms are accumulated separately.
  MEMBER_INLINE void accumulate_target_grad(const Batch& batch) {
    const EdgeValues edge_values = batch.load_edge_values(args_);
    const auto sources = batch.gather(args_.sources, args_.source_count);
    A probabilities[kBatch] = {}, grads[kBatch], score_slopes[kBatch];
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      const A raw_score = compute_raw_score(sources, edge_values, k);
      const A grad = dot(grad_, sources, k) * get_dropout_factor(batch, k);
      score_slopes[k] = get_score_slope(raw_score);
      probabilities[k] = batch.has_entry(k) ? raw_score * score_slopes[k] : -FLOAT_INFINITY;
      grads[k] = batch.has_entry(k) ? grad : 0;
    });
    Worker::apply_exp(probabilities, log_sum_);
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      grads[k] *= probabilities[k];
      scalars_[kProbabilitySum] += probabilities[k], scalars_[kGradSum] += grads[k];
      if (!kV2) {
        scalars_[kSlopeSum] += probabilities[k] * score_slopes[k];
        scalars_[kSlopeGradSum] += grads[k] * score_slopes[k];
      }
    });
    if constexpr (kV2) {
      worker_.visit_parts([&](auto f) LAMBDA_INLINE {
        Part slope_grad_sum = primary_[f], slope_sum = secondary_[f];
        batch.visit_entries([&](int k) LAMBDA_INLINE {
          const Part slope = get_slopes(add_vector_edge_term(features_[f] + sources(k, f), edge_values, k, f));
          slope_grad_sum = multiply_add(Worker::broadcast(grads[k]), slope, slope_grad_sum);
          slope_sum = multiply_add(Worker::broadcast(probabilities[k]), slope, slope_sum);
        });
        primary_[f] = slope_grad_sum, secondary_[f] = slope_sum;
      });
    }
  }

  MEMBER_INLINE void accumulate_source_grad(const Batch& batch) {
    const EdgeValues edge_values = batch.load_edge_values(args_);
    const auto grads = batch.gather(args_.grad, args_.target_count);
    const auto targets = kV2 ? batch.gather(args_.targets, args_.target_count) : grads;
    TargetStats<A> target_stats[kBatch];
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      target_stats[k] = batch.load_target_stats(static_cast<const TargetStats<A>*>(args_.target_stats), k);
    });
    A probabilities[kBatch] = {}, raw_grads[kBatch], factors[kBatch];
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      const A raw_score = kV2 ? compute_raw_score(targets, edge_values, k)
                              : add_scalar_edge_term(row_score_ + target_stats[k].score, edge_values, k);
      factors[k] = get_dropout_factor(batch, k);
      const A grad = (dot(features_, grads, k) * factors[k] - target_stats[k].mean_grad) * get_score_slope(raw_score);
      probabilities[k] =
          batch.has_entry(k) ? raw_score * get_score_slope(raw_score) - target_stats[k].log_sum : -FLOAT_INFINITY;
      raw_grads[k] = batch.has_entry(k) ? grad : 0;
    });
    Worker::apply_exp(probabilities, 0);
    batch.visit_entries([&](int k) LAMBDA_INLINE {
      if (batch.has_entry(k)) probabilities[k] *= target_stats[k].scale;
      raw_grads[k] *= probabilities[k], probabilities[k] *= factors[k];
      if (!kV2) scalars_[kScoreGrad] += raw_grads[k];
      if (has_scalar_edge_term()) scalars_[kEdgeWeightGrad] += raw_grads[k] * edge_values[k];
    });
    worker_.visit_parts([&](auto f) LAMBDA_INLINE {
      Part source_sum = primary_[f], weight_sum = kV2 ? secondary_[f] : Part{};
      [[maybe_unused]] Part edge_sum{};
      if constexpr (kHasEdgeSums) edge_sum = edge_sums_[f];
      batch.visit_entries([&](int k) LAMBDA_INLINE {
        source_sum = multiply_add(Worker::broadcast(probabilities[k]), grads(k, f), source_sum);
        if constexpr (kV2) {
          const Part node_sum = features_[f] + targets(k, f);
          const Part activation_grad =
              Worker::broadcast(raw_grads[k]) * get_slopes(add_vector_edge_term(node_sum, edge_values, k, f));
          source_sum = multiply_add(activation_grad, weights_[f], source_sum);
          weight_sum = multiply_add(activation_grad, node_sum, weight_sum);
          if constexpr (kHasEdgeSums)
            edge_sum = multiply_add(activation_grad, Worker::broadcast(edge_values[k]), edge_sum);
        }
      });
      primary_[f] = source_sum;
      if (kV2) secondary_[f] = weight_sum;
      if constexpr (kHasEdgeSums) edge_sums_[f] = edge_sum;
    });
  }

  MEMBER_INLINE A* get_partial(i64 partial_index) const {
    return static_cast<A*>(args_.partial) + (partial_index * args_.head_count + head_) * args_.partial_stride;
  }

  template <class Value>
  MEMBER_INLINE void store(void* features, Value value) const {
    worker_.store(static_cast<T*>(features) + row_head_index_ * args_.width, value);
  }

  MEMBER_INLINE void write_forward(i64 row) {
    const A total = scalars_[kExpSum];
    const Part scale = Worker::broadcast(total == 0 ? 0 : 1 / total);
    if (worker_.is_first_lane()) {
      static_cast<A*>(args_.log_sums)[row_head_index_] =
          total == 0 ? 0 : scalars_[kMaxScore] + Worker::compute_log(total);
    }
    if (!args_.bias) return store(args_.out, [&](auto f) LAMBDA_INLINE { return primary_[f] * scale; });
    const Row bias = worker_.load(get_head_features(args_.bias, head_) + row * args_.bias_stride);
    store(args_.out, [&](auto f) LAMBDA_INLINE { return multiply_add(primary_[f], scale, bias[f]); });
  }

  MEMBER_INLINE void write_target_grad() {
    const A scale = scalars_[kProbabilitySum] == 0 ? 0 : 1 / scalars_[kProbabilitySum];
    const A mean_grad = scalars_[kProbabilitySum] == 0 ? 0 : scalars_[kGradSum] / scalars_[kProbabilitySum];
    if (worker_.is_first_lane()) {
      static_cast<TargetStats<A>*>(args_.target_stats)[row_head_index_] = {row_score_, log_sum_, mean_grad, scale};
      const A score_grad = scale * (scalars_[kSlopeGradSum] - mean_grad * scalars_[kSlopeSum]);
      if (!kV2) static_cast<A*>(args_.score_grads)[row_head_index_] = score_grad;
    }
    if constexpr (kV2) {
      store(args_.out, [&](auto f) LAMBDA_INLINE {
        return weights_[f] * Worker::broadcast(scale) *
               multiply_add(Worker::broadcast(-mean_grad), secondary_[f], primary_[f]);
      });
    }
  }

  MEMBER_INLINE void write_source_grad() {
    if constexpr (kV2) {
      store(args_.weight_grad_terms, [&](auto f) LAMBDA_INLINE { return secondary_[f]; });
      if constexpr (kHasEdgeSums) {
        worker_.store_unrounded(static_cast<A*>(args_.edge_grad_terms) + row_head_index_ * args_.width, edge_sums_);
      }
    } else {
      if (worker_.is_first_lane()) static_cast<A*>(args_.weight_grad_terms)[row_head_index_] = scalars_[kScoreGrad];
      if (has_scalar_edge_term() && worker_.is_first_lane()) {
        static_cast<A*>(args_.edge_grad_terms)[row_head_index_] = scalars_[kEdgeWeightGrad];
      }
      add_scaled(scalars_[kScoreGrad], weights_);
      if (args_.targets_are_sources) {
        add_scaled(static_cast<const A*>(args_.score_grads)[row_head_index_], worker_.get_target_weights());
      }
    }
    store(args_.out, [&](auto f) LAMBDA_INLINE { return primary_[f]; });
  }

  MEMBER_INLINE void add_scaled(A factor, const Row& row) {
    worker_.visit_parts(
        [&](auto f) LAMBDA_INLINE { primary_[f] = multiply_add(Worker::broadcast(factor), row[f], primary_[f]); });
  }

 public:
  MEMBER_INLINE RowAccumulator(const AttentionArgs& args, Worker& worker, i64 row, i64 head)
      : args_(args),
        worker_(worker),
        head_(head),
        row_head_index_(row * args.head_count + head),
        slope_(sizeof(A) == 8 ? A(args.slope.as_double) : A(args.slope.as_float)),
        weights_(worker.get_source_weights()) {
    if (kHasPrimary) primary_ = worker.make_zero_row();
    if (kHasSecondary) secondary_ = worker.make_zero_row();
    if constexpr (kHasEdgeSums) edge_sums_ = worker.make_zero_row();
    if constexpr (kV2 && kEdgeTerm) edge_weights_ = worker.get_edge_weights();
    if (has_scalar_edge_term()) edge_weight_ = static_cast<const A*>(args.edge_weights)[head];
    // The lowest finite value, since the difference of two infinite maxima would be NaN.
    if (kPass == Pass::forward) scalars_[kMaxScore] = sizeof(A) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;
    if (kPass == Pass::target_grad) {
      grad_ = worker.load(get_head_features(args.grad, row_head_index_));
      log_sum_ = static_cast<const A*>(args.log_sums)[row_head_index_];
    }
    if (kPass == Pass::source_grad) {
      features_ = worker.load(get_head_features(args.sources, row_head_index_));
      if (!kV2) row_score_ = dot(weights_, features_);
    } else if (kV2 || args.targets) {
      features_ = worker.load(get_head_features(args.targets, row_head_index_));
      if (!kV2) row_score_ = dot(worker.get_target_weights(), features_);
    }
  }

  MEMBER_INLINE void accumulate_entries() {
    worker_.visit_batches([&](const Batch& batch) LAMBDA_INLINE {
      if constexpr (kPass == Pass::forward) accumulate_forward(batch);
      if constexpr (kPass == Pass::target_grad) accumulate_target_grad(batch);
      if constexpr (kPass == Pass::source_grad) accumulate_source_grad(batch);
    });
  }

  MEMBER_INLINE void save_partial(i64 partial_index) const {
    A* partial = get_partial(partial_index);
    UNROLL
    for (int n = 0; n < kScalarCount; ++n) {
      if (worker_.is_first_lane()) partial[n] = scalars_[n];
    }
    worker_.visit_parts([&](auto f) LAMBDA_INLINE {
      if (kHasPrimary) worker_.store_partial(partial + kScalarCount, 0, f, primary_[f]);
      if (kHasSecondary) worker_.store_partial(partial + kScalarCount, 1, f, secondary_[f]);
      if constexpr (kHasEdgeSums) worker_.store_partial(partial + kScalarCount, 2, f, edge_sums_[f]);
    });
  }

  // Replaces the sums with the total of the long row's partial results, added in split order.
  MEMBER_INLINE void combine_splits(const LongRow& long_row) {
    for (i64 index = 0; index < long_row.split_count; ++index) {
      const A* partial = get_partial(long_row.first_partial + index);
      A rescale = 1, split_scale = 1;
      if (kPass == Pass::forward && index > 0) {
        rescale = update_max_score(maximum(scalars_[kMaxScore], partial[kMaxScore]));
        split_scale = Worker::compute_exp(partial[kMaxScore] - scalars_[kMaxScore]);
        scalars_[kExpSum] += split_scale * partial[kExpSum];
      } else {
        UNROLL
        for (int n = 0; n < kScalarCount; ++n) scalars_[n] = index > 0 ? scalars_[n] + partial[n] : partial[n];
      }
      const auto add = [&](Row& sums, int row_index) LAMBDA_INLINE {
        worker_.visit_parts([&](auto f) LAMBDA_INLINE {
          const Part previous = index > 0 ? sums[f] * Worker::broadcast(rescale) : Part{};
          sums[f] = multiply_add(Worker::broadcast(split_scale),
                                 worker_.load_partial(partial + kScalarCount, row_index, f), previous);
        });
      };
      if (kHasPrimary) add(primary_, 0);
      if (kHasSecondary) add(secondary_, 1);
      if constexpr (kHasEdgeSums) add(edge_sums_, 2);
    }
  }

  MEMBER_INLINE void write(i64 row) {
    if constexpr (kPass == Pass::forward) write_forward(row);
    if constexpr (kPass == Pass::target_grad) write_target_grad();
    if constexpr (kPass == Pass::source_grad) write_source_grad();
  }
};
