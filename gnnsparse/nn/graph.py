"""Converts the graph argument of a layer to a pattern and its weights."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_raw_coo_indices, get_raw_coo_values
from gnnsparse.block import Block
from gnnsparse.kernels.tracing import disable_tracing, is_traced
from gnnsparse.ops.operands import check_value
from gnnsparse.ops.pattern_ops import FixedValues, Weights
from gnnsparse.structure.build import check_edge_index
from gnnsparse.structure.convert import convert_edge_index
from gnnsparse.symbolic_pattern import AnyPattern, SymbolicPattern, flatten_patterns
from gnnsparse.tensor import SparseTensor, as_sparse

Graph = Tensor | SparseTensor | Block
Size = tuple[int | None, int | None] | None  # (sources, targets)


def prepare_graph(graph: Graph) -> Graph:
    """Convert a torch sparse tensor, whose rows are targets, to a SparseTensor. Return other graphs unchanged."""
    return _convert_torch_sparse(graph) if isinstance(graph, Tensor) and graph.layout is not torch.strided else graph


@disable_tracing
def _convert_torch_sparse(adj: Tensor) -> SparseTensor:
    # Coalescing would merge repeated edges, which a mean or a softmax counts separately. Autograd requires it.
    if adj.layout is torch.sparse_coo and adj.sparse_dim() == 2 and not (adj.is_coalesced() or adj.requires_grad):
        index, value = get_raw_coo_indices(adj), get_raw_coo_values(adj)
        pattern, order = convert_edge_index(index, (adj.size(0), adj.size(1)), "target_to_source")
        return SparseTensor._of(pattern, value, order)
    return as_sparse("the graph", adj)


def get_pattern(graph: Graph, shape: tuple[Any, Any], flow: str) -> tuple[AnyPattern, Tensor | None]:
    """Return the (targets, sources) pattern and, for an unsorted edge_index, the edge of each entry.

    ``shape`` holds the row counts of the target and source features. Only a matrix or a block accepts None.
    """
    if not isinstance(graph, SparseTensor | Block):
        if not is_traced():
            return convert_edge_index(graph, shape, flow)
        check_edge_index(graph)
        return SymbolicPattern(flow, [graph], *shape), None
    if flow != "source_to_target":
        raise ValueError(f"flow={flow!r} needs an edge_index; to reverse a SparseTensor, pass adj.t()")
    if isinstance(graph, Block):
        if shape[1] not in (None, graph.input_row_count):
            raise ValueError(f"{graph} needs features with {graph.input_row_count} rows; got {shape[1]}")
        return graph.adj.storage.pattern, None
    pattern = graph.storage.pattern
    if (shape[0] is not None and shape[0] != pattern.row_count) or (
        shape[1] is not None and shape[1] != pattern.column_count
    ):
        raise ValueError(
            f"the adjacency has shape {graph.sparse_sizes()}, but the features need (targets, sources) = {shape}"
        )
    return pattern, None


def get_weights(graph: Graph, edge_weight: Tensor | None, pattern: AnyPattern, order: Tensor | None) -> Weights:
    """Return the graph's weights in the entry order of ``pattern``."""
    if not isinstance(graph, Tensor):
        if edge_weight is not None:
            raise ValueError("a SparseTensor carries its own weights: pass adj.set_value(...), not edge_weight")
        return (graph if isinstance(graph, SparseTensor) else graph.adj).storage.weights()
    if edge_weight is None:
        return None
    if isinstance(edge_weight, Tensor) and edge_weight.shape == (pattern.nnz, 1):
        edge_weight = edge_weight.squeeze(1)
    check_value(edge_weight, pattern, "edge_weight")
    order = get_edge_order(pattern, order)
    return edge_weight if order is None else edge_weight.index_select(0, order)


def get_edge_order(pattern: AnyPattern, order: Tensor | None) -> Tensor | None:
    """Return the edge of each entry of an edge_index's pattern. During tracing, an operator computes it."""
    return torch.ops.gnnsparse.edge_order(*flatten_patterns(pattern)) if isinstance(pattern, SymbolicPattern) else order


def get_weight_tensor(weights: Weights) -> Tensor | None:
    """Return the weights as a tensor that user code may modify."""
    return weights.value.clone() if isinstance(weights, FixedValues) else weights


def get_adjacency_shape(
    source: Tensor | SparseTensor, target: Tensor | SparseTensor | None, size: Size, graph: Graph
) -> tuple[int | None, int]:
    """Return the (targets, sources) shape that the features and ``size`` require."""
    source_count, target_count = source.size(-2), None if target is None else target.size(-2)
    if size is not None and not isinstance(graph, Block):
        actual = source_count, target_count
        if any(None not in pair and pair[0] != pair[1] for pair in zip(size, actual, strict=True)):
            raise ValueError(f"size={size} disagrees with the features, which have (sources, targets) = {actual}")
        target_count = size[1] if target_count is None else target_count
    if target_count is None and isinstance(graph, Tensor):
        target_count = source_count
    return target_count, source_count


def get_target_rows[Rows: Tensor | SparseTensor](x: Rows, graph: Graph, dim: int = 0) -> Rows:
    """Select the rows of a layer's input that correspond to its output, as a skip connection needs them.

    Args:
        x: The layer's input, with nodes along ``dim``.
        graph: The layer's graph, in any form.
        dim: The node dimension.

    Returns:
        ``graph.targets(x, dim)`` for a ``Block``, and otherwise ``x``.
    """
    return graph.targets(x, dim) if isinstance(graph, Block) else x
