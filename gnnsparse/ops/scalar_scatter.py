"""Reduces a vector by an index on the CPU, where sorting the index would take longer than the reduction.

torch's CPU scatters visit a vector in order on one thread, so their results are deterministic.
"""

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import ROW_BYTES, check_groups_fit
from gnnsparse.kernels.plan import CPU_SPLIT_LENGTH
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.kernels.tracing import disable_tracing, is_traced, requires_dispatcher
from gnnsparse.ops.operands import cast
from gnnsparse.ops.trilinear import requires_autograd

# Each chunk has a partial sum for every group, which must cost little compared with reading the chunk.
MIN_ITEMS_PER_PARTIAL_SUM = 4
_DTYPES = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})


def can_reduce_scalars(x: Tensor, reduce: str) -> bool:
    """Whether ``reduce_scalars`` accepts ``x``. Its argmin and argmax use ``nonzero``, which vmap does not support."""
    return (
        x.is_cpu and x.dtype in _DTYPES and x.numel() > 0 and (reduce in ("sum", "mean") or not requires_dispatcher())
    )


@disable_tracing  # Inductor would use atomic additions, which are not deterministic.
def reduce_scalars(x: Tensor, index: Tensor, group_count: int, reduce: str) -> Tensor:
    """``(group_count,)`` from a vector and its validated int64 ``index``. An empty group gives 0."""
    accumulator_dtype = get_accumulator_dtype(x.dtype)
    check_groups_fit(x.device, group_count, 2 * accumulator_dtype.itemsize if reduce == "sum" else ROW_BYTES)
    if reduce in ("min", "max"):
        return _scatter_extremum(x, index, group_count, reduce)
    total = _scatter_sum(cast(x, accumulator_dtype), index, group_count, _get_chunk_count(index, group_count))
    return cast(total if reduce == "sum" else total / count_indices(index, group_count).clamp_(min=1), x.dtype)


def count_indices(index: Tensor, group_count: int) -> Tensor:
    """The number of occurrences of each group in ``index``. Also works on a GPU and during tracing."""
    chunk_count = _get_chunk_count(index, group_count) if index.is_cpu and not is_traced() else 1
    return _scatter_sum(index.new_ones(1).expand_as(index), index, group_count, chunk_count)


def _get_chunk_count(index: Tensor, group_count: int) -> int:
    """A power of two that depends only on the sizes. Chunks run in parallel and reduce the rounding error."""
    min_chunk_length = max(MIN_ITEMS_PER_PARTIAL_SUM * group_count, CPU_SPLIT_LENGTH)
    return 1 << max((index.size(0) // min_chunk_length).bit_length() - 1, 0)


def _scatter_sum(x: Tensor, index: Tensor, group_count: int, chunk_count: int) -> Tensor:
    if chunk_count == 1:
        return x.new_zeros(group_count).scatter_add(0, index, x)
    lengths = [x.size(0) // chunk_count * chunk_count, x.size(0) % chunk_count]
    (x, tail), (index, tail_index) = x.split_with_sizes(lengths), index.split_with_sizes(lengths)
    partial_sums = x.new_zeros(chunk_count, group_count)
    partial_sums = partial_sums.scatter_add(1, index.view(chunk_count, -1), x.view(chunk_count, -1))
    while partial_sums.size(0) > 1:
        partial_sums = torch.add(*partial_sums.chunk(2))
    return partial_sums.squeeze(0).scatter_add(0, tail_index, tail)


def _scatter_extremum(x: Tensor, index: Tensor, group_count: int, reduce: str) -> Tensor:
    detached, length = x.detach(), x.size(0)
    extrema = detached.new_zeros(group_count).scatter_reduce_(0, index, detached, f"a{reduce}", include_self=False)
    if not requires_autograd(x):
        return extrema
    # Only the first of tied items takes the gradient; torch would divide it among them.
    tied = (detached == extrema.index_select(0, index)).logical_or_(detached.isnan()).nonzero().squeeze(1)
    arg_indices = index.new_full((group_count,), length).scatter_reduce_(0, index.index_select(0, tied), tied, "amin")
    return x.index_select(0, arg_indices.clamp(max=length - 1)).masked_fill(arg_indices == length, 0)
