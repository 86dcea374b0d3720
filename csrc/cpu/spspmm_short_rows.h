// Result rows with very few terms, as in road networks, meshes and molecules. Variable-length loops would be dominated
// by branch mispredictions, so these rows stay in two registers and take a fixed number of steps.
#pragma once

#include <type_traits>

#include "cpu/simd.h"
#include "cpu/spspmm.h"

namespace INSTRUCTION_SET {

// Prefetches the rows of b that upcoming entries of a reference. With A = void there are no values.
template <class A>
KERNEL_INLINE void prefetch_sources(const Product& product, i64 entry) {
  const Csr &a = product.a, &b = product.b;
  if (entry + 16 >= a.rowptr[a.row_count]) return;
  __builtin_prefetch(b.rowptr + a.col[entry + 16]);
  const i64 prefetch_entry = b.rowptr[a.col[entry + 8]];
  __builtin_prefetch(b.col + prefetch_entry);
  if constexpr (!is_same<A, void>) __builtin_prefetch(static_cast<const A*>(b.value) + prefetch_entry);
}

// Values, if there are any, are floats.
template <bool Values>
class ShortRowProduct {
  static constexpr int kLanes = kVectorBytes == 16 ? 4 : 8;
  static constexpr i32 kNoColumn = 0x7fffffff;
  using Columns = Vector<i32, kLanes>;
  using Terms = Vector<float, kLanes>;

  Columns columns_[2] = {};
  Terms terms_[2] = {};
  int count_ = 0;

  KERNEL_INLINE Columns get_lane_positions(int part) {
    static constexpr i32 kPositions[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Columns>(kPositions + part * kLanes);
  }

  // Gives each term the sum of its column, and sets unique_columns to kNoColumn for all but a column's first term.
  template <int Parts>
  MEMBER_INLINE void compare_all(Columns* unique_columns, Terms* sums) const {
#pragma GCC unroll 2
    for (int part = 0; part < Parts; ++part) {
      Columns repeated{};
      sums[part] = Terms{};
#pragma GCC unroll 16
      for (int other = 0; other < Parts * kLanes; ++other) {
        const Columns same = columns_[part] == columns_[other / kLanes][other % kLanes];
        repeated |= same & (get_lane_positions(part) > other);
        if (Values) sums[part] += Terms(same & Columns(terms_[other / kLanes][other % kLanes] - Terms{}));
      }
      unique_columns[part] = columns_[part] | (repeated & kNoColumn);
    }
  }

  template <int Parts>
  MEMBER_INLINE int count_distinct() const {
    Columns unique_columns[Parts];
    Terms sums[Parts];
    compare_all<Parts>(unique_columns, sums);
    int distinct = 0;
#pragma GCC unroll 2
    for (int part = 0; part < Parts; ++part)
      distinct += __builtin_popcount(pack_lane_flags(unique_columns[part] != kNoColumn));
    return distinct;
  }

  // A term's position in the row is the number of distinct smaller columns.
  template <int Parts, class T>
  MEMBER_INLINE void write_parts(i32* col, T* value) const {
    Columns unique_columns[Parts];
    Terms sums[Parts];
    compare_all<Parts>(unique_columns, sums);
#pragma GCC unroll 2
    for (int part = 0; part < Parts; ++part) {
      Columns ranks{};
#pragma GCC unroll 16
      for (int other = 0; other < Parts * kLanes; ++other)
        ranks -= columns_[part] > unique_columns[other / kLanes][other % kLanes];
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane) {
        if (col) col[ranks[lane]] = columns_[part][lane];
        if constexpr (Values) value[ranks[lane]] = narrow<T>(sums[part][lane]);
      }
    }
  }

 public:
  static constexpr int kMaxTerms = 2 * kLanes;

  // Collects the row's terms. Returns false if there are more than kMaxTerms or a load would be out of bounds.
  MEMBER_INLINE bool gather(const Product& product, i64 row) {
    const Csr &a = product.a, &b = product.b;
    const i64 last_start = b.rowptr[b.row_count] - kMaxTerms;
    for (i64 entry = a.rowptr[row], end = a.rowptr[row + 1]; entry < end; ++entry) {
      const i64 begin = b.rowptr[a.col[entry]], length = b.rowptr[a.col[entry] + 1] - begin;
      // Loading from this offset puts the new terms in the lanes after the existing ones.
      const i64 start = begin - count_;
      if (count_ + length > kMaxTerms || start < 0 || start > last_start) return false;
      prefetch_sources<std::conditional_t<Values, float, void>>(product, entry);
#pragma GCC unroll 2
      for (int part = 0; part < 2; ++part) {
        const Columns is_old = get_lane_positions(part) < count_;
        columns_[part] = is_old ? columns_[part] : read<Columns>(b.col + start + part * kLanes);
        if (!Values) continue;
        const Terms new_terms =
            read_value<float>(a, entry) * read<Terms>(static_cast<const float*>(b.value) + start + part * kLanes);
        terms_[part] = is_old ? terms_[part] : new_terms;
      }
      count_ += length;
    }
#pragma GCC unroll 2
    for (int part = 0; part < 2; ++part)
      columns_[part] = get_lane_positions(part) < count_ ? columns_[part] : kNoColumn;
    return true;
  }

  MEMBER_INLINE int count_columns() const { return count_ <= kLanes ? count_distinct<1>() : count_distinct<2>(); }

  // Writes the row, and may overwrite the one entry after it. `col` may be null.
  template <class T>
  MEMBER_INLINE void write_row(i32* col, T* value) const {
    count_ <= kLanes ? write_parts<1>(col, value) : write_parts<2>(col, value);
  }
};

}  // namespace INSTRUCTION_SET
