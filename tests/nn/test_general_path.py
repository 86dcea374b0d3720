"""Overrides, hooks and edge masks on built-in layers, against PyG's layers."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor, nn
from layer_cases import LAYERS, WIDTH, create_layer, disable_fusion
from pyg_reference import (
    NODE_COUNT,
    assert_same_results,
    create_layer_pair,
    create_leaf,
    create_random_edges,
    pyg,
    torch_geometric,
)

ARGUMENTS = {
    "GCNConv": (4, 4),
    "SAGEConv": (4, 4),
    "GINConv": (torch.nn.Linear(4, 4),),
    "APPNP": (2, 0.2),
    "GATConv": (4, 2, 2),
    "GATv2Conv": (4, 2, 2),
}
all_layers = pytest.mark.parametrize("name", ARGUMENTS)


def create_pair(name, device="cpu", **options):
    return create_layer_pair(name, device, *copy.deepcopy(ARGUMENTS[name]), **options)


def to_matrix(edge_index, value=None):
    return SparseTensor(row=edge_index[1], col=edge_index[0], value=value, sparse_sizes=(NODE_COUNT, NODE_COUNT))


def create_overrides(name, base):
    def message_with_weight(self, x_j, edge_weight):
        return base.message(self, x_j, edge_weight).tanh()

    def message_with_attention(self, x_j, alpha):
        return base.message(self, x_j, alpha).tanh()

    def message(self, x_i, x_j):
        return base.message(self, x_j) * x_i

    def aggregate(self, inputs, index, ptr=None, dim_size=None):
        return base.aggregate(self, inputs.sin(), index, ptr, dim_size)

    def update(self, inputs):
        return inputs.cos()

    if name in ("GCNConv", "APPNP", "GATConv", "GATv2Conv"):
        message = message_with_attention if "GAT" in name else message_with_weight
        message.__name__ = "message"  # PyG identifies the method by this attribute.
    return {"message": message, "aggregate": aggregate, "update": update}


@pytest.mark.parametrize("graph_form", ["edge_index", "SparseTensor"])
def test_overridden_message_of_sage_is_used(graph_form):
    class DoublingConv(nn.SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    layer, edge_index = DoublingConv(1, 1, root_weight=False, bias=False), torch.tensor([[1, 2], [0, 0]])
    torch.nn.init.ones_(layer.lin_l.weight)
    graph = edge_index if graph_form == "edge_index" else SparseTensor.from_edge_index(edge_index, None, (3, 3)).t()

    assert layer(torch.tensor([[0.0], [1.0], [4.0]]), graph)[0].item() == 5


@all_layers
@pytest.mark.parametrize("method", ["message", "aggregate", "update"])
def test_subclass_override_equals_pyg(device, name, method):
    layers = []
    for base in (getattr(nn, name), getattr(pyg, name)):
        subclass = type("Subclass", (base,), {method: create_overrides(name, base)[method], "__module__": __name__})
        layers.append(subclass(*copy.deepcopy(ARGUMENTS[name])).to(device, torch.float64))
    layer, reference = layers
    reference.propagate = pyg.MessagePassing.propagate.__get__(reference)  # Not the one generated for the base class.
    layer.load_state_dict(reference.state_dict())
    edge_index, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)

    assert not layer.uses_fused_path()
    for graph in (edge_index, to_matrix(edge_index)):
        assert_same_results(layer, layer(x, graph), reference, reference(x, edge_index), [x])


@all_layers
def test_overrides_on_the_instance_or_the_class_are_detected_and_can_be_removed(name, monkeypatch):
    layer, edge_index, x = create_pair(name)[0], create_random_edges("cpu"), create_leaf(NODE_COUNT, 4, device="cpu")
    fused_output, update = layer(x, edge_index), create_overrides(name, type(layer))["update"]
    outputs = []
    for owner, replacement in ((layer, update.__get__(layer)), (type(layer), update)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, "update", replacement, raising=False)
            outputs.append(layer(x, edge_index))
        vars(layer).pop("update", None)
        assert layer.uses_fused_path()

    assert_close(*outputs)
    assert not torch.allclose(outputs[0], fused_output)


@all_layers
def test_message_replaced_on_the_class_of_an_existing_layer_is_used(name, monkeypatch):
    layer, edge_index, x = create_pair(name)[0], create_random_edges("cpu"), create_leaf(NODE_COUNT, 4, device="cpu")
    reference = copy.deepcopy(layer)
    reference.message = lambda x_i, x_j: x_i * x_j
    monkeypatch.setattr(type(layer), "message", lambda self, x_i, x_j: x_i * x_j, raising=False)

    assert_close(layer(x, to_matrix(edge_index)), reference(x, edge_index))
    assert_close(pickle.loads(pickle.dumps(layer))(x, edge_index), reference(x, edge_index))


def test_aggregation_module_set_on_a_layer_is_used_for_a_matrix():
    layer, edge_index, x = nn.SAGEConv(4, 3), create_random_edges("cpu"), torch.randn(NODE_COUNT, 4)
    reference = copy.deepcopy(layer)
    layer.aggr_module, reference.aggr = pyg.MaxAggregation(), "max"

    assert_close(layer(x, to_matrix(edge_index)), reference(x, edge_index))


def test_layer_without_forward_raises_when_pyg_is_imported():
    with pytest.raises(NotImplementedError, match="forward"):
        nn.MessagePassing()(torch.ones(2, 2))


def test_forward_replaced_on_a_linear_module_is_used():
    layer = nn.GCNConv(4, 3)
    layer.lin.forward = lambda x: x.new_zeros(x.size(0), 3)

    assert not layer(torch.rand(NODE_COUNT, 4), create_random_edges("cpu")).any()


def test_general_path_projects_the_sources_for_reversed_flow():
    layer = nn.SAGEConv(4, 3, project=True, flow="target_to_source")
    edge_index, x = create_random_edges("cpu"), torch.randn(NODE_COUNT, 4)

    assert_close(layer(x, edge_index), disable_fusion(layer)(x, edge_index))


def test_message_that_takes_message_weight_applies_it_once():
    class WeightedConv(nn.MessagePassing):
        def message(self, x_j, message_weight):
            return message_weight[:, None] * x_j

    out = WeightedConv().propagate(torch.tensor([[0], [0]]), x=torch.ones(1, 1), message_weight=torch.tensor([3.0]))

    assert out.item() == 3


def test_weighted_layer_rejects_message_and_aggregate_without_message_weight():
    class NegatingConv(nn.SAGEConv):
        def message_and_aggregate(self, adj_t, x):
            return -super().message_and_aggregate(adj_t, x)

    edge_index = create_random_edges("cpu")
    adj = to_matrix(edge_index, torch.rand(edge_index.size(1)))

    with pytest.raises(TypeError, match="message_and_aggregate must take message_weight"):
        NegatingConv(4, 3, weighted=True)(torch.rand(NODE_COUNT, 4), adj)


def test_overridden_edge_update_and_message_and_aggregate_are_used():
    class UniformAttention(nn.GATConv):
        def edge_update(self, alpha_j):
            return torch.ones_like(alpha_j)

    class NegatingConv(nn.GCNConv):
        def message_and_aggregate(self, adj_t, x):
            return -super().message_and_aggregate(adj_t, x)

    adj, x = to_matrix(create_random_edges("cpu")), torch.randn(NODE_COUNT, 4)
    attention, convolution = UniformAttention(4, 3, add_self_loops=False), NegatingConv(4, 3)

    assert_close(attention(x, adj), adj @ attention.lin(x))
    assert_close(convolution(x, adj), -(nn.gcn_norm(adj) @ convolution.lin(x)))


@all_layers
@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
def test_hooks_see_and_change_what_they_do_in_pyg(name, stage):
    edge_index, x, results = create_random_edges("cpu"), create_leaf(NODE_COUNT, 4, device="cpu"), []
    key = {"propagate": "x", "message": "x_j", "aggregate": "index"}[stage]
    layers = create_pair(name)
    for layer in layers:
        seen = []
        handles = [
            getattr(layer, f"register_{stage}_forward_pre_hook")(
                lambda _, inputs, seen=seen: seen.append(inputs[-1][key])
            ),
            getattr(layer, f"register_{stage}_forward_hook")(lambda _, __, output: output.tanh()),
        ]
        results.append((layer(x, edge_index), seen))
        for handle in handles:
            handle.remove()

    assert_close(*results)
    assert layers[0].uses_fused_path()


@pytest.mark.parametrize("name", [name for name in LAYERS if "custom" not in name and "general" not in name])
def test_general_path_equals_fused_path(device, name):
    layer, edge_index, x = (
        create_layer(name, device),
        create_random_edges(device),
        create_leaf(NODE_COUNT, WIDTH, device=device),
    )
    adj = to_matrix(edge_index, create_leaf(edge_index.size(1), device=device) + 0.1)
    general = disable_fusion(copy.deepcopy(layer))

    assert layer.uses_fused_path()
    for graph in (edge_index, adj):
        assert_same_results(general, general(x, graph), layer, layer(x, graph), [x])


@all_layers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_general_path_follows_flow_and_autocast(device, name, dtype):
    layer = create_pair(name, device, flow="target_to_source")[0].float()
    edge_index, x = create_random_edges(device), torch.rand(NODE_COUNT, 4, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
        expected, actual = layer(x, edge_index), disable_fusion(layer)(x, edge_index)

    assert actual.dtype is expected.dtype is dtype
    assert (actual - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "general"])
def test_weighted_layers_equal_dense_reference(device, aggr, is_fused):
    edge_index, x = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device)
    weight = create_leaf(edge_index.size(1), device=device)
    dense = x.new_zeros(NODE_COUNT, NODE_COUNT).index_put(tuple(edge_index.flip(0)), weight, accumulate=True)
    aggregated = (dense / dense.sum(1, keepdim=True).clamp(min=1e-30) if aggr == "mean" else dense) @ x
    sage = nn.SAGEConv(4, 3, aggr, weighted=True).to(x)
    gin = nn.GINConv(torch.nn.Linear(4, 3), aggr=aggr, weighted=True).to(x)
    for layer, expected in ((sage, sage.lin_l(aggregated) + sage.lin_r(x)), (gin, gin.nn(aggregated + x))):
        layer.fuse = is_fused
        for actual in (layer(x, edge_index, edge_weight=weight), layer(x, to_matrix(edge_index, weight))):
            assert_close(actual, expected)
            assert_close(
                *(torch.autograd.grad(out.sin().sum(), weight, retain_graph=True) for out in (actual, expected))
            )


def test_weighted_option_rejects_invalid_use():
    with pytest.raises(ValueError, match="needs aggr='sum' or aggr='mean'; got 'max'"):
        nn.SAGEConv(4, 3, "max", weighted=True)
    with pytest.raises(ValueError, match="created without weighted=True"):
        nn.SAGEConv(4, 3)(torch.ones(2, 4), torch.tensor([[0], [1]]), edge_weight=torch.ones(1))


@all_layers
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_torch_sparse_graph_and_features_equal_edge_index(device, name, layout):
    layer, edge_index = create_pair(name, device)[0], create_random_edges(device)
    edge_index = edge_index if layout == "coo" else edge_index.unique(dim=1)  # Only COO can repeat an entry.
    x = (create_leaf(NODE_COUNT, 4, device=device).detach() - 0.5).relu()
    adj = torch.sparse_coo_tensor(
        edge_index.flip(0), x.new_ones(edge_index.size(1)), (NODE_COUNT, NODE_COUNT), check_invariants=True
    )
    adj = adj if layout == "coo" else getattr(adj, f"to_sparse_{layout}")()
    expected = layer(x, edge_index)

    assert_close(layer(x.to_sparse_csr(), adj), expected)
    assert_close(disable_fusion(layer)(x, adj), expected)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_returned_attention_weights_have_pygs_gradient(device, name):
    edge_index, x, gradients = create_random_edges(device), create_leaf(NODE_COUNT, 4, device=device), []
    layer, reference = create_pair(name, device)
    for module in (reference, layer, disable_fusion(copy.deepcopy(layer))):
        out, (_, weights) = module(x, edge_index, return_attention_weights=True)
        gradients.append(torch.autograd.grad(out.square().sum(), weights))
    out, matrix = layer(x, to_matrix(edge_index), return_attention_weights=True)

    assert_close(gradients[1:], gradients[:1] * 2)
    assert_close(torch.autograd.grad(out.square().sum(), matrix.storage.value())[0].sum(), gradients[0][0].sum())


class Model(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index).tanh()
        return x


def create_models(name):
    """A model with gnnsparse's layers, one that mixes both libraries, and one with PyG's."""
    (first, first_reference), (second, second_reference) = create_pair(name), create_pair(name)
    layer_lists = [first, second], [first, second_reference], [first_reference, second_reference]
    return [Model(copy.deepcopy(layers)).float() for layers in layer_lists]


def create_explainer(model, algorithm, node_mask_type=None):
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    return torch_geometric.explain.Explainer(model, algorithm, "model", config, node_mask_type, "object")


@all_layers
@pytest.mark.parametrize("algorithm_name", ["GNNExplainer", "CaptumExplainer"])
@pytest.mark.filterwarnings("ignore:Input Tensor . did not already require gradients")
def test_explainer_gives_pygs_edge_mask(name, algorithm_name):
    edge_index, x, results = create_random_edges("cpu"), torch.rand(NODE_COUNT, 4) / 8, []
    arguments = {"GNNExplainer": (3,), "CaptumExplainer": ("Saliency",)}[algorithm_name]
    models = create_models(name)
    for model in models:
        torch.manual_seed(1)
        explainer = create_explainer(model, getattr(torch_geometric.explain, algorithm_name)(*arguments))
        mask = explainer(x, edge_index, index=2).edge_mask
        masked_output = explainer.get_masked_prediction(x, edge_index, edge_mask=torch.rand(edge_index.size(1)))
        results.append((mask, masked_output, torch_geometric.utils.get_num_hops(model)))

    assert results[2][0].any()
    assert_close(results[:2], results[2:] * 2, atol=1e-4, rtol=1e-3)
    assert all(layer.uses_fused_path() for layer in models[0].layers)


def test_edge_mask_stays_aligned_if_all_nodes_have_self_loops_and_one_is_repeated():
    edge_index, x = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 1]]), torch.tensor([[0.0], [1.0]])
    explainer = create_explainer(nn.APPNP(1, 0.0), torch_geometric.explain.DummyExplainer())
    out = explainer.get_masked_prediction(x, edge_index, edge_mask=torch.tensor([1.0, 0.0, 1.0, 1.0]))

    assert out.tolist() == [[0], [1]]


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_attention_explainer_gives_pygs_edge_mask(name):
    edge_index, x = create_random_edges("cpu"), torch.rand(NODE_COUNT, 4)
    explainers = [
        create_explainer(model, torch_geometric.explain.AttentionExplainer()) for model in create_models(name)
    ]
    masks = [explainer(x, edge_index, index=2).edge_mask for explainer in explainers]

    assert masks[2].any()
    assert_close(masks[:2], masks[2:] * 2)


@pytest.mark.parametrize("transform", ["to_hetero", "to_hetero_with_bases"])
def test_heterogeneous_transform_without_enable_equals_pyg(transform):
    x = {"user": torch.randn(5, 4), "item": torch.randn(7, 4)}
    relations = [("user", "follows", "user"), ("item", "matches", "user"), ("user", "buys", "item")]
    edge_indices = {relation: torch.randint(5, (2, 20)) for relation in relations}
    arguments = [(list(x), relations)] + [2] * (transform == "to_hetero_with_bases")
    model, _, reference = (getattr(pyg, transform)(model, *arguments) for model in create_models("SAGEConv"))
    model.load_state_dict(reference.state_dict())

    assert_close(model(x, edge_indices), reference(x, edge_indices))


def test_pyg_finds_a_layer_that_was_created_before_its_import():
    code = """
import torch
from gnnsparse.nn import GCNConv
from gnnsparse.pyg.compatibility import import_pyg
from gnnsparse.dropin.patches import Patches
model = torch.nn.Sequential(GCNConv(2, 2))
import_pyg(Patches())
from torch_geometric.utils import get_num_hops
print(get_num_hops(model))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1\n"


@all_layers
def test_copied_layer_keeps_its_fused_path_and_result(name):
    layer, edge_index, x = create_pair(name)[0], create_random_edges("cpu"), create_leaf(NODE_COUNT, 4, device="cpu")
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert duplicate.uses_fused_path()
        assert torch.equal(duplicate(x, edge_index), layer(x, edge_index))


def test_compiled_layer_detects_a_hook_that_is_added_later():
    torch.compiler.reset()
    layer, edge_index, x = nn.SAGEConv(4, 3), create_random_edges("cpu"), torch.randn(NODE_COUNT, 4)
    compiled = torch.compile(layer, backend="eager")
    compiled(x, edge_index)
    layer.register_message_forward_hook(lambda _, __, output: 2 * output)

    assert_close(compiled(x, edge_index), layer(x, edge_index))
