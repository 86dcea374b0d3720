"""Time and peak memory of loading random files: a data set in the layout and size of ogbn-products, or edge lists.

With --edges, `read_edge_list` is compared with `pandas.read_csv`, `pandas.factorize` and the same matrix constructor.
Each measurement runs in a new process. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import gzip
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gnnsparse import SparseTensor
from gnnsparse.atomic_write import write_atomically
from gnnsparse.datasets import ogb
from gnnsparse.datasets.staging import create_staging_directory
from gnnsparse.io import read_edge_list

NAME = "ogbn-products"
SPLIT_ENDS = (196_615, 235_938)
EDGES_PER_CHUNK, FEATURE_ROWS = 1 << 22, 1 << 15
EDGE_LIST_KINDS = ("integer ids", "string ids", "weights")
EDGES_PER_NODE = 10


def _compress_rows(rows: np.ndarray) -> bytes:
    return gzip.compress(pd.DataFrame(rows).to_csv(header=False, index=False).encode(), compresslevel=1)


def write_fake_products(directory: Path) -> None:
    """Edges are skewed and in no order. One block of features is repeated, which costs a parser the same."""
    (node_count, edge_count, feature_count), entry, rng = (
        ogb.PUBLISHED_SIZES[NAME],
        ogb.read_catalog_entry(NAME),
        np.random.default_rng(0),
    )

    def write_file(name: str, members: Iterable[bytes]) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (directory / f"{name}.csv.gz").open("wb") as file:
            file.writelines(members)

    node_of_rank = rng.permutation(node_count)
    counts = np.diff([*range(0, edge_count, EDGES_PER_CHUNK), edge_count])
    write_file(
        "raw/edge", (_compress_rows(node_of_rank[(node_count * rng.random((n, 2)) ** 1.6).astype(int)]) for n in counts)
    )
    block = rng.standard_normal((FEATURE_ROWS, feature_count), dtype=np.float32)
    write_file(
        "raw/node-feat",
        [_compress_rows(block)] * (node_count // FEATURE_ROWS) + [_compress_rows(block[: node_count % FEATURE_ROWS])],
    )
    write_file("raw/node-label", [_compress_rows(rng.integers(entry.class_count, size=node_count))])
    write_file("raw/num-node-list", [_compress_rows(np.array([node_count]))])
    write_file("raw/num-edge-list", [_compress_rows(np.array([edge_count]))])
    for part, members in zip(("train", "valid", "test"), np.split(np.arange(node_count), SPLIT_ENDS), strict=True):
        write_file(f"split/{entry.split_name}/{part}", [_compress_rows(members)])


def write_edge_list(path: Path, kind: str, edge_count: int) -> None:
    """Uniformly random edges in no order, under the header source,target[,weight]."""
    rng = np.random.default_rng(0)
    with write_atomically(path) as file:
        for start in range(0, edge_count, EDGES_PER_CHUNK):
            count = min(EDGES_PER_CHUNK, edge_count - start)
            ends = rng.integers(max(edge_count // EDGES_PER_NODE, 2), size=(count, 2))
            frame = pd.DataFrame(ends, columns=["source", "target"])
            if kind == "string ids":
                frame = "user_" + frame.astype(str)
            if kind == "weights":
                frame["weight"] = rng.random(count).round(6)
            file.write(frame.to_csv(index=False, header=start == 0).encode())


def read_with_pandas(path: Path) -> tuple[SparseTensor, np.ndarray]:
    """Ids stay in the order of their first occurrence, which saves the sort that `read_edge_list` does."""
    frame = pd.read_csv(path)
    codes, ids = pd.factorize(pd.concat([frame["source"], frame["target"]], ignore_index=True))
    value = torch.tensor(frame["weight"].to_numpy()) if "weight" in frame else None
    del frame
    source, target = torch.from_numpy(codes).view(2, -1)
    return SparseTensor(row=target, col=source, value=value, sparse_sizes=(len(ids), len(ids))), ids.to_numpy()


READERS = {"gnnsparse": read_edge_list, "pandas": read_with_pandas}


def read_memory_status(key: str) -> int:
    """Return VmRSS or VmHWM in bytes. Unlike ru_maxrss, they are not inherited from the parent process."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_once(path: Path, reader: str) -> None:
    """Print the nodes, entries, seconds, CPU seconds and peak bytes, and the bytes in use before loading."""
    initial_bytes, start, cpu_start = read_memory_status("VmRSS"), time.perf_counter(), time.process_time()
    if reader == "ogb":
        data = ogb.load_ogb(NAME, path).data
        data.x.sum()  # reads every feature, so that mapping the file hides no cost
        adj = data.adj
    else:
        adj, _ = READERS[reader](path)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(adj.size(0), adj.nnz(), seconds, cpu_seconds, read_memory_status("VmHWM"), initial_bytes)


def run_measurement(path: Path, reader: str, **environment: str) -> np.ndarray:
    command = [sys.executable, "-m", "benchmarks.loading", str(path), "--once", reader]
    return np.array(subprocess.check_output(command, env=os.environ | environment).split(), dtype=float)


def compare_edge_list_readers(root: Path, edge_counts: list[int], repeats: int) -> None:
    print("| Edges | File | Reader | Seconds | CPU seconds | Peak MB above the imports |\n|---|---|---|---|---|---|")
    root.mkdir(parents=True, exist_ok=True)
    for edge_count, kind in itertools.product(edge_counts, EDGE_LIST_KINDS):
        if not (path := root / f"{kind.replace(' ', '-')}-{edge_count}.csv").exists():
            write_edge_list(path, kind, edge_count)
        runs = [[run_measurement(path, reader) for reader in READERS] for _ in range(repeats)]
        medians = np.median(runs, axis=0)
        if not (medians[:, :2] == medians[0, :2]).all():
            raise SystemExit(f"the readers disagree on the node and entry counts of {path}: {medians[:, :2].tolist()}")
        for reader, (_, _, seconds, cpu_seconds, peak_bytes, initial_bytes) in zip(READERS, medians, strict=True):
            figures = f"{seconds:.2f} | {cpu_seconds:.2f} | {(peak_bytes - initial_bytes) / 1e6:,.0f}"
            print(f"| {edge_count:,} | {kind} | {reader} | {figures} |", flush=True)


def measure_products(root: Path) -> None:
    if not (directory := root / "ogbn_products").exists():
        with create_staging_directory(directory) as staging_directory:
            write_fake_products(staging_directory)
            staging_directory.rename(directory)
    with tempfile.TemporaryDirectory(dir=root) as cache:
        for attempt in ("first", "second"):
            start = time.perf_counter()
            node_count, nnz, seconds, _, peak_bytes, _ = run_measurement(root, "ogb", XDG_CACHE_HOME=cache)
            print(
                f"{attempt} load, {node_count:,.0f} nodes, {nnz:,.0f} entries: {seconds:.2f} s, {peak_bytes / 1e9:.2f} "
                f"GB at the peak; {time.perf_counter() - start:.2f} s with Python's start and imports"
            )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("root", type=Path, help="where the files are written, unless they exist; 5 GB for products")
    parser.add_argument("--edges", type=int, nargs="+", metavar="COUNT", help="compare edge lists of these sizes")
    parser.add_argument("--repeats", type=int, default=3, help="runs for each edge list; the median is reported")
    parser.add_argument(
        "--once", choices=["ogb", *READERS], help="load ROOT once in this process, and print raw figures"
    )
    arguments = parser.parse_args()
    if arguments.once:
        measure_once(arguments.root, arguments.once)
    elif arguments.edges:
        compare_edge_list_readers(arguments.root, arguments.edges, arguments.repeats)
    else:
        measure_products(arguments.root)


if __name__ == "__main__":
    main()
