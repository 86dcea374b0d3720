"""Converts a column-major dense matrix to row-major order.

On the CPU, torch does that on one thread, which takes longer than the product that follows.
"""

from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_forward_ad_level
from gnnsparse.kernels.copies import TRANSPOSED_ITEM_BYTES, can_copy, transpose
from gnnsparse.ops.trilinear import requires_autograd


def make_row_major(matrix: Tensor) -> Tensor:
    """``matrix.contiguous()`` for a validated matrix."""
    if not can_copy(matrix) or matrix.is_contiguous() or not matrix.t().is_contiguous():
        return matrix.contiguous()
    if matrix.element_size() not in TRANSPOSED_ITEM_BYTES or get_forward_ad_level() >= 0:
        return matrix.contiguous()
    out: Tensor = _MakeRowMajor.apply(matrix) if requires_autograd(matrix) else transpose(matrix.t())
    return out


class _MakeRowMajor(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, matrix: Tensor) -> Tensor:
        return transpose(matrix.t())

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad
