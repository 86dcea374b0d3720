"""Cached launches and cached values give the same results and errors as a first call."""

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor, sddmm
from gnnsparse.nn import GCNConv
from reference import create_edge_case_pattern, create_small_matrix


@pytest.fixture
def cached_product(device):
    adj, x = create_small_matrix(device), torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    for _ in range(4):
        adj @ x
    assert adj.storage.pattern.fast_paths
    return adj, x


def test_fast_path_detects_operand_changes(cached_product):
    adj, x = cached_product
    dense = adj.to_dense()
    for other in (
        2 * x,
        x.t(),
        x.double(),
        x[:, :1],
        torch._neg_view(x),
        torch.cat([x[0, :1], x.flatten()])[1:].view(2, 2),
    ):
        assert torch.equal(adj @ other, dense.to(other.dtype) @ other)
    assert torch.equal(adj.set_value(None) @ x, dense.sign() @ x)
    assert torch.equal(adj.to(torch.float16) @ x, dense @ x)
    assert adj.matmul(x, "max").tolist() == [[6, 8], [9, 12]]
    with torch.autocast(x.device.type, torch.bfloat16):
        assert (adj @ x).dtype == torch.bfloat16
    assert (adj @ x.requires_grad_()).requires_grad


def test_fast_path_rejects_invalid_operands(cached_product):
    adj, x = cached_product
    for invalid in (x.repeat(2, 1), x.to("meta"), x[None].to_sparse_csr()):
        with pytest.raises((ValueError, TypeError)):
            adj @ invalid
    adj.storage.value().data = x[0]
    with pytest.raises(ValueError, match="value must have shape"):
        adj @ x


def test_tensors_without_memory_never_reach_a_kernel(cached_product):
    adj, x = cached_product
    assert not (adj @ torch._efficientzerotensor(x.shape, device=x.device)).any()
    assert torch.equal(torch.func.functionalize(adj.matmul)(x), adj @ x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="without memory"):
        adj @ x


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_optimized_matrix_owns_its_values_and_gives_equal_results(device, reduce):
    adj = create_edge_case_pattern(device)
    adj = adj.set_value(torch.randn(adj.nnz(), device=device))
    x = torch.randn(adj.size(1), 5, device=device, requires_grad=True)

    def compute_results(matrix):
        out = matrix.matmul(x, reduce)
        return out, *torch.autograd.grad(out, x, out)

    expected, optimized = compute_results(adj), adj.optimize()
    for _ in range(2):
        assert_close(compute_results(optimized), expected, rtol=0, atol=0)
        adj.storage.value().zero_()
        optimized.storage.value().zero_()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
def test_gcn_is_equal_on_an_optimized_matrix(device, symmetric, weighted):
    dense = torch.rand(9, 9, device=device) * (torch.rand(9, 9, device=device) < 0.3)
    dense = dense + 2 * dense.t() if symmetric else dense
    conv, x = GCNConv(3, 4).to(device), torch.randn(9, 3, device=device, requires_grad=True)
    learned = SparseTensor.from_dense((dense if weighted else dense.sign()).requires_grad_())
    optimized = SparseTensor.from_dense(dense.detach(), has_value=weighted).optimize()
    outputs = [conv(x, adj) for adj in (learned, optimized, optimized)]
    results = [(out, *torch.autograd.grad(out, x, out)) for out in outputs]
    assert_close(results[1:], results[:1] * 2)


def test_optimized_matrix_shares_a_parameter(device):
    value = torch.nn.Parameter(torch.ones(3, device=device))
    adj = create_small_matrix(device).set_value(value).optimize()
    value.data *= 2
    (adj @ torch.ones(2, device=device)).square().sum().backward()
    assert value.grad.tolist() == [8, 8, 4]


def test_sddmm_fast_path_detects_operand_changes(cached_product):
    adj, x = cached_product
    for left, right in [(x, x), (x, x), (2 * x, x), (x.t(), x), (x, x.double()), (x[:, :1], x[:, 1:])]:
        assert torch.equal(sddmm(adj, left, right).to_dense(), (left.to(right) @ right.t()).triu())
    assert len(adj.storage.pattern.fast_paths) == 2
    assert sddmm(adj, x.requires_grad_(), x).requires_grad()
