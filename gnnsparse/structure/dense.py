"""Conversions between a sparse matrix and a dense one."""

import math

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import cast
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, check_sizes, get_sizes
from gnnsparse.structure.build import check_device
from gnnsparse.structure.coalesce import sum_duplicates


def to_dense(pattern: Pattern, value: Tensor | None, dtype: torch.dtype) -> Tensor:
    pattern, value = sum_duplicates(pattern, value)
    sizes = get_sizes(pattern, value)
    check_fits(pattern.device, math.prod(sizes), dtype.itemsize, "elements of a dense matrix")
    dense = (pattern.col if value is None else value).new_zeros(
        pattern.row_count * pattern.column_count, *sizes[2:], dtype=dtype
    )
    dense[pattern.keys()] = 1 if value is None else cast(value, dtype)
    return dense.view(sizes)


@disable_tracing
def from_dense(mat: Tensor, has_value: bool) -> Matrix:
    """A matrix with an entry wherever ``mat[row, col]`` has a non-zero element."""
    if not isinstance(mat, Tensor) or mat.layout != torch.strided or mat.dim() < 2:
        actual = f"{mat.layout} of shape {tuple(mat.shape)}" if isinstance(mat, Tensor) else type(mat).__name__
        raise ValueError(f"from_dense needs a dense tensor with two dimensions or more; got {actual}")
    check_device(mat.device)
    check_storage_size(mat)
    row_count, column_count = mat.shape[:2]
    check_sizes(row_count, column_count)
    # nonzero is several times faster on booleans.
    row, col = (mat.bool() if mat.dim() == 2 else mat.flatten(2).any(2)).nonzero().t().contiguous()
    return Pattern.from_sorted(row, col, row_count, column_count, is_distinct=True), mat[
        row, col
    ] if has_value else None
