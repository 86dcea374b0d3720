"""The transforms of torch.func match their results on dense matrices."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import gnnsparse
from gnnsparse.nn import GCNConv
from small_network import (
    NODE_COUNT,
    Network,
    append_gradients,
    create_adjacency,
    create_dense,
    create_edge_index,
    create_operands,
)

pytestmark = pytest.mark.filterwarnings("error:.*Dynamo")


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda *inputs: f(*inputs).square().sum(), (0, 1)),
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1)),
    "jvp": lambda f: lambda *inputs: func.jvp(f, inputs, tuple(tensor.cos() for tensor in inputs)),
    "hessian": lambda f: func.hessian(lambda *inputs: f(*inputs).square().sum(), (0, 1)),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(lambda *inputs: f(*inputs).square().sum(), 0), 1),
    "vmap of features": lambda f: lambda value, x: func.vmap(f, (None, 2))(value, torch.stack([x, -x], dim=2)),
    "vmap of values": lambda f: lambda value, x: func.vmap(f, (0, None))(torch.stack([value, value.cos()]), x),
}


def compute_dense_gcn(matrix, x):
    looped = matrix + torch.diag((matrix.detach().diagonal() == 0).to(x.dtype))
    scale = looped.sum(1).rsqrt()
    return scale[:, None] * looped * scale @ x


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("operation", ["sum", "max", "dense", "transposed", "sddmm", "sparse", "gcn"])
def test_transform_matches_dense_result(device, operation, transform):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    index, value, x = index[:, :12], value[:12], x[:, :2]
    conv = GCNConv(2, 2, bias=False).to(device, x.dtype).requires_grad_(False)

    def compute_dense_max(value, x):
        is_in_row = index[1] == torch.arange(NODE_COUNT, device=device)[:, None]
        terms = (value[:, None] * x[index[0]]).where(is_in_row[..., None], -9)
        return terms.max(1).values.where(terms.amax(1) > -9, 0)

    sparse_function, dense_function = {
        "sum": (lambda v, x: create_adjacency(index, v) @ x, lambda v, x: create_dense(index, v) @ x),
        "max": (lambda v, x: create_adjacency(index, v).matmul(x, "max"), compute_dense_max),
        "dense": (lambda v, x: create_adjacency(index, v).to_dense() @ x, lambda v, x: create_dense(index, v) @ x),
        "transposed": (lambda v, x: create_adjacency(index, v).t() @ x, lambda v, x: create_dense(index, v).t() @ x),
        "sddmm": (
            lambda v, x: gnnsparse.sddmm(create_adjacency(index), x * v[0], x) @ x,
            lambda v, x: create_dense(index, torch.ones_like(value)) * (x * v[0] @ x.t()) @ x,
        ),
        "sparse": (
            lambda v, x: create_adjacency(index, v) @ create_adjacency(index, v) @ x,
            lambda v, x: create_dense(index, v) @ create_dense(index, v) @ x,
        ),
        "gcn": (
            lambda v, x: conv(x, index, v),
            lambda v, x: compute_dense_gcn(create_dense(index, v), x) @ conv.lin.weight.t(),
        ),
    }[operation]
    assert_close(TRANSFORMS[transform](sparse_function)(value, x), TRANSFORMS[transform](dense_function)(value, x))


def test_caches_filled_under_a_transform_are_valid_outside_it(device):
    index, _, x = create_operands(device)
    network, adj = Network().to(device, x.dtype), create_adjacency(index)
    for graph in (adj, index):
        actual = func.grad(lambda x, graph: network(x, graph).square().sum())(x, graph)
        assert_close(actual, append_gradients(network(x, graph), x)[1])


@pytest.mark.parametrize("transform", ["jvp", "hessian", "vmap of values"])
def test_optimize_under_a_transform_preserves_derivatives(device, transform):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    conv, transformed = GCNConv(4, 1).to(device, x.dtype), TRANSFORMS[transform]
    actual = transformed(lambda v, x: conv(x, create_adjacency(index, v.abs()).optimize()))(value, x)
    assert_close(actual, transformed(lambda v, x: conv(x, index, v.abs()))(value, x))


def test_vectorized_jacobian_error_recommends_jacrev(device):
    index, _, x = create_operands(device)
    with pytest.raises(RuntimeError, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(create_adjacency(index).matmul, x, vectorize=True)


def test_per_sample_gradients_match_autograd(device):
    index, _, x = create_operands(device)
    network, samples = Network().to(device, x.dtype), torch.stack([x, x.cos()]).detach()
    parameters = dict(network.named_parameters())
    gradient = func.grad(lambda weights, x: func.functional_call(network, weights, (x, index)).square().sum())
    actual = func.vmap(gradient, (None, 0))(parameters, samples)
    expected = append_gradients(network(samples[1], index), list(parameters.values()))[1:]
    assert_close([grad[1] for grad in actual.values()], list(expected))


def test_compiled_jvp_matches_dense_result(device):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    adj, transform = create_adjacency(index, value), TRANSFORMS["jvp"]
    actual = torch.compile(transform(adj.matmul), backend="aot_eager")(x)
    assert_close(actual, transform(create_dense(index, value).matmul)(x))


def test_vmap_over_indices_is_rejected(device):
    with pytest.raises(RuntimeError, match="cannot transform the indices"):
        func.vmap(lambda index: create_adjacency(index).to_dense())(torch.stack([create_edge_index(device)] * 2))
