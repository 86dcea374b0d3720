"""The bias, a vector or a full matrix, which a product adds before it rounds its result."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import reference
from gnnsparse.kernels import host_memory
from gnnsparse.kernels.cuda import rows
from gnnsparse.ops import linear
from gnnsparse.ops.spmm import spmm
from reference import FLOAT_DTYPES, assert_rounded_once, create_edge_case_pattern, draw_exact, get_test_id


@pytest.mark.parametrize("per_row", [False, True], ids=["bias", "per row"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
def test_spmm_adds_bias_before_rounding(backend, dtype, reduce, per_row, monkeypatch):
    monkeypatch.setattr(rows, "PAD_MIN_ENTRIES", 0)
    adj = create_edge_case_pattern(backend)
    for width in (1, 3, 40, 47, 300):
        x = draw_exact((adj.size(1), width), dtype, backend)
        bias = draw_exact((adj.size(0) + 1, width), dtype, backend)[slice(1, None) if per_row else 1]
        out = spmm(adj.storage.pattern, None, x, reduce, bias)
        assert_rounded_once(out, reference.spmm(adj, None, x, reduce) + bias, 4 if reduce == "mean" else 0)


@pytest.mark.parametrize("shape", [(2,), (7, 2)], ids=str)
@pytest.mark.parametrize("product", ["sum", "max", "dense"])
def test_bias_passes_gradcheck(device, product, shape, monkeypatch):
    monkeypatch.setattr(host_memory, "POOLED_BYTES", 1)
    pattern = create_edge_case_pattern(device, row_count=7, column_count=5, long_row_length=4).storage.pattern
    sizes = [(7, 3), (2, 3)] if product == "dense" else [(pattern.nnz,), (5, 2)]
    inputs = [torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in (*sizes, shape)]

    def function(lhs, rhs, bias):
        if product == "dense":
            return linear.linear(lhs, rhs, bias.clone()) ** 2
        return spmm(pattern, lhs, rhs, product, bias) ** 2

    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", reference.HALF_DTYPES, ids=get_test_id)
def test_emulated_half_linear_rounds_once_forward_and_backward(dtype, monkeypatch):
    monkeypatch.setattr(linear, "_lacks_native_matmul", lambda _: True)
    monkeypatch.setattr(linear, "UPCAST_BYTES_PER_CHUNK", 0)
    inputs = [draw_exact(shape, dtype, "cpu").requires_grad_() for shape in [(2, 350, 9), (5, 9), (2, 350, 5)]]
    x, weight, bias = double_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out, expected, grad = linear.linear(*inputs), x @ weight.t() + bias, draw_exact((2, 350, 5), dtype, "cpu")
    results = [out, *torch.autograd.grad(out, inputs, grad)]
    for pair in zip(results, [expected, *torch.autograd.grad(expected, double_inputs, grad.double())], strict=True):
        assert_rounded_once(*pair)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("width", [(), (1,), (40,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64], ids=get_test_id)
def test_alpha_and_beta_apply_before_rounding_with_and_without_fast_path(backend, dtype, width, requires_grad):
    adj = create_edge_case_pattern(backend)
    x, bias = (draw_exact((size, *width), dtype, backend) for size in reversed(adj.sparse_sizes()))
    product = reference.spmm(adj, None, x.view(len(x), -1)).view(bias.shape)
    x.requires_grad_(requires_grad and dtype != torch.int64)
    for alpha in range(-2, 3):
        out = spmm(adj.storage.pattern, None, x, "sum", bias, (alpha, 3))
        assert out.dtype == dtype
        assert_rounded_once(out, alpha * product + 3 * reference.to_double(bias))
    assert [path.requires_grad for path in adj.storage.pattern.fast_paths] == [x.requires_grad]
