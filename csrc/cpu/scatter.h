// out[g] = the sum or maximum of the rows i of x with index[i] == g, in the order of i; 0 for an empty group. Supports
// float and double. It needs no sort but cannot split a long sum, so it rejects a group of more than max_group_size
// rows.
#pragma once

#include "common/indices.h"

struct ScatterArgs {
  Indices index;  // [item_count], each below group_count
  i64 item_count, group_count, width, max_group_size, is_max;
  const void* x;         // [item_count, width]
  void* out;             // [group_count, width]
  i64* group_too_large;  // zero on entry; set to 1 if a group is rejected
};
