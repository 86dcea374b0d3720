import pytest
import torch

import reference
from gnnsparse import SparseTensor, sddmm
from reference import FLOAT_DTYPES, assert_rounded_once, create_edge_case_pattern, create_small_matrix, get_test_id


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
def test_random_operands_are_within_one_rounding(backend, dtype):
    adj = create_edge_case_pattern(backend)
    left, right = (torch.randn(602, size, device=backend).to(dtype).t() for size in adj.sparse_sizes())
    out = sddmm(adj, left, right).storage.value()
    assert_rounded_once(out, reference.sddmm(adj, left, right), reference.sddmm(adj, left.abs(), right.abs()))


def test_sddmm_equals_spmm_value_gradient_and_ignores_values(device):
    adj = create_edge_case_pattern(device)
    value = torch.randn(adj.nnz(), device=device, requires_grad=True)
    grad, x = (torch.randn(size, 9, device=device) for size in adj.sparse_sizes())
    (adj.set_value(value) @ x).backward(grad)
    result = sddmm(adj.set_value(value), grad, x)
    assert torch.equal(result.storage.value(), value.grad)
    assert result.storage.pattern is adj.storage.pattern


def test_dtypes_promote_and_follow_autocast(device):
    adj, x = create_small_matrix(device), torch.ones(2, 3, device=device)
    assert sddmm(adj, x.half(), x.double()).dtype() == torch.float64
    assert sddmm(adj, x.int(), x.bfloat16()).dtype() == torch.bfloat16
    with torch.autocast(device, torch.bfloat16):
        assert sddmm(adj, x, x).dtype() == torch.bfloat16


def test_zero_width_or_zero_nnz_gives_zeros(device):
    x = torch.ones(2, 0, device=device)
    assert sddmm(create_small_matrix(device), x, x).storage.value().tolist() == [0, 0, 0]
    x = torch.ones(2, 3, device=device, requires_grad=True)
    sddmm(SparseTensor.from_dense(x.new_zeros(2, 2)), x, x).storage.value().sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("shapes", [((2, 3), (2, 4)), ((3, 3), (2, 3)), ((2, 3), (3, 3)), ((2,), (2,))])
def test_wrong_shapes_are_rejected(shapes):
    with pytest.raises(ValueError, match=r"must have shapes \(2, features\) and \(2, features\).*; got"):
        sddmm(create_small_matrix("cpu"), *map(torch.ones, shapes))
