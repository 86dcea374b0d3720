"""Compute a network's exact output for every node, also if the graph does not fit on the device."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gnnsparse import Block, SparseTensor
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.nn import MessagePassing
from gnnsparse.sampling.layerwise import layerwise

ROWS_PER_CHUNK = 1 << 16


class InputGraph(Protocol):
    @property
    def adj(self) -> SparseTensor: ...

    @property
    def x(self) -> Tensor | SparseTensor: ...

    @property
    def is_streamed(self) -> bool:
        """Whether `adj` and `x` stay on the host, in the dtype of their file, and reach the device in blocks."""


def get_parameter_dtype(network: nn.Module) -> torch.dtype:
    return next(network.parameters()).dtype


def compute_checksum(output: Tensor) -> Tensor:
    """Return a sum that is finite only if all of `output` is, without the full-size temporary of `isfinite`."""
    if output.is_cuda:
        return output.sum(dtype=torch.float32)
    # The CPU copies a half-precision tensor to fp32 before it sums.
    return torch.stack([rows.sum(dtype=torch.float32) for rows in output.split(ROWS_PER_CHUNK)]).sum()


def supports_layerwise(network: nn.Module | type[nn.Module]) -> bool:
    """Return whether `network` has the `hops` and `forward_hop` of `ConvStack`."""
    is_stacked_layer = isinstance(network, type) and issubclass(network, MessagePassing)
    return is_stacked_layer or hasattr(network, "forward_hop")


def infer_all_nodes(network: Any, graph: InputGraph, device: torch.device, context: DistributedContext) -> Tensor:
    """Return `(nodes, out_channels)` on every rank. The output for a streamed graph is on the host."""
    if not graph.is_streamed:
        return network(graph.x, graph.adj)
    dtype = get_parameter_dtype(network)
    if not supports_layerwise(network):  # it can only be called as a whole
        return network(graph.x.to(device).to(dtype), graph.adj.to(device)).cpu()

    def forward_hop(index: int, x: Tensor | SparseTensor, block: Block) -> Tensor:
        return network.forward_hop(index, x.to(dtype) if index == 0 else x, block)

    layers = [partial(forward_hop, index) for index in range(network.hops)]
    return layerwise(layers, graph.adj, graph.x, device=device, group=context.group)
