"""Every layer on a Block against the same layer on the full graph."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gnnsparse import Block, SparseTensor, cat, degrees
from gnnsparse.nn import APPNP, GATConv, GCNConv, GINConv, MessagePassing, SAGEConv, gcn_norm
from gnnsparse.sampling import NeighborLoader
from gnnsparse.sampling.layerwise import layerwise
from layer_cases import LAYERS, WIDTH, create_layer

NODE_COUNT = 40
all_layers = pytest.mark.parametrize("name", LAYERS)
weighted_and_unweighted = pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])


def create_graph(device, is_weighted=False):
    """Directed, with empty rows, repeated entries and some self-loops, one of them repeated."""
    row = torch.cat([torch.randint(NODE_COUNT - 3, (150,)), torch.tensor([3, 3, 8, 5, 5])])
    col = torch.cat([torch.randint(NODE_COUNT, (150,)), torch.tensor([3, 3, 8, 20, 20])])
    value = torch.rand(len(row), dtype=torch.float64) + 0.1 if is_weighted else None
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=(NODE_COUNT, NODE_COUNT)).to(device).clone()


def create_features(device):
    return torch.randn(NODE_COUNT, WIDTH, dtype=torch.float64, device=device, requires_grad=True)


def sample_batch(adj, fanouts, x=None, **options):
    return next(iter(NeighborLoader(adj, fanouts, torch.tensor([3, 38, 5, 8, 17]), features=x, **options)))


def assert_same_outputs_and_gradients(actual, expected, inputs):
    results = [(out, *torch.autograd.grad(out.sin().sum(), inputs, allow_unused=True)) for out in (actual, expected)]
    assert_close(*results)


@all_layers
@weighted_and_unweighted
def test_block_with_all_neighbors_equals_full_graph(device, name, is_weighted):
    layer, adj, x = create_layer(name, device), create_graph(device, is_weighted), create_features(device)
    batch = sample_batch(adj, [-1], x)

    assert_same_outputs_and_gradients(
        layer(batch.x, batch.blocks[0]), layer(x, adj)[batch.seeds], [x, *layer.parameters()]
    )


@all_layers
def test_layerwise_blocks_equal_full_graph(device, name, monkeypatch):
    monkeypatch.setattr(degrees, "MAX_ENTRIES_PER_CHUNK", 50)
    layer, adj, x = create_layer(name, device), create_graph(device, True), create_features(device)

    assert_close(layerwise([layer], adj, x, block_bytes=50_000), layer(x, adj))


@pytest.mark.parametrize("name", ["gcn", "weighted sage", "weighted gin", "gat with edge features"])
def test_learned_weights_get_full_graph_gradient(device, name):
    layer, adj, x = create_layer(name, device), create_graph(device, True).requires_grad_(), create_features(device)
    batch = sample_batch(adj, [-1], x)

    assert_same_outputs_and_gradients(
        layer(batch.x, batch.blocks[0]), layer(x, adj)[batch.seeds], [adj.storage.value()]
    )


@weighted_and_unweighted
def test_csr_arrays_provide_degrees(device, is_weighted):
    layer, adj, x = create_layer("gcn", device), create_graph(device, is_weighted), create_features(device)
    batch = sample_batch(adj.csr(), [-1], x)

    assert_close(layer(batch.x, batch.blocks[0]), layer(x, adj)[batch.seeds])


def test_modified_weights_are_used_in_the_next_epoch():
    layer, adj, x = create_layer("gcn", "cpu"), create_graph("cpu", True), create_features("cpu")
    loader = NeighborLoader(adj, [-1], features=x)
    for _ in range(2):
        (batch,) = loader
        assert_close(layer(batch.x, batch.blocks[0]), layer(x, adj))
        adj.storage.value().square_()


def test_appnp_takes_one_block_per_step(device):
    layer, adj, x = APPNP(3, 0.2), create_graph(device, True), create_features(device)
    batch = sample_batch(adj, [-1] * 3, x)
    stepped = initial = batch.x
    for block in batch.blocks:
        stepped, initial = layer.step(stepped, initial, block), block.targets(initial)

    assert_same_outputs_and_gradients(layer(batch.x, batch.blocks), layer(x, adj)[batch.seeds], [x])
    assert_close(stepped, layer(x, adj)[batch.seeds])


@pytest.mark.parametrize("name", ["gcn", "unnormalized gcn", "sage sum", "weighted gin", "general gcn", "general gin"])
def test_sampled_sum_is_unbiased(name):
    layer, adj, x = create_layer(name, "cpu"), create_graph("cpu", True), create_features("cpu").detach()
    seeds = torch.tensor([3, 5, 8]).repeat(4000)
    batch = next(iter(NeighborLoader(adj, [2], seeds, len(seeds), features=x, seed=0)))
    estimates = layer(batch.x, batch.blocks[0]).view(4000, 3, -1)

    error = (estimates.mean(0) - layer(x, adj)[seeds[:3]]).abs()
    assert (error <= 4 * estimates.std(0) / 4000**0.5 + 1e-9).all()
    assert estimates.std(0).max() > 0.01


@all_layers
def test_precomputed_transforms_replace_degrees(name):
    layer, x = create_layer(name, "cpu"), create_features("cpu")
    batch = sample_batch(create_graph("cpu", True), [2], x)
    (block,) = batch.blocks
    expected = layer(batch.x, block)
    precomputed = {function: block.transform(function) for function in block.used_transforms}

    assert_close(layer(batch.x, Block(block.adj, is_sampled=True, precomputed=precomputed)), expected)


def test_sparse_features_and_gcn_norm_on_a_block(device):
    adj, x = create_graph(device), create_features(device).detach().relu()
    batch = sample_batch(adj, [-1], x)
    (block,) = batch.blocks
    for layer in (GCNConv(WIDTH, 9), SAGEConv(WIDTH, 9), GINConv(torch.nn.Linear(WIDTH, 9)), GATConv(WIDTH, 2)):
        assert_close(layer.to(x)(SparseTensor.from_dense(batch.x), block), layer(x, adj)[batch.seeds])
    assert_close(gcn_norm(block, dtype=x.dtype) @ batch.x, (gcn_norm(adj, dtype=x.dtype) @ x)[batch.seeds])


def test_used_block_can_be_pickled():
    layer, x = create_layer("gcn", "cpu"), create_features("cpu").detach()
    batch = sample_batch(create_graph("cpu"), [2], x)
    expected = layer(batch.x, batch.blocks[0])

    assert_close(layer(batch.x, pickle.loads(pickle.dumps(batch)).blocks[0]), expected)


@pytest.mark.parametrize("name", ["gcn", "widening gcn", "gin", "gat"])
@weighted_and_unweighted
def test_unused_block_is_pickled_with_its_degrees_but_without_the_graph(device, name, is_weighted):
    adj = cat([create_graph(device, is_weighted)] * 500, (0, 1))
    layer, batch = create_layer(name, device), sample_batch(adj, [2])
    x, pickled = create_features(device)[batch.nodes], pickle.dumps(batch)

    assert len(pickled) < adj.nnz() // 4
    for duplicate in (pickle.loads(pickled), copy.deepcopy(batch)):
        assert_close(layer(x, duplicate.blocks[0]), layer(x, batch.blocks[0]))


def test_sampled_sum_ignores_values_with_several_dimensions():
    adj, x, layer = create_graph("cpu"), create_features("cpu"), create_layer("gin", "cpu")
    batches = [sample_batch(graph, [2], x, seed=0) for graph in (adj, adj.set_value(torch.rand(adj.nnz(), 3)))]

    assert_close(*(layer(batch.x, batch.blocks[0]) for batch in batches))


@pytest.mark.parametrize("name", ["gcn", "gat", "gatv2 with edge features"])
def test_repeated_seeds_with_self_loops_equal_full_graph(device, name):
    layer, adj, x = create_layer(name, device), create_graph(device, True).requires_grad_(), create_features(device)
    (batch,) = NeighborLoader(adj, [-1, -1], torch.tensor([3, 8, 3, 5, 8]), features=x)
    expected, (first, second) = layer(x, adj), batch.blocks

    assert_close(layer(batch.x, first), expected[second.sources])
    assert_same_outputs_and_gradients(layer(x[second.sources], second), expected[batch.seeds], [adj.storage.value()])


class FunctionConv(MessagePassing):
    def __init__(self, function, node_dim=-2):
        super().__init__(node_dim=node_dim)
        self.function = function

    def forward(self, x, graph):
        return self.function(self, x, graph)


def apply_gat_with_edge_features(layer, x, graph):
    adj = graph.adj if isinstance(graph, Block) else graph
    torch.manual_seed(0)
    return GATConv(WIDTH, 2, edge_dim=1).to(x)(x, graph, adj.storage.value().square())


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, graph: layer.propagate(graph, x=x) * layer.propagate(graph, x=(x, x)),
        lambda layer, x, graph: layer.propagate(gcn_norm(graph, dtype=x.dtype), x=x),
        lambda layer, x, graph: checkpoint(lambda x: layer.propagate(graph, x=x.sin()).sin(), x, use_reentrant=False),
        apply_gat_with_edge_features,
    ],
    ids=["parallel calls", "gcn_norm", "checkpointing", "replaced values"],
)
def test_custom_layer_with_one_hop_equals_full_graph(device, function):
    layer, adj, x = FunctionConv(function), create_graph(device, True), create_features(device)
    batch = sample_batch(adj, [-1], x)

    assert_same_outputs_and_gradients(layer(batch.x, batch.blocks[0]), layer(x, adj)[batch.seeds], [x])


@pytest.mark.parametrize(
    "run_hop",
    [
        lambda layer, x, graph: layer.propagate(graph, x=x),
        lambda layer, x, graph: layer.propagate(gcn_norm(graph), x=x),
        lambda layer, x, graph: graph @ x,
        lambda layer, x, graph: SAGEConv(WIDTH, WIDTH).to(x)(x, graph),
        lambda layer, x, graph: GATConv(WIDTH, WIDTH).to(x)(x, graph),
    ],
    ids=["propagate", "gcn_norm", "product", "sage", "gat"],
)
def test_custom_layer_with_two_hops_rejects_a_block(run_hop):
    layer = FunctionConv(lambda layer, x, graph: run_hop(layer, run_hop(layer, x, graph), graph))
    batch = sample_batch(create_graph("cpu"), [-1], create_features("cpu"))

    with pytest.raises(ValueError, match="propagates more than once"):
        layer(batch.x, batch.blocks[0])


@pytest.mark.parametrize("name", ["gcn", "custom"])
def test_compiled_layer_runs_on_a_block(name):
    torch.compiler.reset()
    layer, x = create_layer(name, "cpu"), create_features("cpu").detach()
    batch = sample_batch(create_graph("cpu"), [2], x)

    assert_close(torch.compile(layer, backend="eager")(batch.x, batch.blocks[0]), layer(batch.x, batch.blocks[0]))


def test_layer_that_prepares_only_a_sparse_tensor_rejects_a_block():
    class LoopConv(MessagePassing):
        def forward(self, x, graph):
            if isinstance(graph, SparseTensor):
                graph = graph.set_diag()
            return self.propagate(graph, x=x)

    class ReportingConv(MessagePassing):
        def forward(self, x, graph):
            return self.propagate(graph, x=x), isinstance(graph, SparseTensor)

    with pytest.raises(TypeError, match="tests for a SparseTensor but not for a Block"):
        LoopConv()(X, Block(MATRIX))
    assert_close(ReportingConv()(X, Block(MATRIX))[0], MATRIX @ X)


def test_custom_layer_takes_a_feature_pair_or_nodes_in_the_last_dimension():
    def add_root(layer, x, graph):
        return layer.propagate(graph, x=x) + x[1]

    x, block = torch.rand(3, 3), Block(MATRIX)

    assert_close(FunctionConv(add_root)((x, x[:2]), block), MATRIX @ x + x[:2])
    assert_close(FunctionConv(lambda layer, x, graph: layer.propagate(graph, x=x), -1)(x.T, block), (MATRIX @ x).T)


MATRIX, X = SparseTensor.from_dense(torch.ones(2, 3)), torch.ones(3, WIDTH)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Block(torch.ones(2, 3)), "adj must be a SparseTensor"),
        (lambda: Block(MATRIX.t()), "targets must be among the sources"),
        (lambda: Block(MATRIX, first_target=2), "first_target=2"),
        (lambda: Block(MATRIX, torch.arange(2)), r"sources must have shape \(3,\)"),
        (lambda: GCNConv(WIDTH, 2)(X, Block(MATRIX)), "needs the degrees of the full graph"),
        (lambda: SAGEConv(WIDTH, 2)(X[:2], Block(MATRIX)), "needs features with 3 rows"),
        (lambda: GATConv(WIDTH, 2)(X[:2], Block(MATRIX)), "needs features with 3 rows"),
        (lambda: GATConv(WIDTH, 2, flow="target_to_source")(X, Block(MATRIX)), "needs an edge_index"),
        (lambda: create_layer("custom", "cpu")(X[:2].double(), Block(MATRIX)), "needs features with 3 rows"),
        (lambda: APPNP(2, 0.1)(X, Block(MATRIX)), "needs a list of 2 blocks; got one"),
        (lambda: APPNP(2, 0.1)(X, [Block(MATRIX)]), "needs a list of 2 blocks; got 1"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
