"""A row gather and its adjoint, the scatter sum, as two contractions of one trilinear operation (see trilinear.py)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.memory import allocate_empty
from gnnsparse.kernels.scatter import can_scatter, scatter
from gnnsparse.ops.pattern_ops import Sum
from gnnsparse.ops.trilinear import OUT
from gnnsparse.symbolic_pattern import AnyPattern


class Selection(Sum):
    """``Sum`` over the pattern whose row i has the single entry ``index[i]``.

    ``index`` is validated, contiguous and private. A gather and a small scatter need no pattern, so
    ``get_gather_pattern`` is called only when one is used.
    """

    __slots__ = ("_get_gather_pattern", "_group_count", "_index")

    def __init__(self, index: Tensor, group_count: int, get_gather_pattern: Callable[[], AnyPattern]) -> None:
        self._index, self._group_count, self._get_gather_pattern = index, group_count, get_gather_pattern
        self.reduce, self.fixed, self.preserves_symmetry = "sum", None, False

    @property
    def pattern(self) -> Any:
        return self._get_gather_pattern()

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Tensor | None = None) -> Tensor:
        index, group_count = self._index, self._group_count
        if output_index == OUT:
            gathered = allocate_empty(rhs, (index.size(0), rhs.size(1)), dtype)
            torch.index_select(rhs.contiguous().squeeze(1), 0, index, out=gathered.squeeze(1))
            return gathered
        if can_scatter(lhs, index.size(0), group_count) and (out := scatter(lhs, index, group_count)) is not None:
            return out
        return super().contract(output_index, dtype, lhs, rhs, bias)

    def compute_group_maxima(self, items: Tensor) -> Tensor | None:
        """Each group's maximum, without a gradient, or None if ``scatter`` rejects the call.

        ``items`` must satisfy ``can_scatter``.
        """
        return scatter(items, self._index, self._group_count, is_max=True)
