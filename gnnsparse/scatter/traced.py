"""Groups under torch.compile and torch.export. Operators validate the indices when the program runs.

Exported programs store the names and schemas of these operators, so those may not change.
"""

from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_forward_ad_level
from gnnsparse.ops.decompositions import (
    append_row,
    count_preceding_pointers,
    invalidate_out_of_range,
    register_onnx_decomposition,
)
from gnnsparse.ops.operators import define_operator, library
from gnnsparse.scatter.arguments import infer_group_count, trace_group_count, validate_count, validate_pointers
from gnnsparse.scatter.axes import Axes, offset_batches
from gnnsparse.scatter.groups import Groups, IndexGroups, multiply_by_pattern
from gnnsparse.scatter.indices import ScatterIndex, SingleUseIndex


class TracedGroups(Groups):
    """Groups without a pattern, whose sizes may be symbolic."""

    def __init__(self, axes: Axes, index: Tensor, size: int, length: int, is_padded: bool) -> None:
        """``index`` covers all batches. With ``is_padded``, a last group has the items outside all other groups."""
        self.axes, self.size, self.length, self._is_padded = axes, size, length, is_padded
        self._group_count = size * axes.batch_count
        self._index = ScatterIndex(index, self._group_count + int(is_padded))
        self._groups = IndexGroups(axes, self._index, size, length)

    def get_pattern(self) -> None:
        return None

    def reduce(self, items: Tensor, reduce: str) -> Tensor:
        return self._remove_padding(self._groups.reduce(items, reduce))

    def gather(self, group_values: Tensor) -> Tensor:
        return self._groups.gather(append_row(group_values) if self._is_padded else group_values)

    def count_items(self) -> Tensor:
        return self._remove_padding(self._groups.count_items())

    def multiply(self, items: Tensor) -> Tensor:
        return self._remove_padding(torch.ops.gnnsparse.multiply_groups(items, self._index.index, self._index.size))

    def _remove_padding(self, group_values: Tensor) -> Tensor:
        return group_values.narrow(0, 0, self._group_count) if self._is_padded else group_values


def trace_index_groups(axes: Axes, index: Tensor, size: int | None, length: int) -> Groups:
    """``index`` has shape ``(length,)`` or ``(batch_count, length)``."""
    if size is None:
        size = trace_group_count(index)
    elif not isinstance(size, int | torch.SymInt):  # such as the tensor `index.max() + 1`
        size = trace_group_count(torch.as_tensor(size) - 1)
    index = torch.ops.gnnsparse.validate_index(index, size)
    return TracedGroups(axes, index if index.dim() == 1 else offset_batches(index, size), size, length, False)


def trace_pointer_groups(axes: Axes, indptr: Tensor, length: int | None) -> Groups:
    """``indptr`` has shape ``(batch_count, segments + 1)``. Without ``length``, the items end with the last group."""
    length = trace_group_count(indptr - 1) if length is None else length
    size = indptr.size(1) - 1
    index = count_preceding_pointers(torch.ops.gnnsparse.validate_pointers(indptr, length), length) - 1
    is_inside = ((index >= 0) & (index < size)).flatten()
    return TracedGroups(axes, offset_batches(index, size).where(is_inside, size * axes.batch_count), size, length, True)


# Validation. Both operators return a contiguous int64 copy, so that every use of the indices depends on them.


def _copy_index(index: Tensor) -> Tensor:
    return index.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def _validate_index(index: Tensor, size: int) -> Tensor:
    infer_group_count(index, validate_count(size))
    return _copy_index(index)


def _validate_pointers(indptr: Tensor, length: int) -> Tensor:
    validate_pointers(indptr, length, indptr.size(0))
    return _copy_index(indptr)


def _decompose_pointer_validation(indptr: Tensor, length: int) -> Tensor:
    previous = torch.cat([indptr[:, :1], indptr[:, :-1]], dim=1)
    return invalidate_out_of_range(indptr.masked_fill(indptr < previous, -1), length + 1)


def _fake_validation(index: Tensor, _: int) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


define_operator("validate_index", "(Tensor index, SymInt size) -> Tensor", _validate_index, _fake_validation)
define_operator("validate_pointers", "(Tensor indptr, SymInt length) -> Tensor", _validate_pointers, _fake_validation)
register_onnx_decomposition("validate_index", invalidate_out_of_range)
register_onnx_decomposition("validate_pointers", _decompose_pointer_validation)


# gnnsparse::multiply_groups. It is an operator because its number of steps depends on the largest group.


def _multiply_groups(items: Tensor, index: Tensor, size: int) -> Tensor:
    if get_forward_ad_level() >= 0:  # torch would give the result a tangent of zeros
        raise RuntimeError("a recorded scatter_mul has no forward-mode derivative; call the function itself")
    if items.dim() != 2 or index.shape != items.shape[:1]:
        raise ValueError(f"items of shape {tuple(items.shape)} do not match index of shape {tuple(index.shape)}")
    pattern = SingleUseIndex(index, infer_group_count(index, validate_count(size))).get_scatter_pattern()
    return multiply_by_pattern(pattern, items)


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _compute_factor_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    """An item's gradient is the product of its group's other items."""
    (items, index), size = ctx.saved_tensors, grad.size(0)
    is_zero = items == 0
    nonzero_items = items.masked_fill(is_zero, 1)
    products = torch.ops.gnnsparse.multiply_groups(nonzero_items, index, size)
    zero_counts = index.new_zeros(grad.shape).index_add(0, index, is_zero.long())
    others = (products.index_select(0, index) / nonzero_items).masked_fill(zero_counts[index] > is_zero.long(), 0)
    return grad.index_select(0, index) * others.conj(), None, None


def _decompose_group_product(items: Tensor, index: Tensor, size: int) -> Tensor:
    return items.new_ones(size, items.size(1)).scatter_reduce(0, index.unsqueeze(1).expand_as(items), items, "prod")


define_operator(
    "multiply_groups",
    "(Tensor items, Tensor index, SymInt size) -> Tensor",
    _multiply_groups,
    lambda items, _, size: items.new_empty(size, items.size(1)),
)
torch.library.register_autograd(
    "gnnsparse::multiply_groups", _compute_factor_gradients, setup_context=_save_factors, lib=library
)
register_onnx_decomposition("multiply_groups", _decompose_group_product)
