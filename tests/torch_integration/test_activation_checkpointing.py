"""Activation checkpointing does not change gradients."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gnnsparse.nn import GCNConv, SAGEConv, relu_dropout
from small_network import Network, append_gradients, create_adjacency, create_operands

pytestmark = pytest.mark.filterwarnings("error:.*Dynamo")


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_preserves_gradients(device, compiled):
    index, value, x = create_operands(device)
    network, adj = Network().to(device, x.dtype), create_adjacency(index, value)

    def run_checkpointed(x, adj):
        return checkpoint(network, x, adj, use_reentrant=False)

    actual = (torch.compile(run_checkpointed, fullgraph=True, backend="aot_eager") if compiled else run_checkpointed)(
        x, adj
    )
    assert_close(append_gradients(actual, (x, value)), append_gradients(network(x, adj), (x, value)))


@pytest.mark.parametrize("layer", [GCNConv, SAGEConv])
def test_selective_checkpointing_supports_a_lazy_layer_on_a_new_graph(device, layer):
    index, _, x = create_operands(device, torch.float32)
    conv, context = layer(-1, 8).to(device), partial(create_selective_checkpoint_contexts, [])
    actual = checkpoint(conv, x, index, use_reentrant=False)
    expected = checkpoint(conv, x, index.clone(), use_reentrant=False, context_fn=context)
    assert_close(append_gradients(actual, x), append_gradients(expected, x))


def test_checkpointing_recomputes_the_same_dropout_mask(device):
    x = torch.rand(100, device=device, requires_grad=True)
    out = checkpoint(lambda x: relu_dropout(x).square(), x, use_reentrant=False)
    assert_close(torch.autograd.grad(out.sum(), x)[0], 8 * x * (out != 0))
