"""Launches the masked sparse product (csrc/common/spspmm.h)."""

from functools import cache

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.csr import Csr
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import get_kernel
from gnnsparse.kernels.memory import allocate_empty, get_address
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.scalars import SCALAR_TYPES
from gnnsparse.kernels.spspmm import has_few_columns
from gnnsparse.kernels.tracing import disable_dispatch

# (threads per entry of the mask, threads per block), by whether the right operand is transposed.
CUDA_SHAPES = {True: (16, 128), False: (16, 512)}
DIRECTORY_BUCKET = 8
DIRECTORY_LANES = 8


@disable_dispatch
def multiply_on_cpu(left: Csr, right: Csr, transposed: bool, mask: Plan, dtype: torch.dtype) -> Tensor:
    """The product's values at the entries of ``mask``. If ``transposed``, ``right`` holds the operand's transpose."""
    out = allocate_empty(left.col, (mask.nnz,), dtype)
    thread_count, positions = torch.get_num_threads(), None
    if has_few_columns(right.column_count, left.col.size(0) + right.col.size(0)):
        positions = left.col.new_empty(thread_count * right.column_count)
    args = structs.MaskedArgs(
        product=_pack_product(left, right, transposed, out),
        mask=mask.packed_args,
        positions=get_address(positions),
        thread_count=thread_count,
        column_count=right.column_count,
    )
    cpu.run_kernel(_cpu.masked_spspmm, dtype, args)
    return out


@disable_dispatch
def multiply_on_cuda(
    left: Csr,
    right: Csr,
    transposed: bool,
    mask: tuple[Tensor, Tensor],
    directories: tuple[Tensor | None, Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """As ``multiply_on_cpu``, with the mask as (row, col). ``left`` needs a directory only if ``transposed``."""
    (mask_row, mask_col), (left_directory, right_directory) = mask, directories
    nnz = mask_row.size(0)
    out = allocate_empty(left.col, (nnz,), dtype)
    args = structs.CudaMaskedArgs(
        product=_pack_product(left, right, transposed, out),
        left=structs.Directory(offsets=get_address(left_directory), column_scale=_get_column_scale(left.column_count)),
        right=structs.Directory(offsets=right_directory.data_ptr(), column_scale=_get_column_scale(right.column_count)),
        mask_row=mask_row.data_ptr(),
        mask_col=mask_col.data_ptr(),
        nnz=nnz,
    )
    threads_per_entry, block_size = CUDA_SHAPES[transposed]
    kernel = get_kernel(get_cuda_variant(dtype, transposed), "masked_spspmm", out.get_device())
    kernel.launch(nnz * threads_per_entry, args, block_size=block_size)
    return out


@disable_dispatch
def build_directory(plan: Plan, column_count: int) -> Tensor:
    """Bucket offsets that narrow the search for a column in each row (csrc/cuda/masked_spspmm.cu)."""
    offsets = plan.col.new_empty(-(-plan.nnz // DIRECTORY_BUCKET))
    args = structs.DirectoryArgs(
        plan=plan.packed_args, offsets=offsets.data_ptr(), column_scale=_get_column_scale(column_count)
    )
    kernel = get_kernel(get_cuda_variant(torch.float32, True), "directory", plan.col.get_device())
    kernel.launch(plan.task_count * DIRECTORY_LANES, args)
    return offsets


def _pack_product(left: Csr, right: Csr, transposed: bool, out: Tensor) -> structs.MaskedProduct:
    return structs.MaskedProduct(
        left=left.pack_args(), right=right.pack_args(), right_is_transposed=transposed, out=out.data_ptr()
    )


def _get_column_scale(column_count: int) -> int:
    return (2**32 - 1) // column_count


@cache
def get_cuda_variant(dtype: torch.dtype, transposed: bool) -> Variant:
    threads_per_entry, block_size = CUDA_SHAPES[transposed]
    return create_variant(
        "masked_spspmm",
        SCALAR=SCALAR_TYPES[dtype],
        TRANSPOSED=int(transposed),
        THREADS_PER_ENTRY=threads_per_entry,
        BLOCK=block_size,
        BUCKET=DIRECTORY_BUCKET,
        DIRECTORY_LANES=DIRECTORY_LANES,
    )
