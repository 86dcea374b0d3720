// The steps of neighbour sampling (contract: common/sample.h).
#pragma once

#include "common/sample.h"

// Each device defines these in its own instructions.
KERNEL_INLINE void atomic_or(u64* word, u64 bits);
KERNEL_INLINE void atomic_max(i32* address, i32 other);
KERNEL_INLINE int count_bits(u64 word);
KERNEL_INLINE u64 multiply_high(u64 a, u64 b);

// The finaliser of SplitMix64.
KERNEL_INLINE u64 hash_splitmix64(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

constexpr u64 kGoldenRatioIncrement = 0x9e3779b97f4a7c15ull;

KERNEL_INLINE u64 seed_random_state(const SampleArgs& args, i64 index) {
  return hash_splitmix64(args.seed + index * kGoldenRatioIncrement);
}
KERNEL_INLINE i64 draw_below(u64& state, i64 limit) {
  return multiply_high(hash_splitmix64(state += kGoldenRatioIncrement), limit);
}

KERNEL_INLINE bool check_input(const SampleArgs& args, bool condition, SampleError error) {
  if (!condition) *args.error = error;
  return condition;
}

struct NeighborRange {
  i64 first, count;
};

KERNEL_INLINE NeighborRange get_neighbors(const SampleArgs& args, i64 node) {
  if (!check_input(args, u64(node) < u64(args.graph_row_count), kInvalidNode)) return {0, 0};
  const i64 first = read_index(args.graph_rowptr, node), end = read_index(args.graph_rowptr, node + 1);
  if (!check_input(args, 0 <= first && first <= end && end <= args.graph_nnz, kInvalidRowptr)) return {0, 0};
  return {first, end - first};
}

// Returns -1 and sets args.error if the graph is invalid.
KERNEL_INLINE i64 read_source(const SampleArgs& args, i64 entry) {
  if (!check_input(args, u64(entry) < u64(args.graph_nnz), kInvalidRowptr)) return -1;
  const i64 source = read_index(args.graph_col, entry);
  return check_input(args, u64(source) < u64(args.graph_column_count), kInvalidColumn) ? source : -1;
}

KERNEL_INLINE u64 get_node_bit(i64 node) { return u64(1) << node % 64; }

KERNEL_INLINE i64 get_visited_rank(const SampleArgs& args, i64 node) {
  return u32(args.ranks[node / 64]) + count_bits(args.marks[node / 64].visited & (get_node_bit(node) - 1));
}

KERNEL_INLINE void count_entries(const SampleArgs& args, i64 index) {
  const i64 node = args.visited[index];
  if (!check_input(args, u64(node) < u64(maximum(args.graph_row_count, args.graph_column_count)), kInvalidNode)) return;
  atomic_or(&args.marks[node / 64].visited, get_node_bit(node));
  if (index < args.first_target) return;
  const i64 degree = get_neighbors(args, node).count;
  const bool takes_all = args.fanout < 0 || degree == 0 || (!args.replace && degree <= args.fanout);
  args.rowptr[index - args.first_target + 1] = takes_all ? degree : args.fanout;
}

KERNEL_INLINE void select_entries(const SampleArgs& args, i64 target) {
  const auto [first, degree] = get_neighbors(args, args.visited[args.first_target + target]);
  const i64 sample_count = args.rowptr[target + 1] - args.rowptr[target];
  i64* entry_ids = args.entry_ids + args.rowptr[target];
  u64 state = seed_random_state(args, target);
  if (args.fanout < 0 || (!args.replace && sample_count >= degree)) {
    for (i64 k = 0; k < sample_count; ++k) entry_ids[k] = first + k;
  } else if (args.replace) {
    for (i64 k = 0; k < sample_count; ++k) entry_ids[k] = first + draw_below(state, degree);
  } else if (sample_count <= kMaxSortedRowLength ||
             sample_count < 4 * degree / sample_count) {  // Floyd's algorithm: O(sample_count^2)
    for (i64 k = 0; k < sample_count; ++k) {
      const i64 last = degree - sample_count + k, entry = first + draw_below(state, last + 1);
      bool is_selected = false;
      for (i64 previous = 0; previous < k; ++previous) is_selected |= entry_ids[previous] == entry;
      entry_ids[k] = is_selected ? first + last : entry;
    }
  } else {  // selection sampling (Knuth's algorithm S): O(degree)
    for (i64 k = 0, offset = 0; k < sample_count; ++offset) {
      if (draw_below(state, degree - offset) < sample_count - k) entry_ids[k++] = first + offset;
    }
  }
}

KERNEL_INLINE void fetch_source(const SampleArgs& args, i64 entry) {
  const i64 source = read_source(args, args.entry_ids[entry]);
  args.col[entry] = source;
  if (source < 0) return;
  NodeMarks& marks = args.marks[source / 64];
  if (!((marks.visited | marks.discovered) & get_node_bit(source))) atomic_or(&marks.discovered, get_node_bit(source));
}

KERNEL_INLINE void write_nodes(const SampleArgs& args, i64 index) {
  if (index < args.visited_count) {
    const i64 node = args.nodes[index] = args.visited[index];
    return atomic_max(args.first_positions + get_visited_rank(args, node), args.visited_count - index);
  }
  const i64 word = index - args.visited_count;
  i64* next = args.nodes + args.visited_count + (args.ranks[word] >> 32);
  for (u64 bits = args.marks[word].discovered; bits; bits &= bits - 1)
    *next++ = word * 64 + count_bits(~bits & (bits - 1));
}

KERNEL_INLINE void relabel_row(const SampleArgs& args, i64 target) {
  const i64 first = args.rowptr[target], end = args.rowptr[target + 1];
  for (i64 entry = first; entry < end; ++entry) {
    const i64 source = args.col[entry];
    const NodeMarks marks = args.marks[source / 64];
    const i64 discovered_before =
        (args.ranks[source / 64] >> 32) + count_bits(marks.discovered & (get_node_bit(source) - 1));
    const bool is_visited = marks.visited & get_node_bit(source);
    args.col[entry] =
        args.visited_count + (is_visited ? -args.first_positions[get_visited_rank(args, source)] : discovered_before);
  }
  if (end - first > kMaxSortedRowLength) return;
  for (i64 entry = first + 1; entry < end; ++entry) {
    const i32 column = args.col[entry];
    const i64 entry_id = args.entry_ids[entry];
    i64 position = entry;
    for (; position > first && args.col[position - 1] > column; --position) {
      args.col[position] = args.col[position - 1], args.entry_ids[position] = args.entry_ids[position - 1];
    }
    args.col[position] = column, args.entry_ids[position] = entry_id;
  }
}

// A walk stays at a node without neighbours.
KERNEL_INLINE void sample_walk(const SampleArgs& args, i64 index) {
  u64 state = seed_random_state(args, index);
  i64* path = args.nodes + index * (args.fanout + 1);
  i64 node = path[0] = args.visited[index];
  for (i64 step = 1; step <= args.fanout; ++step) {
    const auto [first, degree] = get_neighbors(args, node);
    path[step] = node = degree ? read_source(args, first + draw_below(state, degree)) : node;
  }
}

KERNEL_INLINE i64 get_step_size(const SampleArgs& args) {
  return args.step == SampleStep::fetch ? args.rowptr[args.visited_count - args.first_target] : args.count;
}

KERNEL_INLINE void run_step(const SampleArgs& args, i64 index) {
  switch (args.step) {
    case SampleStep::count:
      return count_entries(args, index);
    case SampleStep::select:
      return select_entries(args, index);
    case SampleStep::fetch:
      return fetch_source(args, index);
    case SampleStep::count_marks:
      args.ranks[index + 1] =
          u64(count_bits(args.marks[index].discovered)) << 32 | count_bits(args.marks[index].visited);
      return;
    case SampleStep::write_nodes:
      return write_nodes(args, index);
    case SampleStep::relabel:
      return relabel_row(args, index);
    case SampleStep::walk:
      return sample_walk(args, index);
  }
}
