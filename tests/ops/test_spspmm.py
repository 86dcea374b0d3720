import gc
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gnnsparse
import reference
from gnnsparse import SparseTensor, matmul
from gnnsparse.kernels import host_memory
from reference import (
    HALF_DTYPES,
    assert_rounded_once,
    create_edge_case_pattern,
    create_long_row,
    create_small_matrix,
    get_test_id,
)


def create_full_pattern(row_count, column_count, device):
    return SparseTensor.from_dense(torch.ones(row_count, column_count, device=device), has_value=False)


@pytest.mark.parametrize(
    "dtype", [*reference.FLOAT_DTYPES, *reference.COMPLEX_DTYPES, torch.int64, torch.int32], ids=get_test_id
)
def test_square_of_small_matrix(device, dtype):
    out = create_small_matrix(device, dtype) @ create_small_matrix(device, dtype)
    assert (out.to_dense().tolist(), out.dtype(), out.nnz()) == ([[1, 8], [0, 9]], dtype, 3)


@pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 4992), (torch.float16, 5000)], ids=get_test_id)
def test_half_dtypes_accumulate_in_fp32_forward_and_backward(device, dtype, total):
    row = create_long_row(5000, device).set_value(torch.ones(5000, dtype=dtype, device=device))
    assert (row @ row.t()).to_dense().item() == total
    one = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    for out in (create_long_row(1, device).set_value(one) @ row, row.t() @ create_long_row(1, device).set_value(one)):
        assert torch.autograd.grad(out.storage.value().sum(), one)[0].item() == total


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
def test_autocast_rounds_only_the_result(device, dtype):
    value = torch.tensor([1 + 2**-13, -1], device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = (create_long_row(2, device).set_value(value) @ create_long_row(2, device).t()).storage.value()
        assert (create_small_matrix(device, torch.float64) @ create_small_matrix(device)).dtype() == torch.float64
    assert (out.dtype, out.item()) == (dtype, 2**-13)
    out.backward()
    assert (value.grad.dtype, value.grad.tolist()) == (torch.float32, [1, 1])


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "result"),
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.int64, torch.bfloat16, torch.bfloat16),
        (torch.float64, torch.complex64, torch.complex128),
        (torch.bool, torch.bool, torch.int64),
        (None, torch.float16, torch.float16),
        (torch.int32, None, torch.int32),
    ],
    ids=get_test_id,
)
def test_dtypes_promote_and_missing_values_are_ones(device, a_dtype, b_dtype, result):
    a = create_edge_case_pattern(device, long_row_length=30)
    a, b = (
        matrix.set_value(None if dtype is None else reference.draw_exact((a.nnz(),), dtype, device))
        for matrix, dtype in ((a, a_dtype), (a.t(), b_dtype))
    )
    out = (a @ b).storage.value()
    assert out.dtype == result
    assert_rounded_once(out, reference.spspmm(a, a.storage.value(), b, b.storage.value())[2])


def test_cancelled_entries_remain_as_explicit_zeros(device):
    a = SparseTensor.from_dense(torch.tensor([[1.0, -1.0]], device=device))
    assert [part.tolist() for part in (a @ create_full_pattern(2, 2, device)).coo()] == [[0, 0], [0, 1], [0, 0]]


def test_nan_propagates_only_to_dependent_entries(device):
    a = create_small_matrix(device).set_value(torch.tensor([torch.nan, 2, 3], device=device))
    assert (a @ a).storage.value().isnan().tolist() == [True, True, False]
    assert matmul(a, a, mask=create_full_pattern(2, 2, device)).storage.value().isnan().tolist() == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("sizes", [(0, 3, 2), (2, 0, 3), (2, 3, 0)], ids=str)
def test_zero_sized_operands_give_zeros(device, sizes, masked):
    m, k, n = sizes
    dense = [torch.ones(shape, device=device, requires_grad=True) for shape in ((m, k), (k, n))]
    out = matmul(*map(SparseTensor.from_dense, dense), mask=create_full_pattern(m, n, device) if masked else None)
    assert torch.equal(out.to_dense(), torch.zeros(m, n, device=device))
    out.storage.value().sum().backward()
    assert not any(matrix.grad.any() for matrix in dense)


def test_product_without_terms_is_empty(device):
    value = torch.ones(1, device=device, requires_grad=True)
    a = SparseTensor.from_dense(torch.tensor([[0, 1], [0, 0]], device=device)).set_value(value)
    out = a @ a
    out.storage.value().sum().backward()
    assert (out.nnz(), value.grad.item()) == (0, 0)


def test_gradient_of_square(device):
    value = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    a = create_small_matrix(device).set_value(value)
    (a @ a).storage.value().sum().backward()
    assert value.grad.tolist() == [4, 4, 8]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=get_test_id)
def test_gradcheck_passes_to_second_order(device, dtype, masked):
    a, b = (
        create_edge_case_pattern(device, 7, 8, long_row_length=3),
        create_edge_case_pattern(device, 8, 6, long_row_length=3),
    )
    mask = create_edge_case_pattern(device, 7, 6, long_row_length=3) if masked else None
    values = [torch.randn(matrix.nnz(), dtype=dtype, device=device, requires_grad=True) for matrix in (a, b)]

    def multiply(a_value, b_value):
        return matmul(a.set_value(a_value), b.set_value(b_value), mask=mask).storage.value()

    assert gradcheck(multiply, values, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(multiply, values, fast_mode=True)
    assert gradgradcheck(lambda b_value: multiply(None, b_value) ** 2, values[1:], fast_mode=True)


def test_pooling_matches_dense_result_and_gradient(device):
    assignment, adjacency = (torch.randn(shape, device=device).relu().requires_grad_() for shape in [(9, 3), (9, 9)])
    s, a = SparseTensor.from_dense(assignment), SparseTensor.from_dense(adjacency)
    results = [(s.t() @ a @ s).to_dense(), assignment.t() @ adjacency @ assignment]
    actual, dense = (torch.autograd.grad(out.square().sum(), (assignment, adjacency)) for out in results)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(actual, (dense[0] * (assignment > 0), dense[1] * (adjacency > 0)))


def test_masked_product_of_patterns_counts_triangles(device):
    clique = SparseTensor.from_dense(1 - torch.eye(5, device=device), has_value=False)
    common = matmul(clique, clique, mask=clique)
    assert common.storage.pattern is clique.storage.pattern
    assert common.storage.value().sum().item() / 6 == 10


def test_functional_spspmm_accepts_unsorted_indices(device):
    index = torch.tensor([[1, 0, 0], [1, 1, 0]], device=device)
    value = torch.tensor([3.0, 2.0, 1.0], device=device, requires_grad=True)
    out_index, out_value = gnnsparse.spspmm(index, value, index, value, 2, 2, 2)
    out_value.sum().backward()
    assert (out_index.tolist(), out_value.tolist(), value.grad.tolist()) == (
        [[0, 0, 1], [0, 1, 1]],
        [1, 8, 9],
        [8, 4, 4],
    )


@pytest.mark.parametrize("masked", [False, True])
def test_result_is_independent_of_thread_count_and_cached_pattern(backend, masked, set_threads):
    row, col = (torch.rand(2, 20_000, device=backend) ** 3 * 2000).long()
    value, results = torch.randn(20_000, device=backend, requires_grad=True), []
    for thread_count in (1, 2, 5):
        set_threads(thread_count)
        a = SparseTensor(row=row, col=col, value=value, sparse_sizes=(2000, 2000))
        for product in [matmul(a, a, mask=a if masked else None) for _ in range(2)]:
            out = product.storage.value()
            results.append(torch.cat([out, *torch.autograd.grad(out, value, out)]).view(torch.int32))
    assert all(torch.equal(result, results[0]) for result in results)


def test_product_pattern_is_cached_weakly():
    gc.disable()
    try:
        a, b = create_edge_case_pattern("cpu"), create_edge_case_pattern("cpu").t()
        value = torch.ones(a.nnz(), requires_grad=True)
        out = a.set_value(value) @ b
        pattern, second_operand = weakref.ref(out.storage.pattern), weakref.ref(b.storage.pattern)
        assert (a.set_value(value * 2) @ b).storage.pattern is (a @ b).storage.pattern is pattern()
        del out
        assert pattern() is None
        product = a @ b
        del b
        assert second_operand() is None
        assert product.nnz() > 0
    finally:
        gc.enable()


def test_product_first_computed_in_inference_mode_supports_gradients(device):
    a, value = create_small_matrix(device), torch.ones(3, device=device, requires_grad=True)
    with torch.inference_mode():
        product = a @ a
    out = a.set_value(value) @ a
    assert out.storage.pattern is product.storage.pattern
    (out.to_dense().sum() + (out @ torch.ones(2, device=device)).sum()).backward()
    assert value.grad.tolist() == [6, 6, 6]


def test_billion_columns_need_no_transpose(device):
    value = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    row, col = torch.tensor([[0, 1, 1], [10**9 - 1, 7, 10**9 - 1]], device=device)
    b = SparseTensor(row=row, col=col, value=value, sparse_sizes=(2, 10**9))
    for mask, expected in ((None, [4, 7, 6, 9]), (b, [7, 6, 9])):
        out = matmul(create_small_matrix(device).set_value(value), b, mask=mask).storage.value()
        assert out.tolist() == expected
        assert torch.autograd.grad(out.sum(), value)[0].all()
    assert not b.storage.pattern.has_transpose()


def test_term_count_may_exceed_int32(device):
    a = create_full_pattern(1300, 1300, device)
    out = a.set_value(torch.ones(a.nnz(), device=device)) @ a
    assert 1300**3 > 2**31
    assert torch.equal(out.storage.value(), torch.full((1300**2,), 1300.0, device=device))


def test_oversized_result_error_reports_its_size(device):
    a = create_full_pattern(1_000_000, 2, device)
    with pytest.raises(MemoryError, match=r"at least 1,000,000,000,000 entries and needs at least 8,000\.0 GB"):
        a.set_value(torch.ones(a.nnz(), device=device)) @ a.t()


def test_result_larger_than_free_memory_is_rejected(monkeypatch):
    monkeypatch.setattr(host_memory, "get_free_bytes", lambda: 10**8)
    a = create_full_pattern(10_000, 1, "cpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"has 100,000,000 entries and needs 0\.4 GB"):
        a @ a.t()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a @ create_full_pattern(3, 2, "cpu"), r"shapes \(2, 2\) and \(3, 2\); the second needs 2 rows"),
        (lambda a: matmul(a, a, mask=create_full_pattern(2, 3, "cpu")), r"the product's shape \(2, 2\); got \(2, 3\)"),
        (lambda a: matmul(a, a, mask=torch.eye(2)), "mask must be a gnnsparse.SparseTensor.*got torch.strided"),
        (lambda a: matmul(a, torch.eye(2), mask=a), "a mask needs two sparse operands"),
        (lambda a: matmul(a, a, "max"), "only has the reduction sum; got 'max'"),
        (lambda a: matmul([[1, 0], [0, 1]], a), "src must be a gnnsparse.SparseTensor"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(create_small_matrix("cpu"))


@pytest.mark.cuda
def test_device_mismatch_is_rejected():
    with pytest.raises(ValueError, match="second matrix is on cpu, but the first matrix is on cuda"):
        create_small_matrix("cuda") @ create_small_matrix("cpu")
