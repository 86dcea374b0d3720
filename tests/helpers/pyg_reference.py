"""Creates a gnnsparse layer and PyG's layer with the same parameters, and compares them."""

import copy
from importlib import import_module

import torch
from torch.testing import assert_close

from gnnsparse import nn
from gnnsparse.dropin.patches import Patches
from gnnsparse.pyg.compatibility import import_pyg

import_pyg(Patches())  # The reference: PyG with its own kernels, without enable().
torch_geometric = import_module("torch_geometric")
pyg = torch_geometric.nn
NODE_COUNT = 23


def create_random_edges(device, sources=NODE_COUNT, targets=NODE_COUNT):
    """Directed and shuffled, with repeated edges, a few single self-loops and an isolated last node."""
    edges = torch.stack([torch.randint(sources - 1, (90,)), torch.randint(targets - 1, (90,))])
    edges = edges[:, edges[0] != edges[1]]
    edges = torch.cat([edges, edges[:, :5], torch.tensor([[1, 4, 7], [1, 4, 7]])], dim=1)
    return edges[:, torch.randperm(edges.size(1))].to(device)


def create_leaf(*shape, device):
    return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)


def create_layer_pair(name, device, *arguments, **options):
    reference = getattr(pyg, name)(*copy.deepcopy(arguments), **options).to(device, torch.float64)
    layer = getattr(nn, name)(*arguments, **options).to(device, torch.float64)
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter)
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def assert_same_results(layer, out, reference, expected, inputs):
    assert_close(out, expected)
    grad, names = torch.randn_like(out), [name for name, _ in reference.named_parameters()]
    gradients = [
        torch.autograd.grad(result, [*inputs, *map(layer.get_parameter, names)], grad, allow_unused=True)
        for layer, result in ((layer, out), (reference, expected))
    ]
    assert_close(*gradients)
