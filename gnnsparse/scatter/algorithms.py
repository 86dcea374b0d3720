"""Selects how a reduction by an index is computed. Every algorithm is deterministic."""

from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from gnnsparse.kernels.scatter import can_scatter
from gnnsparse.kernels.tracing import is_traced, requires_dispatcher
from gnnsparse.ops.scalar_scatter import can_reduce_scalars
from gnnsparse.ops.trilinear import requires_autograd

# Up to these element counts, `index_add` saves more Python overhead than a kernel of this package saves time. It is
# vectorized only for wide rows. Measured on 2 cores.
MAX_INDEX_ADD_ELEMENTS, MAX_NARROW_INDEX_ADD_ELEMENTS, MIN_VECTORIZED_WIDTH = 1 << 19, 1 << 15, 16


class Algorithm(Enum):
    SCALAR_SCATTER = auto()  # torch's CPU scatter of a vector, in chunks
    INDEX_ADD = auto()  # torch's CPU sum of rows
    SCATTER_KERNEL = auto()  # a sum or maximum that needs no sort
    TRANSPOSED_PRODUCT = auto()  # a sum through the (items, groups) pattern, which the backward pass also uses
    PRODUCT = auto()  # SpMM with the (groups, items) pattern


class IndexProperties(Protocol):
    size: int
    length: int
    is_reused: bool  # whether the index is cached, so that inspecting and sorting it pays off over several calls

    def is_sorted(self) -> bool: ...


def select_algorithm(index: IndexProperties, items: Tensor, reduce: str) -> Algorithm:
    """The fastest algorithm for ``items`` of shape ``(index.length, width)``."""
    is_additive = reduce in ("sum", "mean")
    if index.is_reused:
        if is_additive and can_use_index_add(index, items):
            return Algorithm.INDEX_ADD
        if index.is_sorted():
            return Algorithm.PRODUCT
    elif items.size(1) == 1 and can_reduce_scalars(items, reduce):
        return Algorithm.SCALAR_SCATTER
    has_kernel = is_additive or (reduce == "max" and not (requires_autograd(items) or requires_dispatcher()))
    if has_kernel and can_use_scatter_kernel(index, items):
        return Algorithm.SCATTER_KERNEL
    return Algorithm.TRANSPOSED_PRODUCT if reduce == "sum" else Algorithm.PRODUCT


def can_use_index_add(index: IndexProperties, x: Tensor) -> bool:
    """``index_add`` accumulates a half type in that type, and uses atomics on a GPU and when compiled."""
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float64) or is_traced():
        return False
    width = x.size(1)
    limit = MAX_INDEX_ADD_ELEMENTS if width >= MIN_VECTORIZED_WIDTH else MAX_NARROW_INDEX_ADD_ELEMENTS
    return index.length * width <= limit


def can_use_scatter_kernel(index: IndexProperties, x: Tensor) -> bool:
    return not is_traced() and can_scatter(x, index.length, index.size)
