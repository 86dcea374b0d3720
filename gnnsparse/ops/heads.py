"""Sparse times dense with separate values for each attention head."""

import torch
from torch import Tensor

from gnnsparse.ops.operands import check_operand
from gnnsparse.ops.spmm import spmm
from gnnsparse.ops.transposition import make_row_major
from gnnsparse.pattern import Pattern


def spmm_per_head(pattern: Pattern, value: Tensor | None, x: Tensor, reduce: str = "sum") -> Tensor:
    """``(row_count, H, F)`` from ``value`` of shape ``(nnz, H)`` and ``x`` of shape ``(column_count, H, F)``."""
    check_operand("the dense operand", x, pattern)
    if x.dim() != 3 or x.size(0) != pattern.column_count or (value is not None and value.shape[1:] != x.shape[1:2]):
        description = "no values" if value is None else f"values of shape {tuple(value.shape)}"
        raise ValueError(
            f"a product per head needs values of shape ({pattern.nnz}, heads) and features of shape "
            f"({pattern.column_count}, heads, features); got {description} and features of shape {tuple(x.shape)}"
        )
    if value is None or x.size(1) == 0:
        return spmm(pattern, None, x.flatten(1), reduce).unflatten(1, x.shape[1:])
    heads = zip(make_row_major(value.t()).unbind(), x.transpose(0, 1).contiguous().unbind(), strict=True)
    return torch.stack([spmm(pattern, weights, features, reduce) for weights, features in heads], dim=1)
