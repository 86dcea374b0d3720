"""Test score and time per epoch on real labelled graphs: train.py's GCN in bf16, and PyG's with the same settings.

With --public, the test accuracy of each model's defaults on the public splits of the citation graphs.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import measure_seconds_per_call
from benchmarks.training import BareEpoch, build_pyg_graph, get_pyg_conv
from gnnsparse.datasets import planetoid
from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.npz import load_npz
from gnnsparse.datasets.tables import Tables, load_tables
from gnnsparse.models.fit import fit
from gnnsparse.models.hyperparameters import USER_DATA_DEFAULTS, Hyperparameters, defaults
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.networks.stack import NORMS
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.hardware import PRECISIONS, get_feature_dtype, select_device
from gnnsparse.models.training.loops import Loop
from gnnsparse.models.training.optimization import create_adam

TIMED_EPOCHS, TIMED_ROUNDS = 15, 3
RETIMED_FORM_COUNT = 3  # PyG's fastest forms are timed again, since a short_settings probe is noisy


def _load_musae(stem: str, label: str, id_column: str, data: Path) -> Dataset:
    edges, nodes, features = (data / f"{stem}_{part}" for part in ("edges.csv", "target.csv", "features.json"))
    return load_tables(Tables(edges, nodes, [label], id_column, features))


def _load_cornell(data: Path) -> Dataset:
    return load_tables(Tables(data / "webkb_cornell/cornell.cites", data / "webkb_cornell/cornell.content", ["-1"]))


def _create_npz_loader(file: str) -> Callable[[Path], Dataset]:
    return lambda data: load_npz(data / file)


_MINESWEEPER, _CHAMELEON = (
    _create_npz_loader("minesweeper/minesweeper.npz"),
    _create_npz_loader("chameleon_filtered/chameleon_filtered.npz"),
)
CASES: dict[str, tuple[Callable[[Path], Dataset], Hyperparameters]] = {
    "facebook": (partial(_load_musae, "facebook_pages/facebook", "page_type", "id"), USER_DATA_DEFAULTS),
    "twitch": (partial(_load_musae, "twitch_engb/ENGB", "mature", "new_id"), USER_DATA_DEFAULTS),
    "cornell": (_load_cornell, USER_DATA_DEFAULTS),
    "cora": (_create_npz_loader("cora_npz/cora.npz"), USER_DATA_DEFAULTS),
    "actor": (_create_npz_loader("actor/actor.npz"), USER_DATA_DEFAULTS),
    "chameleon": (_CHAMELEON, USER_DATA_DEFAULTS),
    "minesweeper": (_MINESWEEPER, USER_DATA_DEFAULTS),
    # The settings of Luo, Shi and Wu (2024).
    "chameleon-published": (
        _CHAMELEON,
        replace(USER_DATA_DEFAULTS, layers=5, hidden=512, skip="none", dropout=0.2, lr=0.005, weight_decay=0.001),
    ),
    "minesweeper-published": (
        _MINESWEEPER,
        replace(USER_DATA_DEFAULTS, layers=12, norm="batch", dropout=0.2, weight_decay=0.0, epochs=2000),
    ),
}


class PygNetwork(nn.Module):
    """The equivalent of `ConvStack` with a linear head, built from PyG's and torch's layers."""

    def __init__(self, feature_count: int, class_count: int, settings: Hyperparameters) -> None:
        super().__init__()
        assert settings.head == "linear" and settings.skip != "identity" and settings.input_dropout == 0
        shapes = list(pairwise([feature_count, *[settings.hidden] * settings.layers]))
        self.convs = nn.ModuleList(get_pyg_conv("gcn")(*shape) for shape in shapes)
        self.skips = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes if settings.skip == "linear")
        self.norms = nn.ModuleList(NORMS[settings.norm](settings.hidden) for _ in shapes)
        self.head = nn.Linear(settings.hidden, class_count)
        self.dropout = settings.dropout

    def forward(self, x: Tensor, graph: tuple[Any, ...]) -> Tensor:
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            out = conv(x, *graph) + self.skips[index](x) if self.skips else conv(x, *graph)
            x = F.dropout(norm(out).relu(), self.dropout, self.training)
        return self.head(x)


class Form(NamedTuple):
    graph: str
    precision: str
    features: str


def _list_pyg_forms(data: NodeData) -> list[Form]:
    graphs = ["CSR", *["CSR with reduce"] * data.y.is_cpu]
    pairs = [*product(graphs, ("fp32", "bf16")), ("edge_index", "fp32"), ("edge_index", "autocast")]
    layouts = ["dense"] if isinstance(data.x, Tensor) else ["sparse", "dense"]
    return [Form(*pair, layout) for layout in layouts for pair in pairs]


def _create_pyg_epoch(data: NodeData, settings: Hyperparameters, form: Form) -> Callable[[], list[Tensor]]:
    """Return a function that runs one update and one evaluation, as train.py does."""
    device, dtype = data.y.device, torch.bfloat16 if form.precision == "bf16" else torch.float32
    network = PygNetwork(data.num_features, data.num_classes, settings).to(device, dtype)
    x = data.x.to_dense().to(dtype)
    graph = build_pyg_graph("gcn", data.adj, form.graph, dtype, network.convs)
    bare = BareEpoch(network, x.to_sparse_csr() if form.features == "sparse" else x, graph, data)
    optimizer = create_adam(network, settings.lr, settings.weight_decay)
    autocast = partial(torch.autocast, device.type, torch.bfloat16, form.precision == "autocast")

    def run_epoch() -> list[Tensor]:
        optimizer.zero_grad()
        with autocast():
            loss = bare.compute_loss()
        loss.backward()
        optimizer.step()
        with autocast():
            return bare.evaluate()

    return run_epoch


def _measure_pyg_score(data: NodeData, settings: Hyperparameters, seed: int) -> float:
    """Train in fp32, so that PyG loses no accuracy to rounding."""
    torch.manual_seed(seed)
    epoch = _create_pyg_epoch(data, settings, _list_pyg_forms(data)[0])
    history = [[float(score) for score in epoch()] for _ in range(settings.epochs)]
    return max(history, key=lambda scores: scores[0])[1]


def _format_percent(values: list[float]) -> str:
    return f"{100 * fmean(values):.2f}" + (f" ± {100 * stdev(values):.2f}" if len(values) > 1 else "")


def measure_public_score(name: str, root: Path, model: str, precision: str, runs: int, device: torch.device) -> str:
    data = planetoid.load_planetoid(name, root).to(device, get_feature_dtype(precision))
    return _format_percent(
        [fit(model, data, defaults(name, model=model), precision, seed).test for seed in range(runs)]
    )


def measure_scores(dataset: Dataset, settings: Hyperparameters, runs: int) -> str:
    def summarize_runs(score: Callable[[NodeData, int], float]) -> str:
        return _format_percent([score(dataset.select_split(seed), seed) for seed in range(runs)])

    gnnsparse_values = summarize_runs(lambda data, seed: fit("gcn", data, settings, "bf16", seed).test)
    pyg_values = summarize_runs(lambda data, seed: _measure_pyg_score(data, settings, seed))
    baseline = summarize_runs(lambda data, _: NodeTask(Dataset(dataset.name, data)).compute_baseline_score())
    return f"{NodeTask(dataset).metric.key} {gnnsparse_values}, PyG {pyg_values}, guessing {baseline}"


def measure_times(data: NodeData, settings: Hyperparameters) -> str:
    """Compare with the fastest of the forms that PyG can run."""
    device, probes = data.y.device.type, {}
    for form in _list_pyg_forms(data):
        try:
            epoch = _create_pyg_epoch(data, settings, form)
            first = measure_seconds_per_call(epoch, 1, device)
        except RuntimeError:  # torch lacks many sparse products in bf16
            continue
        is_too_slow = first > 10 * min(probes.values(), default=first)
        probes[form] = first if is_too_slow else min(measure_seconds_per_call(epoch, 1, device) for _ in range(3))
    epochs = {
        form: _create_pyg_epoch(data, settings, form)
        for form in sorted(probes, key=probes.__getitem__)[:RETIMED_FORM_COUNT]
    }
    short_settings, gnnsparse_values = replace(settings, epochs=Loop.warm_up_epochs + TIMED_EPOCHS), []
    pyg_values: dict[Form, list[float]] = {form: [] for form in epochs}
    for _ in range(TIMED_ROUNDS):
        gnnsparse_values.append(fit("gcn", data, short_settings, "bf16").seconds_per_epoch)
        for form, epoch in epochs.items():
            epoch()
            pyg_values[form].append(measure_seconds_per_call(epoch, TIMED_EPOCHS, device))
    seconds, fastest = min((median(values), form) for form, values in pyg_values.items())
    form_name = ", ".join(fastest)
    return f"{1000 * median(gnnsparse_values):.1f} ms an epoch, PyG {1000 * seconds:.1f} ms ({form_name} features)"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the directory of real graphs")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--measure", nargs="+", choices=["scores", "times"], default=["scores", "times"])
    add("--public", nargs="+", choices=planetoid.NAMES, help="these data sets instead of the cases")
    add("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="for --public")
    add("--precisions", nargs="+", choices=PRECISIONS, default=["32", "bf16"], help="for --public")
    add("--runs", type=int, default=5, help="seeds for each score")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")

    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    device = select_device(arguments.device)
    for name, model, precision in product(arguments.public or (), arguments.models, arguments.precisions):
        score = measure_public_score(name, arguments.data, model, precision, arguments.runs, device)
        print(f"{name}, {model}, {precision}: {score}", flush=True)
    for name in () if arguments.public else arguments.cases:
        load, settings = CASES[name]
        dataset = load(arguments.data).to(device, torch.float32)
        if "scores" in arguments.measure:
            print(f"{name}: {measure_scores(dataset, settings, arguments.runs)}", flush=True)
        if "times" in arguments.measure:
            print(f"{name}: {measure_times(dataset.data, settings)}", flush=True)


if __name__ == "__main__":
    main()
