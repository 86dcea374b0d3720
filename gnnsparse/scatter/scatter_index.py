"""Gathers and groups by a cached one-dimensional index, for the layers and the pooling functions."""

from torch import Tensor

from gnnsparse.scatter.arguments import check_source
from gnnsparse.scatter.axes import Axes
from gnnsparse.scatter.groups import Groups, IndexGroups
from gnnsparse.scatter.indices import ScatterIndex, get_scatter_index
from gnnsparse.structure.arguments import validate_dim

__all__ = ["ScatterIndex", "build_groups", "gather", "get_scatter_index"]


def gather(index: ScatterIndex, x: Tensor, dim: int) -> Tensor:
    """Each item's slice of ``x``, which has the groups along ``dim``. The gradient is deterministic."""
    groups = _create_groups(index, x, dim)
    return groups.axes.unflatten(groups.gather(groups.axes.flatten(x)), groups.length)


def build_groups(index: ScatterIndex, items: Tensor, dim: int, name: str) -> Groups:
    """The groups of ``items``, which has the items along ``dim`` and is called ``name`` in errors."""
    groups = _create_groups(index, items, dim)
    if items.size(dim) != groups.length:
        raise ValueError(
            f"{name} must have size {groups.length} in dimension {dim}, as the index has; got {tuple(items.shape)}"
        )
    return groups


def _create_groups(index: ScatterIndex, x: Tensor, dim: int) -> Groups:
    check_source(x)
    if x.device != index.device:
        raise ValueError(f"the index is on {index.device}, but the features are on {x.device}")
    return IndexGroups(Axes(x, None, validate_dim(dim, x.dim())), index, index.size, index.length)
