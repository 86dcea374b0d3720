"""The individual edges of an attention layer, with PyG's self-loops and edge order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.nn.graph import get_pattern
from gnnsparse.ops.attention import replace_self_loops
from gnnsparse.ops.operands import check_operand
from gnnsparse.ops.pattern_ops import FixedValues
from gnnsparse.ops.segments import get_entry_rows, reduce_columns, reduce_rows
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.pattern import Pattern
from gnnsparse.scatter import scatter, scatter_mul
from gnnsparse.structure.diagonal import remove_diagonal, set_diagonal
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor

LoopFill = float | Tensor | str


class AttentionEdges:
    """``pattern`` has the graph's entries and, if ``add_self_loops`` is set, exactly one self-loop for each node."""

    @disable_tracing
    def __init__(
        self, graph: Tensor | SparseTensor, shape: tuple[int | None, int | None], flow: str, add_self_loops: bool
    ) -> None:
        graph_pattern, self._order = get_pattern(graph, shape, flow)
        assert isinstance(graph_pattern, Pattern)
        self._graph, self._graph_pattern, self._flow, self._add_self_loops = graph, graph_pattern, flow, add_self_loops
        self.pattern = replace_self_loops(graph_pattern, add_self_loops)

    @disable_tracing
    def get_features(self, edge_attr: Tensor | None, edge_dim: int | None, fill: LoopFill) -> Tensor | None:
        """Return ``(nnz, edge_dim)`` features in entry order. A matrix's values are the default for ``edge_attr``."""
        if edge_attr is not None or not isinstance(self._graph, SparseTensor):
            return self._compute_features(edge_attr, edge_dim, fill)
        weights = self._graph.storage.weights()
        if not isinstance(weights, FixedValues):
            return self._compute_features(weights, edge_dim, fill)
        if isinstance(fill, Tensor):
            return self._compute_features(weights.value, edge_dim, fill)
        key = "attention features", self._add_self_loops, edge_dim, fill
        return weights.cache.get(key, lambda: self._compute_features(weights.value, edge_dim, fill))

    @disable_tracing
    def get_graph(self) -> Tensor | SparseTensor:
        """Return the edges in the form of the layer's graph. An edge_index lists the self-loops last."""
        if isinstance(self._graph, SparseTensor):
            return SparseTensor._of(self.pattern, None)
        indices = [self.pattern.col, get_entry_rows(self.pattern)]
        edge_index = torch.stack(indices if self._flow == "source_to_target" else indices[::-1])
        return edge_index.index_select(1, self._get_entry_ids()).to(self._graph.dtype)

    @disable_tracing
    def to_edge_order(self, values: Tensor) -> Tensor:
        """Permute ``(nnz, ...)`` values from entry order to the order of ``get_graph()``."""
        return values if isinstance(self._graph, SparseTensor) else values.index_select(0, self._get_entry_ids())

    @disable_tracing
    def to_entry_order(self, values: Tensor) -> Tensor:
        """Invert ``to_edge_order``."""
        if isinstance(self._graph, SparseTensor):
            return values
        return torch.empty_like(values).index_copy(0, self._get_entry_ids(), values)

    def _compute_features(self, edge_attr: Tensor | None, edge_dim: int | None, fill: LoopFill) -> Tensor | None:
        if edge_attr is None:
            return None
        pattern = self._graph_pattern
        features = validate_edge_features(pattern, edge_attr, edge_dim)
        if self._order is not None:
            features = features.index_select(0, self._order)
        if not self._add_self_loops:
            return features
        return fill_self_loops(pattern, features, fill, 0, self._flow == "source_to_target")[1]

    def _get_entry_ids(self) -> Tensor:
        return self._graph_pattern.get_cached(("entries by edge", self._add_self_loops), self._compute_entry_ids)

    def _compute_entry_ids(self) -> Tensor:
        pattern = self._graph_pattern
        edge_ids = torch.arange(pattern.nnz, device=pattern.device) if self._order is None else self._order.long()
        if not self._add_self_loops:
            return edge_ids.argsort()
        loop_ids = torch.arange(min(pattern.row_count, pattern.column_count), device=pattern.device) + pattern.nnz
        _, looped_ids = set_diagonal(pattern, edge_ids, loop_ids, 0)
        assert looped_ids is not None
        return looped_ids.argsort()


@dataclass(frozen=True)
class BlockSelfLoops:
    """A block transform that gives each target exactly one self-loop. With ``fill=None`` it drops the values."""

    fill: LoopFill | None

    def __call__(self, block: Block) -> SparseTensor:
        pattern, value = block.adj.storage.matrix()
        if value is None or self.fill is None:
            return SparseTensor._of(*set_diagonal(pattern, None, None, block.first_target))
        return SparseTensor._of(*fill_self_loops(pattern, value, self.fill, block.first_target, by_row=True))


def trace_edge_list(
    graph: Tensor | SparseTensor,
    pattern: AnyPattern,
    flow: str,
    edge_attr: Tensor | None,
    edge_dim: int | None,
    fill: LoopFill | None,
) -> tuple[Tensor, Tensor | None]:
    """``AttentionEdges.get_graph()`` as an edge_index, and its features, in operations that torch.export can record.

    ``pattern`` is the graph's. With ``fill=None``, no self-loops are replaced.
    """
    if isinstance(graph, SparseTensor):
        edge_attr = graph.storage.read_value() if edge_attr is None else edge_attr
        graph = torch.stack([graph.storage.pattern.col, graph.storage.pattern.row()])
    features = None if edge_attr is None else validate_edge_features(pattern, edge_attr, edge_dim)
    if fill is None:
        return graph, features
    edge_ids = (graph[0] != graph[1]).nonzero().squeeze(1)
    nodes = torch.arange(torch.sym_min(pattern.row_count, pattern.column_count), dtype=graph.dtype, device=graph.device)
    edge_index = graph.index_select(1, edge_ids)
    if features is not None:
        features = features.index_select(0, edge_ids)
        if isinstance(fill, str):  # As in PyG, the second row of the edge_index selects the loop, whatever the flow.
            size = pattern.row_count if flow == "source_to_target" else pattern.column_count
            fill = scatter(features, edge_index[1], 0, dim_size=size, reduce=fill).narrow(0, 0, nodes.size(0))
        fill = fill.to(features.device) if isinstance(fill, Tensor) else fill
        loop_features = features.new_zeros(nodes.size(0), features.size(1)) + fill
        features = torch.cat([features, loop_features])
    return torch.cat([edge_index, nodes.expand(2, -1)], dim=1), features


def validate_edge_features(pattern: AnyPattern, edge_attr: Tensor, edge_dim: int | None) -> Tensor:
    check_operand("edge_attr", edge_attr, pattern)
    features = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
    if features.dim() != 2 or features.size(0) != pattern.nnz or edge_dim not in (-1, features.size(1)):
        raise ValueError(f"edge_attr must have shape ({pattern.nnz}, {edge_dim}); got {tuple(edge_attr.shape)}")
    return features


def fill_self_loops(
    pattern: Pattern, features: Tensor, fill: LoopFill, offset: int, by_row: bool
) -> tuple[Pattern, Tensor | None]:
    """Set diagonal ``offset``. A string ``fill`` reduces the other entries of each loop's row, or of its column."""
    if isinstance(fill, Tensor):
        fill = fill.to(features.device)
    elif isinstance(fill, str):
        others, values = remove_diagonal(pattern, features, offset)
        assert values is not None
        if fill == "mul":
            index, size = (get_entry_rows(others), others.row_count) if by_row else (others.col, others.column_count)
            fill = scatter_mul(values, index.long(), 0, dim_size=size)
        else:
            fill = (reduce_rows if by_row else reduce_columns)(others, values, validate_reduction(fill))
        fill = fill[: min(others.row_count, others.column_count)]
    return set_diagonal(pattern, features, fill, offset)
