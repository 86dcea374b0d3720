// The arguments of the CPU's sparse products (contract: common/spspmm.h).
#pragma once

#include "common/spspmm.h"

// Scratch memory. Its size depends on b's column count and nnz, not on the number of products.
struct ProductScratch {
  char* per_thread;  // [thread_count, ScratchLayout::bytes]
  i64 thread_count, scalar_bytes;
  u64* row_bitmaps;  // one bitmap per long row of b, written by the count step; see get_bitmap_offset
};

struct ScratchLayout {
  i64 word_count;         // in a bitmap of all columns; a multiple of 8
  i64 min_bitmap_length;  // from this length on, merging a row's bitmap is cheaper than setting its bits
  i64 sums, stamps, bits, marks, word_list, column_list, bytes;  // offsets into one thread's memory

  KERNEL_INLINE ScratchLayout create(i64 column_count, i64 scalar_bytes) {
    ScratchLayout layout{};
    const auto reserve = [&](i64 bytes) {
      const i64 start = layout.bytes;
      layout.bytes += ceil_div(bytes, 64) * 64 + 256;  // the lists are written a little past their ends
      return start;
    };
    layout.word_count = ceil_div(column_count, 512) * 8;
    layout.min_bitmap_length = maximum<i64>(layout.word_count / 2, 16);
    layout.sums = reserve(column_count * scalar_bytes);
    layout.stamps = reserve(column_count * 4);
    layout.bits = reserve(layout.word_count * 8);
    layout.marks = reserve(layout.word_count);
    layout.word_list = reserve(layout.word_count * 4);
    layout.column_list = reserve(column_count * 4);
    return layout;
  }

  // The word offset of a long row's bitmap. Long rows start at least min_bitmap_length entries apart, so none overlap.
  i64 get_bitmap_offset(i64 first_entry) const { return first_entry / min_bitmap_length * word_count; }
};

struct CountArgs {
  Product product;
  ProductScratch scratch;
  i64* nnz;
};

struct FillArgs {
  Product product;
  ProductScratch scratch;
  i64 reuse_columns;  // if set, only the values are written
};

struct MaskedArgs {
  MaskedProduct product;
  Plan mask;
  i32* positions;  // [thread_count, column_count], or null to use binary search
  i64 thread_count, column_count;
};
