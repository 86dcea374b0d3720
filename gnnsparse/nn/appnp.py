"""The personalised PageRank propagation of Gasteiger, Bojchevski and Günnemann."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.nn.aggregation import aggregate_neighbors
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.features import Features, densify, prepare_features, restore_node_dim
from gnnsparse.nn.graph import Graph, get_target_rows, prepare_graph
from gnnsparse.nn.normalized_conv import NormalizedConv
from gnnsparse.ops.operands import cast, get_result_dtype
from gnnsparse.ops.pattern_ops import FixedValues, Weights
from gnnsparse.structure.arguments import validate_integer
from gnnsparse.symbolic_pattern import AnyPattern


class APPNP(NormalizedConv):
    """Computes ``K`` steps of ``H = (1 - alpha) Â H + alpha X`` from ``H = X``, with the arguments of PyG's layer.

    ``Â`` is the graph with the normalisation of ``GCNConv``.

    Args:
        K: The number of steps.
        alpha: The teleport probability.
        dropout: The probability of dropping an edge in each step of training.
        cached: Has no effect, because the normalisation is cached with the graph.
        add_self_loops: Whether to add the missing self-loops.
        normalize: Whether to normalise the graph.
        aggr: ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
        flow: ``"source_to_target"`` or ``"target_to_source"``.
        node_dim: The node dimension of the features.

    Example:
        >>> APPNP(K=1, alpha=0.5)(torch.tensor([[4.0], [0.0]]), torch.tensor([[0, 1], [1, 0]]))
        tensor([[3.0000],
                [1.0000]])
    """

    def __init__(
        self,
        K: int,
        alpha: float,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        super().__init__(cached, add_self_loops, normalize, aggr, flow, node_dim)
        if validate_integer("K", K) < 0:
            raise ValueError(f"K must not be negative; got {K}")
        if not (0 <= alpha <= 1 and 0 <= dropout <= 1):
            raise ValueError(f"alpha and dropout must be between 0 and 1; got {alpha} and {dropout}")
        self.K, self.alpha, self.dropout = K, alpha, dropout

    @handles_blocks
    def forward(self, x: Features, edge_index: Graph | Sequence[Block], edge_weight: Tensor | None = None) -> Tensor:
        """Apply all steps.

        Args:
            x: Dense or sparse features of shape ``(..., nodes, channels)``.
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, a partition's ``Block``,
                or a list of ``K`` sampled blocks.
            edge_weight: The weights of an ``edge_index``, of shape ``(edges,)``.

        Returns:
            A tensor of shape ``(..., targets, channels)``.
        """
        x = initial = densify(prepare_features(x, self.node_dim))
        if isinstance(edge_index, Graph) or not all(isinstance(block, Block) for block in edge_index):
            if isinstance(edge_index, Block) and self.K > 1 and not edge_index.supports_multiple_hops:
                raise ValueError(f"APPNP with K={self.K} needs a list of {self.K} blocks; got one")
            return restore_node_dim(self._run_steps(x, x, edge_index, edge_weight, self.K), self.node_dim)  # type: ignore[arg-type]
        if len(edge_index) != self.K:
            raise ValueError(f"APPNP with K={self.K} needs a list of {self.K} blocks; got {len(edge_index)}")
        for block in edge_index:
            initial = block.targets(initial, -2)
            x = self._run_steps(x, initial, block, edge_weight, 1)
        return restore_node_dim(x, self.node_dim)

    def step(self, x: Tensor, initial: Tensor, graph: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """Apply one step, as layer-wise inference needs it.

        Args:
            x: The previous step's result ``H``, of shape ``(..., nodes, channels)``.
            initial: The layer's input ``X``, with the rows of ``x`` or those of a block's targets.
            graph: The graph, as in ``forward``, or any ``Block``.
            edge_weight: The weights of an ``edge_index``, of shape ``(edges,)``.

        Returns:
            A tensor of shape ``(..., targets, channels)``.
        """
        x, initial = (densify(prepare_features(features, self.node_dim)) for features in (x, initial))
        return restore_node_dim(self._run_steps(x, initial, graph, edge_weight, 1), self.node_dim)

    def _run_steps(self, x: Tensor, initial: Tensor, graph: Graph, edge_weight: Tensor | None, count: int) -> Tensor:
        graph, drops_edges = prepare_graph(graph), self.training and self.dropout > 0
        is_fused = self.uses_fused_path()
        if not is_fused:
            graph, edge_weight = self._get_general_graph(graph, edge_weight, x.size(-2), x.real.dtype)
            teleported = self.alpha * get_target_rows(initial, graph, -2)
            for _ in range(count):
                step_graph, step_weight = self._drop_edges(graph, edge_weight) if drops_edges else (graph, edge_weight)
                x = (1 - self.alpha) * self._propagate_features(step_graph, step_weight, x) + teleported
            return x

        # With both factors applied beforehand, each step is one kernel launch in each pass.
        pattern, weights = self._get_matrix(graph, edge_weight, x.size(-2), x.real.dtype)
        weights = _scale_weights(pattern, weights, 1 - self.alpha, x.dtype)
        teleported = self.alpha * get_target_rows(initial, graph, -2)
        value = weights.value if isinstance(weights, FixedValues) else weights
        for _ in range(count):
            step_weights = F.dropout(value, self.dropout) if drops_edges else weights
            x = aggregate_neighbors(graph, pattern, step_weights, x, self.aggr, teleported)
        return x

    def _drop_edges(self, graph: Graph, edge_weight: Tensor | None) -> tuple[Graph, Tensor | None]:
        if isinstance(graph, Tensor):
            weight = torch.ones(graph.size(1), device=graph.device) if edge_weight is None else edge_weight
            return graph, F.dropout(weight, self.dropout)
        adj = graph.adj if isinstance(graph, Block) else graph
        adj = adj.mul_nnz(F.dropout(torch.ones(adj.nnz(), device=adj.device()), self.dropout), layout="coo")
        return graph.replace_matrix(adj) if isinstance(graph, Block) else adj, None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(K={self.K}, alpha={self.alpha})"


def _scale_weights(
    pattern: AnyPattern, weights: Weights, factor: float, feature_dtype: torch.dtype
) -> Tensor | FixedValues:
    """Return ``weights * factor`` in at least single precision."""
    dtype = get_accumulator_dtype(get_result_dtype(feature_dtype, torch.float32))
    if weights is None:
        return FixedValues(torch.full((pattern.nnz,), factor, dtype=dtype, device=pattern.device), True)
    value = weights.value if isinstance(weights, FixedValues) else weights
    scaled = cast(value, torch.promote_types(value.dtype, dtype)) * factor
    return FixedValues(scaled, weights.preserves_symmetry) if isinstance(weights, FixedValues) else scaled
