"""A small random graph and a three-layer network, for the tests of torch's compilers and transforms."""

import torch

from gnnsparse import SparseTensor
from gnnsparse.nn import GCNConv, SAGEConv, relu_dropout

NODE_COUNT = 9


def create_edge_index(device, node_count=NODE_COUNT, edge_count=30):
    """Asymmetric and shuffled, with duplicate edges, some self-loops and a node without incoming edges."""
    index = torch.randint(node_count - 1, (2, edge_count))
    index[:, 0], index[:, 1], index[0, 2] = index[:, 3], 2, node_count - 1
    return index.to(device)


def create_adjacency(index, value=None, node_count=NODE_COUNT):
    return SparseTensor.from_edge_index(index.flip(0), value, (node_count, node_count))


def create_dense(index, value):
    return value.new_zeros(NODE_COUNT, NODE_COUNT).index_put((index[1], index[0]), value, accumulate=True)


def create_operands(device, dtype=torch.float64):
    index = create_edge_index(device)
    value = torch.rand(index.size(1), dtype=dtype, device=device).add_(0.1).requires_grad_()
    return index, value, torch.randn(NODE_COUNT, 4, dtype=dtype, device=device, requires_grad=True)


def append_gradients(out, inputs):
    return out, *torch.autograd.grad(out.square().sum(), inputs)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = GCNConv(4, 6), SAGEConv(6, 5, ["mean", "max"]), GCNConv(5, 2, True)

    def forward(self, x, graph, weight=None):
        x = relu_dropout(self.first(x, graph, weight), training=False)
        return self.third(self.second(x, graph).tanh(), graph)
