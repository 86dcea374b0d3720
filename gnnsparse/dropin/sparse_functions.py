"""The functions of torch_sparse's submodules that gnnsparse has no use for at its top level."""

from collections.abc import Sequence
from typing import Any, Final  # noqa: F401  (torch_sparse.utils exports Final)

import torch
from torch import Tensor

from gnnsparse import coordinates
from gnnsparse.functional import cat
from gnnsparse.ops.operands import (
    cast,
    check_operand,
)
from gnnsparse.ops.pattern_ops import Extremum
from gnnsparse.ops.spmm import prepare_operands, validate_reduction
from gnnsparse.ops.trilinear import OUT, contract
from gnnsparse.structure.arguments import is_csc_layout
from gnnsparse.tensor import SparseTensor

layouts = ["coo", "csr", "csc"]


def spmm_coordinates(index: Tensor, value: Tensor | None, m: int, n: int, matrix: Tensor) -> Tensor:
    """``gnnsparse.spmm`` for ``value`` of shape ``(..., nnz)``, whose leading dimensions broadcast with ``matrix``.

    >>> index, value = torch.tensor([[0, 0], [0, 1]]), torch.tensor([[1.0, 2.0], [0.0, 3.0]])
    >>> spmm_coordinates(index, value, 1, 2, torch.tensor([[1.0], [10.0]])).tolist()
    [[[21.0]], [[30.0]]]
    """
    if not isinstance(value, Tensor) or not isinstance(index, Tensor) or value.shape == index.shape[1:]:
        return coordinates.spmm(index, value, m, n, matrix)
    adj = SparseTensor.from_edge_index(index, torch.arange(index.size(-1), device=index.device), (m, n))
    pattern, order = adj.storage.matrix()
    assert order is not None
    check_operand("matrix", matrix, pattern)
    if matrix.dim() < 2 or matrix.size(-2) != n:
        raise ValueError(f"matrix must have shape (..., {n}, features); got {tuple(matrix.shape)}")
    try:
        heads = torch.broadcast_shapes(value.shape[:-1], matrix.shape[:-2])
        value, matrix = value.expand(*heads, pattern.nnz), matrix.expand(*heads, n, matrix.size(-1))
    except RuntimeError:
        raise ValueError(
            f"value of shape (..., {pattern.nnz}) and matrix of shape (..., {n}, features) must have broadcastable "
            f"leading dimensions; got {tuple(value.shape)} and {tuple(matrix.shape)}"
        ) from None
    head_count, width = heads.numel(), matrix.size(-1)
    adj = SparseTensor._of(pattern, value.reshape(head_count, pattern.nnz).t().index_select(0, order))
    out = adj.matmul(matrix.reshape(head_count, n, width).transpose(0, 1), per_head=True)
    return out.transpose(0, 1).contiguous().view(*heads, m, width)


def spmm(src: SparseTensor, other: Tensor, reduce: str = "sum") -> Tensor:
    return src.matmul(other, reduce)


def spmm_sum(src: SparseTensor, other: Tensor) -> Tensor:
    return src.matmul(other, "sum")


def spmm_mean(src: SparseTensor, other: Tensor) -> Tensor:
    return src.matmul(other, "mean")


def spmm_min(src: SparseTensor, other: Tensor) -> tuple[Tensor, Tensor]:
    return find_product_extrema(src, other, "min")


def spmm_max(src: SparseTensor, other: Tensor) -> tuple[Tensor, Tensor]:
    return find_product_extrema(src, other, "max")


def find_product_extrema(src: SparseTensor, other: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """``src.matmul(other, reduce)``, and the entry that gives each element: the first one, or nnz in an empty row."""
    pattern, value = src.storage.pattern, src.storage.read_value()
    check_operand("other", other, pattern)
    if other.dim() < 2 or other.size(-2) != pattern.column_count:
        raise ValueError(f"other must have shape (..., {pattern.column_count}, features); got {tuple(other.shape)}")
    node_major, operation = other.movedim(-2, 0), Extremum(pattern, reduce)
    value, x, dtype = prepare_operands(pattern, value, node_major.flatten(1), reduce)
    out = contract(operation, OUT, x.dtype, value, x)
    assert operation.arg_indices is not None
    entry_ids = operation.arg_indices.long().masked_fill((pattern.rowcount() == 0).unsqueeze(1), pattern.nnz)

    def restore_shape(matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, node_major.shape[1:]).movedim(0, -2).contiguous()

    return restore_shape(cast(out, dtype)), restore_shape(entry_ids)


def spspmm(src: SparseTensor, other: SparseTensor, reduce: str = "sum") -> SparseTensor:
    return src.matmul(other, reduce)


def spspmm_sum(src: SparseTensor, other: SparseTensor) -> SparseTensor:
    return src.matmul(other)


spmm_add, spspmm_add = spmm_sum, spspmm_sum


def cat_first(tensors: Sequence[SparseTensor]) -> SparseTensor:
    return cat(tensors, 0)


def cat_second(tensors: Sequence[SparseTensor]) -> SparseTensor:
    return cat(tensors, 1)


def cat_diag(tensors: Sequence[SparseTensor]) -> SparseTensor:
    return cat(tensors, (0, 1))


def reduction(src: SparseTensor, dim: int | None = None, reduce: str = "sum") -> Tensor:
    result: Tensor = getattr(src, validate_reduction(reduce))(dim)
    return result


def get_layout(layout: str | None = None) -> str:
    is_csc_layout(layout)  # validates it
    return layout or "coo"


def index_sort(inputs: Tensor, max_value: int | None = None) -> tuple[Tensor, Tensor]:
    return inputs.sort(stable=True)


def is_scalar(other: Any) -> bool:
    return isinstance(other, int | float)
