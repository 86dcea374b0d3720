import pytest
import torch

import gnnsparse
import reference
from gnnsparse.ops.heads import spmm_per_head
from gnnsparse.ops.sddmm import sddmm
from gnnsparse.ops.spmm import spmm_transposed
from reference import assert_rounded_once, create_edge_case_pattern, draw_exact, get_test_id


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
def test_spmm_per_head_uses_separate_values(device, dtype, reduce):
    adj = create_edge_case_pattern(device)
    value, x = draw_exact((adj.nnz(), 3), torch.float32, device), draw_exact((adj.size(1), 3, 5), dtype, device)
    expected = torch.stack([reference.spmm(adj, value[:, head], x[:, head], reduce) for head in range(3)], dim=1)
    assert_rounded_once(spmm_per_head(adj.storage.pattern, value, x, reduce), expected)


def test_sddmm_computes_one_value_per_head(device):
    adj = create_edge_case_pattern(device)
    left, right = (draw_exact((size, 3, 5), torch.float32, device) for size in adj.sparse_sizes())
    expected = torch.stack([reference.sddmm(adj, left[:, head], right[:, head]) for head in range(3)], dim=1)
    assert_rounded_once(sddmm(adj.storage.pattern, left, right), expected)


@pytest.mark.parametrize("head_count", [0, 2])
def test_per_head_products_pass_gradgradcheck(device, head_count):
    pattern = create_edge_case_pattern(device, row_count=7, column_count=5, long_row_length=6).storage.pattern
    inputs = [
        torch.randn(size, head_count, 2, dtype=torch.float64, device=device, requires_grad=True) for size in (7, 5)
    ]

    def attend(query, key):
        return spmm_per_head(pattern, sddmm(pattern, query, key), key)

    assert attend(*inputs).shape == (7, head_count, 2)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


@pytest.mark.parametrize(("value_shape", "shape"), [((3, 2), (2, 3, 4)), ((3,), (2, 1, 4)), ((3, 2), (2, 2))])
def test_spmm_per_head_rejects_mismatched_shapes(device, value_shape, shape):
    pattern = reference.create_small_matrix(device).storage.pattern
    with pytest.raises(ValueError, match=r"needs values of shape \(3, heads\)"):
        spmm_per_head(pattern, torch.ones(value_shape, device=device), torch.ones(shape, device=device))


def test_spmm_transposed_equals_spmm_of_the_transpose(device):
    adj = create_edge_case_pattern(device)
    value = draw_exact((adj.nnz(),), torch.float32, device).requires_grad_()
    x = draw_exact((2, adj.size(0), 3), torch.float32, device).requires_grad_()
    outputs = spmm_transposed(adj.storage.pattern, value, x), gnnsparse.matmul(adj.set_value(value).t(), x)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), (value, x))) for out in outputs))
