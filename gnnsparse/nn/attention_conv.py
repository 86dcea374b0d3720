"""The base class of GATConv and GATv2Conv."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnsparse._torch_compat import is_exporting, unsafe_view
from gnnsparse.block import Block
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.nn.attention_edges import AttentionEdges, BlockSelfLoops, LoopFill, trace_edge_list
from gnnsparse.nn.features import FeaturePair, Features, prepare_feature_pair
from gnnsparse.nn.graph import Graph, Size, get_adjacency_shape, get_pattern, get_target_rows, prepare_graph
from gnnsparse.nn.linear import Linear, can_fuse_linear, make_linear
from gnnsparse.nn.message_passing import MessagePassing
from gnnsparse.nn.utils import softmax
from gnnsparse.ops.attention import EdgeTerm, attend, can_fuse_attention, check_operands, create_settings
from gnnsparse.ops.attention_unfused import aggregate_heads, compute_attention_weights, compute_scores
from gnnsparse.ops.operands import cast
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.structure.arguments import validate_integer
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor


class AttentionConv(MessagePassing):
    """A subclass creates its parameters and then calls ``_add_output_parameters``, so that they have PyG's order.

    A call takes one of three paths: the fused kernels; sparse operations with a weight for each edge and head; or
    ``edge_updater`` and ``propagate``.
    """

    lin_edge: Linear | None
    node_dim = 0

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        negative_slope: float,
        dropout: float,
        add_self_loops: bool,
        edge_dim: int | None,
        fill_value: LoopFill,
        residual: bool,
        aggr: str,
        flow: str,
    ) -> None:
        super().__init__(validate_reduction(aggr), flow=flow, node_dim=0)
        if min(validate_integer("heads", heads), validate_integer("out_channels", out_channels)) < 1:
            raise ValueError(f"heads and out_channels must be at least 1; got {heads} and {out_channels}")
        self.in_channels, self.out_channels, self.heads, self.concat = in_channels, out_channels, heads, concat
        self.negative_slope, self.dropout, self.add_self_loops = negative_slope, dropout, add_self_loops
        self.edge_dim, self.fill_value, self.residual = edge_dim, fill_value, residual
        self._channels = tuple(in_channels) if isinstance(in_channels, tuple | list) else (in_channels, in_channels)

    def reset_parameters(self) -> None:
        for name in ("lin", "lin_src", "lin_dst", "lin_l", "lin_r", "lin_edge", "res"):
            if (linear := getattr(self, name, None)) is not None:
                linear.reset_parameters()
        bound = (6 / (self.heads + self.out_channels)) ** 0.5
        for name in ("att", "att_src", "att_dst", "att_edge"):
            if (parameter := getattr(self, name, None)) is not None:
                nn.init.uniform_(parameter, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:  # type: ignore[override]
        return alpha.unsqueeze(-1) * x_j

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"

    def _project_nodes(self, sources: Features, targets: Features | None) -> AttentionOperands:
        """Return the projected features and the attention parameters, as the kernels take them."""
        raise NotImplementedError

    def _reduce_edge_projection(self, projected: Tensor) -> Tensor:
        """Return the term that ``(..., heads, out_channels)`` projected edge features add to a score."""
        raise NotImplementedError

    def _get_edge_updater_arguments(self, operands: AttentionOperands) -> dict[str, Any]:
        raise NotImplementedError

    def _make_projection(self, in_channels: int, bias: bool = False) -> Linear:
        return make_linear(in_channels, self.heads * self.out_channels, bias=bias, glorot=True)

    def _make_attention_parameter(self) -> nn.Parameter:
        return nn.Parameter(torch.empty(1, self.heads, self.out_channels))

    def _add_output_parameters(self, bias: bool) -> None:
        width = self.out_channels * (self.heads if self.concat else 1)
        self.lin_edge = None if self.edge_dim is None else self._make_projection(self.edge_dim)
        self.res = make_linear(self._channels[1], width, bias=False, glorot=True) if self.residual else None
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.reset_parameters()

    def _split_heads(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, -1, (self.heads, self.out_channels))

    def _merge_heads(self, head_rows: Tensor, bias: Tensor | None) -> Tensor:
        if self.concat or self.heads == 1:
            out = unsafe_view(head_rows, (head_rows.size(0), self.heads * self.out_channels))
        else:
            out = head_rows.mean(1)
        return out if bias is None else out + bias

    @staticmethod
    def _cast_parameter(parameter: Tensor, features: Tensor) -> Tensor:
        return cast(parameter.squeeze(0), get_accumulator_dtype(features.dtype))

    def _convolve(
        self, x: FeaturePair, graph: Graph, edge_attr: Tensor | None, size: Size, returns_weights: bool
    ) -> Any:
        graph, add_self_loops = prepare_graph(graph), self.add_self_loops
        sources, targets = prepare_feature_pair(x, -2, self.flow)
        shape = get_adjacency_shape(sources, targets, size, graph)
        if sources.dim() != 2 or (targets is not None and targets.dim() != 2):
            raise ValueError(f"{type(self).__name__} takes features of shape (nodes, channels), without a batch")
        targets = None if targets is None else get_target_rows(targets, graph)
        operands = self._project_nodes(sources, targets)
        if isinstance(graph, Block):  # Ranks exchange the rows after their projection.
            get_pattern(graph, shape, self.flow)  # Validates the flow and the row count.
            graph.record_hop(x)
            operands = operands._replace(sources=graph.gather_sources(operands.sources))
            graph, edge_attr, add_self_loops = self._get_block_matrix(graph, edge_attr), None, False
            shape = graph.sparse_sizes()
        bias = None if self.bias is None else cast(self.bias, operands.sources.dtype)
        if self.res is not None and targets is not None:
            bias = self.res(targets) if bias is None else self.res(targets) + bias

        is_fused = self.uses_fused_path()
        can_use_kernels = is_fused and not returns_weights and self.aggr == "sum" and can_fuse_attention()
        if can_use_kernels and self.lin_edge is None:
            return self._attend_fused(get_pattern(graph, shape, self.flow)[0], add_self_loops, operands, bias)

        if is_exporting() and not returns_weights:  # AttentionEdges cannot be traced.
            return self._merge_heads(self._attend_exported(graph, shape, add_self_loops, operands, edge_attr), bias)

        edges = AttentionEdges(graph, shape, self.flow, add_self_loops)
        check_operands(edges.pattern, operands, None)
        features = None if self.lin_edge is None else edges.get_features(edge_attr, self.edge_dim, self.fill_value)
        if can_use_kernels and (features is None or self._can_fuse_edge_features(features)):
            return self._attend_fused(edges.pattern, False, operands, bias, features)
        attend_edges = self._attend_unfused if is_fused else self._attend_general
        out, weights = attend_edges(edges, operands, features, returns_weights)
        out = self._merge_heads(out, bias)
        if not returns_weights:
            return out
        edge_graph = edges.get_graph()
        return out, edge_graph.set_value(weights) if isinstance(edge_graph, SparseTensor) else (edge_graph, weights)

    def _get_block_matrix(self, block: Block, edge_attr: Tensor | None) -> SparseTensor:
        """Return the block's matrix with its self-loops, and with the edge features as values."""
        if self.lin_edge is not None and edge_attr is not None:
            block = block.replace_matrix(block.adj.set_value(edge_attr))
        if not self.add_self_loops:
            return block.adj
        add_loops = BlockSelfLoops(None if self.lin_edge is None else self.fill_value)
        return add_loops(block) if isinstance(add_loops.fill, Tensor) else block.transform(add_loops)

    def _create_settings(self, device: torch.device) -> AttentionSettings:
        return create_settings(self.negative_slope, self.dropout if self.training else 0.0, device)

    def _can_fuse_edge_features(self, features: Tensor) -> bool:
        """The kernels take one number for each edge, and compute no gradient to it."""
        assert self.lin_edge is not None
        is_constant_scalar = features.size(1) == 1 and not (requires_autograd(features) or features.is_complex())
        return is_constant_scalar and not requires_dispatcher() and can_fuse_linear(self.lin_edge, 1)

    def _attend_fused(
        self,
        pattern: AnyPattern,
        add_self_loops: bool,
        operands: AttentionOperands,
        bias: Tensor | None,
        features: Tensor | None = None,
    ) -> Tensor:
        settings, edge_term = self._create_settings(operands.sources.device), None
        if features is not None and self.lin_edge is not None:
            dtype = operands.source_weights.dtype
            weights = self._reduce_edge_projection(self._split_heads(cast(self.lin_edge.weight.squeeze(1), dtype)))
            edge_term = EdgeTerm(cast(features.detach().squeeze(1), dtype), weights)
        kernel_bias = None
        if bias is not None and (self.concat or self.heads == 1):
            kernel_bias = self._split_heads(bias)
            bias = None
        out = attend(pattern, add_self_loops, operands, settings, kernel_bias, edge_term=edge_term)
        return self._merge_heads(out, bias)

    def _attend_unfused(
        self, edges: AttentionEdges, operands: AttentionOperands, features: Tensor | None, returns_weights: bool
    ) -> tuple[Tensor, Tensor]:
        settings, edge_term = self._create_settings(operands.sources.device), self._compute_edge_term(features)
        weights = returned_weights = compute_attention_weights(edges.pattern, operands, settings, edge_term)
        if returns_weights:  # The output is computed from the returned tensor, so that it has a gradient.
            returned_weights = edges.to_edge_order(weights)
            weights = edges.to_entry_order(returned_weights)
        return aggregate_heads(edges.pattern, weights, operands.sources, self.aggr), returned_weights

    def _attend_general(
        self, edges: AttentionEdges, operands: AttentionOperands, features: Tensor | None, returns_weights: bool
    ) -> tuple[Tensor, Tensor]:
        graph, size = edges.get_graph(), (edges.pattern.column_count, edges.pattern.row_count)
        return self._propagate_attention(
            graph, size, operands, None if features is None else edges.to_edge_order(features)
        )

    def _attend_exported(
        self,
        graph: Tensor | SparseTensor,
        shape: tuple[int | None, int],
        add_self_loops: bool,
        operands: AttentionOperands,
        edge_attr: Tensor | None,
    ) -> Tensor:
        pattern, fill = get_pattern(graph, shape, self.flow)[0], self.fill_value if add_self_loops else None
        if self.lin_edge is None:
            graph, edge_attr = graph.set_value(None) if isinstance(graph, SparseTensor) else graph, None
        edge_index, features = trace_edge_list(graph, pattern, self.flow, edge_attr, self.edge_dim, fill)
        return self._propagate_attention(edge_index, (pattern.column_count, pattern.row_count), operands, features)[0]

    def _propagate_attention(
        self, graph: Tensor | SparseTensor, size: tuple[int, int], operands: AttentionOperands, edge_attr: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        alpha = self.edge_updater(graph, size, edge_attr=edge_attr, **self._get_edge_updater_arguments(operands))
        out = self.propagate(graph, size, x=self._order_sides(operands.sources, operands.targets), alpha=alpha)
        return cast(out, operands.sources.dtype), alpha

    def _compute_edge_term(self, edge_attr: Tensor | None) -> Tensor | None:
        if edge_attr is None or self.lin_edge is None:
            return None
        features = cast(edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr, self.lin_edge.weight.dtype)
        return self._reduce_edge_projection(self._split_heads(self.lin_edge(features)))

    def _normalize_scores(
        self, node_terms: Tensor, edge_attr: Tensor | None, v2_weights: Tensor | None, index: Tensor, size: int | None
    ) -> Tensor:
        """The part of ``edge_update`` that both layers share."""
        scores = compute_scores(node_terms, self._compute_edge_term(edge_attr), self.negative_slope, v2_weights)
        return F.dropout(softmax(scores, index, num_nodes=size), self.dropout, self.training)
