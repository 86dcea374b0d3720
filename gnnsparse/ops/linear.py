"""Dense times dense.

On the CPU this avoids two costs of torch's product: page faults in a large, newly allocated result, and the slow
fallback for a half dtype that the processor does not support.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import is_onednn_half_supported
from gnnsparse.kernels import host_memory
from gnnsparse.kernels.memory import allocate_empty
from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.ops.operands import cast, get_autocast_dtype
from gnnsparse.ops.trilinear import LEFT, OUT, Shapes, TrilinearOp, contract
from gnnsparse.symbolic_pattern import AnyPattern

# Half-precision rows are cast to float32 in chunks of this size, which stay in the CPU cache until they are used.
UPCAST_BYTES_PER_CHUNK = 2 << 20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ weight.T + bias``, following autocast. ``bias`` is a vector, or a partial result to overwrite."""
    dtype = get_autocast_dtype(x)
    if bias is not None and bias.dim() > 1 and bias.shape[:-1] != x.shape[:-1]:  # it broadcasts over a batch
        return bias + linear(x, weight, None)
    if x.is_cpu and get_autocast_dtype(weight) is dtype and _prefers_dense_product(x, weight, dtype):
        rows = cast(x, dtype).flatten(0, -2)
        if bias is not None:
            bias = cast(bias if bias.dim() == 1 else bias.flatten(0, -2), dtype)
        out = contract(DenseProduct(), OUT, dtype, rows, cast(weight, dtype), bias)
        return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])
    if bias is None or bias.dim() == 1:
        return torch.nn.functional.linear(x, weight, bias)
    if x.dim() == 2 and bias.dtype is dtype is get_autocast_dtype(weight) and not requires_dispatcher():
        return bias.addmm_(cast(x, dtype), cast(weight, dtype).t())  # addmm would copy the bias first
    return bias + torch.nn.functional.linear(x, weight)


def _prefers_dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    if requires_dispatcher():  # a traced program may run at other sizes, and on another processor
        return dtype in HALF_TYPES
    nbytes = x.numel() // max(x.size(-1), 1) * max(weight.shape) * dtype.itemsize
    return nbytes >= host_memory.POOLED_BYTES or _lacks_native_matmul(dtype)


class DenseProduct(TrilinearOp):
    """``sum(out[i, j] * x[i, k] * weight[j, k])``."""

    def get_shapes(self, output_index: int, lhs: Any, rhs: Any) -> Shapes:
        row_count, output_width = lhs.size(0), rhs.size(0) if output_index == OUT else lhs.size(1)
        return (row_count, output_width), (row_count, rhs.size(1)), (output_width, rhs.size(1))

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        return "dense", []

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Tensor | None = None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            if output_index == OUT:
                return _multiply_rows(lhs, rhs.t(), bias)
            return _multiply_rows(lhs, rhs, None) if output_index == LEFT else multiply_transposed(lhs, rhs, dtype)


def _multiply_rows(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    out = allocate_empty(rows, (rows.size(0), matrix.size(1)), rows.dtype)
    if not _lacks_native_matmul(rows.dtype):
        return torch.mm(rows, matrix, out=out) if bias is None else torch.addmm(bias, rows, matrix, out=out)
    # Matches half-precision hardware: fp32 sums of rounded operands, rounded once.
    matrix = matrix.float()
    for chunk in _split_rows(rows.size(0), max(matrix.shape)):
        if bias is None:
            out[chunk] = rows[chunk].float() @ matrix
        else:
            out[chunk] = bias.expand_as(out)[chunk].float().addmm_(rows[chunk].float(), matrix)
    return out


def multiply_transposed(lhs: Tensor, rhs: Tensor, dtype: torch.dtype) -> Tensor:
    """``lhs.T @ rhs`` in the dtype of ``rhs`` or its accumulator's, without gradients."""
    if dtype is rhs.dtype and not (rhs.is_cpu and _lacks_native_matmul(dtype)):
        return lhs.t() @ rhs
    if rhs.is_cuda:
        return torch.mm(cast(lhs, rhs.dtype).t(), rhs, out_dtype=dtype)
    total = lhs.new_zeros((lhs.size(1), rhs.size(1)), dtype=torch.float32)
    for chunk in _split_rows(lhs.size(0), max(total.shape)):
        total.addmm_(lhs[chunk].float().t(), rhs[chunk].float())
    return cast(total, dtype)


def _split_rows(row_count: int, width: int) -> list[slice]:
    step = max(UPCAST_BYTES_PER_CHUNK // (4 * max(width, 1)), 256)
    return [slice(start, start + step) for start in range(0, row_count, step)]


@cache
def _lacks_native_matmul(dtype: torch.dtype) -> bool:
    """Whether ``dtype`` is a half dtype without oneDNN support. torch is then 5 to 60 times slower than in fp32."""
    return dtype in HALF_TYPES and not is_onednn_half_supported(dtype)
