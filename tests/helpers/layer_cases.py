"""Built-in and custom layers that must give the same rows on a Block as on the full graph."""

import torch
from torch.nn import Linear

from gnnsparse.nn import (
    APPNP,
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    MessagePassing,
    SAGEConv,
    get_target_rows,
    handles_blocks,
)
from gnnsparse.nn.utils import softmax

WIDTH = 5


class GatedConv(MessagePassing):
    """Written for a full graph, as PyG's layers are."""

    def __init__(self):
        super().__init__("sum")
        self.neighbor, self.root = Linear(WIDTH, 3), Linear(WIDTH, 3)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.neighbor(x)) + self.root(x)

    def message(self, x_i, x_j, index, size_i, edge_weight):
        return softmax(x_i * x_j, index, num_nodes=size_i) * x_j * (1 if edge_weight is None else edge_weight[:, None])


class BlockAwareConv(GatedConv):
    @handles_blocks
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.neighbor(x)) + self.root(get_target_rows(x, edge_index))


class ProductConv(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message_and_aggregate(self, adj_t, x):
        return adj_t.matmul(x, self.aggr)

    def update(self, inputs, x):
        return inputs - x


class ResidualGCNConv(GCNConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index) + x


def disable_fusion(layer):
    layer.fuse = False
    return layer


LAYERS = {
    "gcn": lambda: GCNConv(WIDTH, 3),
    "widening gcn": lambda: GCNConv(WIDTH, 8, improved=True),
    "gcn without loops": lambda: GCNConv(WIDTH, 3, add_self_loops=False),
    "unnormalized gcn": lambda: GCNConv(WIDTH, 3, normalize=False),
    "gcn mean": lambda: GCNConv(WIDTH, 3, aggr="mean"),
    "sage": lambda: SAGEConv(WIDTH, 3),
    "sage sum": lambda: SAGEConv(WIDTH, 8, "sum"),
    "sage list": lambda: SAGEConv(WIDTH, 3, ["mean", "max"], project=True),
    "weighted sage": lambda: SAGEConv(WIDTH, 3, weighted=True),
    "gin": lambda: GINConv(Linear(WIDTH, 3), 0.3, train_eps=True),
    "weighted gin": lambda: GINConv(Linear(WIDTH, 8), weighted=True),
    "appnp": lambda: APPNP(1, 0.3),
    "gat": lambda: GATConv(WIDTH, 3, heads=2, residual=True),
    "gatv2": lambda: GATv2Conv(WIDTH, 3, heads=2, concat=False, share_weights=True),
    "gat with edge features": lambda: GATConv(WIDTH, 3, heads=2, edge_dim=1),
    "gatv2 with edge features": lambda: GATv2Conv(WIDTH, 3, heads=2, edge_dim=1),
    "general gcn": lambda: disable_fusion(GCNConv(WIDTH, 3)),
    "general sage": lambda: disable_fusion(SAGEConv(WIDTH, 3, weighted=True)),
    "general gin": lambda: disable_fusion(GINConv(Linear(WIDTH, 3))),
    "general appnp": lambda: disable_fusion(APPNP(1, 0.3)),
    "general gat": lambda: disable_fusion(GATConv(WIDTH, 3, heads=2, edge_dim=1)),
    "custom": GatedConv,
    "block-aware custom": BlockAwareConv,
    "custom product": lambda: ProductConv("mean"),
    "gcn subclass": lambda: ResidualGCNConv(WIDTH, WIDTH),
}


def create_layer(name, device):
    return LAYERS[name]().to(device, torch.float64)
