// Merge-path partition of a pattern into tiles of equal work, where each entry and each row end is one step. The
// boundaries depend only on the pattern.
//
// Compiled for:  TILE_STEPS  steps between boundaries, before adjustment
//                TILE_SLACK  a boundary moves back by up to this many entries, to the start of its row
#pragma once

#include "cuda/rows.cuh"

KERNEL_INLINE TileStart find_tile(const Plan& plan, i64 tile) {
  const i64 step = minimum(tile * TILE_STEPS, plan.row_count + plan.nnz);
  const i64 row = find_last_index(plan.row_count + 1, [&](i64 row) { return plan.rowptr[row] + row <= step; });
  return {row, step - row - plan.rowptr[row] > TILE_SLACK ? step - row : plan.rowptr[row]};
}

KERNEL_INLINE TileStart get_tile_start(const Plan& plan, i64 tile) {
  return plan.tiles ? plan.tiles[tile] : find_tile(plan, tile);
}

// Each tile that overlaps a row is one split of it. A tile has at most two split rows, and so two partial results.
KERNEL_INLINE LongRow get_tile_long_row(i64 row, i64 begin, i64 end) {
  const i64 first = (begin + row + TILE_SLACK) / TILE_STEPS, last = (end + row) / TILE_STEPS;
  return {row, end - begin, 2 * first, last - first + 1};
}
