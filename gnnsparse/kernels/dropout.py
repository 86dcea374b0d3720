"""Launches ReLU with dropout (csrc/common/dropout.h)."""

from functools import cache

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import get_kernel
from gnnsparse.kernels.cuda.rows import make_aligned
from gnnsparse.kernels.memory import allocate_empty, get_address, get_float_bits
from gnnsparse.kernels.scalars import SCALAR_TYPES
from gnnsparse.kernels.tracing import disable_dispatch

CUDA_ITEMS_PER_THREAD = 8


def allocate_mask(x: Tensor) -> Tensor:
    """Uninitialised memory for one bit per element of ``x``."""
    return allocate_empty(x, (-(-x.numel() // 64),), torch.int64)


def pack_dropout_params(seed: Tensor | None, p: float) -> structs.DropoutParams:
    """``p == 1`` is encoded as a scale of 0, since no 32-bit threshold exceeds every random value."""
    threshold, scale = (0, 0.0) if p == 1 else (int(p * 2**32), 1 / (1 - p))
    return structs.DropoutParams(seed=get_address(seed), threshold=threshold, scale=get_float_bits(scale))


@disable_dispatch
def dropout(x: Tensor, p: float, seed: Tensor | None, mask: Tensor | None, reuse_mask: bool) -> Tensor:
    """``dropout(relu(x), p)``, recording the retained elements in ``mask``. With ``reuse_mask``, applies ``mask``."""
    x = make_aligned(x)
    out, count = allocate_empty(x, x.shape, x.dtype), x.numel()
    args = structs.DropoutArgs(
        x=x.data_ptr(),
        out=out.data_ptr(),
        count=count,
        mask=get_address(mask),
        reuse_mask=reuse_mask,
        dropout=pack_dropout_params(seed, p),
    )
    if x.is_cpu:
        cpu.run_kernel(_cpu.dropout, x.dtype, args)
    else:
        get_kernel(get_cuda_variant(x.dtype), "dropout", x.get_device()).launch(
            -(-count // CUDA_ITEMS_PER_THREAD), args
        )
    return out


@disable_dispatch
def compute_factors(size: tuple[int, ...], dtype: torch.dtype, p: float, seed: Tensor) -> Tensor:
    """The factors, 0 or ``1 / (1 - p)``, by which ``dropout`` multiplies positive elements."""
    return dropout(seed.new_ones(size, dtype=dtype), p, seed, None, reuse_mask=False)


@cache
def get_cuda_variant(dtype: torch.dtype) -> Variant:
    return create_variant("dropout", SCALAR=SCALAR_TYPES[dtype])
