"""Checks allocations whose size depends on an input value against the available memory."""

from functools import cache

import torch
from torch import Tensor

from gnnsparse.kernels import host_memory
from gnnsparse.kernels.cuda.launch import get_device_properties
from gnnsparse.kernels.memory import allocate_empty
from gnnsparse.kernels.tracing import is_traced

ROW_BYTES = 24  # even an empty row has a row pointer and, after the first product, a task in the plan


def check_fits(device: torch.device, count: int, item_bytes: int, description: str) -> None:
    """Raise ``TooLargeError`` if ``count`` items exceed host memory. A GPU's allocator raises by itself."""
    if not is_traced() and count * item_bytes >= host_memory.MIN_CHECKED_BYTES and device.type == "cpu":
        host_memory.require_memory(count * item_bytes, count, description)


def check_rows_fit(device: torch.device, row_count: int) -> None:
    check_fits(device, row_count, ROW_BYTES, "rows (one for each id up to the highest)")


def check_groups_fit(device: torch.device, group_count: int, group_bytes: int) -> None:
    check_fits(device, group_count, group_bytes, "groups (one for each id up to the highest)")


@cache
def get_total_memory(device: torch.device) -> int:
    return (
        int(get_device_properties(device.index).total_memory)
        if device.type == "cuda"
        else host_memory.get_total_bytes()
    )


@cache
def get_max_nnz(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> int:
    return get_total_memory(device) // sum(dtype.itemsize for dtype in dtypes)


def allocate_entries(like: Tensor, nnz: int, dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    """Allocate an ``(nnz,)`` tensor for each dtype. Above ``get_max_nnz``, ``nnz`` may be a lower bound."""
    device, nbytes = like.device, nnz * sum(dtype.itemsize for dtype in dtypes)
    exceeds_total_memory = nbytes > get_total_memory(device)
    if not exceeds_total_memory and (like.is_cuda or host_memory.can_allocate(nbytes)):
        try:
            return [allocate_empty(like, (nnz,), dtype, pooled=False) for dtype in dtypes]
        except (MemoryError, torch.OutOfMemoryError):
            pass
    qualifier = "at least " if exceeds_total_memory else ""
    raise host_memory.TooLargeError(
        f"the product has {qualifier}{nnz:,} entries and needs {qualifier}{nbytes / 1e9:,.1f} GB, more than is free "
        f"of the {get_total_memory(device) / 1e9:,.1f} GB on {device}; "
        "matmul(a, b, mask=m) computes only the entries of m"
    )
