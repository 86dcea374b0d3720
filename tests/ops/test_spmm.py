import pytest
import torch

import reference
from gnnsparse import SparseTensor, matmul
from reference import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    REDUCTIONS,
    assert_rounded_once,
    create_edge_case_pattern,
    create_long_row,
    create_small_matrix,
    draw_exact,
    get_test_id,
)


class TestPrecision:
    @pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 4992), (torch.float16, 5000)], ids=get_test_id)
    def test_sum_of_5000_ones_is_rounded_once(self, backend, dtype, total):
        adj = create_long_row(5000, backend)
        assert (adj @ torch.ones(5000, 1, dtype=dtype, device=backend)).item() == total
        x = torch.ones(1, 1, dtype=dtype, device=backend, requires_grad=True)
        (adj.t() @ x).sum().backward()
        assert x.grad.item() == total

    def test_mean_does_not_overflow_fp16(self, backend):
        x = torch.ones(70_000, 3, dtype=torch.float16, device=backend)
        assert create_long_row(70_000, backend).matmul(x, "mean").tolist() == [[1, 1, 1]]

    def test_value_gradient_accumulates_in_fp32(self, backend):
        value = torch.ones(1, dtype=torch.bfloat16, device=backend, requires_grad=True)
        (create_long_row(1, backend).set_value(value) @ torch.ones(1, 4096).to(value)).sum().backward()
        assert value.grad.item() == 4096

    @pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
    def test_fp32_values_are_not_rounded_to_the_feature_dtype(self, backend, dtype):
        value = torch.tensor([1 + 2**-13, -1], device=backend, requires_grad=True)
        x = torch.tensor([[1, 2**-13], [1, 0]], dtype=dtype, device=backend)
        out = create_long_row(2, backend).set_value(value) @ x
        assert out[0, 0].item() == 2**-13
        out.sum().backward()
        assert value.grad.tolist() == [1 + 2**-13, 1]

    @pytest.mark.parametrize("reduce", REDUCTIONS)
    @pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
    def test_random_operands_are_within_one_rounding(self, backend, dtype, reduce):
        adj = create_edge_case_pattern(backend)
        value = torch.randn(adj.nnz(), device=backend)
        x = torch.randn(adj.size(1), 47, device=backend).to(dtype)
        magnitude = reference.spmm(adj, value.abs(), x.abs(), "max" if reduce == "min" else reduce)
        out = adj.set_value(value).matmul(x, reduce)
        assert_rounded_once(out, reference.spmm(adj, value, x, reduce), 4 * magnitude)


class TestDtypes:
    @pytest.mark.parametrize(
        ("value", "dense", "result"),
        [
            (torch.float64, torch.float32, torch.float32),
            (torch.float32, torch.bfloat16, torch.bfloat16),
            (torch.float16, torch.bfloat16, torch.bfloat16),
            (torch.bfloat16, torch.float64, torch.float64),
            (torch.int64, torch.float16, torch.float16),
            (torch.bool, torch.float32, torch.float32),
            (torch.int64, torch.int32, torch.int32),
            (torch.float32, torch.int64, torch.float32),
            (torch.bfloat16, torch.int8, torch.bfloat16),
            (torch.complex64, torch.float64, torch.complex128),
            (torch.complex64, torch.float16, torch.complex64),
            (torch.float32, torch.complex64, torch.complex64),
            (torch.bool, torch.bool, torch.int64),
        ],
        ids=get_test_id,
    )
    def test_result_has_dense_dtype_unless_values_have_a_higher_category(self, device, value, dense, result):
        adj = create_edge_case_pattern(device, long_row_length=20)
        weights, x = draw_exact((adj.nnz(),), value, device), draw_exact((adj.size(1), 5), dense, device)
        out = adj.set_value(weights) @ x
        assert out.dtype == result
        assert_rounded_once(out, reference.spmm(adj, weights, x))

    def test_integer_mean_is_floating_point(self, device):
        assert create_long_row(2, device).matmul(torch.tensor([1, 2], device=device), "mean").tolist() == [1.5]

    def test_large_integers_stay_exact(self, backend):
        x = torch.tensor([2**60 + 1, -(2**63)], device=backend)
        adj = create_long_row(2, backend)
        assert [adj.matmul(x, reduce).item() for reduce in ("max", "min")] == x.tolist()
        assert (adj @ x).item() == sum(x.tolist())

    def test_lazy_conjugation_is_resolved(self, device):
        adj = create_small_matrix(device, torch.complex64)
        x = draw_exact((2, 3), torch.complex64, device)
        assert torch.equal(adj @ x.conj(), adj.to_dense() @ x.conj())

    @pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
    def test_autocast_casts_the_features_but_not_the_values(self, device, dtype):
        value = torch.rand(3, device=device, requires_grad=True)
        adj, x = create_small_matrix(device).set_value(value), torch.randn(2, 8, device=device, requires_grad=True)
        with torch.autocast(device, dtype):
            out = adj @ (adj @ x)
            assert (adj @ x.double()).dtype == torch.float64
        assert out.dtype == dtype
        assert torch.equal(out, adj @ (adj @ x.to(dtype)))
        out.sum().backward()
        assert x.grad.dtype == value.grad.dtype == torch.float32


@pytest.mark.parametrize("reduce", REDUCTIONS)
class TestShapes:
    def test_vector_equals_single_column_matrix(self, device, reduce):
        adj = create_edge_case_pattern(device)
        x = torch.randn(adj.size(1), device=device)
        assert torch.equal(matmul(adj, x, reduce), matmul(adj, x[:, None], reduce)[:, 0])

    def test_batch_equals_stacked_products(self, device, reduce):
        adj = create_edge_case_pattern(device)
        x = draw_exact((2, 3, adj.size(1), 5), torch.float32, device)
        expected = torch.stack([matmul(adj, matrix, reduce) for matrix in x.flatten(0, 1)])
        assert torch.equal(matmul(adj, x, reduce), expected.unflatten(0, (2, 3)))

    def test_result_is_independent_of_strides_and_alignment(self, device, reduce):
        adj = create_edge_case_pattern(device)
        strided = adj.set_value(torch.randn(2 * adj.nnz(), device=device)[1::2])
        adj, n = strided.set_value(strided.storage.value().clone()), adj.size(1)
        base = torch.randn(2 * n, 2 * n, device=device)
        for x in (
            base[:8, :n].t(),
            base[::2, 1:9],
            base[0, :8].expand(n, 8),
            base.flatten()[1 : 1 + 8 * n].view(n, 8),
        ):
            assert torch.equal(matmul(strided, x, reduce), matmul(adj, x.contiguous().clone(), reduce))

    @pytest.mark.parametrize(
        ("row_count", "shape", "nnz"),
        [(0, (3, 2), 0), (3, (0, 2), 0), (3, (3, 0), 2), (3, (3, 2), 0), (3, (0, 3, 2), 2)],
    )
    def test_zero_sized_operands_give_zeros(self, device, reduce, row_count, shape, nnz):
        index = torch.arange(nnz, device=device)
        value = torch.ones(nnz, device=device, requires_grad=True)
        adj = SparseTensor(row=index, col=index, value=value, sparse_sizes=(row_count, shape[-2]))
        x = torch.ones(shape, device=device, requires_grad=True)
        out = matmul(adj, x, reduce)
        assert torch.equal(out, x.new_zeros(*shape[:-2], row_count, shape[-1]))
        out.sum().backward()
        assert torch.equal(x.grad, torch.zeros_like(x))
        assert torch.equal(value.grad, torch.zeros_like(value))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
@pytest.mark.parametrize(("reduce", "identity"), [("max", -torch.inf), ("min", torch.inf)])
@pytest.mark.parametrize("nnz", [2, 5000])
class TestMinAndMax:
    def test_nan_propagates_from_any_position(self, backend, dtype, reduce, identity, nnz):
        x = torch.ones(nnz, 3, dtype=dtype, device=backend)
        x[0, 0] = x[-1, 1] = torch.nan
        assert create_long_row(nnz, backend).matmul(x, reduce).isnan().tolist() == [[True, True, False]]

    def test_first_of_tied_infinities_gets_the_gradient(self, backend, dtype, reduce, identity, nnz):
        x = torch.full((nnz, 1), identity, dtype=dtype, device=backend, requires_grad=True)
        out = create_long_row(nnz, backend).matmul(x, reduce)
        assert out.item() == identity
        out.sum().backward()
        assert x.grad.flatten().tolist() == [1] + [0] * (nnz - 1)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_result_is_independent_of_thread_count(backend, reduce, set_threads):
    adj = create_edge_case_pattern(backend, row_count=3000, column_count=500, long_row_length=9000)
    value = torch.randn(adj.nnz(), device=backend, requires_grad=True)
    x = torch.randn(adj.size(1), 47, device=backend, requires_grad=True)
    results = []
    for thread_count in (1, 2, 3, 7, 1):
        set_threads(thread_count)
        out = adj.set_value(value).matmul(x, reduce)
        results.append((out, *torch.autograd.grad(out, (value, x), out)))
    assert all(torch.equal(*pair) for result in results[1:] for pair in zip(result, results[0], strict=True))


class TestInvalidInput:
    @pytest.mark.parametrize("shape", [(5, 1), (1, 1), (3,), (), (2, 3, 2)])
    def test_wrong_shape_is_rejected(self, device, shape):
        with pytest.raises(ValueError, match=r"shape \(2, 2\) by a tensor of shape .*expected shape \(2,\)"):
            create_small_matrix(device) @ torch.ones(shape, device=device)

    def test_unknown_reduction_error_lists_valid_names(self):
        with pytest.raises(ValueError, match="sum, add, mean, min, max; got 'prod'"):
            create_small_matrix("cpu").matmul(torch.ones(2), "prod")

    @pytest.mark.parametrize("x", [[1.0, 2.0], torch.ones(2).to(torch.float8_e4m3fn)])
    def test_unsupported_operand_type_is_rejected(self, x):
        with pytest.raises(TypeError, match="the dense operand"):
            create_small_matrix("cpu") @ x

    def test_device_mismatch_is_rejected(self, device):
        with pytest.raises(ValueError, match=f"is on meta, but the sparse matrix is on {device}"):
            create_small_matrix(device) @ torch.ones(2, device="meta")

    def test_complex_max_is_rejected(self):
        with pytest.raises(TypeError, match="complex numbers have no max"):
            create_small_matrix("cpu").matmul(torch.ones(2, dtype=torch.complex64), "max")

    def test_values_resized_after_construction_are_rejected(self):
        adj = create_small_matrix("cpu")
        adj.storage.value().data = torch.ones(1)
        with pytest.raises(ValueError, match=r"value must have shape \(3,\)"):
            adj @ torch.ones(2)
