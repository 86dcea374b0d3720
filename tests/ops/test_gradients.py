"""First and second derivatives of SpMM and SDDMM."""

import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from gnnsparse import SparseTensor, sddmm
from reference import REDUCTIONS, create_edge_case_pattern, create_small_matrix, get_test_id


def create_leaf(*shape, dtype=torch.float64, device):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("reduce", "dtype"),
    [
        *((reduce, torch.float64) for reduce in REDUCTIONS),
        ("sum", torch.complex128),
        ("mean", torch.complex128),
    ],
    ids=get_test_id,
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_spmm_passes_gradcheck_to_second_order(device, reduce, dtype, batch):
    adj = create_edge_case_pattern(device, row_count=7, column_count=5, long_row_length=4)
    inputs = create_leaf(adj.nnz(), dtype=dtype, device=device), create_leaf(*batch, 5, 2, dtype=dtype, device=device)

    def multiply(value, x):
        return adj.set_value(value).matmul(x, reduce)

    assert gradcheck(multiply, inputs, check_forward_ad=True)
    assert gradgradcheck(multiply, inputs)
    assert gradgradcheck(lambda x: multiply(None, x) ** 2, inputs[1:])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=get_test_id)
def test_sddmm_passes_gradcheck_to_second_order(device, dtype):
    adj = create_edge_case_pattern(device, row_count=7, column_count=5, long_row_length=4)
    inputs = create_leaf(7, 2, dtype=dtype, device=device), create_leaf(5, 2, dtype=dtype, device=device)

    def compute_sddmm(left, right):
        return sddmm(adj, left, right).storage.value()

    assert gradcheck(compute_sddmm, inputs, check_forward_ad=True)
    assert gradgradcheck(compute_sddmm, inputs)


def test_hessian_of_squared_spmm(device):
    adj = create_small_matrix(device)
    hessian = torch.autograd.functional.hessian(lambda x: ((adj @ x) ** 2).sum(), torch.ones(2, device=device))
    assert hessian.tolist() == [[2, 4], [4, 26]]


def test_max_with_an_empty_row_does_not_modify_the_incoming_gradient(device):
    adj = SparseTensor.from_dense(torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 1]], device=device), has_value=False)
    x = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    (adj.matmul(x, "max") + x).backward(torch.tensor([1.0, 10.0, 100.0], device=device))
    assert x.grad.tolist() == [1, 11, 200]


def test_infinite_gradient_reaches_only_the_argmax(backend):
    value = torch.ones(3, device=backend, requires_grad=True)
    x = torch.tensor([5.0, 1.0], device=backend, requires_grad=True)
    create_small_matrix(backend).set_value(value).matmul(x, "max").backward(
        torch.tensor([torch.inf, 1], device=backend)
    )
    assert x.grad.tolist() == [torch.inf, 1]
    assert value.grad.tolist() == [torch.inf, 0, 1]


def test_spmm_tracks_a_parameter_with_unsorted_indices(device):
    row, col = torch.tensor([[1, 0, 0], [1, 1, 0]], device=device)
    weight = torch.nn.Parameter(torch.tensor([3.0, 2.0, 1.0], device=device))
    adj = SparseTensor(row=row, col=col, value=weight)
    transposed, x = adj.t(), torch.tensor([1.0, 10.0], device=device)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (adj @ x).sum().backward()
        optimizer.step()
    assert weight.tolist() == [-7, -8, 0]
    assert (adj @ x).tolist() == [-80, -70]
    assert (transposed @ x).tolist() == [0, -78]


def test_values_are_read_on_every_forward_and_backward_call(device):
    adj, x = create_small_matrix(device), torch.ones(2, device=device, requires_grad=True)
    for factor in (1, 2, 4, 8):
        out = adj @ x
        assert out.tolist() == [3 * factor, 3 * factor]
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [factor, 5 * factor]
        adj.storage.value().data *= 2


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_pattern_first_used_in_inference_mode_supports_gradients(device, reduce):
    row, col = torch.tensor([[1, 0, 0], [1, 1, 0]], device=device)
    value, x = create_leaf(3, device=device), create_leaf(2, 2, device=device)
    with torch.inference_mode():
        adj = SparseTensor(row=row, col=col)
        for _ in range(4):
            adj.t().matmul(adj.matmul(x, reduce), reduce)
    assert gradgradcheck(lambda value, x: adj.set_value(value).t().matmul(x, reduce), (value, x))


def test_value_gradient_memory_is_linear_in_nnz(device):
    node_count = 1_000_000  # a dense gradient would take 4 TB
    index, value = torch.arange(node_count, device=device), torch.ones(node_count, device=device, requires_grad=True)
    (SparseTensor(row=index, col=index, value=value) @ torch.ones(node_count, 2, device=device)).sum().backward()
    assert torch.equal(value.grad, torch.full_like(value, 2))


def test_features_are_not_saved_when_values_need_no_gradient():
    x = torch.ones(2, 3, requires_grad=True) * 2
    out, features = create_small_matrix("cpu") @ x, weakref.ref(x)
    del x
    assert out.requires_grad
    assert features() is None
