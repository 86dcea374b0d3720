"""A pattern with its values."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gnnsparse import serialization
from gnnsparse._torch_compat import FakeTensor, disable_dispatch_modes
from gnnsparse.indexed_values import IndexedValues, find_owner
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.tracing import is_traced, requires_dispatcher
from gnnsparse.ops.elementwise import Operand, Operation, combine_into, combine_values
from gnnsparse.ops.pattern_ops import FixedValues, Weights
from gnnsparse.ops.reduce import get_column_counts
from gnnsparse.ops.segments import gather_rows, get_entry_rows
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, check_entry_values, get_values_or_ones, is_csc_layout, validate_dim
from gnnsparse.structure.build import Sizes, build_pattern, check_device
from gnnsparse.structure.coalesce import coalesce, get_coalesced_pattern
from gnnsparse.structure.reshape import reshape, resize
from gnnsparse.structure.select import get_csc_positions, get_entry_ids, narrow
from gnnsparse.value_mirror import exposed_mirrors, flush_writes, refresh_mirrors

CACHED_KEYS = ("rowcount", "colptr", "colcount", "csr2csc", "csc2csr")


class SparseStorage:
    """The arrays of a :class:`SparseTensor`. Indices are returned as new int64 tensors, sorted by row, then column.

    Args:
        row, rowptr, col, value, sparse_sizes, is_sorted, trust_data: As for :class:`SparseTensor`.
        rowcount, colptr, colcount, csr2csc, csc2csr: Accepted for compatibility with torch_sparse and ignored,
            because they are computed from the indices.

    >>> SparseStorage(row=torch.tensor([1, 0, 0]), col=torch.tensor([0, 1, 0])).csr2csc()
    tensor([0, 2, 1])
    """

    __slots__ = ("_fixed", "_indexed", "_source", "pattern")

    allows_trust_data: ClassVar[bool] = True  # `dropin.install()` clears it

    pattern: Pattern
    _source: Tensor | None  # the tensor that holds the values; it is read at each use
    _indexed: IndexedValues | None  # set unless `_source` lists exactly the entries, in their order
    _fixed: FixedValues | None  # set if `_source` is a private copy

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes = None,
        rowcount: Tensor | None = None,
        colptr: Tensor | None = None,
        colcount: Tensor | None = None,
        csr2csc: Tensor | None = None,
        csc2csr: Tensor | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        pattern, order = build_pattern(row, rowptr, col, sparse_sizes, is_sorted, trust_data and self.allows_trust_data)
        self._initialize(pattern, value, order)

    @classmethod
    def from_pattern(cls, pattern: Pattern, value: Tensor | None, order: Tensor | None = None) -> "SparseStorage":
        """``pattern`` with the values ``value[order]``, gathered now, for a ``value`` that will not change."""
        if value is not None:
            check_entry_values(value, pattern)
            value = value if order is None else value.index_select(0, order)
        storage = cls.__new__(cls)
        storage.pattern, storage._source, storage._indexed, storage._fixed = pattern, value, None, None
        return storage

    @classmethod
    def from_shared_values(cls, pattern: Pattern, value: Tensor | None, order: Tensor | None = None) -> "SparseStorage":
        """``pattern`` with the values ``value[order]``, read at each use, for a ``value`` that a user holds."""
        storage = cls.__new__(cls)
        storage._initialize(pattern, value, order)
        return storage

    @classmethod
    def _from_indexed(cls, pattern: Pattern, indexed: IndexedValues) -> "SparseStorage":
        storage = cls.__new__(cls)
        storage.pattern, storage._source, storage._indexed, storage._fixed = pattern, indexed.source, indexed, None
        return storage

    def _initialize(self, pattern: Pattern, value: Tensor | None, order: Tensor | None) -> None:
        indexed = None
        if value is not None:
            check_entry_values(value, pattern)
            if (owner := find_owner(value)) is not None:
                indexed = owner if order is None else owner.select(order)
                value = indexed.source
            elif order is not None and value.stride(0) != 0:  # a broadcast value is the same in every order
                indexed = IndexedValues(value, order)
        self.pattern, self._source, self._indexed, self._fixed = pattern, value, indexed, None

    def _assign(self, other: "SparseStorage") -> "SparseStorage":
        self.pattern, self._source = other.pattern, other._source
        self._indexed, self._fixed = other._indexed, other._fixed
        return self

    @classmethod
    def empty(cls) -> "SparseStorage":
        """Returns the storage of a ``(0, 0)`` matrix without values."""
        index = torch.empty(0, dtype=torch.int64)
        return cls(index, None, index)

    # Indices

    def row(self) -> Tensor:
        """Returns each entry's row, of shape ``(nnz,)``."""
        return get_entry_rows(self.pattern).long()

    def rowptr(self) -> Tensor:
        """Returns the CSR row pointers, of shape ``(rows + 1,)``."""
        return self.pattern.rowptr.clone()

    def col(self) -> Tensor:
        """Returns each entry's column, of shape ``(nnz,)``."""
        return self.pattern.col.long()

    def colptr(self) -> Tensor:
        """Returns the CSC column pointers, of shape ``(columns + 1,)``."""
        return self.pattern.transposed().rowptr.clone()

    def rowcount(self) -> Tensor:
        """Returns the number of entries in each row, of shape ``(rows,)``."""
        return self.pattern.rowcount()

    def colcount(self) -> Tensor:
        """Returns the number of entries in each column, of shape ``(columns,)``."""
        return get_column_counts(self.pattern).clone()

    def csr2csc(self) -> Tensor:
        """Returns the permutation of shape ``(nnz,)`` for which ``value()[csr2csc()]`` is in CSC order."""
        return self.pattern.get_csc_order().to(torch.int64, copy=True)

    def csc2csr(self) -> Tensor:
        """Returns the inverse of ``csr2csc()``."""
        return get_csc_positions(self.pattern).to(torch.int64, copy=True)

    def sparse_sizes(self) -> tuple[int, int]:
        """Returns ``(rows, columns)``."""
        return self.pattern.row_count, self.pattern.column_count

    def sparse_size(self, dim: int) -> int:
        """Returns the number of rows or columns.

        Args:
            dim: 0 for rows, 1 for columns.

        Returns:
            ``sparse_sizes()[dim]``.
        """
        return self.sparse_sizes()[dim]

    # Values

    def has_value(self) -> bool:
        """Returns whether the matrix has values. Without them every entry counts as 1."""
        return self._source is not None

    def value(self) -> Tensor | None:
        """Returns the values in CSR order, of shape ``(nnz, ...)``, or None.

        The tensor receives their gradient, and a write to it changes the matrix and the tensor that the matrix was
        built from. Only after ``optimize()`` is it a copy.

        >>> weight = torch.tensor([-1.0, 2.0])
        >>> storage = SparseStorage(row=torch.tensor([1, 0]), col=torch.tensor([0, 0]), value=weight)
        >>> _ = storage.value().clamp_(min=0)
        >>> storage.value(), weight
        (tensor([2., 0.]), tensor([0., 2.]))
        """
        if self._indexed is not None:
            return self._indexed.expose()
        return self.read_value() if self._fixed is None else self._fixed.value.clone()

    def read_value(self) -> Tensor | None:
        """The values for internal use. The caller must not write to them or keep them in another matrix."""
        if self._indexed is not None:
            return self._indexed.read()
        if not is_dynamo_compiling() and exposed_mirrors and self._source is not None:
            flush_writes(self._source)
        return self._source

    def weights(self) -> Weights:
        """``read_value()`` in the form that the products take."""
        if self._indexed is None and (is_dynamo_compiling() or not exposed_mirrors):
            return self._fixed or self._source
        return self._fixed or self.read_value()

    def values_at(self, entry_ids: Tensor) -> Tensor | None:
        """``value()[entry_ids]``, without reading the other values."""
        if self._indexed is not None:
            return self._indexed.read_at(entry_ids)
        source = self._read_validated()
        return None if source is None else gather_rows(source, entry_ids)

    def matrix(self) -> Matrix:
        """The pattern and the values, as the structural operations take them. A result may share these values."""
        if self._indexed is not None:
            return self.pattern, self._indexed.read(copy=True)
        source = self._read_validated()
        return self.pattern, source if self._fixed is None else self._fixed.value.clone()

    def get_source_and_order(self) -> tuple[Tensor | None, Tensor | None]:
        """``(source, order)`` such that the values are ``source[order]``, or ``source`` if ``order`` is None."""
        indexed = self._indexed
        if indexed is None or not indexed.is_permutation():
            return self.value(), None
        indexed.flush_writes()
        return indexed.source, indexed.index

    def get_leaves(self) -> tuple[Tensor | None, Tensor | None]:
        """``get_source_and_order()`` for a pytree.

        Only learned values have an order leaf, so that one exported program accepts sorted and unsorted matrices.
        """
        indexed = self._indexed
        if indexed is None:
            return self.read_value(), None
        if indexed.is_permutation() and (indexed.source.requires_grad or isinstance(indexed.source, nn.Parameter)):
            return self.get_source_and_order()
        if is_dynamo_compiling() or not is_traced():
            return self.value(), None
        if (tensor := indexed.get_exposed_tensor()) is not None:  # Export identifies a leaf by its id as it traces.
            return tensor, None
        if isinstance(indexed.source, FakeTensor):
            return self.value(), None
        # Export replaces a module's attributes with copies that it builds from their leaves, so those must have data.
        with disable_dispatch_modes():
            return self.get_source_and_order()

    def _read_validated(self) -> Tensor | None:
        """``read_value()`` after a check, because the caller who owns the values can resize or free them."""
        source = self._source
        if source is not None and self._indexed is None:
            if source.shape[:1] != (self.pattern.nnz,):
                check_entry_values(source, self.pattern)
            check_storage_size(source)
        return self.read_value()

    def set_value(self, value: Tensor | None, layout: str | None = None) -> "SparseStorage":
        """Replaces the values.

        Args:
            value: Shape ``(nnz, ...)``, or None for a matrix without values. It is shared, not copied.
            layout: ``"csc"`` if ``value`` is in CSC order; None, ``"coo"`` or ``"csr"`` for CSR order.

        Returns:
            A new storage with the same pattern.
        """
        is_csc = is_csc_layout(layout) and value is not None
        return self.from_shared_values(self.pattern, value, get_csc_positions(self.pattern) if is_csc else None)

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> "SparseStorage":
        """In-place version of :meth:`set_value`. The previous value tensor is not modified.

        Args:
            value, layout: As for :meth:`set_value`.

        Returns:
            This storage.
        """
        return self._assign(self.set_value(value, layout))

    def combine_(self, operand: Operand, operation: Operation) -> None:
        """Arithmetic in place. Fixed values are replaced, because other matrices and caches depend on them."""
        if (indexed := self._indexed) is not None:
            indexed.update_(lambda value: combine_into(value, operand, operation))
        elif (source := self._read_validated()) is None:
            self.set_value_(combine_values(self.pattern, None, operand, operation))
        elif self._fixed is None:
            combine_into(source, operand, operation)
            refresh_mirrors(source)
        else:
            value = self._fixed.value.clone()
            combine_into(value, operand, operation)
            self._assign(self.from_pattern(self.pattern, value).with_fixed_values())

    def requires_grad(self) -> bool:
        """Returns whether the values require grad."""
        if self._indexed is not None:
            return self._indexed.requires_grad()
        return self._source is not None and self._source.requires_grad

    def _is_learned(self) -> bool:
        return self.requires_grad() or isinstance(self._source, nn.Parameter)

    def set_requires_grad(self, requires_grad: bool, dtype: torch.dtype | None) -> None:
        """Implements ``SparseTensor.requires_grad_``."""
        if requires_grad == self.requires_grad():
            return
        if self._source is None or self._fixed is not None:
            self.set_value_(get_values_or_ones(*self.matrix(), None if self.has_value() else dtype))
        value = self._source if self._source is not None and self._source.requires_grad else self.value()
        assert value is not None
        value.requires_grad_(requires_grad)

    def detach(self) -> "SparseStorage":
        """Returns a storage that shares the values but not their gradient."""
        if (indexed := self._indexed) is not None:
            return self._from_indexed(self.pattern, indexed.detach())
        value = self.value()
        return self.from_pattern(self.pattern, None if value is None else value.detach())

    def with_fixed_values(self) -> "SparseStorage":
        """With a private copy of the values, unless they are learned."""
        value = self._read_validated() if self._indexed is None else self._source
        if value is None or self._fixed is not None or self._is_learned():
            return self.copy()
        # `requires_grad` shows neither a forward-mode tangent nor an outer level of torch.func.
        if requires_dispatcher() or requires_autograd(value):
            return self.copy()
        with torch.inference_mode(False):
            if self._indexed is None:
                fixed = FixedValues(value.clone(memory_format=torch.contiguous_format))
            else:
                fixed = FixedValues(self._indexed.read(copy=True).contiguous())
        storage = self.from_pattern(self.pattern, fixed.value)
        storage._fixed = fixed
        return storage

    # Other patterns

    def _with_pattern(self, pattern: Pattern) -> "SparseStorage":
        """The same values on a pattern that lists its entries in the same order."""
        storage = self.copy()
        storage.pattern = pattern
        if self._fixed is not None:  # their cache belongs to the old pattern
            storage._fixed = FixedValues(self._fixed.value)
        return storage

    def select(self, operation: Callable[..., Matrix], dim: int, *args: Any) -> "SparseStorage":
        """``operation(pattern, value, dim, *args)`` for a selection along ``dim``. A row range shares the values."""
        indexed = self._indexed
        if indexed is None or validate_dim(dim, 1 + indexed.source.dim()) > 1 or is_traced():
            return self.from_pattern(*operation(*self.matrix(), dim, *args))
        dim = validate_dim(dim, 1 + indexed.source.dim())
        pattern, entry_ids = operation(self.pattern, get_entry_ids(self.pattern), dim, *args)
        assert entry_ids is not None
        if operation is narrow and dim == 0:
            return self._from_indexed(pattern, indexed.select(entry_ids))
        return self.from_pattern(pattern, indexed.read_at(entry_ids))

    def transposed(self) -> "SparseStorage":
        """Returns the storage of the transpose. It shares learned values, and has a copy of others."""
        if self._source is None:
            return self.from_pattern(self.pattern.transposed(), None)
        order = self.pattern.get_csc_order()  # first, so that `transposed` reuses its sort
        if not self._is_learned():
            return self.from_pattern(self.pattern.transposed(), self._read_validated(), order)
        if self._indexed is not None:
            return self._from_indexed(self.pattern.transposed(), self._indexed.select(order))
        return self.from_shared_values(self.pattern.transposed(), self._source, order)

    def sparse_resize(self, sparse_sizes: Sequence[int]) -> "SparseStorage":
        """Appends empty rows and columns, or removes empty trailing ones.

        Args:
            sparse_sizes: The new ``(rows, columns)``.

        Returns:
            A storage that shares the values.
        """
        return self._with_pattern(resize(self.pattern, sparse_sizes))

    def sparse_reshape(self, num_rows: int, num_cols: int) -> "SparseStorage":
        """Reshapes the two sparse dimensions in row-major order, as ``Tensor.reshape`` does.

        Args:
            num_rows, num_cols: The new sizes. One may be -1.

        Returns:
            A storage that shares the values.
        """
        return self._with_pattern(reshape(self.pattern, num_rows, num_cols))

    def is_coalesced(self) -> bool:
        """Returns whether there are no duplicate entries."""
        return get_coalesced_pattern(self.pattern) is self.pattern

    def coalesce(self, reduce: str = "add") -> "SparseStorage":
        """Merges duplicate entries. A matrix without values remains without them.

        Args:
            reduce: How duplicates are merged: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        Returns:
            A storage of the same shape without duplicates.
        """
        value = self._read_validated()
        pattern, merged_value = coalesce(self.pattern, value, reduce)
        return (
            self.copy()
            if pattern is self.pattern and merged_value is value
            else self.from_pattern(pattern, merged_value)
        )

    # Caches

    def fill_cache_(self) -> "SparseStorage":
        """Builds the transpose now, plans for repeated products, and returns this storage."""
        for pattern in (self.pattern, self.pattern.transposed()):
            pattern.planner.expect_reuse()
        return self

    def clear_cache_(self) -> "SparseStorage":
        """Drops the caches and returns this storage. Other matrices on the same pattern keep theirs."""
        return self._assign(self._with_indices(lambda index: index))

    def has_row(self) -> bool:
        """Returns True: the rows and the row pointers are always available."""
        return True

    has_rowptr = has_row

    def has_colptr(self) -> bool:
        """Returns whether the transpose is cached, which stands for all five of torch_sparse's caches."""
        return self.pattern.has_transpose()

    has_rowcount = has_colcount = has_csr2csc = has_csc2csr = has_colptr

    def cached_keys(self) -> list[str]:
        """Returns the names of torch_sparse's five caches if the transpose is cached, and otherwise no names."""
        return list(CACHED_KEYS) if self.has_colptr() else []

    def num_cached_keys(self) -> int:
        """Returns ``len(cached_keys())``."""
        return len(self.cached_keys())

    # torch_sparse's private fields, which PyG and much research code read.
    _row, _rowptr, _col, _value = property(row), property(rowptr), property(col), property(value)
    _sparse_sizes = property(sparse_sizes)
    _rowcount = _colptr = _colcount = _csr2csc = _csc2csr = None

    # Copies and devices

    def copy(self) -> "SparseStorage":
        """Returns another storage that shares the pattern and the values."""
        return SparseStorage.__new__(SparseStorage)._assign(self)

    __copy__ = copy

    def clone(self) -> "SparseStorage":
        """Returns another storage with a copy of the values, in CSR order. The pattern is immutable and shared."""
        _, value = self.matrix()
        return self.from_pattern(self.pattern, value.clone() if value is not None and value is self._source else value)

    def to(self, *args: Any, **kwargs: Any) -> "SparseStorage":
        """Converts the device, or the dtype of the values.

        Args:
            *args, **kwargs: The arguments of ``Tensor.to``.

        Returns:
            This storage if nothing changes, and otherwise a converted copy.
        """
        pattern, source = self.pattern, self._source
        probe = torch.empty(0, dtype=None if source is None else source.dtype, device=pattern.device)
        converted_probe = probe.to(*args, **kwargs)
        check_device(converted_probe.device)
        if converted_probe is probe or (source is None and converted_probe.device == pattern.device):
            return self
        value = self._read_validated()
        return self.from_pattern(
            pattern.to(converted_probe.device), None if value is None else value.to(*args, **kwargs)
        )

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> "SparseStorage":
        """Converts the dtype of the values.

        Args:
            dtype: The target dtype.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to(dtype=dtype, non_blocking=non_blocking)

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> "SparseStorage":
        """Converts the values to the dtype of a tensor.

        Args:
            tensor: A tensor of the target dtype.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.type(tensor.dtype, non_blocking)

    def to_device(self, device: torch.device | str, non_blocking: bool = False) -> "SparseStorage":
        """Moves the storage to a device.

        Args:
            device: The target device.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to(device=device, non_blocking=non_blocking)

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> "SparseStorage":
        """Moves the storage to the device of a tensor.

        Args:
            tensor: A tensor on the target device.
            non_blocking: As for ``Tensor.to``.

        Returns:
            As for :meth:`to`.
        """
        return self.to_device(tensor.device, non_blocking)

    def cuda(self) -> "SparseStorage":
        """Returns ``to("cuda")``."""
        return self.to("cuda")

    def _with_indices(self, convert: Callable[[Tensor], Tensor]) -> "SparseStorage":
        pattern = self.pattern
        rowptr, col = convert(pattern.rowptr), convert(pattern.col)
        return self._with_pattern(Pattern(rowptr, col, pattern.column_count, pattern.is_distinct))

    def _get_tensors(self) -> list[Tensor]:
        return [self.pattern.rowptr, self.pattern.col, *([] if self._source is None else [self._source])]

    def pin_memory(self) -> "SparseStorage":
        """Returns a copy in page-locked host memory."""
        _, value = self.matrix()
        return self._with_indices(Tensor.pin_memory).set_value(None if value is None else value.pin_memory())

    def is_pinned(self) -> bool:
        """Returns whether all arrays are in page-locked host memory."""
        return all(tensor.is_pinned() for tensor in self._get_tensors() if tensor.numel())

    def share_memory_(self) -> "SparseStorage":
        """Moves the arrays to shared memory, and returns this storage."""
        self._read_validated()
        if self._source is not None:
            self._source.share_memory_()
        if self.is_shared():
            return self
        # `share_memory_` moves a tensor's memory, and the old pattern's plans contain its addresses.
        return self._assign(self._with_indices(lambda index: index.clone().share_memory_()))

    def is_shared(self) -> bool:
        """Returns whether all arrays are in shared memory."""
        return all(tensor.is_shared() for tensor in self._get_tensors() if tensor.numel())

    def __getstate__(self) -> dict[str, Any]:
        return serialization.to_state(self.pattern, *self.get_source_and_order())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._initialize(*serialization.from_state(state))


torch.serialization.add_safe_globals([SparseStorage])
