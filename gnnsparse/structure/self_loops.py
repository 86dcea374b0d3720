"""Adds the diagonal entries that a square pattern lacks."""

import torch
from torch import Tensor

from gnnsparse.pattern import Pattern, narrow_index_dtype


def add_missing_self_loops(pattern: Pattern) -> Pattern:
    return pattern.get_cached("with self-loops", lambda: _build_looped_pattern(pattern)) or pattern


def get_loop_sources(pattern: Pattern) -> Tensor:
    """For each entry of ``add_missing_self_loops(pattern)``, its id in ``pattern``; ``nnz`` for an added loop."""

    def build() -> Tensor:
        entry_ids = narrow_index_dtype(torch.arange(pattern.nnz + 1, device=pattern.device), pattern.nnz)
        return _insert_loops(entry_ids[:-1], entry_ids[-1], *_find_missing_loops(pattern))

    return pattern.get_cached("loop sources", build)


def _find_missing_loops(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The rows without a loop, and the entry id before which each loop is inserted."""
    nodes = torch.arange(pattern.row_count, device=pattern.device)
    keys = pattern.keys()
    loop_keys = nodes * (pattern.column_count + 1)
    insert_positions = torch.searchsorted(keys, loop_keys)
    is_missing = insert_positions == torch.searchsorted(keys, loop_keys, right=True)
    return nodes[is_missing], insert_positions[is_missing]


def _insert_loops(existing: Tensor, added: Tensor, nodes: Tensor, insert_positions: Tensor) -> Tensor:
    new_positions = insert_positions + torch.arange(nodes.size(0), device=nodes.device)
    result = existing.new_empty(existing.size(0) + nodes.size(0))
    result[new_positions] = added
    return result.masked_scatter_(
        torch.ones_like(result, dtype=torch.bool).index_fill_(0, new_positions, False), existing
    )


def _build_looped_pattern(pattern: Pattern) -> Pattern | None:
    nodes, insert_positions = _find_missing_loops(pattern)
    if nodes.size(0) == 0:
        return None
    added_counts = torch.searchsorted(nodes, torch.arange(pattern.row_count + 1, device=pattern.device))
    col = _insert_loops(pattern.col, nodes.int(), nodes, insert_positions)
    result = Pattern(pattern.rowptr + added_counts, col, pattern.column_count, pattern.is_distinct)
    result.is_symmetric = pattern.is_symmetric
    if pattern.planner.is_reused:
        result.planner.expect_reuse()
    return result
