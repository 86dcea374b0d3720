"""Routes PyG's layers to their sparse path for an ``edge_index`` too, where both paths give the same result.

A pre-hook on ``propagate`` converts the graph. PyG runs no hooks under torch.compile.
"""

from collections import OrderedDict
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import has_hooks
from gnnsparse.dropin.patches import Patches
from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.structure.convert import convert_edge_index
from gnnsparse.tensor import SparseTensor

# Their message is the source's features, times the edge's weight if it has one. Subclasses are excluded.
LAYERS = (
    *("APPNP", "ARMAConv", "ClusterGCNConv", "GCN2Conv", "GCNConv", "GINConv", "GatedGraphConv", "GraphConv"),
    *("LGConv", "MixHopConv", "SAGEConv", "SGConv", "SSGConv", "SimpleConv", "TAGConv"),
)
# With fewer features, or fewer edges times features, converting a new edge_index costs more than the sparse product
# saves. Measured with GCNConv and SAGEConv on 2 CPU cores; the GPU's figure is an estimate from its bandwidth.
MIN_FEATURE_COUNT = 4
MIN_MESSAGE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 26}
_HOOK_ATTRIBUTES = [
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for kind in ("pre_hooks", "hooks")
]
_LINEAR_AGGREGATIONS = (("add", "SumAggregation"), ("sum", "SumAggregation"), ("mean", "MeanAggregation"))
Inputs = tuple[Any, Any, dict[str, Any]]


class _PreHooks(OrderedDict[int, Any]):
    """The user's hooks or, if there are none, the conversion hook. It pickles as an ordinary OrderedDict."""

    def values(self) -> Any:
        return super().values() if self else [_use_sparse_path]

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)


def install(patches: Patches) -> None:
    conv = import_module("torch_geometric.nn.conv")
    layers = {getattr(conv, name) for name in LAYERS if hasattr(conv, name)}

    def add_conversion_hook(method: Any) -> Any:
        @wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            if type(self) in layers:
                self._propagate_forward_pre_hooks = _PreHooks(self._propagate_forward_pre_hooks)

        return wrapper

    for name in ("__init__", "__setstate__"):
        patches.set_attribute(conv.MessagePassing, name, add_conversion_hook(getattr(conv.MessagePassing, name)))


def _use_sparse_path(layer: Any, inputs: Inputs) -> Inputs | None:
    edge_index, size, arguments = inputs
    x, weight = arguments.get("x"), arguments.get("edge_weight")
    source, target = x if isinstance(x, tuple | list) else (x, x)
    if not (_can_convert_inputs(edge_index, source, weight) and _is_unmodified_sum(layer)):
        return None
    if requires_dispatcher() or is_capturing(source.device):  # A trace would fix the first call's edges.
        return None
    sizes = (None, None) if size is None else size
    column_count = source.size(-2)
    row_count = (column_count if sizes[1] is None else sizes[1]) if target is None else target.size(-2)
    if sizes[0] not in (None, column_count) or sizes[1] not in (None, row_count):
        return None
    try:
        pattern, order = convert_edge_index(edge_index, (row_count, column_count), "source_to_target")
    except (TypeError, ValueError):  # PyG raises its own error for this input.
        return None
    return SparseTensor._of(pattern, None if weight is None else weight.view(-1), order), size, arguments


def _can_convert_inputs(edge_index: Any, source: Any, weight: Any) -> bool:
    """Check for strided tensors that are large enough, and whose result has the same dtype on both paths."""
    tensors = [edge_index, source] if weight is None else [edge_index, source, weight]
    if any(
        type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided for tensor in tensors
    ):
        return False
    if edge_index.dim() != 2 or source.dim() < 2 or not source.is_floating_point():
        return False
    edge_count, device = edge_index.size(1), source.device
    feature_count = source.numel() // max(source.size(-2), 1)
    if feature_count < MIN_FEATURE_COUNT or edge_count * feature_count < MIN_MESSAGE_ELEMENTS.get(
        device.type, torch.inf
    ):
        return False
    if any(tensor.device != device for tensor in tensors):
        return False
    if weight is None:
        return True
    has_same_dtype = weight.dtype is source.dtype or (
        weight.dtype is torch.float32 and torch.is_autocast_enabled(device.type)
    )
    return has_same_dtype and weight.shape in ((edge_count,), (edge_count, 1))


def _is_unmodified_sum(layer: Any) -> bool:
    """Min and max are excluded, because PyG splits the gradient among tied messages."""
    state = vars(layer)
    is_modified = (
        layer.explain or any(state.get(name) for name in _HOOK_ATTRIBUTES) or "message" in state or "aggregate" in state
    )
    if is_modified or not layer.fuse or has_hooks(layer.aggr_module):
        return False
    is_sum = (layer.aggr, type(layer.aggr_module).__name__) in _LINEAR_AGGREGATIONS
    return is_sum and (layer.flow, layer.node_dim, layer.decomposed_layers) == ("source_to_target", -2, 1)
