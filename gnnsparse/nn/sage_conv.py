"""The GraphSAGE layer of Hamilton, Ying and Leskovec."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gnnsparse.nn.aggregation import LINEAR_REDUCTIONS, aggregate_and_transform
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import FeaturePair, Features, prepare_feature_pair, restore_node_dim
from gnnsparse.nn.graph import Graph, Size, get_adjacency_shape, get_target_rows, prepare_graph
from gnnsparse.nn.linear import can_fuse_linear, make_linear
from gnnsparse.nn.neighbor_conv import NeighborConv
from gnnsparse.ops.pattern_ops import Weights
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor


class SAGEConv(NeighborConv):
    """Computes ``W_l aggr(x_j) + b + W_r x_i``, with the arguments and state_dict keys of PyG's layer.

    Args:
        in_channels: The input width, a pair of source and target widths, or -1 to infer it from the first input.
        out_channels: The output width.
        aggr: ``"mean"``, ``"sum"``, ``"min"`` or ``"max"``, or a list of them, whose results are concatenated.
        normalize: Whether to scale each output row to unit length.
        root_weight: Whether to add ``W_r x_i``.
        project: Whether to apply a linear map and a ReLU to the sources first.
        bias: Whether to learn the bias ``b``.
        weighted: Whether to take the weighted mean or sum. By default edge weights are ignored, as in PyG.
        flow: ``"source_to_target"`` or ``"target_to_source"``.
        node_dim: The node dimension of the features.

    Example:
        >>> edge_index = torch.tensor([[0, 1, 2], [0, 0, 1]])
        >>> SAGEConv((16, 8), 4)((torch.randn(3, 16), torch.randn(2, 8)), edge_index).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str | Sequence[str] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        *,
        weighted: bool = False,
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        super().__init__(aggr, weighted, flow, node_dim)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.normalize, self.root_weight, self.project = normalize, root_weight, project

        source_channels, target_channels = (
            in_channels if isinstance(in_channels, tuple | list) else (in_channels, in_channels)
        )
        if project:
            if source_channels <= 0:
                raise ValueError(f"SAGEConv with project=True needs a known in_channels; got {in_channels}")
            self.lin = make_linear(source_channels, source_channels, bias=True)
        self.lin_l = make_linear(source_channels * self._count_reductions(), out_channels, bias=bias)
        if root_weight:
            self.lin_r = make_linear(target_channels, out_channels, bias=False)

    def reset_parameters(self) -> None:
        for name in ("lin", "lin_l", "lin_r"):
            if hasattr(self, name):
                getattr(self, name).reset_parameters()

    @handles_blocks
    def forward(
        self, x: FeaturePair, edge_index: Graph, size: Size = None, *, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Apply the layer.

        Args:
            x: Dense or sparse features of shape ``(..., nodes, in_channels)``, or a pair of source and target features.
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, or a ``Block``.
            size: ``(sources, targets)``. It is needed only if there are no target features.
            edge_weight: The weights of an ``edge_index``, of shape ``(edges,)``, for a ``weighted`` layer.

        Returns:
            A tensor of shape ``(..., targets, out_channels)``.
        """
        graph = prepare_graph(edge_index)
        source, target = prepare_feature_pair(x, self.node_dim, self.flow)
        matrix = self._get_matrix(graph, get_adjacency_shape(source, target, size, graph), edge_weight)
        if self.project:
            source = self.lin(source).relu()
        target = None if target is None else get_target_rows(target, graph, -2)
        root = target if self.root_weight else None

        if self.uses_fused_path():
            out = self._run_fused(graph, matrix[0], matrix[1], source, root)
        else:
            dense_target = None if target is None else self._densify(target)
            out = self._apply_modules(
                self._propagate_features(graph, matrix, self._densify(source), dense_target), root
            )
        if self.normalize:
            out = nn.functional.normalize(out, dim=-1, eps=max(1e-12, torch.finfo(out.dtype).tiny))
        return restore_node_dim(out, self.node_dim)

    def _run_fused(
        self, graph: Graph, pattern: AnyPattern, weights: Weights, x: Features, root: Features | None
    ) -> Tensor:
        lin_l = self.lin_l
        can_fuse = can_fuse_linear(lin_l, x.size(-1) * self._count_reductions())
        if not (can_fuse and (root is None or can_fuse_linear(self.lin_r, root.size(-1)))):
            return self._apply_modules(self._aggregate(graph, pattern, weights, self._densify(x)), root)

        # Each product adds the previous result in its epilogue, which saves a pass over the nodes.
        bias = lin_l.bias if root is None else self.lin_r.multiply_add(root, lin_l.bias)
        if self.aggr in LINEAR_REDUCTIONS:
            return aggregate_and_transform(graph, pattern, weights, x, self.aggr, lin_l, bias)
        return lin_l.multiply_add(self._aggregate(graph, pattern, weights, self._densify(x)), bias)

    def _apply_modules(self, aggregated: Tensor, root: Features | None) -> Tensor:
        out: Tensor = self.lin_l(aggregated)
        return out if root is None else out + self.lin_r(root)

    def _densify(self, x: Features) -> Tensor:
        return x.to_dense(self.lin_l.weight.dtype) if isinstance(x, SparseTensor) else x

    def _count_reductions(self) -> int:
        return 1 if isinstance(self.aggr, str) else len(self.aggr)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, aggr={self.aggr})"
