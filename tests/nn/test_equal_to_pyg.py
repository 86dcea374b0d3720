"""The layers against PyG's, loaded from its state_dict, in output and in every gradient."""

import copy

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor, nn
from pyg_reference import NODE_COUNT, assert_same_results, create_layer_pair, create_leaf, create_random_edges, pyg


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "learnable"])
@pytest.mark.parametrize("channels", [(3, 8), (8, 3)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"improved": True},
        {"add_self_loops": False},
        {"normalize": False},
        {"bias": False},
        {"aggr": "mean"},
    ],
    ids=str,
)
def test_gcn(device, options, channels, weighted, sparse):
    layer, reference = create_layer_pair("GCNConv", device, *channels, **options)
    edges, x = create_random_edges(device), create_leaf(2, NODE_COUNT, channels[0], device=device)
    # Without self-loops PyG's weight gradient is NaN beside a node that no edge reaches.
    if "add_self_loops" in options:
        nodes = torch.arange(NODE_COUNT, device=device)
        edges = torch.cat([edges, torch.stack([nodes, nodes.roll(1)])], dim=1)
    weight = create_leaf(edges.size(1), device=device) if weighted else None
    graph = [SparseTensor.from_edge_index(edges, weight, (NODE_COUNT, NODE_COUNT)).t()] if sparse else [edges, weight]
    # PyG ignores `improved` unless it is given weights.
    expected = reference(x, edges, weight if weighted else x.new_ones(edges.size(1)))
    assert_same_results(layer, layer(x, *graph), reference, expected, [x, weight] if weighted else [x])


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("channels", [(3, 8), (8, 3)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"aggr": aggr} for aggr in ["sum", "max", "min", ["mean", "max"]]),
        *({name: True} for name in ["normalize", "project"]),
        *({name: False} for name in ["root_weight", "bias"]),
    ],
    ids=str,
)
def test_sage(device, options, channels, sparse):
    layer, reference = create_layer_pair("SAGEConv", device, *channels, **options)
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, channels[0], device=device)
    ignored = torch.rand(edges.size(1), device=device)
    graph = SparseTensor.from_edge_index(edges, ignored, (NODE_COUNT, NODE_COUNT)).t() if sparse else edges
    assert_same_results(layer, layer(x, graph), reference, reference(x, edges), [x])


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("with_targets", [False, True])
@pytest.mark.parametrize("targets", [9, 40])
def test_bipartite_sage(device, targets, with_targets, sparse):
    layer, reference = create_layer_pair("SAGEConv", device, (8, 5), 4)
    edges, size = create_random_edges(device, NODE_COUNT, targets), (NODE_COUNT, targets)
    x = create_leaf(NODE_COUNT, 8, device=device), create_leaf(targets, 5, device=device) if with_targets else None
    out = layer(x, SparseTensor.from_edge_index(edges, None, size).t()) if sparse else layer(x, edges, size)
    assert_same_results(layer, out, reference, reference(x, edges, size), x if with_targets else x[:1])


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
@pytest.mark.parametrize("options", [{"flow": "target_to_source"}, {"node_dim": 0}], ids=str)
def test_message_passing_options(device, name, options):
    layer, reference = create_layer_pair(name, device, 4, 3, **options)
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    assert_same_results(layer, layer(x, edges), reference, reference(x, edges), [x])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"num_nodes": 30}, {"add_self_loops": False}, {"flow": "target_to_source"}], ids=str
)
def test_gcn_norm_lists_the_same_edges_in_the_same_order(device, options, weighted):
    edges = create_random_edges(device)
    weight = create_leaf(edges.size(1), device=device) if weighted else None
    assert_close(nn.gcn_norm(edges, weight, **options), pyg.conv.gcn_conv.gcn_norm(edges, weight, **options))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_parameters_start_in_the_same_range(name):
    layer, reference = (getattr(library, name)(300, 500).state_dict() for library in (nn, pyg))
    assert list(layer) == list(reference)
    for key in layer:
        assert_close(layer[key].abs().max(), reference[key].abs().max(), rtol=0.05, atol=0)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_pygs_edge_index_class_is_accepted(device, name):
    from torch_geometric import EdgeIndex

    layer, reference = create_layer_pair(name, device, 4, 3)
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    wrapped = EdgeIndex(edges)
    for graph in (wrapped, wrapped, SparseTensor.from_edge_index(wrapped, sparse_sizes=(NODE_COUNT, NODE_COUNT)).t()):
        assert_close(layer(x, graph), reference(x, edges))


def to_graph(edges, sparse, value=None, size=(NODE_COUNT, NODE_COUNT)):
    return SparseTensor.from_edge_index(edges, value, size).t() if sparse else edges


def create_mlp(*widths):
    return torch.nn.Sequential(torch.nn.Linear(*widths), torch.nn.Tanh(), torch.nn.Linear(widths[1], 2))


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("channels", [(3, 8), (8, 3)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"eps": 0.3}, {"train_eps": True}, {"aggr": "mean"}, {"aggr": "max"}, {"node_dim": 1}], ids=str
)
def test_gin(device, options, channels, sparse):
    layer, reference = create_layer_pair("GINConv", device, create_mlp(*channels), **options)
    edges, x = create_random_edges(device), create_leaf(2, NODE_COUNT, channels[0], device=device)
    graph = to_graph(edges, sparse, torch.rand(edges.size(1), device=device))
    assert list(layer.state_dict()) == list(reference.state_dict())
    assert_same_results(layer, layer(x, graph), reference, reference(x, edges), [x])
    if "node_dim" not in options:
        assert_same_results(layer, layer(x[0], graph), reference, reference(x[0], edges), [x])


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("with_targets", [False, True])
def test_bipartite_gin(device, with_targets, sparse):
    layer, reference = create_layer_pair("GINConv", device, create_mlp(8, 3), train_eps=True)
    edges, size = create_random_edges(device, NODE_COUNT, 9), (NODE_COUNT, 9)
    x = create_leaf(NODE_COUNT, 8, device=device), create_leaf(9, 8, device=device) if with_targets else None
    out = layer(x, to_graph(edges, sparse, size=size), size)
    assert_same_results(layer, out, reference, reference(x, edges, size), x if with_targets else x[:1])


@pytest.mark.parametrize("sparse", [False, True], ids=["edge_index", "SparseTensor"])
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "learnable"])
@pytest.mark.parametrize(
    "options",
    [{}, {"K": 0}, {"alpha": 1}, {"add_self_loops": False}, {"normalize": False}, {"aggr": "mean"}, {"dropout": 1.0}],
    ids=str,
)
def test_appnp(device, options, weighted, sparse):
    layer, reference = create_layer_pair("APPNP", device, **{"K": 3, "alpha": 0.2, **options})
    nodes = torch.arange(NODE_COUNT, device=device)  # as in test_gcn
    edges = torch.cat([create_random_edges(device), torch.stack([nodes, nodes.roll(1)])], dim=1)
    x, weight = (
        create_leaf(NODE_COUNT, 4, device=device),
        create_leaf(edges.size(1), device=device) if weighted else None,
    )
    out = layer(x, to_graph(edges, True, weight)) if sparse else layer(x, edges, weight)
    assert_same_results(layer, out, reference, reference(x, edges, weight), [x, weight] if weighted else [x])


@pytest.mark.parametrize(("name", "arguments"), [("GINConv", [create_mlp(4, 3)]), ("APPNP", [2, 0.1])])
def test_gin_and_appnp_follow_the_flow(device, name, arguments):
    layer, reference = create_layer_pair(name, device, *copy.deepcopy(arguments), flow="target_to_source")
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    assert_same_results(layer, layer(x, edges), reference, reference(x, edges), [x])


@pytest.mark.parametrize("name", ["global_add_pool", "global_mean_pool", "global_max_pool"])
@pytest.mark.parametrize("shape", [(NODE_COUNT,), (NODE_COUNT, 4), (2, NODE_COUNT, 4)], ids=str)
@pytest.mark.parametrize("graphs", ["one", "counted", "given"])
def test_pools(device, name, shape, graphs):
    batch = None if graphs == "one" else 2 * torch.randint(4, (NODE_COUNT,), device=device)  # unsorted, and with gaps
    x, size, identity = create_leaf(*shape, device=device), 9 if graphs == "given" else None, torch.nn.Identity()
    layer, reference = (getattr(library, name)(x - 0.8, batch, size) for library in (nn, pyg))
    assert_same_results(identity, layer, identity, reference, [x])
