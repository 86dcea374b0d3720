"""Sums, means, minima and maxima of the stored entries."""

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops.operands import cast, get_result_dtype
from gnnsparse.ops.scalar_scatter import can_reduce_scalars, reduce_scalars
from gnnsparse.ops.segments import reduce_columns, reduce_rows
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import validate_dim

# torch sums up to 32,768 elements on one thread. The rounding of a longer sum would depend on the thread count.
ELEMENTS_PER_BLOCK = 1 << 14
# Up to this nnz, preparing a kernel launch takes longer than torch's scatter.
MAX_SCATTER_NNZ = 1 << 15


def reduce_entries(pattern: Pattern, value: Tensor | None, dim: int | None, reduce: str) -> Tensor:
    """Reduces the stored entries along ``dim``, or all of them if it is None. An empty reduction gives 0."""
    dim = None if dim is None else validate_dim(dim, 2 if value is None else value.dim() + 1)
    if value is None:
        return _reduce_ones(pattern, dim, reduce)
    if dim is None and reduce == "sum" and value.dtype is torch.float32 and value.dim() == 1:
        return _sum_in_blocks(value, value.dtype)  # the checks below would double a short sum's time
    if dim is not None and dim < 2:
        return _reduce_sparse_dim(pattern, value, dim, reduce)
    if reduce in ("min", "max"):
        return _compute_extremum(value, dim, reduce)
    if reduce == "mean":
        value = cast(value, get_result_dtype(value.dtype, torch.get_default_dtype()))
    if dim is not None:
        return value.sum(dim - 1) if reduce == "sum" else value.mean(dim - 1)
    total = _sum_in_blocks(value if value.dim() == 1 else value.flatten(), get_accumulator_dtype(value.dtype))
    total = total if reduce == "sum" else total / max(value.numel(), 1)
    return cast(total, value.dtype) if value.is_floating_point() else total


def _reduce_sparse_dim(pattern: Pattern, value: Tensor, dim: int, reduce: str) -> Tensor:
    prefers_scatter = dim == 0 or (
        pattern.nnz <= MAX_SCATTER_NNZ and reduce in ("sum", "mean")
    )  # torch needs no transpose
    if not (prefers_scatter and value.dim() == 1 and can_reduce_scalars(value, reduce)):
        return (reduce_rows if dim else reduce_columns)(pattern, value, reduce)
    index = pattern.get_cached(("int64 index", dim), lambda: (pattern.row() if dim else pattern.col).long())
    return reduce_scalars(value, index, pattern.row_count if dim else pattern.column_count, reduce)


def _reduce_ones(pattern: Pattern, dim: int | None, reduce: str) -> Tensor:
    if dim is None:
        counts = pattern.rowptr[-1]
    elif dim == 1:
        counts = pattern.rowcount()
    else:
        counts = get_column_counts(pattern)
    return (counts if reduce == "sum" else counts.bool()).to(torch.get_default_dtype())


def get_column_counts(pattern: Pattern) -> Tensor:
    """The number of entries in each column. It is cached, so it must not be modified or returned to users."""

    def build() -> Tensor:
        check_fits(
            pattern.device, pattern.column_count, 16, "columns"
        )  # the int64 counts and one tensor derived from them
        return torch.bincount(pattern.col, minlength=pattern.column_count)

    return pattern.get_cached("column counts", build)


def _compute_extremum(value: Tensor, dim: int | None, reduce: str) -> Tensor:
    if value.is_complex():
        raise TypeError(f"complex numbers have no {reduce}; use sum or mean")
    if dim is None and value.numel() == 0:
        return value.sum(dtype=value.dtype)
    if dim is None and not requires_autograd(value):
        return value.max() if reduce == "max" else value.min()
    # With a dimension, only the first of tied entries takes the gradient.
    value, value_dim = (value.flatten(), 0) if dim is None else (value, dim - 1)
    return (value.max(value_dim) if reduce == "max" else value.min(value_dim)).values


def _sum_in_blocks(value: Tensor, dtype: torch.dtype) -> Tensor:
    if value.size(0) <= 2 * ELEMENTS_PER_BLOCK - 1 or value.is_cuda:
        return value.sum(dtype=dtype)
    blocks, tail = value.split_with_sizes(
        [value.size(0) // ELEMENTS_PER_BLOCK * ELEMENTS_PER_BLOCK, value.size(0) % ELEMENTS_PER_BLOCK]
    )
    return _sum_in_blocks(blocks.unflatten(0, (-1, ELEMENTS_PER_BLOCK)).sum(1, dtype=dtype), dtype) + tail.sum(
        dtype=dtype
    )
