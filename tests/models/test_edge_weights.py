"""Edge weights are used by default in every training mode and in prediction."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.predictions import predict
from gnnsparse.models.training import launch
from training_runs import DETERMINISTIC_OPTIONS, assert_runs_close, read_result, run_commands, write_arrays

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def write_tables(node_count=600, class_count=3, degree=12):
    """Write a graph whose edges ignore the classes. Only the weights tell which edges stay within a class."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=node_count)
    source, target = np.unique(np.sort(rng.integers(node_count, size=(2, node_count * degree)), axis=0), axis=1)
    weight = np.where(y[source] == y[target], 5.0, 0.05)
    pd.DataFrame({"source": source, "target": target, "weight": weight}).to_csv("edges.csv", index=False)
    x = np.eye(class_count)[y] + rng.normal(scale=1.2, size=(node_count, class_count))
    nodes = pd.DataFrame(x).add_prefix("x").assign(kind=np.array(list("abc"))[y])
    nodes.rename_axis("id").to_csv("nodes.csv")
    return "--edges", "edges.csv", "--nodes", "nodes.csv"


@pytest.mark.parametrize("model", NETWORKS)
def test_model_gains_from_weights(command, device, model):
    options = *write_tables(), "--label", "kind", "--model", model, "--accelerator", device
    options += "--hidden", 16, "--epochs", 40, "--lr", 0.03, "--dropout", 0
    command(*options, "--out", "weighted")
    command(*options, "--unweighted", "--out", "unweighted")

    assert read_result("weighted")["test"] > read_result("unweighted")["test"] + 0.15
    assert "edge weights" in command(*options, "--unweighted", "--out", "weighted", "--resume", fails=True)


@pytest.mark.parametrize("model", NETWORKS)
def test_weighted_sampling_and_prediction_equal_full_batch(command, device, model):
    graph = *write_arrays("graph", weighted=True), "--accelerator", device
    options = *graph, *DETERMINISTIC_OPTIONS, "--model", model, *(("--hops", 2) if model == "appnp" else ())
    command(*options, "--out", "full")
    command(*options, "--fanout", -1, -1, "--keep-on", "host", "--out", "sampled")
    command(*graph, "--predict", "full/best.ckpt", "--keep-on", "host", "--out", "again")

    assert load_checkpoint("full/best.ckpt").info.is_weighted
    assert_runs_close("full", "sampled")
    probabilities = (pd.read_csv(f"{directory}/predictions.csv").probability for directory in ("again", "full"))
    pd.testing.assert_series_equal(*probabilities, rtol=0, atol=1e-4)


def test_weighted_tables_on_two_processes_equal_single_process(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = *write_tables(90, degree=3), "--label", "kind", *DETERMINISTIC_OPTIONS, "--accelerator", "cpu"
    commands = [(*options, "--model", model, "--out", f"{model}-2") for model in NETWORKS]
    launch.spawn_ranks(partial(run_commands, commands), "cpu", 2, 1)

    for model in NETWORKS:
        command(*options, "--model", model, "--out", model)
        assert_runs_close(model, f"{model}-2")


def test_predict_uses_weights_only_if_training_did(command):
    options = *write_arrays("graph", weighted=True), *DETERMINISTIC_OPTIONS, "--accelerator", "cpu"
    command(*options, "--out", "weighted")
    command(*options, "--unweighted", "--out", "unweighted")
    weighted, unweighted = (load_arrays(Path("graph"), unweighted=flag).data for flag in (False, True))

    checkpoint = load_checkpoint("unweighted/best.ckpt")
    assert predict(checkpoint, weighted).equal(predict(checkpoint, unweighted))
    with pytest.raises(TrainingError, match="trained with edge weights, but the graph has none"):
        predict(load_checkpoint("weighted/best.ckpt"), unweighted)
