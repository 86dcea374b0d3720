"""An ordinary PyG script, which does not import gnnsparse. It prints its first losses and its seconds per step."""

import json
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric.transforms import ToSparseTensor

path, device, input_format = sys.argv[1:]
edge_index, node_count = torch.load(path)
torch.manual_seed(0)
data = Data(x=torch.randn(node_count, 128), edge_index=edge_index, y=torch.randint(40, (node_count,))).to(device)
graph = ToSparseTensor()(data).adj_t if input_format == "adj_t" else data.edge_index
model = GCN(128, 256, num_layers=3, out_channels=40, dropout=0.5, cached=input_format == "adj_t").to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

losses, seconds = [], []
while len(seconds) < 5 or (sum(seconds[2:]) < 2 and len(seconds) < 200):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data.x, graph), data.y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    seconds.append(time.perf_counter() - start)
print(json.dumps({"losses": losses[:3], "seconds": statistics.median(seconds[2:])}))
