"""Launches the CPU copy kernels that are faster than torch's (csrc/cpu/expand_rows.h and transpose.h)."""

import ctypes

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.memory import allocate_empty, get_address, make_contiguous
from gnnsparse.kernels.tracing import disable_dispatch, is_symbolic, requires_dispatcher

TRANSPOSED_ITEM_BYTES = (2, 4, 8)

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def can_copy(x: Tensor) -> bool:
    """Whether ``x`` is on the CPU, and no tracer or transform needs to record the operation."""
    return x.is_cpu and not requires_dispatcher() and (type(x) is Tensor or not is_symbolic(x))


@disable_dispatch
def expand_rows(rowptr: Tensor, nnz: int, x: Tensor | None) -> Tensor:
    """``(nnz, ...)`` from ``(row_count, ...)``, for a validated ``rowptr``. Without ``x``: the int32 row indices."""
    if x is None:
        out = allocate_empty(rowptr, (nnz,), torch.int32, pooled=False)
    else:
        out = allocate_empty(x := make_contiguous(x), (nnz, *x.shape[1:]), x.dtype)
    if nbytes := out.nbytes:
        args = structs.ExpandRowsArgs(
            rowptr=rowptr.data_ptr(),
            row_count=rowptr.size(0) - 1,
            nnz=nnz,
            row_bytes=nbytes // nnz,
            x=get_address(x),
            out=out.data_ptr(),
        )
        cpu.run_kernel(_cpu.expand_rows, torch.int64, args)
    return out


@disable_dispatch
def transpose(matrix: Tensor) -> Tensor:
    """A contiguous copy of ``matrix.t()``. The element size must be in ``TRANSPOSED_ITEM_BYTES``."""
    matrix = make_contiguous(matrix)
    row_count, column_count = matrix.shape
    out = allocate_empty(matrix, (column_count, row_count), matrix.dtype)
    args = structs.TransposeArgs(
        row_count=row_count,
        column_count=column_count,
        item_bytes=matrix.element_size(),
        x=matrix.data_ptr(),
        out=out.data_ptr(),
    )
    cpu.run_kernel(_cpu.transpose, torch.int64, args)
    return out


def can_compare_bytes(tensor: Tensor) -> bool:
    """Whether the bytes at the address of ``tensor`` are its elements, in order, in host memory."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr()
    return tensor.is_cpu and tensor.is_contiguous() and not is_lazy


def have_same_bytes(tensor: Tensor, copy: Tensor) -> bool:
    """For a ``tensor`` whose storage size is validated, and a ``copy`` that satisfies ``can_compare_bytes``.

    It is several times faster than ``torch.equal``, and treats NaN as equal to itself.
    """
    if tensor.dtype is not copy.dtype or tensor.shape != copy.shape or not can_compare_bytes(tensor):
        return False
    return bool(_memcmp(tensor.data_ptr(), copy.data_ptr(), copy.nbytes) == 0)
