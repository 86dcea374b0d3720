"""Checks free host memory, and pools large CPU outputs: a new one's page faults cost as much as computing it."""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from functools import cache

import psutil
import torch
from torch import Tensor

from gnnsparse.kernels.cgroups import find_memory_cgroups

# malloc reuses smaller blocks by itself, but maps and unmaps larger ones each time.
POOLED_BYTES = 24 << 20
MAX_IDLE_BLOCKS = 6
MAX_IDLE_FRACTION = 1 / 6  # of total memory
HUGE_PAGE_BYTES = 2 << 20
LARGE_BYTES = 2 * HUGE_PAGE_BYTES  # the smallest size that always contains an aligned huge page
# Querying the free memory takes longer than filling a block below this size.
MIN_CHECKED_BYTES = 64 << 20
_LIBC = ctypes.CDLL(None)


class TooLargeError(MemoryError, torch.OutOfMemoryError):
    """A result would exceed the free memory. Raised before anything is allocated."""


@cache
def get_total_bytes() -> int:
    """The physical memory, or the smallest control group limit if that is lower."""
    return int(min([psutil.virtual_memory().total, *(cgroup.limit_bytes for cgroup in find_memory_cgroups())]))


def get_free_bytes() -> int:
    """The bytes that this process can still allocate, without swap. Reclaimable page cache counts as free."""
    process = psutil.Process()
    usage = process.memory_info()
    bounds = [psutil.virtual_memory().available, get_total_bytes() - usage.rss + getattr(usage, "shared", 0)]
    bounds += [cgroup.read_free_bytes() for cgroup in find_memory_cgroups()]
    if psutil.LINUX:
        limits = (process.rlimit(psutil.RLIMIT_DATA)[0], usage.data), (process.rlimit(psutil.RLIMIT_AS)[0], usage.vms)
        bounds += [limit - used_bytes for limit, used_bytes in limits if limit >= 0]
    return max(int(min(bounds)), 0)


def can_allocate(nbytes: int) -> bool:
    """Linux overcommits memory and kills the process that then uses it, so an allocation itself reports no error."""
    if nbytes < MIN_CHECKED_BYTES or nbytes <= get_free_bytes():
        return True
    if pool := _pools.get("shared"):
        pool.clear()
    return nbytes <= get_free_bytes()


def require_memory(nbytes: int, count: int, description: str) -> None:
    """Raise ``TooLargeError`` unless ``nbytes`` are free. ``count`` and ``description`` name the items to be stored."""
    if not can_allocate(nbytes):
        raise TooLargeError(
            f"{count:,} {description} need {nbytes / 1e9:,.1f} GB, "
            f"but only {get_free_bytes() / 1e9:,.1f} GB of memory are free"
        )


class Pool:
    """Recently freed output blocks. Reused patterns hold the only strong references to it."""

    def __init__(self) -> None:
        # No lock, since the garbage collector returns blocks too, in any thread. deque operations are atomic.
        self._idle: deque[mmap.mmap] = deque(maxlen=MAX_IDLE_BLOCKS)

    def take(self, size: int) -> mmap.mmap | None:
        for block in reversed(self._idle.copy()):
            if len(block) == size:
                with contextlib.suppress(ValueError):  # another thread took it first
                    self._idle.remove(block)
                    return block
        return None

    def put(self, block: mmap.mmap) -> None:
        self._idle.append(block)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._idle.copy())) > MAX_IDLE_FRACTION * get_total_bytes():
                self._idle.popleft()

    def clear(self) -> None:
        self._idle.clear()


_pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()


def get_shared_pool() -> Pool:
    """Freed blocks are cached for reuse while a reference to the result exists."""
    return _pools.setdefault("shared", Pool())


def _release_block(block: mmap.mmap) -> None:
    if pool := _pools.get("shared"):
        pool.put(block)


def _advise_huge_pages(address: int, nbytes: int) -> None:
    """Errors are ignored: without huge pages the memory is only slower."""
    alignment_offset = -address % HUGE_PAGE_BYTES
    if (
        hasattr(mmap, "MADV_HUGEPAGE")
        and (length := (nbytes - alignment_offset) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES) > 0
    ):
        _LIBC.madvise(ctypes.c_void_p(address + alignment_offset), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def allocate_host_tensor(size: tuple[int, ...], dtype: torch.dtype, nbytes: int, pooled: bool) -> Tensor:
    """An uninitialised CPU tensor, on huge pages if the system has them. ``pooled`` reuses freed blocks."""
    if nbytes < POOLED_BYTES:
        out = torch.empty(size, dtype=dtype, device="cpu")
        _advise_huge_pages(out.data_ptr(), nbytes)
        return out
    length, pool = -(-nbytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES, _pools.get("shared")
    block = pool.take(length) if pooled and pool else None
    if block is None:
        require_memory(length, nbytes // dtype.itemsize, "elements")
        try:
            block = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {nbytes / 1e9:,.1f} GB") from error
    buffer = memoryview(block)
    if pooled:
        weakref.finalize(buffer, _release_block, block).atexit = False
    storage = torch.frombuffer(buffer, dtype=torch.uint8, count=nbytes).untyped_storage()
    _advise_huge_pages(storage.data_ptr(), length)
    # Not a view of the buffer's tensor, since autograd forbids in-place changes to such a view.
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(size)
