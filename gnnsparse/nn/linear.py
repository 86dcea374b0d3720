"""The linear maps of the layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from gnnsparse._torch_compat import has_hooks
from gnnsparse.nn.features import Features
from gnnsparse.ops.linear import linear
from gnnsparse.ops.spmm import spmm
from gnnsparse.tensor import SparseTensor


def apply_linear(x: Features, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``x @ weight.T + bias`` for dense or sparse ``x``. A ``bias`` of the result's shape may be overwritten."""
    if x.size(-1) != weight.size(1):
        raise ValueError(f"the layer takes {weight.size(1)} features a node; got shape {tuple(x.shape)}")
    if isinstance(x, SparseTensor):
        return spmm(x.storage.pattern, x.storage.weights(), weight.t(), "sum", bias)
    return linear(x, weight, bias)


class Linear(nn.Module):
    """``x @ weight.T + bias`` for dense or sparse ``x``, with PyG's initialisation."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool, glorot: bool) -> None:
        super().__init__()
        self.glorot = glorot
        is_lazy = in_channels <= 0
        self.weight = nn.UninitializedParameter() if is_lazy else nn.Parameter(torch.empty(out_channels, in_channels))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.out_channels = out_channels
        self.reset_parameters()

    @property
    def in_channels(self) -> int:
        return -1 if nn.parameter.is_lazy(self.weight) else self.weight.size(1)

    def reset_parameters(self) -> None:
        if nn.parameter.is_lazy(self.weight):
            return
        bound = self.weight.size(1) ** -0.5
        if self.glorot:
            nn.init.xavier_uniform_(self.weight)
        else:
            nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Features) -> Tensor:
        return apply_linear(x, self.weight, self.bias)

    def multiply_add(self, x: Features, bias: Tensor | None) -> Tensor:
        """Apply the weight with ``bias`` in place of the module's bias, without running hooks."""
        return apply_linear(x, self.weight, bias)


class LazyLinear(LazyModuleMixin, Linear):
    """Infers its input width from the first call or from a loaded state_dict."""

    cls_to_become = Linear

    def initialize_parameters(self, x: Features, *_: Any) -> None:
        if isinstance(self.weight, nn.UninitializedParameter):
            with torch.inference_mode(False), torch.no_grad():
                self.weight.materialize((self.out_channels, x.size(-1)))
                self.reset_parameters()


def make_linear(in_channels: int, out_channels: int, *, bias: bool, glorot: bool = False) -> Linear:
    return (Linear if in_channels > 0 else LazyLinear)(in_channels, out_channels, bias, glorot)


def can_fuse_linear(module: nn.Module, in_channels: int) -> bool:
    """Check that ``module`` is an unmodified ``Linear`` without hooks, so that a layer may use its weight directly."""
    # A lazy module is initialised now, so that the first call takes the same path as later calls.
    if type(module) is LazyLinear:
        with torch.no_grad():  # Activation checkpointing requires every call to save the same tensors.
            module(torch.empty(0, in_channels, dtype=module.weight.dtype, device=module.weight.device))
    return type(module) is Linear and not has_hooks(module)
