"""Divides a pattern's rows into tasks (csrc/common/plan.h)."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.cuda.compiler import create_variant
from gnnsparse.kernels.cuda.launch import WARP, get_kernel
from gnnsparse.kernels.memory import Counters, allocate_empty, get_address
from gnnsparse.kernels.tracing import disable_dispatch

CPU_SPLIT_LENGTH = 2048
# On a GPU the longest task should not outlast all the others, distributed over the device.
# The CUDA constants were measured on an H100 with the generated graphs and caida.
CUDA_TARGET_TASK_COUNT = 32_768
CUDA_SPLIT_LENGTH_RANGE = (128, 2048)
# Below this nnz, a call's duration is that of its longest task.
CUDA_SMALL_NNZ, CUDA_SMALL_SPLIT_LENGTH = 1 << 19, 64
# Tasks are sorted by length within windows of this many rows, so that a warp's groups finish together while
# adjacent rows, which often share sources, still run concurrently.
SORT_WINDOW = 2048
LONG_TASK_DIVISOR = 4  # tasks longer than split_length / LONG_TASK_DIVISOR are scheduled first
# Matrix-vector products use tiles instead of tasks (csrc/cuda/tiles.cuh), with up to 8 entries per thread.
TILE_BLOCK, TILE_SLACK = 256, 512
TILE_STEPS = 8 * TILE_BLOCK - TILE_SLACK - WARP
TILE_MACROS = {"BLOCK": TILE_BLOCK, "TILE_STEPS": TILE_STEPS, "TILE_SLACK": TILE_SLACK}
MAX_LAUNCHERS = 64  # per plan; a model needs one per operation, dtype and feature shape

PLAN_VARIANT = create_variant("plan", **TILE_MACROS)


class Plan:
    """A pattern's tasks. It owns the tensors whose addresses are in ``packed_args``."""

    def __init__(
        self,
        rowptr: Tensor,
        col: Tensor,
        tasks: Tensor | None,
        task_count: int,
        partial_count: int,
        long_rows: Tensor | None = None,
        long_row_count: int = 0,
        col_offsets: Tensor | None = None,
        is_grouped: bool = False,
        tiles: Tensor | None = None,
    ) -> None:
        self.rowptr, self.col, self.row_count, self.nnz = rowptr, col, rowptr.size(0) - 1, col.size(0)
        self._tasks, self.task_count, self.partial_count = tasks, task_count, partial_count
        self.long_rows, self.long_row_count = long_rows, long_row_count
        self.col_offsets, self.tiles = col_offsets, tiles
        self.is_grouped = is_grouped  # whether the tasks are in the order of a locality schedule
        self.packed_args = structs.Plan(
            rowptr=rowptr.data_ptr(),
            col=col.data_ptr(),
            row_count=self.row_count,
            nnz=self.nnz,
            split_length=get_split_length(col),
            tasks=get_address(tasks),
            task_count=task_count,
            long_rows=get_address(long_rows),
            long_row_count=long_row_count,
            col_offsets=get_address(col_offsets),
            tiles=get_address(tiles),
        )
        self.launchers: OrderedDict[Hashable, Any] = OrderedDict()  # by operation, dtypes and shape

    @property
    def tasks(self) -> Tensor:
        assert self._tasks is not None
        return self._tasks[: self.task_count]

    @property
    def tile_count(self) -> int:
        return -(-(self.row_count + self.nnz) // TILE_STEPS)

    def add_launcher[Launcher](self, key: Hashable, launcher: Launcher) -> Launcher:
        """Caches ``launcher`` and evicts the oldest beyond ``MAX_LAUNCHERS``.

        A launcher owns no device memory, so eviction frees nothing that a captured CUDA graph reads.
        """
        self.launchers[key] = launcher
        if len(self.launchers) > MAX_LAUNCHERS:
            with contextlib.suppress(KeyError):  # emptied by other threads
                self.launchers.popitem(last=False)
        return launcher


def get_split_length(col: Tensor) -> int:
    """The length at which rows are split. It determines the summation order, so it depends only on the pattern."""
    if col.is_cpu:
        return CPU_SPLIT_LENGTH
    if col.size(0) < CUDA_SMALL_NNZ:
        return CUDA_SMALL_SPLIT_LENGTH
    return compute_split_length(col.size(0), CUDA_TARGET_TASK_COUNT, *CUDA_SPLIT_LENGTH_RANGE)


def compute_split_length(nnz: int, split_count: int, min_length: int, max_length: int) -> int:
    """The smallest power of two that divides ``nnz`` into fewer than ``split_count`` splits, clamped to the bounds."""
    return min(max(1 << (nnz // split_count).bit_length(), min_length), max_length)


def build_implicit_plan(rowptr: Tensor, col: Tensor) -> Plan:
    """A GPU plan without a task list: the kernels compute their tasks from ``rowptr`` (csrc/cuda/rows.cuh)."""
    extra_task_count = col.size(0) // get_split_length(col)
    return Plan(rowptr, col, None, rowptr.size(0) - 1 + extra_task_count, 2 * extra_task_count)


@disable_dispatch
def build_explicit_plan(rowptr: Tensor, col: Tensor) -> Plan:
    """A plan with a task list. On a GPU this synchronises, to remove the padding tasks and sort the rest."""
    row_count, split_length = rowptr.size(0) - 1, get_split_length(col)
    extra_task_count = col.size(0) // split_length
    tasks = allocate_empty(rowptr, (row_count + extra_task_count, 2), torch.int64, pooled=False)
    if col.is_cpu:
        long_rows = rowptr.new_empty((extra_task_count, 4)) if extra_task_count else None
        counts, unfilled = Counters(col, 2), Plan(rowptr, col, tasks, 0, 0, long_rows)
        cpu.run_kernel(_cpu.plan, torch.int64, structs.PlanArgs(plan=unfilled.packed_args, counts=counts.address))
        task_count, long_row_count = counts.read()
        return Plan(rowptr, col, tasks, task_count, task_count - row_count + long_row_count, long_rows, long_row_count)

    implicit = build_implicit_plan(rowptr, col)
    tiles = rowptr.new_empty((implicit.tile_count + 1, 2))
    args = structs.ExplicitPlanArgs(
        plan=implicit.packed_args, tasks=tasks.data_ptr(), tiles=tiles.data_ptr(), tile_start_count=tiles.size(0)
    )
    get_kernel(PLAN_VARIANT, "plan", col.get_device()).launch(max(implicit.task_count, tiles.size(0)), args)
    tasks = tasks[tasks[:, 1].int() >= 0]
    partial_indices = tasks.view(torch.int32)[:, 3].contiguous()
    is_split = partial_indices >= 0
    used_indices = partial_indices[is_split].sort().values
    tasks.view(torch.int32)[:, 3] = torch.searchsorted(used_indices, partial_indices).where(is_split, partial_indices)
    is_long = _get_lengths(tasks) > split_length // LONG_TASK_DIVISOR
    windows = torch.where(is_long, 0, 1 + _get_rows(tasks) // SORT_WINDOW)
    return Plan(rowptr, col, _sort_tasks(tasks, windows), tasks.size(0), used_indices.size(0), tiles=tiles)


@disable_dispatch
def group_tasks(plan: Plan, groups: Tensor) -> Plan:
    """The tasks of ``plan``, ordered by ``groups``, which has one group per row."""
    task_groups = groups[_get_rows(plan.tasks)]
    unchanged = (plan.task_count, plan.partial_count, plan.long_rows, plan.long_row_count)
    if plan.col.is_cuda:
        tasks = _sort_tasks(plan.tasks, task_groups)
        return Plan(plan.rowptr, plan.col, tasks, *unchanged, is_grouped=True, tiles=plan.tiles)
    # The CPU prefetches along `col` across task boundaries, so it needs a copy in task order.
    tasks = plan.tasks.index_select(0, task_groups.int().argsort(stable=True))
    col, lengths = allocate_empty(plan.col, (plan.nnz,), torch.int32, pooled=False), _get_lengths(tasks)
    grouped = Plan(plan.rowptr, col, tasks, *unchanged, lengths.cumsum(0) - lengths, is_grouped=True)
    args = structs.GatherColumnsArgs(plan=grouped.packed_args, source_col=plan.col.data_ptr())
    cpu.run_kernel(_cpu.gather_columns, torch.int64, args)
    return grouped


def _get_lengths(tasks: Tensor) -> Tensor:
    return tasks[:, 0] & 0xFFFF


def _get_rows(tasks: Tensor) -> Tensor:
    return tasks[:, 1] & 0xFFFFFFFF


def _sort_tasks(tasks: Tensor, groups: Tensor) -> Tensor:
    """Sorts by group, and within a group by descending length."""
    return tasks[((groups << 16) - _get_lengths(tasks)).argsort(stable=True)]
