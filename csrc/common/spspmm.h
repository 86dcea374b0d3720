// Sparse times sparse. Columns are sorted and distinct within each row of every operand and of the result.
#pragma once

#include "common/plan.h"

struct Csr {
  const i64* rowptr;
  const i32* col;
  const void* value;  // [nnz] of Acc<T>, unless a kernel documents otherwise; null for ones
  i64 row_count, column_count;
};

template <class A>
KERNEL_INLINE A read_value(const Csr& matrix, i64 entry) {
  return matrix.value ? static_cast<const A*>(matrix.value)[entry] : A{1};
}

// The first position in [begin, end) whose column is at least `column`.
template <class Position>
KERNEL_INLINE Position lower_bound(const i32* col, Position begin, Position end, i32 column) {
  while (begin < end) {
    const Position middle = begin + (end - begin) / 2;
    const bool below = col[middle] < column;
    begin = below ? middle + 1 : begin;
    end = below ? end : middle;
  }
  return begin;
}

// a @ b takes two steps: count each row's entries into rowptr and, after the caller has allocated, fill them.
struct Product {
  Csr a, b;
  i64* rowptr;  // [a.row_count + 1]; a GPU's count step writes row i's length to rowptr[i + 1], and the caller scans it
  i32* col;
  void* value;  // of T; null to compute only the pattern
  // Beyond this count, the count step writes lower bounds, so that an oversized product is rejected quickly.
  i64 max_nnz;
};

// out[e] = sum over k of left[i, k] * right[k, j], for each entry e = (i, j) of the mask.
struct MaskedProduct {
  Csr left, right;
  i64 right_is_transposed;  // if set, `right` holds element [k, j] in row j, and the shorter row is scanned
  void* out;                // [mask nnz] of Acc<T>
};
