"""Dense times sparse."""

from torch import Tensor

from gnnsparse.ops.operands import check_operand
from gnnsparse.ops.pattern_ops import Weights
from gnnsparse.ops.spmm import spmm_transposed
from gnnsparse.ops.transposition import make_row_major
from gnnsparse.pattern import Pattern


def dense_times_sparse(x: Tensor, pattern: Pattern, weights: Weights) -> Tensor:
    """``(..., column_count)`` from ``x`` of shape ``(..., row_count)``."""
    check_operand("the dense operand", x, pattern)
    if x.dim() == 0 or x.size(-1) != pattern.row_count:
        raise ValueError(
            f"cannot multiply a tensor of shape {tuple(x.shape)} by a sparse matrix of shape "
            f"{(pattern.row_count, pattern.column_count)}; expected shape (..., {pattern.row_count})"
        )
    if x.dim() == 1:
        return spmm_transposed(pattern, weights, x)
    out = spmm_transposed(pattern, weights, make_row_major(x.flatten(0, -2).t()))
    return make_row_major(out.t()).view(*x.shape[:-1], pattern.column_count)
