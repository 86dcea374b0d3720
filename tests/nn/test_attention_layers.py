"""GATConv and GATv2Conv under autocast and torch's transforms, and what they keep in memory."""

import io
from functools import partial

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from gnnsparse import SparseTensor
from gnnsparse.nn import GATConv, GATv2Conv
from reference import HALF_DTYPES, get_test_id

NODE_COUNT = 12
pytestmark = pytest.mark.filterwarnings("error:.*Dynamo")
all_layers = pytest.mark.parametrize("layer", [GATConv, GATv2Conv])


def create_inputs(device, dtype=torch.float64, edges=40):
    x = torch.randn(NODE_COUNT, 4, dtype=dtype, device=device, requires_grad=True)
    return x, torch.randint(NODE_COUNT, (2, edges), device=device)


def to_matrix(edge_index):
    return SparseTensor.from_edge_index(edge_index.flip(0), sparse_sizes=(NODE_COUNT, NODE_COUNT))


def append_gradients(out, leaves):
    return out, *torch.autograd.grad(out.square().sum(), leaves)


class Network(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = GATConv(4, 3, heads=2, dropout=dropout, residual=True)
        self.second = GATv2Conv(6, 2, heads=2, concat=False)

    def forward(self, x, graph):
        return self.second(self.first(x, graph).tanh(), graph)


@all_layers
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
@pytest.mark.parametrize("options", [{}, {"edge_dim": 2, "concat": False}], ids=["fused", "unfused"])
def test_autocast(device, layer, dtype, options):
    conv, (x, edges) = (
        layer(4, 8, heads=2, negative_slope=1.0, **options).to(device),
        create_inputs(device, torch.float32),
    )
    arguments, leaves = (x, edges, torch.rand(40, 2, device=device) if options else None), [x, *conv.parameters()]
    with torch.autocast(device, dtype):
        out = conv(*arguments)
    assert out.dtype is dtype
    for actual, expected in zip(
        *(append_gradients(variant, leaves) for variant in (out.float(), conv(*arguments))), strict=True
    ):
        assert (actual - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm().clamp(min=1)


@all_layers
def test_nothing_is_saved_for_an_edge(device, layer):
    conv, sizes = layer(4, 8, heads=2, dropout=0.5).to(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda x: x):
        conv(*create_inputs(device, torch.float32, edges=5000))
    assert max(sizes) == NODE_COUNT * 16


@all_layers
def test_dropout_follows_the_seed_and_the_mode(device, layer):
    conv, arguments = layer(4, 8, heads=2, dropout=0.5).to(device), create_inputs(device, torch.float32)
    torch.manual_seed(1)
    first, second = conv(*arguments), conv(*arguments)
    torch.manual_seed(1)
    assert_close(conv(*arguments, return_attention_weights=True)[0], first)
    assert not torch.allclose(first, second)
    assert torch.equal(conv.eval()(*arguments), conv(*arguments))


@all_layers
def test_backward_pass_that_runs_unfused_drops_the_same_edges(device, layer):
    x, edges = create_inputs(device)
    out = layer(4, 3, heads=2, dropout=0.5).to(device, x.dtype)(x, edges)
    backward, grad = partial(torch.autograd.grad, out, x, retain_graph=True), torch.randn_like(out)
    (expected,) = backward(grad)
    with FlopCounterMode(display=False):
        assert_close(backward(grad, create_graph=True)[0], expected)
    assert_close(func.vmap(backward)(grad[None])[0][0], expected)


@all_layers
def test_result_supports_inplace_operations(device, layer):
    x, edges = create_inputs(device)
    conv = layer(4, 3, heads=2).to(device, x.dtype)
    assert_close(append_gradients(conv(x, edges).relu_(), [x]), append_gradients(conv(x, edges).relu(), [x]))
    assert not conv(x, edges).detach_().requires_grad


@all_layers
def test_reset_preserves_subclass_parameters(layer):
    conv = layer(4, 3)
    conv.activation, conv.gate = torch.nn.ReLU(), torch.nn.Parameter(torch.ones(1))
    conv.reset_parameters()
    assert conv.gate == 1


@pytest.mark.parametrize(("form", "compiler"), [(to_matrix, "aot_eager"), (torch.clone, "inductor")])
def test_compiles_without_graph_break(device, form, compiler):
    torch.compiler.reset()
    network, (x, edges) = Network().to(device, torch.float64), create_inputs(device)
    compiled, leaves = torch.compile(network, fullgraph=True, backend=compiler), [x, *network.parameters()]
    for graph in (form(edges), form(create_inputs(device)[1])):
        assert_close(append_gradients(compiled(x, graph), leaves), append_gradients(network(x, graph), leaves))


def test_compiled_dropout_and_edge_features(device):
    torch.compiler.reset()
    (x, edges), edge_attr = create_inputs(device), torch.rand(40, 2, dtype=torch.float64, device=device)
    dropping, with_edges = (module.to(device, x.dtype) for module in (Network(0.5), GATConv(4, 3, edge_dim=2)))
    for module, arguments, full in [(dropping, (x, edges), True), (with_edges, (x, edges, edge_attr), False)]:
        results = []
        for variant in (module, torch.compile(module, fullgraph=full, backend="aot_eager")):
            torch.manual_seed(1)
            results.append(append_gradients(variant(*arguments), [x]))
        assert_close(*results)


def test_exported_network_takes_another_graph(device):
    network, file = Network().to(device, torch.float64), io.BytesIO()
    torch.export.save(torch.export.export(network, tuple(variant.detach() for variant in create_inputs(device))), file)
    loaded, (x, edges) = torch.export.load(file).module(), create_inputs(device)
    assert_close(append_gradients(loaded(x, edges), [x]), append_gradients(network(x, edges), [x]))
    with pytest.raises(RuntimeError, match=r"forward-mode|functorch"):
        func.jvp(lambda x: loaded(x, edges), (x.detach(),), (x.detach(),))


def test_torch_func_and_forward_mode(device):
    x, edges = create_inputs(device)
    function, x = partial(Network().to(device, x.dtype), graph=edges), x.detach()
    jacobian = torch.autograd.functional.jacobian(function, x)
    assert_close(func.jacrev(function)(x), jacobian)
    assert_close(func.jvp(function, (x,), (x,))[1], (jacobian * x).sum((2, 3)))
    assert_close(func.vmap(function)(torch.stack([x, 2 * x])), torch.stack([function(x), function(2 * x)]))
    with torch.autograd.forward_ad.dual_level():
        dual = function(torch.autograd.forward_ad.make_dual(x, x))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (jacobian * x).sum((2, 3)))


@pytest.mark.parametrize("options", [{}, {"context_fn": partial(create_selective_checkpoint_contexts, [])}])
def test_checkpointing_repeats_the_dropout(device, options):
    network, (x, edges), results = Network(0.5).to(device, torch.float64), create_inputs(device), []
    for call in (partial(checkpoint, network, use_reentrant=False, **options), network):
        torch.manual_seed(1)
        results.append(append_gradients(call(x, edges), [x]))
    assert_close(*results)


@pytest.mark.cuda
def test_cuda_graph_replays_both_passes():
    network, (x, edges) = Network().to("cuda", torch.float64), create_inputs("cuda", edges=2000)
    adj, graph, stream = to_matrix(edges), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            append_gradients(network(x, adj), [x])
    with torch.cuda.graph(graph):
        out, grad = append_gradients(network(x, adj), [x])
    x.detach().mul_(2)
    graph.replay()
    fresh = x.detach().clone().requires_grad_()
    assert_close((out, grad), append_gradients(network(fresh, adj), [fresh]))


@pytest.mark.parametrize("is_v2", [False, True])
def test_opcheck(device, is_v2):
    features = [torch.randn(NODE_COUNT, 2, 3, device=device, requires_grad=True) for _ in range(2)]
    first, second, bias = (torch.randn(2, 3, device=device, requires_grad=True) for _ in range(3))
    graph = "source_to_target", [create_inputs(device)[1]], [NODE_COUNT, NODE_COUNT], True
    arguments = (*graph, False, *features, first, None if is_v2 else second, bias, 0.2, 0.0, None)
    assert set(torch.library.opcheck(torch.ops.gnnsparse.attend, arguments).values()) == {"SUCCESS"}


@all_layers
def test_invalid_input_is_reported(layer):
    (x, edges), conv = create_inputs("cpu", torch.float32), layer(4, 3, edge_dim=2)
    for call, message in [
        (lambda: conv(x[None], edges), "without a batch"),
        (lambda: conv(x, edges + NODE_COUNT), "holds the index"),
        (lambda: conv(x, edges, torch.rand(39, 2)), r"edge_attr must have shape \(40, 2\)"),
        (lambda: conv(x, edges, torch.rand(40, 3)), r"edge_attr must have shape \(40, 2\)"),
        (lambda: layer(4, 3, dropout=1.5)(x, edges), "between 0 and 1"),
        (lambda: layer(4, 3, heads=0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
