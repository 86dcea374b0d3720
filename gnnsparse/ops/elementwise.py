"""Arithmetic between the stored values and a number or a dense tensor."""

import operator
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.ops.operands import cast, check_operand, get_result_dtype
from gnnsparse.ops.segments import gather_at_entries, gather_rows, get_entry_rows
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import get_values_or_ones, is_csc_layout
from gnnsparse.structure.combine import align_entry_values
from gnnsparse.structure.select import get_csc_positions

Dense = Tensor | complex


class Operation(NamedTuple):
    apply: Callable[[Tensor, Any], Tensor]
    apply_: Callable[[Tensor, Any], Tensor]
    preserves_zeros: bool


# torch.compile does not guard on method descriptors such as Tensor.add, and would reuse one operation's code for all.
ADD = Operation(torch.add, operator.iadd, preserves_zeros=False)
SUBTRACT = Operation(torch.sub, operator.isub, preserves_zeros=False)
MULTIPLY = Operation(torch.mul, operator.imul, preserves_zeros=True)
DIVIDE = Operation(torch.div, operator.itruediv, preserves_zeros=True)


class Operand(NamedTuple):
    """A number, a tensor without dimensions, or a tensor whose first dimension has size nnz or 1."""

    data: Dense
    dtype: torch.dtype | None = None  # the dtype of the user's tensor; ``data`` may be wider


def broadcast_operand(pattern: Pattern, other: Dense, operation: Operation) -> Operand:
    """Gathers ``other`` at the entries of an ``(M, N)`` pattern.

    ``other`` is a number or has shape ``(M, 1, ...)``, ``(1, N, ...)`` or, if the operation preserves zeros,
    ``(M, N, ...)``.
    """
    if _is_scalar(other, pattern):
        return Operand(other)
    assert isinstance(other, Tensor)
    row_count, column_count, shape = pattern.row_count, pattern.column_count, other.shape[:2]
    # In float32, the gradient is summed over the entries before it is rounded.
    wide = other.float() if other.dtype in HALF_TYPES and requires_autograd(other) else other
    if shape == (row_count, 1):
        return Operand(gather_at_entries(pattern, wide.squeeze(1), 0), other.dtype)
    if shape == (1, column_count):
        return Operand(gather_at_entries(pattern, wide.squeeze(0), 1), other.dtype)
    if shape == (1, 1):
        return Operand(wide.squeeze(0), other.dtype)
    if shape == (row_count, column_count) and operation.preserves_zeros:
        if pattern.is_distinct or not requires_autograd(other):
            return Operand(other[get_entry_rows(pattern), pattern.col.long()], other.dtype)
        return Operand(gather_rows(wide.flatten(0, 1), pattern.keys()), other.dtype)
    full_shape = f", ({row_count}, {column_count}, ...)" if operation.preserves_zeros else ""
    raise ValueError(
        f"the dense operand must be a number or have shape ({row_count}, 1, ...){full_shape} or "
        f"(1, {column_count}, ...); got {tuple(other.shape)}"
    )


def build_entry_operand(pattern: Pattern, ndim: int, other: Dense, layout: str | None) -> Operand:
    """From a tensor in the entry order ``layout`` that broadcasts with values of ``ndim`` dimensions."""
    is_csc = is_csc_layout(layout)
    if _is_scalar(other, pattern):
        return Operand(other)
    assert isinstance(other, Tensor)
    if other.dim() < ndim:
        other = other.unsqueeze(0)
    elif other.size(0) not in (1, pattern.nnz):
        raise ValueError(f"the operand must have {pattern.nnz} values, one for each entry; got {tuple(other.shape)}")
    if is_csc and other.size(0) != 1:
        other = other.index_select(0, get_csc_positions(pattern))
    return Operand(other, other.dtype)


def combine_values(pattern: Pattern, value: Tensor | None, operand: Operand, operation: Operation) -> Tensor:
    """Returns new values in the dtype of ``value``, unless that would drop a fraction or an imaginary part."""
    other = operand.data
    if value is None:
        value = get_values_or_ones(pattern, None, operand.dtype)
    if operand.dtype is None or not isinstance(other, Tensor):
        return operation.apply(value, other)
    out = operation.apply(*align_entry_values(value, other))
    if out.dtype is value.dtype:
        return out
    dtype = get_result_dtype(value.dtype, operand.dtype)
    return cast(out, dtype if dtype.is_floating_point or operation is not DIVIDE else out.dtype)


def combine_into(value: Tensor, operand: Operand, operation: Operation) -> None:
    """Applies ``operation`` to ``value`` in place."""
    other = operand.data
    if isinstance(other, Tensor) and other.dim():
        other = align_entry_values(value, other)[1]
    operation.apply_(value, other)


def _is_scalar(other: Dense, pattern: Pattern) -> bool:
    if not isinstance(other, Tensor):
        if isinstance(other, Number):
            return True
        raise TypeError(f"the operand must be a number or a dense tensor; got {type(other).__name__}")
    if other.dim() == 0:  # as in torch, it may be on the CPU
        check_storage_size(other)
        return True
    check_operand("the operand", other, pattern)
    return False
