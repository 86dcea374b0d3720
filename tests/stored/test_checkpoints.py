"""Checkpoints of every format version, written with torch 2.11. The files are never regenerated.

Each directory holds a run of 6 epochs, its predictions, and the metrics that the same release logged when it resumed
the run to 9 epochs. The tables have edge weights and a categorical column,
which format 1 does not use and format 2 does.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from gnnsparse import train
from gnnsparse.models.checkpoint import load_checkpoint

STORED = Path(__file__).parent
GRAPH = ["--edges", STORED / "tables/weighted_edges.csv", "--nodes", STORED / "tables/mixed_nodes.csv"]
NPZ = ["--dataset", STORED / "tables/graph.npz"]
SAMPLING = ["--fanout", 2, 2, "--batch-size", 16]
MODELS = ["gcn", "sage", "gat", "gatv2", "gin", "appnp"]
# Directory name: the options that select the data, and the remaining training options.
FORMAT_1_RUNS = {
    **{model: (GRAPH, ["--label", "kind", "--model", model]) for model in MODELS},
    **{
        f"{model}-sampled": (GRAPH, ["--label", "kind", "--model", model, *SAMPLING]) for model in ("gcn", "gin", "gat")
    },
    "npz": (NPZ, ["--model", "sage"]),
}
FORMAT_2_OPTIONS = ["--label", "kind", "--lr-schedule", "plateau", "--clip-norm", 1]
RUNS = {
    **{f"checkpoint-1/{name}": options for name, options in FORMAT_1_RUNS.items()},
    **{f"checkpoint-2/{model}": (GRAPH, [*FORMAT_2_OPTIONS, "--model", model]) for model in MODELS},
}


def run_command(*arguments):
    train.main([str(argument) for argument in arguments])


@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_reproduces_predictions(name, tmp_path, device):
    directory = STORED / name
    run_command("--predict", directory / "best.ckpt", *RUNS[name][0], "--accelerator", device, "--out", tmp_path)

    actual, expected = pd.read_csv(tmp_path / "predictions.csv"), pd.read_csv(directory / "predictions.csv")
    pd.testing.assert_frame_equal(actual, expected.drop(columns=["label", "split"]), atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_resumes_to_the_released_metrics(name, tmp_path):
    directory, (data_options, training_options) = STORED / name, RUNS[name]
    for file_name in ("best.ckpt", "last.ckpt"):
        shutil.copy(directory / file_name, tmp_path)
    options = "--hidden", 4, "--epochs", 9, "--accelerator", "cpu", "--out", tmp_path, "--resume"
    run_command(*data_options, *training_options, *options)

    actual, expected = pd.read_csv(tmp_path / "metrics.csv"), pd.read_csv(directory / "resumed_metrics.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-4)


def test_format_1_history_gains_an_unknown_validation_loss():
    path = STORED / "checkpoint-1/gcn/last.ckpt"
    checkpoint, stored_history = load_checkpoint(path), torch.load(path, weights_only=True)["runs"][0]["history"]

    assert checkpoint.runs[0].history[:, :3].equal(stored_history)
    assert checkpoint.runs[0].history[:, 3].isnan().all()
    assert not checkpoint.info.is_weighted
    assert load_checkpoint(STORED / "checkpoint-2/gcn/last.ckpt").info.is_weighted
