"""Groups of items, with the two operations from which every scatter function is built: reduce and gather."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import ROW_BYTES, check_groups_fit
from gnnsparse.kernels.copies import can_copy
from gnnsparse.kernels.host_memory import LARGE_BYTES
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.tracing import is_traced
from gnnsparse.ops.operands import cast, check_operand, check_width
from gnnsparse.ops.scalar_scatter import count_indices, reduce_scalars
from gnnsparse.ops.segments import gather_at_entries, reduce_items
from gnnsparse.ops.selection import Selection
from gnnsparse.ops.trilinear import OUT, RIGHT, contract, requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.scatter.algorithms import Algorithm, can_use_index_add, can_use_scatter_kernel, select_algorithm
from gnnsparse.scatter.axes import Axes
from gnnsparse.scatter.indices import ScatterIndex, SingleUseIndex


class Groups(ABC):
    """``size`` groups of ``length`` items in each batch. Operands are matrices, as ``axes.flatten`` returns them."""

    axes: Axes
    size: int
    length: int

    @abstractmethod
    def get_pattern(self) -> Any:
        """The pattern with a row for each group and a column for each item, or None if the groups were traced."""

    @abstractmethod
    def reduce(self, items: Tensor, reduce: str) -> Tensor:
        """``(groups, width)`` from ``(items, width)``. An empty group gives 0."""

    @abstractmethod
    def gather(self, group_values: Tensor) -> Tensor:
        """``(items, width)`` from ``(groups, width)``. An item outside all groups gets 0."""

    @abstractmethod
    def count_items(self) -> Tensor:
        """The number of items in each group, of shape ``(groups, 1)``."""

    def multiply(self, items: Tensor) -> Tensor:
        """``reduce`` for the product. An empty group gives 1."""
        return multiply_by_pattern(self.get_pattern(), items)


class SegmentGroups(Groups):
    """Groups of consecutive items."""

    def __init__(self, axes: Axes, pattern: Pattern, size: int, length: int) -> None:
        self.axes, self._pattern, self.size, self.length = axes, pattern, size, length

    def get_pattern(self) -> Pattern:
        return self._pattern

    def reduce(self, items: Tensor, reduce: str) -> Tensor:
        return reduce_items(self._pattern, items, reduce)

    def gather(self, group_values: Tensor) -> Tensor:
        pattern = self._pattern
        if pattern.nnz != pattern.column_count:
            return cast(reduce_items(pattern, group_values, "transposed"), group_values.dtype)
        if can_copy(group_values):
            return gather_at_entries(pattern, group_values, 0)
        return gather_at_entries(pattern, group_values.squeeze(1), 0).view(pattern.nnz, group_values.size(1))

    def count_items(self) -> Tensor:
        return self._pattern.rowcount().unsqueeze(1)


class IndexGroups(Groups):
    """Groups in any order. The index is sorted only if the selected algorithm needs it."""

    def __init__(self, axes: Axes, index: ScatterIndex | SingleUseIndex, size: int, length: int) -> None:
        """``index`` covers all batches."""
        self.axes, self._index, self.size, self.length = axes, index, size, length

    def get_pattern(self) -> Any:
        return self._index.get_scatter_pattern()

    def reduce(self, items: Tensor, reduce: str) -> Tensor:
        index = self._index
        algorithm = select_algorithm(index, items, reduce)
        if algorithm is Algorithm.INDEX_ADD:
            check_groups_fit(items.device, index.size, 2 * items.size(1) * items.element_size())
            sums = items.new_zeros(index.size, items.size(1)).index_add(0, index.index, items)
            return sums if reduce == "sum" else self._divide_by_counts(sums)
        if algorithm is Algorithm.SCALAR_SCATTER:
            # The caller may modify the index before the backward pass.
            positions = index.index.to(torch.int64, copy=requires_autograd(items))
            return reduce_scalars(items.squeeze(1), positions, index.size, reduce).unsqueeze(1)
        if algorithm is Algorithm.SCATTER_KERNEL:
            if reduce == "sum":
                return self._sum_by_selection(items)
            if reduce == "mean":
                sums = self._sum_by_selection(cast(items, get_accumulator_dtype(items.dtype)))
                return cast(self._divide_by_counts(sums), items.dtype)
            if (maxima := self._create_selection(items).compute_group_maxima(items)) is not None:
                return maxima
        if algorithm is Algorithm.TRANSPOSED_PRODUCT:
            if index.is_reused and items.is_floating_point():  # the same product, with a plain gather as its gradient
                return self._sum_by_selection(items)
            return reduce_items(index.get_gather_pattern(), items, "transposed")  # type: ignore[arg-type]
        return reduce_items(index.get_scatter_pattern(), items, reduce)

    def gather(self, group_values: Tensor) -> Tensor:
        index = self._index
        if not requires_autograd(group_values):
            nbytes = index.length * group_values.size(1) * group_values.element_size()
            # A Selection allocates a large result from the memory pool.
            use_selection = index.is_reused and not is_traced() and nbytes >= LARGE_BYTES
        elif index.is_reused:  # the gradient of `index_select` is `index_add`
            use_selection = not can_use_index_add(index, group_values)
        elif can_use_scatter_kernel(index, group_values):
            use_selection = True
        else:
            return reduce_items(index.get_gather_pattern(), group_values, "sum")  # type: ignore[arg-type]
        if use_selection and (group_values.is_floating_point() or group_values.is_complex()):
            return contract(self._create_selection(group_values), OUT, group_values.dtype, None, group_values)
        if group_values.size(1) != 1:  # ONNX cannot squeeze such a dimension
            return group_values.index_select(0, index.index)
        # `index_select` is several times faster without a second dimension of size 1.
        return group_values.squeeze(1).index_select(0, index.index).unsqueeze(1)

    def count_items(self) -> Tensor:
        index = self._index
        check_groups_fit(index.device, index.size, ROW_BYTES)
        return count_indices(cast(index.index, torch.int64), index.size).unsqueeze(1)

    def _divide_by_counts(self, sums: Tensor) -> Tensor:
        return sums / self.count_items().clamp_(min=1).to(sums.dtype)

    def _sum_by_selection(self, items: Tensor) -> Tensor:
        return contract(self._create_selection(items), RIGHT, items.dtype, items, None)

    def _create_selection(self, x: Tensor) -> Selection:
        check_operand("the features" if self._index.is_reused else "src", x, self._index)  # type: ignore[arg-type]
        check_width(x.size(1))
        return self._index.create_selection()


def multiply_by_pattern(pattern: Pattern, items: Tensor) -> Tensor:
    """Multiplies adjacent items pairwise until each group has one. No item is read twice, so no gradient is a sum."""
    check_operand("src", items, pattern)
    items, counts = items.index_select(0, pattern.col.long()), pattern.rowcount()
    for _ in range((int(counts.max()) - 1).bit_length() if pattern.nnz else 0):
        ends = counts.cumsum(0).repeat_interleave(counts, output_size=items.size(0))
        is_right = (ends - torch.arange(items.size(0), device=items.device)) % 2 == 1
        right_ids, left_ids = is_right.nonzero().squeeze(1), (~is_right).nonzero().squeeze(1)
        factors = torch.ones_like(items).index_copy_(0, left_ids + 1, items.index_select(0, left_ids))
        items, counts = items.index_select(0, right_ids) * factors.index_select(0, right_ids), (counts + 1) // 2
    return items.new_ones(pattern.row_count, items.size(1)).index_copy_(0, counts.nonzero().squeeze(1), items)
