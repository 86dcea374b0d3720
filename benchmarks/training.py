"""A training step of a 128-256-256-40 network with ReLU, dropout 0.5 and fused Adam, against PyG's fastest form."""

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import import_pyg
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import measure_peak_bytes, measure_seconds_per_call, time_implementations
from gnnsparse import SparseTensor
from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import draw_random_split
from gnnsparse.models.hyperparameters import DEFAULTS
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.replay import EAGER_CALLS, ReplayedStep
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.experiment import Experiment
from gnnsparse.models.training.optimization import create_adam
from gnnsparse.models.training.output import OutputDirectory
from gnnsparse.models.training.resume import ExperimentConfig
from gnnsparse.models.training.task import Batch, NetworkOutput
from gnnsparse.nn import gcn_norm

SUMS, ATTENTION = ("gcn", "sage"), {"gat": "GATConv", "gatv2": "GATv2Conv"}
OPERATIONS = [*SUMS, *ATTENTION, "train.py"]
WIDTHS, HEADS, DROPOUT, LEARNING_RATE = (128, 256, 256, 40), 4, 0.5, 0.01
# Beyond this, PyG's tensors of edges times features do not fit, so only its CSR forms compete, and no attention.
MAX_EDGE_INDEX_NNZ = 5_000_000
CHECKED_NODES = 1000
TIMED_EPOCHS = {"cpu": 6, "cuda": 500}


class Network(nn.Module):
    """A stack of any library's layers, with torch's ReLU and dropout between them."""

    def __init__(self, conv: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(*sizes) for sizes in pairwise(WIDTHS))

    def forward(self, x: Tensor, graph: tuple[Any, ...]) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.dropout(conv(x, *graph).relu_(), DROPOUT, self.training)
        return self.convs[-1](x, *graph)


class BareEpoch:
    """The loss and the evaluation of train.py for any network, without Lightning."""

    def __init__(self, network: nn.Module, x: Tensor, graph: Any, data: NodeData) -> None:
        self._network, self._task = network, NodeTask(Dataset("benchmark", data))
        self._batch = Batch(x, graph, self._task.get_targets())

    def compute_loss(self) -> Tensor:
        return self._task.compute_loss(self._network, self._batch) / self._task.count_loss_terms(self._batch.targets)

    @torch.no_grad()
    def evaluate(self) -> list[Tensor]:
        output = NetworkOutput(self._network.eval()(self._batch.x, self._batch.graph))
        self._network.train()
        return list(self._task.evaluate(self._network, output))


class Setup(NamedTuple):
    network: nn.Module
    x: Tensor
    graph: Any
    autocast: bool = False
    compiled: bool = False
    replayed: bool = False


def _build_network(model: str) -> nn.Module:
    options = {"layers": len(WIDTHS) - 1, "dropout": DROPOUT, **({"heads": HEADS} if model in ATTENTION else {})}
    return NETWORKS[model](WIDTHS[0], WIDTHS[-1], hidden=WIDTHS[1], **options)


def _add_heads(conv: Callable[..., nn.Module]) -> Callable[[int, int], nn.Module]:
    """Hidden layers concatenate their heads, and the last has one."""
    return lambda inputs, outputs: (
        conv(inputs, outputs) if outputs == WIDTHS[-1] else conv(inputs, outputs // HEADS, HEADS)
    )


def _set_up_gnnsparse(model: str, data: NodeData, form: str) -> Setup:
    rowptr, col, _ = data.adj.csr()
    adj, x = SparseTensor(rowptr=rowptr, col=col, sparse_sizes=data.adj.shape), data.x.clone()
    if form == "edge_index":
        return Setup(_build_network(model), x, torch.stack([col, adj.storage.row()]), autocast=True)
    if form == "layers only":
        conv = NETWORKS[model].conv
        return Setup(Network(_add_heads(conv) if model in ATTENTION else conv), x, (adj,), autocast=True)
    return Setup(_build_network(model), x, adj.optimize(), autocast=True, replayed=form == "as in train.py")


def get_pyg_conv(model: str) -> Callable[[int, int], nn.Module]:
    pyg = import_pyg().nn
    if model in ATTENTION:
        return _add_heads(partial(getattr(pyg, ATTENTION[model]), add_self_loops=False))
    return partial(pyg.GCNConv, normalize=False) if model == "gcn" else pyg.SAGEConv


def build_pyg_graph(
    model: str, adj: SparseTensor, form: str, dtype: torch.dtype, convs: Iterable[Any]
) -> tuple[Any, ...]:
    """Return the graph arguments for `convs`, with the normalisation and self-loops already applied."""
    adj = adj.set_diag() if model in ATTENTION else adj
    adj = gcn_norm(adj.set_value(torch.ones(adj.nnz(), device=adj.device()))) if model == "gcn" else adj
    rowptr, col, value = adj.csr()
    value = torch.ones_like(col, dtype=dtype) if value is None else value.to(dtype)
    if form.endswith("edge_index"):
        edge_index = torch.stack([col, adj.storage.row()])
        return (edge_index, value) if model == "gcn" else (edge_index,)
    if (
        form == "CSR with reduce"
    ):  # what PyG runs for a torch_sparse matrix on the CPU, without the conversion in each call
        for layer in convs:
            layer.message_and_aggregate = lambda adj_t, x: torch.sparse.mm(adj_t, x, "sum")
    return (torch.sparse_csr_tensor(rowptr, col, value, adj.shape, check_invariants=False),)


def _set_up_pyg(model: str, data: NodeData, form: str, precision: str) -> Setup:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    network, x = Network(get_pyg_conv(model)).to(dtype), data.x.to(dtype, copy=True)
    graph = build_pyg_graph(model, data.adj, form, dtype, network.convs)
    return Setup(network, x, graph, autocast=precision == "autocast", compiled=form.startswith("compiled"))


def _list_pyg_forms(model: str, data: NodeData) -> list[tuple[str, str]]:
    """Return PyG's (graph form, precision) pairs. The first is in fp32."""
    fits = data.adj.nnz() <= MAX_EDGE_INDEX_NNZ
    if model in ATTENTION and not fits:
        return []
    forms = [("edge_index" if model in ATTENTION else "CSR", precision) for precision in ("fp32", "bf16")]
    if data.y.is_cpu and model == "gcn":
        forms += [("CSR with reduce", "fp32"), ("CSR with reduce", "bf16")]
    if data.y.is_cuda and fits:
        forms += [("compiled edge_index", precision) for precision in ("fp32", "bf16", "autocast")]
    return forms


def _create_step(setup: Setup, data: NodeData, with_evaluation: bool = False) -> Callable[[], Tensor]:
    device = data.y.device
    optimizer = create_adam(setup.network, LEARNING_RATE)
    network: Any = torch.compile(setup.network) if setup.compiled else setup.network
    bare = BareEpoch(network, setup.x, setup.graph, data)
    autocast = partial(torch.autocast, device.type, torch.bfloat16, setup.autocast)

    def run_step() -> Tensor:
        optimizer.zero_grad()
        with autocast():
            loss = bare.compute_loss()
        loss.backward()
        optimizer.step()
        with autocast():
            return torch.stack(bare.evaluate()) if with_evaluation else loss.detach()

    return ReplayedStep(run_step, device) if setup.replayed else run_step


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # on a GPU: features, graph, caches, weights and a step's activations
    logits: Tensor  # of some nodes, before training


def _measure_cost(prepare: Callable[[], Setup], data: NodeData, weights: dict[str, Tensor], budget: float) -> Cost:
    """Implementations are measured one at a time, since they may not fit in memory together."""
    device = data.y.device
    gc.collect()
    torch.compiler.reset()
    before = torch.cuda.memory_allocated() if data.y.is_cuda else 0
    setup = prepare()
    setup.network.to(device).load_state_dict(weights)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, setup.autocast):
        logits = setup.network.eval()(setup.x, setup.graph)[:CHECKED_NODES].float().clone()
    setup.network.train()
    step = _create_step(setup, data)
    for _ in range(EAGER_CALLS + 1 if data.y.is_cuda else 2):
        if not step().isfinite():
            raise SystemExit("a loss is not finite")
    peak = torch.cuda.memory_allocated() - before + measure_peak_bytes(step) if data.y.is_cuda else 0
    return Cost(time_implementations({"step": step}, device.type, budget)["step"], peak, logits)


def _check_logits(case: str, actual: Tensor, expected: Tensor) -> None:
    if not (actual - expected).norm() < 0.02 * expected.norm():
        raise SystemExit(f"{case}: gnnsparse's result differs from PyG's")


@torch.no_grad()
def _check_first_layer(name: str, model: str, data: NodeData) -> None:
    """Compare a few nodes' outputs, for graphs on which PyG cannot store all messages."""
    device = data.y.device
    layer, pyg_layer = _build_network(model).convs[0].to(device), get_pyg_conv(model)(*WIDTHS[:2]).to(device)
    pyg_layer.load_state_dict(layer.state_dict())
    graph = build_pyg_graph(model, data.adj.narrow(0, 0, CHECKED_NODES), "edge_index", data.x.dtype, [pyg_layer])
    with torch.autocast(device.type, torch.bfloat16):
        actual = layer(data.x, data.adj)[:CHECKED_NODES]
    _check_logits(f"{name}, {model}, first layer", actual, pyg_layer(data.x, *graph)[:CHECKED_NODES])


def _measure_step(name: str, model: str, data: NodeData, budget: float) -> Iterator[Measurement]:
    cost = partial(_measure_cost, data=data, weights=_build_network(model).state_dict(), budget=budget)
    peers: dict[str, Cost] = {}
    for form, precision in _list_pyg_forms(model, data):
        try:
            peers[f"PyG {form} {precision}"] = cost(partial(_set_up_pyg, model, data, form, precision))
        except RuntimeError as error:
            print(f"{name}, {model}: PyG {form} {precision} fails: {str(error).splitlines()[0][:90]}")
    forms = ["eager"]
    if peers:
        forms += ["layers only", "edge_index"] + ["as in train.py"] * data.y.is_cuda
    costs = {form: cost(partial(_set_up_gnnsparse, model, data, form)) for form in forms}
    costs.setdefault("as in train.py", costs["eager"])
    for form, actual in {**costs, **peers}.items():
        memory = f", {actual.peak_bytes / 1e9:.2f} GB" if actual.peak_bytes else ""
        print(f"{name}, {model}, {form}: {actual.seconds * 1e3:.2f} ms{memory}", flush=True)
    if not peers:
        if model in ATTENTION:
            _check_first_layer(name, model, data)
        return

    expected = next(iter(peers.values())).logits
    for form, actual in costs.items():
        _check_logits(f"{name}, {model}, {form}", actual.logits, expected)
    times = {peer: actual.seconds for peer, actual in peers.items()}
    for form in ("as in train.py", "eager", "layers only"):
        yield from compare_with_best_peer(f"step, {form}", name, model, {**times, "gnnsparse": costs[form].seconds})
    seconds = costs["eager"].seconds, "our step on a SparseTensor", costs["edge_index"].seconds
    yield Measurement("step, time given an edge_index (lower is better)", name, model, *seconds)
    if data.y.is_cuda:
        peaks = {peer: actual.peak_bytes for peer, actual in peers.items()}
        yield from compare_with_best_peer(
            "step, peak bytes", name, model, {**peaks, "gnnsparse": costs["eager"].peak_bytes}
        )


def _measure_loop(name: str, model: str, data: NodeData) -> Measurement:
    """Compare an epoch of train.py with the same update and evaluation, also replayed, without Lightning."""
    device, epochs = data.y.device, TIMED_EPOCHS[data.y.device.type]
    setup = Setup(_build_network(model).to(device), data.x, data.adj.optimize(), autocast=True, replayed=True)
    epoch = _create_step(setup, data, with_evaluation=True)
    for _ in range(EAGER_CALLS + 1):
        epoch()
    bare = measure_seconds_per_call(epoch, epochs, device.type)
    del epoch
    settings = replace(DEFAULTS["arxiv-like"], epochs=EAGER_CALLS + 1 + epochs)
    with tempfile.TemporaryDirectory() as directory:
        config, task = (
            ExperimentConfig(model, NETWORKS[model], settings, "bf16", device.type, range(1)),
            NodeTask(Dataset(name, data)),
        )
        experiment = Experiment(config, task, OutputDirectory(Path(directory)))
        experiment.train(name)
    seconds = experiment.runs[0].summarize(task.metric).seconds_per_epoch
    return Measurement("train.py, time (lower is better)", name, model, bare, "a bare loop", seconds)


def measure(name: str, adj: SparseTensor, operations: Sequence[str], budget: float) -> Iterator[Measurement]:
    node_count, device = adj.size(0), adj.device()
    x, y = torch.randn(node_count, WIDTHS[0], device=device), torch.randint(WIDTHS[-1], (node_count,), device=device)
    data = NodeData(adj, x, y, WIDTHS[-1], draw_random_split(node_count, train=0.5, valid=0.25, seed=0)).to(
        device, x.dtype
    )
    for model in (*SUMS, *ATTENTION):
        if model in operations:
            yield from _measure_step(name, model, data, budget)
        if "train.py" in operations and model in SUMS:
            yield _measure_loop(name, model, data)
