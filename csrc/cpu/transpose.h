// out[j, i] = x[i, j] for dense matrices. It copies bytes, so it accepts any type of 2, 4 or 8 bytes.
#pragma once

#include "common/scalar.h"

struct TransposeArgs {
  i64 row_count, column_count, item_bytes;
  const void* x;  // [row_count, column_count]
  void* out;      // [column_count, row_count]
};
