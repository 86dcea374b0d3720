"""Every strategy of the sparse products against the reference, forward and backward."""

import pytest
import torch

import reference
from gnnsparse import SparseTensor, matmul
from gnnsparse.kernels.scalars import SCALAR_TYPES
from gnnsparse.ops import spspmm
from reference import assert_rounded_once, draw_exact, get_test_id

# Rows of b have each of these lengths; rows of a have each of these numbers of entries. Together they cover
# every sort size, both kinds of run, long rows' bitmaps, split rows, and several chunks of a row of a.
B_LENGTHS = [0, 1, 2, 3, 5, 9, 17, 33, 63, 64, 65, 127, 130, 300, 600, 3000]
A_LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 6, 9, 15, 33, 70, 300]
# Without gaps; one bitmap window; several; so many that the CPU renumbers them.
COLUMN_COUNTS = [40, 700, 60_000, 600_000, 2**31 - 1]


def create_matrix(lengths, draw_columns, column_count, device):
    row = torch.repeat_interleave(torch.tensor(lengths))
    return SparseTensor(row=row, col=draw_columns(len(row)), sparse_sizes=(len(lengths), column_count)).to(device)


def create_operands(column_count, device):
    b_lengths = B_LENGTHS + [length % 20 for length in range(400)] + [140] * 20
    a_lengths = A_LENGTHS * 3
    # Cubing favours the first, varied rows of b.
    a = create_matrix(a_lengths, lambda n: (torch.rand(n) ** 3 * len(b_lengths)).long(), len(b_lengths), device)
    b = create_matrix(
        b_lengths,
        lambda n: column_count - 1 - (torch.rand(n).double() ** 2 * column_count).long(),
        column_count,
        device,
    )
    return a, b


def assert_product_matches_reference(a, b, dtype, mask=None):
    differentiable = dtype != torch.int64
    values = [draw_exact((matrix.nnz(),), dtype, a.device()).requires_grad_(differentiable) for matrix in (a, b)]
    float64_values = [reference.to_double(value).detach().requires_grad_() for value in values]
    row, col, expected = reference.spspmm(a, float64_values[0], b, float64_values[1])
    if mask is not None:
        keys, mask_keys = row * b.size(1) + col, (mask.storage.row() * b.size(1) + mask.storage.col()).unique()
        position = torch.searchsorted(keys, mask_keys).clamp(max=len(keys) - 1)
        row, col, expected = (
            mask_keys // b.size(1),
            mask_keys % b.size(1),
            expected[position] * (keys[position] == mask_keys),
        )

    out = matmul(a.set_value(values[0]), b.set_value(values[1]), mask=mask)
    value = out.storage.value()
    assert torch.equal(torch.stack(out.coo()[:2]), torch.stack([row, col]))
    assert value.dtype == dtype
    assert_rounded_once(value, expected)
    if differentiable:
        grad = draw_exact(value.shape, dtype, a.device())
        pairs = (
            torch.autograd.grad(value, values, grad),
            torch.autograd.grad(expected, float64_values, reference.to_double(grad)),
        )
        for actual_grad, expected_grad in zip(*pairs, strict=True):
            assert_rounded_once(actual_grad, expected_grad)
    return out


@pytest.mark.parametrize("column_count", COLUMN_COUNTS)
@pytest.mark.parametrize("dtype", SCALAR_TYPES, ids=get_test_id)
def test_first_and_repeated_product_match_reference(backend, dtype, column_count):
    a, b = create_operands(column_count, backend)
    first = assert_product_matches_reference(a, b, dtype)
    assert assert_product_matches_reference(a, b, dtype).storage.pattern is first.storage.pattern


@pytest.mark.parametrize("column_count", COLUMN_COUNTS)
def test_product_of_patterns_has_no_values(backend, column_count):
    a, b = create_operands(column_count, backend)
    row, col, value = (a @ b).coo()
    assert torch.equal(torch.stack([row, col]), torch.stack(reference.spspmm(a, None, b, None)[:2]))
    assert value is None


def test_short_rows_with_millions_of_used_columns_match_reference(backend):
    column_count = 3_000_000
    a = create_matrix([5, 9, 2], lambda n: torch.randint(9, (n,)), 10, backend)
    b = create_matrix([8] * 9 + [column_count], lambda n: torch.randperm(n) % column_count, column_count, backend)
    assert_product_matches_reference(a, b, torch.float32)


@pytest.mark.parametrize("max_transposed_fraction", [0, 10**6], ids=["by rows", "transposed"])
@pytest.mark.parametrize("column_count", COLUMN_COUNTS[:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex128], ids=get_test_id)
def test_masked_product_matches_reference(backend, dtype, column_count, max_transposed_fraction, monkeypatch):
    monkeypatch.setattr(spspmm, "MAX_TRANSPOSE_RATIO", max_transposed_fraction)
    a, b = create_operands(column_count, backend)
    used_columns = b.storage.col().cpu()
    lengths = [[4, 0, 1, 40, 5000][row % 5] for row in range(a.size(0))]
    assert_product_matches_reference(
        a,
        b,
        dtype,
        create_matrix(lengths, lambda n: used_columns[torch.randint(len(used_columns), (n,))], column_count, backend),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=get_test_id)
@pytest.mark.parametrize("max_length", [3, 5])
def test_rows_with_few_terms_match_reference(backend, dtype, max_length):
    lengths = torch.randint(max_length, (3000,)).tolist()
    entry_rows = torch.arange(3000).repeat_interleave(torch.tensor(lengths))
    a = create_matrix(lengths, lambda n: (entry_rows + torch.randint(-3, 4, (n,))) % 3000, 3000, backend)
    first = assert_product_matches_reference(a, a, dtype)
    assert assert_product_matches_reference(a, a, dtype).storage.pattern is first.storage.pattern


@pytest.mark.parametrize("dtype", reference.HALF_DTYPES, ids=get_test_id)
def test_half_values_without_duplicates_match_reference(backend, dtype):
    assert_product_matches_reference(
        *(SparseTensor.from_dense(matrix.to_dense()) for matrix in create_operands(700, backend)), dtype
    )
