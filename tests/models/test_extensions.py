"""A user's layer, network and task train with no change to models/."""

import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist

from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.fit import fit
from gnnsparse.models.hyperparameters import USER_DATA_DEFAULTS
from gnnsparse.models.networks import build_network
from gnnsparse.models.predictions import predict
from gnnsparse.models.training import launch
from gnnsparse.models.training.hardware import select_device
from gnnsparse.models.training.results import Metric
from gnnsparse.models.training.task import Evaluation, Task
from gnnsparse.nn import SAGEConv
from training_runs import (
    DETERMINISTIC_OPTIONS,
    assert_runs_close,
    read_outcome,
    read_result,
    run_commands,
    write_arrays,
)
from user_models import TwoLayerNetwork

pytestmark = pytest.mark.usefixtures("in_empty_directory")

LAYER, NETWORK = "user_models:GatedConv", "user_models:TwoLayerNetwork"
ALL_NEIGHBOURS = "--fanout", -1, -1


@pytest.fixture
def data(device):
    return load_arrays(Path(write_arrays("graph")[1])).data.to(select_device(device), torch.float32)


@pytest.mark.parametrize("keep_on", ["device", "host"])
def test_new_layer_trains_full_batch_and_sampled(command, device, keep_on):
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, "--model", LAYER, "--accelerator", device
    command(*options, "--out", "full")
    command(*options, *ALL_NEIGHBOURS, "--keep-on", keep_on, "--out", "all")
    command(*options, "--fanout", 3, 2, "--batch-size", 16, "--keep-on", keep_on, "--out", "sampled")

    assert_runs_close("full", "all")
    assert "convs.0.gate.weight" in load_checkpoint("sampled/best.ckpt").weights
    for directory in ("full", "sampled"):
        loss = pd.read_csv(f"{directory}/metrics.csv").loss
        assert loss.iloc[-1] < 0.97 * loss[0]


def run_commands_without_unpickling(commands, context):
    def fail(*_, **__):
        raise AssertionError("a rank unpickled a message")

    dist.broadcast_object_list = dist.all_gather_object = pickle.loads = fail
    run_commands(commands, context)


def test_new_layer_and_network_train_on_two_processes_without_unpickling(command):
    common = *write_arrays("graph"), "--hidden", 8, "--epochs", 5, "--accelerator", "cpu", "--clip-norm", 0.1
    models = {"layer": (*common, "--model", LAYER, "--dropout", 0), "network": (*common, "--model", NETWORK)}
    modes = {"partitioned": (), "sampled": ALL_NEIGHBOURS}
    commands = [(*models[model], *modes[mode], "--out", f"{model}-{mode}") for model in models for mode in modes]
    launch.spawn_ranks(partial(run_commands_without_unpickling, commands), "cpu", 2, 1)

    for model, options in models.items():
        command(*options, "--out", model)
        for mode in modes:
            assert_runs_close(model, f"{model}-{mode}")
            assert read_result(f"{model}-{mode}")["settings"]["processes"] == 2


@pytest.mark.parametrize("fanout", [(), (5, 5)], ids=["full batch", "sampled"])
@pytest.mark.parametrize("in_channels", [12, -1], ids=["sized", "lazy"])
def test_fit_trains_user_network_and_never_replays_it(data, fanout, in_channels):
    network = TwoLayerNetwork(in_channels, 3)
    result = fit(network, data, replace(USER_DATA_DEFAULTS, epochs=30, fanout=fanout))
    assert network.call_count == 2 * 30 + (in_channels < 0)
    correct = network(data.x, data.adj).argmax(dim=1) == data.y

    assert result.network is network
    assert not network.training
    assert float(correct[data.split.test].double().mean()) == pytest.approx(result.test)
    assert result.history[-1].loss < 0.5 * result.history[0].loss


def test_network_with_pyg_parameter_names_takes_the_options(command):
    options = *write_arrays("graph"), "--model", "user_models:FullGraphNetwork", "--epochs", 1, "--accelerator", "cpu"
    command(*options, "--hidden", 5, "--layers", 3, "--out", "out")
    weights = load_checkpoint("out/best.ckpt").weights

    assert [len(weights[f"convs.{index}.lin_l.weight"]) for index in range(3)] == [5, 5, 3]
    assert "receives a list with a Block for each hop" in command(*options, "--fanout", 2, 2, fails=True)


def test_stacked_layer_class_receives_the_weighted_option():
    network = build_network(SAGEConv, 4, 3, {"hidden": 8, "layers": 2, "weighted": True})

    assert [conv.weighted for conv in network.convs] == [True, True]


def test_checkpoint_of_user_model_predicts_only_when_class_is_named(command, monkeypatch):
    graph = *write_arrays("graph"), "--accelerator", "cpu"
    command(*graph, "--model", NETWORK, "--epochs", 4, "--out", "reference")
    command(*graph, "--model", NETWORK, "--epochs", 2, "--out", "out")
    command(*graph, "--model", NETWORK, "--epochs", 4, "--out", "out", "--resume")
    command(*graph, "--predict", "out/best.ckpt", "--model", NETWORK, "--keep-on", "host", "--out", "again")

    assert read_outcome("out") == read_outcome("reference")
    assert pd.read_csv("again/predictions.csv").probability.equals(pd.read_csv("out/predictions.csv").probability)
    assert "do not fit GatedConv" in command(*graph, "--predict", "out/best.ckpt", "--model", LAYER, fails=True)

    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    content = torch.load("out/best.ckpt", weights_only=True)
    content["info"]["model"] = "planted:Network"
    torch.save(content, "planted.ckpt")
    assert "name it with --model" in command(*graph, "--predict", "planted.ckpt", fails=True)
    with pytest.raises(TrainingError, match="does not import by itself"):
        predict(load_checkpoint("planted.ckpt"), load_arrays(Path("graph")).data)
    assert not Path("imported").exists()


class RegressionTask(Task):
    """Predicts the first feature. Its metric is minimised, and it has no classes."""

    metric, baseline_name = Metric("rmse", "RMSE", is_maximized=False, is_fraction=False), "predicting 0"

    def __init__(self, data):
        self.graph, self.device = data, data.y.device

    def validate(self):
        assert self.graph.num_features

    def build_network(self, network_class, settings):
        return build_network(network_class, self.graph.num_features, 1, settings.get_network_options())

    def get_targets(self, nodes=None):
        return (self.graph.split.train,)

    def create_loader(self, settings, seed, context):
        return None

    def compute_loss(self, network, batch):
        return self.compute_squared_errors(network(batch.x, batch.graph), batch.targets[0]).sum()

    def count_loss_terms(self, targets):
        return len(targets[0])

    def evaluate(self, network, output):
        valid, test = (
            self.compute_squared_errors(output.rows, nodes).mean().double() for nodes in self.graph.split[1:]
        )
        return Evaluation(valid.sqrt(), test.sqrt(), valid)

    def compute_squared_errors(self, output, nodes):
        return (output[:, 0] - self.graph.x[:, 0]).index_select(0, nodes).square()

    compute_baseline_score = describe_data = write_predictions = None  # only train.py calls these


def test_new_task_with_minimised_metric_trains_and_stops_early(data):
    result = fit("sage", RegressionTask(data), replace(USER_DATA_DEFAULTS, hidden=16, early_stopping_epochs=10))

    assert result.valid == min(scores.valid for scores in result.history) < 0.7 * result.history[0].valid
    assert len(result.history) == result.best_epoch + 10
    output = result.network(data.x, data.adj).detach()
    assert float(RegressionTask(data).compute_squared_errors(output, data.split.valid).mean()) == pytest.approx(
        result.valid**2, rel=1e-4
    )
