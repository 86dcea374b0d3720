"""Write train.py's input and read its output, for the tests that compare runs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from gnnsparse import train
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.commands import train_on_rank

NODE_COUNT, TRAINING_NODE_COUNT = 120, 49
DETERMINISTIC_OPTIONS = ("--dropout", 0, "--hidden", 8, "--epochs", 5)


def write_arrays(directory, labels=1, classes=3, weighted=False):
    """Write a directed graph with some self-loops and empty rows, whose labels depend on the features."""
    rng = np.random.default_rng(0)
    adj = scipy.sparse.csr_array(
        (rng.random((NODE_COUNT, NODE_COUNT)) < 0.06) & (np.arange(NODE_COUNT) % 17 > 0)[:, None]
    )
    x = rng.normal(size=(NODE_COUNT, 12)).astype(np.float32)
    y = x[:, :classes].argmax(axis=1) if labels == 1 else np.where(x[:, -labels:] > 1, -1, x[:, :labels] > 0)
    parts = np.split(rng.permutation(NODE_COUNT), [TRAINING_NODE_COUNT, 90])
    arrays = {"rowptr": adj.indptr, "col": adj.indices, "x": x, "y": y}
    arrays |= zip(("train", "valid", "test"), parts, strict=True)
    if weighted:
        arrays["weight"] = rng.uniform(0.1, 3, adj.nnz).astype(np.float32)
    Path(directory).mkdir()
    for name, array in arrays.items():
        np.save(Path(directory, f"{name}.npy"), array)
    return "--dataset", directory


def assert_runs_close(directory, other):
    """Compare two runs that differ only in their order of summation."""
    for name in ("metrics.csv", "predictions.csv"):
        tables = (pd.read_csv(Path(path, name)) for path in (directory, other))
        pd.testing.assert_frame_equal(*tables, rtol=0, atol=1e-4)


def run_commands(commands, context):
    """Run several train.py commands on one rank, so that they share one launch of the processes."""
    for arguments in commands:
        train_on_rank(train.parse_command(list(map(str, arguments))), context)


def read_result(directory):
    return json.loads(Path(directory, "result.json").read_text())


def read_outcome(directory):
    """Return all of a run's output except its timings."""
    runs = [
        {key: value for key, value in run.items() if "seconds" not in key} for run in read_result(directory)["runs"]
    ]
    tables = [Path(directory, name).read_text() for name in ("metrics.csv", "predictions.csv")]
    weights = [load_checkpoint(Path(directory, name)).weights for name in ("best.ckpt", "last.ckpt")]
    return runs, tables, [{name: tensor.tolist() for name, tensor in state.items()} for state in weights]
