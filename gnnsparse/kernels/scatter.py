"""Launches the sum and maximum by an unsorted index (csrc/cpu/scatter.h, csrc/cuda/scatter.cu)."""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu
from gnnsparse.kernels.arguments import get_field_index
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import get_kernel
from gnnsparse.kernels.indices import pack_indices
from gnnsparse.kernels.memory import Counters, allocate_empty, make_contiguous
from gnnsparse.kernels.plan import CPU_SPLIT_LENGTH
from gnnsparse.kernels.scalars import SCALAR_TYPES
from gnnsparse.kernels.structs import CudaScatterArgs, ScatterArgs
from gnnsparse.kernels.tracing import disable_dispatch

# Beyond either limit, sorting the index and running a fully parallel SpMM is faster. Measured on 2 cores.
CPU_MAX_ROWS, CPU_MAX_ELEMENTS = 1 << 17, 1 << 22
# Up to these element counts of the operand and the result, an H100 takes about as long as it takes to launch a sort.
CUDA_MAX_ELEMENTS, CUDA_MAX_RESULT_ELEMENTS = 1 << 24, 1 << 22
CUDA_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_STEP, _COUNT = get_field_index(CudaScatterArgs, "step"), get_field_index(CudaScatterArgs, "count")


class ScatterStep(IntEnum):
    FIND_MAX, ADD, WRITE = range(3)


def can_scatter(x: Tensor, item_count: int, group_count: int) -> bool:
    """Whether ``scatter`` supports, and is the faster path for, a matrix with the device, dtype and width of ``x``."""
    width = x.size(1)
    if x.is_cuda:
        is_small = item_count * width <= CUDA_MAX_ELEMENTS and group_count * width <= CUDA_MAX_RESULT_ELEMENTS
        return is_small and x.dtype in CUDA_DTYPES
    row_count = max(item_count, group_count)
    is_small = row_count <= CPU_MAX_ROWS and row_count * width <= CPU_MAX_ELEMENTS
    return is_small and x.is_cpu and x.dtype in (torch.float32, torch.float64)


@disable_dispatch
def scatter(x: Tensor, index: Tensor, group_count: int, is_max: bool = False) -> Tensor | None:
    """``(group_count, F)`` from ``(item_count, F)`` and a validated ``index``.

    On the CPU it returns None if a group exceeds ``CPU_SPLIT_LENGTH``, where SpMM would sum in a different order.
    """
    x, width = make_contiguous(x), x.size(1)
    out = allocate_empty(x, (group_count, width), x.dtype)
    if x.is_cpu:
        group_too_large = Counters(x, 1)
        cpu_args = ScatterArgs(
            index=pack_indices(index),
            item_count=x.size(0),
            group_count=group_count,
            width=width,
            max_group_size=CPU_SPLIT_LENGTH,
            is_max=is_max,
            x=x.data_ptr(),
            out=out.data_ptr(),
            group_too_large=group_too_large.address,
        )
        cpu.run_kernel(_cpu.scatter, x.dtype, cpu_args)
        return None if group_too_large.read()[0] else out
    input_count, result_count = x.numel(), group_count * width
    key_word_count = (result_count + 1) // 2
    zeros = x.new_zeros(key_word_count + (0 if is_max else result_count), dtype=torch.int64)
    args = list(
        CudaScatterArgs(
            index=pack_indices(index),
            x=x.data_ptr(),
            out=out.data_ptr(),
            max_keys=zeros.data_ptr(),
            totals=zeros.data_ptr() + 8 * key_word_count,
            width=width,
        )
    )
    launch = get_kernel(get_cuda_variant(x.dtype, is_max), "scatter", x.get_device()).launch
    for step, count in (
        (ScatterStep.FIND_MAX, input_count),
        (ScatterStep.ADD, 0 if is_max else input_count),
        (ScatterStep.WRITE, result_count),
    ):
        args[_STEP], args[_COUNT] = step, count
        launch(count, args)
    return out


@cache
def get_cuda_variant(dtype: torch.dtype, is_max: bool) -> Variant:
    term_bits = 63 - CUDA_MAX_ELEMENTS.bit_length()
    return create_variant("scatter", SCALAR=SCALAR_TYPES[dtype], IS_MAX=int(is_max), TERM_BITS=term_bits)
