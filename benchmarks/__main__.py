"""Times gnnsparse against its fastest peers and checks every result. A ratio above 1 means gnnsparse is faster."""

import argparse
import csv
import platform
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import (
    dense_products,
    derived,
    graphs,
    layers,
    linalg,
    pyg,
    sampling,
    scatter,
    setup_costs,
    sparse_products,
    structure,
    training,
)
from benchmarks.report import Measurement, format_tables
from gnnsparse.kernels.cpu import INSTRUCTION_SETS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OPERATIONS = [
    *dense_products.OPERATIONS,
    "spspmm",
    "first-call",
    "schedule",
    "structure",
    "scatter",
    "layers",
    "derived",
    "pyg",
    "sampling",
    *linalg.GRAPH_OPERATIONS,
    *linalg.SYSTEM_OPERATIONS,
    *training.OPERATIONS,
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--data", type=Path, help="the directory of real graphs; without it only generated ones are timed")
    add("--graphs", nargs="+", choices=[*graphs.REAL, *graphs.GENERATED, "real", "generated"], metavar="GRAPH")
    add("--operations", nargs="+", choices=OPERATIONS, default=list(dense_products.OPERATIONS))
    add("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    add("--widths", nargs="+", type=int, default=[32, 47, 100, 128, 256])
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seed", type=int, default=0)
    add("--budget", type=float, default=0.5, help="seconds after which a case gets no further rounds")
    add("--csv", type=Path, help="a new file for the measured times")
    arguments = parser.parse_args()

    groups = {"real": list(graphs.REAL), "generated": graphs.GENERATED}
    requested = arguments.graphs or (groups if arguments.data else ["generated"])
    arguments.graphs = [name for item in requested for name in groups.get(item, [item])]
    if set(arguments.graphs) & set(graphs.REAL) and not (arguments.data and arguments.data.is_dir()):
        parser.error("the real graphs need --data, an existing directory")
    if "residuals" in arguments.operations and not (arguments.data and (arguments.data / "matrix_market").is_dir()):
        parser.error("residuals needs --data, with Matrix Market files in its subdirectory matrix_market")
    if set(arguments.operations) <= set(linalg.SYSTEM_OPERATIONS):
        arguments.graphs = []
    if arguments.csv and arguments.csv.exists():
        parser.error(f"{arguments.csv} already exists")
    return arguments


def run_benchmarks(arguments: argparse.Namespace) -> Iterator[Measurement]:
    dtypes = {name: DTYPES[name] for name in arguments.dtypes}
    torch.manual_seed(arguments.seed)
    if "residuals" in arguments.operations:
        yield from linalg.measure_residuals(arguments.data / "matrix_market", arguments.device)
    if "solve" in arguments.operations:
        yield from linalg.measure_solves(arguments.device, arguments.budget)
    for name in arguments.graphs:
        torch.manual_seed(arguments.seed)
        adj = graphs.load_graph(name, arguments.data, arguments.device, arguments.seed)
        print(f"{name}: {adj.size(0):,} nodes, {adj.nnz():,} entries", file=sys.stderr, flush=True)
        if dense_operations := [
            operation for operation in arguments.operations if operation in dense_products.OPERATIONS
        ]:
            yield from dense_products.measure_graph(
                name, adj, dense_operations, dtypes, arguments.widths, arguments.budget
            )
        if "first-call" in arguments.operations:
            yield from setup_costs.measure_first_call(name, adj, arguments.budget)
        if "schedule" in arguments.operations:
            yield from setup_costs.measure_schedule(name, adj, dtypes, arguments.widths, arguments.budget)
        if training_operations := [operation for operation in arguments.operations if operation in training.OPERATIONS]:
            yield from training.measure(name, adj, training_operations, arguments.budget)
        if "spspmm" in arguments.operations:
            yield from sparse_products.measure_graph(name, adj, dtypes, arguments.budget)
        if "structure" in arguments.operations:
            yield from structure.measure_graph(name, adj, arguments.budget)
        if "scatter" in arguments.operations:
            yield from scatter.measure_graph(name, adj, arguments.budget)
        if "layers" in arguments.operations:
            yield from layers.measure_graph(name, adj, arguments.budget)
        if "derived" in arguments.operations:
            yield from derived.measure_graph(name, adj, arguments.budget)
        if "sampling" in arguments.operations:
            yield from sampling.measure_graph(name, adj, arguments.budget)
        if set(arguments.operations) & set(linalg.GRAPH_OPERATIONS):
            yield from linalg.measure_graph(name, adj, arguments.operations, arguments.budget)
        if "pyg" in arguments.operations:
            yield from pyg.measure_graph(name, adj)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
    hardware = f"{platform.machine()}, {INSTRUCTION_SETS[-1]}, {arguments.threads} threads"
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if arguments.device == 'cuda' else hardware}\n")
    measurements: list[Measurement] = []
    try:
        for measurement in run_benchmarks(arguments):
            measurements.append(measurement)  # one at a time, so that an interrupt preserves the finished measurements
    finally:
        print(format_tables(measurements))
        if arguments.csv:
            with arguments.csv.open("w", newline="") as file:
                csv.writer(file).writerows([Measurement._fields, *measurements])


if __name__ == "__main__":
    main()
