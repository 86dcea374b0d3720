"""Merges duplicate entries."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops.operands import cast, get_result_dtype
from gnnsparse.ops.segments import build_run_pattern, reduce_rows
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix
from gnnsparse.structure.select import compute_filtered_rowptr


class DuplicateRuns(NamedTuple):
    distinct: Pattern
    runs: Pattern  # has a row for each distinct entry, which contains its duplicates


def get_coalesced_pattern(pattern: Pattern) -> Pattern:
    duplicates = _get_duplicate_runs(pattern)
    return pattern if duplicates is None else duplicates.distinct


def sum_duplicates(pattern: Pattern, value: Tensor | None) -> Matrix:
    """The same matrix without duplicates. Sums are not rounded to a half type. A pattern's duplicates become counts."""
    duplicates = _get_duplicate_runs(pattern)
    if duplicates is None:
        return pattern, value
    if value is None:
        return duplicates.distinct, duplicates.runs.rowcount()
    return duplicates.distinct, reduce_rows(duplicates.runs, cast(value, get_accumulator_dtype(value.dtype)), "sum")


def coalesce(pattern: Pattern, value: Tensor | None, reduce: str) -> Matrix:
    """Distinct entries, each the reduction of its duplicates. The dtype is unchanged, except for a mean of integers."""
    reduce, duplicates = validate_reduction(reduce), _get_duplicate_runs(pattern)
    if value is None:
        return get_coalesced_pattern(pattern), None
    dtype = get_result_dtype(value.dtype, torch.get_default_dtype()) if reduce == "mean" else value.dtype
    if duplicates is None:
        return pattern, cast(value, dtype)
    return duplicates.distinct, cast(reduce_rows(duplicates.runs, value, reduce), dtype)


def _get_duplicate_runs(pattern: Pattern) -> DuplicateRuns | None:
    return None if pattern.is_distinct else pattern.get_cached("merged", lambda: _find_duplicate_runs(pattern))


def _find_duplicate_runs(pattern: Pattern) -> DuplicateRuns | None:
    col, nnz = pattern.col, pattern.nnz
    is_first = torch.ones(nnz + 1, dtype=torch.bool, device=pattern.device)
    torch.ne(col[1:], col[:-1], out=is_first[1:nnz])
    starts = is_first.index_fill_(0, pattern.rowptr, True).nonzero().squeeze(1)
    if starts.size(0) - 1 == nnz:
        return None
    distinct = Pattern(
        compute_filtered_rowptr(pattern, is_first[:nnz]), col.index_select(0, starts[:-1]), pattern.column_count, True
    )
    return DuplicateRuns(distinct, build_run_pattern(starts, nnz))
