// Dense transposition (contract: cpu/transpose.h), tile by tile, so that each cache line is fetched once.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kTile = 64;
constexpr i64 kSerialItems = 1 << 15;

template <class Word>
void transpose_tile(const Word* x, Word* out, i64 row_count, i64 column_count, i64 height, i64 width) {
  constexpr int kLanes = 16 / sizeof(Word);
  for (i64 column = 0; column < width; ++column, ++x, out += row_count) {
    i64 row = 0;
    for (; row + kLanes <= height; row += kLanes) {
      Vector<Word, kLanes> words;
      UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = read<Word>(x + (row + lane) * column_count);
      write(out + row, words);
    }
    for (; row < height; ++row) write(out + row, read<Word>(x + row * column_count));
  }
}

template <class Word>
void transpose(const TransposeArgs args, int thread_count) {
  const i64 row_count = args.row_count, column_count = args.column_count;
#pragma omp parallel for collapse(2) num_threads(thread_count) if (row_count * column_count > kSerialItems)
  for (i64 row = 0; row < row_count; row += kTile) {
    for (i64 column = 0; column < column_count; column += kTile) {
      transpose_tile(static_cast<const Word*>(args.x) + row * column_count + column,
                     static_cast<Word*>(args.out) + column * row_count + row, row_count, column_count,
                     minimum(kTile, row_count - row), minimum(kTile, column_count - column));
    }
  }
}

}  // namespace

void run(const TransposeArgs& args, LaunchConfig launch) {
  const i64 bytes = args.item_bytes;
  (bytes == 2 ? transpose<unsigned short> : bytes == 4 ? transpose<u32> : transpose<u64>)(args, launch.thread_count);
}

}  // namespace INSTRUCTION_SET
