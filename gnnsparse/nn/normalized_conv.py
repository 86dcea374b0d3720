"""The base class of GCNConv and APPNP."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.nn.features import restore_node_dim
from gnnsparse.nn.gcn_norm import BlockNormalization, gcn_norm, get_loop_weight
from gnnsparse.nn.graph import Graph, get_pattern, get_weight_tensor, get_weights
from gnnsparse.nn.message_passing import MessagePassing
from gnnsparse.nn.sampled_sum import rescale_weighted_sample
from gnnsparse.ops.normalize import normalize
from gnnsparse.ops.operands import cast, get_result_dtype
from gnnsparse.ops.pattern_ops import Weights
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.pattern import Pattern
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor


class NormalizedConv(MessagePassing, has_fused_path=True):
    """A layer whose message is the source's features times the edge's weight, after GCN's normalisation."""

    improved = False

    def __init__(
        self, cached: bool, add_self_loops: bool, normalize: bool, aggr: str, flow: str, node_dim: int
    ) -> None:
        super().__init__(validate_reduction(aggr), flow=flow, node_dim=node_dim)
        self.cached, self.add_self_loops, self.normalize = cached, add_self_loops, normalize

    def message(self, x_j: Tensor, edge_weight: Tensor | None) -> Tensor:  # type: ignore[override]
        return x_j if edge_weight is None else self.scale_messages(x_j, edge_weight)

    def message_and_aggregate(self, adj_t: SparseTensor, x: Tensor) -> Tensor:  # type: ignore[override]
        return restore_node_dim(adj_t.matmul(x.movedim(self.node_dim, -2), self.aggr), self.node_dim)

    def _has_replaced_loops(self, message_count: int, edge_count: int, target_count: int | None) -> bool:
        # Repeated self-loops stay separate messages here, so the rule is applied to PyG's count of one for each node.
        if self.normalize and self.add_self_loops and self._loop_mask is not None and message_count == edge_count:
            return int((~self._loop_mask).sum()) != target_count
        return message_count != edge_count

    def _get_matrix(
        self, graph: Graph, edge_weight: Tensor | None, node_count: int, dtype: torch.dtype, is_fused: bool = True
    ) -> tuple[AnyPattern, Weights]:
        """Return the matrix that the layer multiplies by."""
        is_square = self.normalize or isinstance(graph, Tensor)
        pattern, order = get_pattern(graph, (node_count if is_square else None, node_count), self.flow)
        weights = get_weights(graph, edge_weight, pattern, order)
        loop_weight, is_sum = get_loop_weight(self.add_self_loops, self.improved), self.aggr in ("sum", "add")
        if not isinstance(graph, Block):
            return normalize(pattern, weights, loop_weight, dtype) if self.normalize else (pattern, weights)
        if self.normalize:
            matrix = graph.transform(BlockNormalization(loop_weight, dtype, is_sum, is_sum and is_fused))
        else:
            matrix = graph.transform(rescale_weighted_sample) if graph.is_sampled and is_sum else graph.adj
        return matrix.storage.pattern, matrix.storage.weights()

    def _get_general_graph(
        self, graph: Graph, edge_weight: Tensor | None, node_count: int, dtype: torch.dtype
    ) -> tuple[Any, Tensor | None]:
        """Return the same matrix as the graph and the ``edge_weight`` of ``propagate``, in PyG's edge order."""
        if isinstance(graph, Block):
            pattern, weights = self._get_matrix(graph, edge_weight, node_count, dtype, is_fused=False)
            assert isinstance(pattern, Pattern)
            matrix = SparseTensor._of(pattern, get_weight_tensor(weights))
            return graph.replace_matrix(matrix), None
        if not self.normalize:
            self._get_matrix(graph, edge_weight, node_count, dtype)  # Validates the shapes.
            return graph, edge_weight
        dtype = torch.promote_types(dtype, torch.float32)
        result = gcn_norm(graph, edge_weight, node_count, self.improved, self.add_self_loops, self.flow, dtype)
        return result if isinstance(result, tuple) else (result, None)

    def _propagate_features(self, graph: Graph, edge_weight: Tensor | None, x: Tensor) -> Tensor:
        """Call ``propagate`` on ``(..., nodes, F)`` features. Weights in fp32 do not widen a half-precision result."""
        out = self.propagate(graph, x=restore_node_dim(x, self.node_dim), edge_weight=edge_weight)
        return cast(out.movedim(self.node_dim, -2), get_result_dtype(x.dtype, out.dtype))
