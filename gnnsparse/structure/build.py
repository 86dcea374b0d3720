"""Validates users' indices and builds a pattern from them."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.kernels.indices import copy_and_inspect_indices
from gnnsparse.kernels.memory import check_storage_size, clone_as_tensor, make_contiguous
from gnnsparse.kernels.sort import can_use_counting_sort, counting_sort
from gnnsparse.kernels.tracing import disable_dispatch, disable_inference_mode
from gnnsparse.pattern import MAX_SIZE, Pattern, compress_rows, expand_rowptr, narrow_index_dtype

type Sizes = Sequence[int | None] | None


def check_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gnnsparse runs on cpu and cuda devices; got {device}")


def check_edge_index(edge_index: Tensor) -> None:
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        actual = edge_index.layout if isinstance(edge_index, Tensor) else type(edge_index).__name__
        raise TypeError(f"edge_index must be a dense tensor of shape (2, edges); got {actual}")
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        raise ValueError(f"edge_index must have shape (2, edges); got {tuple(edge_index.shape)}")
    check_storage_size(edge_index)


@disable_dispatch
@disable_inference_mode
def build_pattern(
    row: Tensor | None,
    rowptr: Tensor | None,
    col: Tensor | None,
    sizes: Sizes,
    is_sorted: bool = False,
    trust_data: bool = False,
) -> tuple[Pattern, Tensor | None]:
    """The pattern, and each entry's position in the input (None if the input is sorted)."""
    if col is None or (row is None and rowptr is None):
        raise ValueError("a SparseTensor needs col, and row or rowptr")
    row_count, column_count = _validate_sizes(sizes)
    col = _validate_index("col", col, col)
    if row is not None:
        row = _validate_index("row", row, col)
        if row.size(0) != col.size(0):
            raise ValueError(f"row and col must be equally long; got {row.size(0)} and {col.size(0)}")
    if rowptr is not None:
        rowptr = _validate_index("rowptr", rowptr, col)
        row_count = _infer_row_count(rowptr, row_count)

    if not (trust_data and is_sorted) or row_count is None or column_count is None:
        return _validate_and_build(row, rowptr, col, row_count, column_count)
    col = col.to(torch.int32, copy=True)
    if rowptr is not None:
        return Pattern(rowptr.to(torch.int64, copy=True), col, column_count), None
    assert row is not None
    return Pattern.from_sorted(row, col, row_count, column_count), None


def _validate_and_build(
    row: Tensor | None, rowptr: Tensor | None, input_col: Tensor, row_count: int | None, column_count: int | None
) -> tuple[Pattern, Tensor | None]:
    rowptr, col, stats = copy_and_inspect_indices(row if rowptr is None else None, rowptr, input_col)
    nnz = col.size(0)
    column_count = _infer_size("col", stats.max_col, nnz, column_count)
    if rowptr is None:
        row_count = _infer_size("row", stats.max_row, nnz, row_count)
    elif stats.rowptr_error_count:
        raise ValueError(_format_rowptr_error(rowptr, nnz))
    elif row is not None and bool((row != expand_rowptr(rowptr, nnz)).any()):
        raise ValueError("row and rowptr were both given, but they disagree")

    assert row_count is not None
    if stats.unsorted_count:
        return _sort_entries(row, rowptr, col, row_count, column_count)
    if rowptr is None:
        assert row is not None
        rowptr = compress_rows(row, row_count)
    return Pattern(rowptr, col, column_count, stats.duplicate_count == 0), None


def _sort_entries(
    row: Tensor | None, rowptr: Tensor | None, col: Tensor, row_count: int, column_count: int
) -> tuple[Pattern, Tensor]:
    if can_use_counting_sort(col, max(row_count, column_count)):
        colptr, row, order = counting_sort(col, column_count, row, rowptr, None, order=True)
        rowptr, col, order = counting_sort(row, row_count, None, colptr, order, order=True)
        assert order is not None
        return Pattern(
            rowptr, col, column_count, copy_and_inspect_indices(None, rowptr, col)[2].duplicate_count == 0
        ), order
    if row is None:
        assert rowptr is not None
        row = expand_rowptr(rowptr, col.size(0))
    keys, order = torch.add(col, row.long(), alpha=column_count).sort(stable=True)
    is_distinct = bool((keys[1:] != keys[:-1]).all())
    pattern = Pattern.from_sorted(
        row.index_select(0, order), col.index_select(0, order), row_count, column_count, is_distinct
    )
    return pattern, narrow_index_dtype(order, pattern.nnz)


def _validate_sizes(sizes: Sizes) -> tuple[int | None, int | None]:
    if sizes is None:
        return None, None
    try:
        row_count, column_count = (None if size is None else operator.index(size) for size in sizes)
    except (TypeError, ValueError):
        raise TypeError(f"sparse_sizes must be two integers, (rows, columns); got {sizes!r}") from None
    if not all(size is None or 0 <= size <= MAX_SIZE for size in (row_count, column_count)):
        raise ValueError(f"sparse_sizes must be between 0 and {MAX_SIZE:,}; got {(row_count, column_count)}")
    return row_count, column_count


def _validate_index(name: str, index: Tensor, col: Tensor) -> Tensor:
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        actual = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor; got {actual}")
    if index.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {index.layout}")
    if index.dim() != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(index.shape)}")
    check_device(index.device)
    if index.device != col.device:
        raise ValueError(f"{name} is on {index.device}, but col is on {col.device}")
    if not index.is_contiguous():  # with stride 0, one stored number can claim 10^12 elements
        check_fits(index.device, index.size(0), 2 * index.element_size(), "indices")
    return make_contiguous(index) if type(index) is Tensor else clone_as_tensor(index)


def _infer_row_count(rowptr: Tensor, row_count: int | None) -> int:
    pointer_rows = rowptr.size(0) - 1
    if not 0 <= pointer_rows <= MAX_SIZE or row_count not in (None, pointer_rows):
        expected = f"1 to {MAX_SIZE + 1:,}" if row_count is None else row_count + 1
        raise ValueError(f"rowptr must have {expected} elements, one more than the rows; got {pointer_rows + 1}")
    return pointer_rows


def format_decrease_error(name: str, pointers: Tensor) -> str:
    """The error message for ``pointers`` that decrease along their last dimension."""
    *batch, position = (pointers[..., 1:] < pointers[..., :-1]).nonzero()[0].tolist()
    first, second = (
        f"{name}{[*batch, offset]} = {int(pointers[(*batch, offset)])}" for offset in (position, position + 1)
    )
    return f"{name} must be non-decreasing; got {first} and {second}"


def _format_rowptr_error(rowptr: Tensor, nnz: int) -> str:
    if bool((rowptr[1:] < rowptr[:-1]).any()):
        return format_decrease_error("rowptr", rowptr)
    return f"rowptr must run from 0 to {nnz}, the length of col; got {int(rowptr[0])} to {int(rowptr[-1])}"


def _infer_size(name: str, maximum: int, nnz: int, size: int | None) -> int:
    """``size`` if the highest index is below it, or for None the smallest size that contains that index."""
    if nnz == 0:
        return size or 0
    if maximum < 0:
        raise ValueError(f"{name} holds the index {maximum}, but indices must not be negative")
    if size is None and maximum >= MAX_SIZE:
        raise ValueError(f"{name} holds the index {maximum}, but a matrix has at most {MAX_SIZE:,} rows and columns")
    if size is not None and maximum >= size:
        axis = "rows" if name == "row" else "columns"
        raise ValueError(f"{name} holds the index {maximum}, but the matrix has {size} {axis}")
    return maximum + 1 if size is None else size
