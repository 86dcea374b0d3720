"""torch_sparse's functions on a matrix given as ``index`` of shape ``(2, entries)`` and ``value``, in any order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnsparse.structure import scipy_sparse
from gnnsparse.structure.arguments import get_values_or_ones
from gnnsparse.structure.build import build_pattern, check_edge_index
from gnnsparse.structure.torch_layouts import get_coo_index
from gnnsparse.tensor import SparseTensor

type Coordinates = tuple[Tensor, Tensor | None]


def _build_matrix(index: Tensor, value: Tensor | None, m: int, n: int) -> SparseTensor:
    check_edge_index(index)
    pattern, order = build_pattern(index[0], None, index[1], (m, n))
    return SparseTensor._of(pattern, value, order)


def _get_coordinates(matrix: SparseTensor) -> Coordinates:
    pattern, value = matrix.storage.matrix()
    return get_coo_index(pattern), value


def coalesce(index: Tensor, value: Tensor | None, m: int, n: int, op: str = "add") -> Coordinates:
    """Sorts the entries of a matrix and merges duplicates.

    Args:
        index: Rows and columns, of shape ``(2, nnz)``, in any order.
        value: Shape ``(nnz, ...)``, or None.
        m, n: The numbers of rows and columns.
        op: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.

    Returns:
        ``(index, value)``, sorted and without duplicates.

    >>> coalesce(torch.tensor([[1, 0, 1], [0, 1, 0]]), torch.tensor([1, 2, 3]), 2, 2)[1]
    tensor([2, 4])
    """
    return _get_coordinates(_build_matrix(index, value, m, n).coalesce(op))


def transpose(index: Tensor, value: Tensor | None, m: int, n: int, coalesced: bool = True) -> Coordinates:
    """Transposes a matrix.

    Args:
        index: Rows and columns, of shape ``(2, nnz)``, in any order.
        value: Shape ``(nnz, ...)``, or None.
        m, n: The numbers of rows and columns.
        coalesced: Whether to sort the result and sum its duplicates. Otherwise the entries keep their order.

    Returns:
        ``(index, value)`` of the ``(n, m)`` transpose.

    >>> transpose(torch.tensor([[0, 1], [2, 0]]), torch.tensor([1, 2]), 2, 3)[0].tolist()
    [[0, 2], [1, 0]]
    """
    check_edge_index(index)
    if not coalesced:
        return torch.stack([index[1], index[0]]), value
    return _get_coordinates(SparseTensor(index[1], None, index[0], value, (n, m)).coalesce())


def eye(m: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> tuple[Tensor, Tensor]:
    """Builds an identity matrix.

    Args:
        m: The number of rows and columns.
        dtype, device: By default torch's defaults.

    Returns:
        ``(index, value)``, of shapes ``(2, m)`` and ``(m,)``.

    >>> eye(2)[0].tolist()
    [[0, 1], [0, 1]]
    """
    identity = SparseTensor.eye(m, dtype=dtype, device=device)
    return get_coo_index(identity.storage.pattern), get_values_or_ones(*identity.storage.matrix())


def spmm(index: Tensor, value: Tensor | None, m: int, n: int, matrix: Tensor) -> Tensor:
    """Multiplies a sparse matrix by a dense one. For repeated products, build a :class:`SparseTensor` once.

    Args:
        index: Rows and columns, of shape ``(2, nnz)``, in any order.
        value: Shape ``(nnz,)``, or None.
        m, n: The numbers of rows and columns.
        matrix: Shape ``(..., n, F)``.

    Returns:
        A tensor of shape ``(..., m, F)``.

    >>> spmm(torch.tensor([[0, 0], [0, 1]]), torch.tensor([1.0, 2.0]), 1, 2, torch.tensor([[1.0], [10.0]]))
    tensor([[21.]])
    """
    return _build_matrix(index, value, m, n).matmul(matrix)


def spadd(indexA: Tensor, valueA: Tensor | None, indexB: Tensor, valueB: Tensor | None, m: int, n: int) -> Coordinates:
    """Adds two sparse matrices.

    Args:
        indexA, valueA: The first matrix, of shapes ``(2, nnz)`` and ``(nnz, ...)``.
        indexB, valueB: The second matrix.
        m, n: The numbers of rows and columns.

    Returns:
        ``(index, value)``, sorted and without duplicates.

    >>> spadd(*eye(2), *eye(1), 2, 2)[1]
    tensor([2., 1.])
    """
    return _get_coordinates(_build_matrix(indexA, valueA, m, n) + _build_matrix(indexB, valueB, m, n))


def spspmm(
    indexA: Tensor,
    valueA: Tensor | None,
    indexB: Tensor,
    valueB: Tensor | None,
    m: int,
    k: int,
    n: int,
    coalesced: bool = False,
) -> Coordinates:
    """Multiplies two sparse matrices.

    Args:
        indexA, valueA: The ``(m, k)`` matrix, of shapes ``(2, nnz)`` and ``(nnz,)``.
        indexB, valueB: The ``(k, n)`` matrix.
        m, k, n: The sizes of the matrices.
        coalesced: Ignored, because indices are accepted in any order.

    Returns:
        ``(index, value)`` of the ``(m, n)`` product, sorted and without duplicates.

    >>> index, value = torch.tensor([[0, 0, 1], [0, 1, 1]]), torch.tensor([1.0, 2.0, 3.0])
    >>> spspmm(index, value, index, value, 2, 2, 2)[1]
    tensor([1., 8., 9.])
    """
    return _get_coordinates(_build_matrix(indexA, valueA, m, k) @ _build_matrix(indexB, valueB, k, n))


def to_torch_sparse(index: Tensor, value: Tensor, m: int, n: int) -> Tensor:
    """Builds a torch COO tensor, and validates its indices.

    Args:
        index: Rows and columns, of shape ``(2, nnz)``, in any order.
        value: Shape ``(nnz, ...)``.
        m, n: The numbers of rows and columns.

    Returns:
        A sparse tensor of shape ``(m, n, ...)``.

    >>> to_torch_sparse(*eye(2), 2, 2).to_dense().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    check_edge_index(index)
    return torch.sparse_coo_tensor(index, value, (m, n, *value.shape[1:]), device=value.device, check_invariants=True)


def from_torch_sparse(A: Tensor) -> Coordinates:
    """Lists the entries of a torch sparse tensor.

    Args:
        A: Shape ``(m, n, ...)``, in any sparse layout.

    Returns:
        ``(index, value)``, sorted, of shapes ``(2, nnz)`` and ``(nnz, ...)``.

    >>> from_torch_sparse(torch.eye(2).to_sparse())[1]
    tensor([1., 1.])
    """
    if isinstance(A, Tensor) and A.is_sparse and A.is_coalesced():
        return A.indices(), A.values()
    return _get_coordinates(SparseTensor.from_torch_sparse_coo_tensor(A))


def to_scipy(index: Tensor, value: Tensor, m: int, n: int) -> Any:
    """Copies a matrix to SciPy.

    Args:
        index: Rows and columns, of shape ``(2, nnz)``, in any order.
        value: Shape ``(nnz,)``.
        m, n: The numbers of rows and columns.

    Returns:
        A ``coo_matrix`` of shape ``(m, n)``.

    >>> to_scipy(*eye(2), 2, 2).nnz
    2
    """
    import scipy.sparse

    check_edge_index(index)
    row, col = index.numpy(force=True).copy()
    return scipy.sparse.coo_matrix((scipy_sparse.values_to_numpy(value), (row, col)), (m, n))


def from_scipy(A: Any) -> tuple[Tensor, Tensor]:
    """Lists the entries of a SciPy sparse matrix or array.

    Args:
        A: Shape ``(m, n)``, in any format.

    Returns:
        ``(index, value)`` in the order of ``A.tocoo()``, of shapes ``(2, nnz)`` and ``(nnz,)``.

    >>> from_scipy(to_scipy(*eye(2), 2, 2))[0].tolist()
    [[0, 1], [0, 1]]
    """
    A = scipy_sparse.validate_scipy(A).tocoo()
    return torch.from_numpy(np.stack([A.row, A.col], dtype=np.int64)), scipy_sparse.from_numpy(A.data)
