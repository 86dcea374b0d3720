"""Reduces groups of items, and combines the result with the caller's ``out``."""

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.ops.operands import cast, cast_features, check_operand, check_width
from gnnsparse.ops.pattern_ops import Extremum
from gnnsparse.ops.trilinear import OUT, contract
from gnnsparse.pattern import Pattern
from gnnsparse.scatter.arguments import check_source
from gnnsparse.scatter.groups import Groups
from gnnsparse.structure.arguments import validate_dim


def upcast_half(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF_TYPES else x


def get_output_size(src: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> int | None:
    """The result's size along ``dim``, if ``out`` or ``dim_size`` determines it. Validates ``out``."""
    if out is None:
        return dim_size
    check_source(src)
    if not isinstance(out, Tensor) or (out.dtype, out.device) != (src.dtype, src.device):
        actual = f"{out.dtype} on {out.device}" if isinstance(out, Tensor) else type(out).__name__
        raise TypeError(f"out must be a tensor of {src.dtype} on {src.device}, as src is; got {actual}")
    dim = validate_dim(dim, src.dim())
    if out.dim() != src.dim() or any(out.size(other) != src.size(other) for other in range(src.dim()) if other != dim):
        raise ValueError(
            f"out must have src's shape {tuple(src.shape)} except in dimension {dim}; got {tuple(out.shape)}"
        )
    check_storage_size(out)
    return out.size(dim)


def write_output(groups: Groups, group_values: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """``group_values`` in ``dtype`` and in the layout of the source, copied into ``out`` if that is given."""
    result = groups.axes.unflatten(cast(group_values, dtype), groups.size)
    return result if out is None else out.copy_(result)


def reduce_groups(groups: Groups, src: Tensor, reduce: str, out: Tensor | None, rounding: str = "floor") -> Tensor:
    """``out`` is included in the reduction, but not in a mean's count. ``rounding`` applies to a mean of integers."""
    items = groups.axes.flatten(src)
    if out is None and reduce != "mul" and (reduce != "mean" or src.is_floating_point()):
        return write_output(groups, groups.reduce(items, reduce), src.dtype, None)
    if reduce in ("min", "max"):
        return find_extrema(groups, src, reduce, out)[0]
    if reduce == "mul":
        result = groups.multiply(upcast_half(items))
        result = result if out is None else result * groups.axes.flatten(out).clone()
        return write_output(groups, result, src.dtype, out)
    result = groups.reduce(upcast_half(items), "sum")
    if out is not None:
        result = result + groups.axes.flatten(out)
    if reduce == "mean":
        is_integer = not (src.is_floating_point() or src.is_complex())
        result = result.div(groups.count_items().clamp_(min=1), rounding_mode=rounding if is_integer else None)
    return write_output(groups, result, src.dtype, out)


def find_extrema(groups: Groups, src: Tensor, reduce: str, out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each group's minimum or maximum and its first position; ``groups.length`` if it does not come from ``src``."""
    if src.is_complex():
        raise TypeError(f"complex numbers have no {reduce}; use sum or mean")
    pattern, items = groups.get_pattern(), groups.axes.flatten(src)
    if pattern is None:
        extrema, positions = _search_extrema(groups, items, reduce)
    else:
        extrema, positions = _contract_extrema(groups, pattern, items, reduce)
    if out is not None:
        initial = groups.axes.flatten(out)
        keeps_initial = (extrema >= initial if reduce == "min" else extrema <= initial) | initial.isnan()
        keeps_initial = keeps_initial | (positions == groups.length)
        extrema, positions = (
            torch.where(keeps_initial, initial, extrema),
            positions.where(~keeps_initial, groups.length),
        )
    return write_output(groups, extrema, src.dtype, out), groups.axes.unflatten(positions, groups.size)


def _contract_extrema(groups: Groups, pattern: Pattern, items: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """The extrema and their positions from one pass of the kernel."""
    check_operand("src", items, pattern)
    check_width(items.size(1))
    operation, kernel_items = Extremum(pattern, reduce), cast_features(items, items.dtype)
    extrema = cast(contract(operation, OUT, kernel_items.dtype, None, kernel_items), items.dtype)
    assert operation.arg_indices is not None
    arg_indices = operation.arg_indices.masked_fill((pattern.rowcount() == 0).unsqueeze(1), pattern.nnz)
    if not pattern.is_segments:
        positions = pattern.col if groups.axes.batch_count == 1 else pattern.col % max(groups.length, 1)
        positions = torch.constant_pad_nd(positions, (0, 1), groups.length)
        arg_indices = positions.index_select(0, arg_indices.flatten()).view(extrema.shape)
    return extrema, arg_indices.long()


def _search_extrema(groups: Groups, items: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """The same for groups without a pattern. A compiler removes the second reduction if the positions are unused."""
    extrema, detached = groups.reduce(items, reduce), items.detach()
    is_extremum = (detached == groups.gather(extrema.detach())) | (detached != detached)  # a NaN is always selected
    positions = torch.arange(groups.length, device=items.device).repeat(groups.axes.batch_count).unsqueeze(1)
    first_positions = groups.reduce(positions.where(is_extremum, groups.length), "min")
    return extrema, first_positions.where(groups.count_items() > 0, groups.length)
