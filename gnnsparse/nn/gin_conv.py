"""The graph isomorphism layer of Xu, Hu, Leskovec and Jegelka."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import has_hooks
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.nn.aggregation import LINEAR_REDUCTIONS, aggregate_neighbors, should_transform_first
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import FeaturePair, Features, densify, prepare_feature_pair, restore_node_dim
from gnnsparse.nn.graph import Graph, Size, get_adjacency_shape, get_target_rows, prepare_graph
from gnnsparse.nn.linear import Linear, apply_linear
from gnnsparse.nn.neighbor_conv import NeighborConv
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.symbolic_pattern import AnyPattern


class GINConv(NeighborConv):
    """Computes ``nn((1 + eps) x_i + sum(x_j))``, with the arguments and state_dict keys of PyG's layer.

    Args:
        nn: A module or function from ``(..., in_channels)`` to ``(..., out_channels)``. As in PyG, its parameters
            are initialised again.
        eps: The initial value of ``eps``.
        train_eps: Whether to learn ``eps``.
        aggr: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
        weighted: Whether to take the weighted sum or mean. By default edge weights are ignored, as in PyG.
        flow: ``"source_to_target"`` or ``"target_to_source"``.
        node_dim: The node dimension of the features.

    Example:
        >>> GINConv(torch.nn.Identity(), eps=0.5)(torch.tensor([[2.0], [4.0]]), torch.tensor([[0], [1]])).tolist()
        [[3.0], [8.0]]
    """

    eps: Tensor

    def __init__(
        self,
        nn: Callable[[Tensor], Tensor],
        eps: float = 0.0,
        train_eps: bool = False,
        *,
        aggr: str = "add",
        weighted: bool = False,
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        if not callable(nn):
            raise TypeError(f"nn must be a module or a function, such as torch.nn.Linear(16, 4); got {nn!r}")
        super().__init__(validate_reduction(aggr), weighted, flow, node_dim)
        self.nn, self.initial_eps = nn, eps
        if train_eps:
            self.eps = torch.nn.Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_parameters(self.nn)
        torch.nn.init.constant_(self.eps, self.initial_eps)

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
        pattern, weights, _ = matrix
        if target is not None and target.size(-1) != source.size(-1):
            raise ValueError(f"sources and targets must be equally wide; got {source.size(-1)} and {target.size(-1)}")

        is_fused = self.uses_fused_path()
        if is_fused and target is source and (modules := self._split_leading_linear(source, pattern)):
            rows = apply_linear(source, modules[0].weight, None)
            root = self._scale_root(get_target_rows(rows, graph, -2))
            root = root if modules[0].bias is None else root + modules[0].bias.to(root.dtype)
            out = aggregate_neighbors(graph, pattern, weights, rows, self.aggr, root)
            for module in modules[1:]:
                out = module(out)
            return out

        rows = densify(source)
        target_rows = (
            None if target is None else get_target_rows(rows if target is source else densify(target), graph, -2)
        )
        root_term = None if target_rows is None else self._scale_root(target_rows)
        if is_fused:
            out = aggregate_neighbors(graph, pattern, weights, rows, self.aggr, root_term)
        else:
            out = self._propagate_features(graph, matrix, rows, target_rows)
            out = out if root_term is None else out + root_term
        return self.nn(restore_node_dim(out, self.node_dim))

    def _split_leading_linear(self, x: Features, pattern: AnyPattern) -> list[Any]:
        """Return the modules of ``nn`` if the first is a linear map that can and should precede the aggregation."""
        is_sequential = type(self.nn) is torch.nn.Sequential and not has_hooks(self.nn)
        modules: list[Any] = list(self.nn) if is_sequential else [self.nn]  # type: ignore[call-overload]
        if not modules or type(modules[0]) not in (Linear, torch.nn.Linear) or has_hooks(modules[0]):
            return []
        commutes = self.aggr in LINEAR_REDUCTIONS and self.node_dim == -2
        return modules if commutes and should_transform_first(x, modules[0].weight.size(0), pattern) else []

    def _scale_root(self, root: Tensor) -> Tensor:
        eps = self.eps
        # On a GPU, reading eps would synchronise.
        if eps.is_cpu and not (requires_dispatcher() or requires_autograd(eps)) and eps.item() == 0:
            return root
        return root * (1 + eps.squeeze())  # A zero-dimensional factor does not promote the dtype.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nn={self.nn})"


def _reset_parameters(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, torch.nn.Module):
        for child in module.children():
            _reset_parameters(child)
