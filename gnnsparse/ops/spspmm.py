"""Sparse times sparse."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels import masked_spspmm as masked_kernel
from gnnsparse.kernels import spspmm as spspmm_kernel
from gnnsparse.kernels.csr import Csr
from gnnsparse.kernels.memory import resolve_layout
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.tracing import is_traced
from gnnsparse.ops.operands import cast, cast_weights, check_value, get_autocast_dtype, get_result_dtype
from gnnsparse.ops.trilinear import LEFT, OUT, Shapes, TrilinearOp, select_route
from gnnsparse.pattern import Pattern
from gnnsparse.structure.coalesce import get_coalesced_pattern, sum_duplicates
from gnnsparse.structure.convert import convert_csr
from gnnsparse.symbolic_pattern import CSR, AnyPattern, SymbolicPattern, to_symbolic

type Matrix = tuple[Pattern, Tensor | None]
# A masked product is fastest with its right operand transposed. That sort pays off if the operand has at most this
# many times the entries of the left operand and the mask. The gradient of a full product is usually far larger.
MAX_TRANSPOSE_RATIO = 4


def spspmm(a: Pattern, a_value: Tensor | None, b: Pattern, b_value: Tensor | None, mask: Pattern | None) -> Matrix:
    """``a @ b``, at the entries of ``mask`` if there is one. Without values or a mask, the result has no values."""
    check_shapes(a, b, mask)
    values = [(value, pattern) for value, pattern in ((a_value, a), (b_value, b)) if value is not None]
    for value, pattern in values:
        check_value(value, pattern)
    is_pattern_only = not values and mask is None
    if is_pattern_only and not is_traced():
        return _multiply(get_coalesced_pattern(a), None, get_coalesced_pattern(b), None, None)

    dtypes = [get_autocast_dtype(value) for value, _ in values] or [torch.get_default_dtype()]
    dtype = get_result_dtype(torch.promote_types(dtypes[0], dtypes[-1]), None)
    kernel_dtype = dtype if dtype in SCALAR_TYPES else get_accumulator_dtype(dtype)
    lhs, rhs = (None if value is None else cast_weights(value, kernel_dtype) for value in (a_value, b_value))
    op = SparseProduct(a, b, mask)
    value = select_route(lhs, rhs)(op, OUT, kernel_dtype, lhs, rhs, None)
    out = op.out
    if isinstance(out, SymbolicPattern):
        out = Pattern(out.indices[0], out.indices[1], b.column_count, is_distinct=True)
    return out, None if is_pattern_only else cast(value, dtype)


class SparseProduct(TrilinearOp):
    """``sum(out[i, j] * a[i, k] * b[k, j])``. The first contraction computes the pattern of ``out``."""

    __slots__ = ("a", "b", "mask", "out")

    def __init__(self, a: Any, b: Any, mask: Any = None) -> None:
        self.a, self.b, self.mask = a, b, mask
        self.out: Any = mask if isinstance(mask, Pattern) and mask.is_distinct else None

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: None = None) -> Tensor:
        if isinstance(self.out, SymbolicPattern):
            self.out = convert_csr(self.out.indices[0], self.out.indices[1], self.a.row_count, self.b.column_count)
        a, b, out = self.a, self.b, self.out
        if output_index == LEFT:
            right = _coalesce(b, rhs, dtype)
            value = _multiply_masked((out, lhs), right, get_coalesced_pattern(a), dtype, transposed=True)
            return _expand_to_duplicates(a, value)
        if output_index != OUT:
            left = _transpose(*_coalesce(a, rhs, dtype))
            return _expand_to_duplicates(b, _multiply_masked(left, (out, lhs), get_coalesced_pattern(b), dtype))

        left, right = _coalesce(a, lhs, dtype), _coalesce(b, rhs, dtype)
        if self.mask is None and (out is None or out is _find_product_pattern(left[0], right[0])):
            self.out, product = _multiply(*left, *right, dtype)
            assert product is not None
            return product
        self.out = out or get_coalesced_pattern(self.mask)
        return _multiply_masked(left, right, self.out, dtype)

    def get_shapes(self, output_index: int, lhs: Any, rhs: Any) -> Shapes:
        return (-1 if self.out is None else self.out.nnz,), (self.a.nnz,), (self.b.nnz,)

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        return "sparse", [self.a, self.b] if self.mask is None else [self.a, self.b, self.mask]

    def get_aux_outputs(self) -> list[Tensor]:
        return [] if self.out is None else to_symbolic(self.out).indices

    def create_fake_aux_outputs(self, rhs: Any) -> list[Tensor]:
        rowptr, col = self.a.indices
        return [torch.empty_like(rowptr), col.new_empty(torch.library.get_ctx().new_dynamic_size())]

    def set_aux_outputs(self, aux_outputs: list[Tensor]) -> None:
        self.out = SymbolicPattern(CSR, aux_outputs, self.a.row_count, self.b.column_count)


def _coalesce(pattern: Pattern, value: Tensor | None, dtype: torch.dtype) -> Matrix:
    distinct, sums = sum_duplicates(pattern, value)
    return distinct, sums if sums is value or sums is None else cast(sums, get_accumulator_dtype(dtype))


def _expand_to_duplicates(pattern: Pattern, distinct_value: Tensor) -> Tensor:
    """Copies the value of each distinct entry to all its duplicates in ``pattern``."""
    distinct = get_coalesced_pattern(pattern)
    if distinct is pattern:
        return distinct_value
    distinct_ids = pattern.get_cached("distinct entry", lambda: torch.searchsorted(distinct.keys(), pattern.keys()))
    return distinct_value.index_select(0, distinct_ids)


def _find_product_pattern(a: Pattern, b: Pattern) -> Pattern | None:
    return reference() if (reference := a.products.get(b)) else None


def _multiply(
    a: Pattern, a_value: Tensor | None, b: Pattern, b_value: Tensor | None, dtype: torch.dtype | None
) -> Matrix:
    out = _find_product_pattern(a, b)
    if out is not None and dtype is None:
        return out, None
    cached_indices = None if out is None else (out.rowptr, out.col)
    rowptr, col, value = spspmm_kernel.spspmm(_to_csr(a, a_value), _to_csr(b, b_value), dtype, cached_indices)
    if out is None:
        out = Pattern(rowptr, col, b.column_count, is_distinct=True)
        a.products[b] = weakref.ref(out)
    return out, value


def _multiply_masked(
    left: Matrix, right: Matrix, mask: Pattern, dtype: torch.dtype, transposed: bool = False
) -> Tensor:
    """``left @ right``, or ``left @ right.T``, at the mask's entries: the masked product and both gradients."""
    if 0 in (left[0].nnz, right[0].nnz, mask.nnz):
        return mask.col.new_zeros(mask.nnz, dtype=dtype)
    max_transpose_size = MAX_TRANSPOSE_RATIO * (left[0].nnz + mask.nnz + mask.row_count)
    if not transposed and right[0].nnz + right[0].column_count <= max_transpose_size:
        right, transposed = _transpose(*right), True
    operands = _to_csr(*left).widen_values(), _to_csr(*right).widen_values(), transposed
    sum_dtype = get_accumulator_dtype(dtype)
    if mask.col.is_cpu:
        return cast(masked_kernel.multiply_on_cpu(*operands, mask.get_plan(), sum_dtype), dtype)
    directories = _get_directory(left[0]) if transposed else None, _get_directory(right[0])
    return cast(masked_kernel.multiply_on_cuda(*operands, (mask.row(), mask.col), directories, sum_dtype), dtype)


def _get_directory(pattern: Pattern) -> Tensor:
    return pattern.get_cached(
        "directory", lambda: masked_kernel.build_directory(pattern.get_plan(), pattern.column_count)
    )


def _transpose(pattern: Pattern, value: Tensor | None) -> Matrix:
    value = None if value is None else value.index_select(0, pattern.get_csc_order())
    return pattern.transposed(), value


def _to_csr(pattern: Pattern, value: Tensor | None) -> Csr:
    return Csr(pattern.rowptr, pattern.col, None if value is None else resolve_layout(value), pattern.column_count)


def check_shapes(a: Pattern, b: Pattern, mask: Pattern | None) -> None:
    if a.column_count != b.row_count:
        raise ValueError(
            f"cannot multiply sparse matrices of shapes {(a.row_count, a.column_count)} and "
            f"{(b.row_count, b.column_count)}; the second needs {a.column_count} rows"
        )
    shape = (a.row_count, b.column_count)
    if mask is not None and (mask.row_count, mask.column_count) != shape:
        raise ValueError(f"the mask must have the product's shape {shape}; got {(mask.row_count, mask.column_count)}")
    for name, other in (("second matrix", b), ("mask", mask)):
        if other is not None and other.device != a.device:
            raise ValueError(f"the {name} is on {other.device}, but the first matrix is on {a.device}")
