// Copies rows to a wider stride, filling with zeros, so that other kernels can read 16 bytes at a time.
// Compiled for a SCALAR of the element size, and ITEMS scalars per thread.
#include "cuda/rows.cuh"

using T = SCALAR;

struct PadArgs {
  const T* x;  // [row_count, width]
  T* out;      // [row_count, stride]
  i64 row_count, width, stride;
};

extern "C" __global__ void pad(const PadArgs args) {
  const i64 first = get_thread_index() * ITEMS, row = first / args.stride, start = first - row * args.stride;
  if (row >= args.row_count) return;
  Vector<T, ITEMS> vector;
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    vector.items[k] = start + k < args.width ? args.x[row * args.width + start + k] : T{};
  }
  *reinterpret_cast<decltype(vector)::Word*>(args.out + first) = vector.words[0];
}
