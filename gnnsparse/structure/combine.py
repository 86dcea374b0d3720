"""Sums and elementwise products of two sparse matrices. The result has the larger of their sizes."""

import torch
from torch import Tensor

from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import get_entry_keys, get_entry_rows
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, check_same_device, concatenate_values, get_values_or_ones
from gnnsparse.structure.cat import build_from_coordinates
from gnnsparse.structure.coalesce import coalesce, get_coalesced_pattern, sum_duplicates
from gnnsparse.structure.reshape import resize
from gnnsparse.structure.select import filter_entries


@disable_tracing
def add(a: Pattern, a_value: Tensor | None, b: Pattern, b_value: Tensor | None) -> Matrix:
    """The sum, on the union of the patterns."""
    check_same_device([a, b])
    have_same_layout = a is b and a_value is not None and b_value is not None and a_value.shape == b_value.shape
    if have_same_layout and get_coalesced_pattern(a) is a:
        return a, a_value + b_value  # type: ignore[operator]
    row, col = torch.cat([get_entry_rows(a), get_entry_rows(b)]), torch.cat([a.col, b.col])
    value = concatenate_values([(a, a_value), (b, b_value)])
    return coalesce(*build_from_coordinates(row, col, value, _get_union_shape(a, b)), "sum")


def subtract(a: Pattern, a_value: Tensor | None, b: Pattern, b_value: Tensor | None) -> Matrix:
    if b_value is None:
        template = get_values_or_ones(a, a_value)
        b_value = template.new_ones(()).expand(b.nnz, *template.shape[1:])
    elif a_value is not None:  # an unsigned value must be promoted before it is negated
        b_value = cast(b_value, torch.promote_types(a_value.dtype, b_value.dtype))
    return add(a, a_value, b, -b_value)


@disable_tracing
def multiply(a: Pattern, a_value: Tensor | None, b: Pattern, b_value: Tensor | None) -> Matrix:
    """The element-wise product, on the intersection of the patterns."""
    check_same_device([a, b])
    values = [value for value in (a_value, b_value) if value is not None]
    sizes = _get_union_shape(a, b)
    (a, a_value), (b, b_value) = sum_duplicates(a, a_value), sum_duplicates(b, b_value)
    intersection = a
    if a is not b:
        intersection, a_entry_ids, b_entry_ids = _intersect_patterns(resize(a, sizes), resize(b, sizes))
        a_value = None if a_value is None else a_value.index_select(0, a_entry_ids)
        b_value = None if b_value is None else b_value.index_select(0, b_entry_ids)
    if not values:
        return intersection, None
    dtype = torch.promote_types(values[0].dtype, values[-1].dtype)
    first, second = (
        get_values_or_ones(intersection, None, dtype) if value is None else value for value in (a_value, b_value)
    )
    return intersection, cast(torch.mul(*align_entry_values(first, second)), dtype)


def align_entry_values(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Views of two tensors of shape ``(nnz, ...)`` that broadcast with their first dimensions aligned."""
    if first.shape == second.shape:
        return first, second
    shapes = tuple(first.shape[1:]), tuple(second.shape[1:])
    if any(1 not in pair and pair[0] != pair[1] for pair in zip(shapes[0][::-1], shapes[1][::-1], strict=False)):
        raise ValueError(f"cannot broadcast an entry's values of shape {shapes[0]} with those of shape {shapes[1]}")
    while first.dim() < second.dim():
        first = first.unsqueeze(1)
    while second.dim() < first.dim():
        second = second.unsqueeze(1)
    return first, second


def _get_union_shape(a: Pattern, b: Pattern) -> tuple[int, int]:
    return max(a.row_count, b.row_count), max(a.column_count, b.column_count)


def _intersect_patterns(a: Pattern, b: Pattern) -> tuple[Pattern, Tensor, Tensor]:
    """The common entries, and their ids in ``a`` and in ``b``."""
    a_keys, b_keys = get_entry_keys(a), get_entry_keys(b)
    positions = torch.searchsorted(b_keys, a_keys)
    intersection, a_entry_ids = filter_entries(
        a, torch.constant_pad_nd(b_keys, (0, 1), -1).index_select(0, positions) == a_keys
    )
    return intersection, a_entry_ids, positions.index_select(0, a_entry_ids)
