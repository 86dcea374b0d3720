"""Bandwidth statistics, and the node order that reduces the bandwidth."""

import torch
from torch import Tensor

from gnnsparse.pattern import MAX_SIZE, Pattern
from gnnsparse.structure.scipy_sparse import to_scipy
from gnnsparse.structure.select import get_diagonal_offsets


def compute_distances(pattern: Pattern) -> Tensor:
    """``|col - row|`` for each entry, in int32."""
    return get_diagonal_offsets(pattern).abs_()


def count_entries_within(pattern: Pattern, distance: int) -> int:
    return int((compute_distances(pattern) <= max(-1, min(distance, MAX_SIZE))).count_nonzero())


def reverse_cuthill_mckee(pattern: Pattern) -> Tensor:
    """SciPy's order for a symmetric pattern."""
    from scipy.sparse import csgraph

    if pattern.row_count != pattern.column_count:
        raise ValueError(f"a symmetric matrix must be square; got shape {(pattern.row_count, pattern.column_count)}")
    if pattern.row_count == 0:
        return pattern.rowptr.new_empty(0)
    order = csgraph.reverse_cuthill_mckee(to_scipy(pattern, None, "csr", torch.bool), symmetric_mode=True)
    return torch.from_numpy(order.astype("int64")).to(pattern.device)
