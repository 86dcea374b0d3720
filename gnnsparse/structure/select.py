"""Selects rows, columns or entries by a range, an index or a mask."""

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.segments import gather_rows, get_entry_rows
from gnnsparse.pattern import MAX_SIZE, Pattern, compress_rows
from gnnsparse.structure.arguments import (
    Matrix,
    check_sizes,
    get_sizes,
    is_csc_layout,
    validate_dim,
    validate_index,
    validate_integer,
    validate_mask,
)


@disable_tracing
def narrow(pattern: Pattern, value: Tensor | None, dim: int, start: int, length: int) -> Matrix:
    sizes = get_sizes(pattern, value)
    dim, start = validate_dim(dim, len(sizes)), validate_integer("start", start)
    size, length = sizes[dim], validate_integer("length", length)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise IndexError(f"start {start} and length {length} are out of range for dimension {dim} of size {size}")
    if dim == 0:
        rowptr = pattern.rowptr[first : first + length + 1]
        begin, end = int(rowptr[0]), int(rowptr[length])
        selected = Pattern(rowptr - begin, pattern.col[begin:end].clone(), pattern.column_count, pattern.is_distinct)
        return selected, None if value is None else value[begin:end]
    if dim == 1:
        col = pattern.col - first if first else pattern.col
        is_in_range = (col >= 0).logical_and_(col < length) if first else col < length
        return filter_matrix(pattern, value, is_in_range, col, length)
    assert value is not None
    return pattern, value.narrow(dim - 1, first, length)


@disable_tracing
def index_select(pattern: Pattern, value: Tensor | None, dim: int, index: Tensor) -> Matrix:
    sizes = get_sizes(pattern, value)
    dim = validate_dim(dim, len(sizes))
    index = validate_index(index, sizes[dim], pattern.device)
    if dim > 1:
        assert value is not None
        return pattern, gather_rows(value.movedim(dim - 1, 0), index).movedim(0, dim - 1)
    selected, entry_ids = _select_columns(pattern, index, value is not None) if dim else _select_rows(pattern, index)
    return selected, None if value is None or entry_ids is None else gather_rows(value, entry_ids)


@disable_tracing
def masked_select(pattern: Pattern, value: Tensor | None, dim: int, mask: Tensor) -> Matrix:
    sizes = get_sizes(pattern, value)
    dim = validate_dim(dim, len(sizes))
    mask = validate_mask(mask, sizes[dim], pattern.device)
    if dim == 0:
        selected, entry_ids = _select_rows(pattern, mask.nonzero().squeeze(1))
        return selected, None if value is None else value.index_select(0, entry_ids)
    if dim == 1:
        # New columns are numbered from 1, so that 0 marks a removed column.
        col = mask.cumsum(0, dtype=torch.int32).mul_(mask).index_select(0, pattern.col)
        return filter_matrix(pattern, value, col.bool(), col.sub_(1), int(mask.count_nonzero()))
    assert value is not None
    return pattern, value.index_select(dim - 1, mask.nonzero().squeeze(1))


def permute(pattern: Pattern, value: Tensor | None, order: Tensor) -> Matrix:
    if pattern.row_count != pattern.column_count:
        raise ValueError(f"permute needs a square matrix; got shape {(pattern.row_count, pattern.column_count)}")
    return index_select(*index_select(pattern, value, 0, order), 1, order)


@disable_tracing
def index_select_entries(pattern: Pattern, value: Tensor | None, index: Tensor, layout: str | None) -> Matrix:
    index = validate_index(index, pattern.nnz, pattern.device)
    if is_csc_layout(layout):
        index = pattern.get_csc_order().index_select(0, index).long()
    if index.size(0) > 1 and int(index.diff().min()) < 0:
        index = index.sort().values
    rowptr = compress_rows(get_entry_rows(pattern).index_select(0, index), pattern.row_count)
    selected = Pattern(rowptr, pattern.col.index_select(0, index), pattern.column_count)
    return selected, None if value is None else gather_rows(value, index)


@disable_tracing
def masked_select_entries(pattern: Pattern, value: Tensor | None, mask: Tensor, layout: str | None) -> Matrix:
    mask = validate_mask(mask, pattern.nnz, pattern.device)
    if is_csc_layout(layout):
        mask = mask.index_select(0, get_csc_positions(pattern))
    return filter_matrix(pattern, value, mask)


def filter_matrix(
    pattern: Pattern, value: Tensor | None, mask: Tensor, col: Tensor | None = None, column_count: int | None = None
) -> Matrix:
    """The entries in ``mask``. ``col`` and ``column_count`` may renumber the columns monotonically."""
    selected, entry_ids = filter_entries(pattern, mask, col, column_count)
    return selected, None if value is None else value.index_select(0, entry_ids)


def filter_entries(
    pattern: Pattern, mask: Tensor, col: Tensor | None = None, column_count: int | None = None
) -> tuple[Pattern, Tensor]:
    """The pattern of ``filter_matrix``, and its entries' ids in ``pattern``."""
    entry_ids = mask.nonzero().squeeze(1)
    col = (pattern.col if col is None else col).index_select(0, entry_ids)
    rowptr = compute_filtered_rowptr(pattern, mask)
    return Pattern(
        rowptr, col, pattern.column_count if column_count is None else column_count, pattern.is_distinct
    ), entry_ids


def compute_filtered_rowptr(pattern: Pattern, mask: Tensor) -> Tensor:
    dtype = torch.int32 if pattern.nnz <= MAX_SIZE else torch.int64
    prefix_counts = torch.zeros(pattern.nnz + 1, dtype=dtype, device=pattern.device)
    prefix_counts[1:] = mask
    return prefix_counts.cumsum_(0).index_select(0, pattern.rowptr).long()


def get_entry_ids(pattern: Pattern) -> Tensor:
    """``0, ..., nnz - 1``, cached in the pattern. A selection applied to them gives the ids of the selected entries."""
    dtype = torch.int32 if pattern.nnz <= MAX_SIZE else torch.int64
    return pattern.get_cached("entry ids", lambda: torch.arange(pattern.nnz, dtype=dtype, device=pattern.device))


def get_csc_positions(pattern: Pattern) -> Tensor:
    """Each entry's position in CSC order."""
    return pattern.get_cached("csc positions", lambda: invert_permutation(pattern.get_csc_order()))


def invert_permutation(order: Tensor) -> Tensor:
    positions = torch.arange(order.size(0), dtype=order.dtype, device=order.device)
    return torch.empty_like(order).scatter_(0, order.long(), positions)


def _select_rows(pattern: Pattern, index: Tensor) -> tuple[Pattern, Tensor]:
    """The rows at ``index``, and their entries' ids in ``pattern``."""
    check_sizes(index.size(0), pattern.column_count)
    ends = pattern.rowptr[1:].index_select(0, index)
    counts = ends - pattern.rowptr.index_select(0, index)
    rowptr = counts.new_zeros(index.size(0) + 1)
    shifts = ends.sub_(torch.cumsum(counts, 0, out=rowptr[1:]))
    # Entry ids increase by one within a row, and jump where a row starts.
    nnz = int(rowptr[-1])
    check_fits(pattern.device, nnz, 12, "selected entries")
    jumps = shifts.diff(prepend=shifts.new_ones(1))
    entry_ids = rowptr.new_ones(nnz + 1).index_add_(0, rowptr[:-1], jumps).cumsum_(0)[:nnz]
    return Pattern(rowptr, pattern.col.index_select(0, entry_ids), pattern.column_count, pattern.is_distinct), entry_ids


def _select_columns(pattern: Pattern, index: Tensor, has_value: bool) -> tuple[Pattern, Tensor | None]:
    if not has_value:
        return _select_rows(pattern.transposed(), index)[0].transposed(), None
    order = pattern.get_csc_order()
    selected_transpose, entry_ids = _select_rows(pattern.transposed(), index)
    entry_ids = order.index_select(0, entry_ids).index_select(0, selected_transpose.get_csc_order())
    return selected_transpose.transposed(), entry_ids


def get_diagonal_offsets(pattern: Pattern) -> Tensor:
    """``col - row`` for each entry."""
    return pattern.col - get_entry_rows(pattern)
