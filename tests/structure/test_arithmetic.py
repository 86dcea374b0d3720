"""Elementwise arithmetic, reductions, and the products that take other operands than `adj @ x`."""

import operator

import numpy as np
import pytest
import torch
from torch import nn, tensor

import reference
from gnnsparse import SparseTensor, matmul
from reference import (
    HALF_DTYPES,
    REDUCTIONS,
    assert_matches_dense,
    create_edge_case_pattern,
    create_long_row,
    create_small_matrix,
    draw_exact,
    get_test_id,
)

ROWS, COLUMNS = 37, 29
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def build_leaf(shape, device):
    return draw_exact(shape, torch.float64, device).requires_grad_()


def build_weighted(device, *shape, **sizes):
    adj = create_edge_case_pattern(device, long_row_length=60, **sizes)
    return adj.set_value(build_leaf((adj.nnz(), *shape), device))


@pytest.mark.parametrize("shape", [(), (2,)], ids=str)
@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul], ids=lambda op: op.__name__)
def test_sparse_arithmetic_matches_dense(device, operation, shape):
    a, b = build_weighted(device, *shape), build_weighted(device, *shape)
    assert_matches_dense(operation, operation, a, b)
    assert_matches_dense(lambda a: operation(a, 3 * a), lambda d: operation(d, 3 * d), a)
    assert_matches_dense(lambda a: operation(b := a.coalesce(), 3 * b), lambda d: operation(d, 3 * d), a)
    value_axes = (..., *[None] * len(shape))
    assert_matches_dense(operation, lambda d, ones: operation(d, ones[value_axes]), a, b.set_value(None))
    assert_matches_dense(operation, lambda ones, d: operation(ones[value_axes], d), b.set_value(None), a)


def test_pattern_sum_is_union_and_product_is_intersection(device):
    a, b = (SparseTensor.from_dense(tensor([row], device=device), has_value=False) for row in ([1, 1, 0], [0, 1, 1]))
    assert [(c.has_value(), c.to_dense().tolist()) for c in (a + b, a * b, a - b, -a)] == [
        (False, [[1, 1, 1]]),
        (False, [[0, 1, 0]]),
        (True, [[1, 0, -1]]),
        (True, [[-1, -1, 0]]),
    ]


def test_result_has_larger_of_two_shapes(device):
    a = create_small_matrix(device)
    assert (a[:1] + a[:, 1:]).to_dense().tolist() == [[3, 2], [3, 0]]
    assert (a[:1] * a[:, 1:]).to_dense().tolist() == [[2, 0], [0, 0]]


@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
@pytest.mark.parametrize("shape", [(ROWS, 1), (1, COLUMNS), (1, 1), (ROWS, COLUMNS)], ids=str)
@pytest.mark.parametrize("requires_grad", [True, False])
def test_dense_factor_broadcasts(device, shape, heads, requires_grad):
    adj, factor = build_weighted(device, *heads), build_leaf(shape + heads, device).requires_grad_(requires_grad)
    assert_matches_dense(operator.mul, operator.mul, adj, factor)
    assert_matches_dense(lambda a, f: f * a, operator.mul, adj, factor)
    assert_matches_dense(lambda a, f: a / (f + 3), lambda d, f: d / (f + 3), adj, factor)
    assert_matches_dense(lambda a, f: a.clone().mul_(f), operator.mul, adj, factor)
    assert_matches_dense(operator.mul, lambda d, f: d[(..., *[None] * len(heads))] * f, adj.set_value(None), factor)


def test_factor_broadcasts_over_value_dimensions(device):
    assert_matches_dense(
        operator.mul, lambda d, f: d * f[..., None], build_weighted(device, 2), build_leaf((ROWS, 1), device)
    )


@pytest.mark.parametrize("shape", [(ROWS, 1), (1, COLUMNS), ()], ids=str)
def test_dense_term_applies_to_stored_entries_only(device, shape):
    adj, term = build_weighted(device), build_leaf(shape, device)
    counts = adj.set_value(None).to_dense()
    assert_matches_dense(operator.add, lambda d, t: d + counts * t, adj, term)
    assert_matches_dense(operator.sub, lambda d, t: d - counts * t, adj, term)
    assert_matches_dense(lambda a, t: t - a, lambda d, t: counts * t - d, adj, term)


def test_scalar_arithmetic_matches_dense(device):
    for function in (
        lambda a: a * 2,
        lambda a: np.float64(2) * a,
        lambda a: a * tensor(2.0),
        lambda a: a / 4,
        lambda a: -a,
        lambda a: a - a,
        lambda a: sum([a, a]),
    ):
        assert_matches_dense(function, lambda d, function=function: d * function(1), build_weighted(device))


def test_values_are_promoted_only_to_keep_fractions(device):
    halves = torch.full((2, 1), 0.5, device=device)
    assert (create_small_matrix(device, torch.bfloat16) * halves).dtype() == torch.bfloat16
    assert (create_small_matrix(device, torch.int32) * halves.long()).dtype() == torch.int32
    assert (create_small_matrix(device).set_value(None) * halves.double()).dtype() == torch.float64
    integers = create_small_matrix(device, torch.int64)
    for result in (integers * halves, integers * 0.5, integers / 2, integers / (4 * halves).long()):
        assert result.storage.value().tolist() == [0.5, 1, 1.5]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_half_sums_and_gradients_are_rounded_once(device, dtype, heads):
    adj = create_long_row(5000, device).set_value(torch.ones(5000, *heads, dtype=dtype, device=device))
    factors = [torch.ones(1, 1, *heads, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]
    for matrix, factor in zip((adj, adj.t()), factors, strict=True):
        (matrix * factor).sum().backward()
    one = adj[:, :1].clone().requires_grad_()
    one[[0] * 5000].sum().backward()
    merged = adj.index_select_nnz(torch.zeros(5000, dtype=torch.int64)).coalesce().storage.value()
    totals = [adj.sum(1), adj.t().sum(0), adj.sum() / (adj.numel() // 5000), merged, one.storage.value().grad]
    for total in (*totals, *(factor.grad for factor in factors)):
        assert total.dtype == dtype
        assert set(total.flatten().tolist()) == {tensor(5000).to(dtype).item()}


def test_autocast_does_not_round_values(device):
    adj = create_edge_case_pattern(device)
    adj = adj.set_value(torch.rand(adj.nnz(), 2, device=device))
    factor = torch.rand(ROWS, 1, device=device, requires_grad=True)

    def compute_results():
        return adj.sum(0), adj.max(1), adj.coalesce().storage.value(), (adj * factor).storage.value()

    with torch.autocast(device, torch.bfloat16):
        autocast_results = compute_results()
    assert all(map(torch.equal, autocast_results, compute_results()))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", [None, (), (3,)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("max_small_nnz", [0, 10**6], ids=["large path", "small"])
def test_reductions_count_duplicate_entries(device, dim, shape, reduce, max_small_nnz, monkeypatch):
    monkeypatch.setattr("gnnsparse.ops.reduce.MAX_SCATTER_NNZ", max_small_nnz)
    adj = create_edge_case_pattern(device) if shape is None else build_weighted(device, *shape)
    (row, col, value), actual = adj.coo(), getattr(adj, reduce)(dim)
    entries = torch.arange(adj.nnz(), device=device)
    groups = SparseTensor(row=row if dim else col, col=entries, sparse_sizes=(adj.size(1 - dim), adj.nnz()))
    terms = torch.ones_like(entries) if value is None else value
    expected = reference.spmm(groups, None, terms.view(adj.nnz(), -1), reduce).view_as(actual)
    torch.testing.assert_close(actual.double(), expected)
    if value is not None:
        weights = torch.rand_like(actual)
        torch.testing.assert_close(*(torch.autograd.grad(out, value, weights) for out in (actual, expected)))


def test_reductions_over_all_entries_and_value_dimensions(device):
    value = tensor([[1.0, 4.0], [4.0, -2.0], [3.0, 2.0]], device=device, requires_grad=True)
    adj = create_small_matrix(device).set_value(value)
    assert [getattr(adj, reduce)().item() for reduce in REDUCTIONS] == [12, 2, -2, 4]
    assert [getattr(adj, reduce)(-1)[0].item() for reduce in REDUCTIONS] == [5, 2.5, 1, 4]
    assert [getattr(adj.set_value(None), reduce)().item() for reduce in REDUCTIONS] == [3, 1, 1, 1]
    assert torch.autograd.grad(adj.max(), value)[0].tolist() == [[0, 1], [0, 0], [0, 0]]
    assert create_small_matrix(device, torch.int64).mean(1).tolist() == [1.5, 3]


def test_total_is_independent_of_thread_count(set_threads):
    adj = create_long_row(300_001, "cpu").set_value(torch.randn(300_001))
    totals = {set_threads(threads) or adj.sum().item() for threads in (1, 2, 3, 5)}
    assert len(totals) == 1
    assert totals.pop() == pytest.approx(adj.storage.value().double().sum().item(), abs=1e-2)


def test_sum_result_is_not_shared_with_cache(device):
    adj = create_small_matrix(device).set_value(None)
    for dim, expected in ((0, [1, 2]), (1, [2, 1]), (None, 3)):
        adj.sum(dim).zero_()
        assert adj.sum(dim).tolist() == expected


def test_second_order_gradients(device):
    adj = create_edge_case_pattern(device, row_count=7, column_count=5, long_row_length=6)

    def function(value, scale):
        matrix = adj.set_value(value).set_diag().coalesce() * scale
        return (matrix * matrix.sum(1)[:, None] + matrix[[1, 1, 3]]).sum(0)

    inputs = build_leaf((adj.nnz(),), device), build_leaf((1, 5), device)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    torch.testing.assert_close(
        torch.func.jacrev(function, (0, 1))(*inputs), torch.autograd.functional.jacobian(function, inputs)
    )


class TestInplace:
    @staticmethod
    def build_unsorted(parameter):
        row, col = tensor([[1, 0, 0], [1, 0, 1]], device=parameter.device)
        return SparseTensor(row=row, col=col, value=parameter)

    def test_writes_to_unsorted_parameter(self, device):
        parameter = nn.Parameter(tensor([3.0, 1.0, 2.0], device=device))
        adj = self.build_unsorted(parameter)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            adj.mul_(2)
        with torch.no_grad():
            adj *= tensor([[10.0], [100.0]], device=device)
            adj.add_nnz_(tensor([1.0, 2.0, 3.0], device=device))
            assert parameter.tolist() == [303, 11, 22]
            parameter.neg_()
        assert adj.to_dense().tolist() == [[-11, -22], [0, -303]]

    def test_invalidates_optimized_caches_without_changing_copies(self, device):
        adj, x = create_small_matrix(device).optimize(), torch.ones(2, device=device)
        other = adj.copy()
        assert (x @ adj).tolist() == [1, 5]
        adj /= 0.5
        assert [(x @ adj).tolist(), (x @ other).tolist()] == [[2, 10], [1, 5]]
        adj.set_value_(None)
        assert [(x @ adj).tolist(), (x @ other).tolist()] == [[1, 2], [1, 5]]
        (x @ other.requires_grad_()).sum().backward()
        assert other.storage.value().grad.tolist() == [1, 1, 1]

    def test_reshaped_optimized_matrix_has_new_cache(self, device):
        adj = SparseTensor.from_dense(torch.arange(6.0, device=device).view(2, 3)).optimize()
        torch.eye(2, device=device) @ adj
        assert (torch.eye(3, device=device) @ adj.sparse_reshape(3, 2)).tolist() == [[0, 1], [2, 3], [4, 5]]

    @pytest.mark.parametrize("has_value", [True, False])
    def test_replacing_values_changes_no_other_matrix(self, device, has_value):
        adj = SparseTensor.eye(2, has_value=has_value, device=device)
        others = adj.copy(), adj.optimize(), adj.detach(), adj.coalesce(), adj[:], adj.from_storage(adj.storage)
        for other in others:
            assert other.fill_value_(7.0).sum() == 14
        assert adj.sum() == 2

    def test_result_shares_no_memory_with_operands(self, device):
        adj, factor = create_small_matrix(device), torch.ones(3, device=device)
        for result in (adj.set_value(None).mul_nnz(factor), adj.clone(), adj.remove_diag(5), adj * 1):
            result.mul_(0)
        assert (factor.sum(), adj.sum()) == (3, 6)

    def test_sparse_operand_creates_new_matrix(self, device):
        adj = before = create_small_matrix(device)
        adj += adj.t()
        assert (adj.sum(), before.sum()) == (12, 6)

    def test_detach_keeps_parameter_trainable(self, device):
        parameter = nn.Parameter(tensor([3.0, 1.0, 2.0], device=device))
        adj = self.build_unsorted(parameter).detach_()
        assert parameter.requires_grad and not adj.requires_grad()
        assert adj.storage.value().tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(ROWS,), (5, ROWS), (2, 3, ROWS), (0, ROWS)], ids=str)
def test_dense_times_sparse(device, shape):
    x = build_leaf(shape, device)
    assert_matches_dense(operator.matmul, operator.matmul, x, build_weighted(device))
    assert_matches_dense(matmul, operator.matmul, x, create_edge_case_pattern(device))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=get_test_id)
@pytest.mark.parametrize("layout", LAYOUTS, ids=get_test_id)
def test_torch_sparse_operand_has_gradients(device, layout, dtype):
    dense = tensor([[1, 2, 0], [0, 3, 4]], dtype=dtype, device=device)
    native = dense.cpu().to_sparse(layout=layout).to(device).requires_grad_()
    x = tensor([[1], [2], [4]], dtype=dtype, device=device, requires_grad=True)
    out = matmul(native, x)
    assert (out.dtype, out.tolist()) == (dtype, [[5], [22]])
    matrix_grad, x_grad = torch.autograd.grad(out.sum(), (native, x))
    assert matrix_grad.cpu().float().to_dense().tolist() == [[1, 2, 0], [0, 2, 4]]
    assert x_grad.tolist() == [[1], [5], [4]]
    assert matmul(x[:2, 0], native).tolist() == [1, 8, 8]
    assert (create_small_matrix(device, dtype) @ native).to_dense().tolist() == [[1, 8, 8], [0, 9, 12]]
    assert matmul(native, SparseTensor.eye(3, device=device)).to_dense().tolist() == dense.tolist()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_half_coo_duplicates_are_summed_in_fp32(device, requires_grad):
    index = torch.zeros(2, 5000, dtype=torch.int64, device=device)
    value = torch.ones(5000, dtype=torch.bfloat16, device=device)
    native = torch.sparse_coo_tensor(index, value, (1, 1), check_invariants=True).requires_grad_(requires_grad)
    out = matmul(native, value[:1] * 2)
    assert out.item() == 2 * 4992
    if requires_grad:
        assert torch.autograd.grad(out, native)[0].cpu().float().to_dense().item() == 2


def test_per_head_values_require_per_head_flag(device):
    adj, x = build_weighted(device, 2), build_leaf((COLUMNS, 2, 3), device)
    assert_matches_dense(
        lambda a, x: matmul(a, x, per_head=True), lambda d, x: torch.einsum("ijh,jhf->ihf", d, x), adj, x
    )
    for call in (lambda: adj @ x[:, 0], lambda: adj @ adj.t(), lambda: x.new_ones(ROWS) @ adj):
        with pytest.raises(ValueError, match=rf"must have shape \({adj.nnz()},\).*got \({adj.nnz()}, 2\)"):
            call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, ones: a * ones(2), ValueError, r"shape \(2, 1, ...\), \(2, 2, ...\) or \(1, 2, ...\); got \(2,\)"),
        (lambda a, ones: a + ones(2, 2), ValueError, r"shape \(2, 1, ...\) or \(1, 2, ...\); got \(2, 2\)"),
        (lambda a, ones: a * "2", TypeError, "a number or a dense tensor; got str"),
        (lambda a, ones: a.mul_(a), TypeError, "a number or a dense tensor; got SparseTensor"),
        (lambda a, ones: a.mul_nnz(ones(2)), ValueError, r"3 values, one for each entry; got \(2,\)"),
        (lambda a, ones: a.set_value(ones(3, 2)).add_nnz(ones(3)), ValueError, "cannot broadcast"),
        (lambda a, ones: a.sum(2), IndexError, "between -2 and 1; got 2"),
        (lambda a, ones: ones(2, 3) @ a, ValueError, r"tensor of shape \(2, 3\) by a sparse matrix of shape \(2, 2\)"),
        (lambda a, ones: matmul(ones(2), a, "max"), ValueError, "plain sum"),
        (lambda a, ones: matmul(ones(2, 2), ones(2)), TypeError, "COO, CSR or CSC tensor; got torch.strided"),
        (lambda a, ones: matmul(a, a, per_head=True), TypeError, "per_head needs a dense operand"),
        (lambda a, ones: matmul(ones(2, 2, 2).to_sparse(), ones(2)), ValueError, "two sparse dimensions"),
    ],
)
def test_invalid_input_raises_descriptive_error(device, call, error, message):
    with pytest.raises(error, match=message):
        call(create_small_matrix(device), lambda *shape: torch.ones(shape, device=device))
