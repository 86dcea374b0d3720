"""The counting sort and the comparison sort against a stable sort of (row, col) pairs."""

import pytest
import torch

from gnnsparse import SparseTensor
from gnnsparse.kernels import sort


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (300, 7), (7, 300), (40, 50_000), (50_000, 40)])
def test_construction_and_transposition_sort_stably(
    device, row_count, column_count, index_dtype, thread_count, set_threads, monkeypatch
):
    monkeypatch.setattr(sort, "ENTRIES_PER_THREAD", 16)
    set_threads(thread_count)
    row, col = (torch.randint(size, (1000,), dtype=index_dtype, device=device) for size in (row_count, column_count))
    row[::2] = row_count // 2
    entry_ids = torch.arange(1000, device=device)
    row_order = row.argsort(stable=True)
    rowptr = torch.searchsorted(row[row_order], torch.arange(row_count + 1, device=device))
    for adj in (
        SparseTensor(row=row, col=col, value=entry_ids, sparse_sizes=(row_count, column_count)),
        SparseTensor(rowptr=rowptr, col=col[row_order], value=row_order, sparse_sizes=(row_count, column_count)),
    ):
        for matrix, major, minor in ((adj, row, col), (adj.t(), col, row)):
            order = (major.long() * 2**20 + minor).argsort(stable=True)
            assert all(map(torch.equal, matrix.coo(), (major[order].long(), minor[order].long(), order)))


@pytest.mark.parametrize("method", [sort.counting_sort, sort.sort_in_runs])
def test_sort_uses_int64_entry_ids_above_the_int32_limit(device, method, monkeypatch):
    monkeypatch.setattr(sort, "MAX_INT32_NNZ", 10)
    monkeypatch.setattr(sort, "RUN_LENGTH", 300)
    row, col = torch.randint(40, (1000,), device=device), torch.randint(5, 30, (1000,), device=device).int()
    colptr, row_by_column, order = method(col, 35, row, None, None, order=True)
    rowptr, sorted_col, order = method(row_by_column, 40, None, colptr, order, order=True)
    assert order.dtype is torch.int64 and torch.equal(order, (row * 35 + col).argsort(stable=True))
    assert torch.equal(sorted_col, col[order]) and torch.equal(rowptr.diff(), row.bincount(minlength=40))
