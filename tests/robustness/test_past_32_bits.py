"""More than 2^31 feature elements, and more than 2^31 entries. Without --huge the same code runs past a small limit.

Row i of n has the columns n - 1 - i + k * STEP. So only the first and last rows have entries in the last and first
columns, and their submatrix gives the reference for both ends of every result and gradient.
"""

import math

import pytest
import torch

import reference
from gnnsparse import SparseTensor, sddmm
from gnnsparse.kernels import sort
from reference import assert_rounded_once

SAMPLED_ROWS, STEP = 24, 3
PERIOD = 100_003  # a prime, so that an index that wraps around reads a different value


@pytest.fixture(params=[2**17, pytest.param(2**31, marks=pytest.mark.huge)])
def limit(request, monkeypatch):
    if request.param < 2**31:
        monkeypatch.setattr(sort, "MAX_INT32_NNZ", request.param - 1)
        monkeypatch.setattr(sort, "RUN_LENGTH", request.param // 3)
    return request.param


def make_values(shape, device):
    """Tiles one random block, since torch generates random numbers on a single core."""
    block, count = reference.draw_exact((PERIOD,), torch.bfloat16, device), math.prod(shape)
    return block.repeat(-(-count // PERIOD))[:count].view(shape)


class Band:
    def __init__(self, row_count, degree, width, device):
        self.degree, column_count = degree, row_count + (degree - 1) * STEP
        starts = torch.arange(row_count - 1, -1, -1, dtype=torch.int32, device=device)
        steps = torch.arange(degree, dtype=torch.int32, device=device) * STEP
        rowptr = torch.arange(row_count + 1, device=device) * degree
        self.adj = SparseTensor(
            rowptr=rowptr, col=(starts[:, None] + steps).flatten(), sparse_sizes=(row_count, column_count)
        )
        self.x, self.grad = make_values((column_count, width), device), make_values((row_count, width), device)
        self.value = make_values((row_count * degree,), device)

        self.sampled_rows = self.select_ends(torch.arange(row_count, device=device))
        self.used_columns, col = (starts[self.sampled_rows, None] + steps).long().flatten().unique(return_inverse=True)
        self.sample = SparseTensor(rowptr=rowptr[: 2 * SAMPLED_ROWS + 1], col=col)

    def select_ends(self, tensor, items_per_row=1):
        return torch.cat([tensor[: SAMPLED_ROWS * items_per_row], tensor[-SAMPLED_ROWS * items_per_row :]]).detach()

    def check_product(self, reduce, x_requires_grad, value_requires_grad):
        x = self.x.detach().requires_grad_(x_requires_grad)
        value = self.value.detach().requires_grad_() if value_requires_grad else None
        out = self.adj.set_value(value).matmul(x, reduce)
        small_x = self.x[self.used_columns].double().requires_grad_()
        small_value = self.select_ends(value, self.degree).double().requires_grad_() if value_requires_grad else None
        expected = reference.spmm(self.sample, small_value, small_x, reduce)
        assert_rounded_once(self.select_ends(out), expected.detach())

        out.backward(self.grad)
        expected.backward(self.select_ends(self.grad).double())
        if x_requires_grad:
            assert_rounded_once(self.select_ends(x.grad), self.select_ends(small_x.grad))
        if value_requires_grad:
            assert_rounded_once(self.select_ends(value.grad, self.degree), small_value.grad)

    def check_sddmm(self):
        dots = sddmm(self.adj, self.grad, self.x).storage.value()
        expected = reference.sddmm(self.sample, self.select_ends(self.grad), self.x[self.used_columns])
        assert_rounded_once(self.select_ends(dots, self.degree), expected)

    def check_transpose(self):
        (row_count, column_count), pattern = self.adj.sparse_sizes(), self.adj.storage.pattern
        order, transposed = pattern.get_csc_order(), self.adj.t().storage.pattern  # the accessors would copy them
        assert int(transposed.rowptr[-1]) == self.adj.nnz()
        for column in (
            0,
            SAMPLED_ROWS,
            column_count // 3,
            column_count // 2,
            column_count - SAMPLED_ROWS,
            column_count - 1,
        ):
            entries = [(row_count - 1 - column + k * STEP, k) for k in range(self.degree)]
            entries = [(row, k) for row, k in entries if 0 <= row < row_count]
            begin, end = transposed.rowptr[column : column + 2].tolist()
            assert transposed.col[begin:end].tolist() == [row for row, _ in entries]
            assert order[begin:end].tolist() == [row * self.degree + k for row, k in entries]


def test_more_feature_elements_than_the_limit(device, limit):
    width = 256
    band = Band(limit // width + SAMPLED_ROWS + 1, 3, width, device)
    assert min(band.x.numel(), band.grad.numel()) - SAMPLED_ROWS * width > limit
    band.check_transpose()
    band.check_sddmm()
    for reduce in ("sum", "max"):
        band.check_product(reduce, x_requires_grad=True, value_requires_grad=True)


def test_more_entries_than_the_limit(device, limit):
    degree = 2100  # every row is split
    band = Band(limit // degree + SAMPLED_ROWS + 1, degree, 16, device)
    assert band.adj.nnz() - SAMPLED_ROWS * degree > limit
    band.check_transpose()
    assert band.adj.storage.pattern.get_csc_order().dtype is torch.int64
    band.check_sddmm()
    for reduce in ("sum", "max"):  # one gradient at a time: for both, torch would reorder the values on a single core
        band.check_product(reduce, x_requires_grad=True, value_requires_grad=False)
        band.check_product(reduce, x_requires_grad=False, value_requires_grad=True)
