"""GCN's normalisation for each form of graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.nn.graph import Graph, get_pattern, get_weight_tensor, get_weights, prepare_graph
from gnnsparse.nn.sampled_sum import get_sampling_factors
from gnnsparse.ops.normalize import compute_looped_degrees, invert_degrees, normalize, normalize_block, widen_weights
from gnnsparse.ops.pattern_ops import FixedValues
from gnnsparse.pattern import Pattern
from gnnsparse.structure.build import check_edge_index
from gnnsparse.structure.convert import validate_flow
from gnnsparse.structure.self_loops import get_loop_sources
from gnnsparse.tensor import SparseTensor


def get_loop_weight(add_self_loops: bool, improved: bool) -> float | None:
    if not add_self_loops:
        return None
    return 2.0 if improved else 1.0


@disable_tracing
def gcn_norm(
    edge_index: Graph,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    improved: bool = False,
    add_self_loops: bool = True,
    flow: str = "source_to_target",
    dtype: torch.dtype | None = None,
) -> SparseTensor | Block | tuple[Tensor, Tensor]:
    """Compute ``D^-1/2 (A + I) D^-1/2``. An existing self-loop keeps its weight.

    Args:
        edge_index: A ``(2, edges)`` tensor, a square sparse matrix whose rows are targets, or a ``Block``.
        edge_weight: The weights of an ``edge_index``, of shape ``(edges,)``.
        num_nodes: The number of nodes; by default the largest index plus 1.
        improved: Whether an added self-loop has weight 2 instead of 1.
        add_self_loops: Whether to add the missing self-loops.
        flow: ``"source_to_target"`` or ``"target_to_source"``.
        dtype: The dtype of the result, unless the graph has floating-point weights.

    Returns:
        A ``SparseTensor`` for a matrix and a ``Block`` for a block. For an ``edge_index``, the pair
        ``(edge_index, edge_weight)``, with the self-loops last.

    Example:
        >>> gcn_norm(SparseTensor.from_dense(torch.tensor([[0.0, 1.0], [1.0, 0.0]]))).to_dense()
        tensor([[0.5000, 0.5000],
                [0.5000, 0.5000]])
    """
    graph, loop_weight = prepare_graph(edge_index), get_loop_weight(add_self_loops, improved)
    if num_nodes is None and not isinstance(graph, SparseTensor | Block):
        check_edge_index(graph)
        num_nodes = max(int(graph.max()) + 1, 0) if graph.numel() else 0
    pattern, order = get_pattern(graph, (num_nodes, num_nodes), validate_flow(flow))
    assert isinstance(pattern, Pattern)
    weights = get_weights(graph, edge_weight, pattern, order)
    value = weights.value if isinstance(weights, FixedValues) else weights
    dtype = value.dtype if value is not None and value.is_floating_point() else dtype or torch.get_default_dtype()
    if isinstance(graph, Block):
        normalized = graph.transform(BlockNormalization(loop_weight, dtype, rescales_sample=True)).clone().to(dtype)
        block = graph.replace_matrix(normalized)
        block.degrees, block.is_sampled = None, False  # The values include the sampling factors.
        return block

    looped, weights = normalize(pattern, weights, loop_weight, dtype)
    value = get_weight_tensor(weights)
    assert value is not None
    if isinstance(graph, SparseTensor):
        return SparseTensor._of(looped, value.to(dtype))
    permutation = pattern.get_cached(
        ("PyG order", add_self_loops), lambda: _compute_pyg_order(pattern, order, looped, add_self_loops)
    )
    indices = [looped.col, looped.row()] if flow == "source_to_target" else [looped.row(), looped.col]
    return torch.stack(indices).index_select(1, permutation).long(), value.to(dtype).index_select(0, permutation)


def _compute_pyg_order(pattern: Pattern, order: Tensor | None, looped: Pattern, loops_last: bool) -> Tensor:
    """Return the entries of ``looped`` in PyG's order: the edges in their input order, then the self-loops by node."""
    rank = torch.arange(pattern.nnz, device=pattern.device) if order is None else order.long()
    if looped is not pattern:
        rank = torch.cat([rank, rank.new_zeros(1)]).index_select(0, get_loop_sources(pattern))
    if loops_last:
        rank = rank.masked_fill(looped.row() == looped.col, pattern.nnz)
    return rank.argsort(stable=True)


@dataclass(frozen=True)
class _NodeFactors:
    """A degree function. Its columns are ``D^-1/2``, the weight of the added self-loop, and the entry count."""

    loop_weight: float | None
    dtype: torch.dtype

    def __call__(self, statistics: Tensor, first_row: int) -> Tensor:
        degree, entry_count, added_loop = compute_looped_degrees(statistics, self.loop_weight, self.dtype).unbind(1)
        return torch.stack([invert_degrees(degree, first_row), added_loop, entry_count], dim=1)


@dataclass(frozen=True)
class BlockNormalization:
    """A block transform: the block's rows of the full graph's normalised matrix.

    Attributes:
        loop_weight: The weight of an added self-loop, or None to add none.
        dtype: The result has at least this precision, and at least single precision.
        rescales_sample: Whether each of k sampled neighbours, out of d, counts d / k times. An added loop counts once.
        allows_zero_entries: Whether a row with a self-loop may get a second one of weight 0. That does not change
            a sum, and avoids a synchronisation with the GPU.
    """

    loop_weight: float | None
    dtype: torch.dtype
    rescales_sample: bool
    allows_zero_entries: bool = False

    def __call__(self, block: Block) -> SparseTensor:
        pattern, value = block.adj.storage.matrix()
        if value is not None:
            value = widen_weights(pattern, value, self.dtype)
        dtype = self.dtype if value is None else value.dtype
        factors = block.gather_degrees(_NodeFactors(self.loop_weight, dtype))
        _, added_loop, entry_count = block.targets(factors).unbind(1)
        row_factor = get_sampling_factors(pattern, entry_count) if block.is_sampled and self.rescales_sample else None
        loops, scale = None if self.loop_weight is None else added_loop, factors.select(1, 0)
        return SparseTensor._of(
            *normalize_block(pattern, value, block.first_target, scale, row_factor, loops, self.allows_zero_entries)
        )
