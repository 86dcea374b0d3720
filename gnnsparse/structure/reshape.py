"""The same entries in a matrix of another size or shape."""

from collections.abc import Sequence

import torch

from gnnsparse.kernels.capacity import check_rows_fit
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.segments import get_entry_keys, get_entry_rows
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import check_sizes, validate_integer


@disable_tracing
def resize(pattern: Pattern, sizes: Sequence[int]) -> Pattern:
    """Entries keep their row and column, so none may lie outside the new sizes."""
    if len(sizes) != 2:
        raise TypeError(f"sparse_sizes must be two integers, (rows, columns); got {sizes!r}")
    row_count, column_count = validate_integer("rows", sizes[0]), validate_integer("columns", sizes[1])
    check_sizes(row_count, column_count)
    rowptr = pattern.rowptr
    if (row_count, column_count) == (pattern.row_count, pattern.column_count):
        return pattern
    if row_count < pattern.row_count and int(rowptr[row_count]) < pattern.nnz:
        last_index = int(torch.searchsorted(rowptr, pattern.nnz)) - 1
        raise ValueError(
            f"cannot resize to {row_count} rows, since row {last_index} holds an entry; use narrow instead"
        )
    if column_count < pattern.column_count and pattern.nnz and (last_index := int(pattern.col.max())) >= column_count:
        raise ValueError(
            f"cannot resize to {column_count} columns, since column {last_index} holds an entry; use narrow instead"
        )
    if row_count > pattern.row_count:
        check_rows_fit(pattern.device, row_count)
        rowptr = torch.cat([rowptr, rowptr.new_full((row_count - pattern.row_count,), pattern.nnz)])
    elif row_count < pattern.row_count:
        rowptr = rowptr[: row_count + 1].clone()
    return Pattern(rowptr, pattern.col, column_count, pattern.is_distinct)


@disable_tracing
def reshape(pattern: Pattern, row_count: int, column_count: int) -> Pattern:
    """Entries keep their position in the flattened matrix. One size may be -1."""
    requested = row_count, column_count = (
        validate_integer("num_rows", row_count),
        validate_integer("num_cols", column_count),
    )
    element_count = pattern.row_count * pattern.column_count
    if row_count == -1 and column_count > 0:
        row_count = element_count // column_count
    elif column_count == -1 and row_count > 0:
        column_count = element_count // row_count
    if row_count < 0 or column_count < 0 or row_count * column_count != element_count:
        raise ValueError(f"cannot reshape a matrix of shape {(pattern.row_count, pattern.column_count)} to {requested}")
    check_sizes(row_count, column_count)
    if pattern.nnz and column_count % pattern.column_count == 0:  # complete rows are merged, which needs no division
        merged_row_count = column_count // pattern.column_count
        shifts = torch.arange(0, column_count, pattern.column_count, dtype=torch.int32, device=pattern.device)
        col = shifts.repeat(row_count).index_select(0, get_entry_rows(pattern)).add_(pattern.col)
        return Pattern(pattern.rowptr[::merged_row_count].contiguous(), col, column_count, pattern.is_distinct)
    keys = get_entry_keys(pattern)
    row = keys.div(max(column_count, 1), rounding_mode="trunc")
    return Pattern.from_sorted(row, keys.sub_(row, alpha=column_count), row_count, column_count, pattern.is_distinct)
