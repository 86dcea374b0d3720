"""Reduces the nodes of each graph in a batch to one row."""

import torch
from torch import Tensor

from gnnsparse.scatter.arguments import check_source
from gnnsparse.scatter.reductions import reduce_groups
from gnnsparse.scatter.scatter_index import build_groups, get_scatter_index


def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """Sum the nodes of each graph. A graph without nodes gives 0.

    Args:
        x: Features of shape ``(..., nodes, F)`` or ``(nodes,)``.
        batch: Each node's graph, of shape ``(nodes,)``, in any order. With None, all nodes are one graph.
        size: The number of graphs; by default the largest value of ``batch`` plus 1.

    Returns:
        A tensor of shape ``(..., graphs, F)`` or ``(graphs,)``.

    Example:
        >>> global_add_pool(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([0, 0, 1])).tolist()
        [[3.0], [4.0]]
    """
    return _pool_graphs(x, batch, size, "sum")


def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """Average the nodes of each graph. A graph without nodes gives 0.

    Args:
        x: Features of shape ``(..., nodes, F)`` or ``(nodes,)``.
        batch: Each node's graph, as in ``global_add_pool``.
        size: The number of graphs, as in ``global_add_pool``.

    Returns:
        A tensor of shape ``(..., graphs, F)`` or ``(graphs,)``.
    """
    return _pool_graphs(x, batch, size, "mean")


def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """Take each feature's maximum over the nodes of each graph. The first of tied nodes receives the gradient.

    Args:
        x: Features of shape ``(..., nodes, F)`` or ``(nodes,)``.
        batch: Each node's graph, as in ``global_add_pool``.
        size: The number of graphs, as in ``global_add_pool``.

    Returns:
        A tensor of shape ``(..., graphs, F)`` or ``(graphs,)``. A graph without nodes gives 0.
    """
    return _pool_graphs(x, batch, size, "max")


def _pool_graphs(x: Tensor, batch: Tensor | None, size: int | None, reduce: str) -> Tensor:
    check_source(x)
    dim = -1 if x.dim() == 1 else -2
    if batch is None:
        out = _pool_graphs(x, x.new_zeros(x.size(dim), dtype=torch.int32), 1, reduce)
        return out if x.dim() <= 2 else out.squeeze(dim)  # PyG's output shape.
    return reduce_groups(build_groups(get_scatter_index("batch", batch, size), x, dim, "x"), x, reduce, None)
