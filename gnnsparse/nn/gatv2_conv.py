"""The graph attention layer of Brody, Alon and Yahav."""

from typing import Any

from torch import Tensor

from gnnsparse.kernels.attention import AttentionOperands
from gnnsparse.nn.attention_conv import AttentionConv
from gnnsparse.nn.attention_edges import LoopFill
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import FeaturePair, Features
from gnnsparse.nn.graph import Graph
from gnnsparse.ops.attention_unfused import compute_node_terms


class GATv2Conv(AttentionConv, has_fused_path=True):
    """Sums ``W_l x_j`` weighted by the softmax of ``att . leaky_relu(W_l x_j + W_r x_i)``, for each head.

    It has the arguments and state_dict keys of PyG's layer.

    Args:
        in_channels: The input width, a pair of source and target widths, or -1 to infer it from the first input.
        out_channels: The output width of each head.
        heads: The number of heads.
        concat: Whether to concatenate the heads instead of averaging them.
        negative_slope: The slope of the leaky ReLU.
        dropout: The probability of dropping an attention weight in training.
        add_self_loops: Whether to replace the graph's self-loops by one for each node.
        edge_dim: The width of the edge features, if there are any.
        fill_value: The features of a self-loop: a number, a tensor, or a reduction of the node's other edges.
        bias: Whether to learn a bias.
        share_weights: Whether ``W_r`` is ``W_l``.
        residual: Whether to add a linear map of the targets' features.
        aggr: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
        flow: ``"source_to_target"`` or ``"target_to_source"``.

    Example:
        >>> edge_index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> GATv2Conv(16, 8, heads=4, concat=False)(torch.randn(3, 16), edge_index).shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: LoopFill = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        options = (concat, negative_slope, dropout, add_self_loops, edge_dim, fill_value, residual, aggr, flow)
        super().__init__(in_channels, out_channels, heads, *options)
        self.share_weights = share_weights
        self.lin_l = self._make_projection(self._channels[0], bias)
        self.lin_r = self.lin_l if share_weights else self._make_projection(self._channels[1], bias)
        self.att = self._make_attention_parameter()
        self._add_output_parameters(bias)

    @handles_blocks
    def forward(
        self,
        x: FeaturePair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            x: Dense or sparse features of shape ``(nodes, in_channels)``, or a pair of source and target features.
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, or a ``Block``.
            edge_attr: Features of shape ``(edges, edge_dim)``; by default a matrix's values. Needs ``edge_dim``.
            return_attention_weights: Whether to return the weights too.

        Returns:
            A tensor of shape ``(targets, heads * out_channels)``, or ``(targets, out_channels)`` without ``concat``.
            With ``return_attention_weights``, a pair of it and the ``(edges, heads)`` weights, self-loops included:
            ``(edge_index, weights)`` for an ``edge_index``, and otherwise a ``SparseTensor``.
        """
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("GATv2Conv was given edge_attr, but created without an edge_dim")
        return self._convolve(x, edge_index, edge_attr, None, bool(return_attention_weights))

    def edge_update(  # type: ignore[override]
        self,
        x_j: Tensor,
        x_i: Tensor,
        edge_attr: Tensor | None,
        index: Tensor,
        ptr: Tensor | None,
        dim_size: int | None,
    ) -> Tensor:
        """Compute the ``(edges, heads)`` attention weights from the projections of each edge's source and target."""
        return self._normalize_scores(x_j + x_i, edge_attr, self._cast_parameter(self.att, x_j), index, dim_size)

    def _project_nodes(self, sources: Features, targets: Features | None) -> AttentionOperands:
        if targets is None:
            raise ValueError("GATv2Conv needs the targets' features; got None")
        source_rows = self._split_heads(self.lin_l(sources))
        is_shared = targets is sources and self.share_weights
        target_rows = source_rows if is_shared else self._split_heads(self.lin_r(targets))
        return AttentionOperands(source_rows, target_rows, self._cast_parameter(self.att, source_rows), None)

    def _reduce_edge_projection(self, projected: Tensor) -> Tensor:
        return projected

    def _get_edge_updater_arguments(self, operands: AttentionOperands) -> dict[str, Any]:
        return {"x": self._order_sides(*compute_node_terms(operands))}
