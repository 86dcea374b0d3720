// Sparse times sparse (contract: common/spspmm.h), row by row into a dense accumulator.
// A row's terms are added in the order of a's entries on every path, so all paths give the same bits.
#include <omp.h>

#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/spspmm_short_rows.h"

namespace INSTRUCTION_SET {
namespace {

// Rows differ widely in work, so there are many chunks.
constexpr i64 kRowChunksPerThread = 64;
constexpr i64 kSerialEntries = 1000;
// Result rows up to this length use a branchless rank sort.
constexpr int kShortRow = 32;
// A row's columns are listed and sorted if the bitmap has more than this many words per entry.
constexpr i64 kWordsPerShortEntry = 24, kWordsPerEntry = 512;

// One thread's scratch memory. Sums, bits and marks are all zero between rows.
template <class A>
struct Workspace {
  ScratchLayout layout;
  A* sums;
  i32* stamps;  // the last row that had each column, plus one
  u64* bits;
  unsigned char* marks;  // whether each word of `bits` is in use
  i32 *word_list, *column_list;
  u64* row_bitmaps;

  Workspace(const ProductScratch& scratch, i64 column_count, bool with_sums)
      : layout(ScratchLayout::create(column_count, scratch.scalar_bytes)), row_bitmaps(scratch.row_bitmaps) {
    char* memory = scratch.per_thread + omp_get_thread_num() * layout.bytes;
    const i64 first = with_sums ? layout.sums : layout.stamps;
    std::memset(memory + first, 0, layout.word_list - first);
    sums = reinterpret_cast<A*>(memory + layout.sums);
    stamps = reinterpret_cast<i32*>(memory + layout.stamps);
    bits = reinterpret_cast<u64*>(memory + layout.bits);
    marks = reinterpret_cast<unsigned char*>(memory + layout.marks);
    word_list = reinterpret_cast<i32*>(memory + layout.word_list);
    column_list = reinterpret_cast<i32*>(memory + layout.column_list);
  }
};

KERNEL_INLINE void set_bit(u64* bits, u32 column) { bits[column / 64] |= u64(1) << column % 64; }

KERNEL_INLINE void merge_bits(u64* bits, const u64* other, i64 word_count) {
  using Block = Vector<u64>;
  for (i64 word = 0; word < word_count; word += kVectorBytes / 8) {
    write(bits + word, read<Block>(bits + word) | read<Block>(other + word));
  }
}

// Appends base + the position of each set bit. Writing four at a time avoids most branch mispredictions.
KERNEL_INLINE i32* append_bits(i32* list, u64 word, i32 base) {
  i32* const end = list + __builtin_popcountll(word);
  do {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      list[k] = base + count_trailing_zeros(word);
      word &= word - 1;
    }
    list += 4;
  } while (word);
  return end;
}

// Calls visit(entry of a, begin, end) with the entry range of each row of b that `row` of a references.
template <class A, class Visit>
KERNEL_INLINE void visit_source_rows(const Product& product, i64 row, Visit visit) {
  const Csr &a = product.a, &b = product.b;
  for (i64 entry = a.rowptr[row], end = a.rowptr[row + 1]; entry < end; ++entry) {
    prefetch_sources<A>(product, entry);
    const i64 source = a.col[entry];
    visit(entry, b.rowptr[source], b.rowptr[source + 1]);
  }
}

template <class Body>
void visit_row_chunks(i64 row_count, int thread_count, Body body) {
  const i64 chunk = ceil_div(row_count, thread_count == 1 ? 1 : thread_count * kRowChunksPerThread);
#pragma omp for schedule(dynamic)
  for (i64 first = 0; first < row_count; first += chunk) body(first, minimum(first + chunk, row_count));
}

int get_thread_count(const Product& product, const ProductScratch& scratch, LaunchConfig launch) {
  const i64 nnz = product.a.rowptr[product.a.row_count] + product.b.rowptr[product.b.row_count];
  return nnz < kSerialEntries ? 1 : minimum<i64>(launch.thread_count, scratch.thread_count);
}

struct RowWork {
  i64 product_count = 0, max_length = 0;
};

KERNEL_INLINE RowWork measure_row_work(const Product& product, i64 row) {
  RowWork work;
  for (i64 entry = product.a.rowptr[row]; entry < product.a.rowptr[row + 1]; ++entry) {
    const i64* source = product.b.rowptr + product.a.col[entry];
    work.product_count += source[1] - source[0];
    work.max_length = maximum(work.max_length, source[1] - source[0]);
  }
  return work;
}

KERNEL_INLINE i64 count_row(const Product& product, const Workspace<char>& workspace, i64 row, RowWork work) {
  const i32* col = product.b.col;
  const i64 word_count = workspace.layout.word_count;
  i64 count = 0;
  if (work.product_count == work.max_length) return work.max_length;
  if (work.max_length < workspace.layout.min_bitmap_length) {
    visit_source_rows<void>(product, row, [&](i64, i64 begin, i64 end) {
      for (i64 entry = begin; entry < end; ++entry) {
        i32& stamp = workspace.stamps[col[entry]];
        count += stamp != i32(row + 1);
        stamp = i32(row + 1);
      }
    });
    return count;
  }
  visit_source_rows<void>(product, row, [&](i64, i64 begin, i64 end) {
    if (end - begin >= workspace.layout.min_bitmap_length) {
      return merge_bits(workspace.bits, workspace.row_bitmaps + workspace.layout.get_bitmap_offset(begin), word_count);
    }
    for (i64 entry = begin; entry < end; ++entry) set_bit(workspace.bits, col[entry]);
  });
#pragma GCC unroll 8
  for (i64 word = 0; word < word_count; ++word) count += __builtin_popcountll(workspace.bits[word]);
  std::memset(workspace.bits, 0, word_count * 8);
  return count;
}

// Writes rows of the result. With T = void it writes only the columns.
template <class T>
class RowWriter {
  static constexpr bool kValues = !is_same<T, void>;
  using A = std::conditional_t<kValues, Acc<T>, char>;

  const Product product_;
  const Workspace<A> workspace_;

  // Adds the row's terms to the sums and calls record(column) for each, except in rows of b where skip(begin, end).
  template <class Skip, class Record>
  MEMBER_INLINE void accumulate(i64 row, Skip skip, Record record) const {
    const i32* col = product_.b.col;
    const A* value = static_cast<const A*>(product_.b.value);
    A* sums = workspace_.sums;
    visit_source_rows<Acc<T>>(product_, row, [&](i64 source, i64 begin, i64 end) LAMBDA_INLINE {
      const A scale = kValues ? read_value<A>(product_.a, source) : A{};
      const auto add = [&](i64 entry, i32 column) {
        if constexpr (kValues) sums[column] = sums[column] + scale * value[entry];
      };
      if (skip(begin, end)) {
#pragma GCC unroll 4
        for (i64 entry = begin; entry < end; ++entry) add(entry, col[entry]);
        return;
      }
      for (i64 entry = begin; entry < end; ++entry) {
        const i32 column = col[entry];
        add(entry, column);
        record(column);
      }
    });
  }

  static bool skip_none(i64, i64) { return false; }

  void sort_listed(i64 row, i64 count, i32* out) const {
    i32 *list = workspace_.column_list, *end = list, *stamps = workspace_.stamps;
    const i32 stamp = i32(row + 1);
    accumulate(row, skip_none, [&](i32 column) {
      *end = column;
      end += stamps[column] != stamp;
      stamps[column] = stamp;
    });
    if (count > kShortRow) return std::sort(out, std::copy(list, end, out));

    using Columns = Vector<i32>;
    constexpr int kLanes = kVectorBytes / 4;
    for (i64 first = 0; first < count; first += kLanes) {
      const Columns lane_columns = read<Columns>(list + first);
      Columns rank{};
      for (i64 other = 0; other < count; ++other) rank -= list[other] < lane_columns;
      write(workspace_.word_list + first, rank);
    }
    for (i64 entry = 0; entry < count; ++entry) out[workspace_.word_list[entry]] = list[entry];
  }

  void sort_by_bitmap(i64 row, i64 count, i32* out) const {
    const ScratchLayout& layout = workspace_.layout;
    u64* bits = workspace_.bits;
    i32* words_end = workspace_.word_list;
    if (count >= layout.word_count / 2) {
      const auto merge_long_row = [&](i64 begin, i64 end) {
        if (end - begin < layout.min_bitmap_length) return false;
        merge_bits(bits, workspace_.row_bitmaps + layout.get_bitmap_offset(begin), layout.word_count);
        return true;
      };
      accumulate(row, merge_long_row, [&](i32 column) { set_bit(bits, column); });
      for (i32 word = 0; word < layout.word_count; ++word) {
        *words_end = word;
        words_end += bits[word] != 0;
      }
    } else {
      unsigned char* marks = workspace_.marks;
      accumulate(row, skip_none, [&](u32 column) { set_bit(bits, column), marks[column / 64] = 0xff; });
      for (i32 first = 0; first < layout.word_count; first += 64) {
        words_end = append_bits(words_end, extract_sign_bits(marks + first), first);
        std::memset(marks + first, 0, 64);
      }
    }
    i32* end = workspace_.column_list;
    for (const i32* word = workspace_.word_list; word < words_end; ++word) {
      end = append_bits(end, bits[*word], *word * 64);
      bits[*word] = 0;
    }
    std::memcpy(out, workspace_.column_list, count * sizeof(i32));
  }

  void copy_scaled(i64 source, i64 first, i64 count) const {
    const i64 begin = product_.b.rowptr[product_.a.col[source]];
    std::memcpy(product_.col + first, product_.b.col + begin, count * sizeof(i32));
    if constexpr (kValues) {
      const A scale = read_value<A>(product_.a, source), *value = static_cast<const A*>(product_.b.value) + begin;
      store_values(first, count, [&](i64 entry) { return A{} + scale * value[entry]; });
    }
  }

  template <class Sum>
  MEMBER_INLINE void store_values(i64 first, i64 count, Sum sum) const {
    T* out = static_cast<T*>(product_.value) + first;
    if constexpr (sizeof(T) == 2) {  // rounding a pack costs the same as rounding one scalar
      float* unrounded = reinterpret_cast<float*>(workspace_.column_list);
      for (i64 entry = 0; entry < count; ++entry) write(unrounded + entry, sum(entry));
      i64 entry = 0;
      for (; entry + Pack<T>::kLanes <= count; entry += Pack<T>::kLanes) {
        write(out + entry, Pack<T>::round(read<Floats>(unrounded + entry)));
      }
      for (; entry < count; ++entry) out[entry] = narrow<T>(read<float>(unrounded + entry));
    } else {
      for (i64 entry = 0; entry < count; ++entry) out[entry] = sum(entry);
    }
  }

 public:
  explicit RowWriter(const FillArgs& args)
      : product_(args.product), workspace_(args.scratch, args.product.b.column_count, kValues) {}

  // This thread owns the entries below thread_end, and has not yet written those after `row`.
  void write_row(i64 row, i64 thread_end, bool reuse_columns) const {
    const i64 first = product_.rowptr[row], count = product_.rowptr[row + 1] - first;
    i32* columns = product_.col + first;
    if (count == 0) return;
    if constexpr (!kValues || is_same<A, float>) {
      if (ShortRowProduct<kValues> short_row;
          count <= short_row.kMaxTerms && first + count < thread_end && short_row.gather(product_, row)) {
        T* values = nullptr;
        if constexpr (kValues) values = static_cast<T*>(product_.value) + first;
        return short_row.write_row(reuse_columns ? nullptr : columns, values);
      }
    }
    if (reuse_columns) {
      accumulate(row, [](i64, i64) { return true; }, [](i32) {});
    } else if (product_.a.rowptr[row + 1] - product_.a.rowptr[row] == 1) {
      return copy_scaled(product_.a.rowptr[row], first, count);
    } else if (count * (count <= kShortRow ? kWordsPerShortEntry : kWordsPerEntry) < workspace_.layout.word_count) {
      sort_listed(row, count, columns);
    } else {
      sort_by_bitmap(row, count, columns);
    }
    if constexpr (kValues) {
      A* sums = workspace_.sums;
      store_values(first, count, [&](i64 entry) {
        const A sum = sums[columns[entry]];
        sums[columns[entry]] = A{};
        return sum;
      });
    }
  }
};

template <class T>
void fill(const FillArgs& args, int thread_count) {
#pragma omp parallel num_threads(thread_count)
  {
    const RowWriter<T> writer(args);
    visit_row_chunks(args.product.a.row_count, thread_count, [&](i64 first, i64 last) {
      for (i64 row = first; row < last; ++row) writer.write_row(row, args.product.rowptr[last], args.reuse_columns);
    });
  }
}

}  // namespace

void run(const CountArgs& args, LaunchConfig launch) {
  const int thread_count = get_thread_count(args.product, args.scratch, launch);
  i64 total = 0;
#pragma omp parallel num_threads(thread_count)
  {
    const Product product = args.product;
    const Workspace<char> workspace(args.scratch, product.b.column_count, false);
    const ScratchLayout& layout = workspace.layout;
    visit_row_chunks(product.b.row_count, thread_count, [&](i64 first, i64 last) {
      for (i64 row = first; row < last; ++row) {
        const i64 begin = product.b.rowptr[row], end = product.b.rowptr[row + 1];
        if (end - begin < layout.min_bitmap_length) continue;
        u64* bits = workspace.row_bitmaps + layout.get_bitmap_offset(begin);
        std::memset(bits, 0, layout.word_count * 8);
        for (i64 entry = begin; entry < end; ++entry) set_bit(bits, product.b.col[entry]);
      }
    });
    visit_row_chunks(product.a.row_count, thread_count, [&](i64 first, i64 last) {
      i64 chunk_nnz = 0;
      const i64 capacity = product.max_nnz - __atomic_load_n(&total, __ATOMIC_RELAXED);
      for (i64 row = first; row < last; ++row) {
        if (ShortRowProduct<false> short_row; short_row.gather(product, row)) {
          chunk_nnz += product.rowptr[row + 1] = short_row.count_columns();
          continue;
        }
        const RowWork work = measure_row_work(product, row);
        chunk_nnz += product.rowptr[row + 1] =
            chunk_nnz > capacity ? work.max_length : count_row(product, workspace, row, work);
      }
      __atomic_fetch_add(&total, chunk_nnz, __ATOMIC_RELAXED);
    });
  }
  args.product.rowptr[0] = 0;
  std::partial_sum(args.product.rowptr, args.product.rowptr + args.product.a.row_count + 1, args.product.rowptr);
  *args.nnz = total;
}

void run(const FillArgs& args, LaunchConfig launch) {
  const int thread_count = get_thread_count(args.product, args.scratch, launch);
  if (!args.product.value) return fill<void>(args, thread_count);
  dispatch_scalar_type(launch.type, [&](auto scalar) { fill<decltype(scalar)>(args, thread_count); });
}

}  // namespace INSTRUCTION_SET
