"""Reads, removes and replaces a diagonal. Diagonal ``k`` has the entries with ``col - row == k``."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import cast, check_operand, get_result_dtype
from gnnsparse.ops.segments import build_run_pattern, get_entry_keys, get_entry_rows, reduce_rows
from gnnsparse.pattern import MAX_SIZE, Pattern, compress_rows, narrow_index_dtype
from gnnsparse.structure.arguments import Matrix, validate_integer
from gnnsparse.structure.select import filter_entries, get_diagonal_offsets


@disable_tracing
def get_diagonal(pattern: Pattern, value: Tensor | None) -> Tensor:
    dtype = torch.get_default_dtype() if value is None else value.dtype
    length = min(pattern.row_count, pattern.column_count)
    entry_ids = pattern.get_cached(
        "diagonal entries", lambda: (get_entry_rows(pattern) == pattern.col).nonzero().squeeze(1)
    )
    nodes = pattern.col.index_select(0, entry_ids)
    value = torch.ones_like(entry_ids, dtype=dtype) if value is None else value.index_select(0, entry_ids)
    if not pattern.is_distinct:
        return cast(
            reduce_rows(build_run_pattern(compress_rows(nodes, length), entry_ids.size(0)), value, "sum"), dtype
        )
    return value.new_zeros((length, *value.shape[1:])).index_put_((nodes,), value)


@disable_tracing
def remove_diagonal(pattern: Pattern, value: Tensor | None, k: int) -> Matrix:
    k = _validate_offset(k)
    result, entry_ids = _cache_if_main_diagonal(
        pattern, "without diagonal", k, lambda: filter_entries(pattern, get_diagonal_offsets(pattern) != k)
    )
    return result, None if value is None else value.index_select(0, entry_ids)


@disable_tracing
def set_diagonal(pattern: Pattern, value: Tensor | None, diagonal: Tensor | complex | None, k: int) -> Matrix:
    """Each diagonal position gets one entry. A matrix without values gets none if ``diagonal`` is None or 1."""
    k = _validate_offset(k)
    diagonal = 1 if diagonal is None else diagonal
    result, source_ids = _cache_if_main_diagonal(pattern, "with diagonal", k, lambda: _insert_diagonal(pattern, k))
    if value is None and isinstance(diagonal, Number) and diagonal == 1:
        return result, None
    diagonal = _convert_diagonal(diagonal, pattern, value)
    if value is None:
        value = diagonal.new_ones(()).expand(pattern.nnz, *diagonal.shape[1:])
    elif diagonal.dtype is not value.dtype:
        value = cast(value, get_result_dtype(value.dtype, diagonal.dtype))
    shape = (len(_get_diagonal_rows(pattern, k)), *value.shape[1:])
    try:
        diagonal = cast(diagonal, value.dtype).expand(shape)
    except RuntimeError:
        raise ValueError(f"diagonal {k} needs values of shape {shape}; got {tuple(diagonal.shape)}") from None
    return result, torch.cat([value, diagonal]).index_select(0, source_ids)


def _validate_offset(k: int) -> int:
    return max(-MAX_SIZE, min(validate_integer("k", k), MAX_SIZE))  # it is compared with int32


def _cache_if_main_diagonal[Item](pattern: Pattern, key: str, k: int, build: Callable[[], Item]) -> Item:
    """Layers change the main diagonal at every step, and must get the same pattern and plans each time."""
    return pattern.get_cached(key, build) if k == 0 else build()


def _convert_diagonal(diagonal: Tensor | complex, pattern: Pattern, value: Tensor | None) -> Tensor:
    if isinstance(diagonal, Tensor) or not isinstance(diagonal, Number):
        tensor: Any = diagonal
        check_operand("the diagonal", tensor, pattern)
        return tensor
    dtype = torch.get_default_dtype() if value is None else value.dtype
    if isinstance(diagonal, complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    elif not float(diagonal).is_integer() or (dtype is torch.bool and diagonal not in (0, 1)):
        dtype = get_result_dtype(dtype, torch.get_default_dtype())
    return torch.full((), diagonal, dtype=dtype, device=pattern.device)


def _get_diagonal_rows(pattern: Pattern, k: int) -> range:
    first = min(max(-k, 0), pattern.row_count)
    return range(first, max(first, min(pattern.row_count, pattern.column_count - k)))


def _insert_diagonal(pattern: Pattern, k: int) -> tuple[Pattern, Tensor]:
    """The new pattern, and each entry's position in the concatenation of the old entries and the diagonal."""
    span, nnz = _get_diagonal_rows(pattern, k), pattern.nnz
    diagonal_rows = torch.arange(span.start, span.stop, device=pattern.device)
    keys, diagonal_keys = get_entry_keys(pattern), (diagonal_rows * (pattern.column_count + 1)).add_(k)
    starts = torch.searchsorted(keys, diagonal_keys)
    replaced_counts = torch.searchsorted(keys, diagonal_keys, right=True).sub_(starts)

    growth_above = torch.zeros_like(pattern.rowptr)
    growth_above[span.start + 1 : span.stop + 1] = 1 - replaced_counts
    rowptr = growth_above.cumsum_(0) + pattern.rowptr
    positions = starts.add_(growth_above[span.start : span.stop])
    # Old entry ids increase by one, and at a diagonal entry by the number of entries that it replaces.
    source_ids = rowptr.new_ones(int(rowptr[-1])).index_copy_(0, positions, replaced_counts)
    source_ids[:1] -= 1
    source_ids.cumsum_(0).index_copy_(0, positions, diagonal_rows + (nnz - span.start))
    col = torch.cat([pattern.col, diagonal_rows.add_(k).int()]).index_select(0, source_ids)

    result = Pattern(rowptr, col, pattern.column_count, pattern.is_distinct)
    result.is_symmetric = pattern.is_symmetric and k == 0
    return result, narrow_index_dtype(source_ids, nnz + len(span))
