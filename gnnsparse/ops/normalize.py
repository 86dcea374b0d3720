"""Normalisation of edge weights by degree: GCN's ``D^-1/2 (A + added loops) D^-1/2``, and that of a weighted mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.tracing import is_traced, requires_dispatcher
from gnnsparse.ops.operands import cast, check_value
from gnnsparse.ops.pattern_ops import FixedValues, Sum, Weights
from gnnsparse.ops.segments import gather_rows
from gnnsparse.ops.trilinear import LEFT, OUT, contract
from gnnsparse.pattern import Pattern, expand_rowptr
from gnnsparse.structure.select import filter_entries
from gnnsparse.structure.self_loops import add_missing_self_loops, get_loop_sources
from gnnsparse.symbolic_pattern import AnyPattern, SymbolicPattern, flatten_patterns, to_symbolic


def normalize(
    pattern: Any, weights: Weights, loop_weight: float | None, dtype: torch.dtype
) -> tuple[Any, Tensor | FixedValues]:
    """Return the normalised matrix, in at least single precision and ``dtype``. ``loop_weight=None`` adds no loops."""
    check_square(pattern)
    if is_traced():
        pattern, weights = to_symbolic(pattern), weights.value if isinstance(weights, FixedValues) else weights
    looped, dtype = _get_looped_pattern(pattern, loop_weight), _get_working_dtype(dtype)

    def normalize_values(value: Tensor) -> Tensor:
        value = _insert_loop_weights(pattern, looped, widen_weights(pattern, value, dtype), loop_weight)
        return value * _compute_entry_scales(looped, sum_rows(looped, value))

    if weights is not None:
        return looped, _map_weights(weights, ("normalized", loop_weight, dtype), normalize_values)
    if isinstance(pattern, SymbolicPattern):
        value = torch.ops.gnnsparse.gcn_weights(*flatten_patterns(looped), loop_weight, dtype)
        return looped, FixedValues(value, preserves_symmetry=True)
    return looped, normalize_pattern(pattern, loop_weight, dtype)


def normalize_pattern(pattern: Pattern, loop_weight: float | None, dtype: torch.dtype) -> FixedValues:
    """Return the normalised values of an unweighted matrix."""

    def build() -> FixedValues:
        looped = _get_looped_pattern(pattern, loop_weight)
        if loop_weight in (None, 1):
            value = _compute_entry_scales(looped, looped.rowcount().to(dtype).unsqueeze(1))
        else:
            value = _insert_loop_weights(pattern, looped, torch.ones_like(pattern.col, dtype=dtype), loop_weight)
            value = value * _compute_entry_scales(looped, sum_rows(looped, value))
        return FixedValues(value, preserves_symmetry=True)

    return pattern.get_cached(("normalized", loop_weight, dtype), build)


def normalize_block(
    pattern: Pattern,
    value: Tensor | None,
    first_target: int,
    scale: Tensor,
    row_factor: Tensor | None,
    added_loop: Tensor | None,
    allows_zero_entries: bool,
) -> tuple[Pattern, Tensor]:
    """Return some rows of the normalised matrix. The self-loop of row r is in column ``first_target + r``.

    ``scale`` is ``D^-1/2`` of each column. ``row_factor`` multiplies a row's entries, but not its added self-loop.
    ``added_loop`` is the weight of that loop, 0 where the full graph has one. A block's pattern is used once, so
    gathering the scales is cheaper than planning an SDDMM.
    """
    row, target_scale = pattern.row(), scale.narrow(0, first_target, pattern.row_count)
    row_scale = target_scale if row_factor is None else target_scale * row_factor
    weight = gather_rows(row_scale, row) * gather_rows(scale, pattern.col)
    weight = weight if value is None else weight * value
    if added_loop is None:
        return pattern, weight

    # Every row gets one more entry, so that no size depends on the data.
    rowptr = pattern.rowptr + torch.arange(pattern.row_count + 1, device=pattern.device)
    new_row = expand_rowptr(rowptr, pattern.nnz + pattern.row_count)
    positions = torch.arange(pattern.nnz, device=pattern.device).add_(row).add_(pattern.col - first_target > row)
    looped = Pattern(rowptr, (new_row + first_target).index_copy_(0, positions, pattern.col), pattern.column_count)
    weight = gather_rows(target_scale.square() * added_loop, new_row).index_copy(0, positions, weight)
    if allows_zero_entries:
        return looped, weight
    is_entry = (added_loop != 0).index_select(0, new_row).index_fill_(0, positions, True)
    looped, entry_ids = filter_entries(looped, is_entry)
    return looped, weight.index_select(0, entry_ids)


def compute_looped_degrees(statistics: Tensor, loop_weight: float | None, dtype: torch.dtype) -> Tensor:
    """Map row statistics to each row's sum with its added self-loop, its entry count, and that loop's weight."""
    row_sum, entry_count, lacks_loop = statistics.unbind(1)
    added_loop = lacks_loop * (loop_weight or 0)
    return torch.stack([row_sum + added_loop, entry_count, added_loop], dim=1).to(_get_working_dtype(dtype))


def normalize_for_mean(pattern: AnyPattern, weights: Tensor | FixedValues) -> Tensor | FixedValues:
    """Divide each weight by the mean weight of its row, so that a mean becomes the weighted mean.

    A row whose weights sum to 0 gets weights of 0.
    """

    def divide_by_mean(value: Tensor) -> Tensor:
        value = widen_weights(pattern, value, torch.float32)
        ones = value.new_ones(pattern.column_count, 1)
        mean = contract(Sum(pattern, "mean"), OUT, value.dtype, value, ones)
        is_zero = mean == 0
        return value * _multiply_scales(
            pattern, mean.masked_fill(is_zero, 1).reciprocal().masked_fill(is_zero, 0), ones
        )

    if is_traced() and isinstance(weights, FixedValues):
        weights = weights.value
    return _map_weights(weights, "divided by row mean", divide_by_mean)


def check_square(pattern: AnyPattern) -> None:
    if pattern.row_count != pattern.column_count:
        raise ValueError(
            f"GCN normalisation needs a square matrix; got shape {(pattern.row_count, pattern.column_count)}"
        )


def find_isolated_nodes(degree: Tensor, first_node: int = 0) -> Tensor:
    """Return ``degree == 0``. Raise an error for a negative degree, except during CUDA graph capture."""
    if not is_capturing(degree.device) and bool((degree < 0).any()):
        index = tuple((degree < 0).nonzero()[0].tolist())
        raise ValueError(
            f"node {first_node + index[0]} has the negative degree {degree[index].item():g}, which has no inverse "
            "square root; GCN normalisation needs each node's edge weights to sum to at least 0"
        )
    return degree == 0


def invert_degrees(degree: Tensor, first_node: int = 0) -> Tensor:
    """Return ``D^-1/2``, which is 0 and has a finite gradient where the degree is 0."""
    if requires_dispatcher():
        is_zero = torch.ops.gnnsparse.isolated(degree.detach())
    else:
        is_zero = find_isolated_nodes(degree.detach(), first_node)
    return degree.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)


def _get_working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(get_accumulator_dtype(dtype), torch.float32)


def _map_weights(weights: Tensor | FixedValues, key: Any, function: Callable[[Tensor], Tensor]) -> Tensor | FixedValues:
    if isinstance(weights, FixedValues):
        return weights.cache.get(key, lambda: FixedValues(function(weights.value)))
    return function(weights)


def widen_weights(pattern: AnyPattern, value: Tensor, dtype: torch.dtype) -> Tensor:
    check_value(value, pattern, "the edge weights")
    if value.is_complex():
        raise TypeError(f"normalisation needs real edge weights; got {value.dtype}")
    return cast(value, torch.promote_types(dtype, value.dtype))


def _get_looped_pattern[Kind: (Pattern, SymbolicPattern)](pattern: Kind, loop_weight: float | None) -> Kind:
    if loop_weight is None:
        return pattern
    return pattern.with_self_loops() if isinstance(pattern, SymbolicPattern) else add_missing_self_loops(pattern)


def _insert_loop_weights(pattern: AnyPattern, looped: AnyPattern, value: Tensor, loop_weight: float | None) -> Tensor:
    if loop_weight is None or looped is pattern:
        return value
    if isinstance(pattern, Pattern):
        sources = get_loop_sources(pattern)
    else:
        sources = torch.ops.gnnsparse.loop_sources(*flatten_patterns(looped))
    return torch.cat([value, value.new_full((1,), loop_weight)]).index_select(0, sources)


# The next two use contractions: unlike spmm and sddmm they ignore autocast, and unlike indexing they have
# deterministic gradients.


def sum_rows(pattern: AnyPattern, value: Tensor) -> Tensor:
    return contract(Sum(pattern), OUT, value.dtype, value, value.new_ones(pattern.column_count, 1))


def _multiply_scales(pattern: AnyPattern, row_scale: Tensor, column_scale: Tensor) -> Tensor:
    return contract(Sum(pattern), LEFT, row_scale.dtype, row_scale, column_scale)


def _compute_entry_scales(pattern: AnyPattern, degree: Tensor) -> Tensor:
    scale = invert_degrees(degree)
    return _multiply_scales(pattern, scale, scale)
