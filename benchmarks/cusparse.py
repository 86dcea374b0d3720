"""cuSPARSE in its fastest form: int32 indices, with descriptors, buffer, output and preprocessing prepared once."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from functools import cache

import torch
from torch import Tensor

# Constants of cusparse.h and library_types.h.
SPMM_ALGORITHMS = {"ALG1": 4, "ALG2": 6, "ALG3": 12}
SPMV_ALGORITHMS = {"ALG1": 2, "ALG2": 3}
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_INDEX_32I, _ROW_MAJOR, _NOT_SUPPORTED = 2, 2, 10


@cache
def _load_library() -> tuple[ctypes.CDLL, c_void_p]:
    library, handle = ctypes.CDLL("libcusparse.so.12"), c_void_p()  # the copy that torch has loaded
    _check_status(library.cusparseCreate(byref(handle)))
    return library, handle


def _check_status(status: int) -> None:
    if status:
        raise (NotImplementedError if status == _NOT_SUPPORTED else RuntimeError)(f"cuSPARSE status {status}")


def _get_pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _create_csr_descriptor(rowptr: Tensor, col: Tensor, value: Tensor) -> c_void_p:
    descriptor, node_count = c_void_p(), len(rowptr) - 1
    sizes, arrays = map(c_int64, (node_count, node_count, len(col))), map(_get_pointer, (rowptr, col, value))
    types = (_INDEX_32I, _INDEX_32I, 0, _DATA_TYPES[value.dtype])
    _check_status(_load_library()[0].cusparseCreateCsr(byref(descriptor), *sizes, *arrays, *types))
    return descriptor


def _create_matrix_descriptor(x: Tensor) -> c_void_p:
    descriptor, sizes = c_void_p(), map(c_int64, (*x.shape, x.size(1)))
    _check_status(
        _load_library()[0].cusparseCreateDnMat(
            byref(descriptor), *sizes, _get_pointer(x), _DATA_TYPES[x.dtype], _ROW_MAJOR
        )
    )
    return descriptor


def _create_vector_descriptor(x: Tensor) -> c_void_p:
    descriptor = c_void_p()
    _check_status(
        _load_library()[0].cusparseCreateDnVec(
            byref(descriptor), c_int64(len(x)), _get_pointer(x), _DATA_TYPES[x.dtype]
        )
    )
    return descriptor


def _prepare_call(
    name: str,
    transposes: tuple[int, ...],
    a: c_void_p,
    b: c_void_p,
    c: c_void_p,
    algorithm: int,
    tensors: list[Tensor],
    alpha_and_beta: tuple[float, float] = (1, 0),
) -> Callable[[], Tensor]:
    """``tensors`` are kept alive, and the last one is the result."""
    library, handle = _load_library()
    (alpha, beta), size = map(c_float, alpha_and_beta), c_size_t()
    arguments = (
        handle,
        *transposes,
        byref(alpha),
        a,
        b,
        byref(beta),
        c,
        _DATA_TYPES[torch.float32],
        algorithm,
    )
    _check_status(library[f"{name}_bufferSize"](*arguments, byref(size)))
    tensors.insert(0, tensors[-1].new_empty(size.value + 16, dtype=torch.uint8))
    all_arguments, function = (*arguments, _get_pointer(tensors[0])), library[name]
    _check_status(library[f"{name}_preprocess"](*all_arguments))

    def call() -> Tensor:
        _check_status(function(*all_arguments))
        return tensors[-1]

    return call


def prepare_spmm(rowptr: Tensor, col: Tensor, value: Tensor, x: Tensor, algorithm: int) -> Callable[[], Tensor]:
    out = torch.zeros_like(x)
    operands = _create_csr_descriptor(rowptr, col, value), _create_matrix_descriptor(x), _create_matrix_descriptor(out)
    return _prepare_call("cusparseSpMM", (0, 0), *operands, algorithm, [rowptr, col, value, x, out])


def prepare_spmv(
    rowptr: Tensor, col: Tensor, value: Tensor, x: Tensor, y: Tensor, alpha: float, beta: float, algorithm: int
) -> Callable[[], Tensor]:
    """``alpha * A @ x + beta * y``. Each call overwrites a copy of ``y``, so only the first gives that result."""
    out = y.clone()
    operands = _create_csr_descriptor(rowptr, col, value), _create_vector_descriptor(x), _create_vector_descriptor(out)
    call = _prepare_call("cusparseSpMV", (0,), *operands, algorithm, [rowptr, col, value, x, out], (alpha, beta))
    out.copy_(y)
    return call


def prepare_sddmm(rowptr: Tensor, col: Tensor, left: Tensor, right: Tensor) -> Callable[[], Tensor]:
    out = left.new_zeros(len(col))
    operands = (
        _create_matrix_descriptor(left),
        _create_matrix_descriptor(right),
        _create_csr_descriptor(rowptr, col, out),
    )
    return _prepare_call("cusparseSDDMM", (0, 1), *operands, 0, [rowptr, col, left, right, out])
