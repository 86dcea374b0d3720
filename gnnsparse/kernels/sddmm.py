"""Launches SDDMM (csrc/common/sddmm.h)."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu
from gnnsparse.kernels.arguments import get_field_index
from gnnsparse.kernels.cuda import rows as cuda_rows
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import compute_grid, create_launch_buffer, get_kernel
from gnnsparse.kernels.memory import allocate_empty, resolve_layout
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.structs import CudaSddmmArgs, SddmmArgs

# The fields that change between calls. CudaSddmmArgs starts with SddmmArgs, so the first four apply to both.
_LEFT = get_field_index(SddmmArgs, "left")
_RIGHT = get_field_index(SddmmArgs, "right")
_ARG_INDICES = get_field_index(SddmmArgs, "arg_indices")
_OUT = get_field_index(SddmmArgs, "out")
_PARTIAL = get_field_index(CudaSddmmArgs, "partial")
_FIRST_SLICE = get_field_index(CudaSddmmArgs, "first_slice")
_END_SLICE = get_field_index(CudaSddmmArgs, "end_slice")


class SddmmLauncher:
    """SDDMM for one plan, shape and set of dtypes, with its constant arguments packed once, as in ``SpmmLauncher``."""

    def __init__(self, plan: Plan, right: Tensor, out_dtype: torch.dtype, has_arg_indices: bool) -> None:
        self.dtype, self.out_dtype, self.size = right.dtype, out_dtype, (plan.nnz,)
        self.is_empty, self.is_cuda, self.stride = plan.nnz == 0 or right.size(1) == 0, right.is_cuda, right.size(1)
        if self.is_empty:
            return
        if self.is_cuda:
            self.stride, slice_count, shape = cuda_rows.select_layout(plan, right, lanes_depend_on_plan=False)
            device, self.grid = (
                right.get_device(),
                compute_grid(plan.task_count * shape.lane_count, 1, shape.block_size),
            )
            variant = get_cuda_variant(self.dtype, out_dtype, shape, has_arg_indices)
            self.launch_grid = get_kernel(variant, "sddmm", device).launch_grid
            padded_bytes = right.size(0) * self.stride * right.element_size()
            slices_per_launch = slice_count if cuda_rows.fits_in_l2(padded_bytes, device) else 1
            self.slice_ranges = [
                (first, first + slices_per_launch) for first in range(0, slice_count, slices_per_launch)
            ]
            self.needs_partial = slice_count > 1 and out_dtype is not get_accumulator_dtype(self.dtype)
        args = SddmmArgs(
            plan=plan.packed_args,
            left_row_count=plan.row_count,
            right_row_count=right.size(0),
            width=self.stride,
            out_is_half=out_dtype is self.dtype,
        )
        self.args: Any = create_launch_buffer(CudaSddmmArgs(common=args)) if self.is_cuda else list(args)

    def run(self, left: Tensor, right: Tensor, arg_indices: Tensor | None = None) -> Tensor:
        """All operands must be results of ``resolve_layout``."""
        out = allocate_empty(left, self.size, self.out_dtype)
        if self.is_empty:
            return out.zero_()
        if self.is_cuda:
            left, right = cuda_rows.pad_rows(left, self.stride), cuda_rows.pad_rows(right, self.stride)
            arg_indices = None if arg_indices is None else cuda_rows.pad_rows(arg_indices, self.stride)
        args = self.args[:]
        args[_LEFT], args[_RIGHT], args[_OUT] = left.data_ptr(), right.data_ptr(), out.data_ptr()
        if arg_indices is not None:
            args[_ARG_INDICES] = arg_indices.data_ptr()
        if not self.is_cuda:
            cpu.run_kernel(_cpu.sddmm, self.dtype, args)
            return out
        partial = allocate_empty(out, self.size, get_accumulator_dtype(self.dtype)) if self.needs_partial else out
        args[_PARTIAL] = partial.data_ptr()
        for first_slice, end_slice in self.slice_ranges:
            args[_FIRST_SLICE], args[_END_SLICE] = first_slice, end_slice
            self.launch_grid(self.grid, args)
        return out


def get_launcher(plan: Plan, right: Tensor, out_dtype: torch.dtype, has_arg_indices: bool) -> SddmmLauncher:
    key = ("sddmm", right.dtype, right.shape, out_dtype, has_arg_indices)
    return plan.launchers.get(key) or plan.add_launcher(key, SddmmLauncher(plan, right, out_dtype, has_arg_indices))


def sddmm(plan: Plan, left: Tensor, right: Tensor, out_dtype: torch.dtype, arg_indices: Tensor | None = None) -> Tensor:
    """``(nnz,)`` from ``(row_count, F)`` and ``(column_count, F)``, in their dtype or its accumulator dtype."""
    launcher = get_launcher(plan, right, out_dtype, arg_indices is not None)
    return launcher.run(resolve_layout(left), resolve_layout(right), arg_indices)


@cache
def get_cuda_variant(
    dtype: torch.dtype, out_dtype: torch.dtype, shape: cuda_rows.KernelShape, has_arg_indices: bool
) -> Variant:
    return create_variant(
        "sddmm",
        SCALAR=SCALAR_TYPES[dtype],
        OUT=SCALAR_TYPES[out_dtype],
        ITEMS=shape.item_count,
        LANES=shape.lane_count,
        SELECTED=int(has_arg_indices),
        BLOCK=shape.block_size,
    )
