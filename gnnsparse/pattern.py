"""The positions of a sparse matrix's entries, and everything that is derived from them."""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import convert_rows_to_rowptr
from gnnsparse.kernels.cache import Cache
from gnnsparse.kernels.capacity import check_rows_fit
from gnnsparse.kernels.copies import can_copy, expand_rows
from gnnsparse.kernels.fast_path import FastPath
from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.planner import Planner
from gnnsparse.kernels.sort import SortResult, can_use_counting_sort, counting_sort
from gnnsparse.kernels.tracing import disable_tracing, is_symbolic, unwrap_indices

# Columns are int32 in the kernels. The number of entries has no such limit.
MAX_SIZE = 2**31 - 1
# A small transposition on a GPU is bound by kernel launches, and one searchsorted replaces five of them.
MAX_SEARCHSORTED_NNZ = 1 << 21


class Pattern:
    """Validated CSR indices, sorted within each row: ``rowptr`` int64, ``col`` int32. Immutable and private."""

    def __init__(self, rowptr: Tensor, col: Tensor, column_count: int, is_distinct: bool = False) -> None:
        if not is_symbolic(col):
            rowptr, col = unwrap_indices(rowptr), unwrap_indices(col)
            _patterns_by_address.setdefault((rowptr.data_ptr(), col.data_ptr(), column_count), self)
        self.rowptr, self.col = rowptr, col
        self.row_count, self.column_count, self.nnz = rowptr.size(0) - 1, column_count, col.size(0)
        self.device = col.device
        # For these three flags, False means that the property is not known to hold.
        self.is_distinct = is_distinct  # there are no duplicate entries
        self.is_symmetric = False
        self.is_segments = False  # entry e is in column e, and there are nnz columns
        self.planner = Planner(rowptr, col, column_count)
        self.fast_paths: tuple[FastPath, ...] = ()
        self.column_marker: Tensor | None = None  # see pytree.py
        self._cache = Cache(self.device)
        self._transpose_source: weakref.ref[Pattern] | None = None

    @classmethod
    def from_sorted(
        cls, row: Tensor, col: Tensor, row_count: int, column_count: int, is_distinct: bool = False
    ) -> "Pattern":
        """From coordinates that are in range and sorted. An int32 ``col`` is not copied."""
        return cls(compress_rows(row, row_count), col.int(), column_count, is_distinct)

    @cached_property
    def products(self) -> "weakref.WeakKeyDictionary[Pattern, weakref.ref[Pattern]]":
        """The patterns of ``self @ other``, weakly referenced because one can be far larger than its operands."""
        return weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.rowptr, self.col, self.column_count)  # without caches: plans contain addresses

    def get_cached[Item](self, key: Hashable, build: Callable[[], Item]) -> Item:
        """The cached result of ``build``. It must not reference this pattern, since the cycle would delay freeing."""
        return self._cache.get(key, build)

    def get_plan(self, gathered: Tensor | None = None) -> Plan:
        """The best plan for gathering rows of ``gathered``; for None, a plan in row order."""
        return self.planner.get_plan(0 if gathered is None else gathered.shape[1:].numel() * gathered.element_size())

    def row(self) -> Tensor:
        """Each entry's row, as a new int32 tensor."""
        return expand_rowptr(self.rowptr, self.nnz)

    def keys(self) -> Tensor:
        """Each entry's position in the flattened matrix. They are non-decreasing."""
        return torch.add(self.col, self.row().long(), alpha=self.column_count)

    def rowcount(self) -> Tensor:
        return self.rowptr.diff()

    def has_transpose(self) -> bool:
        """Whether the transpose is cached."""
        return self.is_symmetric or "transposed" in self._cache

    @disable_tracing
    def transposed(self) -> "Pattern":
        """The transposed pattern, which is this object if the pattern is symmetric."""
        if self.is_symmetric:
            return self
        if self._transpose_source is not None and (source := self._transpose_source()) is not None:
            return source
        return self.get_cached("transposed", lambda: self._build_transpose(self._sort_by_column(order=False))) or self

    def get_csc_order(self) -> Tensor:
        """The entry ids in CSC order. Call it before ``transposed``, which then reuses its sort."""

        def build() -> Tensor:
            sort_result = self._sort_by_column(order=True)
            if not self.is_symmetric and self._transpose_source is None:
                self.get_cached("transposed", lambda: self._build_transpose(sort_result))
            assert sort_result.order is not None
            return sort_result.order

        return self.get_cached("csc order", build)

    def _sort_by_column(self, order: bool) -> SortResult:
        if can_use_counting_sort(self.col, self.column_count):
            return counting_sort(self.col, self.column_count, None, self.rowptr, None, order=order)
        col, positions = self.col.sort(stable=True)
        if self.col.is_cuda and self.nnz <= MAX_SEARCHSORTED_NNZ:
            row = torch.searchsorted(self.rowptr[1:], positions, right=True, out_int32=True)
        else:
            row = self.row().index_select(0, positions)
        return SortResult(
            compress_rows(col, self.column_count), row, narrow_index_dtype(positions, self.nnz) if order else None
        )

    def _build_transpose(self, sort_result: SortResult) -> "Pattern | None":
        other = Pattern(sort_result.starts, sort_result.others, self.row_count, self.is_distinct)
        if self.row_count == self.column_count and not is_capturing(self.device) and self._has_same_entries(other):
            self.is_symmetric = True
            return None
        other._transpose_source = weakref.ref(self)
        return other

    def _has_same_entries(self, other: "Pattern") -> bool:
        return torch.equal(self.rowptr, other.rowptr) and torch.equal(self.col, other.col)

    def to(self, device: torch.device) -> "Pattern":
        with torch.inference_mode(False):
            col = self.col.to(device)
            return (
                self if col is self.col else Pattern(self.rowptr.to(device), col, self.column_count, self.is_distinct)
            )


_patterns_by_address: weakref.WeakValueDictionary[tuple[int, int, int], Pattern] = weakref.WeakValueDictionary()


def find_pattern_by_storage(rowptr: Tensor, col: Tensor, column_count: int) -> Pattern | None:
    """The live pattern that owns the memory of these tensors, if there is one."""
    pattern = _patterns_by_address.get((rowptr.data_ptr(), col.data_ptr(), column_count))
    return pattern if pattern is not None and pattern.nnz == col.numel() else None


def compress_rows(row: Tensor, row_count: int) -> Tensor:
    """The rowptr of sorted rows."""
    check_rows_fit(row.device, row_count)
    if row.size(0) > MAX_SIZE:  # torch's conversion uses 32-bit GPU thread indices
        return torch.searchsorted(row, torch.arange(row_count + 1, dtype=row.dtype, device=row.device))
    return convert_rows_to_rowptr(row, row_count)


def expand_rowptr(rowptr: Tensor, nnz: int) -> Tensor:
    """Each entry's row, in int32."""
    if can_copy(rowptr):
        return expand_rows(rowptr, nnz, None)
    # Unlike repeat_interleave, this stays parallel when one row has most entries.
    starts = torch.zeros(nnz + 1, dtype=torch.int32, device=rowptr.device)
    inner_pointers = rowptr[1:-1]
    return starts.index_add_(0, inner_pointers, starts.new_ones(1).expand(inner_pointers.size(0))).cumsum_(0)[:nnz]


def narrow_index_dtype(indices: Tensor, limit: int) -> Tensor:
    """Indices of at most ``limit``, in int32 where that fits."""
    return indices.int() if limit <= MAX_SIZE else indices
