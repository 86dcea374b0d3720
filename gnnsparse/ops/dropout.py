"""ReLU and dropout in one pass."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels import dropout as dropout_kernel
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import SCALAR_TYPES
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.structure.build import check_device


def relu_dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``F.dropout(F.relu(x), p, training)`` in one pass, which saves one bit per element for the backward pass.

    The result is reproducible with ``torch.manual_seed``, but the mask differs from torch's. A NaN is never dropped.

    Args:
        x: A dense tensor of any shape, in float16, bfloat16, float32 or float64.
        p: The probability of zeroing an element, from 0 to 1. The others are scaled by ``1 / (1 - p)``.
        training: If False, only the ReLU is applied.

    Returns:
        A tensor with the shape and dtype of ``x``.

    >>> relu_dropout(torch.tensor([-1.0, 2.0]), training=False)
    tensor([0., 2.])
    """
    if (
        not isinstance(x, Tensor)
        or x.layout != torch.strided
        or not (x.is_floating_point() and x.dtype in SCALAR_TYPES)
    ):
        actual = f"{x.layout} of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"relu_dropout takes a dense tensor of float16, bfloat16, float32 or float64; got {actual}")
    check_device(x.device)
    check_storage_size(x)
    check_probability(p)
    if training and p == 1:
        return x.relu() * 0
    if requires_dispatcher():  # the compiler fuses these itself
        return torch.nn.functional.dropout(x.relu(), p, training)
    p = p if training else 0
    # The seed comes from torch's generator, whose state manual_seed, checkpointing and CUDA graphs manage.
    seed = x.new_empty(1, dtype=torch.int64).random_() if p > 0 else None
    if not requires_autograd(x):
        return dropout_kernel.dropout(x, p, seed, None, reuse_mask=False)
    out: Tensor = _MaskedScale.apply(x, p, seed, dropout_kernel.allocate_mask(x), False)
    return out


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must be between 0 and 1; got {p}")


class _MaskedScale(torch.autograd.Function):
    """For a fixed mask the operation is linear and self-adjoint, so both derivatives apply the same mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: Tensor | None, mask: Tensor, reuse_mask: bool) -> Tensor:
        ctx.p = p
        out = dropout_kernel.dropout(x, p, seed, mask, reuse_mask)
        ctx.save_for_backward(mask)
        ctx.save_for_forward(mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        if requires_autograd(grad):
            grad_x = _MaskedScale.jvp(ctx, grad)
        else:
            grad_x = dropout_kernel.dropout(grad, ctx.p, None, ctx.saved_tensors[0], reuse_mask=True)
        return grad_x, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        out: Tensor = _MaskedScale.apply(tangents[0], ctx.p, None, ctx.saved_tensors[0], True)
        return out
