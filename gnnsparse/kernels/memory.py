"""Allocation, storage checks and memory layout of the tensors that kernels read and write."""

import math
import struct
from array import array

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gnnsparse._torch_compat import is_zero_tensor
from gnnsparse.kernels import host_memory
from gnnsparse.kernels.tracing import disable_dispatch, is_symbolic, is_traced


def allocate_empty(like: Tensor, size: tuple[int, ...], dtype: torch.dtype, pooled: bool = True) -> Tensor:
    """Uninitialised memory on the device of ``like``. ``pooled`` means that this size will be requested again."""
    if like.is_cpu and (nbytes := math.prod(size) * dtype.itemsize) >= host_memory.LARGE_BYTES:
        return _allocate_host_memory(size, dtype, nbytes, pooled)
    return like.new_empty(size, dtype=dtype)


class Counters:
    """Zero-initialised int64 counters that a kernel on the device of ``like`` writes and the host reads."""

    def __init__(self, like: Tensor, count: int) -> None:
        self._memory: array[int] | Tensor
        if like.is_cpu:  # ten times faster to allocate than a tensor
            self._memory = array("q", bytes(8 * count))
            self.address = self._memory.buffer_info()[0]
        else:
            self._memory = like.new_zeros(count, dtype=torch.int64)
            self.address = self._memory.data_ptr()

    def read(self) -> list[int]:
        return self._memory.tolist()


def check_storage_size(tensor: Tensor) -> None:
    """Raises if the storage of ``tensor`` was freed or shrunk.

    The tensor keeps its shape in that case, so kernels, torch's included, would read out of bounds.
    """
    if is_dynamo_compiling() or (type(tensor) is not Tensor and is_symbolic(tensor)):
        return
    try:
        if not exceeds_storage(tensor) if tensor.is_contiguous() else is_traced():
            return
        storage_bytes = tensor.untyped_storage().nbytes()
    except RuntimeError:  # a torch.func wrapper; the operator checks the tensor inside
        return
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if storage_bytes < (tensor.storage_offset() + span) * tensor.element_size() and tensor.numel():
        raise RuntimeError(
            f"gnnsparse was given a tensor without memory for its shape {tuple(tensor.shape)}: "
            f"its storage was freed or shrunk, and has {storage_bytes:,} bytes"
        )


def exceeds_storage(contiguous: Tensor) -> bool:
    """Whether the elements of a contiguous tensor extend past the end of its storage."""
    offset = contiguous.storage_offset()
    return contiguous.untyped_storage().nbytes() < contiguous.nbytes + (offset and offset * contiguous.element_size())


def make_contiguous(tensor: Tensor) -> Tensor:
    """``resolve_layout`` for a tensor whose storage size is not yet checked."""
    check_storage_size(tensor)
    return resolve_layout(tensor)


def resolve_layout(tensor: Tensor) -> Tensor:
    """``tensor`` in contiguous memory, with no lazy conjugation or negation."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.data_ptr() or tensor.numel() == 0:
        return tensor.contiguous()
    if is_zero_tensor(tensor):  # autograd's zeros may have no memory
        return tensor.clone(memory_format=torch.contiguous_format)
    raise RuntimeError("gnnsparse was given a tensor without memory: its data pointer is null")


def clone_as_tensor(tensor: Tensor) -> Tensor:
    """A contiguous copy of type ``Tensor``, also of a wrapper subclass such as PyG's EdgeIndex."""
    check_storage_size(tensor)
    if type(tensor) is Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def get_float_bits(number: float, dtype: torch.dtype = torch.float64) -> int:
    """The bits of ``number`` in float64 or float32, as an int64 field of an argument struct."""
    bits: int = struct.unpack("q", struct.pack("d" if dtype is torch.float64 else "f4x", number))[0]
    return bits


def is_capturing(device: torch.device) -> bool:
    """Whether work on ``device`` is being captured in a CUDA graph, so that it does not run and has no results."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


_allocate_host_memory = disable_dispatch(host_memory.allocate_host_tensor)
