"""Dense times dense, computed only at a pattern's entries."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gnnsparse.kernels import sddmm as sddmm_kernel
from gnnsparse.kernels.fast_path import add_fast_path, find_fast_path
from gnnsparse.kernels.tracing import skip_dynamo
from gnnsparse.ops.operands import cast, cast_features, check_operand, check_width, get_autocast_dtype, get_result_dtype
from gnnsparse.ops.pattern_ops import Sum
from gnnsparse.ops.transposition import make_row_major
from gnnsparse.ops.trilinear import LEFT, call_operator, launch_with_autograd, select_route
from gnnsparse.pattern import Pattern

_FAST_PATH_KEY = object()  # SpMM's keys are the caller's `reduce` argument, which cannot equal this.


def sddmm(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Computes the dot product ``left[row] . right[col]`` for each entry of ``pattern``.

    Args:
        pattern: The sparsity pattern, of shape ``(M, N)``.
        left: Shape ``(M, F)``, or ``(M, H, F)`` for ``H`` heads.
        right: Shape ``(N, F)`` or ``(N, H, F)``.

    Returns:
        Shape ``(nnz,)`` or ``(nnz, H)``.
    """
    if not is_dynamo_compiling() and (path := find_fast_path(pattern.fast_paths, _FAST_PATH_KEY, left, right, None)):
        if path.requires_grad and torch.is_grad_enabled():
            return launch_with_autograd(Sum(pattern), LEFT, left.dtype, left, right, None)
        return path.launch(left, right)

    _check_operands(pattern, left, right)
    if left.dim() == 3:
        if left.size(1) == 0:
            return sddmm(pattern, left.flatten(1), right.flatten(1))[:, None][:, :0]
        heads = zip(*(operand.transpose(0, 1).contiguous().unbind() for operand in (left, right)), strict=True)
        return make_row_major(torch.stack([sddmm(pattern, *head) for head in heads]).t())
    check_width(left.size(1))
    dtype = get_result_dtype(torch.promote_types(get_autocast_dtype(left), get_autocast_dtype(right)), None)
    lhs, rhs = cast_features(left, dtype), cast_features(right, dtype)
    kernel_dtype = torch.promote_types(lhs.dtype, rhs.dtype)
    lhs, rhs = cast(lhs, kernel_dtype), cast(rhs, kernel_dtype)

    route = select_route(lhs, rhs)
    out = route(Sum(pattern), LEFT, kernel_dtype, lhs, rhs, None)
    if route is not call_operator and lhs is left and rhs is right and kernel_dtype is dtype:
        _cache_launch(pattern, left, right)
    return cast(out, dtype)


def _check_operands(pattern: Pattern, left: Tensor, right: Tensor) -> None:
    check_operand("left", left, pattern)
    check_operand("right", right, pattern)
    row_count, column_count = pattern.row_count, pattern.column_count
    if left.dim() not in (2, 3) or left.size(0) != row_count or right.shape != (column_count, *left.shape[1:]):
        raise ValueError(
            f"for a sparse matrix of shape {(row_count, column_count)}, left and right must have shapes "
            f"({row_count}, features) and ({column_count}, features), or both (nodes, heads, features); "
            f"got {tuple(left.shape)} and {tuple(right.shape)}"
        )


@skip_dynamo
def _cache_launch(pattern: Pattern, left: Tensor, right: Tensor) -> None:
    if pattern.planner.is_reused:
        pattern.fast_paths = add_fast_path(
            pattern.fast_paths,
            _FAST_PATH_KEY,
            (left, right, None),
            lambda: sddmm_kernel.get_launcher(pattern.get_plan(right), right, right.dtype, has_arg_indices=False).run,
        )
