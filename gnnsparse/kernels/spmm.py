"""Launches SpMM (csrc/common/spmm.h)."""

import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, host_memory
from gnnsparse.kernels.arguments import get_field_index
from gnnsparse.kernels.cuda import rows as cuda_rows
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import compute_grid, create_launch_buffer, get_kernel
from gnnsparse.kernels.memory import allocate_empty, get_address, get_float_bits, resolve_layout
from gnnsparse.kernels.plan import TILE_BLOCK, TILE_MACROS, Plan
from gnnsparse.kernels.scalars import HALF_TYPES, get_accumulator_dtype, get_type_name
from gnnsparse.kernels.scratch import get_scratch
from gnnsparse.kernels.structs import SpmmArgs

REDUCTIONS = ("sum", "mean", "min", "max", "selected")  # in the order of Reduce
# The fields that change between calls.
_VALUE = get_field_index(SpmmArgs, "value")
_X = get_field_index(SpmmArgs, "x")
_OUT = get_field_index(SpmmArgs, "out")
_PARTIAL = get_field_index(SpmmArgs, "partial")
_ARRIVAL_COUNTERS = get_field_index(SpmmArgs, "arrival_counters")
_PARTIAL_ARG_INDICES = get_field_index(SpmmArgs, "partial_arg_indices")
_ARG_INDICES = get_field_index(SpmmArgs, "arg_indices")
_ENTRY_IDS = get_field_index(SpmmArgs, "entry_ids")
_BIAS = get_field_index(SpmmArgs, "bias")
_BIAS_STRIDE = get_field_index(SpmmArgs, "bias_stride")
_ALPHA = get_field_index(SpmmArgs, "alpha")
_BETA = get_field_index(SpmmArgs, "beta")
_ONE_BITS = get_float_bits(1.0)
# get_float_bits for two doubles, without a Python frame.
_pack_doubles, _unpack_integers = struct.Struct("2d").pack, struct.Struct("2q").unpack

# On the CPU, rows that are gathered at least this often are first copied to the fastest layout: aligned to cache
# lines and, if x is large, on huge pages.
CPU_COPY_MIN_ENTRIES_PER_ROW = 32
CPU_COPY_MIN_ENTRIES = 1 << 19
CACHE_LINE_BYTES = 64

type AlphaBeta = tuple[float, float]
UNSCALED = (1.0, 1.0)


class SpmmLauncher:
    """SpMM for one plan, shape and set of dtypes.

    Calls on small graphs are bound by Python, so everything constant is computed here. It holds the plan's addresses
    but no reference to the plan, which the caller must keep alive.
    """

    def __init__(self, plan: Plan, value: Tensor | None, x: Tensor, reduce: str) -> None:
        self.size = (plan.row_count, *x.shape[1:])
        x = x if x.dim() == 2 else x.unsqueeze(1)
        x_row_count, width = x.shape
        self.dtype, self.reduce, self.is_cuda = x.dtype, reduce, x.is_cuda
        self.width, self.is_empty = width, plan.nnz == 0 or width == 0
        self.uses_empty_like = plan.row_count == x_row_count and (x.is_cuda or x.nbytes < host_memory.LARGE_BYTES)
        if self.is_empty:
            return
        partial_count, self.alignment = plan.partial_count, cuda_rows.LOAD_BYTES if x.is_cuda else 1
        if x.is_cuda:
            value_dtype = None if value is None else value.dtype
            if width == 1 and reduce in ("sum", "mean"):
                variant, self.stride, self.copies_x = get_spmv_variant(x.dtype, value_dtype), 1, False
                self.grid = compute_grid(plan.tile_count * TILE_BLOCK, 1, TILE_BLOCK)
                self.counter_count, partial_count = plan.tile_count, 2 * plan.tile_count
            else:
                self.stride, slice_count, shape = cuda_rows.select_layout(plan, x, lanes_depend_on_plan=True)
                variant, self.copies_x = get_cuda_variant(x.dtype, value_dtype, reduce, shape), shape.is_padded
                self.grid = compute_grid(plan.task_count * shape.lane_count, slice_count, shape.block_size)
                self.counter_count = partial_count * slice_count
            self.launch_grid = get_kernel(variant, variant.source, x.get_device()).launch_grid
        else:
            self.stride, self.copies_x = _select_cpu_layout(plan, x) if reduce != "selected" else (width, False)
            self.counter_count = 0
        self.partial_bytes = partial_count * width * get_accumulator_dtype(x.dtype).itemsize
        self.scratch_bytes = self.partial_bytes + (4 * partial_count * width if reduce in ("min", "max") else 0)
        args = SpmmArgs(
            plan=plan.packed_args,
            reduce=REDUCTIONS.index(reduce),
            value_is_half=value is not None and value.dtype in HALF_TYPES,
            x_row_count=x_row_count,
            stride=self.stride,
            width=width,
            alpha=_ONE_BITS,
            beta=_ONE_BITS,
        )
        self.args: Any = create_launch_buffer(args) if x.is_cuda else list(args)

    def run(
        self,
        value: Tensor | None,
        x: Tensor,
        bias: Tensor | None = None,
        alpha_beta: AlphaBeta = UNSCALED,
        arg_indices: Tensor | None = None,
        entry_ids: Tensor | None = None,
    ) -> Tensor:
        """All operands must be results of ``resolve_layout``."""
        out = torch.empty_like(x) if self.uses_empty_like else allocate_empty(x, self.size, self.dtype)
        if self.is_empty:
            return out.zero_() if bias is None else _apply_scale(out.copy_(bias), alpha_beta[1])
        args = self.args[:]
        args[_OUT] = out.data_ptr()
        args[_X] = address = x.data_ptr()
        if self.copies_x or address % self.alignment:
            x = (cuda_rows.pad_rows if self.is_cuda else _copy_with_stride)(x.view(-1, self.width), self.stride)
            args[_X] = x.data_ptr()
        if value is not None:
            args[_VALUE] = value.data_ptr()
        if bias is not None:
            args[_BIAS] = address = bias.data_ptr()
            if address % self.alignment:
                args[_BIAS] = (bias := bias.clone()).data_ptr()
            if bias.dim() == len(self.size):
                args[_BIAS_STRIDE] = self.width
            if alpha_beta != UNSCALED:
                args[_ALPHA], args[_BETA] = _unpack_integers(_pack_doubles(*alpha_beta))
        if arg_indices is not None:
            if self.is_cuda and self.reduce == "selected":
                arg_indices = cuda_rows.pad_rows(arg_indices, self.stride)
            args[_ARG_INDICES], args[_ENTRY_IDS] = arg_indices.data_ptr(), get_address(entry_ids)
        if self.scratch_bytes:
            _owner, args[_ARRIVAL_COUNTERS], partial = get_scratch(x, self.counter_count, self.scratch_bytes)
            args[_PARTIAL], args[_PARTIAL_ARG_INDICES] = partial, partial + self.partial_bytes
        if self.is_cuda:
            self.launch_grid(self.grid, args)
        else:
            cpu.run_kernel(_cpu.spmm, self.dtype, args)
        return out


def _apply_scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


def get_launcher(plan: Plan, value: Tensor | None, x: Tensor, reduce: str) -> SpmmLauncher:
    key = ("spmm", None if value is None else value.dtype, x.dtype, x.shape, reduce)
    return plan.launchers.get(key) or plan.add_launcher(key, SpmmLauncher(plan, value, x, reduce))


def spmm(
    plan: Plan,
    value: Tensor | None,
    x: Tensor,
    reduce: str,
    bias: Tensor | None = None,
    arg_indices: Tensor | None = None,
    entry_ids: Tensor | None = None,
    alpha_beta: AlphaBeta = UNSCALED,
) -> Tensor:
    """Multiplies the plan's matrix by ``x``.

    The caller has validated the operands, including their storage size, and has disabled tracing and dispatch modes.

    Args:
        plan: The pattern's plan.
        value: ``(nnz,)`` in the dtype of ``x`` or its accumulator dtype, or None for ones.
        x: ``(column_count, F)`` or ``(column_count,)``.
        reduce: One of ``REDUCTIONS``.
        bias: ``(F,)`` or the result's shape, in the dtype of ``x``. It is added to a sum or mean before rounding.
        arg_indices: int32 entry indices, which "min" and "max" write and "selected" reads.
        entry_ids: For "selected" on a transposed pattern, each entry's int32 index in the original pattern.
        alpha_beta: With ``bias``, the result is ``alpha * reduction + beta * bias``.

    Returns:
        ``(row_count, F)`` or ``(row_count,)``.
    """
    value = None if value is None else resolve_layout(value)
    bias = None if bias is None else resolve_layout(bias)
    return get_launcher(plan, value, x, reduce).run(value, resolve_layout(x), bias, alpha_beta, arg_indices, entry_ids)


def _select_cpu_layout(plan: Plan, x: Tensor) -> tuple[int, bool]:
    """The row stride to gather from, and whether ``x`` is copied first."""
    row_count, width = x.shape
    items_per_line = CACHE_LINE_BYTES // x.element_size()
    if plan.nnz < max(CPU_COPY_MIN_ENTRIES, CPU_COPY_MIN_ENTRIES_PER_ROW * row_count):
        return width, False
    stride = -(-width // items_per_line) * items_per_line if width > items_per_line // 2 else width
    return stride, stride != width or x.nbytes >= host_memory.POOLED_BYTES


def _copy_with_stride(x: Tensor, stride: int) -> Tensor:
    copy = allocate_empty(x, (x.size(0), stride), x.dtype)
    copy[:, : x.size(1)] = x.detach()
    return copy


@cache
def get_cuda_variant(
    dtype: torch.dtype, value_dtype: torch.dtype | None, reduce: str, shape: cuda_rows.KernelShape
) -> Variant:
    return create_variant(
        "spmm",
        SCALAR=get_type_name(dtype),
        VALUE=get_type_name(value_dtype),
        REDUCE="sum" if reduce == "mean" else reduce,
        ITEMS=shape.item_count,
        LANES=shape.lane_count,
        PADDED=int(shape.is_padded),
        BLOCK=shape.block_size,
    )


@cache
def get_spmv_variant(dtype: torch.dtype, value_dtype: torch.dtype | None) -> Variant:
    return create_variant("spmv", SCALAR=get_type_name(dtype), VALUE=get_type_name(value_dtype), **TILE_MACROS)
