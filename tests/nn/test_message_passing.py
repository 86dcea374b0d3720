import copy
import gc
import importlib
import pickle
import runpy
import weakref

import pytest
import torch
from torch.nn import Linear
from torch.testing import assert_close

from gnnsparse import SparseTensor
from gnnsparse.nn import MessagePassing
from gnnsparse.nn.utils import softmax
from gnnsparse.scatter import scatter_index
from pyg_reference import torch_geometric

NODE_COUNT, EDGES = 11, 40
all_graph_forms = pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])


@pytest.fixture(autouse=True, params=["kernels", "torch"])
def sum_algorithm(request, monkeypatch):
    """On a CPU, graphs this small use torch's index_add unless the thresholds are lowered."""
    if request.param == "kernels":
        monkeypatch.setattr("gnnsparse.scatter.algorithms.MAX_INDEX_ADD_ELEMENTS", -1)
        monkeypatch.setattr("gnnsparse.scatter.algorithms.MAX_NARROW_INDEX_ADD_ELEMENTS", -1)


def create_random_edges(device, sources=NODE_COUNT, targets=NODE_COUNT):
    """Shuffled and distinct, so that no maximum is tied. Nothing reaches the last node."""
    keys = torch.randperm(sources * (targets - 1))[:EDGES].to(device)
    return torch.stack([keys % sources, keys // sources])


def create_leaf(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def create_adjacency(edges, value=None, size=(NODE_COUNT, NODE_COUNT)):
    return SparseTensor.from_edge_index(edges, value, size).t()


def append_gradients(out, inputs):
    return out, *torch.autograd.grad(out.sin().sum(), inputs, allow_unused=True)


class BasicConv(MessagePassing):
    def forward(self, x, graph, size=None):
        return self.propagate(graph, size, x=x)


class Attention(BasicConv):
    def __init__(self, **options):
        super().__init__(**options)
        self.lin = Linear(4, 4)

    def message(self, x_i, x_j, index, ptr, size_i):
        return softmax(self.lin(x_i * x_j), index, ptr, size_i, self.node_dim) * x_j


@pytest.fixture
def pyg_layer(monkeypatch):
    """A PyG layer, and the same source with only its imports of MessagePassing and softmax changed."""
    pyg = torch_geometric

    def build(name, arguments, options):
        reference = getattr(pyg.nn, name)(*copy.deepcopy(arguments), **copy.deepcopy(options))
        with monkeypatch.context() as patch:
            patch.setattr(pyg.nn.conv, "MessagePassing", MessagePassing)
            patch.setattr(pyg.utils, "softmax", softmax)
            names = runpy.run_path(importlib.import_module(type(reference).__module__).__file__)
        layer = names[name](*copy.deepcopy(arguments), **copy.deepcopy(options))
        assert isinstance(layer, MessagePassing)
        layer.load_state_dict(reference.state_dict())
        return layer, reference

    return build


@pytest.mark.parametrize(
    ("name", "arguments", "options", "edge_shape", "is_bipartite"),
    [
        ("GCNConv", (4, 3), {}, None, False),
        ("GCNConv", (4, 3), {"flow": "target_to_source"}, None, False),
        ("GraphConv", (4, 3), {"aggr": "min"}, (), True),
        ("SAGEConv", (4, 3), {}, None, True),
        ("EdgeConv", (Linear(8, 3),), {}, None, True),
        ("GINEConv", (Linear(4, 3),), {"aggr": "mul"}, (4,), True),
        ("NNConv", (4, 3, Linear(2, 12)), {"aggr": "mean"}, (2,), True),
        ("CGConv", (4,), {"dim": 2}, (2,), False),
        ("GATConv", (4, 3), {"heads": 2, "edge_dim": 2}, (2,), True),
        ("GATv2Conv", (4, 3), {"heads": 2}, None, False),
        ("TransformerConv", (4, 3), {"heads": 2, "edge_dim": 2}, (2,), True),
        ("AGNNConv", (), {}, None, False),
        ("ResGatedGraphConv", (4, 3), {}, None, True),
        ("SimpleConv", (), {"aggr": ["sum", "max"]}, (), False),
        ("EGConv", (4, 8), {"aggregators": ["symnorm", "std"]}, None, False),
        ("GENConv", (4, 4), {"aggr": "max", "norm": "layer"}, (4,), False),
        ("PNAConv", (4, 3, ["mean", "std"], ["amplification"], torch.tensor([1, 3, 2])), {}, None, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pygs_layers_run_with_their_import_changed(
    device, pyg_layer, name, arguments, options, edge_shape, is_bipartite
):
    layers = [layer.to(device, torch.float64) for layer in pyg_layer(name, arguments, options)]
    edges = create_random_edges(device, NODE_COUNT, 7 if is_bipartite else NODE_COUNT)
    features = [create_leaf(NODE_COUNT, 4, device=device), *[create_leaf(7, 4, device=device)] * is_bipartite]
    on_edges = [] if edge_shape is None else [create_leaf(EDGES, *edge_shape, device=device)]
    x = tuple(features) if is_bipartite else features[0]
    results = [
        append_gradients(layer(x, edges, *on_edges), [*features, *on_edges, *layer.parameters()]) for layer in layers
    ]
    assert_close(*results)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_special_arguments_equal_pyg(flow):
    pyg = torch_geometric.nn

    def record_arguments(base):
        seen = []

        class Layer(base):
            def message(self, x_j, x_i, edge_index, edge_index_i, edge_index_j, index, ptr, size_i, size_j):
                seen.extend([x_j, x_i, edge_index, edge_index_i, edge_index_j, index, ptr, size_i, size_j])
                return x_j

            def update(self, inputs, size, dim_size, adj_t, scale):
                seen.extend([list(size), dim_size, adj_t])
                return inputs * scale

        return Layer(flow=flow).propagate(edges, x=x, scale=2), seen

    edges, x = create_random_edges("cpu", NODE_COUNT, 7), (torch.randn(NODE_COUNT, 2), torch.randn(7, 2))
    assert_close(record_arguments(MessagePassing), record_arguments(pyg.MessagePassing))


def test_sparse_tensor_gives_its_values_and_pointers(device):
    class Weighted(BasicConv):
        def message(self, x_j, edge_weight, edge_index, adj_t, index, ptr, edge_index_j):
            assert edge_index is None
            assert_close((ptr, edge_index_j, index), (*adj_t.csr()[:2], adj_t.storage.row()))
            index.zero_(), ptr.zero_(), edge_index_j.zero_()  # The layer receives copies.
            return edge_weight[:, None] * x_j

    value, x = create_leaf(EDGES, device=device), create_leaf(NODE_COUNT, 3, device=device)
    adj = create_adjacency(create_random_edges(device, NODE_COUNT, 7), value, (NODE_COUNT, 7))
    for _ in range(2):
        assert_close(append_gradients(Weighted()(x, adj), [x, value]), append_gradients(adj.to_dense() @ x, [x, value]))


def test_message_and_aggregate_is_used_only_for_a_sparse_tensor(device):
    class Fused(BasicConv):
        def message_and_aggregate(self, adj_t, x):
            return -adj_t.matmul(x, self.aggr)

        def update(self, inputs, x, factor=1):
            return inputs + factor * x

    edges, x = create_random_edges(device), torch.randn(NODE_COUNT, 3, device=device)
    mean = create_adjacency(edges).matmul(x, "mean")
    assert_close(Fused("mean")(x, create_adjacency(edges)), x - mean)
    assert_close(Fused("mean")(x, edges), x + mean)
    assert_close(Fused(["mean"])(x, create_adjacency(edges)), x + mean)


def test_overridden_aggregate_can_call_super(device):
    class Squares(BasicConv):
        def aggregate(self, inputs, index, ptr, dim_size, x_i):
            return super().aggregate(inputs * x_i, index, ptr, dim_size)

    edges, x = create_random_edges(device), torch.randn(NODE_COUNT, 3, device=device)
    assert_close(Squares()(x, edges), x * (create_adjacency(edges) @ x))


@all_graph_forms
@pytest.mark.parametrize(
    ("shape", "node_dim"), [((NODE_COUNT,), 0), ((2, NODE_COUNT, 3), -2), ((NODE_COUNT, 2, 3), 0)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_nodes_may_lie_along_any_dimension(device, dtype, shape, node_dim, sparse):
    edges, x = create_random_edges(device), torch.randint(9, shape, device=device).to(dtype)
    expected = torch.zeros_like(x).index_add(node_dim, edges[1], x.index_select(node_dim, edges[0]))
    assert_close(BasicConv(node_dim=node_dim)(x, create_adjacency(edges) if sparse else edges), expected)


def test_number_of_targets_comes_from_size_or_else_the_sources(device):
    edges, x = create_random_edges(device, NODE_COUNT, 5), torch.ones(NODE_COUNT, 1, device=device)
    assert BasicConv()((x, None), edges, (None, 8)).shape == (8, 1)
    assert BasicConv()((x, None), edges).shape == (NODE_COUNT, 1)


@all_graph_forms
@pytest.mark.parametrize("nodes", [0, 3])
def test_graph_without_edges(device, nodes, sparse):
    edges, x = create_random_edges(device)[:, :0], create_leaf(nodes, 4, device=device)
    out = Attention().to(x)(x, create_adjacency(edges, size=(nodes, nodes)) if sparse else edges)
    assert_close(append_gradients(out, [x]), (torch.zeros_like(x),) * 2)


@all_graph_forms
def test_long_row_is_summed_in_fp32_in_both_passes(device, sparse):
    edges = torch.zeros(2, 5000, dtype=torch.int64, device=device)
    x = torch.ones(1, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    out = BasicConv()(x, create_adjacency(edges, size=(1, 1)) if sparse else edges)
    assert out.tolist() == torch.autograd.grad(out.sum(), x)[0].tolist() == [[4992, 4992]]


def test_every_call_gives_the_same_bits(device, set_threads):
    edges = (torch.rand(2, 8000, device=device).pow(4) * 500).long()
    x, results = torch.randn(500, 32, device=device, requires_grad=True), []

    class Gated(BasicConv):
        def message(self, x_i, x_j, index):
            return softmax(x_i * x_j, index) * x_j

    for threads, graph in [(1, edges), (2, edges), (2, edges), (2, edges.clone())]:
        set_threads(threads)
        out = Gated()(x, graph)
        results.append((out, *torch.autograd.grad(out, x, x.detach())))
    assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_second_derivatives_and_transforms(device):
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    layer = Attention().to(x)
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edges), x, fast_mode=True)
    assert_close(torch.func.grad(lambda x: layer(x, edges).sin().sum())(x), append_gradients(layer(x, edges), [x])[1])


@all_graph_forms
def test_layer_compiles_without_graph_break(device, sparse):
    torch.compiler.reset()
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    layer, graph = Attention(aggr=["sum", "max"]).to(x), create_adjacency(edges) if sparse else edges
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(*(append_gradients(variant(x, graph), [x, *layer.parameters()]) for variant in (compiled, layer)))


def test_layer_with_graph_break_equals_eager(device):
    class GraphBreakConv(BasicConv):
        def message(self, x_i, x_j):
            torch._dynamo.graph_break()
            return x_i * x_j

    torch.compiler.reset()
    edges, x, layer = (
        create_random_edges(device),
        create_leaf(NODE_COUNT, 4, device=device),
        GraphBreakConv(aggr=["mean", "mul"]),
    )
    assert_close(
        *(append_gradients(variant(x, edges), [x]) for variant in (torch.compile(layer, backend="eager"), layer))
    )


def test_layer_can_be_pickled_and_trains_after_inference_mode(device):
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    layer = Attention(aggr="mean").to(x)
    with torch.inference_mode():
        expected = layer(x, edges)
    out, grad = append_gradients(pickle.loads(pickle.dumps(layer))(x, edges), [x])
    assert_close(out, expected)
    assert grad.any()


def test_pygs_edge_index_class_is_accepted(device):
    edge_index_class = torch_geometric.EdgeIndex
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    layer = Attention().to(x)
    assert_close(layer(x, edge_index_class(edges)), layer(x, edges))


@pytest.mark.parametrize("long_row_length", [0, 3000])
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_propagate_equals_spmm_on_a_medium_graph(device, aggr, long_row_length):
    edges = torch.randint(500, (2, 12_000), device=device)
    edges[:, :long_row_length] = torch.tensor([[3], [7]], device=device)
    x = torch.randn(500, 4, dtype=torch.float64, device=device, requires_grad=True)
    adj, layer = SparseTensor.from_edge_index(edges.flip(0), None, (500, 500)), MessagePassing(aggr)
    outs = layer.propagate(edges, x=x), adj.matmul(x, aggr)
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))
    assert_close(layer.propagate(edges, x=x.detach()), outs[1])


def test_softmax_by_pointers(device):
    src, ptr = create_leaf(2, 5, device=device), torch.tensor([0, 2, 2, 5], device=device)
    assert_close(softmax(src, ptr=ptr, dim=1), torch.cat([src[:, :2].softmax(1), src[:, 2:].softmax(1)], dim=1))


class TestIndexCache:
    def test_index_is_cached_and_freed_with_the_edges(self):
        edges = create_random_edges("cpu")
        grouping = weakref.ref(scatter_index.get_scatter_index("index", edges[1], NODE_COUNT))
        scatter_index.get_scatter_index("index", edges[0], NODE_COUNT)
        assert scatter_index.get_scatter_index("index", edges[1], NODE_COUNT) is grouping()
        del edges
        gc.collect()
        assert grouping() is None

    def test_write_is_seen_by_the_next_call_but_not_by_a_pending_backward(self, device):
        edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
        expected, before = append_gradients(BasicConv()(x, edges.clone()), [x]), BasicConv()(x, edges)
        edges.data[:, :9] = 0
        assert_close(BasicConv()(x, edges), create_adjacency(edges) @ x)
        assert_close(append_gradients(before, [x]), expected)


class NodeSizedMessageConv(BasicConv):
    def message(self, x):
        return x


X, RING = torch.ones(3, 2), torch.tensor([[0, 1, 2], [1, 2, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BasicConv()(X[:2], RING), r"edge_index\[0\] must be at least 0 and below 2; got 2"),
        (lambda: BasicConv()(X, RING - 1), "at least 0 and below 3; got -1"),
        (lambda: BasicConv()(X, RING, (3, 2)), r"edge_index\[1\] must be at least 0 and below 2"),
        (lambda: BasicConv()(X, RING, (4, 3)), r"x must have 4 nodes in dimension -2; got shape \(3, 2\)"),
        (lambda: BasicConv()(X, RING, 3), "size must be a pair"),
        (lambda: BasicConv()(X, RING.t()), r"shape \(2, edges\)"),
        (lambda: BasicConv()(X, RING.float()), "int32 or int64"),
        (lambda: BasicConv()(X[:, 0], RING), "has no node_dim=-2"),
        (lambda: BasicConv()((X, X, X), RING), "a tensor or a pair"),
        (lambda: BasicConv()(SparseTensor.from_dense(X), RING), "x_j needs dense features"),
        (lambda: BasicConv()(X, create_adjacency(RING)), "x must have 11 nodes"),
        (lambda: BasicConv(flow="target_to_source")(X, create_adjacency(RING)), r"pass adj\.t\(\)"),
        (lambda: BasicConv().propagate(RING, h=X), r"message\(\) takes x_j, but was given no x="),
        (lambda: BasicConv().edge_updater(RING), "needs BasicConv to have an edge_update"),
        (lambda: BasicConv(aggr="lstm"), "aggr must be one of .* or a module; got 'lstm'"),
        (lambda: BasicConv(aggr=None)(X, RING), "aggr must be one of .*got None"),
        (
            lambda: NodeSizedMessageConv()(X, RING[:, :2]),
            r"the messages must have size 2 in dimension -2.*got \(3, 2\)",
        ),
        (lambda: softmax(X), "needs index or ptr"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError), match=message):
        call()
