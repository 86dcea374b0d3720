import weakref

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor
from gnnsparse.nn import (
    APPNP,
    GCNConv,
    GINConv,
    SAGEConv,
    gcn_norm,
    global_add_pool,
    global_max_pool,
    global_mean_pool,
    graph,
)
from reference import HALF_DTYPES, get_test_id


def create_gin(in_channels, out_channels, **options):
    return GINConv(torch.nn.Linear(in_channels, out_channels), eps=0.25, **options)


class Propagated(torch.nn.Module):
    def __init__(self, in_channels, out_channels, **options):
        super().__init__()
        self.appnp, self.lin = APPNP(3, 0.2, **options), GCNConv(in_channels, out_channels)

    def forward(self, x, graph):
        return self.lin(self.appnp(x, graph), graph)


all_layers = pytest.mark.parametrize("layer", [GCNConv, SAGEConv, create_gin, Propagated])


def create_ring(device, nodes=6):
    index = torch.arange(nodes, device=device)
    return torch.stack([index, index.roll(1)])


@pytest.mark.parametrize("autocast", [True, False], ids=["mixed", "true"])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
@all_layers
def test_two_layers_train_in_half_precision_close_to_fp32(device, layer, dtype, autocast):
    adj = SparseTensor.from_dense(torch.rand(50, 50, device=device).triu())
    layers, x = (
        torch.nn.ModuleList([layer(8, 32), layer(32, 4)]).to(device),
        torch.randn(50, 8, device=device),
    )

    def run(x):
        out = layers[1](layers[0](x, adj).tanh(), adj)
        return out, *torch.autograd.grad(out.float().square().sum(), list(layers.parameters()))

    expected = run(x)
    with torch.autocast(device, dtype, enabled=autocast):
        if not autocast:
            layers.to(dtype)
        results = run(x if autocast else x.to(dtype))
    assert results[0].dtype == dtype
    for actual, reference in zip(results, expected, strict=True):
        assert (actual - reference).norm() < 4 * torch.finfo(dtype).eps * reference.norm()


@pytest.mark.parametrize("channels", [(4, 9), (9, 4)], ids=str)
@pytest.mark.parametrize("aggr", ["mean", "max"])
@all_layers
def test_sparse_features_give_the_dense_result(device, layer, aggr, channels):
    conv, x = layer(*channels, aggr=aggr).to(device), torch.randn(6, channels[0], device=device).relu()
    assert_close(conv(SparseTensor.from_dense(x), create_ring(device)), conv(x, create_ring(device)))


@pytest.mark.parametrize("layer", [GCNConv, SAGEConv])
def test_lazy_layer_takes_its_width_from_the_input_or_a_state_dict(layer):
    first, second, x = layer(-1, 3), layer(-1, 3), torch.randn(6, 5)
    with torch.inference_mode():
        first_output = first(x, create_ring("cpu"))
    second.load_state_dict(first.state_dict())
    out = first(x, create_ring("cpu"))
    assert torch.equal(out, first_output)
    assert torch.equal(out, second(x, create_ring("cpu")))
    out.sum().backward()
    assert all(parameter.grad.any() for parameter in first.parameters())


@all_layers
def test_graph_first_seen_in_inference_mode_still_trains(device, layer):
    conv, edges = layer(4, 2).to(device), create_ring(device)
    x = torch.randn(6, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        expected = conv(x, edges)
    out = conv(x, edges)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), x)[0].any()


@pytest.mark.parametrize("nodes", [0, 3])
@all_layers
def test_graph_without_edges(device, layer, nodes):
    x = torch.randn(nodes, 4, device=device, requires_grad=True)
    out = layer(4, 2).to(device)(x, create_ring(device, 0))
    out.sum().backward()
    assert out.shape == (nodes, 2)
    assert x.grad.all()


def test_hooked_and_replaced_linear_modules_receive_pyg_inputs():
    conv, x, edges, seen = SAGEConv(4, 8), torch.randn(6, 4), create_ring("cpu"), []
    expected = conv(x, edges)
    with conv.lin_r.register_forward_hook(lambda _, __, out: seen.append(out.detach())):
        assert_close(conv(x, edges), expected)
    assert_close(seen, [x @ conv.lin_r.weight.t()])
    replacement = torch.nn.Linear(4, 8)
    replacement.load_state_dict(conv.lin_l.state_dict())
    conv.lin_l = replacement
    assert_close(conv(x, edges), expected)


@pytest.mark.parametrize("hooked", ["chain", "first"])
def test_hook_in_gin_network_receives_the_sum(hooked):
    conv, x, seen = GINConv(torch.nn.Sequential(torch.nn.Linear(4, 2))), torch.randn(6, 4), []
    expected = conv(x, create_ring("cpu"))
    (conv.nn if hooked == "chain" else conv.nn[0]).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    assert_close(conv(x, create_ring("cpu")), expected)
    assert_close(seen, [x + x.roll(-1, 0)])


def test_appnp_resamples_dropout_per_training_step(device):
    conv, x = APPNP(3, 0.0, dropout=0.5, normalize=False), torch.ones(4000, 1, device=device)
    out = conv(x, create_ring(device, 4000))
    assert out.unique().tolist() == [0, 8]
    assert out.mean().item() == pytest.approx(1, abs=0.2)
    assert torch.equal(conv.eval()(x, create_ring(device, 4000)), x)


@pytest.mark.parametrize("form", ["edge_index", "SparseTensor"])
def test_gin_appnp_and_pool_compile_without_graph_break(device, form):
    torch.compiler.reset()
    edges, batch = torch.randint(6, (2, 15), device=device), torch.tensor([0, 0, 0, 1, 1, 2], device=device)
    layers = torch.nn.ModuleList([create_gin(4, 6, train_eps=True), create_gin(6, 3), APPNP(2, 0.1)]).to(
        device, torch.float64
    )

    def run(x, graph):
        for layer in layers:
            x = layer(x, graph)
        return global_mean_pool(x, batch, 3)

    x = torch.randn(6, 4, dtype=torch.float64, device=device, requires_grad=True)
    argument = edges if form == "edge_index" else SparseTensor.from_edge_index(edges, sparse_sizes=(6, 6))
    outs = [variant(x, argument) for variant in (torch.compile(run, fullgraph=True, backend="aot_eager"), run)]
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), [x, *layers.parameters()])) for out in outs))


class TestPools:
    def test_half_precision_is_summed_in_fp32(self, device):
        x, batch = torch.ones(5000, 2, dtype=torch.bfloat16, device=device), torch.zeros(5000, device=device).long()
        assert global_add_pool(x, batch).tolist() == [[4992, 4992]]
        assert global_mean_pool(x, batch).tolist() == [[1, 1]]

    def test_changed_batch_is_seen(self, device):
        x, batch = torch.tensor([1.0, 2, 4], device=device), torch.tensor([0, 0, 1], device=device)
        assert global_add_pool(x, batch).tolist() == [3, 4]
        assert global_add_pool(x, batch, 3).tolist() == [3, 4, 0]
        batch.data[0] = 1
        assert global_add_pool(x, batch, 3).tolist() == [2, 5, 0]

    @pytest.mark.parametrize("pool", [global_add_pool, global_mean_pool, global_max_pool])
    def test_large_batch_is_permutation_invariant(self, device, pool):
        x = torch.randn(3000, 400, dtype=torch.float64, device=device, requires_grad=True)
        batch, order = torch.randint(1, 20, (3000,), device=device).sort()[0], torch.randperm(3000, device=device)
        outs = pool(x, batch, 22), pool(x[order], batch[order], 22)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))

    @pytest.mark.parametrize("pool", [global_add_pool, global_mean_pool, global_max_pool])
    def test_no_nodes(self, device, pool):
        x, batch = torch.ones(0, 2, device=device), torch.zeros(0, dtype=torch.int64, device=device)
        assert pool(x, batch).shape == (0, 2)
        assert pool(x, batch, 1).tolist() == pool(x, None).tolist() == [[0, 0]]


class TestEdgeIndexCache:
    def test_conversion_is_cached_and_freed_with_the_tensor(self):
        edges = create_ring("cpu")
        pattern = weakref.ref(graph.convert_edge_index(edges, (6, 6), "source_to_target")[0])
        assert graph.convert_edge_index(edges, (6, 6), "source_to_target")[0] is pattern()
        del edges
        assert pattern() is None

    def test_write_through_data_is_seen_even_with_cached_true(self, device):
        conv, edges, x = GCNConv(4, 2, cached=True).to(device), create_ring(device), torch.randn(6, 4, device=device)
        before = conv(x, edges)
        edges.data[0, 0] = 3
        assert not torch.equal(conv(x, edges), before)
        assert torch.equal(conv(x, edges), conv(x, edges.clone()))


class TestGcnNorm:
    def test_loops_keep_their_weight_and_repeated_ones_add_up(self, device):
        edges = torch.tensor([[0, 0, 1], [0, 0, 0]], device=device)
        weight = torch.tensor([1.0, 2.0, 1.0], device=device)
        expected = torch.tensor([[3 / 4, 1 / 8**0.5], [0, 1]], device=device)
        adj = SparseTensor.from_edge_index(edges, weight, (2, 2)).t()
        assert_close(gcn_norm(adj, improved=True).to_dense(), expected)
        assert_close(SparseTensor.from_edge_index(*gcn_norm(edges, weight, improved=True)).t().to_dense(), expected)

    def test_gradient_is_finite_where_a_degree_is_zero(self, device):
        weight = torch.tensor([0.0, 1, 1, 1, 1, 1], device=device, requires_grad=True)
        gcn_norm(create_ring(device), weight, add_self_loops=False)[1].sum().backward()
        assert weight.grad.isfinite().all()
        assert weight.grad.any()

    def test_negative_degree_is_reported(self, device):
        with pytest.raises(ValueError, match="node 5 has the negative degree -2"):
            gcn_norm(create_ring(device), torch.tensor([-3.0, 1, 1, 1, 1, 1], device=device))

    def test_autocast_does_not_round_the_weights(self, device):
        edges, weight = create_ring(device), torch.rand(6, device=device)
        with torch.autocast(device, torch.bfloat16):
            inside = gcn_norm(edges, weight)
        assert torch.equal(inside[1], gcn_norm(edges, weight)[1])

    def test_changing_a_result_does_not_change_the_next(self):
        adj = SparseTensor.from_edge_index(create_ring("cpu"))
        gcn_norm(adj).storage.value().zero_()
        assert_close(gcn_norm(adj).storage.value(), torch.full((12,), 0.5))

    def test_learnable_weights_pass_gradcheck_to_second_order(self, device):
        conv, edges = GCNConv(2, 2).to(device, torch.float64), create_ring(device)
        inputs = [(torch.rand(shape, device=device).double() + 0.5).requires_grad_() for shape in [(6, 2), (6,)]]
        assert torch.autograd.gradgradcheck(lambda x, weight: conv(x, edges, weight), inputs)


X, EDGES = torch.ones(6, 4), create_ring("cpu")
ADJ = SparseTensor.from_edge_index(EDGES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GCNConv(4, 2)(X[:5], EDGES), "bad edge_index.*index 5, but the matrix has 5"),
        (lambda: GCNConv(4, 2)(X, EDGES.t()), r"shape \(2, edges\); got \(6, 2\)"),
        (lambda: GCNConv(4, 2)(X, EDGES.float()), "int32 or int64 tensor; got torch.float32"),
        (lambda: GCNConv(4, 2)(X, EDGES, torch.ones(5)), r"edge_weight must have shape \(6,\)"),
        (lambda: GCNConv(4, 2)(X, ADJ, torch.ones(6)), "carries its own weights"),
        (lambda: GCNConv(4, 2)(X[:5], ADJ), r"adjacency has shape \(6, 6\)"),
        (lambda: GCNConv(3, 2)(X, ADJ), r"takes 3 features a node; got shape \(6, 4\)"),
        (lambda: GCNConv(4, 2)(X[0], ADJ), r"shape \(\.\.\., nodes, features\)"),
        (lambda: GCNConv(4, 2)((X, X), ADJ), "use SAGEConv"),
        (lambda: GCNConv(4, 2, flow="target_to_source")(X, ADJ), r"pass adj\.t\(\)"),
        (lambda: GCNConv(4, 2, add_self_loops=True, normalize=False), "only while normalising"),
        (lambda: gcn_norm(SparseTensor.from_dense(X)), "needs a square matrix"),
        (lambda: SAGEConv(4, 2, flow="target_to_source")((X, X), EDGES), r"pass edge_index\.flip"),
        (lambda: SAGEConv(4, 2, aggr="lstm"), "must be one of .*got 'lstm'"),
        (lambda: SAGEConv(4, 2)(X, EDGES, size=(6, 7)), "disagrees with the features"),
        (lambda: GINConv(4, 2), "nn must be a module or a function"),
        (lambda: create_gin(4, 2)((X, X[:, :1]), EDGES), "equally wide; got 4 and 1"),
        (lambda: APPNP(-1, 0.1), "K must not be negative"),
        (lambda: APPNP(2, 1.5), "between 0 and 1; got 1.5"),
        (lambda: APPNP(2, 0.1)(X[:5], ADJ), r"adjacency has shape \(6, 6\)"),
        (lambda: global_add_pool(X, EDGES[0, :5]), r"x must have size 5 in dimension -2.*got \(6, 4\)"),
        (lambda: global_add_pool(X, EDGES[0], 5), "batch must be at least 0 and below 5; got 5"),
        (lambda: global_add_pool(X, EDGES), "batch must have one dimension"),
        (lambda: global_add_pool(X, X[:, 0]), "batch must be an int32 or int64 tensor"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
