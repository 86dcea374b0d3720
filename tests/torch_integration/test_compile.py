"""torch.compile matches eager mode."""

import pytest
import torch
from torch.testing import assert_close

import gnnsparse
from gnnsparse import matmul
from gnnsparse.nn import GCNConv, gcn_norm
from gnnsparse.ops.sddmm import sddmm
from gnnsparse.ops.spmm import spmm
from reference import REDUCTIONS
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


def assert_compiles_to_one_graph(function, arguments, inputs, backend="aot_eager", **tolerances):
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    results = [append_gradients(variant(*arguments), inputs) for variant in (compiled, compiled, function)]
    assert_close(results[:2], results[2:] * 2, **tolerances)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_spmm_compiles_to_one_graph(device, reduce):
    index, value, x = create_operands(device)
    assert_compiles_to_one_graph(lambda adj, x: matmul(adj, x, reduce), (create_adjacency(index, value), x), (value, x))


def test_compiled_matmul_operator_keeps_operand_order(device):
    index, value, x = create_operands(device)
    square = torch.cat([x, x, x[:, :1]], dim=1).detach()
    compiled = torch.compile(lambda adj, x: adj @ x, backend="aot_eager")
    assert_close(compiled(create_adjacency(index, value), square), create_dense(index, value) @ square)


def test_sddmm_followed_by_spmm_compiles_to_one_graph(device):
    index, _, x = create_operands(device)

    def attend(adj, x):
        scores = gnnsparse.sddmm(adj, x, x).storage.value().sigmoid()
        return adj.set_value(scores).matmul(torch.stack([x, 2 * x]))

    assert_compiles_to_one_graph(attend, (create_adjacency(index), x), (x,))


@pytest.mark.parametrize("masked", [False, True])
def test_spspmm_compiles_to_one_graph_and_returns_a_usable_matrix(device, masked):
    index, value, x = create_operands(device)
    adj = create_adjacency(index, value)

    def compute_square(adj):
        return matmul(adj, adj, mask=adj if masked else None)

    results = [
        variant(adj) for variant in (torch.compile(compute_square, fullgraph=True, backend="aot_eager"), compute_square)
    ]
    assert_close(*((*out.coo(), *append_gradients(out.t() @ x, (value, x))) for out in results))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("graph_format", ["edge_index", "SparseTensor"])
def test_layers_compile_to_one_graph(device, graph_format, weighted):
    index, value, x = create_operands(device)
    network, weight = Network().to(device, x.dtype), value if weighted else None
    arguments = (x, index, weight) if graph_format == "edge_index" else (x, create_adjacency(index, weight))
    assert_compiles_to_one_graph(network, arguments, [x, *network.parameters(), *[value] * weighted])


def test_inductor_trains_under_autocast_with_a_mutated_edge_index(device):
    index, value, x = create_operands(device, torch.float32)
    network = Network().to(device)
    compiled, inputs = torch.compile(network, fullgraph=True), [x, value, *network.parameters()]
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            actual, expected = compiled(x, index, value), network(x, index, value)
        assert_close(append_gradients(actual, inputs), append_gradients(expected, inputs), atol=0.1, rtol=0.05)
        index.copy_(create_edge_index(device))


@pytest.mark.cuda
def test_reduce_overhead_mode_uses_a_new_matrix_of_the_same_size():
    compiled, x = (
        torch.compile(lambda adj, x: matmul(adj, x + 1) * 2, mode="reduce-overhead"),
        create_operands("cuda")[2],
    )
    for _ in range(5):
        adj = create_adjacency(create_edge_index("cuda"))
        assert_close(compiled(adj, x.detach()), adj @ (x + 1) * 2)


def test_graphs_of_different_sizes_share_one_compilation(device):
    conv = GCNConv(4, 3).to(device)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, adj, index: conv(x, adj) + conv(x, index), fullgraph=True, backend=counter)
    for node_count in range(NODE_COUNT, NODE_COUNT + 5):
        index, x = create_edge_index(device, node_count, 3 * node_count), torch.randn(node_count, 4, device=device)
        assert_close(compiled(x, create_adjacency(index, None, node_count), index), 2 * conv(x, index))
    assert counter.frame_count == 2  # once with static sizes, and once with dynamic sizes


def test_compiled_spmm_uses_the_pattern_caches(device):
    index, _, x = create_operands(device)
    adj, compiled = create_adjacency(index), torch.compile(matmul, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        compiled(adj, x.detach())
    assert adj.storage.pattern.planner.is_reused


def test_matrix_construction_is_correct_across_a_graph_break(device):
    index, value, x = create_operands(device)

    def function(index, value, x):
        return gcn_norm(create_adjacency(index, value).t()) @ x

    results = [variant(index, value, x) for variant in (torch.compile(function, backend="aot_eager"), function)]
    assert_close(*(append_gradients(out, (value, x)) for out in results))


def test_kernels_are_not_compiled_below_a_skipped_frame(device):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    frames = []

    @torch.compiler.disable(recursive=False)
    def run_skipped():
        adj = create_adjacency(index, value)
        return [adj.t() @ x for _ in range(5)][-1]

    def record_stack_traces(graph, _):
        frames.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph

    assert_close(
        torch.compile(lambda: run_skipped() + 1, backend=record_stack_traces)(), create_dense(index, value).t() @ x + 1
    )
    assert frames and not any("gnnsparse/kernels" in frame for frame in frames)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("product", [spmm, sddmm])
def test_kernels_are_not_compiled_when_the_product_frame_itself_is_skipped(device, product, requires_grad):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    arguments = (
        create_adjacency(index).storage.pattern,
        value if product is spmm else x,
        x.requires_grad_(requires_grad),
    )
    skipped_product, frames = torch.compiler.disable(product, recursive=False), []

    def record_stack_traces(graph, _):
        frames.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(lambda: skipped_product(*arguments) + 1, backend=record_stack_traces)
    for _ in range(4):  # the eager calls create a fast path
        assert_close(compiled(), product(*arguments) + 1)
    assert frames and not any("gnnsparse/kernels" in frame for frame in frames)


def test_elementwise_operations_with_shared_code_compile_separately(device):
    index, value, x = (tensor.detach() for tensor in create_operands(device))

    def function(adj, column):
        results = adj * column, adj + column, adj.clone().mul_(column), adj.clone().add_(column), adj.sin(), adj.abs()
        return [matrix @ column for matrix in results]

    arguments = create_adjacency(index, value), x[:, :1]
    assert_close(torch.compile(function, backend="eager")(*arguments), function(*arguments))


def test_compiled_matmul_accepts_a_torch_csr_operand(device):
    index, value, x = (tensor.detach() for tensor in create_operands(device))
    native = create_adjacency(index, value).to_torch_sparse_csr_tensor()
    assert_close(torch.compile(lambda t, x: matmul(t, x), backend="eager")(native, x), create_dense(index, value) @ x)


def test_compiled_layer_reports_invalid_input(device):
    index, value, x = create_operands(device)
    compiled = torch.compile(GCNConv(4, 3).to(device, x.dtype), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="negative degree"):
        compiled(x, index, -value)
    with pytest.raises(ValueError, match=f"holds the index {NODE_COUNT}"):
        compiled(x, index + 1, value)
