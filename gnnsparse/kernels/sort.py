"""Counting sorts: the CPU kernel (csrc/cpu/sort.h), and a GPU version for more entries than torch can sort."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse._torch_compat import convert_rows_to_rowptr
from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.indices import pack_indices
from gnnsparse.kernels.memory import allocate_empty, get_address
from gnnsparse.kernels.tracing import disable_dispatch

ENTRIES_PER_THREAD = 1 << 14  # fewer do not justify waking a thread
# Each thread has one counter per bucket, which costs about an eighth of an entry. A comparison sort has no such cost.
MAX_BUCKETS_PER_ENTRY, SMALL_BUCKET_COUNT = 8, 1 << 12
MAX_INT32_NNZ = 2**31 - 1  # the limit of int32 entry indices, and of torch.sort on a GPU
RUN_LENGTH = 1 << 27  # sorting a run needs about 50 bytes per entry


class SortResult(NamedTuple):
    starts: Tensor  # (bucket_count + 1,): the position of each key's first entry
    others: Tensor  # the other coordinate, in sorted order
    order: Tensor | None  # the entry ids, in sorted order


def can_use_counting_sort(keys: Tensor, bucket_count: int) -> bool:
    """Whether to use ``counting_sort`` rather than ``torch.sort`` for ``keys``, which are below ``bucket_count``."""
    if not keys.is_cpu:
        return keys.size(0) > MAX_INT32_NNZ
    return bucket_count <= max(MAX_BUCKETS_PER_ENTRY * keys.size(0), SMALL_BUCKET_COUNT)


@disable_dispatch
def counting_sort(
    keys: Tensor,
    bucket_count: int,
    others: Tensor | None,
    group_starts: Tensor | None,
    entry_ids: Tensor | None,
    *,
    order: bool,
) -> SortResult:
    """Stably sorts a matrix's entries by one coordinate.

    Args:
        keys: ``(nnz,)``, validated to be below ``bucket_count``.
        bucket_count: The number of possible keys.
        others: ``(nnz,)``, the other coordinate, or None.
        group_starts: The other coordinate in compressed form, if ``others`` is None.
        entry_ids: The ``order`` from a previous sort of these entries, or None to number them by position.
        order: Whether to return the sorted entry ids.
    """
    if not keys.is_cpu:
        return sort_in_runs(keys, bucket_count, others, group_starts, entry_ids, order=order)
    nnz = keys.size(0)
    position_dtype = torch.int64 if nnz > MAX_INT32_NNZ else torch.int32
    part_count = max(min(torch.get_num_threads(), nnz // ENTRIES_PER_THREAD, nnz // max(bucket_count, 1)), 1)
    cursors = allocate_empty(keys, (part_count * bucket_count,), position_dtype, pooled=False)
    starts = allocate_empty(keys, (bucket_count + 1,), torch.int64, pooled=False)
    sorted_others = allocate_empty(keys, (nnz,), torch.int32, pooled=False)
    permutation = allocate_empty(keys, (nnz,), position_dtype, pooled=False) if order else None
    args = structs.SortArgs(
        keys=pack_indices(keys),
        nnz=nnz,
        bucket_count=bucket_count,
        others=pack_indices(others),
        group_starts=get_address(group_starts),
        group_count=0 if group_starts is None else group_starts.size(0) - 1,
        is_int64=position_dtype is torch.int64,
        entry_ids=get_address(entry_ids),
        part_count=part_count,
        cursors=cursors.data_ptr(),
        starts=starts.data_ptr(),
        sorted_others=sorted_others.data_ptr(),
        permutation=get_address(permutation),
    )
    cpu.run_kernel(_cpu.sort, torch.int64, args)
    return SortResult(starts, sorted_others, permutation)


def sort_in_runs(
    keys: Tensor,
    bucket_count: int,
    others: Tensor | None,
    group_starts: Tensor | None,
    entry_ids: Tensor | None,
    *,
    order: bool,
) -> SortResult:
    """``counting_sort`` in torch operations: sorts runs of ``RUN_LENGTH`` entries and appends them to their buckets."""
    runs, starts = keys.split(RUN_LENGTH), keys.new_zeros(bucket_count + 1, dtype=torch.int64)
    for run in runs:
        starts[1:] += run.bincount(minlength=bucket_count)
    cursors = starts.cumsum_(0)[:-1].clone()
    sorted_others = keys.new_empty(keys.shape, dtype=torch.int32)
    permutation = starts.new_empty(keys.shape) if order else None
    for run_index, run in enumerate(runs):
        sorted_keys, input_positions = run.sort(stable=True)
        run_starts = convert_rows_to_rowptr(sorted_keys, bucket_count)
        positions = (cursors - run_starts[:-1]).index_select(0, sorted_keys)
        positions += torch.arange(run.size(0), device=run.device)
        cursors += run_starts.diff()
        input_positions += run_index * RUN_LENGTH
        if others is None:
            assert group_starts is not None
            sorted_others[positions] = torch.searchsorted(group_starts[1:], input_positions, right=True, out_int32=True)
        else:
            sorted_others[positions] = others[input_positions].int()
        if permutation is not None:
            permutation[positions] = input_positions if entry_ids is None else entry_ids[input_positions]
    return SortResult(starts, sorted_others, permutation)
