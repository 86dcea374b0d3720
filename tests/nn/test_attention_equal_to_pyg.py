"""GATConv and GATv2Conv against PyG's, in output and in every gradient."""

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor
from pyg_reference import NODE_COUNT, assert_same_results, create_layer_pair, create_leaf, create_random_edges

LAYERS = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])


def add_repeated_loop(edges):
    return torch.cat([edges, edges.new_full((2, 1), 4)], dim=1)


def to_matrix(edges, value=None, sizes=(NODE_COUNT, NODE_COUNT)):
    return SparseTensor(row=edges[1], col=edges[0], value=value, sparse_sizes=sizes)


@LAYERS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 3},
        {"heads": 3, "concat": False, "residual": True},
        {"heads": 2, "residual": True, "negative_slope": -0.5},
        {"concat": False, "bias": False},
        {"heads": 2, "add_self_loops": False},
        {"heads": 2, "flow": "target_to_source"},
        {"heads": 2, "aggr": "mean"},
    ],
    ids=str,
)
def test_options(device, name, options):
    layer, reference = create_layer_pair(name, device, 6, 5, **options)
    edges, x = add_repeated_loop(create_random_edges(device)), create_leaf(NODE_COUNT, 6, device=device)
    assert list(layer.state_dict()) == list(reference.state_dict())
    assert_same_results(layer, layer(x, edges), reference, reference(x, edges), [x])
    if "flow" not in options:
        assert_same_results(
            layer, layer(x, to_matrix(edges, torch.rand_like(edges[0].float()))), reference, reference(x, edges), [x]
        )


def test_shared_weights(device):
    layer, reference = create_layer_pair("GATv2Conv", device, 6, 5, heads=2, share_weights=True)
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 6, device=device)
    assert_same_results(layer, layer(x, edges), reference, reference(x, edges), [x])


@LAYERS
@pytest.mark.parametrize("targets", [11, 31])
@pytest.mark.parametrize("channels", [6, (6, 4)], ids=str)
def test_bipartite(device, name, targets, channels):
    layer, reference = create_layer_pair(name, device, channels, 5, heads=2, residual=True)
    edges = create_random_edges(device, targets=targets)
    x = create_leaf(NODE_COUNT, 6, device=device), create_leaf(targets, 6 if channels == 6 else 4, device=device)
    for graph in (edges, to_matrix(edges, sizes=(targets, NODE_COUNT))):
        assert_same_results(layer, layer(x, graph), reference, reference(x, edges), x)


def test_targets_without_features_and_two_maps_of_one_input(device):
    layer, reference = create_layer_pair("GATConv", device, (6, 6), 5, heads=2)
    edges, x = create_random_edges(device, targets=11), create_leaf(NODE_COUNT, 6, device=device)
    call = {"x": (x, None), "edge_index": edges, "size": (NODE_COUNT, 11)}
    assert_same_results(layer, layer(**call), reference, reference(**call), [x])
    assert_same_results(layer, layer(x, edges), reference, reference(x, edges), [x])


@LAYERS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fill_value": "add"},
        {"fill_value": "max", "flow": "target_to_source"},
        {"fill_value": "mul"},
        {"fill_value": 0.5},
        {"fill_value": torch.tensor([1.0, 2.0, 3.0])},
        {"add_self_loops": False},
    ],
    ids=str,
)
def test_edge_features_and_returned_weights(device, name, options):
    layer, reference = create_layer_pair(name, device, 6, 5, heads=2, edge_dim=3, **options)
    edges, x = add_repeated_loop(create_random_edges(device)), create_leaf(NODE_COUNT, 6, device=device)
    edge_attr = create_leaf(edges.size(1), 3, device=device)
    (out, weights), (expected, expected_weights) = (
        conv(x, edges, edge_attr, return_attention_weights=True) for conv in (layer, reference)
    )
    assert_close(weights, expected_weights)
    assert_same_results(layer, out, reference, expected, [x, edge_attr])
    if "flow" not in options:
        out, matrix = layer(x, to_matrix(edges, edge_attr), return_attention_weights=True)
        assert_close(out, expected)
        assert_close(matrix.to_dense(), to_matrix(*expected_weights).to_dense())


@LAYERS
def test_second_derivatives(device, name):
    edges, x = create_random_edges(device), create_leaf(NODE_COUNT, 6, device=device)
    layer, reference = create_layer_pair(name, device, 6, 5, heads=2)
    first_gradients = [
        torch.autograd.grad(conv(x, edges).square().sum(), x, create_graph=True)[0] for conv in (layer, reference)
    ]
    assert_same_results(layer, first_gradients[0], reference, first_gradients[1], [x])


@LAYERS
def test_lazy_layer_on_sparse_features(device, name):
    template, reference = create_layer_pair(name, device, 6, 5, heads=2, residual=True)
    layer = type(template)(-1, 5, heads=2, residual=True).to(device, torch.float64)
    layer.load_state_dict(reference.state_dict())
    edges, x = create_random_edges(device), (create_leaf(NODE_COUNT, 6, device=device).detach() - 0.5).relu()
    assert_same_results(layer, layer(SparseTensor.from_dense(x), edges), reference, reference(x, edges), [])


@LAYERS
@pytest.mark.parametrize("options", [{}, {"fill_value": 0.5}, {"add_self_loops": False, "concat": False}], ids=str)
def test_edge_weights_run_fused_and_store_nothing_per_edge_and_head(device, name, options):
    layer, reference = create_layer_pair(name, device, 6, 2, heads=2, edge_dim=1, **options)
    edges, x = add_repeated_loop(create_random_edges(device)), create_leaf(NODE_COUNT, 6, device=device)
    weight, sizes = create_leaf(edges.size(1), device=device).detach(), []
    for graph in ([edges, weight], [to_matrix(edges, weight)], [to_matrix(edges, weight).optimize()]):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
            out = layer(x, *graph)
        assert_same_results(layer, out, reference, reference(x, edges, weight), [x])
    assert max(sizes) < 2 * edges.size(1)
