// Counting sort (contract: cpu/sort.h). Each part has its own histogram, which gives its output positions.
#include <algorithm>
#include <utility>

#include "cpu/kernels.h"

namespace INSTRUCTION_SET {
namespace {

constexpr i64 kPrefetchDistance = 24;

i64 get_part_start(const SortArgs& args, i64 part) { return args.nnz * part / args.part_count; }

template <class Position>
void count_keys(const SortArgs args, i64 part) {
  Position* counts = static_cast<Position*>(args.cursors) + part * args.bucket_count;
  std::fill_n(counts, args.bucket_count, 0);
  for (i64 entry = get_part_start(args, part), end = get_part_start(args, part + 1); entry < end; ++entry) {
    ++counts[read_index(args.keys, entry)];
  }
}

template <class Position>
void convert_counts_to_cursors(const SortArgs args) {
  Position* cursors = static_cast<Position*>(args.cursors);
  Position total = 0;
  for (i64 bucket = 0; bucket < args.bucket_count; ++bucket) {
    args.starts[bucket] = total;
    for (i64 part = 0; part < args.part_count; ++part)
      total += std::exchange(cursors[part * args.bucket_count + bucket], total);
  }
  args.starts[args.bucket_count] = total;
}

template <class Position>
void scatter_entries(const SortArgs args, i64 part) {
  Position* cursors = static_cast<Position*>(args.cursors) + part * args.bucket_count;
  Position* permutation = static_cast<Position*>(args.permutation);
  const Position* entry_ids = static_cast<const Position*>(args.entry_ids);
  const i64 begin = get_part_start(args, part), end = get_part_start(args, part + 1);
  const auto write_entry = [&](i64 entry, i64 other) LAMBDA_INLINE {
    __builtin_prefetch(cursors + read_index(args.keys, minimum(entry + 2 * kPrefetchDistance, end - 1)));
    const Position lookahead = cursors[read_index(args.keys, minimum(entry + kPrefetchDistance, end - 1))];
    const Position position = cursors[read_index(args.keys, entry)]++;
    __builtin_prefetch(args.sorted_others + lookahead, 1);
    args.sorted_others[position] = other;
    if (!permutation) return;
    __builtin_prefetch(permutation + lookahead, 1);
    permutation[position] = entry_ids ? entry_ids[entry] : entry;
  };
  if (args.others.data) {
    for (i64 entry = begin; entry < end; ++entry) write_entry(entry, read_index(args.others, entry));
    return;
  }
  i64 group = std::upper_bound(args.group_starts, args.group_starts + args.group_count, begin) - args.group_starts - 1;
  for (i64 entry = begin; entry < end; ++group) {
    for (const i64 last = minimum(args.group_starts[group + 1], end); entry < last; ++entry) write_entry(entry, group);
  }
}

template <class Position>
void sort(const SortArgs& args) {
#pragma omp parallel num_threads(args.part_count) if (args.part_count > 1)
  {
#pragma omp for
    for (i64 part = 0; part < args.part_count; ++part) count_keys<Position>(args, part);
#pragma omp single
    convert_counts_to_cursors<Position>(args);
#pragma omp for nowait
    for (i64 part = 0; part < args.part_count; ++part) scatter_entries<Position>(args, part);
  }
}

}  // namespace

void run(const SortArgs& args, LaunchConfig) { args.is_int64 ? sort<i64>(args) : sort<i32>(args); }

}  // namespace INSTRUCTION_SET
