"""Launches neighbour sampling and random walks (csrc/common/sample.h)."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu
from gnnsparse.kernels.arguments import get_field_index
from gnnsparse.kernels.capacity import get_total_memory
from gnnsparse.kernels.cuda.compiler import create_variant
from gnnsparse.kernels.cuda.launch import get_kernel
from gnnsparse.kernels.indices import pack_indices
from gnnsparse.kernels.memory import Counters, allocate_empty, check_storage_size
from gnnsparse.kernels.structs import SampleArgs
from gnnsparse.kernels.tracing import disable_dispatch

VARIANT = create_variant("sample")
MAX_SORTED_ROW_LENGTH = 64  # kMaxSortedRowLength
_ERRORS = {  # by SampleError
    1: (IndexError, "a node to sample from is negative, or not below the graph's {row_count:,} rows"),
    2: (ValueError, "the graph's rowptr must be non-decreasing and between 0 and nnz = {nnz:,}"),
    3: (ValueError, "the graph's col holds an index that is negative, or not below its {column_count:,} columns"),
}
# The fields that are set after _create_args.
_ROWPTR = get_field_index(SampleArgs, "rowptr")
_MARKS = get_field_index(SampleArgs, "marks")
_RANKS = get_field_index(SampleArgs, "ranks")
_FIRST_POSITIONS = get_field_index(SampleArgs, "first_positions")
_ENTRY_IDS = get_field_index(SampleArgs, "entry_ids")
_COL = get_field_index(SampleArgs, "col")
_NODES = get_field_index(SampleArgs, "nodes")
_STEP = get_field_index(SampleArgs, "step")
_COUNT = get_field_index(SampleArgs, "count")


class SampleStep(IntEnum):
    COUNT, SELECT, FETCH, COUNT_MARKS, WRITE_NODES, RELABEL, WALK = range(7)


class Adjacency(NamedTuple):
    """Contiguous int32 or int64 CSR arrays on one device. Their values need not be validated."""

    rowptr: Tensor
    col: Tensor
    column_count: int

    @property
    def row_count(self) -> int:
        return self.rowptr.size(0) - 1


class Hop(NamedTuple):
    rowptr: Tensor
    col: Tensor  # indices into `nodes`; sorted within rows of up to MAX_SORTED_ROW_LENGTH entries
    entry_ids: Tensor  # each entry's index in the graph
    nodes: Tensor


@disable_dispatch
def sample_hop(graph: Adjacency, visited: Tensor, first_target: int, fanout: int, replace: bool, seed: int) -> Hop:
    """Samples neighbours for ``visited[first_target:]``, which is contiguous int64. On a GPU it synchronises."""
    visited_count, word_count = visited.size(0), -(-max(graph.row_count, graph.column_count) // 64)
    target_count = visited_count - first_target
    # One allocation and one transfer, since a hop on a GPU is bound by the number of calls.
    lengths = [2 * word_count, word_count + 1, target_count + 1, 1, (visited_count + 1) // 2]
    marks, ranks, rowptr, error, first_positions = visited.new_zeros(sum(lengths)).split_with_sizes(lengths)
    args = _create_args(graph, visited, first_target, fanout, replace, seed, error.data_ptr())
    args[_ROWPTR], args[_MARKS], args[_RANKS] = rowptr.data_ptr(), marks.data_ptr(), ranks.data_ptr()
    args[_FIRST_POSITIONS] = first_positions.data_ptr()

    _run_step(visited, args, SampleStep.COUNT, visited_count)
    rowptr.cumsum_(0)
    capacity = target_count * fanout if 0 <= fanout <= MAX_SORTED_ROW_LENGTH else int(rowptr[target_count])
    check_sample_size(visited, capacity, 12)
    entry_ids = allocate_empty(visited, (capacity,), torch.int64, pooled=False)
    col = allocate_empty(visited, (capacity,), torch.int32, pooled=False)
    args[_ENTRY_IDS], args[_COL] = entry_ids.data_ptr(), col.data_ptr()
    _run_step(visited, args, SampleStep.SELECT, target_count)
    _run_step(visited, args, SampleStep.FETCH, capacity)
    _run_step(visited, args, SampleStep.COUNT_MARKS, word_count)
    ranks.cumsum_(0)
    mark_counts, nnz, error_code = torch.cat([ranks[word_count:], rowptr[target_count:], error]).tolist()
    _check_error_code(graph, error_code)

    nodes = allocate_empty(visited, (visited_count + (mark_counts >> 32),), torch.int64, pooled=False)
    args[_NODES] = nodes.data_ptr()
    _run_step(visited, args, SampleStep.WRITE_NODES, visited_count + word_count)
    _run_step(visited, args, SampleStep.RELABEL, target_count)
    return Hop(rowptr.clone(), col[:nnz], entry_ids[:nnz], nodes)  # a view of rowptr would keep `marks` allocated


@disable_dispatch
def sample_walks(graph: Adjacency, starts: Tensor, length: int, seed: int) -> Tensor:
    """``(walk_count, length + 1)`` nodes, from contiguous int64 ``starts``."""
    check_sample_size(starts, starts.size(0) * (length + 1), 8)
    paths, error = allocate_empty(starts, (starts.size(0), length + 1), torch.int64, pooled=False), Counters(starts, 1)
    args = _create_args(graph, starts, 0, length, True, seed, error.address)
    args[_NODES] = paths.data_ptr()
    _run_step(starts, args, SampleStep.WALK, starts.size(0))
    _check_error_code(graph, error.read()[0])
    return paths


def _create_args(
    graph: Adjacency, visited: Tensor, first_target: int, fanout: int, replace: bool, seed: int, error_address: int
) -> list[int]:
    # A loader reads the user's arrays in place, so their storage may have changed since the last call.
    check_storage_size(graph.rowptr)
    check_storage_size(graph.col)
    args = SampleArgs(
        graph_rowptr=pack_indices(graph.rowptr),
        graph_col=pack_indices(graph.col),
        graph_row_count=graph.row_count,
        graph_column_count=graph.column_count,
        graph_nnz=graph.col.size(0),
        visited=visited.data_ptr(),
        visited_count=visited.size(0),
        first_target=first_target,
        fanout=fanout,
        replace=replace,
        seed=seed,
        error=error_address,
    )
    return list(args)


def _run_step(like: Tensor, args: list[int], step: SampleStep, count: int) -> None:
    args[_STEP], args[_COUNT] = step, count
    if like.is_cpu:
        cpu.run_kernel(_cpu.sample, torch.int64, args)
    else:
        get_kernel(VARIANT, "sample", like.get_device()).launch(count, args)


def check_sample_size(like: Tensor, item_count: int, item_bytes: int) -> None:
    if (nbytes := item_count * item_bytes) > get_total_memory(like.device):
        raise MemoryError(
            f"a sample of {item_count:,} entries needs {nbytes / 1e9:,.1f} GB, more than {like.device} has"
        )


def _check_error_code(graph: Adjacency, error_code: int) -> None:
    if error_code:
        error_type, message = _ERRORS[error_code]
        raise error_type(
            message.format(row_count=graph.row_count, column_count=graph.column_count, nnz=graph.col.size(0))
        )
