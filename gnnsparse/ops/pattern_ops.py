"""SpMM, transposed SpMM and SDDMM, as the three contractions of one trilinear operation (see trilinear.py)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.cache import Cache
from gnnsparse.kernels.copies import can_copy, expand_rows
from gnnsparse.kernels.memory import allocate_empty
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.sddmm import sddmm
from gnnsparse.kernels.spmm import spmm
from gnnsparse.ops.operands import cast
from gnnsparse.ops.trilinear import LEFT, OUT, Shapes, TrilinearOp
from gnnsparse.symbolic_pattern import AnyPattern

SYMMETRIC_SUM = "symmetric_sum"


class FixedValues:
    """Private, immutable values, so that tensors derived from them can be cached."""

    __slots__ = ("cache", "preserves_symmetry", "value")

    def __init__(self, value: Tensor, preserves_symmetry: bool = False) -> None:
        self.value = value
        self.preserves_symmetry = preserves_symmetry  # whether the matrix is symmetric if its pattern is
        self.cache = Cache(value.device)


Weights = Tensor | FixedValues | None


class _PatternOp(TrilinearOp):
    """The operands are ``out`` of shape ``(row_count, F)``, values ``(nnz,)`` and ``x`` ``(column_count, F)``."""

    __slots__ = ("pattern", "reduce")

    pattern: Any  # `contract` needs a Pattern; the other methods also accept a SymbolicPattern
    reduce: str

    def get_shapes(self, output_index: int, lhs: Any, rhs: Any) -> Shapes:
        pattern, width = self.pattern, (rhs if output_index == OUT else lhs).size(1)
        return (pattern.row_count, width), (pattern.nnz,), (pattern.column_count, width)

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        return self.reduce, [self.pattern]


def _is_row_expansion(pattern: Any, row_features: Tensor, value: Tensor | None) -> bool:
    """Whether the transposed product only copies each row to its entries, which needs no transposed pattern."""
    return pattern.is_segments and value is None and pattern.nnz > 0 and can_copy(row_features)


class Sum(_PatternOp):
    """``sum(out[row[e]] * value[e] * x[col[e]])``. For a mean, each row is divided by its length."""

    __slots__ = ("fixed", "preserves_symmetry")

    def __init__(
        self,
        pattern: AnyPattern,
        reduce: str = "sum",
        fixed: FixedValues | None = None,
        preserves_symmetry: bool = False,
    ) -> None:
        self.pattern, self.reduce, self.fixed = pattern, reduce, fixed
        self.preserves_symmetry = preserves_symmetry or (
            fixed is not None and fixed.preserves_symmetry and reduce == "sum"
        )

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        return SYMMETRIC_SUM if self.preserves_symmetry else self.reduce, [self.pattern]

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Tensor | None = None) -> Tensor:
        pattern, is_mean = self.pattern, self.reduce == "mean"
        if output_index == OUT:
            return spmm(pattern.get_plan(rhs), lhs, rhs, self.reduce, bias)
        if output_index == LEFT and not is_mean:
            return sddmm(pattern.get_plan(rhs), lhs, rhs, dtype)
        accumulator_dtype = get_accumulator_dtype(dtype)
        if output_index == LEFT:
            return cast(self._divide_by_row_length(sddmm(pattern.get_plan(rhs), lhs, rhs, accumulator_dtype)), dtype)
        if _is_row_expansion(pattern, lhs, rhs):
            scaled = lhs * self._compute_inverse_row_lengths(accumulator_dtype).unsqueeze(1) if is_mean else lhs
            return expand_rows(pattern.rowptr, pattern.nnz, cast(scaled, dtype))
        weights = self._get_transposed_weights(rhs, accumulator_dtype)
        return spmm(pattern.transposed().get_plan(lhs), weights, lhs, "sum")

    def _compute_inverse_row_lengths(self, dtype: torch.dtype) -> Tensor:
        return self.pattern.rowcount().to(dtype).reciprocal()

    def _divide_by_row_length(self, value: Tensor) -> Tensor:
        return value / self.pattern.rowcount().index_select(0, self.pattern.row())

    def _get_transposed_weights(self, value: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """The values in the transposed pattern's order, with the divisor of a mean applied."""
        pattern, fixed = self.pattern, self.fixed
        if value is None:
            if self.reduce == "sum":
                return None
            return pattern.get_cached(
                ("transposed mean", dtype),
                lambda: self._compute_inverse_row_lengths(dtype).index_select(0, pattern.transposed().col),
            )
        if self.preserves_symmetry and pattern.transposed() is pattern:
            return value

        def reorder() -> Tensor:
            weights = value if self.reduce == "sum" else self._divide_by_row_length(cast(value, dtype))
            return weights.index_select(0, pattern.get_csc_order())

        return reorder() if fixed is None else fixed.cache.get(("transposed", self.reduce, value.dtype, dtype), reorder)


class Extremum(_PatternOp):
    """A min or max. The first contraction finds ``arg_indices``; later ones sum over only those terms."""

    __slots__ = ("arg_indices",)

    def __init__(self, pattern: AnyPattern, reduce: str) -> None:
        self.pattern, self.reduce = pattern, reduce
        self.arg_indices: Tensor | None = None

    def get_aux_outputs(self) -> list[Tensor]:
        return [] if self.arg_indices is None else [self.arg_indices]

    def create_fake_aux_outputs(self, rhs: Any) -> list[Tensor]:
        return [rhs.new_empty((self.pattern.row_count, rhs.size(1)), dtype=torch.int32)]

    def set_aux_outputs(self, aux_outputs: list[Tensor]) -> None:
        (self.arg_indices,) = aux_outputs

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: None = None) -> Tensor:
        pattern, arg_indices = self.pattern, self.arg_indices
        if arg_indices is None:
            self.arg_indices = allocate_empty(rhs, (pattern.row_count, rhs.size(1)), torch.int32)
            return spmm(pattern.get_plan(rhs), lhs, rhs, self.reduce, arg_indices=self.arg_indices)
        if output_index == OUT:
            return spmm(pattern.get_plan(rhs), lhs, rhs, "selected", arg_indices=arg_indices)
        if output_index == LEFT:
            return sddmm(pattern.get_plan(rhs), lhs, rhs, dtype, arg_indices)
        if _is_row_expansion(pattern, lhs, rhs):  # an empty row adds zeros to entry 0
            is_empty = (pattern.rowcount() == 0).unsqueeze(1)
            out = allocate_empty(lhs, (pattern.nnz, lhs.size(1)), dtype).zero_()
            return out.scatter_add_(0, arg_indices.long().masked_fill_(is_empty, 0), lhs.masked_fill(is_empty, 0))
        order = pattern.get_csc_order()
        weights = None if rhs is None else rhs.index_select(0, order)
        plan = pattern.transposed().get_plan(lhs)
        return spmm(plan, weights, lhs, "selected", arg_indices=arg_indices, entry_ids=order.int())
