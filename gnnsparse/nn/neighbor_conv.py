"""The base class of SAGEConv and GINConv."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.nn.aggregation import LINEAR_REDUCTIONS, aggregate_neighbors
from gnnsparse.nn.features import restore_node_dim
from gnnsparse.nn.graph import Graph, get_edge_order, get_pattern, get_weight_tensor, get_weights
from gnnsparse.nn.message_passing import MessagePassing
from gnnsparse.nn.sampled_sum import rescale_unweighted_sample, rescale_weighted_sample
from gnnsparse.ops.normalize import normalize_for_mean
from gnnsparse.ops.operands import cast, get_result_dtype
from gnnsparse.ops.pattern_ops import Weights
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor


class NeighborConv(MessagePassing, has_fused_path=True):
    """A layer whose message is the source's features. It uses edge weights only if ``weighted`` is set."""

    weighted = False

    def __init__(self, aggr: str | Sequence[str], weighted: bool, flow: str, node_dim: int) -> None:
        for name in aggr if isinstance(aggr, list | tuple) and aggr else [aggr]:
            validate_reduction(name)
        if weighted and aggr not in LINEAR_REDUCTIONS:
            raise ValueError(f"weighted=True needs aggr='sum' or aggr='mean'; got {aggr!r}")
        super().__init__(aggr, flow=flow, node_dim=node_dim)
        self.weighted = weighted

    def message(self, x_j: Tensor) -> Tensor:
        return x_j

    def message_and_aggregate(  # type: ignore[override]
        self, adj_t: SparseTensor, x: Tensor | tuple[Tensor, Tensor | None], message_weight: Tensor | None = None
    ) -> Tensor:
        source = (x if isinstance(x, Tensor) else x[0]).movedim(self.node_dim, -2)
        return restore_node_dim(self._aggregate(adj_t, adj_t.storage.pattern, message_weight, source), self.node_dim)

    def _get_matrix(
        self, graph: Graph, shape: tuple[int | None, int], edge_weight: Tensor | None
    ) -> tuple[AnyPattern, Weights, Tensor | None]:
        """Return the pattern, the weights of the messages in entry order, and each entry's edge."""
        pattern, order = get_pattern(graph, shape, self.flow)
        if edge_weight is not None and not self.weighted:
            raise ValueError(f"{type(self).__name__} was given edge_weight, but created without weighted=True")
        weights = get_weights(graph, edge_weight, pattern, order) if self.weighted else None
        if weights is not None and self.aggr == "mean":
            return pattern, normalize_for_mean(pattern, weights), order
        if isinstance(graph, Block) and graph.is_sampled and self.aggr in ("sum", "add"):
            matrix = graph.transform(rescale_weighted_sample if self.weighted else rescale_unweighted_sample)
            return matrix.storage.pattern, matrix.storage.weights(), None
        return pattern, weights, order

    def _aggregate(self, graph: Graph, pattern: AnyPattern, weights: Weights, x: Tensor) -> Tensor:
        if isinstance(self.aggr, str):
            return aggregate_neighbors(graph, pattern, weights, x, self.aggr)
        return torch.cat([aggregate_neighbors(graph, pattern, weights, x, reduce) for reduce in self.aggr], dim=-1)

    def _propagate_features(
        self,
        graph: Graph,
        matrix: tuple[AnyPattern, Weights, Tensor | None],
        source: Tensor,
        target: Tensor | None,
    ) -> Tensor:
        """Compute ``_aggregate`` through ``propagate``, from ``(..., nodes, F)`` features."""
        pattern, weights, order = matrix
        weight = get_weight_tensor(weights)
        if weight is not None and isinstance(graph, Tensor) and (order := get_edge_order(pattern, order)) is not None:
            weight = torch.empty_like(weight).index_copy(0, order.long(), weight)
        x = [None if features is None else restore_node_dim(features, self.node_dim) for features in (source, target)]
        size = pattern.column_count, pattern.row_count
        out = self.propagate(graph, size, x=self._order_sides(*x), message_weight=weight)
        return cast(out.movedim(self.node_dim, -2), get_result_dtype(source.dtype, out.dtype))
