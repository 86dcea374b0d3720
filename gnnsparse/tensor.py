"""The public sparse matrix. Its methods delegate to the storage, ops/ and structure/."""

# Deferred annotations would be evaluated in the class's scope, where methods shadow `bool`, `int` and `float`.
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from gnnsparse.ops.dense_times_sparse import dense_times_sparse
from gnnsparse.ops.elementwise import (
    ADD,
    DIVIDE,
    MULTIPLY,
    SUBTRACT,
    Dense,
    Operation,
    broadcast_operand,
    build_entry_operand,
    combine_values,
)
from gnnsparse.ops.heads import spmm_per_head
from gnnsparse.ops.reduce import reduce_entries
from gnnsparse.ops.spmm import spmm
from gnnsparse.ops.spspmm import spspmm
from gnnsparse.pattern import Pattern
from gnnsparse.storage import SparseStorage
from gnnsparse.structure import band, combine, dense, diagonal, sample, scipy_sparse, select, symmetry, torch_layouts
from gnnsparse.structure.arguments import get_sizes, get_values_or_ones, validate_dim
from gnnsparse.structure.blocks import Blocksize
from gnnsparse.structure.build import Sizes, build_pattern, check_edge_index
from gnnsparse.structure.cat import have_same_entries
from gnnsparse.structure.describe import compute_density, format_matrix
from gnnsparse.structure.entrywise import apply_entrywise
from gnnsparse.structure.eye import build_identity_pattern
from gnnsparse.structure.subscript import parse_subscript


def _create_entrywise_method(function: Callable[[Tensor], Tensor]) -> Callable[[SparseTensor], SparseTensor]:
    def method(self: SparseTensor) -> SparseTensor:
        return self._of(*apply_entrywise(*self.storage.matrix(), function))

    method.__name__, method.__qualname__ = function.__name__, f"SparseTensor.{function.__name__}"
    method.__doc__ = f"Returns the matrix with ``torch.{function.__name__}`` of each element. Duplicates are summed."
    return method


class SparseTensor:
    """A sparse matrix in CSR form. As an adjacency, rows are targets and columns are sources.

    Duplicate entries are kept and count as their sum. Indices are validated and copied. The values are shared with
    ``value``, in whatever order the entries arrive, and are read at each use.

    Args:
        row: Each entry's row (COO), int32 or int64, of shape ``(nnz,)``, in any order.
        rowptr: Instead of ``row``, the CSR row pointers, of shape ``(rows + 1,)``.
        col: Each entry's column, of shape ``(nnz,)``.
        value: Shape ``(nnz, ...)``. Without it every entry counts as 1.
        sparse_sizes: ``(rows, columns)``. A size that is None is the highest index plus 1.
        is_sorted: Whether the entries are sorted by row, then column. It has an effect only with ``trust_data``.
        trust_data: With ``is_sorted`` and both sizes, skips the validation. Invalid indices can then crash the process.

    >>> adj = SparseTensor(row=torch.tensor([0, 0, 1]), col=torch.tensor([0, 1, 1]), value=torch.tensor([1., 2., 3.]))
    >>> adj @ torch.tensor([[1.0], [10.0]])
    tensor([[21.],
            [30.]])
    """

    __slots__ = ("__weakref__", "storage")
    __array_ufunc__ = None  # NumPy then defers `np.float32(2) * adj` to __rmul__

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        self.storage = SparseStorage(row, rowptr, col, value, sparse_sizes, is_sorted=is_sorted, trust_data=trust_data)

    # Construction

    @classmethod
    def _wrap_storage(cls, storage: SparseStorage) -> SparseTensor:
        """No other matrix may reference ``storage``, because in-place methods modify it."""
        tensor = cls.__new__(cls)
        tensor.storage = storage
        return tensor

    @classmethod
    def _of(cls, pattern: Pattern, value: Tensor | None, order: Tensor | None = None) -> SparseTensor:
        """The matrix with the values ``value[order]``, gathered now."""
        return cls._wrap_storage(SparseStorage.from_pattern(pattern, value, order))

    @classmethod
    def from_storage(cls, storage: SparseStorage) -> SparseTensor:
        """Builds a matrix from a storage.

        Args:
            storage: A :class:`SparseStorage`.

        Returns:
            A matrix that shares the pattern and the values of ``storage``.
        """
        if not isinstance(storage, SparseStorage):
            raise TypeError(f"storage must be a gnnsparse.SparseStorage; got {type(storage).__name__}")
        return cls._wrap_storage(storage.copy())

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> SparseTensor:
        """Builds a matrix from an edge list. Add ``.t()`` for PyG's ``adj_t``.

        Args:
            edge_index: Shape ``(2, nnz)``: the rows, then the columns.
            edge_attr: The values, of shape ``(nnz, ...)``, or None.
            sparse_sizes, is_sorted, trust_data: As for :class:`SparseTensor`.

        Returns:
            A matrix with an entry for each edge.
        """
        check_edge_index(edge_index)
        return cls(edge_index[0], None, edge_index[1], edge_attr, sparse_sizes, is_sorted, trust_data)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        """Builds a matrix from the non-zero elements of a dense tensor.

        Args:
            mat: Shape ``(rows, columns, ...)``.
            has_value: If False, the values are dropped and every entry counts as 1.

        Returns:
            A matrix of the same shape.
        """
        return cls._of(*dense.from_dense(mat, has_value))

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        """Converts a torch sparse tensor. The values are copied, and their gradient reaches ``mat``.

        Args:
            mat: Shape ``(rows, columns, ...)``, in COO, CSR, CSC, BSR or BSC layout.
            has_value: If False, the values are dropped and every entry counts as 1.

        Returns:
            A matrix of the same shape. Duplicates in a COO tensor are summed.

        >>> SparseTensor.from_torch_sparse_coo_tensor(torch.eye(3).to_sparse()).nnz()
        3
        """
        return cls._of(*torch_layouts.from_torch(mat, has_value))

    from_torch_sparse_csr_tensor = from_torch_sparse_csc_tensor = from_torch_sparse_coo_tensor
    from_torch_sparse_bsr_tensor = from_torch_sparse_bsc_tensor = from_torch_sparse_coo_tensor

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> SparseTensor:
        """Copies a SciPy sparse matrix or array.

        Args:
            mat: Shape ``(rows, columns)``, in any format.
            has_value: If False, the values are dropped and every entry counts as 1.

        Returns:
            A CPU matrix with the entries of ``mat.tocsr()``.
        """
        mat, convert = scipy_sparse.convert_to_csr(mat), scipy_sparse.from_numpy
        pattern, order = build_pattern(None, convert(mat.indptr), convert(mat.indices), mat.shape)
        return cls._of(pattern, convert(mat.data) if has_value else None, order)

    @classmethod
    def eye(
        cls,
        M: int,
        N: int | None = None,
        has_value: bool = True,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        fill_cache: bool = False,
    ) -> SparseTensor:
        """Builds a matrix with ones on its main diagonal.

        Args:
            M: The number of rows.
            N: The number of columns; by default ``M``.
            has_value: If False, the values are dropped and every entry counts as 1.
            dtype, device: By default torch's defaults.
            fill_cache: Whether to call :meth:`fill_cache_`.

        Returns:
            A matrix of shape ``(M, N)``.
        """
        pattern = build_identity_pattern(M, M if N is None else N, device)
        identity = cls._of(pattern, get_values_or_ones(pattern, None, dtype) if has_value else None)
        return identity.fill_cache_() if fill_cache else identity

    def copy(self) -> SparseTensor:
        """Returns another matrix that shares the pattern and the values."""
        return self._wrap_storage(self.storage.copy())

    def clone(self) -> SparseTensor:
        """Returns another matrix with a copy of the values. The pattern is immutable and shared."""
        return self._wrap_storage(self.storage.clone())

    # Sizes and statistics

    def sparse_sizes(self) -> tuple[int, int]:
        """Returns ``(rows, columns)``."""
        return self.storage.sparse_sizes()

    def sparse_size(self, dim: int) -> int:
        """Returns the number of rows or columns.

        Args:
            dim: 0 for rows, 1 for columns.

        Returns:
            ``sparse_sizes()[dim]``.
        """
        return self.sparse_sizes()[dim]

    def sizes(self) -> list[int]:
        """Returns ``[rows, columns, *value.shape[1:]]``."""
        return get_sizes(self.storage.pattern, self.storage._source)

    def size(self, dim: int) -> int:
        """Returns the size of one dimension.

        Args:
            dim: 0 for rows, 1 for columns, or a dimension of the values from 2 on.

        Returns:
            ``sizes()[dim]``.
        """
        sizes = self.sizes()
        return sizes[validate_dim(dim, len(sizes))]

    def dim(self) -> int:
        """Returns ``len(sizes())``."""
        return len(self.sizes())

    @property
    def shape(self) -> torch.Size:
        """``sizes()`` as a ``torch.Size``."""
        return torch.Size(self.sizes())

    def nnz(self) -> int:
        """Returns the number of stored entries."""
        return self.storage.pattern.nnz

    def numel(self) -> int:
        """Returns the number of stored value elements."""
        return self.nnz() * math.prod(self.sizes()[2:])

    def density(self) -> float:
        """Returns ``nnz / (rows * columns)``."""
        return compute_density(self.storage.pattern)

    def sparsity(self) -> float:
        """Returns ``1 - density()``."""
        return 1 - self.density()

    def avg_row_length(self) -> float:
        """Returns the mean number of entries in a row."""
        return self.nnz() / max(self.sparse_size(0), 1)

    def avg_col_length(self) -> float:
        """Returns the mean number of entries in a column."""
        return self.nnz() / max(self.sparse_size(1), 1)

    def bandwidth(self) -> int:
        """Returns the largest ``|row - col|`` of an entry."""
        return int(band.compute_distances(self.storage.pattern).max()) if self.nnz() else 0

    def avg_bandwidth(self) -> float:
        """Returns the mean ``|row - col|`` of the entries."""
        return int(band.compute_distances(self.storage.pattern).sum()) / max(self.nnz(), 1)

    def bandwidth_proportion(self, bandwidth: int) -> float:
        """Measures how many entries are close to the main diagonal.

        Args:
            bandwidth: The largest distance that counts.

        Returns:
            The fraction of the entries with ``|row - col| <= bandwidth``.
        """
        return band.count_entries_within(self.storage.pattern, bandwidth) / max(self.nnz(), 1)

    def is_quadratic(self) -> bool:
        """Returns whether the matrix is square."""
        return self.sparse_size(0) == self.sparse_size(1)

    def is_symmetric(self) -> bool:
        """Returns whether the entries, and the values if there are any, equal those of the transpose."""
        return symmetry.is_symmetric(*self.storage.matrix())

    def is_coalesced(self) -> bool:
        """Returns whether there are no duplicate entries."""
        return self.storage.is_coalesced()

    # Values

    def has_value(self) -> bool:
        """Returns whether the matrix has values. Without them every entry counts as 1."""
        return self.storage.has_value()

    def set_value(self, value: Tensor | None, layout: str | None = None) -> SparseTensor:
        """Replaces the values.

        Args:
            value: Shape ``(nnz, ...)``, or None for a matrix without values. It is shared, not copied.
            layout: The order in which the entries are listed: ``"csc"``, or None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A matrix that shares this one's pattern and caches.
        """
        return self._wrap_storage(self.storage.set_value(value, layout))

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> SparseTensor:
        """In-place version of :meth:`set_value`. The previous value tensor is not modified.

        Args:
            value, layout: As for :meth:`set_value`.

        Returns:
            This matrix.
        """
        self.storage.set_value_(value, layout)
        return self

    def fill_value(self, fill_value: complex, dtype: torch.dtype | None = None) -> SparseTensor:
        """Replaces the values by a constant.

        Args:
            fill_value: The value of every entry.
            dtype: By default inferred from ``fill_value``.

        Returns:
            A matrix with the same pattern and values of shape ``(nnz,)``.
        """
        return self.set_value(torch.full((self.nnz(),), fill_value, dtype=dtype, device=self.device()))

    def fill_value_(self, fill_value: complex, dtype: torch.dtype | None = None) -> SparseTensor:
        """In-place version of :meth:`fill_value`. The previous value tensor is not modified.

        Args:
            fill_value, dtype: As for :meth:`fill_value`.

        Returns:
            This matrix.
        """
        return self.set_value_(self.fill_value(fill_value, dtype).storage.read_value())

    def dtype(self) -> torch.dtype:
        """Returns the dtype of the values, or torch's default for a matrix without values."""
        source = self.storage._source
        return torch.get_default_dtype() if source is None else source.dtype

    def is_floating_point(self) -> bool:
        """Returns whether ``dtype()`` is a floating-point type."""
        return self.dtype().is_floating_point

    def requires_grad(self) -> bool:
        """Returns whether the values require grad."""
        return self.storage.requires_grad()

    def requires_grad_(self, requires_grad: bool = True, dtype: torch.dtype | None = None) -> SparseTensor:
        """Sets whether the values require grad. Their gradient accumulates in ``storage.value().grad``.

        Args:
            requires_grad: The new setting.
            dtype: The dtype of the ones that a matrix without values gets first.

        Returns:
            This matrix.
        """
        self.storage.set_requires_grad(requires_grad, dtype)
        return self

    def detach(self) -> SparseTensor:
        """Returns a matrix that shares the values but not their gradient."""
        return self._wrap_storage(self.storage.detach())

    def detach_(self) -> SparseTensor:
        """Detaches the values and returns this matrix. The tensor that it was built from still requires grad."""
        if self.requires_grad():
            self.storage._assign(self.storage.detach())
        return self

    # Conversion

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns ``(row, col, value)``: new int64 tensors of shape ``(nnz,)``, and ``storage.value()``."""
        return self.storage.row(), self.storage.col(), self.storage.value()

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns ``(rowptr, col, value)``, of shapes ``(rows + 1,)`` and ``(nnz,)``, and ``storage.value()``."""
        return self.storage.rowptr(), self.storage.col(), self.storage.value()

    def csc(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns ``(colptr, row, value)`` in CSC order, as new tensors. ``colptr`` has shape ``(columns + 1,)``."""
        pattern, value = self.storage.transposed().matrix()
        return pattern.rowptr.clone(), pattern.col.long(), value

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a dense tensor. Duplicates are summed.

        Args:
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()``.
        """
        return dense.to_dense(*self.storage.matrix(), dtype or self.dtype())

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a torch COO tensor.

        Args:
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()`` in layout ``torch.sparse_coo``.
        """
        return torch_layouts.to_torch(*self.storage.matrix(), torch.sparse_coo, dtype)

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a torch CSR tensor. Duplicates are summed.

        Args:
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()`` in layout ``torch.sparse_csr``.
        """
        return torch_layouts.to_torch(*self.storage.matrix(), torch.sparse_csr, dtype)

    def to_torch_sparse_csc_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a torch CSC tensor. Duplicates are summed.

        Args:
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()`` in layout ``torch.sparse_csc``.
        """
        return torch_layouts.to_torch(*self.storage.matrix(), torch.sparse_csc, dtype)

    def to_torch_sparse_bsr_tensor(self, blocksize: Blocksize, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a torch BSR tensor. Each block that contains an entry is padded with zeros.

        Args:
            blocksize: One integer or ``(height, width)``, which must divide the matrix's shape.
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()`` in layout ``torch.sparse_bsr``.

        >>> SparseTensor.eye(4).to_torch_sparse_bsr_tensor(2).values().shape
        torch.Size([2, 2, 2])
        """
        return torch_layouts.to_torch(*self.storage.matrix(), torch.sparse_bsr, dtype, blocksize)

    def to_torch_sparse_bsc_tensor(self, blocksize: Blocksize, dtype: torch.dtype | None = None) -> Tensor:
        """Converts to a torch BSC tensor. Each block that contains an entry is padded with zeros.

        Args:
            blocksize: One integer or ``(height, width)``, which must divide the matrix's shape.
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.

        Returns:
            A tensor of shape ``sizes()`` in layout ``torch.sparse_bsc``.
        """
        return torch_layouts.to_torch(*self.storage.matrix(), torch.sparse_bsc, dtype, blocksize)

    def to_scipy(
        self, layout: str | None = None, dtype: torch.dtype | None = None, blocksize: Blocksize | None = None
    ) -> Any:
        """Copies the matrix to SciPy. Half-precision values become float32.

        Args:
            layout: ``"coo"`` (the default), ``"csr"``, ``"csc"`` or ``"bsr"``.
            dtype: The dtype of the values; by default their current one, or torch's default for a matrix without
                values.
            blocksize: For ``"bsr"``: one integer or ``(height, width)``.

        Returns:
            A SciPy sparse matrix of shape ``(rows, columns)``.

        >>> SparseTensor.eye(2).to_scipy("csr").indptr.tolist()
        [0, 1, 2]
        """
        return scipy_sparse.to_scipy(*self.storage.matrix(), layout, dtype, blocksize)

    # Structure

    def t(self) -> SparseTensor:
        """Returns the transpose, of shape ``(columns, rows, ...)``. It shares learned values, and copies others."""
        return self._wrap_storage(self.storage.transposed())

    def coalesce(self, reduce: str = "sum") -> SparseTensor:
        """Merges duplicate entries. A matrix without values remains without them.

        Args:
            reduce: How duplicates are merged: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        Returns:
            A matrix of the same shape without duplicates.
        """
        return self._wrap_storage(self.storage.coalesce(reduce))

    def to_symmetric(self, reduce: str = "sum") -> SparseTensor:
        """Merges the entries of the matrix and of its transpose. A sum therefore doubles the diagonal.

        Args:
            reduce: How duplicates are merged: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        Returns:
            A coalesced square matrix of size ``max(rows, columns)``.

        >>> SparseTensor.from_dense(torch.tensor([[1, 2], [0, 3]])).to_symmetric("max").to_dense().tolist()
        [[1, 2], [2, 3]]
        """
        return self._of(*symmetry.to_symmetric(*self.storage.matrix(), reduce))

    def sparse_resize(self, sparse_sizes: Sequence[int]) -> SparseTensor:
        """Appends empty rows and columns, or removes empty trailing ones.

        Args:
            sparse_sizes: The new ``(rows, columns)``.

        Returns:
            A matrix that shares the values.
        """
        return self._wrap_storage(self.storage.sparse_resize(sparse_sizes))

    def sparse_reshape(self, num_rows: int, num_cols: int) -> SparseTensor:
        """Reshapes the two sparse dimensions in row-major order, as ``Tensor.reshape`` does.

        Args:
            num_rows, num_cols: The new sizes. One may be -1.

        Returns:
            A matrix that shares the values.
        """
        return self._wrap_storage(self.storage.sparse_reshape(num_rows, num_cols))

    def reverse_cuthill_mckee(self, is_symmetric: bool | None = None) -> tuple[SparseTensor, Tensor]:
        """Reorders the nodes to reduce the bandwidth, with SciPy's algorithm.

        Args:
            is_symmetric: Whether the matrix is symmetric; None tests it.

        Returns:
            The symmetrized and permuted matrix, and the permutation, of shape ``(rows,)``.
        """
        is_symmetric = self.is_symmetric() if is_symmetric is None else is_symmetric
        symmetric = self if is_symmetric else self.to_symmetric()
        order = band.reverse_cuthill_mckee(symmetric.storage.pattern)
        return symmetric.permute(order), order

    # Selection

    def __getitem__(self, index: Any) -> SparseTensor:
        """Selects rows, columns and parts of the values. Each item applies to its own dimension.

        Args:
            index: For each dimension an integer, a slice, an ellipsis, or a list, array or tensor of integers or
                booleans.

        Returns:
            A matrix with the same number of dimensions. A range of rows shares the values.

        >>> SparseTensor.from_dense(torch.tensor([[1, 2], [0, 3]]))[[1, 0], -1].to_dense().tolist()
        [[3], [2]]
        """
        storage = self.storage.copy()
        for operation, dim, arguments in parse_subscript(index, self.sizes(), self.device()):
            storage = storage.select(operation, dim, *arguments)
        return self._wrap_storage(storage)

    def narrow(self, dim: int, start: int, length: int) -> SparseTensor:
        """Selects a range along one dimension.

        Args:
            dim: 0 for rows, 1 for columns, or a dimension of the values from 2 on.
            start: The first index. A negative one counts from the end.
            length: The number of indices.

        Returns:
            A matrix with size ``length`` along ``dim``. A range of rows shares the values.
        """
        return self._wrap_storage(self.storage.select(select.narrow, dim, start, length))

    def __narrow_diag__(self, start: Sequence[int], length: Sequence[int]) -> SparseTensor:
        """Selects one block of a block-diagonal matrix.

        Args:
            start: The block's first row and column.
            length: Its numbers of rows and columns.

        Returns:
            A matrix of shape ``length``.
        """
        return self.narrow(0, start[0], length[0]).narrow(1, start[1], length[1])

    def select(self, dim: int, idx: int) -> SparseTensor:
        """Selects one index along a dimension.

        Args:
            dim: 0 for rows, 1 for columns, or a dimension of the values from 2 on.
            idx: The index.

        Returns:
            ``narrow(dim, idx, 1)``.
        """
        return self.narrow(dim, idx, 1)

    def index_select(self, dim: int, idx: Tensor) -> SparseTensor:
        """Selects rows, columns or parts of the values by index.

        Args:
            dim: 0 for rows, 1 for columns, or a dimension of the values from 2 on.
            idx: Shape ``(K,)``. Indices may repeat, and negative ones count from the end.

        Returns:
            A matrix with size ``K`` along ``dim``.
        """
        return self._wrap_storage(self.storage.select(select.index_select, dim, idx))

    def masked_select(self, dim: int, mask: Tensor) -> SparseTensor:
        """Selects rows, columns or parts of the values by a mask.

        Args:
            dim: 0 for rows, 1 for columns, or a dimension of the values from 2 on.
            mask: Boolean, of shape ``(size(dim),)``.

        Returns:
            A matrix with size ``mask.sum()`` along ``dim``.
        """
        return self._wrap_storage(self.storage.select(select.masked_select, dim, mask))

    def index_select_nnz(self, idx: Tensor, layout: str | None = None) -> SparseTensor:
        """Selects entries by their position.

        Args:
            idx: Shape ``(K,)``.
            layout: The order in which the entries are listed: ``"csc"``, or None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A matrix of the same shape with ``K`` entries.
        """
        return self._of(*select.index_select_entries(*self.storage.matrix(), idx, layout))

    def masked_select_nnz(self, mask: Tensor, layout: str | None = None) -> SparseTensor:
        """Selects entries by a mask.

        Args:
            mask: Boolean, of shape ``(nnz,)``.
            layout: The order in which the entries are listed: ``"csc"``, or None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A matrix of the same shape with ``mask.sum()`` entries.
        """
        return self._of(*select.masked_select_entries(*self.storage.matrix(), mask, layout))

    def permute(self, perm: Tensor) -> SparseTensor:
        """Renumbers the nodes of a square matrix: node ``perm[i]`` becomes node ``i``.

        Args:
            perm: Shape ``(K,)``.

        Returns:
            ``self[perm, perm]``, of shape ``(K, K)``.
        """
        return self._of(*select.permute(*self.storage.matrix(), perm))

    # Sampling

    def sample(self, num_neighbors: int, subset: Tensor | None = None) -> Tensor:
        """Draws columns from rows, uniformly and with replacement.

        Args:
            num_neighbors: The number of draws from each row.
            subset: The rows, of shape ``(K,)``; by default all.

        Returns:
            Column indices of shape ``(K, num_neighbors)``. An empty row of a square matrix gives its own index.
        """
        return sample.sample_columns(self.storage.pattern, num_neighbors, subset)

    def sample_adj(self, subset: Tensor, num_neighbors: int, replace: bool = False) -> tuple[SparseTensor, Tensor]:
        """Samples the entries of some rows, and renumbers their columns.

        Args:
            subset: The rows, of shape ``(K,)``.
            num_neighbors: The maximum number of entries for each row, or -1 for all.
            replace: Whether to sample with replacement.

        Returns:
            A matrix of shape ``(K, N)``, and the original node of each column, of shape ``(N,)``, starting with
            ``subset``.

        >>> block, nodes = SparseTensor.from_dense(torch.eye(4).roll(1, 1)).sample_adj(torch.tensor([3, 1]), 5)
        >>> block.sparse_sizes(), nodes.tolist()
        ((2, 4), [3, 1, 0, 2])
        """
        pattern, entry_ids, nodes = sample.sample_rows(self.storage.pattern, subset, num_neighbors, replace)
        return self._of(pattern, self.storage.values_at(entry_ids)), nodes

    def random_walk(self, start: Tensor, walk_length: int) -> Tensor:
        """Samples uniform random walks. Each step goes from a row to one of its columns, ignoring the values.

        Args:
            start: The first nodes, of shape ``(K,)``.
            walk_length: The number of steps.

        Returns:
            Nodes of shape ``(K, walk_length + 1)``.
        """
        return sample.random_walks(self.storage.pattern, start, walk_length)

    def saint_subgraph(self, node_idx: Tensor) -> tuple[SparseTensor, Tensor]:
        """Extracts the subgraph that some nodes induce.

        Args:
            node_idx: The nodes, of shape ``(K,)``, in their new order.

        Returns:
            A matrix of shape ``(K, K)``, and the position of each of its entries in this matrix.
        """
        pattern, entry_ids = sample.extract_subgraph(self.storage.pattern, node_idx)
        return self._of(pattern, self.storage.values_at(entry_ids)), entry_ids

    # Diagonals

    def get_diag(self) -> Tensor:
        """Returns the main diagonal as a dense tensor of shape ``(min(rows, columns), ...)``."""
        return diagonal.get_diagonal(*self.storage.matrix())

    def remove_diag(self, k: int = 0) -> SparseTensor:
        """Removes the entries on a diagonal.

        Args:
            k: The diagonal, on which ``col - row == k``.

        Returns:
            A matrix of the same shape.
        """
        return self._of(*diagonal.remove_diagonal(*self.storage.matrix(), k))

    def set_diag(self, values: Tensor | None = None, k: int = 0) -> SparseTensor:
        """Replaces a diagonal.

        Args:
            values: Shape ``(diagonal length, ...)``; by default ones.
            k: The diagonal, on which ``col - row == k``.

        Returns:
            A matrix of the same shape with one entry at each position of the diagonal.
        """
        return self._of(*diagonal.set_diagonal(*self.storage.matrix(), values, k))

    def fill_diag(self, fill_value: complex, k: int = 0) -> SparseTensor:
        """Replaces a diagonal by a constant.

        Args:
            fill_value: The value of each diagonal entry.
            k: The diagonal, on which ``col - row == k``.

        Returns:
            As for :meth:`set_diag`. A matrix without values gets them unless ``fill_value`` is 1.

        >>> SparseTensor.from_dense(torch.ones(2, 2), has_value=False).fill_diag(2.0).to_dense().tolist()
        [[2.0, 1.0], [1.0, 2.0]]
        """
        return self._of(*diagonal.set_diagonal(*self.storage.matrix(), fill_value, k))

    # Element-wise functions that map 0 to 0

    neg = _create_entrywise_method(torch.neg)
    abs = _create_entrywise_method(torch.abs)
    sgn = _create_entrywise_method(torch.sgn)
    sign = _create_entrywise_method(torch.sign)
    signbit = _create_entrywise_method(torch.signbit)
    angle = _create_entrywise_method(torch.angle)
    conj = _create_entrywise_method(torch.conj)
    real = _create_entrywise_method(torch.real)
    imag = _create_entrywise_method(torch.imag)
    sqrt = _create_entrywise_method(torch.sqrt)
    square = _create_entrywise_method(torch.square)
    expm1 = _create_entrywise_method(torch.expm1)
    log1p = _create_entrywise_method(torch.log1p)
    relu = _create_entrywise_method(torch.relu)
    erf = _create_entrywise_method(torch.erf)
    erfinv = _create_entrywise_method(torch.erfinv)
    sin = _create_entrywise_method(torch.sin)
    tan = _create_entrywise_method(torch.tan)
    asin = _create_entrywise_method(torch.asin)
    atan = _create_entrywise_method(torch.atan)
    sinh = _create_entrywise_method(torch.sinh)
    tanh = _create_entrywise_method(torch.tanh)
    asinh = _create_entrywise_method(torch.asinh)
    atanh = _create_entrywise_method(torch.atanh)
    deg2rad = _create_entrywise_method(torch.deg2rad)
    rad2deg = _create_entrywise_method(torch.rad2deg)
    ceil = _create_entrywise_method(torch.ceil)
    floor = _create_entrywise_method(torch.floor)
    round = _create_entrywise_method(torch.round)
    trunc = _create_entrywise_method(torch.trunc)
    frac = _create_entrywise_method(torch.frac)
    isnan = _create_entrywise_method(torch.isnan)
    isinf = _create_entrywise_method(torch.isinf)
    isposinf = _create_entrywise_method(torch.isposinf)
    isneginf = _create_entrywise_method(torch.isneginf)
    nan_to_num = _create_entrywise_method(torch.nan_to_num)
    __abs__ = abs

    # Arithmetic

    def _combine_dense(self, other: Dense, operation: Operation) -> SparseTensor:
        pattern, value = self.storage.matrix()
        return self._of(
            pattern, combine_values(pattern, value, broadcast_operand(pattern, other, operation), operation)
        )

    def _combine_dense_(self, other: Dense, operation: Operation) -> SparseTensor:
        self.storage.combine_(broadcast_operand(self.storage.pattern, other, operation), operation)
        return self

    def _combine_entries(self, other: Dense, layout: str | None, operation: Operation) -> SparseTensor:
        pattern, value = self.storage.matrix()
        operand = build_entry_operand(pattern, 1 if value is None else value.dim(), other, layout)
        return self._of(pattern, combine_values(pattern, value, operand, operation))

    def _combine_entries_(self, other: Dense, layout: str | None, operation: Operation) -> SparseTensor:
        self.storage.combine_(build_entry_operand(self.storage.pattern, self.dim() - 1, other, layout), operation)
        return self

    def add(self, other: SparseTensor | Dense) -> SparseTensor:
        """Adds a sparse matrix, or adds a dense operand to the stored entries only.

        Args:
            other: A sparse matrix, a number, or a tensor of shape ``(rows, 1, ...)`` or ``(1, columns, ...)``.

        Returns:
            For a sparse operand, a coalesced matrix on the union of the patterns; otherwise one on this pattern.

        >>> (SparseTensor.eye(2) + torch.tensor([[10.0, 20.0]])).to_dense().tolist()
        [[11.0, 0.0], [0.0, 21.0]]
        """
        if isinstance(other, SparseTensor):
            return self._of(*combine.add(*self.storage.matrix(), *other.storage.matrix()))
        return self._combine_dense(other, ADD)

    def sub(self, other: SparseTensor | Dense) -> SparseTensor:
        """Subtracts. Entries that cancel remain as stored zeros.

        Args:
            other: As for :meth:`add`.

        Returns:
            As for :meth:`add`, but always with values.
        """
        if isinstance(other, SparseTensor):
            return self._of(*combine.subtract(*self.storage.matrix(), *other.storage.matrix()))
        return self._combine_dense(other, SUBTRACT)

    def mul(self, other: SparseTensor | Dense) -> SparseTensor:
        """Multiplies element-wise.

        Args:
            other: A sparse matrix, a number, or a tensor of shape ``(rows, 1, ...)``, ``(1, columns, ...)`` or ``(rows,
                columns, ...)``.

        Returns:
            For a sparse operand, a coalesced matrix on the intersection of the patterns; otherwise one on this pattern.

        >>> (torch.tensor([[2.0], [3.0]]) * SparseTensor.eye(2)).to_dense().tolist()
        [[2.0, 0.0], [0.0, 3.0]]
        """
        if isinstance(other, SparseTensor):
            return self._of(*combine.multiply(*self.storage.matrix(), *other.storage.matrix()))
        return self._combine_dense(other, MULTIPLY)

    def div(self, other: Dense) -> SparseTensor:
        """Divides the stored entries.

        Args:
            other: A number or a dense tensor, as for :meth:`mul`.

        Returns:
            A matrix on this pattern.
        """
        return self._combine_dense(other, DIVIDE)

    def add_(self, other: Dense) -> SparseTensor:
        """In-place version of :meth:`add`. It writes to the tensor that holds the values.

        Args:
            other: As for :meth:`add`, but dense.

        Returns:
            This matrix.
        """
        return self._combine_dense_(other, ADD)

    def sub_(self, other: Dense) -> SparseTensor:
        """In-place version of :meth:`sub`. It writes to the tensor that holds the values.

        Args:
            other: As for :meth:`sub`, but dense.

        Returns:
            This matrix.
        """
        return self._combine_dense_(other, SUBTRACT)

    def mul_(self, other: Dense) -> SparseTensor:
        """In-place version of :meth:`mul`. It writes to the tensor that holds the values.

        Args:
            other: As for :meth:`mul`, but dense.

        Returns:
            This matrix.
        """
        return self._combine_dense_(other, MULTIPLY)

    def div_(self, other: Dense) -> SparseTensor:
        """In-place version of :meth:`div`. It writes to the tensor that holds the values.

        Args:
            other: As for :meth:`div`.

        Returns:
            This matrix.
        """
        return self._combine_dense_(other, DIVIDE)

    def add_nnz(self, other: Dense, layout: str | None = None) -> SparseTensor:
        """Adds a term to each entry's value.

        Args:
            other: A number, or a tensor that broadcasts to ``(nnz, ...)``.
            layout: The order in which the entries are listed: ``"csc"``, or None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A matrix on this pattern.
        """
        return self._combine_entries(other, layout, ADD)

    def mul_nnz(self, other: Dense, layout: str | None = None) -> SparseTensor:
        """Multiplies each entry's value by a factor.

        Args:
            other: A number, or a tensor that broadcasts to ``(nnz, ...)``.
            layout: The order in which the entries are listed: ``"csc"``, or None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A matrix on this pattern.
        """
        return self._combine_entries(other, layout, MULTIPLY)

    def add_nnz_(self, other: Dense, layout: str | None = None) -> SparseTensor:
        """In-place version of :meth:`add_nnz`. It writes to the tensor that holds the values.

        Args:
            other, layout: As for :meth:`add_nnz`.

        Returns:
            This matrix.
        """
        return self._combine_entries_(other, layout, ADD)

    def mul_nnz_(self, other: Dense, layout: str | None = None) -> SparseTensor:
        """In-place version of :meth:`mul_nnz`. It writes to the tensor that holds the values.

        Args:
            other, layout: As for :meth:`mul_nnz`.

        Returns:
            This matrix.
        """
        return self._combine_entries_(other, layout, MULTIPLY)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __neg__, __itruediv__ = sub, div, neg, div_

    def __rsub__(self, other: Dense) -> SparseTensor:
        return self.neg().add(other)

    # A sparse operand changes the pattern, so `a += b` binds a new matrix.

    def __iadd__(self, other: SparseTensor | Dense) -> SparseTensor:  # type: ignore[misc]
        return self.add(other) if isinstance(other, SparseTensor) else self.add_(other)

    def __isub__(self, other: SparseTensor | Dense) -> SparseTensor:  # type: ignore[misc]
        return self.sub(other) if isinstance(other, SparseTensor) else self.sub_(other)

    def __imul__(self, other: SparseTensor | Dense) -> SparseTensor:  # type: ignore[misc]
        return self.mul(other) if isinstance(other, SparseTensor) else self.mul_(other)

    # Reductions

    def sum(self, dim: int | None = None) -> Tensor:
        """Computes the sum of the stored entries.

        Args:
            dim: None for all entries, 0 for each column, 1 for each row, or a dimension of the values.

        Returns:
            A dense tensor: a scalar, ``(columns, ...)``, ``(rows, ...)``, or the values without dimension ``dim``.

        >>> SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 3.0]])).sum(dim=0)
        tensor([1., 5.])
        """
        return reduce_entries(*self.storage.matrix(), dim, "sum")

    def mean(self, dim: int | None = None) -> Tensor:
        """Computes the mean of the stored entries. An empty row or column gives 0.

        Args:
            dim: None for all entries, 0 for each column, 1 for each row, or a dimension of the values.

        Returns:
            A dense tensor: a scalar, ``(columns, ...)``, ``(rows, ...)``, or the values without dimension ``dim``.
        """
        return reduce_entries(*self.storage.matrix(), dim, "mean")

    def min(self, dim: int | None = None) -> Tensor:
        """Computes the minimum of the stored entries. An empty row or column gives 0.

        Args:
            dim: None for all entries, 0 for each column, 1 for each row, or a dimension of the values.

        Returns:
            A dense tensor: a scalar, ``(columns, ...)``, ``(rows, ...)``, or the values without dimension ``dim``.
        """
        return reduce_entries(*self.storage.matrix(), dim, "min")

    def max(self, dim: int | None = None) -> Tensor:
        """Computes the maximum of the stored entries. An empty row or column gives 0.

        Args:
            dim: None for all entries, 0 for each column, 1 for each row, or a dimension of the values.

        Returns:
            A dense tensor: a scalar, ``(columns, ...)``, ``(rows, ...)``, or the values without dimension ``dim``.
        """
        return reduce_entries(*self.storage.matrix(), dim, "max")

    # Products

    def fill_cache_(self) -> SparseTensor:
        """Builds the transpose now, plans for repeated products, and returns this matrix."""
        self.storage.fill_cache_()
        return self

    def clear_cache_(self) -> SparseTensor:
        """Drops the caches and returns this matrix. Other matrices on the same pattern keep theirs."""
        self.storage.clear_cache_()
        return self

    def optimize(self) -> SparseTensor:
        """Prepares the matrix for many products: calls :meth:`fill_cache_`, and copies values that are not learned.

        Nothing else can modify that copy, so its transpose and its GCN normalization are computed only once.

        Returns:
            A matrix on the same pattern. If the values were copied, ``storage.value()`` also returns a copy.
        """
        return self._wrap_storage(self.storage.fill_cache_().with_fixed_values())

    @overload
    def matmul(self, other: Tensor, reduce: str = "sum", *, per_head: bool = False) -> Tensor: ...
    @overload
    def matmul(self, other: SparseTensor, reduce: str = "sum", *, mask: SparseTensor | None = None) -> SparseTensor: ...

    def matmul(
        self,
        other: Tensor | SparseTensor,
        reduce: str = "sum",
        *,
        mask: SparseTensor | None = None,
        per_head: bool = False,
    ) -> Tensor | SparseTensor:
        """Multiplies this ``(M, N)`` matrix by a dense or sparse operand.

        Args:
            other: Dense of shape ``(N,)`` or ``(..., N, F)``, or sparse of shape ``(N, K)``.
            reduce, mask, per_head: As for :func:`gnnsparse.matmul`.

        Returns:
            A tensor of shape ``(M,)`` or ``(..., M, F)``, or a sparse matrix of shape ``(M, K)``.
        """
        storage = self.storage
        if getattr(other, "layout", None) is torch.strided or not is_sparse(other):
            if mask is not None:
                raise TypeError("a mask needs two sparse operands; for two dense ones use sddmm")
            if per_head:
                return spmm_per_head(storage.pattern, storage.read_value(), other, reduce)  # type: ignore[arg-type]
            return spmm(storage.pattern, storage.weights(), other, reduce)  # type: ignore[arg-type]
        if per_head:
            raise TypeError("per_head needs a dense operand of shape (columns, heads, features); got a sparse one")
        if reduce not in ("sum", "add"):
            raise ValueError(f"the product of two sparse matrices only has the reduction sum; got {reduce!r}")
        mask_pattern = None if mask is None else as_sparse("mask", mask).storage.pattern
        right = as_sparse("other", other).storage
        return self._of(*spspmm(storage.pattern, storage.read_value(), right.pattern, right.read_value(), mask_pattern))

    __matmul__ = spmm = spspmm = matmul

    def __rmatmul__(self, other: Tensor) -> Tensor | SparseTensor:
        if is_sparse(other):
            return as_sparse("the left operand", other).matmul(self)
        return dense_times_sparse(other, self.storage.pattern, self.storage.weights())

    # Python protocols

    def __eq__(self, other: object) -> bool:
        """Compares two matrices. As for tensors, the hash depends only on identity.

        Args:
            other: Any object.

        Returns:
            Whether both store the same entries and values.
        """
        if not isinstance(other, SparseTensor):
            return False
        (pattern, value), (other_pattern, other_value) = self.storage.matrix(), other.storage.matrix()
        if not have_same_entries(pattern, other_pattern):
            return False
        return value is other_value if value is None or other_value is None else torch.equal(value, other_value)

    __hash__ = object.__hash__
    __copy__ = copy

    def __repr__(self) -> str:
        storage = self.storage
        return format_matrix(storage.pattern, storage._source, storage.requires_grad(), storage.values_at)

    def __getstate__(self) -> dict[str, Any]:
        return self.storage.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.storage = SparseStorage.__new__(SparseStorage)
        self.storage.__setstate__(state)

    # Devices and dtypes. They come last, since their names shadow `bool`, `int` and `float` in annotations.

    def device(self) -> torch.device:
        """Returns the device of the indices and values."""
        return self.storage.pattern.device

    def is_cuda(self) -> bool:
        """Returns whether the matrix is on a CUDA device."""
        return self.device().type == "cuda"

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """Converts the device, or the dtype of the values.

        Args:
            *args, **kwargs: The arguments of ``Tensor.to``.

        Returns:
            This matrix if nothing changes, and otherwise a converted copy.
        """
        storage = self.storage.to(*args, **kwargs)
        return self if storage is self.storage else self._wrap_storage(storage)

    def cpu(self) -> SparseTensor:
        """Returns ``to("cpu")``."""
        return self.to("cpu")

    def cuda(self, device: int | str | torch.device | None = None, non_blocking: bool = False) -> SparseTensor:
        """Moves the matrix to a CUDA device.

        Args:
            device: By default the current CUDA device.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def to_device(self, device: torch.device | str, non_blocking: bool = False) -> SparseTensor:
        """Moves the matrix to a device.

        Args:
            device: The target device.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to(device=device, non_blocking=non_blocking)

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> SparseTensor:
        """Moves the matrix to the device of a tensor.

        Args:
            tensor: A tensor on the target device.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to_device(tensor.device, non_blocking)

    def pin_memory(self) -> SparseTensor:
        """Returns a copy in page-locked host memory."""
        return self._wrap_storage(self.storage.pin_memory())

    def is_pinned(self) -> bool:
        """Returns whether all arrays are in page-locked host memory."""
        return self.storage.is_pinned()

    def share_memory_(self) -> SparseTensor:
        """Moves the arrays to shared memory, and returns this matrix."""
        self.storage.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Returns whether all arrays are in shared memory."""
        return self.storage.is_shared()

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> SparseTensor:
        """Converts the values to the dtype of a tensor.

        Args:
            tensor: A tensor of the target dtype.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.type(tensor.dtype, non_blocking)

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> SparseTensor:
        """Converts the dtype of the values.

        Args:
            dtype: The target dtype.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to(dtype=dtype, non_blocking=non_blocking)

    def bfloat16(self) -> SparseTensor:
        """Returns ``to(torch.bfloat16)``."""
        return self.to(torch.bfloat16)

    def half(self) -> SparseTensor:
        """Returns ``to(torch.float16)``."""
        return self.to(torch.float16)

    def float(self) -> SparseTensor:
        """Returns ``to(torch.float32)``."""
        return self.to(torch.float32)

    def double(self) -> SparseTensor:
        """Returns ``to(torch.float64)``."""
        return self.to(torch.float64)

    def bool(self) -> SparseTensor:
        """Returns ``to(torch.bool)``."""
        return self.to(torch.bool)

    def byte(self) -> SparseTensor:
        """Returns ``to(torch.uint8)``."""
        return self.to(torch.uint8)

    def char(self) -> SparseTensor:
        """Returns ``to(torch.int8)``."""
        return self.to(torch.int8)

    def short(self) -> SparseTensor:
        """Returns ``to(torch.int16)``."""
        return self.to(torch.int16)

    def int(self) -> SparseTensor:
        """Returns ``to(torch.int32)``."""
        return self.to(torch.int32)

    def long(self) -> SparseTensor:
        """Returns ``to(torch.int64)``."""
        return self.to(torch.int64)


def is_sparse(operand: object) -> bool:
    return isinstance(operand, SparseTensor) or (
        isinstance(operand, Tensor) and operand.layout in torch_layouts.LAYOUTS
    )


def as_sparse(name: str, matrix: SparseTensor | Tensor) -> SparseTensor:
    """``matrix``, converted if it is one of torch's sparse tensors."""
    if isinstance(matrix, SparseTensor):
        return matrix
    if not is_sparse(matrix):
        actual = matrix.layout if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(
            f"{name} must be a gnnsparse.SparseTensor or a torch BSR, BSC, COO, CSR or CSC tensor; got {actual}"
        )
    return SparseTensor.from_torch_sparse_coo_tensor(matrix)


def validate_sparse(name: str, matrix: SparseTensor) -> SparseTensor:
    if not isinstance(matrix, SparseTensor):
        raise TypeError(f"{name} must be a gnnsparse.SparseTensor; got {type(matrix).__name__}")
    return matrix


torch.serialization.add_safe_globals([SparseTensor])
