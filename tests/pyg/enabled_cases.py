"""PyG after enable(). test_enable.py runs this file in a process of its own."""

import copy
import pickle
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

import gnnsparse
from gnnsparse import SparseTensor
from gnnsparse.kernels.spmm import SpmmLauncher
from gnnsparse.pyg import layers

gnnsparse.pyg.enable()

import torch_geometric  # noqa: E402
import torch_scatter  # noqa: E402
import torch_sparse  # noqa: E402
from torch_geometric import EdgeIndex, nn  # noqa: E402
from torch_geometric.data import Batch, Data  # noqa: E402
from torch_geometric.explain import DummyExplainer, Explainer  # noqa: E402
from torch_geometric.loader import GraphSAINTRandomWalkSampler, NeighborLoader  # noqa: E402
from torch_geometric.transforms import ToSparseTensor  # noqa: E402
from torch_geometric.utils import coalesce, remove_self_loops  # noqa: E402

NODE_COUNT, WIDTH = 12, 8
# How to make each layer, and whether it takes weights.
SUMMING = {
    "APPNP": (lambda: nn.APPNP(2, 0.1), True),
    "ARMAConv": (lambda: nn.ARMAConv(WIDTH, 4, num_stacks=2), True),
    "ClusterGCNConv": (lambda: nn.ClusterGCNConv(WIDTH, 4), False),
    "GCN2Conv": (lambda: nn.GCN2Conv(WIDTH, 0.1), True),
    "GCNConv": (lambda: nn.GCNConv(WIDTH, 4), True),
    "GINConv": (lambda: nn.GINConv(torch.nn.Linear(WIDTH, 4)), False),
    "GatedGraphConv": (lambda: nn.GatedGraphConv(WIDTH, 2), True),
    "GraphConv": (lambda: nn.GraphConv(WIDTH, 4, "mean"), True),
    "LGConv": (nn.LGConv, True),
    "MixHopConv": (lambda: nn.MixHopConv(WIDTH, 4), True),
    "SAGEConv": (lambda: nn.SAGEConv(WIDTH, 4), False),
    "SGConv": (lambda: nn.SGConv(WIDTH, 4, K=2), True),
    "SSGConv": (lambda: nn.SSGConv(WIDTH, 4, 0.1), True),
    "SimpleConv": (nn.SimpleConv, True),
    "TAGConv": (lambda: nn.TAGConv(WIDTH, 4), True),
}


@pytest.fixture
def launches(monkeypatch):
    """The dtype of each SpMM that gnnsparse's kernels run."""
    dtypes, run = [], SpmmLauncher.run
    monkeypatch.setattr(SpmmLauncher, "run", lambda self, *args: dtypes.append(self.dtype) or run(self, *args))
    return dtypes


@pytest.fixture
def no_size_threshold(monkeypatch):
    monkeypatch.setattr(layers, "MIN_MESSAGE_ELEMENTS", {"cpu": 0, "cuda": 0})


@pytest.fixture
def graph(device):
    """Directed and shuffled, without loops, whose weight PyG treats differently on a SparseTensor."""
    edges = remove_self_loops(coalesce(torch.randint(NODE_COUNT, (2, 50))))[0]
    edges = edges[:, torch.randperm(edges.size(1))]
    return Data(torch.randn(NODE_COUNT, WIDTH), edges, edge_weight=torch.rand(edges.size(1))).to(device)


def append_gradients(out, *leaves):
    return out, torch.autograd.grad(out.square().sum(), leaves)


def test_pyg_and_torch_sparse_use_gnnsparse_class(graph):
    gnnsparse.pyg.enable()
    adj = ToSparseTensor()(graph).adj_t
    assert type(adj) is torch_sparse.SparseTensor is SparseTensor
    assert torch.equal(adj.to_dense()[graph.edge_index[1], graph.edge_index[0]], graph.edge_weight)


@pytest.mark.skipif(PathFinder.find_spec("torch_scatter") is not None, reason="PyG uses the real torch_scatter")
def test_pyg_keeps_its_own_scatter_while_torch_scatter_is_importable():
    assert torch_scatter.scatter_max is gnnsparse.scatter.scatter_max
    assert not torch_geometric.typing.WITH_TORCH_SCATTER
    tied = torch.ones(2, 1, requires_grad=True)
    torch_geometric.utils.segment(tied, torch.tensor([0, 2]), "max").sum().backward()
    assert tied.grad.tolist() == [[0.5], [0.5]]


@pytest.mark.parametrize(("name", "weights_only"), [("data.pt", True), ("transformed_data.pt", False)])
def test_data_with_a_torch_sparse_matrix_loads(name, weights_only):
    path = Path(__file__).parents[1] / "stored" / "torch-sparse-0.6.18" / name
    data, hetero_data = torch.load(path, weights_only=weights_only)
    for adj in (data.adj_t, hetero_data["v", "to", "v"].adj_t):
        assert adj.to_dense().tolist() == [[1, 2], [0, 3]]
        assert nn.SimpleConv()(data.x, adj).tolist() == [[3], [3]]


def test_every_converted_layer_has_a_case():
    assert set(SUMMING) == set(layers.LAYERS)


@pytest.mark.parametrize("name", SUMMING)
def test_summing_layer_runs_on_the_kernels_and_gives_pygs_result(graph, name, launches, request):
    make, is_weighted = SUMMING[name]
    layer, x = make().to(graph.x.device), graph.x.requires_grad_()
    features, weights = [x] * (1 + (name == "GCN2Conv")), [graph.edge_weight.requires_grad_()] * is_weighted
    expected = append_gradients(layer(*features, graph.edge_index, *weights), x, *weights)
    assert not launches

    adj = SparseTensor.from_edge_index(
        graph.edge_index.flip(0), weights[0] if weights else None, (NODE_COUNT, NODE_COUNT)
    )
    request.getfixturevalue("no_size_threshold")
    for arguments in ([adj], [graph.edge_index, *weights]):
        out = layer(*features, *arguments)
        assert launches
        torch.testing.assert_close(append_gradients(out, x, *weights), expected, rtol=1e-4, atol=1e-4)
        launches.clear()


@pytest.mark.parametrize("sparse", [True, False], ids=["adj_t", "edge_index"])
@pytest.mark.parametrize("model", [nn.GCN, nn.GraphSAGE])
def test_fixed_weights_reach_the_kernels_under_bf16_autocast(graph, model, sparse, launches, no_size_threshold):
    model, edges = (
        model(WIDTH, 4, 2).to(graph.x.device),
        ToSparseTensor(None)(graph).adj_t if sparse else graph.edge_index,
    )
    expected = model(graph.x, edges)
    launches.clear()
    with torch.autocast(graph.x.device.type, torch.bfloat16):
        out = model(graph.x, edges)
    assert launches.count(torch.bfloat16) == 2
    out.sum().backward()
    torch.testing.assert_close(out.float(), expected, rtol=0.05, atol=0.05)


def test_attention_weights_are_returned_per_head(graph):
    layer = nn.GATConv(WIDTH, 4, heads=2).to(graph.x.device)
    out, attention = layer(graph.x, ToSparseTensor(None)(graph).adj_t, return_attention_weights=True)
    torch.testing.assert_close(out, layer(graph.x, graph.edge_index))
    torch.testing.assert_close(attention.sum(1), out.new_ones(NODE_COUNT, 2))


def test_batch_is_block_diagonal_and_can_be_separated(graph):
    graphs = [ToSparseTensor()(variant) for variant in (graph, graph.subgraph(torch.arange(5, device=graph.x.device)))]
    batch = Batch.from_data_list(graphs)
    assert torch.equal(batch.adj_t.to_dense(), torch.block_diag(*(variant.adj_t.to_dense() for variant in graphs)))
    assert [variant.adj_t for variant in batch.to_data_list()] == [variant.adj_t for variant in graphs]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_edge_index_object_multiplies_on_the_kernels(graph, transpose, reduce, launches):
    edges, order = EdgeIndex(graph.edge_index, sparse_size=(NODE_COUNT, NODE_COUNT)).sort_by(
        "col" if transpose else "row"
    )
    value = graph.edge_weight[order].requires_grad_()
    out = edges.matmul(graph.x, value, reduce=reduce, transpose=transpose)
    assert launches
    target, source = edges.as_tensor().flip(0) if transpose else edges.as_tensor()
    terms = value[:, None] * graph.x[source]
    expected = torch.zeros_like(out).scatter_reduce(
        0, target[:, None].expand_as(terms), terms, reduce, include_self=False
    )
    torch.testing.assert_close(append_gradients(out, value), append_gradients(expected, value))


def test_indices_that_pyg_trusts_are_checked_and_sorted(device):
    edges = torch.tensor([[0, 0, 1], [2, 1, 0]], device=device)
    assert EdgeIndex(edges, sort_order="row").to_sparse_tensor().storage.col().tolist() == [1, 2, 0]
    with pytest.raises(ValueError, match="holds the index 2"):
        ToSparseTensor()(Data(edge_index=edges, num_nodes=2))


@pytest.mark.usefixtures("no_size_threshold")
class TestEdgeIndexConversion:
    @pytest.mark.parametrize("size", [None, (NODE_COUNT, NODE_COUNT + 3)], ids=str)
    def test_target_count_is_inferred(self, graph, size, launches):
        layer = nn.SimpleConv()
        out = layer((graph.x, None), graph.edge_index, size=size)
        assert launches
        layer.fuse = False
        torch.testing.assert_close(out, layer((graph.x, None), graph.edge_index, size=size))

    def test_hooks_subclasses_and_other_options_disable_conversion(self, graph, launches):
        class Doubling(nn.SimpleConv):
            def message(self, x_j, edge_weight):
                return 2 * x_j

        hooked, seen = [nn.SimpleConv(), nn.SimpleConv()], []
        handles = [
            hooked[0].register_message_forward_hook(lambda *_: seen.append("message")),
            hooked[1].register_propagate_forward_pre_hook(lambda _, inputs: seen.append(type(inputs[0]))),
        ]
        for layer in (*hooked, Doubling(), nn.SimpleConv("max"), nn.SimpleConv(flow="target_to_source")):
            layer(graph.x, graph.edge_index)
        assert nn.SimpleConv()(graph.x, graph.edge_index, graph.edge_weight.double()).dtype == torch.float64
        assert (seen, launches) == (["message", torch.Tensor], [])
        for layer, handle in zip(hooked, handles, strict=True):
            handle.remove()
            layer(graph.x, graph.edge_index)
        assert len(launches) == 2

    def test_hook_is_copied_but_not_pickled(self, graph, launches):
        layer = nn.SimpleConv()
        assert b"gnnsparse" not in pickle.dumps(layer)
        copy.deepcopy(layer)(graph.x, graph.edge_index)
        assert launches

    def test_bad_index_gets_pygs_own_error(self):
        with pytest.raises(IndexError, match="valid indices"):
            nn.SimpleConv()(torch.ones(2, WIDTH), torch.tensor([[2], [0]]))


LOADERS = {
    "neighbours": lambda data: NeighborLoader(data, [2, -1], batch_size=4),
    "with replacement": lambda data: NeighborLoader(data, [3], batch_size=4, replace=True),
    "induced": lambda data: NeighborLoader(data, [1, 1], batch_size=4, subgraph_type="induced"),
    "walks": lambda data: GraphSAINTRandomWalkSampler(data, batch_size=4, walk_length=2, log=False),
}


@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
@pytest.mark.parametrize("name", LOADERS)
def test_pyg_loaders_sample_existing_edges(name):
    edges = torch.randint(40, (2, 200))
    batch = next(iter(LOADERS[name](Data(torch.arange(40), edges, torch.arange(200)))))
    assert batch.num_edges > 0 and len(batch.x.unique()) == len(batch.x)
    assert torch.equal(batch.x[batch.edge_index], edges[:, batch.edge_attr])
    if name in ("induced", "walks"):
        assert batch.num_edges == torch.isin(edges, batch.x).all(0).sum()
    else:
        degree, actual = (targets.bincount(minlength=40)[:4] for targets in (edges[1], batch.edge_index[1]))
        assert torch.equal(actual, degree.clamp(max=2) if name == "neighbours" else 3 * degree.sign())


@pytest.mark.skipif(PathFinder.find_spec("torch_sparse") is not None, reason="the real torch_sparse serves it")
def test_missing_sampler_reports_the_required_package():
    with pytest.raises(ImportError, match="requires 'torch-sparse'"):
        torch.ops.torch_sparse.hgt_sample()


@pytest.mark.parametrize(("name", "options"), [("SAGEConv", {}), ("GATConv", {"add_self_loops": False})])
def test_to_hetero_sums_gnnsparses_layers_over_the_relations(name, options):
    class Network(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.convs = torch.nn.ModuleList(layer(WIDTH, WIDTH, **options) for _ in range(2))

        def forward(self, x, edge_index):
            return self.convs[1](self.convs[0](x, edge_index).relu(), edge_index)

    x = {"user": torch.randn(5, WIDTH), "item": torch.randn(7, WIDTH)}
    relations = [("user", "knows", "user"), ("item", "suits", "user"), ("user", "buys", "item")]
    edges = {relation: torch.randint(5, (2, 20)) for relation in relations}
    layer, reference = (
        nn.to_hetero(Network(getattr(variant, name)), (list(x), relations)) for variant in (gnnsparse.nn, nn)
    )
    layer.load_state_dict(reference.state_dict())

    torch.testing.assert_close(layer(x, edges), reference(x, edges))


def test_explainer_masks_gnnsparse_layers():
    layer = gnnsparse.nn.GINConv(torch.nn.Identity())
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(layer, DummyExplainer(), "model", config, edge_mask_type="object")
    x, edge_index = torch.tensor([[1.0], [0.0]]), torch.tensor([[0], [1]])

    assert isinstance(layer, nn.MessagePassing)
    assert explainer.get_masked_prediction(x, edge_index, edge_mask=torch.tensor([0.25]))[1].item() == 0.25
