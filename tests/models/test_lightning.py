"""Lightning's callbacks, loggers and schedulers, in every precision, eagerly and on a CUDA graph."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from pytorch_lightning.loggers import CSVLogger
from torch.optim import lr_scheduler

from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.models.fit import fit
from gnnsparse.models.hyperparameters import USER_DATA_DEFAULTS, defaults
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.replay import ReplayedStep
from gnnsparse.models.training import loops
from gnnsparse.models.training.hardware import PRECISIONS, select_device
from training_runs import TRAINING_NODE_COUNT, write_arrays

pytestmark = pytest.mark.filterwarnings("error")

FULL_BATCH = replace(USER_DATA_DEFAULTS, hidden=8, epochs=8)
SAMPLED = replace(FULL_BATCH, fanout=(3, 2), batch_size=16, epochs=6)
BATCH_COUNT = -(-TRAINING_NODE_COUNT // SAMPLED.batch_size)
parametrize_mode = pytest.mark.parametrize("settings", [FULL_BATCH, SAMPLED], ids=["full batch", "sampled"])
parametrize_precision = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(params=["cpu", "cpu with static steps", pytest.param("cuda", marks=pytest.mark.cuda)])
def data(request, in_empty_directory, monkeypatch):
    """With static steps, the CPU runs the code that a GPU captures in a CUDA graph."""
    device = select_device(request.param.split()[0])
    if "static" in request.param:
        monkeypatch.setattr(loops, "CAPTURE_DEVICE_TYPE", "cpu")
    return load_arrays(Path(write_arrays("graph")[1])).data.to(device, torch.float32)


def flatten_parameters(network):
    return torch.cat([parameter.detach().flatten().float() for parameter in network.parameters()])


def get_gradient_norm(network):
    return float(torch.cat([parameter.grad.flatten().float() for parameter in network.parameters()]).norm())


@parametrize_mode
@parametrize_precision
def test_callback_sees_every_hook_and_changes_no_score(data, settings, precision):
    counts, steps = Counter(), []
    step_hooks = "on_train_batch_end", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
    epoch_hooks = "on_train_epoch_start", "on_validation_end", "on_train_epoch_end"
    hooks = {name: lambda *_, name=name: counts.update([name]) for name in step_hooks + epoch_hooks}
    callback = LambdaCallback(**hooks, on_train_end=lambda trainer, _: steps.append(trainer.global_step))
    result = fit("gcn", data, settings, precision, callbacks=[callback])
    step_count = settings.epochs * (BATCH_COUNT if settings.fanout else 1)

    assert counts == dict.fromkeys(step_hooks, step_count) | dict.fromkeys(epoch_hooks, settings.epochs)
    assert steps == [step_count]
    assert result.history == fit("gcn", data, settings, precision).history


@parametrize_precision
def test_early_stopping_model_checkpoint_and_learning_rate_monitor(data, precision):
    stopping, checkpoint = EarlyStopping("valid", mode="max", patience=5), ModelCheckpoint(monitor="valid", mode="max")
    settings, monitor = replace(FULL_BATCH, epochs=200, lr=0.05), LearningRateMonitor()
    result = fit("sage", data, settings, precision, callbacks=[stopping, checkpoint, monitor])
    saved = torch.load(checkpoint.best_model_path, weights_only=True)

    assert len(result.history) == result.best_epoch + 5 < settings.epochs
    assert saved["epoch"] + 1 == result.best_epoch
    expected = {f"network.{name}": tensor for name, tensor in result.network.state_dict().items()}
    torch.testing.assert_close(saved["state_dict"], expected, rtol=0, atol=0, check_device=False)
    assert set(monitor.lrs["lr-Adam"]) == {0.05}


@parametrize_precision
def test_clipping_callback_reads_unscaled_gradients_and_equals_clip_norm(data, precision):
    norms = []

    def clip_gradients(_, module, __):
        norms.append(get_gradient_norm(module))
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)

    result = fit(
        "gcn", data, FULL_BATCH, precision, callbacks=[LambdaCallback(on_before_optimizer_step=clip_gradients)]
    )

    assert 0.01 < min(norms) <= max(norms) < 10  # fp16's loss scale is 65,536
    assert result.history == fit("gcn", data, replace(FULL_BATCH, clip_norm=0.01), precision).history
    assert result.history != fit("gcn", data, FULL_BATCH, precision).history


@parametrize_mode
@pytest.mark.parametrize("source", ["callback", "scheduler"])
def test_learning_rate_change_after_capture_applies(data, settings, source):
    weights = []

    def finish_epoch(trainer, module):
        weights.append(flatten_parameters(module))
        if source == "callback" and trainer.current_epoch == 4:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    scheduler = (lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.0)) if source == "scheduler" else None
    fit("gcn", data, settings, callbacks=[LambdaCallback(on_train_epoch_end=finish_epoch)], scheduler=scheduler)

    assert not torch.equal(weights[3], weights[4])
    assert torch.equal(weights[4], weights[-1])


@parametrize_mode
@pytest.mark.parametrize("precision", ["32", "fp16"])
def test_lr_schedule_setting_equals_torch_scheduler(data, settings, precision):
    """On a GPU the setting's rate is an fp32 tensor inside the CUDA graph, so the two differ by rounding."""
    settings = replace(settings, dropout=0.0)
    actual = fit("gcn", data, replace(settings, lr_schedule="cosine"), precision)
    expected = fit(
        "gcn", data, settings, precision, scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, settings.epochs)
    )
    constant = fit("gcn", data, settings, precision)

    assert [scores.loss for scores in actual.history] == pytest.approx(
        [scores.loss for scores in expected.history], rel=5e-4
    )
    assert actual.history[-1].loss != pytest.approx(constant.history[-1].loss, rel=5e-3)


def test_plateau_scheduler_monitors_validation_score(data):
    monitor = LearningRateMonitor("epoch")
    settings = replace(FULL_BATCH, lr=1e-7, epochs=4)
    fit(
        "gcn", data, settings, callbacks=[monitor], scheduler=lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, 0)
    )

    assert monitor.lrs["lr-Adam"] == [1e-7, 1e-7, 5e-8, 2.5e-8]


@parametrize_mode
@pytest.mark.parametrize("callbacks", [[], [LambdaCallback()]], ids=["without callback", "with callback"])
def test_logger_receives_every_epoch(data, settings, callbacks):
    result = fit("gcn", data, settings, callbacks=callbacks, logger=CSVLogger("logs", "", ""))
    table = pd.read_csv("logs/metrics.csv")

    assert table["epoch"].tolist() == list(range(settings.epochs))
    actual = torch.tensor(table[["train_loss", "valid", "test", "valid_loss"]].to_numpy(), dtype=torch.float32)
    torch.testing.assert_close(actual, torch.tensor(result.history))


@pytest.mark.parametrize("precision", ["32", "fp16"])
def test_accumulated_batches_equal_one_large_batch(data, precision):
    data = data._replace(split=data.split._replace(train=data.split.train[:48]))
    settings = replace(SAMPLED, fanout=(-1, -1), dropout=0.0)
    actual = fit("sage", data, settings, precision, callbacks=[GradientAccumulationScheduler({0: 3})])
    expected = fit("sage", data, replace(settings, batch_size=48), precision)

    assert [scores.loss for scores in actual.history] == pytest.approx(
        [scores.loss for scores in expected.history], rel=2e-3
    )


def test_layer_frozen_after_capture_stops_changing(data):
    weights = []

    def finish_epoch(trainer, module):
        weights.append([flatten_parameters(part) for part in (module.network.convs, module.network.head)])
        if trainer.current_epoch == 4:
            module.network.convs.requires_grad_(False)

    fit("gcn", data, replace(FULL_BATCH, epochs=10), callbacks=[LambdaCallback(on_train_epoch_end=finish_epoch)])

    assert list(map(torch.equal, weights[4], weights[-1])) == [True, False]


@pytest.fixture
def replayed_steps(monkeypatch):
    """A list that receives the name of each step for which a CUDA graph would be captured."""
    names, initialize = [], ReplayedStep.__init__

    def record_step(self, step, device):
        names.append("evaluation" if "validation_step" in getattr(step, "__qualname__", "") else "update")
        initialize(self, step, device)

    monkeypatch.setattr(ReplayedStep, "__init__", record_step)
    return names


@parametrize_mode
@pytest.mark.parametrize("model", NETWORKS)
def test_unchanged_network_is_captured_once(data, settings, model, replayed_steps):
    settings = replace(defaults(None, settings.fanout, model), hidden=8, batch_size=16, epochs=3)
    fit(model, data, settings, callbacks=[LambdaCallback()])

    assert replayed_steps.count("update") == (data.y.device.type == loops.CAPTURE_DEVICE_TYPE)
    assert replayed_steps.count("evaluation") == (not settings.fanout)


def test_network_attribute_changed_after_capture_applies(data, replayed_steps):
    def finish_epoch(trainer, module):
        if trainer.current_epoch == 4:
            module.network.propagation.alpha, module.network.dropout = 1.0, 0.0

    settings = replace(defaults(None, model="appnp"), lr=1e-12, epochs=11)
    result = fit("appnp", data, settings, callbacks=[LambdaCallback(on_train_epoch_end=finish_epoch)])
    losses = torch.nn.functional.cross_entropy(result.network(data.x, data.adj), data.y, reduction="none").detach()

    assert result.history[-1].loss == pytest.approx(float(losses[data.split.train].mean()), rel=1e-4)
    assert result.history[-1].valid_loss == pytest.approx(float(losses[data.split.valid].mean()), rel=1e-4)
    assert replayed_steps.count("update") == 2 * (data.y.device.type == loops.CAPTURE_DEVICE_TYPE)
    assert replayed_steps.count("evaluation") == 2


def test_module_hook_added_after_capture_runs_in_every_call(data):
    calls = []

    def finish_epoch(trainer, module):
        if trainer.current_epoch == 4:
            module.network.head.register_forward_hook(lambda head, *_: calls.append(head.training))

    fit("gcn", data, replace(FULL_BATCH, epochs=11), callbacks=[LambdaCallback(on_train_epoch_end=finish_epoch)])

    assert calls == [True, False] * 6
