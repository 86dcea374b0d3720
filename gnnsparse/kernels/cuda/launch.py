"""Loads a compiled kernel onto a device and launches it on torch's current stream."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gnnsparse._torch_compat import get_current_stream
from gnnsparse.kernels.cuda.bindings import check_result, import_bindings
from gnnsparse.kernels.cuda.compiler import Variant, get_cubin

WARP = 32
BLOCK = 128
MAX_GRID_Y = 65_535
type Grid = tuple[int, int, int, int]  # block counts in x, y and z, and threads per block


@cache
def get_device_properties(device: int) -> Any:
    return torch.cuda.get_device_properties(device)


@cache
def _get_primary_context(device: int) -> Any:
    """The context that torch uses on ``device``."""
    driver = import_bindings("driver")
    return check_result(driver.cuDevicePrimaryCtxRetain(check_result(driver.cuDeviceGet(device))))


@contextmanager
def _push_context(device: int) -> Iterator[Any]:
    driver = import_bindings("driver")
    check_result(driver.cuCtxPushCurrent(_get_primary_context(device)))
    try:
        yield driver
    finally:
        check_result(driver.cuCtxPopCurrent())


@cache
def _load_module(variant: Variant, device: int) -> Any:
    """Modules are never unloaded, since a captured CUDA graph may launch their kernels at any time.

    Their number is bounded by the number of variants: a macro is a dtype, a flag or a lane layout, never a row count or
    a width, and all widths with the same lane layout share one module.
    """
    properties = get_device_properties(device)
    cubin = get_cubin(variant, 10 * properties.major + properties.minor)
    with _push_context(device) as driver:
        return check_result(driver.cuModuleLoadData(cubin))


class Kernel:
    """One ``__global__`` function, whose only parameter is a struct from ``gnnsparse.kernels.structs``."""

    def __init__(self, variant: Variant, name: str, device: int) -> None:
        module = _load_module(variant, device)
        with _push_context(device) as driver:
            self._function = check_result(driver.cuModuleGetFunction(module, name.encode()))
        self._driver = driver
        self._device = device
        self._context = int(_get_primary_context(device))

    def launch(self, thread_count: int, args: Iterable[int], slice_count: int = 1, block_size: int = BLOCK) -> None:
        """Runs at least ``thread_count`` threads per slice."""
        if thread_count:
            self.launch_grid(compute_grid(thread_count, slice_count, block_size), create_launch_buffer(args))

    def launch_grid(self, grid: Grid, buffer: "array[int]") -> None:
        """``buffer`` comes from ``create_launch_buffer``. The driver copies it before this returns."""
        driver = self._driver
        if int(driver.cuCtxGetCurrent()[1]) != self._context:  # another device, or a thread without a context
            with _push_context(self._device):
                return self.launch_grid(grid, buffer)
        address, length = buffer.buffer_info()
        buffer[-1] = address
        x, y, z, block_size = grid
        stream = get_current_stream(self._device) or None
        parameters = address + 8 * length - 8
        result = driver.cuLaunchKernel(self._function, x, y, z, block_size, 1, 1, 0, stream, parameters, 0)
        if result[0]:
            check_result(result)


def compute_grid(thread_count: int, slice_count: int, block_size: int) -> Grid:
    """A thread's slice is ``blockIdx.z * gridDim.y + blockIdx.y``."""
    z = -(-slice_count // MAX_GRID_Y)
    return -(-thread_count // block_size), -(-slice_count // z), z, block_size


def create_launch_buffer(args: Iterable[int]) -> "array[int]":
    """The packed struct, followed by one word for its address: the driver takes an array of pointers to parameters."""
    return array("q", (*args, 0))


get_kernel = cache(Kernel)
