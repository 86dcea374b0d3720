"""Deterministic replacements for the functions of ``torch_geometric.utils`` that custom layers use."""

from torch import Tensor

from gnnsparse.scatter.arguments import validate_index
from gnnsparse.scatter.by_pointer import build_pointer_groups
from gnnsparse.scatter.composite import compute_group_softmax
from gnnsparse.scatter.scatter_index import build_groups, get_scatter_index


def softmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_nodes: int | None = None, dim: int = 0
) -> Tensor:
    """Compute the softmax over each group of edges.

    Args:
        src: Scores with the edges along ``dim``.
        index: Each edge's group, of shape ``(edges,)``.
        ptr: The bounds of consecutive groups, of shape ``(groups + 1,)``. It is used only without ``index``.
        num_nodes: The number of groups; by default the largest value of ``index`` plus 1.
        dim: The edge dimension.

    Returns:
        A tensor with the shape of ``src``.

    Example:
        >>> softmax(torch.tensor([3.0, 7.0, 3.0]), torch.tensor([0, 1, 0]))
        tensor([0.5000, 1.0000, 0.5000])
    """
    if index is not None:
        return compute_group_softmax(build_groups(get_scatter_index("index", index, num_nodes), src, dim, "src"), src)
    if ptr is None:
        raise ValueError("softmax needs index or ptr")
    edges_first = src.movedim(dim, 0)
    groups = build_pointer_groups(edges_first, validate_index("ptr", ptr, edges_first), src.size(dim))
    return compute_group_softmax(groups, edges_first).movedim(0, dim)
