"""The graph convolution of Kipf and Welling."""

import torch
from torch import Tensor, nn

from gnnsparse.nn.aggregation import LINEAR_REDUCTIONS, aggregate_and_transform, aggregate_neighbors
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import Features, prepare_features, restore_node_dim
from gnnsparse.nn.graph import Graph, prepare_graph
from gnnsparse.nn.linear import can_fuse_linear, make_linear
from gnnsparse.nn.normalized_conv import NormalizedConv
from gnnsparse.ops.operands import cast


class GCNConv(NormalizedConv):
    """Computes ``D^-1/2 (A + I) D^-1/2 X W + b``, with the arguments and state_dict keys of PyG's layer.

    Args:
        in_channels: The input width, or -1 to infer it from the first input.
        out_channels: The output width.
        improved: Whether an added self-loop has weight 2 instead of 1.
        cached: Has no effect, because the normalisation is cached with the graph.
        add_self_loops: Whether to add the missing self-loops; by default if ``normalize`` is set.
        normalize: Whether to normalise the graph.
        bias: Whether to learn the bias ``b``.
        aggr: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
        flow: ``"source_to_target"`` or ``"target_to_source"``.
        node_dim: The node dimension of the features.

    Example:
        >>> edge_index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> GCNConv(16, 4)(torch.randn(3, 16), edge_index).shape
        torch.Size([3, 4])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        if add_self_loops and not normalize:
            raise ValueError("GCNConv adds self-loops only while normalising; got add_self_loops without normalize")
        add_self_loops = normalize if add_self_loops is None else add_self_loops
        super().__init__(cached, add_self_loops, normalize, aggr, flow, node_dim)
        self.in_channels, self.out_channels, self.improved = in_channels, out_channels, improved
        self.lin = make_linear(in_channels, out_channels, bias=False, glorot=True)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @handles_blocks
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: Dense or sparse features of shape ``(..., nodes, in_channels)``.
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, or a ``Block``.
            edge_weight: The weights of an ``edge_index``, of shape ``(edges,)``.

        Returns:
            A tensor of shape ``(..., targets, out_channels)``.
        """
        if isinstance(x, tuple | list):
            raise ValueError("GCNConv takes one feature tensor, not a pair; for a bipartite graph use SAGEConv")
        x, graph, linear, bias = prepare_features(x, self.node_dim), prepare_graph(edge_index), self.lin, self.bias
        if not self.uses_fused_path():
            graph, edge_weight = self._get_general_graph(graph, edge_weight, x.size(-2), linear.weight.dtype)
            out = self._propagate_features(graph, edge_weight, linear(x))
            return restore_node_dim(out if bias is None else out + cast(bias, out.dtype), self.node_dim)

        pattern, weights = self._get_matrix(graph, edge_weight, x.size(-2), linear.weight.dtype)
        if self.aggr in LINEAR_REDUCTIONS and can_fuse_linear(linear, x.size(-1)):
            out = aggregate_and_transform(graph, pattern, weights, x, self.aggr, linear, bias)
        else:
            out = aggregate_neighbors(graph, pattern, weights, linear(x), self.aggr, bias)
        return restore_node_dim(out, self.node_dim)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels})"
