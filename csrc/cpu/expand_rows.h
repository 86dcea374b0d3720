// Repeats each row of x over that row's entries: out[e] = x[row of e]. It copies bytes, so it takes any type.
#pragma once

#include "common/scalar.h"

struct ExpandRowsArgs {
  const i64* rowptr;  // [row_count + 1], non-decreasing from 0 to nnz
  i64 row_count, nnz, row_bytes;
  const void* x;  // [row_count, row_bytes]; null to write the row indices as i32
  void* out;      // [nnz, row_bytes]
};
