// Graph attention. For each head,
//
//   out[i] = sum over the entries (i, j) of softmax_j(score(i, j)) * dropout * sources[j]
//   GAT:   score(i, j) = leaky_relu(source_weights . sources[j] + target_weights . targets[i])
//   GATv2: score(i, j) = source_weights . leaky_relu(sources[j] + targets[i])
//
// The optional edge term adds edge_values[e] * edge_weights to the argument of leaky_relu for entry e.
//
// Nothing is stored per entry: each of the three passes recomputes the scores.
#pragma once

#include "common/dropout.h"
#include "common/plan.h"

enum class Pass : i64 {
  forward,      // writes `out` and `log_sums`
  target_grad,  // writes `target_stats` and the targets' gradient: `out` in GATv2, `score_grads` in GAT
  source_grad,  // on the transposed pattern; writes the sources' gradient to `out`, and `weight_grad_terms`
};

// What Pass::source_grad reads for one target and head, aligned for a single load.
template <class A>
struct alignas(16) TargetStats {
  A score;      // GAT: the target's term of the score
  A log_sum;    // log-sum-exp of the row's scores
  A mean_grad;  // probability-weighted mean of the gradients of the row's attention probabilities
  A scale;      // corrects the rounding error of log_sum, which is significant for large scores
};

// Features are [node_count, head_count, width] of T, and weights [head_count, width] of Acc<T>.
struct AttentionArgs {
  Plan plan;
  Pass pass_id;
  i64 is_v2, head_count, width, source_count, target_count;
  i64 partial_stride;  // scalars in `partial` per split and head
  union {              // stored as Acc<T>, since a GPU would otherwise convert it for every entry
    double as_double;
    float as_float;
  } slope;
  const void *sources, *targets;                // null targets in GAT omit their term of the score
  const void *source_weights, *target_weights;  // target_weights is null unless GAT has targets
  void* log_sums;                               // [target_count, head_count] of Acc<T>
  DropoutParams dropout;                        // the element index is entry * head_count + head
  const void* bias;                             // rows of T added to the forward result; may be null
  i64 bias_stride;                              // head_count * width, or 0 to broadcast one row
  const void* grad;                             // gradient of the forward result
  void* target_stats;                           // [target_count, head_count] of TargetStats
  const void* entry_ids;                        // source_grad with dropout: each entry's index before transposition
  i64 entry_ids_are_int64;                      // otherwise they are i32
  i64 targets_are_sources;                      // GAT: if set, source_grad adds the targets' gradient to `out`
  void* out;
  void* score_grads;  // GAT: [target_count, head_count] of Acc<T>, the gradient of each target's score term
  // GAT: the same as score_grads, for the sources.
  // GATv2: [source_count, head_count, width] of T, whose sum over the sources is the gradient of source_weights.
  void* weight_grad_terms;
  void* partial;
  u32* arrival_counters;     // GPU only: [partial_count, head_count] of zeros
  const void* edge_values;   // [nnz] of Acc<T>, in the entry order of `plan`
  const void* edge_weights;  // of Acc<T>: [head_count] in GAT, [head_count, width] in GATv2; null for no edge term
  // Written by source_grad: [source_count, ...] of Acc<T>, with the shape of edge_weights per source. Let S be its sum
  // over the sources. In GAT, S is the gradient of edge_weights. In GATv2 that gradient is S * source_weights, and
  // S * edge_weights is the part of the gradient of source_weights that weight_grad_terms omits. Large edge values
  // therefore cannot overflow a half type.
  void* edge_grad_terms;
};
