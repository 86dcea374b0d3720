// Reduces rows by an index (contract: cpu/scatter.h). Each thread selects and reduces the rows of a range of groups.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kElementsPerThread = 1 << 15;  // fewer do not justify waking a thread
constexpr i64 kItemsPerChunk = 256;

template <class T, bool IsMax>
void reduce_groups(const ScatterArgs args, const i32* starts, i64 first, i64 last) {
  const i64 width = args.width;
  T* const out = static_cast<T*>(args.out);
  std::fill(out + first * width, out + last * width, T{});
  for (i64 group = first; IsMax && group < last; ++group) {
    if (starts[group] < starts[group + 1])
      std::fill_n(out + group * width, width, get_reduction_identity<Reduce::max, T>());
  }
  for (i64 begin = 0; begin < args.item_count; begin += kItemsPerChunk) {
    i64 item_ids[kItemsPerChunk], count = 0;
    for (i64 item = begin; item < minimum(begin + kItemsPerChunk, args.item_count); ++item) {  // branchless compaction
      item_ids[count] = item;
      count += u64(read_index(args.index, item) - first) < u64(last - first);
    }
    for (i64 k = 0; k < count; ++k) {
      const T* from = static_cast<const T*>(args.x) + item_ids[k] * width;
      T* to = out + read_index(args.index, item_ids[k]) * width;
#pragma omp simd
      for (i64 feature = 0; feature < width; ++feature) {
        const T next = from[feature], current = to[feature];
        to[feature] = !IsMax ? current + next : should_replace<Reduce::max>(next, current) ? next : current;
      }
    }
  }
}

template <class T>
auto select_reduction(bool is_max) {
  return is_max ? reduce_groups<T, true> : reduce_groups<T, false>;
}

}  // namespace

void run(const ScatterArgs& shared, LaunchConfig launch) {
  const ScatterArgs args = shared;  // a local copy, which no store can alias
  std::vector<i32> starts(args.group_count + 1);
  for (i64 item = 0; item < args.item_count; ++item) {
    if (++starts[read_index(args.index, item) + 1] > args.max_group_size) return void(*args.group_too_large = 1);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const i64 part_count = std::clamp<i64>(args.item_count * args.width / kElementsPerThread, 1, launch.thread_count);
  const auto find_first_group = [&](i64 part) -> i64 {
    if (part == part_count) return args.group_count;
    return std::lower_bound(starts.begin(), starts.end(), args.item_count * part / part_count) - starts.begin();
  };
  const auto reduce =
      (launch.type == ScalarType::float32 ? select_reduction<float> : select_reduction<double>)(args.is_max);
#pragma omp parallel for num_threads(launch.thread_count) if (part_count > 1)
  for (i64 part = 0; part < part_count; ++part)
    reduce(args, starts.data(), find_first_group(part), find_first_group(part + 1));
}

}  // namespace INSTRUCTION_SET
