"""The gradient rule of every solve.

For ``x = A⁻¹ b``, the gradient to ``b`` is ``y = A⁻ᴴ grad`` and that to ``A`` is ``-y xᴴ`` at its entries: another
solve and an SDDMM. Both have gradients themselves, so this holds to any order.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gnnsparse._torch_compat import set_forward_ad_enabled
from gnnsparse.kernels.memory import make_contiguous
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.linalg.errors import SingularMatrixError
from gnnsparse.ops.operands import cast
from gnnsparse.ops.pattern_ops import Sum
from gnnsparse.ops.trilinear import LEFT, OUT, RIGHT, contract
from gnnsparse.pattern import Pattern


class Solver(Protocol):
    """Solves systems on one square pattern, without autograd."""

    pattern: Pattern

    def solve(self, value: Tensor | None, b: Tensor, transpose: bool) -> Tensor:
        """A new tensor like ``b``, which is ``(N, K)`` with N > 0, contiguous, and at least as wide as ``value``.

        A non-finite column of ``b`` gives a non-finite column and no error, as loss scaling requires.
        """


@disable_tracing
def solve_with_autograd(
    solver: Solver, value: Tensor | None, b: Tensor, transpose: bool, result_dtype: torch.dtype | None = None
) -> Tensor:
    """``solver.solve`` with autograd. Raises if x overflows ``result_dtype``; gradients may, for loss scaling."""
    x: Tensor = _Solve.apply(solver, value, b, transpose, result_dtype)
    return x


def _check_overflow(x: Tensor, b: Tensor, dtype: torch.dtype) -> None:
    rounded = cast(x, dtype if x.is_complex() else dtype.to_real())
    if not rounded.sum().isfinite() and (b.isfinite().all(0) & ~rounded.isfinite().all(0)).any():
        raise SingularMatrixError(f"the solution overflows {dtype}: the matrix is numerically singular, or b too large")


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        solver: Solver, value: Tensor | None, b: Tensor, transpose: bool, result_dtype: torch.dtype | None
    ) -> Tensor:
        if b.size(0) == 0:
            return torch.empty_like(b)
        with torch.autocast(b.device.type, enabled=False):
            x = solver.solve(
                None if value is None else make_contiguous(value.detach()), make_contiguous(b.detach()), transpose
            )
        if result_dtype is not None:
            _check_overflow(x, b, result_dtype)
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.solver, value, _, ctx.transpose, _ = inputs
        ctx.save_for_backward(value, output if ctx.needs_input_grad[1] else None)
        ctx.save_for_forward(value, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, x = ctx.saved_tensors
        grad_b_conjugate = solve_with_autograd(ctx.solver, value, grad.conj(), not ctx.transpose)
        grad_b, grad_value = grad_b_conjugate.conj(), None
        if ctx.needs_input_grad[1]:
            operands = (x, grad_b_conjugate) if ctx.transpose else (grad_b_conjugate, x)
            grad_value = -contract(Sum(ctx.solver.pattern), LEFT, x.dtype, *operands).conj()
        return None, grad_value, grad_b.resolve_conj(), None, None

    @staticmethod
    def jvp(ctx: Any, _: None, value_tangent: Tensor | None, b_tangent: Tensor, *__: None) -> Tensor:
        # As in trilinear.py: forward AD is disabled inside jvp, so an outer torch.func.jvp would get zeros.
        with set_forward_ad_enabled(True):
            value, x = ctx.saved_tensors
            value = None if value is None else forward_ad.unpack_dual(value, level=0).primal
            x = forward_ad.unpack_dual(x, level=0).primal
            if value_tangent is not None:
                operation, tangent = Sum(ctx.solver.pattern), cast(value_tangent, x.dtype)
                output_index, operands = (RIGHT, (x, tangent)) if ctx.transpose else (OUT, (tangent, x))
                b_tangent = b_tangent - contract(operation, output_index, x.dtype, *operands)
            return solve_with_autograd(ctx.solver, value, b_tangent, ctx.transpose)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], solver: Solver, value: Any, b: Tensor, *options: Any
    ) -> tuple[Tensor, int]:
        _, value_dim, b_dim, *_ = in_dims
        if value_dim is None:  # batches become right-hand sides
            row_major = b.movedim(b_dim, 1)
            return solve_with_autograd(solver, value, row_major.flatten(1), *options).unflatten(
                1, row_major.shape[1:]
            ), 1
        right_hand_sides = [b] * info.batch_size if b_dim is None else b.unbind(b_dim)
        systems = zip(value.unbind(value_dim), right_hand_sides, strict=True)
        return torch.stack([solve_with_autograd(solver, *system, *options) for system in systems]), 0
