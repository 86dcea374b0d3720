"""Sums and concatenations over a process group. All ranks must make the same calls in the same order."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gnnsparse.kernels.scalars import get_accumulator_dtype

Group = dist.ProcessGroup | None  # None is the default group.
SINGLE_BUCKET_MB = 1 << 20


def sum_over_ranks(x: Tensor, group: Group = None) -> Tensor:
    """Sum a tensor over the ranks, without a gradient. Half types are summed in fp32 and rounded once.

    Args:
        x: A tensor with the same shape on all ranks.
        group: The process group; by default the global one.

    Returns:
        A new tensor with the shape and dtype of ``x``.
    """
    total = x.detach().to(get_accumulator_dtype(x.dtype), copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


def gather_rows(x: Tensor, group: Group = None) -> Tensor:
    """Concatenate the rows of all ranks in rank order, without a gradient.

    Args:
        x: A tensor of shape ``(rows, ...)``. The row count may differ between ranks, and may be 0.
        group: The process group; by default the global one.

    Returns:
        A tensor of shape ``(rows of all ranks, ...)``.
    """
    counts = exchange_counts([x.size(0)] * dist.get_world_size(group), x.device, group)
    padded = x.new_empty((max(counts), *x.shape[1:]))
    padded[: x.size(0)] = x.detach()
    parts = [torch.empty_like(padded) for _ in counts]
    if padded.numel():
        dist.all_gather([_view_bytes(part) for part in parts], _view_bytes(padded), group=group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def exchange_counts(counts: list[int], device: torch.device, group: Group) -> list[int]:
    """Send ``counts[r]`` to each rank r, and return the count that each rank sent to this one."""
    ones = [1] * len(counts)
    return exchange_rows(torch.tensor(counts, device=device), ones, ones, group).tolist()


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> Tensor:
    """Send the next ``send_counts[r]`` rows to each rank r, and return the received rows in rank order."""
    out = rows.new_empty((sum(receive_counts), *rows.shape[1:]))
    dist.all_to_all_single(out, rows.contiguous(), receive_counts, send_counts, group=group)
    return out


def summing_ddp(module: nn.Module, group: Group = None) -> DistributedDataParallel:
    """Wrap a module in DistributedDataParallel, with gradients summed over the ranks instead of averaged.

    Each rank's loss must therefore be the sum over its own nodes, divided by the node count of all ranks. Half
    gradients are summed in fp32. The order of summation is the same in every step, so a resumed run is bitwise equal.

    Args:
        module: The module to wrap.
        group: The process group; by default the global one.

    Returns:
        The wrapped module.
    """
    positions: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(module.parameters())}

    def sum_bucket(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        # DDP reorders a bucket after the first step, and an element's offset determines the order of its sum.
        pairs = sorted(zip(bucket.parameters(), bucket.gradients(), strict=True), key=lambda pair: positions[pair[0]])
        gradients = [gradient for _, gradient in pairs]
        total = sum_over_ranks(torch.cat([gradient.flatten() for gradient in gradients]), group)
        for gradient, part in zip(gradients, total.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
        future: torch.futures.Future[Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    # A single bucket is reduced after the backward pass, so it cannot interleave with the exchanges of rows.
    parallel = DistributedDataParallel(module, process_group=group, bucket_cap_mb=SINGLE_BUCKET_MB)
    parallel.register_comm_hook(None, sum_bucket)
    return parallel


def _view_bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)  # The backends support different dtypes.
