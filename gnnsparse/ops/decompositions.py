"""Expresses the operators (see operators.py) in gathers and scatters while ``torch.onnx.export`` runs.

ONNX has no sparse product, so these store a value for each entry and feature. They do not sort: the entries of an
``edge_index`` keep its order, followed by any added self-loops. That is consistent because a traced program gets every
order from the operators ``edge_order`` and ``loop_sources``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import FunctionalTensorMode
from gnnsparse.kernels.attention import AttentionSettings
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops import attention_operators, normalize, operators  # noqa: F401  (defines the operators)
from gnnsparse.ops.attention_operators import CommonArguments
from gnnsparse.ops.attention_unfused import compute_node_terms, compute_scores
from gnnsparse.ops.operands import cast
from gnnsparse.ops.trilinear import LEFT, OUT
from gnnsparse.symbolic_pattern import CSR, LOOPS, SymbolicPattern, unflatten_patterns


def register_onnx_decomposition(name: str, decompose: Callable[..., Any]) -> None:
    """Replaces ``gnnsparse::name`` with ``decompose`` when the ONNX exporter functionalizes its graph.

    An entry in torch's decomposition table would also affect fake tensors and Inductor.
    """

    def dispatch(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(operator, types, args, kwargs)
        with mode:
            return decompose(*args, **kwargs)

    torch.library.register_torch_dispatch(f"gnnsparse::{name}", FunctionalTensorMode, dispatch, lib=operators.library)


def invalidate_out_of_range(index: Tensor, size: int) -> Tensor:
    """Moves each invalid index far out of range, so that the runtime raises. ONNX accepts negative indices."""
    index = index.long()
    return index.masked_fill((index < 0) | (index >= size), 1 << 40)


def count_preceding_pointers(pointers: Tensor, length: int) -> Tensor:
    """For each position below ``length``, the number of int64 ``pointers`` up to it, along the last dimension."""
    marks = pointers.new_zeros(*pointers.shape[:-1], length + 1).scatter_add(-1, pointers, torch.ones_like(pointers))
    return marks.cumsum(-1).narrow(-1, 0, length)


def append_row(x: Tensor, fill: float = 0) -> Tensor:
    return torch.cat([x, x.new_full((1, *x.shape[1:]), fill)])


def _scatter_rows(items: Tensor, index: Tensor, size: int, reduce: str, initial: Any) -> Tensor:
    out = items.new_full((size, *items.shape[1:]), initial)
    return out.scatter_reduce(0, index[(...,) + (None,) * (items.dim() - 1)].expand_as(items), items, reduce)


class _Entries:
    """A pattern's coordinates. To keep sizes independent of data, an unused entry is moved to row ``row_count``."""

    def __init__(self, pattern: SymbolicPattern) -> None:
        self.row_count, self.column_count = pattern.row_count, pattern.column_count
        layout = pattern.layout.removesuffix(LOOPS)
        if layout == CSR:
            rowptr, col = pattern.indices
            row = count_preceding_pointers(rowptr, col.size(0)) - 1
        else:
            row, col = (pattern.indices[0][side] for side in ((1, 0) if layout == "source_to_target" else (0, 1)))
        self.row = invalidate_out_of_range(row, self.row_count)
        self.col = invalidate_out_of_range(col, self.column_count)
        if pattern.layout.endswith(LOOPS):
            loop_counts = self.reduce((self.row == self.col).long(), "sum", 0)
            nodes = torch.arange(self.row_count, device=col.device)
            self.row = torch.cat([self.row, nodes.where(loop_counts == 0, self.row_count)])
            self.col = torch.cat([self.col, nodes])

    def replace_self_loops(self) -> None:
        nodes = torch.arange(torch.sym_min(self.row_count, self.column_count), device=self.col.device)
        self.row = torch.cat([self.row.where(self.row != self.col, self.row_count), nodes])
        self.col = torch.cat([self.col, nodes])

    def reduce(self, items: Tensor, reduce: str, initial: Any) -> Tensor:
        """``(row_count, ...)`` from ``(nnz, ...)``."""
        return _scatter_rows(items, self.row, self.row_count + 1, reduce, initial).narrow(0, 0, self.row_count)

    def gather(self, row_values: Tensor) -> Tensor:
        """``(nnz, ...)`` from ``(row_count, ...)``. An unused entry gets 0."""
        return append_row(row_values).index_select(0, self.row)

    def divide_by_row_length(self, row_values: Tensor) -> Tensor:
        lengths = self.reduce(torch.ones_like(self.row), "sum", 0).clamp(min=1)
        return row_values / lengths.to(row_values.dtype).unsqueeze(1)

    def find_extrema(self, terms: Tensor, reduce: str) -> list[Tensor]:
        """Each row's extrema and their first entries. NaN is selected explicitly, because ONNX leaves it undefined."""
        nnz, is_nan = terms.size(0), terms != terms
        limits = (-torch.inf, torch.inf) if terms.is_floating_point() else (-(2**63), 2**63 - 1)
        identity = limits[reduce == "min"]
        extrema = self.reduce(terms.masked_fill(is_nan, identity), f"a{reduce}", identity)
        entry_ids = torch.arange(nnz, device=terms.device).unsqueeze(1)
        ranks = torch.where(is_nan, entry_ids - nnz, entry_ids.where(terms == self.gather(extrema), nnz))
        first = self.reduce(ranks, "amin", nnz)
        first = first.where(first >= 0, first + nnz)
        return [append_row(terms).gather(0, first), first.int()]


def _decompose_contraction(
    name: str,
    layouts: str,
    indices: list[Tensor],
    sizes: list[int],
    output_index: int,
    dtype: torch.dtype,
    *operands: Any,
) -> list[Tensor]:
    if name == "sparse" or (name in ("dense", "min", "max") and output_index != OUT):
        description = "a product of two sparse matrices" if name == "sparse" else f"the gradient of a {name} product"
        raise NotImplementedError(f"{description} cannot be exported to ONNX")
    lhs, rhs, bias = (None if tensor is None else cast(tensor, get_accumulator_dtype(dtype)) for tensor in operands)
    if name == "dense":
        assert lhs is not None and rhs is not None
        outputs = [lhs @ rhs.t()]
    else:
        (pattern,) = unflatten_patterns(layouts, iter(indices), sizes)
        outputs = _contract_entries(_Entries(pattern), name, output_index, lhs, rhs)
    return [cast(outputs[0] if bias is None else outputs[0] + bias, dtype), *outputs[1:]]


def _contract_entries(entries: _Entries, reduce: str, output_index: int, lhs: Any, rhs: Any) -> list[Tensor]:
    if output_index == OUT:
        terms = rhs.index_select(0, entries.col)
        terms = terms if lhs is None else terms * lhs.unsqueeze(1)
        if reduce in ("min", "max"):
            return entries.find_extrema(terms, reduce)
        sums = entries.reduce(terms, "sum", 0)
        return [entries.divide_by_row_length(sums) if reduce == "mean" else sums]
    terms = entries.gather(entries.divide_by_row_length(lhs) if reduce == "mean" else lhs)
    if output_index == LEFT:
        return [(terms * rhs.index_select(0, entries.col)).sum(1)]
    terms = terms if rhs is None else terms * rhs.unsqueeze(1)
    return [_scatter_rows(terms, entries.col, entries.column_count, "sum", 0)]


def _decompose_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, bias, settings = CommonArguments(*arguments[:9]), arguments[9], AttentionSettings(*arguments[10:])
    if settings.seed is not None:
        raise NotImplementedError("attention dropout cannot be exported to ONNX; call eval() on the model first")
    (pattern,) = unflatten_patterns(call.layouts, iter(call.indices), call.sizes)
    entries, operands = _Entries(pattern), call.get_operands()
    if call.self_loops:
        entries.replace_self_loops()
    source_term, target_term = compute_node_terms(operands)
    total = source_term.index_select(0, entries.col)
    total = total if target_term is None else total + entries.gather(target_term)
    scores = compute_scores(total, None, settings.slope, operands.source_weights if operands.is_v2 else None)
    maxima = entries.reduce(scores, "amax", -torch.inf)
    weights = (scores - entries.gather(maxima)).exp()
    totals = entries.reduce(weights, "sum", 0)
    terms = cast(operands.sources, scores.dtype).index_select(0, entries.col) * weights.unsqueeze(2)
    out = entries.reduce(terms, "sum", 0) / totals.masked_fill(totals == 0, 1).unsqueeze(2)
    return cast(out if bias is None else out + bias, operands.sources.dtype), maxima + totals.log()


def _decompose_edge_order(layouts: str, indices: list[Tensor], sizes: list[int]) -> Tensor:
    return torch.arange(indices[-1].size(-1), device=indices[-1].device)


def _decompose_loop_sources(layouts: str, indices: list[Tensor], sizes: list[int]) -> Tensor:
    entry_ids = _decompose_edge_order(layouts, indices, sizes)
    return torch.cat([entry_ids, entry_ids.new_full((sizes[0],), entry_ids.size(0))])


def _decompose_gcn_weights(
    layouts: str, indices: list[Tensor], sizes: list[int], fill: float | None, dtype: torch.dtype
) -> Any:
    (pattern,) = unflatten_patterns(layouts.removesuffix(LOOPS), iter(indices), sizes)
    return normalize.normalize(pattern, torch.ones(pattern.nnz, dtype=dtype, device=pattern.device), fill, dtype)[1]


register_onnx_decomposition("contract", _decompose_contraction)
register_onnx_decomposition("attend", _decompose_attention)
register_onnx_decomposition("edge_order", _decompose_edge_order)
register_onnx_decomposition("loop_sources", _decompose_loop_sources)
register_onnx_decomposition("gcn_weights", _decompose_gcn_weights)
register_onnx_decomposition("isolated", lambda degree: degree == 0)
