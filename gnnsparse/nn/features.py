"""Node features as the layers accept them: a tensor with nodes along ``node_dim``, or a sparse matrix."""

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.ops.operands import cast, get_autocast_dtype
from gnnsparse.tensor import SparseTensor, as_sparse

Features = Tensor | SparseTensor
FeaturePair = Features | tuple[Features, Features | None]


def prepare_features(x: Features, node_dim: int) -> Features:
    """Return ``x`` with shape ``(..., nodes, features)``. It is cast for autocast here, once for all products."""
    if not isinstance(x, Features):
        raise TypeError(f"node features must be a tensor or a SparseTensor; got {type(x).__name__}")
    if x.dim() < 2:
        raise ValueError(f"node features must have shape (..., nodes, features); got {tuple(x.shape)}")
    if isinstance(x, SparseTensor) or x.layout is not torch.strided:
        return as_sparse("x", x)
    check_storage_size(x)
    return cast(x if node_dim == -2 else x.movedim(node_dim, -2), get_autocast_dtype(x))


def prepare_feature_pair(x: FeaturePair, node_dim: int, flow: str) -> tuple[Features, Features | None]:
    """Return the prepared source and target features. They are one object if ``x`` is a single tensor."""
    if not isinstance(x, tuple | list):
        source = prepare_features(x, node_dim)
        return source, source
    if flow != "source_to_target":
        raise ValueError("a pair of features needs flow='source_to_target'; pass edge_index.flip(0) instead")
    source = prepare_features(x[0], node_dim)
    if x[1] is None:
        return source, None
    return source, source if x[1] is x[0] else prepare_features(x[1], node_dim)


def restore_node_dim(x: Tensor, node_dim: int) -> Tensor:
    return x if node_dim == -2 else x.movedim(-2, node_dim)


def densify(x: Features) -> Tensor:
    """Return prepared features as a dense tensor."""
    if isinstance(x, Tensor):
        return x
    x = x.to_dense()
    return cast(x, get_autocast_dtype(x))
