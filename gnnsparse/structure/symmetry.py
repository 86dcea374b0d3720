"""Tests for symmetry, and makes a matrix symmetric."""

import torch
from torch import Tensor

from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.segments import get_entry_rows
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix
from gnnsparse.structure.cat import build_from_coordinates
from gnnsparse.structure.coalesce import coalesce, sum_duplicates


@disable_tracing
def is_symmetric(pattern: Pattern, value: Tensor | None) -> bool:
    if pattern.row_count != pattern.column_count:
        return False
    pattern, value = sum_duplicates(pattern, None if value is None else value.detach())
    if value is None:
        return pattern.transposed() is pattern
    order = pattern.get_csc_order()
    return pattern.transposed() is pattern and torch.equal(value, value.index_select(0, order))


@disable_tracing
def to_symmetric(pattern: Pattern, value: Tensor | None, reduce: str) -> Matrix:
    """The entries of the matrix and of its transpose, with duplicates merged by ``reduce``."""
    size, endpoints = max(pattern.row_count, pattern.column_count), [get_entry_rows(pattern), pattern.col]
    value = None if value is None else torch.cat([value, value])
    symmetric, value = coalesce(
        *build_from_coordinates(torch.cat(endpoints), torch.cat(endpoints[::-1]), value, (size, size)), reduce
    )
    symmetric.is_symmetric = True
    return symmetric, value
