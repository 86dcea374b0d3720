// out[i, f] = reduction over the entries e of row i of value[e] * x[col[e], f]; 0 for an empty row.
#pragma once

#include "common/plan.h"

enum class Reduce : i64 {
  sum,
  mean,
  min,
  max,
  // The sum of the terms that a min or max selected. Without `entry_ids`, term (e, f) counts if arg_indices[i, f] == e.
  // With them the pattern is transposed, and it counts if arg_indices[col[e], f] == entry_ids[e].
  selected,
};

struct SpmmArgs {
  Plan plan;
  Reduce reduce;
  i64 value_is_half;  // if set, `value` holds T
  i64 x_row_count, stride, width;
  const void* value;         // [nnz] of Acc<T>; null for ones
  const void* x;             // [x_row_count, stride] of T
  void* out;                 // [row_count, width] of T
  void* partial;             // [partial_count, width] of Acc<T>
  u32* arrival_counters;     // GPU only: [partial_count, slice_count] of zeros
  i32* partial_arg_indices;  // [partial_count, width], if min or max writes arg_indices
  i32* arg_indices;          // low 32 bits of entry indices; min and max write [row_count, width] unless it is null
  const i32* entry_ids;
  const void* bias;    // rows of T added to a sum or mean before rounding; may be null
  i64 bias_stride;     // width, or 0 to broadcast one row
  double alpha, beta;  // with a bias, out = alpha * reduction + beta * bias
};

template <Reduce R>
inline constexpr bool is_extremum = R == Reduce::min || R == Reduce::max;

// Whether `candidate` replaces `best`: NaN propagates, and ties keep the first. Accepts SIMD vectors.
template <Reduce R, class V>
KERNEL_INLINE auto should_replace(V candidate, V best) {
  if constexpr (R == Reduce::max) {
    return ((candidate <= best) == 0) & (best == best);
  } else {
    return ((candidate >= best) == 0) & (best == best);
  }
}

// The initial value of a min or max.
template <Reduce R, class A>
KERNEL_INLINE A get_reduction_identity() {
  if constexpr (is_same<A, i64>) {
    return R == Reduce::max ? -0x7fffffffffffffffLL - 1 : 0x7fffffffffffffffLL;
  } else {
    return R == Reduce::max ? -A(FLOAT_INFINITY) : A(FLOAT_INFINITY);
  }
}

template <class A>
KERNEL_INLINE A add_bias(const SpmmArgs& args, A total, A bias) {
  if constexpr (is_complex<A>) {  // a factor 1 + 0i would turn an infinite part into NaN
    return {add_bias(args, total.real, bias.real), add_bias(args, total.imag, bias.imag)};
  } else {
    return A(args.alpha) * total + A(args.beta) * bias;
  }
}

template <Reduce R, class T>
KERNEL_INLINE void write_result(const SpmmArgs& args, i64 row, i64 nnz, i64 feature, Acc<T> total) {
  if (R == Reduce::sum && args.reduce == Reduce::mean) total = total / Real<T>(maximum<i64>(nnz, 1));
  if (R == Reduce::sum && args.bias) {
    total = add_bias(args, total, widen(static_cast<const T*>(args.bias)[row * args.bias_stride + feature]));
  }
  static_cast<T*>(args.out)[row * args.width + feature] = narrow<T>(total);
}

// Reduces a long row's partial results in split order, for Count features that are `spacing` apart. Features beyond
// args.width are skipped.
template <Reduce R, class T, int Count = 1>
KERNEL_INLINE void combine_splits(const SpmmArgs& args, const LongRow& long_row, i64 feature, int spacing = 1) {
  using A = Acc<T>;
  constexpr int kLoadsInFlight = Count > 2 ? 4 : 8;  // partial results loaded before the first is used
  const i64 first = long_row.first_partial * args.width + feature, remaining_features = args.width - feature;
  const A* partial = static_cast<const A*>(args.partial) + first;
  A totals[Count] = {};
  i32 best_split[Count] = {};
  for (i32 offset = 0; offset < long_row.split_count; offset += kLoadsInFlight) {
    A next[kLoadsInFlight][Count] = {};
    UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const A* split = partial + minimum<i64>(offset + k, long_row.split_count - 1) * args.width;
      UNROLL
      for (int item = 0; item < Count; ++item) {
        if (item * spacing < remaining_features) next[k][item] = split[item * spacing];
      }
    }
    UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (offset + k >= long_row.split_count) break;
      UNROLL
      for (int item = 0; item < Count; ++item) {
        if constexpr (!is_extremum<R>) {
          totals[item] = totals[item] + next[k][item];
        } else if (offset + k == 0 || should_replace<R>(next[k][item], totals[item])) {
          totals[item] = next[k][item], best_split[item] = offset + k;
        }
      }
    }
  }
  UNROLL
  for (int item = 0; item < Count; ++item) {
    if (item * spacing >= remaining_features) break;
    const i64 column = feature + item * spacing;
    if (is_extremum<R> && args.arg_indices) {
      const i32 arg_index = args.partial_arg_indices[first + item * spacing + best_split[item] * args.width];
      args.arg_indices[long_row.row * args.width + column] = arg_index;
    }
    write_result<R, T>(args, long_row.row, long_row.nnz, column, totals[item]);
  }
}

// Value is void for ones.
template <class Value, class A>
KERNEL_INLINE A read_weight(const SpmmArgs& args, i64 entry) {
  if constexpr (is_same<Value, void>) {
    return A{1};
  } else {
    return widen(static_cast<const Value*>(args.value)[entry]);
  }
}
