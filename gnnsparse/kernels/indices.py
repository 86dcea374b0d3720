"""Launches the kernel that copies and inspects a user's indices (csrc/common/indices.h)."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.arguments import NULL
from gnnsparse.kernels.cuda.compiler import create_variant
from gnnsparse.kernels.cuda.launch import get_kernel
from gnnsparse.kernels.memory import Counters, allocate_empty, get_address
from gnnsparse.kernels.tracing import disable_dispatch

VARIANT = create_variant("indices")
MAX_CUDA_THREADS = 1 << 18  # enough to fill a large GPU; each warp ends with a few atomics
_NO_INDICES = structs.Indices(data=NULL, is_int64=False)


class IndexStats(NamedTuple):
    max_col: int  # negative if any index is negative
    max_row: int
    rowptr_error_count: int
    unsorted_count: int
    duplicate_count: int


@disable_dispatch
def copy_and_inspect_indices(
    row: Tensor | None, rowptr: Tensor | None, col: Tensor
) -> tuple[Tensor | None, Tensor, IndexStats]:
    """Returns ``rowptr`` as int64, ``col`` as int32, and their statistics.

    Exactly one of ``row`` and ``rowptr`` is a tensor. All tensors must be contiguous.
    """
    nnz, pointer_count = col.size(0), 0 if rowptr is None else rowptr.size(0)
    rowptr_copy = None if rowptr is None else allocate_empty(col, (pointer_count,), torch.int64, pooled=False)
    col_copy = allocate_empty(col, (nnz,), torch.int32, pooled=False)
    stats = Counters(col, len(IndexStats._fields))
    args = structs.IndicesArgs(
        row=pack_indices(row),
        rowptr=pack_indices(rowptr),
        col=pack_indices(col),
        row_count=pointer_count - 1,
        nnz=nnz,
        rowptr_copy=get_address(rowptr_copy),
        col_copy=col_copy.data_ptr(),
        stats=stats.address,
    )
    if col.is_cpu:
        cpu.run_kernel(_cpu.indices, torch.int64, args)
    else:
        get_kernel(VARIANT, "indices", col.get_device()).launch(min(max(nnz, pointer_count), MAX_CUDA_THREADS), args)
    return rowptr_copy, col_copy, IndexStats(*stats.read())


def pack_indices(index: Tensor | None) -> structs.Indices:
    return _NO_INDICES if index is None else structs.Indices(data=index.data_ptr(), is_int64=index.dtype is torch.int64)
