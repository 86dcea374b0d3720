"""Neighbor sampling, random walks and subgraphs. Seeds come from torch's generator unless one is passed."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels.sample import MAX_SORTED_ROW_LENGTH, Adjacency, check_sample_size, sample_hop, sample_walks
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import check_sizes, validate_index, validate_integer
from gnnsparse.structure.build import build_pattern

MAX_NEIGHBOR_COUNT = 2**31 - 1


class SampledHop(NamedTuple):
    pattern: Pattern  # (targets, nodes)
    entry_ids: Tensor  # each entry's id in the graph
    nodes: Tensor  # the targets, then the other sources in ascending order


def get_adjacency_arrays(pattern: Pattern) -> Adjacency:
    return Adjacency(pattern.rowptr, pattern.col, pattern.column_count)


def draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def validate_count(name: str, count: int, minimum: int = 0) -> int:
    if not minimum <= (count := validate_integer(name, count)) <= MAX_NEIGHBOR_COUNT:
        raise ValueError(f"{name} must be between {minimum} and {MAX_NEIGHBOR_COUNT:,}; got {count}")
    return count


def validate_nodes(nodes: Tensor, size: int, device: torch.device) -> Tensor:
    return validate_index(nodes, size, device).contiguous()


@disable_tracing
def sample_block(graph: Adjacency, targets: Tensor, fanout: int, replace: bool, seed: int) -> SampledHop:
    """``fanout`` entries of each target's row, or all for -1."""
    with torch.inference_mode(False):  # the pattern may be used in training later
        rowptr, col, entry_ids, nodes = sample_hop(graph, targets, 0, fanout, replace, seed)
    check_sizes(targets.size(0), nodes.size(0))
    if 0 <= fanout <= MAX_SORTED_ROW_LENGTH:
        return SampledHop(Pattern(rowptr, col, nodes.size(0)), entry_ids, nodes)
    pattern, order = build_pattern(None, rowptr, col, (targets.size(0), nodes.size(0)))
    return SampledHop(pattern, entry_ids if order is None else entry_ids.index_select(0, order), nodes)


def sample_rows(pattern: Pattern, subset: Tensor, count: int, replace: bool) -> SampledHop:
    targets, fanout = (
        validate_nodes(subset, pattern.row_count, pattern.device),
        validate_count("num_neighbors", count, -1),
    )
    return sample_block(get_adjacency_arrays(pattern), targets, fanout, bool(replace), draw_seed())


def random_walks(pattern: Pattern, start: Tensor, length: int) -> Tensor:
    _check_square("random_walk", pattern)
    starts = validate_nodes(start, pattern.row_count, pattern.device)
    return sample_walks(get_adjacency_arrays(pattern), starts, validate_count("walk_length", length), draw_seed())


def sample_columns(pattern: Pattern, count: int, subset: Tensor | None) -> Tensor:
    row_ids = torch.arange(pattern.row_count, device=pattern.device) if subset is None else subset
    row_ids, count = validate_nodes(row_ids, pattern.row_count, pattern.device), validate_count("num_neighbors", count)
    if pattern.row_count != pattern.column_count and not pattern.rowcount().index_select(0, row_ids).all():
        raise ValueError("a row to sample from is empty; only in a square matrix does such a row give its own node")
    check_sample_size(row_ids, row_ids.size(0) * count, 32)
    steps = sample_walks(get_adjacency_arrays(pattern), row_ids.repeat_interleave(count), 1, draw_seed())
    return steps[:, 1].reshape(row_ids.size(0), count).contiguous()


@disable_tracing
def extract_subgraph(pattern: Pattern, nodes: Tensor) -> tuple[Pattern, Tensor]:
    """The entries among ``nodes``, renumbered in their order, and their ids in ``pattern``."""
    _check_square("saint_subgraph", pattern)
    nodes = validate_nodes(nodes, pattern.row_count, pattern.device)
    rowptr, col, entry_ids = find_induced_entries(get_adjacency_arrays(pattern), nodes)
    induced, order = build_pattern(None, rowptr, col, (nodes.size(0), nodes.size(0)))
    return induced, entry_ids if order is None else entry_ids.index_select(0, order)


def find_induced_entries(graph: Adjacency, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``(rowptr, col, entry_ids)``, unsorted within rows. A duplicate node's column is its first occurrence."""
    hop = sample_hop(graph, nodes, 0, -1, False, 0)
    inner_ids = (hop.col < nodes.size(0)).nonzero().squeeze(1)
    return (
        torch.searchsorted(inner_ids, hop.rowptr),
        hop.col.index_select(0, inner_ids),
        hop.entry_ids.index_select(0, inner_ids),
    )


def _check_square(name: str, pattern: Pattern) -> None:
    if pattern.row_count != pattern.column_count:
        raise ValueError(f"{name} needs a square matrix; got shape {(pattern.row_count, pattern.column_count)}")
