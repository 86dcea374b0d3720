// out[e] = sum over f of left[row of e, f] * right[col[e], f].
#pragma once

#include "common/plan.h"

struct SddmmArgs {
  Plan plan;
  i64 left_row_count, right_row_count, width;
  i64 out_is_half;         // if set, `out` holds T
  const void* left;        // [left_row_count, width] of T
  const void* right;       // [right_row_count, width] of T
  const i32* arg_indices;  // [left_row_count, width] or null; if present, term (e, f) counts only where it equals e
  void* out;               // [nnz] of Acc<T>
};
