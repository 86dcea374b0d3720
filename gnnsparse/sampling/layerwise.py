"""Exact inference on a graph of any size: one layer at a time, and each layer in blocks of rows."""

import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.degrees import GraphDegrees, split_rows
from gnnsparse.distributed.collectives import gather_rows
from gnnsparse.kernels import host_memory
from gnnsparse.kernels.memory import allocate_empty
from gnnsparse.row_blocks import relabel_columns
from gnnsparse.tensor import SparseTensor

Layer = Callable[[Tensor | SparseTensor, Block], Tensor]
BLOCK_BYTES = 128 << 20
MIN_ROW_BYTES = 1024  # A narrow input may have a wide output.
# The outputs of two layers exist at once, in addition to the blocks and the rest of the process.
MAX_OUTPUT_MEMORY_FRACTION = 1 / 8


@torch.no_grad()
def layerwise(
    layers: Sequence[Layer],
    adj: SparseTensor,
    x: Tensor | SparseTensor,
    *,
    device: torch.device | str | None = None,
    block_bytes: int = BLOCK_BYTES,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Compute the last layer's output for all nodes from all their neighbours, without gradients.

    Args:
        layers: Functions ``layer(x, block)`` from ``(sources, F)`` to ``(targets, F')``, such as any built-in layer.
        adj: A square matrix whose rows are targets.
        x: Dense or sparse features of shape ``(nodes, F)``.
        device: The device on which the layers run; by default that of ``x``.
        block_bytes: The approximate size of a block's input.
        group: A process group whose ranks share the work. Each receives the full result.

    Returns:
        A tensor of shape ``(nodes, F')`` on the device of ``x``. On the host, an output that is too large for memory
        is backed by a temporary file.

    Example:
        >>> from gnnsparse.nn import GCNConv, SAGEConv
        >>> ring = SparseTensor(row=torch.arange(100), col=torch.arange(100).roll(1))
        >>> layerwise([GCNConv(8, 8), SAGEConv(8, 4)], ring, torch.ones(100, 8)).shape
        torch.Size([100, 4])
    """
    if not isinstance(adj, SparseTensor) or not isinstance(x, Tensor | SparseTensor):
        raise TypeError(f"expected a SparseTensor and its features; got {type(adj).__name__} and {type(x).__name__}")
    if not adj.is_quadratic() or x.dim() != 2 or x.size(0) != adj.size(0):
        raise ValueError(f"expected a square adj and a row of x for each node; got {adj.shape} and {x.shape}")
    if not layers or block_bytes < 1:
        raise ValueError(f"expected some layers and block_bytes above 0; got {len(layers)} and {block_bytes}")
    output_device = x.device if isinstance(x, Tensor) else x.device()
    device = torch.empty(0, device=output_device if device is None else device).device
    degrees = GraphDegrees.from_matrix(adj.detach() if adj.has_value() and adj.requires_grad() else adj, device)
    for layer in layers:
        x = out = _run_layer(layer, adj, degrees, x, output_device, device, block_bytes, group)
    return out


def _run_layer(
    layer: Layer,
    adj: SparseTensor,
    degrees: GraphDegrees,
    x: Tensor | SparseTensor,
    output_device: torch.device,
    device: torch.device,
    block_bytes: int,
    group: dist.ProcessGroup | None,
) -> Tensor:
    rank, world_size = (0, 1) if group is None else (group.rank(), group.size())
    row_bytes = max(x.size(1) * x.element_size() if isinstance(x, Tensor) else 0, MIN_ROW_BYTES)
    round_count = min((adj.nnz() + adj.size(0)) * row_bytes // block_bytes, adj.size(0)) // world_size + 1
    bounds, out = split_rows(adj.storage.pattern.rowptr, round_count * world_size), None
    for first in range(0, round_count * world_size, world_size):
        start, end = bounds[first + rank : first + rank + 2]
        matrix, sources, first_target = relabel_columns(adj.narrow(0, start, end - start), start)
        block = Block(matrix, sources, first_target, degrees=degrees)
        rows = layer(_select_rows(x, sources).to(device), block.to(device))
        if rows.dim() != 2 or rows.size(0) != end - start:
            raise ValueError(f"a layer must return ({end - start}, F), a row for each target; got {tuple(rows.shape)}")
        if out is None:
            out = _allocate_output((adj.size(0), rows.size(1)), rows.dtype, output_device, world_size)
        out[bounds[first] : bounds[first + world_size]] = rows if group is None else gather_rows(rows, group)
    assert out is not None
    return out


def _select_rows(x: Tensor | SparseTensor, nodes: Tensor) -> Tensor | SparseTensor:
    if isinstance(x, SparseTensor):
        return x.index_select(0, nodes.to(x.device()))
    out = allocate_empty(x, (nodes.size(0), x.size(1)), x.dtype, pooled=False)  # Uses huge pages.
    return torch.index_select(x, 0, nodes.to(x.device), out=out)


def get_memory_limit() -> int:
    """Return the bytes of host memory that this process may allocate. Shared and read-only mappings do not count."""
    limit = psutil.Process().rlimit(psutil.RLIMIT_DATA)[0] if psutil.LINUX else -1
    return host_memory.get_total_bytes() if limit < 0 else min(host_memory.get_total_bytes(), limit)


def _allocate_output(shape: tuple[int, int], dtype: torch.dtype, device: torch.device, world_size: int) -> Tensor:
    size = shape[0] * shape[1] * dtype.itemsize
    if device.type != "cpu" or size * world_size <= MAX_OUTPUT_MEMORY_FRACTION * get_memory_limit():
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        with tempfile.TemporaryFile() as file:  # It is unlinked, so a killed process leaves no file.
            file.truncate(size)
            with suppress(AttributeError):  # On a full disk, a write to a sparse mapping raises SIGBUS.
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)
    except OSError as error:
        raise MemoryError(
            f"a layer's output of {size / 1e9:,.1f} GB fits neither into memory nor into {tempfile.gettempdir()}, "
            f"which TMPDIR sets: {error.strerror}"
        ) from error
