"""torch.export and other tracers match eager mode, or raise."""

import io

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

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


def save_and_load(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("graph_format", ["edge_index", "SparseTensor"])
def test_exported_network_accepts_another_graph(device, graph_format, strict):
    network = Network().to(device, torch.float64)

    def create_arguments():
        index, value, x = (tensor.detach() for tensor in create_operands(device))
        return (x, index, value) if graph_format == "edge_index" else (x, create_adjacency(index, value))

    loaded, other_arguments = (
        save_and_load(torch.export.export(network, create_arguments(), strict=strict)),
        create_arguments(),
    )
    x = other_arguments[0].requires_grad_()
    assert_close(append_gradients(loaded(*other_arguments), x), append_gradients(network(*other_arguments), x))


def test_exported_network_accepts_dynamic_graph_sizes(device):
    network, auto = Network().to(device), torch.export.Dim.AUTO
    example = torch.randn(NODE_COUNT, 4, device=device), create_adjacency(create_edge_index(device))
    program = torch.export.export(network, example, dynamic_shapes=({0: auto}, [{0: auto}] * 3))
    other_arguments = torch.randn(20, 4, device=device), create_adjacency(create_edge_index(device, 20, 77), None, 20)
    assert_close(program.module()(*other_arguments), network(*other_arguments))


def test_exported_program_embeds_a_matrix_attribute(device):
    index, value, x = (tensor.detach() for tensor in create_operands(device))

    class Propagate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.adj = create_adjacency(index, value)

        def forward(self, x):
            return self.adj @ x

    loaded = save_and_load(torch.export.export(Propagate(), (x,)))
    assert_close(loaded(2 * x), create_dense(index, value) @ (2 * x))
    assert_close(func.jvp(loaded, (x,), (x,))[1], create_dense(index, value) @ x)


@pytest.mark.parametrize("row_count", [NODE_COUNT, 3], ids=["all rows", "row range"])
def test_matrix_attribute_is_usable_after_export(device, row_count):
    index, value, x = (tensor.detach() for tensor in create_operands(device))

    class Propagate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            adj = create_adjacency(index, value)
            self.adj = adj if row_count == NODE_COUNT else adj.narrow(0, 0, row_count)

        def forward(self, x):
            return self.adj @ x

    module, expected = Propagate(), create_dense(index, value)[:row_count] @ x
    assert_close(torch.export.export(module, (x,)).module()(x), expected)
    assert_close(module(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [lambda f, x: make_fx(f)(x), lambda f, x: lambda tangent: func.jvp(f, (x,), (tangent,))[1]],
    ids=["fx", "func"],
)
def test_fast_path_does_not_bypass_a_tracer(device, record):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    adj = create_adjacency(index, value)
    for _ in range(4):
        adj @ x
    assert_close(record(lambda x: adj @ x, x)(3 * x), adj @ (3 * x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_jit_trace_is_rejected_even_with_a_cached_launch(device):
    adj, x = create_adjacency(create_edge_index(device)), torch.randn(NODE_COUNT, 4, device=device)
    for _ in range(4):
        adj @ x

    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(lambda x: adj @ x, x)


def test_export_rejects_matrix_construction(device):
    class Build(torch.nn.Module):
        def forward(self, index, x):
            return create_adjacency(index) @ x

    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        torch.export.export(Build(), (create_edge_index(device), torch.ones(NODE_COUNT, 1, device=device)))
