"""Scratch memory for the partial results of long rows. Allocating and zeroing it would double a small call's cost."""

from functools import lru_cache

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_current_stream
from gnnsparse.kernels.arguments import NULL
from gnnsparse.kernels.memory import allocate_empty

# Cached per stream, since the kernels of one stream never overlap.
CACHED_COUNTER_COUNT, CACHED_BYTES = 1 << 17, 4 << 20
# Eviction is safe: a captured graph never uses cached memory, and torch's allocator reuses a block only in the order of
# the stream that allocated it.
MAX_CACHED_STREAMS = 16

type Scratch = tuple[object, int, int]  # the memory's owner, the counters' address, the buffer's address


@lru_cache(MAX_CACHED_STREAMS)
def _get_stream_scratch(device: int, stream: int) -> Scratch:
    return _allocate_scratch(device, CACHED_COUNTER_COUNT, CACHED_BYTES)


def _allocate_scratch(device: int, counter_count: int, nbytes: int) -> Scratch:
    counters = torch.zeros(counter_count, dtype=torch.int32, device=device)
    buffer = counters.new_empty(nbytes, dtype=torch.uint8)
    return (counters, buffer), counters.data_ptr(), buffer.data_ptr()


def get_scratch(like: Tensor, counter_count: int, nbytes: int) -> Scratch:
    """32-bit counters and an uninitialised buffer on the device of ``like``.

    The counters are zero, and the kernel must leave them zero. The CPU gets none. The caller must hold the owner until
    it has launched the kernel.
    """
    if (device := like.get_device()) < 0:
        buffer = allocate_empty(like, (nbytes,), torch.uint8)
        return buffer, NULL, buffer.data_ptr()
    stream = get_current_stream(device)
    # A captured graph may be replayed on any stream. The default stream cannot be captured.
    if counter_count > CACHED_COUNTER_COUNT or (stream and torch.cuda.is_current_stream_capturing()):
        return _allocate_scratch(device, counter_count, nbytes)
    cached = _get_stream_scratch(device, stream)
    if nbytes <= CACHED_BYTES:
        return cached
    owner, counters_address, _ = cached
    buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return (owner, buffer), counters_address, buffer.data_ptr()
