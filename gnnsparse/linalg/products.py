"""Products that are scaled and added to an input, with the arguments of torch's functions of the same names."""

from numbers import Integral, Number, Real
from typing import Any, overload

import torch
from torch import Tensor

from gnnsparse.functional import matmul
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.ops.operands import cast, check_operand, check_value, get_autocast_dtype, get_result_dtype
from gnnsparse.ops.sddmm import sddmm
from gnnsparse.ops.spmm import spmm
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, get_values_or_ones
from gnnsparse.structure.batches import Batch, broadcast_shapes, is_batched
from gnnsparse.structure.coalesce import sum_duplicates
from gnnsparse.tensor import SparseTensor, as_sparse, is_sparse

Sparse = SparseTensor | Tensor

_BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_INEXACT_DTYPES = frozenset(SCALAR_TYPES) - {torch.int64}
_REAL_NUMBERS = (int, float)


@overload
def addmm(input: Tensor, mat1: Sparse, mat2: Sparse, *, beta: complex = 1, alpha: complex = 1) -> Any: ...
@overload
def addmm(
    input: SparseTensor, mat1: Sparse, mat2: Sparse, *, beta: complex = 1, alpha: complex = 1
) -> SparseTensor: ...


def addmm(input: Sparse, mat1: Sparse, mat2: Sparse, *, beta: complex = 1, alpha: complex = 1) -> Sparse:
    """Compute ``beta * input + alpha * (mat1 @ mat2)``, where at least one factor is sparse.

    Args:
        input: Dense and broadcastable to ``(..., M, F)``. If both factors are sparse, it may be sparse and ``(M, F)``.
        mat1: Sparse ``(M, N)``, or dense ``(..., M, N)``.
        mat2: Dense ``(..., N, F)``, or sparse ``(N, F)``.
        beta: The factor of ``input``. If it is 0, NaN and infinity in ``input`` are ignored.
        alpha: The factor of the product.

    Returns:
        A dense ``(..., M, F)`` tensor. If ``input`` is sparse, a SparseTensor with the entries of both terms.

    >>> adj = SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 3.0]]))
    >>> addmm(torch.ones(2, 1), adj, torch.tensor([[1.0], [10.0]]), beta=0.5, alpha=2)
    tensor([[42.5000],
            [60.5000]])
    >>> addmm(adj, adj, adj, beta=-1).to_dense().tolist()
    [[0.0, 6.0], [0.0, 6.0]]
    """
    if (out := _try_fused_launch(input, mat1, mat2, beta, alpha, 2)) is not None:
        return out
    for name, factor in (("mat1", mat1), ("mat2", mat2)):
        if isinstance(factor, Tensor) and factor.dim() < 2:
            raise ValueError(f"{name} must have two dimensions or more; got shape {tuple(factor.shape)} (see addmv)")
    if not is_sparse(input):
        return _add_dense_input(input, mat1, mat2, beta, alpha)
    if not (is_sparse(mat1) and is_sparse(mat2)):
        raise TypeError("a sparse input needs sparse mat1 and mat2; for two dense factors use sampled_addmm")
    return _add_sparse_input(as_sparse("input", input), as_sparse("mat1", mat1), as_sparse("mat2", mat2), beta, alpha)


def addmv(input: Tensor, mat: Sparse, vec: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    """Compute ``beta * input + alpha * (mat @ vec)``.

    Args:
        input: Dense and broadcastable to ``(M,)``.
        mat: Sparse ``(M, N)``.
        vec: Dense ``(N,)``.
        beta: The factor of ``input``. If it is 0, NaN and infinity in ``input`` are ignored.
        alpha: The factor of the product.

    Returns:
        A dense ``(M,)`` tensor.

    >>> adj = SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 3.0]]))
    >>> addmv(torch.ones(2), adj, torch.tensor([1.0, 10.0]), alpha=-1)
    tensor([-20., -29.])
    """
    if (out := _try_fused_launch(input, mat, vec, beta, alpha, 1)) is not None:
        return out
    if not isinstance(vec, Tensor) or is_sparse(vec) or vec.dim() != 1:
        actual = f"{vec.layout} of shape {tuple(vec.shape)}" if isinstance(vec, Tensor) else type(vec).__name__
        raise ValueError(f"vec must be a dense tensor with one dimension; got {actual} (see addmm)")
    return _add_dense_input(input, mat, vec, beta, alpha)


def sampled_addmm(input: Sparse, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Any:
    """Compute ``beta * input + alpha * (mat1 @ mat2)`` only at the entries of ``input``.

    Args:
        input: Sparse ``(M, N)``, or a batched torch sparse tensor. Duplicate entries are summed first.
        mat1: Dense ``(..., M, F)``.
        mat2: Dense ``(..., F, N)``.
        beta: The factor of ``input``. If it is 0, NaN and infinity in ``input`` are ignored.
        alpha: The factor of the product.

    Returns:
        An ``(M, N)`` SparseTensor with values of shape ``(nnz, ...)``, or a batched CSR tensor if ``input`` is batched.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> sampled_addmm(SparseTensor.eye(2), x, x.t(), beta=100).to_dense().tolist()
    [[105.0, 0.0], [0.0, 125.0]]
    """
    if not is_batched(input):
        pattern, value = as_sparse("input", input).storage.matrix()
        shape = _validate_sampled_shapes(pattern, (pattern.row_count, pattern.column_count), mat1, mat2)
        left, right = (operand.expand(*shape, -1, -1) for operand in (mat1, mat2.mT))
        return SparseTensor._of(*_add_sampled_product(pattern, value, left, right, beta, alpha))
    batch = Batch.from_tensor(input)
    _validate_sampled_shapes(batch.pattern, (batch.row_count, batch.column_count), mat1, mat2)
    left, right = batch.stack_operand("mat1", mat1), batch.stack_operand("mat2", mat2.mT)
    return batch.to_csr(*_add_sampled_product(batch.pattern, batch.value, left, right, beta, alpha))


def _try_fused_launch(input: Any, mat: Any, x: Any, beta: Any, alpha: Any, dim_count: int) -> Tensor | None:
    """Fast path: one SpMM whose epilogue scales and adds. Returns None for other operands, including invalid ones."""
    if not (
        type(mat) is SparseTensor
        and type(x) in _BASE_TENSOR_TYPES
        and type(input) in _BASE_TENSOR_TYPES
        and type(alpha) in _REAL_NUMBERS
        and type(beta) in _REAL_NUMBERS
        and (dtype := x.dtype) is input.dtype
        and dtype in _INEXACT_DTYPES
        and x.layout is input.layout is torch.strided
        and x.dim() == dim_count
    ):
        return None
    storage, shape = mat.storage, input.shape
    pattern = storage.pattern
    is_supported_shape = (
        shape == (pattern.row_count,) if dim_count == 1 else shape in ((pattern.row_count, x.size(1)), x.shape[1:])
    )
    if not is_supported_shape or input.device != pattern.device:
        return None
    if beta == 0:
        if alpha == 1 and not input.requires_grad:
            return spmm(pattern, storage.weights(), x)
        input = _scale(input, 0)
    return spmm(pattern, storage.weights(), x, "sum", input, (alpha, beta))


def _add_dense_input(input: Any, mat1: Any, mat2: Any, beta: complex, alpha: complex) -> Tensor:
    factors = [factor for factor in (mat1, mat2) if isinstance(factor, Tensor) and not is_sparse(factor)]
    if len(factors) == 2:
        raise TypeError("at least one factor must be sparse; got two dense tensors")
    if not isinstance(input, Tensor) or input.layout is not torch.strided:
        actual = input.layout if isinstance(input, Tensor) else type(input).__name__
        raise TypeError(f"input must be a dense tensor; got {actual}")
    for dense in (input, *factors):
        check_storage_size(dense)
    dtype = get_autocast_dtype(input)
    for factor in factors:
        dtype = torch.promote_types(dtype, get_autocast_dtype(factor))

    def widen_factor(factor: Any) -> Any:
        if any(factor is dense for dense in factors):
            return _cast_to_accumulator(factor, dtype)
        return factor if factors else _widen_values(as_sparse("a factor", factor))

    mat1, mat2 = widen_factor(mat1), widen_factor(mat2)
    with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
        product = matmul(mat1, mat2)
    product = product.to_dense() if isinstance(product, SparseTensor) else product
    if input.device != product.device:
        raise ValueError(f"input is on {input.device}, but the sparse matrix is on {product.device}")
    if broadcast_shapes(input.shape, product.shape) != product.shape:
        raise ValueError(
            f"input must broadcast to the product's shape {tuple(product.shape)}; got {tuple(input.shape)}"
        )
    dtype = _promote_for_scalars(get_result_dtype(dtype, product.dtype), beta, alpha)
    return cast(
        _add_scaled(_cast_to_accumulator(input, dtype), cast(product, get_accumulator_dtype(dtype)), beta, alpha), dtype
    )


def _add_sparse_input(
    input: SparseTensor, mat1: SparseTensor, mat2: SparseTensor, beta: complex, alpha: complex
) -> SparseTensor:
    """The result has the entries of both terms, whatever ``alpha`` and ``beta`` are."""
    if input.sizes() != [mat1.size(0), mat2.size(1)]:
        raise ValueError(
            f"input must have the product's shape {(mat1.size(0), mat2.size(1))}; got {tuple(input.shape)}"
        )
    values = [value for matrix in (input, mat1, mat2) if (value := matrix.storage.read_value()) is not None]
    dtype = get_autocast_dtype(values[0]) if values else torch.get_default_dtype()
    for value in values[1:]:
        dtype = torch.promote_types(dtype, get_autocast_dtype(value))
    dtype = _promote_for_scalars(get_result_dtype(dtype, None), beta, alpha)
    input, mat1, mat2 = (
        matrix.set_value(get_values_or_ones(*matrix.storage.matrix(), get_accumulator_dtype(dtype)))
        for matrix in (input, mat1, mat2)
    )
    with torch.autocast(input.device().type, enabled=False):
        terms = (input, beta), (mat1.matmul(mat2), alpha)
    scaled_input, scaled_product = (
        term.set_value(_scale(get_values_or_ones(*term.storage.matrix()), factor)) for term, factor in terms
    )
    return scaled_input.add(scaled_product).to(dtype)


def _validate_sampled_shapes(pattern: Pattern, sizes: tuple[int, int], mat1: Tensor, mat2: Tensor) -> tuple[int, ...]:
    check_operand("mat1", mat1, pattern)
    check_operand("mat2", mat2, pattern)
    shape = broadcast_shapes(mat1.shape[:-2], mat2.shape[:-2])
    if (
        min(mat1.dim(), mat2.dim()) < 2
        or (mat1.size(-2), mat2.size(-1), mat1.size(-1)) != (*sizes, mat2.size(-2))
        or shape is None
    ):
        raise ValueError(
            f"for an input of shape {sizes}, mat1 and mat2 must have shapes (..., {sizes[0]}, features) and "
            f"(..., features, {sizes[1]}), with batches that broadcast; got {tuple(mat1.shape)} and {tuple(mat2.shape)}"
        )
    return shape


def _add_sampled_product(
    pattern: Pattern, value: Tensor | None, left: Tensor, right: Tensor, beta: complex, alpha: complex
) -> Matrix:
    """``left`` is ``(..., M, F)`` and ``right`` is ``(..., N, F)``."""
    dtype = torch.promote_types(get_autocast_dtype(left), get_autocast_dtype(right))
    if value is not None:
        check_value(value, pattern, "the value of input")
    dtype = _promote_for_scalars(get_result_dtype(dtype, None if value is None else value.dtype), beta, alpha)
    pattern, value = sum_duplicates(pattern, value)  # otherwise a duplicate entry would get the product twice
    shape, operands = left.shape[:-2], [_cast_to_accumulator(operand, dtype) for operand in (left, right)]
    if shape:
        operands = [operand.flatten(0, -3).transpose(0, 1) for operand in operands]
    with torch.autocast(pattern.device.type, enabled=False):
        product = sddmm(pattern, *operands).view(pattern.nnz, *shape)
    value = get_values_or_ones(pattern, value, product.dtype).view(pattern.nnz, *[1] * len(shape))
    return pattern, cast(_add_scaled(value, product, beta, alpha), dtype)


def _promote_for_scalars(dtype: torch.dtype, beta: complex, alpha: complex) -> torch.dtype:
    """``dtype``, promoted if it cannot represent the fractional or imaginary part of ``beta`` or ``alpha``."""
    for name, number in (("beta", beta), ("alpha", alpha)):
        if not isinstance(number, Number):
            raise TypeError(f"{name} must be a number; got {type(number).__name__}")
        if not isinstance(number, Real):
            dtype = get_result_dtype(dtype, torch.complex64)
        elif not isinstance(number, Integral):
            dtype = get_result_dtype(dtype, torch.get_default_dtype())
    return dtype


def _cast_to_accumulator(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast ``x`` to the accumulator type of ``dtype``, so that the result is rounded only once."""
    return cast(cast(x, get_autocast_dtype(x)), get_accumulator_dtype(dtype))


def _widen_values(matrix: SparseTensor) -> SparseTensor:
    return matrix.set_value(get_values_or_ones(*matrix.storage.matrix(), get_accumulator_dtype(matrix.dtype())))


def _scale(x: Tensor, factor: complex) -> Tensor:
    """As in BLAS, a factor of 0 gives zeros even from NaN. ``x`` still gets a zero gradient."""
    if factor == 0:
        return x.masked_fill(x.new_ones((), dtype=torch.bool), 0) if x.requires_grad else torch.zeros_like(x)
    return x if factor == 1 else x * factor


def _add_scaled(input: Tensor, product: Tensor, beta: complex, alpha: complex) -> Tensor:
    return torch.add(_scale(input, beta), product, alpha=alpha)
