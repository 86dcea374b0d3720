"""Prepares the next batch while the GPU processes the current one."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor


def prefetch_in_thread[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield ``items``, producing each in a thread while the previous one is in use. No item may be None."""
    with ThreadPoolExecutor(1, "gnnsparse-loader") as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """All loaders share one stream, because torch caches memory per stream. Its short kernels have priority."""
    return torch.cuda.Stream(device, priority=-1)


def produce_on_side_stream[Item](
    items: Iterator[Item],
    device: torch.device,
    get_tensors: Callable[[Item], list[Tensor]],
    schedule: Callable[[Iterator[Any]], Iterator[Any]],
) -> Iterator[Item]:
    """Produce ``items`` on another stream, so that reading their sizes does not wait for the training step."""
    side_stream = _get_side_stream(device)
    side_stream.wait_stream(torch.cuda.current_stream(device))

    def produce_item() -> tuple[Item, torch.cuda.Event] | None:
        with torch.cuda.stream(side_stream):
            item = next(items, None)
        return None if item is None else (item, side_stream.record_event())

    consumed_event = None
    try:
        for item, ready_event in schedule(iter(produce_item, None)):
            current_stream = torch.cuda.current_stream(device)
            current_stream.wait_event(ready_event)
            for tensor in get_tensors(item):
                tensor.record_stream(current_stream)
            yield item
            # Back pressure: a host that is faster than the GPU would otherwise fill its memory with items.
            if consumed_event is not None:
                consumed_event.synchronize()
            consumed_event = torch.cuda.current_stream(device).record_event()
    finally:
        torch.cuda.current_stream(device).wait_stream(side_stream)  # The caller may now free or modify the inputs.
