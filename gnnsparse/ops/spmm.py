"""Sparse times dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gnnsparse.kernels import spmm as spmm_kernel
from gnnsparse.kernels.fast_path import add_fast_path, find_fast_path
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.spmm import UNSCALED, AlphaBeta
from gnnsparse.kernels.tracing import skip_dynamo
from gnnsparse.ops.operands import (
    cast,
    cast_features,
    cast_weights,
    check_operand,
    check_value,
    check_width,
    get_autocast_dtype,
    get_result_dtype,
)
from gnnsparse.ops.pattern_ops import Extremum, FixedValues, Sum, Weights
from gnnsparse.ops.trilinear import (
    OUT,
    RIGHT,
    Route,
    TrilinearOp,
    call_operator,
    launch,
    launch_with_autograd,
    select_route,
)
from gnnsparse.symbolic_pattern import AnyPattern

REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "min", "max": "max"}  # canonical names by alias


def validate_reduction(reduce: object) -> str:
    """Returns the canonical name of ``reduce``."""
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(f"the reduction must be one of {', '.join(REDUCTIONS)}; got {reduce!r}")
    return REDUCTIONS[reduce]


def spmm(
    pattern: AnyPattern,
    weights: Weights,
    x: Tensor,
    reduce: str = "sum",
    bias: Tensor | None = None,
    alpha_beta: AlphaBeta = UNSCALED,
) -> Tensor:
    """Computes ``alpha * reduce(weights * x[col]) + beta * bias`` for each row of ``pattern``.

    Args:
        pattern: The sparsity pattern, of shape ``(M, N)``.
        weights: The values, of shape ``(nnz,)``; None for ones.
        x: Shape ``(N,)`` or ``(..., N, F)``.
        reduce: A key of ``REDUCTIONS``.
        bias: Shape ``(F,)`` or that of the result. It is cast to the result's dtype.
        alpha_beta: Real factors, used only with ``bias``. For an integer result they are integers up to 2^53.

    Returns:
        Shape ``(M,)`` or ``(..., M, F)``.
    """
    value = weights.value if isinstance(weights, FixedValues) else weights
    if not is_dynamo_compiling() and (path := find_fast_path(pattern.fast_paths, reduce, value, x, bias)) is not None:
        if not (path.requires_grad and torch.is_grad_enabled()):
            return path.launch(value, x, bias, alpha_beta)
        op = _create_op(pattern, weights, REDUCTIONS[reduce])
        return _contract_differentiably(launch_with_autograd, op, value, x, bias, alpha_beta)

    reduction = validate_reduction(reduce)
    _check_features(pattern, x, pattern.row_count, pattern.column_count)
    if x.dim() > 2 or (bias is not None and (reduction in ("min", "max") or not 1 <= bias.dim() <= x.dim())):
        out = _apply_to_matrix(lambda matrix: spmm(pattern, weights, matrix, reduce), x)
        if bias is None:
            return out
        check_storage_size(bias)
        return _add_bias(out, cast(bias, out.dtype), alpha_beta)
    kernel_value, kernel_x, dtype = prepare_operands(pattern, value, x, reduction)
    kernel_bias = None if bias is None else _prepare_bias(pattern, bias, kernel_x)

    route = select_route(kernel_value, kernel_x, kernel_bias)
    if route is launch:  # the kernel itself supports vectors and alpha_beta, and needs no argmax indices
        out = _launch_kernel(pattern, kernel_value, kernel_x, reduction, kernel_bias, alpha_beta)
    else:
        op = _create_op(pattern, weights, reduction)
        out = _contract_differentiably(route, op, kernel_value, kernel_x, kernel_bias, alpha_beta)
    is_uncast = kernel_value is value and kernel_x is x and kernel_bias is bias and x.dtype is dtype
    if route is not call_operator and is_uncast:
        _cache_launch(pattern, reduce, value, x, bias)
    return cast(out, dtype)


def spmm_transposed(pattern: AnyPattern, weights: Weights, x: Tensor) -> Tensor:
    """``spmm`` with the transposed matrix, for the sum."""
    value = weights.value if isinstance(weights, FixedValues) else weights

    def multiply(matrix: Tensor) -> Tensor:
        kernel_value, kernel_x, dtype = prepare_operands(pattern, value, matrix, "sum")
        op, route = _create_op(pattern, weights, "sum"), select_route(kernel_x, kernel_value)
        return cast(route(op, RIGHT, kernel_x.dtype, kernel_x, kernel_value, None), dtype)

    _check_features(pattern, x, pattern.column_count, pattern.row_count)
    return _apply_to_matrix(multiply, x)


def _check_features(pattern: AnyPattern, x: Tensor, row_count: int, column_count: int) -> None:
    check_operand("the dense operand", x, pattern)
    shape = x.shape
    if len(shape) == 0 or shape[-2 if len(shape) > 1 else 0] != column_count:
        raise ValueError(
            f"cannot multiply a sparse matrix of shape {(row_count, column_count)} by a tensor of shape "
            f"{tuple(shape)}; expected shape ({column_count},) or (..., {column_count}, features)"
        )


def prepare_operands(
    pattern: AnyPattern, value: Tensor | None, x: Tensor, reduce: str
) -> tuple[Tensor | None, Tensor, torch.dtype]:
    """Validates ``value``. Returns it and ``x`` in the dtypes that the kernel reads, and the result's dtype."""
    if value is not None:
        check_value(value, pattern)
    if x.dim() == 2:
        check_width(x.size(1))
    dtype = get_result_dtype(get_autocast_dtype(x), None if value is None else value.dtype)
    if reduce == "mean":
        dtype = get_result_dtype(dtype, torch.get_default_dtype())
    elif reduce != "sum" and dtype.is_complex:
        raise TypeError(f"complex numbers have no {reduce}; use sum or mean")
    x = cast_features(x, dtype)
    return None if value is None else cast_weights(value, x.dtype), x, dtype


def _prepare_bias(pattern: AnyPattern, bias: Tensor, x: Tensor) -> Tensor:
    check_operand("the bias", bias, pattern)
    shape = (pattern.row_count, *x.shape[1:])
    if bias.shape != (shape if bias.dim() == x.dim() else shape[1:]):
        raise ValueError(f"cannot add shape {tuple(bias.shape)} to a result of shape {shape}")
    return cast(bias, x.dtype)


def _create_op(pattern: AnyPattern, weights: Weights, reduce: str) -> TrilinearOp:
    if reduce in ("min", "max"):
        return Extremum(pattern, reduce)
    return Sum(pattern, reduce, weights if isinstance(weights, FixedValues) else None)


@skip_dynamo
def _launch_kernel(
    pattern: Any, value: Tensor | None, x: Tensor, reduce: str, bias: Tensor | None, alpha_beta: AlphaBeta
) -> Tensor:
    return spmm_kernel.spmm(pattern.get_plan(x), value, x, reduce, bias, alpha_beta=alpha_beta)


@skip_dynamo  # `route` may be eager
def _contract_differentiably(
    route: Route, op: TrilinearOp, value: Tensor | None, x: Tensor, bias: Tensor | None, alpha_beta: AlphaBeta
) -> Tensor:
    """Expresses the product as a contraction, which takes only matrices and has no ``alpha_beta``."""
    if bias is not None and alpha_beta != UNSCALED:  # in the accumulator dtype, so that the result is rounded once
        wide_dtype = get_accumulator_dtype(x.dtype)
        wide_value = None if value is None else cast(value, wide_dtype)
        out = _contract_differentiably(route, op, wide_value, cast(x, wide_dtype), None, UNSCALED)
        return cast(_add_bias(out, cast(bias, wide_dtype), alpha_beta), x.dtype)
    if x.dim() == 1:
        return route(op, OUT, x.dtype, value, x.unsqueeze(1), None if bias is None else bias.unsqueeze(1)).squeeze(1)
    return route(op, OUT, x.dtype, value, x, bias)


@skip_dynamo
def _cache_launch(pattern: Any, reduce: str, value: Tensor | None, x: Tensor, bias: Tensor | None) -> None:
    if pattern.planner.is_reused:
        pattern.fast_paths = add_fast_path(
            pattern.fast_paths,
            reduce,
            (value, x, bias),
            lambda: spmm_kernel.get_launcher(pattern.get_plan(x), value, x, REDUCTIONS[reduce]).run,
        )


def _apply_to_matrix(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Folds the batch dimensions of ``x`` into its features, so that each entry is read once and gathers one row."""
    if x.dim() <= 2:
        return multiply(x) if x.dim() == 2 else multiply(x.unsqueeze(1)).squeeze(1)
    node_major = x.movedim(-2, 0)
    return multiply(node_major.flatten(1)).unflatten(1, node_major.shape[1:]).movedim(0, -2).contiguous()


def _add_bias(out: Tensor, bias: Tensor, alpha_beta: AlphaBeta) -> Tensor:
    return out + bias if alpha_beta == UNSCALED else alpha_beta[0] * out + alpha_beta[1] * bias
