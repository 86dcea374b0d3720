"""The softmax over each row's entries."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import gather_at_entries, reduce_rows
from gnnsparse.pattern import Pattern

type ReduceGroups = Callable[[Tensor, str], Tensor]  # from items and a reduction to one result per group
type GatherGroups = Callable[[Tensor], Tensor]  # from one result per group to the result of each item's group


def softmax_rows(pattern: Pattern, value: Tensor) -> Tensor:
    """For values of shape ``(nnz, ...)``. Half types are computed in fp32, and rounded once."""
    if not value.is_floating_point():
        raise TypeError(f"softmax needs floating-point values; got {value.dtype}")
    items, gather = cast(value, get_accumulator_dtype(value.dtype)), partial(gather_at_entries, pattern, dim=0)
    return cast(softmax_in_groups(items, partial(reduce_rows, pattern), gather), value.dtype)


def softmax_in_groups(items: Tensor, reduce: ReduceGroups, gather: GatherGroups) -> Tensor:
    weights = subtract_group_maximum(items, reduce, gather).exp_()
    return weights / gather(reduce(weights, "sum"))


def subtract_group_maximum(items: Tensor, reduce: ReduceGroups, gather: GatherGroups) -> Tensor:
    return items - gather(reduce(items.detach(), "max"))
