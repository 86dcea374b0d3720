"""Selects how groups of lanes gather the rows of a dense operand. The constants were measured on an H100."""

import math
from functools import cache
from typing import NamedTuple

from torch import Tensor

from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import BLOCK, WARP, get_device_properties, get_kernel
from gnnsparse.kernels.memory import allocate_empty, make_contiguous
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.structs import PadArgs

LOAD_BYTES = 16
# A padded copy costs one more pass and launch, so it requires this many gathers, in total and per row.
# Loads of half the size are nearly as fast, so their thresholds are HALF_LOAD_PAD_FACTOR times as high.
PAD_MIN_ENTRIES, PAD_MIN_ENTRIES_PER_ROW = 200_000, 2
HALF_LOAD_PAD_FACTOR = 16

# 8 lanes read one 128-byte cache line of a row; 16 halve the number of passes over the entries.
LINE_LANES, MAX_LANES = 8, 16
L2_FRACTION = 0.45  # each of L2's two partitions holds a copy of the data that all SMs read

# If adjacent tasks share most of their sources, a large block hits L1 more often: 17% faster on the reddit-like graph.
# Synchronising its rows with barriers to increase the sharing was slower than a small block.
DENSE_BLOCK = 512
DENSE_ENTRIES_PER_TASK, DENSE_COLUMNS_PER_ENTRY, DENSE_MIN_TASKS = 96, 64, 1 << 14


class KernelShape(NamedTuple):
    """The compile-time layout parameters of SpMM and SDDMM."""

    item_count: int  # scalars per load
    lane_count: int  # lanes per task
    is_padded: bool
    block_size: int = BLOCK


class Layout(NamedTuple):
    stride: int  # the width, possibly rounded up to a multiple of LOAD_BYTES
    slice_count: int
    shape: KernelShape


def select_layout(plan: Plan, x: Tensor, lanes_depend_on_plan: bool) -> Layout:
    """A kernel that sums across lanes must disable ``lanes_depend_on_plan``, or its result would vary with the plan."""
    row_count, width = x.shape
    stride, max_items = width, LOAD_BYTES // x.element_size()
    factor = HALF_LOAD_PAD_FACTOR if width % (max_items // 2 or 1) == 0 else 1
    if width > 2 and plan.nnz >= factor * max(PAD_MIN_ENTRIES, PAD_MIN_ENTRIES_PER_ROW * row_count):
        stride = -(-width // max_items) * max_items
    item_count = math.gcd(stride, max_items)
    load_count, is_dense = stride // item_count, _is_dense(plan, row_count)

    max_lanes = MAX_LANES if item_count == max_items else WARP
    fills_cache_lines = item_count == max_items and load_count % LINE_LANES == 0
    if lanes_depend_on_plan and fills_cache_lines and not (is_dense or plan.is_grouped):
        # A narrower slice is faster if most of it fits in L2 and a wide one does not.
        wide_slice_bytes, device = row_count * MAX_LANES * LOAD_BYTES, x.get_device()
        if fits_in_l2(wide_slice_bytes // 3, device) and not fits_in_l2(wide_slice_bytes, device):
            max_lanes = LINE_LANES
    lane_count = min(1 << (load_count - 1).bit_length(), max_lanes)
    shape = KernelShape(item_count, lane_count, stride != width, DENSE_BLOCK if is_dense else BLOCK)
    return Layout(stride, -(-load_count // lane_count), shape)


def fits_in_l2(nbytes: int, device: int) -> bool:
    return bool(nbytes <= L2_FRACTION * get_device_properties(device).L2_cache_size)


def _is_dense(plan: Plan, column_count: int) -> bool:
    entries_per_task = plan.nnz // plan.task_count
    shares_sources = plan.is_grouped or column_count <= DENSE_COLUMNS_PER_ENTRY * entries_per_task
    return shares_sources and entries_per_task >= DENSE_ENTRIES_PER_TASK and plan.task_count >= DENSE_MIN_TASKS


def _clone_if_unaligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % LOAD_BYTES else x


def make_aligned(x: Tensor) -> Tensor:
    """``make_contiguous(x)`` and, on a GPU, aligned to ``LOAD_BYTES``."""
    return _clone_if_unaligned(make_contiguous(x)) if x.is_cuda else make_contiguous(x)


def pad_rows(x: Tensor, stride: int) -> Tensor:
    """The contiguous matrix ``x``, aligned to ``LOAD_BYTES`` and zero-padded to ``stride`` columns."""
    row_count, width = x.shape
    if stride == width:
        return _clone_if_unaligned(x)
    padded = allocate_empty(x, (row_count, stride), x.dtype)
    item_count = math.gcd(stride, LOAD_BYTES // x.element_size())
    args = PadArgs(x=x.data_ptr(), out=padded.data_ptr(), row_count=row_count, width=width, stride=stride)
    kernel = get_kernel(get_pad_variant(x.element_size(), item_count), "pad", x.get_device())
    kernel.launch(row_count * stride // item_count, args)
    return padded


@cache
def get_pad_variant(item_bytes: int, item_count: int) -> Variant:
    return create_variant("pad", SCALAR={2: "Half", 4: "u32", 8: "u64"}[item_bytes], ITEMS=item_count)
