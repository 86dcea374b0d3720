"""Reductions of entries to rows, and their adjoint gathers.

Both are sparse products, so they and their gradients sum in a fixed order and in fp32, which index_add does not.
"""

import torch
from torch import Tensor

from gnnsparse.kernels.copies import can_copy, expand_rows
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops.operands import cast
from gnnsparse.ops.pattern_ops import Sum
from gnnsparse.ops.spmm import spmm, spmm_transposed
from gnnsparse.ops.trilinear import LEFT, contract, requires_autograd
from gnnsparse.pattern import MAX_SIZE, Pattern

# The CPU kernel loads full SIMD vectors, and is four times slower where a load would cross the end of the features.
PADDING_COLUMNS = 64


def get_entry_rows(pattern: Pattern) -> Tensor:
    """``pattern.row()``, cached. It must not be modified or returned to users."""
    return pattern.get_cached("entry rows", pattern.row)


def get_entry_keys(pattern: Pattern) -> Tensor:
    """``pattern.keys()``, computed from the cached rows."""
    return get_entry_rows(pattern).long().mul_(pattern.column_count).add_(pattern.col)


def build_run_pattern(rowptr: Tensor, nnz: int) -> Pattern:
    """A pattern with all its entries in the first column, on which ``reduce_rows`` works directly."""
    return Pattern(rowptr, torch.zeros(nnz, dtype=torch.int32, device=rowptr.device), PADDING_COLUMNS)


def build_segment_pattern(rowptr: Tensor, item_count: int, order: Tensor | None = None) -> Pattern:
    """A pattern whose row i has the columns ``order[rowptr[i]:rowptr[i + 1]]``. ``order`` defaults to the identity."""
    _check_count(max(item_count, rowptr.size(0) - 1))
    col = torch.arange(item_count, dtype=torch.int32, device=rowptr.device) if order is None else order
    pattern = Pattern(rowptr, col, item_count, is_distinct=True)
    pattern.is_segments = order is None
    return pattern


def _get_row_segments(pattern: Pattern) -> Pattern:
    if pattern.is_segments:
        return pattern
    return pattern.get_cached("row segments", lambda: build_segment_pattern(pattern.rowptr, pattern.nnz))


def _can_use_segments(pattern: Pattern, x: Tensor) -> bool:
    return can_copy(x) and pattern.nnz <= MAX_SIZE


def build_gather_pattern(index: Tensor, size: int) -> Pattern:
    """A pattern whose row i has only the column ``index[i]``, which is in range. An int32 index is not copied."""
    _check_count(max(size, index.size(0)))
    return Pattern(torch.arange(index.size(0) + 1, device=index.device), index.int(), size, is_distinct=True)


def _check_count(count: int) -> None:
    if count > MAX_SIZE:
        raise ValueError(f"this operation takes at most {MAX_SIZE:,} entries; got {count:,}")


def reduce_items(pattern: Pattern, x: Tensor, reduce: str, value: Tensor | None = None) -> Tensor:
    """``(row_count, ...)`` from ``x`` of shape ``(column_count, ...)``: SpMM with autocast disabled.

    The reduction "transposed" is the sum over the transposed pattern.
    """
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return reduce_items(pattern, x, reduce, value)
    ndim = x.dim()
    matrix = x if ndim == 2 else x.unsqueeze(1) if ndim == 1 else x.flatten(1)
    out = spmm_transposed(pattern, value, matrix) if reduce == "transposed" else spmm(pattern, value, matrix, reduce)
    if x.dtype is torch.bool and reduce in ("min", "max"):
        out = out.bool()
    return out if ndim == 2 else out.squeeze(1) if ndim == 1 else out.unflatten(1, x.shape[1:])


def reduce_rows(pattern: Pattern, value: Tensor, reduce: str) -> Tensor:
    """``(row_count, ...)`` from values of shape ``(nnz, ...)``. An empty row gives 0."""
    if value.dim() > 1 or (requires_autograd(value) and _can_use_segments(pattern, value)):
        return reduce_items(_get_row_segments(pattern), value, reduce)
    # As the weights of a product with ones, the values get their gradient without a transpose.
    if pattern.column_count != PADDING_COLUMNS:
        pattern = pattern.get_cached("runs", lambda: build_run_pattern(pattern.rowptr, pattern.nnz))
    return reduce_items(pattern, value.new_ones((PADDING_COLUMNS, 1)), reduce, value).squeeze(1)


def reduce_columns(pattern: Pattern, value: Tensor, reduce: str) -> Tensor:
    """``(column_count, ...)`` from values of shape ``(nnz, ...)``."""

    def build() -> Pattern:
        order = pattern.get_csc_order()
        return build_segment_pattern(pattern.transposed().rowptr, pattern.nnz, order)

    return reduce_items(pattern.get_cached("column segments", build), value, reduce)


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """``x[index]`` for indices that are in range and may repeat."""
    return (
        reduce_items(build_gather_pattern(index, x.size(0)), x, "sum")
        if requires_autograd(x)
        else x.index_select(0, index)
    )


def gather_at_entries(pattern: Pattern, x: Tensor, dim: int) -> Tensor:
    """``x[row]`` for ``dim`` 0 and ``x[col]`` for 1, of shape ``(nnz, ...)``."""
    if dim == 0 and _can_use_segments(pattern, x):
        if requires_autograd(x):
            return cast(reduce_items(_get_row_segments(pattern), x, "transposed"), x.dtype)
        return expand_rows(pattern.rowptr, pattern.nnz, x)
    # An SDDMM with ones needs only this pattern and its transpose, but for dim 0 it allocates a one per column.
    if requires_autograd(x) and x.dim() == 1 and (dim == 1 or pattern.column_count <= pattern.row_count + pattern.nnz):
        wide = cast(x, get_accumulator_dtype(x.dtype)).unsqueeze(1)
        ones = wide.new_ones(pattern.row_count if dim else pattern.column_count, 1)
        return cast(contract(Sum(pattern), LEFT, wide.dtype, *((ones, wide) if dim else (wide, ones))), x.dtype)
    index = pattern.col if dim else get_entry_rows(pattern)
    if not requires_autograd(x):
        return x.index_select(0, index)
    return reduce_items(
        pattern.get_cached(("gather pattern", dim), lambda: build_gather_pattern(index, x.size(0))), x, "sum"
    )
