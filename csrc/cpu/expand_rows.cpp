// Repeats rows (contract: cpu/expand_rows.h). Threads partition the entries, so a long row causes no load imbalance.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kBytesPerThread = 1 << 18;  // fewer do not justify waking a thread

// Calls fill(row, first, last) with each row's part of the entries from begin to end.
template <class Fill>
KERNEL_INLINE void visit_rows(const ExpandRowsArgs& args, i64 begin, i64 end, Fill fill) {
  i64 row = std::upper_bound(args.rowptr, args.rowptr + args.row_count, begin) - args.rowptr - 1;
  for (i64 first = begin; first < end; ++row) {
    const i64 last = minimum(args.rowptr[row + 1], end);
    fill(row, first, last);
    first = last;
  }
}

// Writes complete cache lines beyond a row's end, which the next rows overwrite. This avoids mispredicted loop exits.
template <class Word>
void expand_words(const ExpandRowsArgs args, i64 begin, i64 end) {
  constexpr i64 kLanes = kVectorBytes / sizeof(Word), kWordsPerLine = 64 / sizeof(Word);
  Word* out = static_cast<Word*>(args.out);
  visit_rows(args, begin, end, [&](i64 row, i64 entry, i64 last) LAMBDA_INLINE {
    const Word word = args.x ? read<Word>(static_cast<const Word*>(args.x) + row) : Word(row);
    if (last + kWordsPerLine > end) return void(std::fill(out + entry, out + last, word));
    do {
      UNROLL
      for (i64 lane = 0; lane < kWordsPerLine; lane += kLanes) write(out + entry + lane, Vector<Word>{} + word);
    } while ((entry += kWordsPerLine) < last);
  });
}

void expand_bytes(const ExpandRowsArgs args, i64 begin, i64 end) {
  const i64 bytes = args.row_bytes;
  visit_rows(args, begin, end, [&](i64 row, i64 entry, i64 last) LAMBDA_INLINE {
    const char* from = static_cast<const char*>(args.x) + row * bytes;
    for (; entry < last; ++entry) std::memcpy(static_cast<char*>(args.out) + entry * bytes, from, bytes);
  });
}

}  // namespace

void run(const ExpandRowsArgs& args, LaunchConfig launch) {
  const i64 bytes = args.row_bytes;
  const auto expand = bytes == 4 ? expand_words<u32> : bytes == 8 ? expand_words<u64> : expand_bytes;
  const i64 part_count = std::clamp<i64>(args.nnz * bytes / kBytesPerThread, 1, launch.thread_count);
#pragma omp parallel for num_threads(launch.thread_count) if (part_count > 1)
  for (i64 part = 0; part < part_count; ++part)
    expand(args, args.nnz * part / part_count, args.nnz * (part + 1) / part_count);
}

}  // namespace INSTRUCTION_SET
