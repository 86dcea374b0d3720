"""Custom layers, GINConv, APPNP and the pools against PyG: the same code on each library, in fp32."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gnnsparse.nn.utils
from benchmarks.peers import import_pyg
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor

WIDTH, HEADS = 64, 4
NODES_PER_GRAPH = 32  # for the pools
MAX_NNZ = 5_000_000  # above this, tensors of shape (nnz, features) exceed memory
TOLERANCE = 1e-3


def _build_custom_layers(base: Any, softmax: Callable[..., Tensor]) -> dict[str, nn.Module]:
    add_self_loops, degree = import_pyg().utils.add_self_loops, import_pyg().utils.degree

    class Convolution(base):
        """As in PyG's tutorial: each call creates a new edge_index, so nothing derived from it can be cached."""

        def __init__(self) -> None:
            super().__init__(aggr="add")
            self.lin = nn.Linear(WIDTH, WIDTH)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            looped_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
            scale = degree(looped_index[1], x.size(0)).rsqrt()
            return self.propagate(looped_index, x=self.lin(x), weight=scale[looped_index[0]] * scale[looped_index[1]])

        def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
            return weight[:, None] * x_j

    class EdgeConv(base):
        def __init__(self) -> None:
            super().__init__(aggr="max")
            self.mlp = _build_mlp(2 * WIDTH)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.propagate(edge_index, x=x)

        def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
            return self.mlp(torch.cat([x_i, x_j - x_i], dim=1))

    class Attention(base):
        def __init__(self) -> None:
            super().__init__(aggr="add", node_dim=0)
            self.lin, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * HEADS)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            x, score = self.lin(x).unflatten(1, (HEADS, -1)), self.score(x).chunk(2, dim=1)
            return self.propagate(edge_index, x=x, score=score).flatten(1)

        def message(self, x_j: Tensor, score_i: Tensor, score_j: Tensor, index: Tensor, size_i: int) -> Tensor:
            return softmax(F.leaky_relu(score_i + score_j, 0.2), index, None, size_i).unsqueeze(2) * x_j

    return {"custom GCN": Convolution(), "custom EdgeConv": EdgeConv(), "custom attention": Attention()}


def _build_mlp(in_channels: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_channels, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


def _build_calls(library: Any, softmax: Callable[..., Tensor], device: torch.device) -> dict[str, Any]:
    """Both libraries get the same weights."""
    torch.manual_seed(0)
    layers = _build_custom_layers(library.MessagePassing, softmax)
    layers |= {"GINConv": library.GINConv(_build_mlp(WIDTH)), "APPNP": library.APPNP(10, 0.1)}
    pools = {f"{kind} pool": getattr(library, f"global_{kind}_pool") for kind in ("add", "mean", "max")}
    return {**{name: layer.to(device) for name, layer in layers.items()}, **pools}


def _run_step(call: Any, x: Tensor, index: Tensor, is_new: bool) -> list[Tensor]:
    out = call(x, index.clone() if is_new else index)
    parameters = list(call.parameters()) if isinstance(call, nn.Module) else []
    return [out.detach(), *torch.autograd.grad(out, [x, *parameters], out.detach())]


def check_close(label: str, implementations: Mapping[str, Callable[[], list[Tensor]]]) -> None:
    results = implementations["gnnsparse"]()
    for peer in implementations.keys() - {"gnnsparse"}:
        for actual, expected in zip(results, implementations[peer](), strict=True):
            if not (actual - expected).norm() <= TOLERANCE * expected.norm():
                raise SystemExit(f"{label}: gnnsparse and {peer} disagree")


def measure_graph(name: str, adj: SparseTensor, budget: float) -> Iterator[Measurement]:
    """Forward and backward on a shuffled edge_index: the same tensor each time, and a new one as in mini-batches."""
    pyg = import_pyg()
    if adj.nnz() > MAX_NNZ:
        print(f"{name} has too many entries for the layers' messages", file=sys.stderr)
        return
    node_count, device = adj.size(0), adj.device()
    edge_index = torch.stack(adj.coo()[1::-1])[:, torch.randperm(adj.nnz(), device=device)]
    batch = torch.arange(node_count, device=device) // NODES_PER_GRAPH
    x = torch.randn(node_count, WIDTH, device=device, requires_grad=True)
    calls = {
        "gnnsparse": _build_calls(gnnsparse.nn, gnnsparse.nn.utils.softmax, device),
        "PyG": _build_calls(pyg.nn, pyg.utils.softmax, device),
    }
    for case in calls["gnnsparse"]:
        index = batch if case.endswith("pool") else edge_index
        for index_mode in ("same index", "new index"):
            implementations = {
                key: partial(_run_step, library_calls[case], x, index, index_mode == "new index")
                for key, library_calls in calls.items()
            }
            check_close(f"{case}, {name}", implementations)
            yield from compare_with_best_peer(
                "layers", case, f"{name}, {index_mode}", time_implementations(implementations, device.type, budget)
            )
