"""Memory and traffic of each rank in training, on 1, 2 and 4 processes of this machine; and training out of core."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch
import torch.distributed as dist
from scipy.optimize import nnls

from gnnsparse.datasets import generated, ogb
from gnnsparse.datasets.array_cache import write_array
from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.models.hyperparameters import defaults
from gnnsparse.models.networks import SAGE
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training import launch
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.module import EpochListener
from gnnsparse.models.training.run import train_run

FANOUT, SEEDS = (15, 10, 5), 4096
PAPERS_CLASSES, HALF_BYTES = 172, 2
ROWS_PER_CHUNK = 4096


def write_graph(name: str, directory: Path, seeds: int = SEEDS, width: int = generated.FEATURES) -> None:
    """Write the generated graph as an array directory. Features are padded with zeros to `width`."""
    data = generated.load_generated(name)
    rowptr, col, _ = data.adj.csr()
    split = data.split._replace(train=data.split.train[:seeds])._asdict()
    for key, array in {"rowptr": rowptr, "col": col.int(), "y": data.y, **split}.items():
        np.save(directory / f"{key}.npy", array.numpy())
    padding = (0, 0), (0, width - generated.FEATURES)
    write_array(
        directory / "x.npy", (np.pad(rows.numpy(), padding) for rows in data.x.split(ROWS_PER_CHUNK)), np.float32
    )


def get_anonymous_bytes() -> int:
    """Return the resident memory that no file backs. The mapped graph is in the page cache, once for all ranks."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def record_peak_memory(measurements: dict[str, float]) -> Iterator[None]:
    before, is_finished = get_anonymous_bytes(), threading.Event()

    def poll_memory() -> None:
        while not is_finished.wait(0.002):
            measurements["memory MB"] = max(measurements.get("memory MB", 0), (get_anonymous_bytes() - before) / 1e6)

    threading.Thread(target=poll_memory).start()
    try:
        yield
    finally:
        is_finished.set()


def measure_rank(name: str, directory: Path, fanout: tuple[int, ...], context: DistributedContext) -> None:
    """Two epochs of SAGE in bf16. Traffic is what the second one's training steps hand to torch.distributed."""
    measurements: dict[str, float] = {}
    traffic: Counter[str] = Counter()
    networks: list[torch.nn.Module] = []
    all_to_all, all_reduce = dist.all_to_all_single, dist.all_reduce

    def add_traffic(kind: str, size: int) -> None:
        traffic[kind] += size * (len(networks) == 2 and networks[0].training)

    def count_all_to_all(
        out: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int], **options: Any
    ) -> None:
        add_traffic("rows sent MB", rows.nbytes - rows[: sent[context.rank]].nbytes)
        all_to_all(out, rows, received, sent, **options)

    def count_all_reduce(tensor: torch.Tensor, **options: Any) -> None:
        add_traffic("all-reduced MB", tensor.nbytes)
        all_reduce(tensor, **options)

    class TrafficListener(EpochListener):
        def on_epoch_start(self, module: Any) -> None:
            networks.append(module.network)
            measurements["steps"] = len(module.loop)
            if not fanout:
                partition = module.loop.partition
                measurements.update({"local rows": partition.adj.size(0), "boundary rows": partition.boundary_rows})

        def on_epoch_end(self, module: Any) -> None:
            measurements.update({kind: size / measurements["steps"] / 1e6 for kind, size in traffic.items()})

    with (
        record_peak_memory(measurements),
        mock.patch.multiple(dist, all_to_all_single=count_all_to_all, all_reduce=count_all_reduce),
    ):
        task = NodeTask(load_arrays(directory).to(torch.device("cpu"), torch.float32, True))
        settings = replace(defaults(name, fanout), epochs=2)
        train_run(task, SAGE, settings, "bf16", 0, listeners=[TrafficListener()], context=context)
    (directory / f"rank-{context.rank}.json").write_text(json.dumps(measurements))


def measure_ranks(name: str, directory: Path, fanout: tuple[int, ...], counts: list[int]) -> pd.DataFrame:
    """Return the mean over the ranks, for each rank count."""
    rows = {}
    for ranks in counts:
        launch.spawn_ranks(partial(measure_rank, name, directory, fanout), "cpu", ranks, 1)
        per_rank = [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
        rows[ranks] = pd.DataFrame(per_rank).mean()
    return pd.DataFrame(rows).T.rename_axis("ranks")


def estimate_papers100m(measured: pd.DataFrame) -> pd.DataFrame:
    """Memory per local row and per boundary row is fitted. Every entry is taken to name another remote node."""
    (per_local, per_boundary), _ = nnls(measured[["local rows", "boundary rows"]], measured["memory MB"])
    node_count, edge_count, feature_count = ogb.PUBLISHED_SIZES["ogbn-papers100M"]
    hidden = defaults("ogbn-papers100M").hidden
    row_bytes = HALF_BYTES * (feature_count + 2 * hidden + 2 * PAPERS_CLASSES)  # the features need no gradient
    print(f"Fitted: {per_local * 1e3:.1f} kB for each local row and {per_boundary * 1e3:.1f} kB for each boundary row")
    ranks = pd.Series([4, 16, 64, 256], index=[4, 16, 64, 256])
    local_rows = node_count / ranks
    boundary = np.minimum(node_count - local_rows, 2 * edge_count / ranks)
    memory, sent = (per_local * local_rows + per_boundary * boundary) / 1e3, boundary * row_bytes / 1e9
    return pd.DataFrame({"boundary rows, millions": boundary / 1e6, "memory GB": memory, "rows sent GB": sent})


def train_out_of_core(directory: Path, limit: int) -> None:
    def run_limited(*arguments: object, **options: Any) -> subprocess.CompletedProcess[bytes]:
        restrict = partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit))
        return subprocess.run([sys.executable, *map(str, arguments)], preexec_fn=restrict, **options)

    print(f"x.npy has {(directory / 'x.npy').stat().st_size / 1e9:.2f} GB; RLIMIT_DATA is {limit / 1e9:.2f} GB")
    loading = run_limited("-c", "import sys, numpy; numpy.load(sys.argv[1])", directory / "x.npy", capture_output=True)
    if b"MemoryError" not in loading.stderr:
        raise SystemExit("the limit does not keep a process from loading the features, so this would show nothing")
    options = "--model sage --fanout 10 5 --batch-size 128 --skip none --head conv --epochs 1 --accelerator cpu"
    run_limited(
        "-m", "gnnsparse.train", "--dataset", directory, *options.split(), "--out", directory / "out", check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("case", choices=["partitioned", "sampled", "out-of-core"])
    parser.add_argument("--graph", choices=generated.SHAPES, default="arxiv-like")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--features", type=int, default=4096, help="for out-of-core")
    parser.add_argument("--limit-gb", type=float, default=2, help="for out-of-core; a CUDA build of torch takes 1.1")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.case == "out-of-core":
            write_graph(arguments.graph, directory, 4 * SEEDS, arguments.features)
            return train_out_of_core(directory, int(arguments.limit_gb * 1e9))
        write_graph(arguments.graph, directory)
        measured = measure_ranks(
            arguments.graph, directory, FANOUT if arguments.case == "sampled" else (), arguments.ranks
        )
    print(f"Measured on {arguments.graph}, for each rank; traffic is for one step\n{measured.round(2).to_string()}")
    if arguments.case == "partitioned" and len(measured) > 1:
        print(f"ESTIMATE for ogbn-papers100M, for each rank\n{estimate_papers100m(measured).round(1).to_string()}")


if __name__ == "__main__":
    main()
