"""Parses ``matrix[...]``. Each item selects along its own dimension, and no dimension is dropped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_rows_fit
from gnnsparse.structure.arguments import Matrix
from gnnsparse.structure.select import index_select, masked_select, narrow

_ACCEPTED_ITEMS = "an integer, a slice, an ellipsis, or a list, array or tensor of integers or booleans"


class SelectionStep(NamedTuple):
    """Stands for the call ``operation(pattern, value, dim, *arguments)``."""

    operation: Callable[..., Matrix]
    dim: int
    arguments: tuple[Any, ...]


def parse_subscript(index: Any, sizes: list[int], device: torch.device) -> list[SelectionStep]:
    """The selections that ``index`` describes on a matrix of shape ``sizes``. A full slice needs none."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipsis_positions = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(ellipsis_positions) > 1:
        raise IndexError(f"an index may contain at most one ellipsis; got {len(ellipsis_positions)}")
    if (index_count := len(items) - len(ellipsis_positions)) > len(sizes):
        raise IndexError(f"the matrix has {len(sizes)} dimensions; got {index_count} indices")
    for position in ellipsis_positions:
        items[position : position + 1] = [slice(None)] * (len(sizes) - index_count)
    steps = [_parse_item(item, dim, sizes[dim], device) for dim, item in enumerate(items)]
    return [step for step in steps if step is not None]


def _parse_item(item: Any, dim: int, size: int, device: torch.device) -> SelectionStep | None:
    if isinstance(item, slice):
        span = range(*item.indices(size))
        if span == range(size):
            return None
        if span.step == 1:
            return SelectionStep(narrow, dim, (span.start, len(span)))
        check_rows_fit(device, len(span))
        item = torch.arange(len(span), device=device) * span.step + span.start
    elif isinstance(item, int | np.integer) and not isinstance(item, bool):
        return SelectionStep(narrow, dim, (int(item), 1))
    elif isinstance(item, np.ndarray):
        item = torch.from_numpy(item.copy())  # the array may be read-only or have negative strides
    elif isinstance(item, list | tuple | range):
        item = torch.tensor(item, dtype=None if item else torch.int64, device=device)
    elif not isinstance(item, Tensor):
        raise TypeError(f"an index must be {_ACCEPTED_ITEMS}; got {type(item).__name__}")
    if item.dtype is torch.bool:
        return SelectionStep(masked_select, dim, (item,))
    return SelectionStep(index_select, dim, (item.unsqueeze(0) if item.dim() == 0 else item,))
