"""A bounded cache of the structures that are derived from a pattern at first use."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import torch

from gnnsparse._torch_compat import get_current_stream
from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.tracing import disable_dispatch

# A variant typically holds one value per stored entry. This admits two fill values in each floating-point dtype.
MAX_VARIANTS = 8

_clock = count()


class _Entry:
    __slots__ = ("build_event", "build_stream", "is_cross_stream", "is_pinned", "item", "last_use")

    def __init__(self, item: Any) -> None:
        self.item, self.last_use = item, next(_clock)
        self.is_pinned = False  # a captured CUDA graph holds its address
        self.is_cross_stream = False  # it was used on a stream other than build_stream
        self.build_stream: int | None = None  # None on the CPU
        self.build_event: torch.Event | None = None  # None once the build is known to have finished


class Cache:
    """Items on one device that are valid in every grad mode, on every stream and outside the call that built them.

    A key is either a string literal, whose item is never evicted, or a tuple ``(name, *parameters)``. Users can vary
    the parameters (fill values, dtypes), so only the ``MAX_VARIANTS`` most recently used items of each name stay.
    An item that was read during a CUDA graph capture is never evicted, because each replay reads it again.
    """

    __slots__ = ("_device", "_entries")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[Hashable, _Entry] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @disable_dispatch
    def get[Item](self, key: Hashable, build: Callable[[], Item]) -> Item:
        """Returns the item cached under ``key``, and calls ``build`` if there is none."""
        item: Item
        if (entry := self._entries.get(key)) is None:
            # An inference tensor could not be saved for backward when training starts later.
            with torch.inference_mode(False), torch.no_grad():
                item = build()
            # During a capture the item is uninitialised until the graph replays, and belongs to the graph's pool.
            if is_capturing(self._device):
                return item
            entry = self._insert(key, item)
            if entry.item is item:  # otherwise another thread finished first, possibly on another stream
                return item
        entry.last_use = next(_clock)
        if entry.build_stream is not None:
            self._record_cuda_use(entry)
        item = entry.item
        return item

    def _insert(self, key: Hashable, item: Any) -> _Entry:
        entry = _Entry(item)
        if self._device.type == "cuda":
            index = self._device.index  # torch.cuda's streams and events would cost several times as much
            entry.build_stream = get_current_stream(index)
            entry.build_event = torch.accelerator.current_stream(index).record_event()
        entry = self._entries.setdefault(key, entry)
        if type(key) is not str and len(self._entries) > MAX_VARIANTS:
            self._evict_variants(_get_name(key))
        return entry

    def _evict_variants(self, name: Hashable) -> None:
        variants = [
            (key, entry)
            for key, entry in self._entries.copy().items()  # another thread may insert meanwhile
            if type(key) is not str and _get_name(key) == name and not entry.is_pinned
        ]
        variants.sort(key=lambda variant: variant[1].last_use)
        for key, entry in variants[:-MAX_VARIANTS]:
            if entry.is_cross_stream:  # the allocator would reuse its memory without waiting for the other stream
                torch.cuda.synchronize(self._device)
            self._entries.pop(key, None)

    def _record_cuda_use(self, entry: _Entry) -> None:
        """Pins ``entry`` during a capture, and otherwise orders the current stream after its build."""
        stream = get_current_stream(self._device.index)
        # The default stream, 0, cannot be captured. A capture starts with the device idle, so it need not wait.
        if stream and torch.cuda.is_current_stream_capturing():
            entry.is_pinned = True
        elif stream != entry.build_stream:
            entry.is_cross_stream = True
            if (event := entry.build_event) is None or event.query():
                entry.build_event = None
            else:
                torch.accelerator.current_stream(self._device.index).wait_event(event)


def _get_name(key: Hashable) -> Hashable:
    """Keys that have no name share one limit."""
    return key[0] if isinstance(key, tuple) and key and isinstance(key[0], str) else None
