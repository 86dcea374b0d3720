"""The graph attention layer of Veličković and others."""

from typing import Any

from torch import Tensor

from gnnsparse.kernels.attention import AttentionOperands
from gnnsparse.nn.attention_conv import AttentionConv
from gnnsparse.nn.attention_edges import LoopFill
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import FeaturePair, Features
from gnnsparse.nn.graph import Graph, Size
from gnnsparse.ops.attention_unfused import compute_node_terms


class GATConv(AttentionConv, has_fused_path=True):
    """Sums ``W x_j`` weighted by the softmax of ``leaky_relu(att_src . W x_j + att_dst . W x_i)``, for each head.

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
        residual: Whether to add a linear map of the targets' features.
        aggr: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
        flow: ``"source_to_target"`` or ``"target_to_source"``.

    Example:
        >>> edge_index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> GATConv(16, 8, heads=4)(torch.randn(3, 16), edge_index).shape
        torch.Size([3, 32])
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
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        options = (concat, negative_slope, dropout, add_self_loops, edge_dim, fill_value, residual, aggr, flow)
        super().__init__(in_channels, out_channels, heads, *options)
        is_pair = isinstance(in_channels, tuple | list)
        self.lin = None if is_pair else self._make_projection(self._channels[0])
        self.lin_src, self.lin_dst = (
            self._make_projection(channels) if is_pair else None for channels in self._channels
        )
        self.att_src, self.att_dst = self._make_attention_parameter(), self._make_attention_parameter()
        self.att_edge = None if edge_dim is None else self._make_attention_parameter()
        self._add_output_parameters(bias)

    @handles_blocks
    def forward(
        self,
        x: FeaturePair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            x: Dense or sparse features of shape ``(nodes, in_channels)``, or a pair of source and target features.
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, or a ``Block``.
            edge_attr: Features of shape ``(edges, edge_dim)``; by default a matrix's values. Needs ``edge_dim``.
            size: ``(sources, targets)``. It is needed only if there are no target features.
            return_attention_weights: Whether to return the weights too.

        Returns:
            A tensor of shape ``(targets, heads * out_channels)``, or ``(targets, out_channels)`` without ``concat``.
            With ``return_attention_weights``, a pair of it and the ``(edges, heads)`` weights, self-loops included:
            ``(edge_index, weights)`` for an ``edge_index``, and otherwise a ``SparseTensor``.
        """
        return self._convolve(x, edge_index, edge_attr, size, bool(return_attention_weights))

    def edge_update(  # type: ignore[override]
        self,
        alpha_j: Tensor,
        alpha_i: Tensor | None,
        edge_attr: Tensor | None,
        index: Tensor,
        ptr: Tensor | None,
        dim_size: int | None,
    ) -> Tensor:
        """Compute the ``(edges, heads)`` attention weights from the score terms of each edge's source and target."""
        node_terms = alpha_j if alpha_i is None else alpha_j + alpha_i
        return self._normalize_scores(node_terms, edge_attr, None, index, dim_size)

    def _project_nodes(self, sources: Features, targets: Features | None) -> AttentionOperands:
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        assert lin_src is not None and lin_dst is not None
        source_rows = self._split_heads(lin_src(sources))
        source_weights = self._cast_parameter(self.att_src, source_rows)
        if targets is None:
            return AttentionOperands(source_rows, None, source_weights, None)
        target_rows = source_rows if targets is sources and lin_dst is lin_src else self._split_heads(lin_dst(targets))
        target_weights = self._cast_parameter(self.att_dst, source_rows)
        return AttentionOperands(source_rows, target_rows, source_weights, target_weights)

    def _reduce_edge_projection(self, projected: Tensor) -> Tensor:
        assert self.att_edge is not None
        return (projected * self._cast_parameter(self.att_edge, projected)).sum(-1)

    def _get_edge_updater_arguments(self, operands: AttentionOperands) -> dict[str, Any]:
        return {"alpha": self._order_sides(*compute_node_terms(operands))}
