import pytest
import torch

from gnnsparse import SparseTensor
from gnnsparse.datasets.adjacency import build_undirected_adjacency
from gnnsparse.models.networks import GAT, GCN, NETWORKS, SAGE, APPNPNetwork

NODE_COUNT = 40


@pytest.fixture
def adj():
    torch.manual_seed(0)
    return build_undirected_adjacency(*torch.randint(NODE_COUNT, (2, 100)), NODE_COUNT)


@pytest.fixture
def x(adj):
    return (torch.rand(NODE_COUNT, 50) < 0.2).float()


def test_gcn_matches_its_equation(adj, x):
    network = GCN(50, 3, hidden=8, layers=2, dropout=0.5, input_dropout=0.5).eval()
    looped = adj.to_dense() + torch.eye(NODE_COUNT)
    scale = looped.sum(dim=1).rsqrt()
    normalized = scale[:, None] * looped * scale
    first, second = network.convs

    hidden = (normalized @ x @ first.lin.weight.T + first.bias).relu()
    torch.testing.assert_close(network(x, adj), normalized @ hidden @ second.lin.weight.T + second.bias)


def test_appnp_matches_its_equation(adj, x):
    network = APPNPNetwork(50, 3, hidden=8, layers=2, hops=2, teleport=0.25)
    looped = adj.to_dense() + torch.eye(NODE_COUNT)
    scale = looped.sum(dim=1).rsqrt()
    step, initial = 0.75 * scale[:, None] * looped * scale, network.convs[1](network.convs[0](x).relu())

    torch.testing.assert_close(network(x, adj), step @ (step @ initial + initial / 4) + initial / 4)


def test_gat_splits_hidden_width_among_heads_and_has_one_output_head():
    network = GAT(128, 40, hidden=256, layers=3, heads=4, attention_dropout=0.25)

    assert [(conv.heads, conv.out_channels, conv.dropout) for conv in network.convs] == [
        (4, 64, 0.25),
        (4, 64, 0.25),
        (1, 40, 0.25),
    ]
    with pytest.raises(ValueError, match="multiple of heads, got 10 and 4"):
        GAT(128, 40, hidden=10, layers=2)


@pytest.mark.parametrize("network_type", NETWORKS.values())
@pytest.mark.parametrize("layers", [1, 3])
def test_sparse_features_and_edge_index_give_same_output(adj, x, network_type, layers):
    network = network_type(50, 3, hidden=8, layers=layers)

    assert len(network.convs) == layers
    assert network(x, adj).shape == (NODE_COUNT, 3)
    torch.testing.assert_close(network(SparseTensor.from_dense(x), adj), network(x, adj))
    torch.testing.assert_close(network(x, torch.stack(adj.coo()[1::-1])), network(x, adj))


@pytest.mark.parametrize("form", ["dense", "sparse", "pattern"])
def test_input_dropout_drops_and_rescales_features(adj, x, form):
    network = GCN(50, 3, hidden=8, layers=1, input_dropout=0.75)
    inputs_seen = []
    network.convs[0].register_forward_pre_hook(lambda _, inputs: inputs_seen.append(inputs[0].to_dense()))
    sparse = SparseTensor.from_dense(x)

    network({"dense": x, "sparse": sparse, "pattern": sparse.set_value(None, layout="coo")}[form], adj)

    assert inputs_seen[0][x == 0].unique().tolist() == [0]
    assert inputs_seen[0][x == 1].unique().tolist() == [0, 4]
    assert inputs_seen[0].count_nonzero() / x.count_nonzero() == pytest.approx(0.25, abs=0.08)


def test_zero_layers_are_rejected():
    with pytest.raises(ValueError, match="at least 1, got 0"):
        GCN(4, 2, hidden=8, layers=0)


@pytest.mark.parametrize("skip", ["identity", "linear"])
@pytest.mark.parametrize(("norm", "dim"), [("batch", 0), ("layer", 1)])
def test_skip_norm_and_head_match_their_equation(adj, x, skip, norm, dim):
    network = SAGE(50, 3, hidden=8, layers=2, norm=norm, skip=skip, head="linear")
    h = x
    for index, conv in enumerate(network.convs):
        skipped = h @ network.skips[index].weight.T if skip == "linear" else h if index else 0
        h = conv(h, adj) + skipped
        h = ((h - h.mean(dim, keepdim=True)) / (h.var(dim, correction=0, keepdim=True) + 1e-5).sqrt()).relu()

    expected = h @ network.head.weight.T + network.head.bias
    torch.testing.assert_close(network(x, adj), expected)
    torch.testing.assert_close(network(SparseTensor.from_dense(x), adj), expected)


def test_invalid_choice_error_lists_the_choices():
    with pytest.raises(ValueError, match="skip must be one of none, identity, linear, got 'yes'"):
        GCN(4, 2, hidden=8, layers=2, skip="yes")
