// ReLU with dropout (contract: common/dropout.h), 64 elements and one word of the mask at a time.
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace INSTRUCTION_SET {
namespace {

constexpr int kWordBits = 64;
constexpr i64 kSerialCount = 1 << 15;

// Returns one word of the mask. With ReuseMask, that word is the input `input_mask`.
template <class T, bool ReuseMask>
KERNEL_INLINE u64 drop_word(const DropoutArgs& args, u64 seed, const T* x, T* out, i64 first, u64 input_mask) {
  using P = Pack<T>;
  using Bits = Vector<u32, P::kLanes>;
  using Flags = Vector<i32, P::kLanes>;
  Bits lanes;
  for (int lane = 0; lane < P::kLanes; ++lane) lanes[lane] = lane;
  const Bits lane_bits = (Bits{} + 1) << lanes;
  u64 word = 0;
#pragma GCC unroll 8
  for (int start = 0; start < kWordBits; start += P::kLanes) {
    const auto value = P::load(x + start);
    Flags is_retained = (lane_bits & u32(input_mask >> start)) != 0;
    if (!ReuseMask) {
      is_retained = __builtin_convertvector(value > 0, Flags);
      if (args.dropout.seed) is_retained &= get_random_bits(seed, first, lanes + start) >= u32(args.dropout.threshold);
      is_retained |= __builtin_convertvector(value != value, Flags);
      word |= u64(pack_lane_flags(is_retained)) << start;
    }
    write(out + start, P::round(zero_unless(is_retained, value * Acc<T>(args.dropout.scale))));
  }
  return word;
}

template <class T, bool ReuseMask>
void dropout(const DropoutArgs args, int thread_count) {
  const T* x = static_cast<const T*>(args.x);
  T* out = static_cast<T*>(args.out);
  const u64 seed = args.dropout.seed ? *args.dropout.seed : 0;
  const auto process_word = [&](i64 first, const T* from, T* to) LAMBDA_INLINE {
    const u64 input_mask = ReuseMask ? read<u64>(args.mask + first / 8) : 0;
    const u64 word = drop_word<T, ReuseMask>(args, seed, from, to, first, input_mask);
    if (!ReuseMask && args.mask) write(args.mask + first / 8, word);
  };
  const i64 aligned_count = args.count / kWordBits * kWordBits;
#pragma omp parallel for num_threads(thread_count) if (args.count > kSerialCount)
  for (i64 first = 0; first < aligned_count; first += kWordBits) process_word(first, x + first, out + first);
  if (aligned_count == args.count) return;
  T tail[kWordBits] = {};
  std::memcpy(tail, x + aligned_count, (args.count - aligned_count) * sizeof(T));
  process_word(aligned_count, tail, tail);
  std::memcpy(out + aligned_count, tail, (args.count - aligned_count) * sizeof(T));
}

}  // namespace

void run(const DropoutArgs& args, LaunchConfig launch) {
  dispatch_scalar_type(launch.type, [&](auto scalar) {
    using T = decltype(scalar);
    if constexpr (std::is_floating_point_v<Acc<T>>) {
      args.reuse_mask ? dropout<T, true>(args, launch.thread_count) : dropout<T, false>(args, launch.thread_count);
    }
  });
}

}  // namespace INSTRUCTION_SET
