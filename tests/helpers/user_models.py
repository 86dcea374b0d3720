"""A layer and a network as a user would write them. They are importable, so that spawned ranks can load them."""

from itertools import pairwise

import torch

from gnnsparse.nn import MessagePassing, SAGEConv


class GatedConv(MessagePassing):
    """Written in PyG's idiom for a full graph, with no knowledge of blocks."""

    def __init__(self, in_channels, out_channels):
        super().__init__(aggr="mean")
        self.linear = torch.nn.Linear(in_channels, out_channels)
        self.gate = torch.nn.Linear(2 * out_channels, 1)

    def forward(self, x, edge_index):
        x = self.linear(x)
        return x + self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(torch.cat([x_i, x_j], dim=-1)).sigmoid() * x_j


class TwoLayerNetwork(torch.nn.Module):
    def __init__(self, in_channels, out_channels, hidden=16):
        super().__init__()
        self.first, self.second = SAGEConv(in_channels, hidden), SAGEConv(hidden, out_channels)
        self.call_count = 0

    def forward(self, x, adj):
        self.call_count += 1
        first_graph, second_graph = adj if isinstance(adj, list) else (adj, adj)
        return self.second(self.first(x, first_graph).relu(), second_graph)


class FullGraphNetwork(torch.nn.Module):
    """Has PyG's constructor parameters, and passes one graph to all its layers."""

    def __init__(self, in_channels, hidden_channels, num_layers, out_channels):
        super().__init__()
        widths = [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]
        self.convs = torch.nn.ModuleList(SAGEConv(*shape) for shape in pairwise(widths))

    def forward(self, x, adj):
        for conv in self.convs:
            x = conv(x, adj)
        return x
