"""The CPU copy kernels against torch, at the boundaries of registers, tiles and thread ranges."""

import pytest
import torch

from gnnsparse.kernels.copies import expand_rows
from gnnsparse.kernels.indices import copy_and_inspect_indices
from gnnsparse.ops.transposition import make_row_major
from reference import get_test_id

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.fixture(autouse=True)
def use_three_threads(set_threads):
    set_threads(3)


def create_random(shape, dtype):
    return (100 * torch.rand(shape, dtype=dtype if dtype.is_complex else None)).to(dtype)


@pytest.mark.parametrize("lengths", [[], [0, 0], [1], [0, 7, 8, 9, 0, 15, 16, 17, 0], [2, 0, 200_000, *range(40)]])
def test_expand_rows_matches_indexing(cpu_backend, lengths):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    rowptr, entry_rows = torch.constant_pad_nd(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    assert torch.equal(expand_rows(rowptr, len(entry_rows), None), entry_rows.int())
    for dtype in DTYPES:
        for shape in ((), (0,), (2,), (1, 3)):
            x = create_random((2 * len(lengths), *shape), dtype)[::2].conj()
            assert torch.equal(expand_rows(rowptr, len(entry_rows), x), x[entry_rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=get_test_id)
def test_make_row_major_copies_a_transposed_matrix(cpu_backend, dtype):
    for shape in ((0, 3), (1, 5), (2, 3), (64, 64), (7, 129), (531, 65)):
        matrix = create_random(shape, dtype).conj().t()
        actual = make_row_major(matrix)
        assert actual.is_contiguous() and torch.equal(actual, matrix)


def test_make_row_major_has_first_and_second_derivatives():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: make_row_major(x.t()).mul_(2), [x], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: make_row_major(x.t()).square(), [x])


@pytest.mark.parametrize("row_dtype", [torch.int32, torch.int64], ids=get_test_id)
@pytest.mark.parametrize("col_dtype", [torch.int32, torch.int64], ids=get_test_id)
def test_index_statistics_detect_a_negative_index_at_any_position(backend, row_dtype, col_dtype):
    nnz = 30_000
    row = torch.arange(nnz, dtype=row_dtype, device=backend) // 100
    col = torch.arange(nnz, dtype=col_dtype, device=backend) % 100
    assert copy_and_inspect_indices(row, None, col)[2] == (99, 299, 0, 0, 0)
    for entry in (0, 1, 2, 9, 9_999, 10_000, 10_001, nnz - 2, nnz - 1):
        invalid_row, invalid_col = row.clone(), col.clone()
        invalid_row[entry] = invalid_col[entry] = -5
        _, copy, stats = copy_and_inspect_indices(row, None, invalid_col)
        assert torch.equal(copy, invalid_col.int()) and stats == (-5, 299, 0, int(entry % 100 > 0), 0)
        stats = copy_and_inspect_indices(invalid_row, None, col)[2]
        assert (stats.max_row, stats.unsorted_count) == (-5, int(entry > 0))
