"""The operators ``torch.ops.gnnsparse.*``, which represent the products under torch.compile, export and func.

They take patterns as index tensors (symbolic_pattern.py), and look up the patterns and their caches when they run.
Eager calls bypass them, because the dispatcher would double a call's overhead. Exported programs store the operators'
names and schemas, argument names included, and the keys of ``TRILINEAR_OPS``: none of those may change.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import (
    KEYS_AFTER_AUTOGRAD,
    SingleLevelFunction,
    dispatch_below_autograd,
    enable_single_level_function,
    is_forward_ad_enabled,
    set_forward_ad_enabled,
)
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.tracing import disable_dispatch
from gnnsparse.ops import normalize
from gnnsparse.ops.linear import DenseProduct
from gnnsparse.ops.pattern_ops import SYMMETRIC_SUM, Extremum, Sum
from gnnsparse.ops.spspmm import SparseProduct, check_shapes
from gnnsparse.ops.trilinear import INPUT_INDICES, LEFT, OUT, RIGHT, TrilinearOp, TrilinearRule, get_operator_arguments
from gnnsparse.pattern import Pattern
from gnnsparse.structure.convert import Conversion, convert_csr, convert_edge_index
from gnnsparse.structure.self_loops import add_missing_self_loops, get_loop_sources
from gnnsparse.symbolic_pattern import CSR, LOOPS, AnyPattern, SymbolicPattern, unflatten_patterns

TRILINEAR_OPS: dict[str, Callable[..., TrilinearOp]] = {
    "sum": Sum,
    "mean": partial(Sum, reduce="mean"),
    SYMMETRIC_SUM: partial(Sum, preserves_symmetry=True),
    "min": partial(Extremum, reduce="min"),
    "max": partial(Extremum, reduce="max"),
    "sparse": SparseProduct,
    "dense": DenseProduct,
}
PATTERN_SCHEMA = "str recipes, Tensor[] indices, SymInt[] sizes"
library = torch.library.Library("gnnsparse", "DEF")


def define_operator(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Registers ``gnnsparse::name`` with the implementation ``run`` and the shape function ``fake``."""
    # The compiler's CUDA graphs copy new inputs over the recorded ones, which would leave a recorded plan stale.
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gnnsparse::{name}", fake, lib=library)


def _convert_indices(symbolic: SymbolicPattern) -> Conversion:
    """The pattern of the index tensors, without added self-loops."""
    layout, shape = symbolic.layout.removesuffix(LOOPS), (symbolic.row_count, symbolic.column_count)
    if symbolic.layout.endswith(LOOPS):
        normalize.check_square(symbolic)
    if layout == CSR:
        return convert_csr(symbolic.indices[0], symbolic.indices[1], *shape), None
    return convert_edge_index(symbolic.indices[0], shape, layout)


def resolve_pattern(symbolic: SymbolicPattern) -> Pattern:
    """The pattern that ``symbolic`` describes, now that its index tensors hold data."""
    pattern, _ = _convert_indices(symbolic)
    return add_missing_self_loops(pattern) if symbolic.layout.endswith(LOOPS) else pattern


def _pad_entries(entry_values: Tensor, length: int, fill: int = 0) -> Tensor:
    """Always returns a new tensor, because the compiler reuses an operator's result as scratch memory."""
    return torch.nn.functional.pad(entry_values, (0, length - entry_values.size(0)), value=fill)


# gnnsparse::contract


def _create_op(name: str, patterns: Sequence[AnyPattern], aux_outputs: list[Tensor]) -> TrilinearOp:
    op = TRILINEAR_OPS[name](*patterns)
    if aux_outputs:
        op.set_aux_outputs(aux_outputs)
    return op


def _create_symbolic_op(name: str, layouts: str, indices: list[Tensor], sizes: list[int]) -> TrilinearOp:
    """The inverse of ``get_operator_arguments``, on symbolic patterns."""
    tensors = iter(indices)
    return _create_op(name, unflatten_patterns(layouts, tensors, sizes), list(tensors))


@disable_dispatch
def _run_contraction(name: str, layouts: str, indices: list[Tensor], sizes: list[int], *arguments: Any) -> list[Tensor]:
    output_index, dtype, *operands = arguments
    symbolic_op = _create_symbolic_op(name, layouts, indices, sizes)
    _check_operands(symbolic_op, indices, output_index, dtype, *operands)
    symbolic_patterns: Sequence[Any] = symbolic_op.get_definition()[1]
    patterns = [resolve_pattern(symbolic) for symbolic in symbolic_patterns]
    op = _create_op(name, patterns, symbolic_op.get_aux_outputs())
    if isinstance(op, SparseProduct):
        check_shapes(op.a, op.b, op.mask)
    is_padded = layouts.endswith(LOOPS)
    if is_padded and output_index != LEFT and operands[position := INPUT_INDICES[output_index].index(LEFT)] is not None:
        operands[position] = operands[position][: patterns[0].nnz]

    out = op.contract(output_index, dtype, *operands)
    if is_padded and output_index == LEFT:
        out = _pad_entries(out, symbolic_patterns[0].nnz)
    aux_outputs = [] if symbolic_op.get_aux_outputs() else op.get_aux_outputs()
    # A sparse product's auxiliary outputs are a pattern's private indices.
    return [out, *(tensor.clone() if name == "sparse" else tensor for tensor in aux_outputs)]


def _check_operands(
    op: TrilinearOp, indices: list[Tensor], output_index: int, dtype: torch.dtype, *inputs: Any
) -> None:
    """A loaded program may be corrupt, and the kernels do not validate their arguments."""
    lhs, rhs, bias = inputs
    shapes, aux_outputs = op.get_shapes(output_index, lhs, rhs), op.get_aux_outputs()
    operands = [tensor for tensor in inputs if tensor is not None]
    lhs_index, rhs_index = INPUT_INDICES[output_index]
    expected_shapes = [(lhs, shapes[lhs_index]), (rhs, shapes[rhs_index])]
    if isinstance(op, Extremum):
        expected_shapes.append((op.arg_indices, shapes[OUT]))
    dtypes = {dtype, *(tensor.dtype for tensor in operands)}
    matrix_dtypes = {tensor.dtype for tensor in operands if tensor.dim() == 2}
    if len(shapes[output_index]) == 2:
        matrix_dtypes.add(dtype)
    if not (
        all(tensor is None or tensor.shape == shape for tensor, shape in expected_shapes)
        and (bias is None or (bias.shape in (shapes[OUT], shapes[OUT][1:]) and bias.dtype is dtype))
        and dtypes <= SCALAR_TYPES.keys()
        and len(set(map(get_accumulator_dtype, dtypes))) == 1
        and len(matrix_dtypes) <= 1
        and all(dtypes <= {matrix_dtype, get_accumulator_dtype(matrix_dtype)} for matrix_dtype in matrix_dtypes)
        and (output_index == OUT or isinstance(op, Sum | DenseProduct) or aux_outputs)
        and len({tensor.device for tensor in (*operands, *indices)}) == 1
        and all(tensor.dtype in (torch.int32, torch.int64) and tensor.is_contiguous() for tensor in aux_outputs)
    ):
        actual = [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in operands]
        raise ValueError(f"a product with operand shapes {shapes} and dtype {dtype} cannot take the operands {actual}")
    for tensor in (*operands, *aux_outputs):  # the caller cannot check tensors that are symbolic or wrapped
        check_storage_size(tensor)


def _fake_contraction(
    name: str, layouts: str, indices: list[Tensor], sizes: list[int], *arguments: Any
) -> list[Tensor]:
    output_index, dtype, lhs, rhs, _ = arguments
    op = _create_symbolic_op(name, layouts, indices, sizes)
    aux_outputs = [] if op.get_aux_outputs() else op.create_fake_aux_outputs(rhs)
    if aux_outputs:
        op.set_aux_outputs(aux_outputs)
    shape = op.get_shapes(output_index, lhs, rhs)[output_index]
    return [(indices or [lhs])[0].new_empty(shape, dtype=dtype), *aux_outputs]


class _RedispatchOp(TrilinearOp):
    """Wraps an operation so that its contraction redispatches the operator to the keys after autograd."""

    requires_operator = True

    def __init__(self, op: TrilinearOp, keys: torch.DispatchKeySet) -> None:
        self.op, self.keys = op, keys & KEYS_AFTER_AUTOGRAD
        self.is_grad_enabled, self.is_forward_ad_enabled = torch.is_grad_enabled(), is_forward_ad_enabled()
        self.new_aux_outputs: list[Tensor] = []

    def contract(self, *arguments: Any) -> Tensor:
        out: Tensor
        # An autograd function disables gradients, but outer levels of torch.func still need them.
        with (
            torch.set_grad_enabled(self.is_grad_enabled),
            set_forward_ad_enabled(self.is_forward_ad_enabled),
            dispatch_below_autograd(),
        ):
            operator = torch.ops.gnnsparse.contract.default
            out, *self.new_aux_outputs = operator.redispatch(self.keys, *get_operator_arguments(self.op), *arguments)
        if self.new_aux_outputs:
            self.op.set_aux_outputs(self.new_aux_outputs)
        return out

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        return self.op.get_definition()

    def get_aux_outputs(self) -> list[Tensor]:
        return self.op.get_aux_outputs()

    def get_saved_tensors(self) -> Sequence[Tensor]:
        return get_operator_arguments(self.op)[2]


class _ContractSingleLevel(TrilinearRule, SingleLevelFunction):
    """Differentiates one level of torch.func at a time, like a built-in operator."""


def _contract_with_autograd(keys: torch.DispatchKeySet, *arguments: Any) -> list[Tensor]:
    op = _RedispatchOp(_create_symbolic_op(*arguments[:4]), keys)
    # The function is applied unconditionally: during tracing, nothing shows whether an operand has a tangent.
    with enable_single_level_function():
        out = _ContractSingleLevel.apply(op, *arguments[4:])  # type: ignore[attr-defined]
    return [out, *op.new_aux_outputs]


def _vmap_contraction(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int | None]]:
    name, layouts, indices, sizes, output_index, dtype, *operands = arguments
    index_dims, operand_dims = in_dims[2], list(in_dims[6:])
    contract = partial(torch.ops.gnnsparse.contract, name, layouts)
    are_indices_shared = all(dim is None for dim in index_dims)
    dense_position = int(output_index == OUT)
    dense_dim, value_dim = operand_dims[dense_position], operand_dims[1 - dense_position]
    is_sum = name in ("sum", "mean", SYMMETRIC_SUM) and output_index in (OUT, RIGHT) and operands[2] is None
    if is_sum and are_indices_shared and dense_dim is not None and value_dim is None:
        node_major = operands[dense_position].movedim(dense_dim, 1)  # fold the batch into the features, as spmm does
        operands[dense_position] = node_major.flatten(1)
        (out,) = contract(indices, sizes, output_index, dtype, *operands)
        return [out.unflatten(1, node_major.shape[1:])], [1]

    def select_sample(tensors: Sequence[Any], batch_dims: Sequence[int | None], sample_index: int) -> list[Any]:
        pairs = zip(tensors, batch_dims, strict=True)
        return [tensor if dim is None else tensor.select(dim, sample_index) for tensor, dim in pairs]

    results = [
        contract(
            select_sample(indices, index_dims, i), sizes, output_index, dtype, *select_sample(operands, operand_dims, i)
        )
        for i in range(info.batch_size)
    ]
    stacked = [torch.stack(outputs) for outputs in zip(*results, strict=True)]
    if name == "sparse" and are_indices_shared:  # every sample computes the same pattern
        return [stacked[0], *results[0][1:]], [0, *[None] * len(stacked[1:])]
    return stacked, [0] * len(stacked)


define_operator(
    "contract",
    f"(str form, {PATTERN_SCHEMA}, int slot, ScalarType dtype, Tensor? first, Tensor? second, Tensor? addend)"
    " -> Tensor[]",
    _run_contraction,
    _fake_contraction,
)
library.impl("contract", _contract_with_autograd, "Autograd", with_keyset=True)
torch.library.register_vmap("gnnsparse::contract", _vmap_contraction, lib=library)


# Tensors that a layer derives from its graph


def _define_entry_operator(
    name: str, option_schema: str, compute: Callable[..., Tensor], get_dtype: Callable[..., torch.dtype]
) -> None:
    """Defines an operator whose result has one element for each entry of a symbolic pattern, padding included."""

    def run(layouts: str, indices: list[Tensor], sizes: list[int], *options: Any) -> Tensor:
        (symbolic,) = unflatten_patterns(layouts, iter(indices), sizes)
        return compute(symbolic.nnz, *_convert_indices(symbolic), *options)

    def fake(layouts: str, indices: list[Tensor], sizes: list[int], *options: Any) -> Tensor:
        (symbolic,) = unflatten_patterns(layouts, iter(indices), sizes)
        return indices[0].new_empty(symbolic.nnz, dtype=get_dtype(*options))

    define_operator(name, f"({PATTERN_SCHEMA}{option_schema}) -> Tensor", run, fake)


def _compute_edge_order(length: int, pattern: Pattern, order: Tensor | None) -> Tensor:
    return torch.arange(length, device=pattern.device) if order is None else order.to(torch.int64, copy=True)


def _compute_loop_sources(length: int, pattern: Pattern, _: Tensor | None) -> Tensor:
    return _pad_entries(get_loop_sources(pattern).long(), length, pattern.nnz)


def _compute_gcn_weights(
    length: int, pattern: Pattern, _: Tensor | None, fill: float | None, dtype: torch.dtype
) -> Tensor:
    normalize.check_square(pattern)
    return _pad_entries(normalize.normalize_pattern(pattern, fill, dtype).value, length)


def _vmap_isolated(info: Any, in_dims: Sequence[int], degree: Tensor) -> tuple[Tensor, int]:
    return torch.ops.gnnsparse.isolated(degree.movedim(in_dims[0], -1)), degree.dim() - 1


_define_entry_operator("edge_order", "", _compute_edge_order, lambda: torch.int64)
_define_entry_operator("loop_sources", "", _compute_loop_sources, lambda: torch.int64)
_define_entry_operator("gcn_weights", ", float? fill, ScalarType dtype", _compute_gcn_weights, lambda _, dtype: dtype)
define_operator("isolated", "(Tensor degree) -> Tensor", normalize.find_isolated_nodes, lambda degree: degree == 0)
torch.library.register_vmap("gnnsparse::isolated", _vmap_isolated, lib=library)
