// One hop of neighbour sampling, as steps that each process a range of indices in any order. Both devices run the same
// code (sample_steps.h), and random numbers depend only on the seed and the index, so both produce the same batch.
//
// The graph may be a user's unvalidated arrays, so every value read from it is bounds-checked.
#pragma once

#include "common/indices.h"

enum class SampleStep : i64 {
  count,        // per visited node: marks it and counts a target's entries. The caller then scans `rowptr`.
  select,       // per target: selects entries of the graph
  fetch,        // per selected entry: reads its source, and marks it if it is new
  count_marks,  // per word of marks: counts its bits. The caller then scans `ranks`.
  write_nodes,  // per visited node, then per word of marks: writes `nodes` and `first_positions`
  relabel,      // per target: replaces its sources with their indices in `nodes`
  walk,         // per visited node: writes a random walk from it to `nodes`. Independent of the other steps.
};

enum SampleError : i64 { kInvalidNode = 1, kInvalidRowptr, kInvalidColumn };

// The relabel step insertion-sorts rows up to this length.
constexpr i64 kMaxSortedRowLength = 64;

struct NodeMarks {
  u64 visited, discovered;  // a bit for each of 64 nodes
};

struct SampleArgs {
  Indices graph_rowptr, graph_col;
  i64 graph_row_count, graph_column_count, graph_nnz;
  const i64* visited;  // nodes that already have a local index; may contain duplicates
  i64 visited_count;
  i64 first_target;  // neighbours are sampled for visited[first_target:]
  i64 fanout;        // negative for all neighbours; for SampleStep::walk, the walk length
  i64 replace;
  u64 seed;
  // Zero-initialized by the caller.
  i64* error;
  i64* rowptr;           // [target_count + 1]
  NodeMarks* marks;      // [word_count]
  u64* ranks;            // [word_count + 1]: prefix counts of the marks, as discovered << 32 | visited
  i32* first_positions;  // [visited_count], by rank among the visited nodes: visited_count minus the node's first index
  // Outputs.
  i64* entry_ids;  // [nnz]: indices of the selected entries in the graph
  i32* col;        // [nnz]: their sources; after relabel, as indices into `nodes`
  i64* nodes;      // the visited nodes, then the discovered nodes in ascending order
  SampleStep step;
  i64 count;  // number of indices to process; an upper bound for `fetch`
};
