// A stable counting sort of a matrix's entries by one coordinate. One pass by column transposes; two passes sort (row,
// col) pairs. A GPU uses torch's sort.
#pragma once

#include "common/indices.h"

struct SortArgs {
  Indices keys;  // [nnz], each below bucket_count
  i64 nnz, bucket_count;
  // The other coordinate: one per entry or, if that is null, compressed as the group_count + 1 group_starts.
  Indices others;
  const i64* group_starts;
  i64 group_count;
  i64 is_int64;           // whether entry_ids, cursors and permutation are int64 rather than int32
  const void* entry_ids;  // each entry's id; null to use its position
  i64 part_count;         // number of threads
  void* cursors;          // scratch, [part_count, bucket_count]
  i64* starts;            // [bucket_count + 1]
  i32* sorted_others;     // [nnz]
  void* permutation;      // [nnz]: the entry ids in sorted order; may be null
};
