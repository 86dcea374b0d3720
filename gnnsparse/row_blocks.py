"""Cuts consecutive rows out of a graph, as a matrix over only the nodes that they read."""

import torch
from torch import Tensor

from gnnsparse.pattern import Pattern
from gnnsparse.tensor import SparseTensor

# With more nodes per entry than this, sorting the entries is cheaper than a pass over the nodes.
MAX_NODES_PER_ENTRY = 8


def relabel_columns(rows: SparseTensor, first_row: int) -> tuple[SparseTensor, Tensor, int]:
    """Return the ``adj``, ``sources`` and ``first_target`` of a Block for the graph's rows from ``first_row`` on.

    The sources are in ascending order, so each row keeps its order of summation.
    """
    pattern, value = rows.storage.matrix()
    if pattern.column_count <= MAX_NODES_PER_ENTRY * pattern.nnz:
        is_source = torch.zeros(pattern.column_count, dtype=torch.bool, device=pattern.device)
        is_source[pattern.col] = True
        is_source[first_row : first_row + pattern.row_count] = True
        sources = is_source.nonzero().squeeze(1)
        col = is_source.cumsum(0, dtype=torch.int32).sub_(1).index_select(0, pattern.col)
    else:
        targets = torch.arange(first_row, first_row + pattern.row_count, dtype=torch.int32, device=pattern.device)
        sources, inverse = torch.cat([pattern.col, targets]).unique(return_inverse=True)
        sources, col = sources.long(), inverse[: pattern.nnz].int()
    adj = SparseTensor._of(Pattern(pattern.rowptr, col, sources.size(0), pattern.is_distinct), value)
    return adj, sources, int((sources < first_row).sum())
