"""Aggregation over neighbours on the SpMM kernel, combined with a linear map in the cheaper order."""

from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.nn.features import Features
from gnnsparse.nn.graph import Graph
from gnnsparse.nn.linear import Linear
from gnnsparse.ops.pattern_ops import Weights
from gnnsparse.ops.spmm import spmm
from gnnsparse.symbolic_pattern import AnyPattern
from gnnsparse.tensor import SparseTensor

LINEAR_REDUCTIONS = ("sum", "add", "mean")
# Above this ratio, transforming every source costs more than the narrower aggregation saves.
MAX_SOURCES_PER_TARGET = 2


def should_transform_first(x: Features, out_channels: int, pattern: AnyPattern) -> bool:
    """Decide whether a linear map should precede a sum or mean, with which it commutes.

    The aggregation, and the exchange between ranks, then run at the narrower width. All ranks decide alike, because
    the input of a partition has one row for each target.
    """
    if isinstance(x, SparseTensor):
        return True
    return out_channels < x.size(-1) and x.size(-2) <= MAX_SOURCES_PER_TARGET * pattern.row_count


def aggregate_neighbors(
    graph: Graph, pattern: AnyPattern, weights: Weights, x: Tensor, reduce: str, bias: Tensor | None = None
) -> Tensor:
    """Return ``reduce(weights * x_j) + bias``, where ``x`` is the layer's input of shape ``(..., nodes, F)``."""
    if isinstance(graph, Block):
        graph.record_hop(x)
        x = graph.gather_sources(x, -2)
    return spmm(pattern, weights, x, reduce, bias)


def aggregate_and_transform(
    graph: Graph, pattern: AnyPattern, weights: Weights, x: Features, reduce: str, linear: Linear, bias: Tensor | None
) -> Tensor:
    """Return ``reduce(weights * x_j) @ linear.weight.T + bias`` for a sum or mean. ``bias`` may be overwritten."""
    if should_transform_first(x, linear.out_channels, pattern):
        return aggregate_neighbors(graph, pattern, weights, linear.multiply_add(x, None), reduce, bias)
    assert isinstance(x, Tensor)
    return linear.multiply_add(aggregate_neighbors(graph, pattern, weights, x, reduce), bias)
