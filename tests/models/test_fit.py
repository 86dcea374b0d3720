import signal
import time
from dataclasses import replace
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F

from gnnsparse.datasets.catalog import load_dataset
from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.digits import load_digits
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.fit import fit
from gnnsparse.models.hyperparameters import DEFAULTS
from gnnsparse.models.networks import GCN
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.hardware import PRECISIONS, create_precision_plugin, get_feature_dtype, select_device
from gnnsparse.models.training.listeners import GPU_CHECK_EPOCHS
from gnnsparse.models.training.loops import Loop
from gnnsparse.models.training.module import EpochListener
from gnnsparse.models.training.run import train_run

pytestmark = pytest.mark.filterwarnings("error", "ignore:Synchronization debug mode")

SHORT = replace(DEFAULTS["digits"], layers=2, input_dropout=0.0, epochs=12)


@pytest.fixture(scope="module")
def digits():
    return load_digits()


def train_gcn(data, precision="32", seed=0, settings=SHORT):
    result = fit("gcn", data, settings, precision, seed)
    return result, result.history


def train_with_listener(data, settings, precision="32", **hooks):
    """Train without Lightning callbacks, as train.py does, and call `hooks` as the methods of an EpochListener."""
    listener, task = EpochListener(), NodeTask(Dataset("digits", data))
    vars(listener).update(hooks)
    return train_run(task, GCN, settings, precision, 0, listeners=[listener])[0].summarize(task.metric)


def test_fit_equals_reference_loop(digits, device):
    data = digits.to(select_device(device), torch.float32)
    _, scores = train_gcn(data, seed=3)

    torch.manual_seed(3)
    network = GCN(64, 10, hidden=SHORT.hidden, layers=SHORT.layers, dropout=SHORT.dropout).to(device)
    optimizer = torch.optim.Adam(network.parameters(), SHORT.lr, weight_decay=SHORT.weight_decay, fused=True)
    train, valid, test = data.split
    assert len(scores) == SHORT.epochs
    for score in scores:
        optimizer.zero_grad()
        loss = F.cross_entropy(network.train()(data.x, data.adj)[train], data.y[train])
        loss.backward()
        optimizer.step()
        logits = network.eval()(data.x, data.adj)
        correct = (logits.argmax(dim=1) == data.y).double()
        expected = loss, correct[valid].mean(), correct[test].mean(), F.cross_entropy(logits[valid], data.y[valid])
        assert score == pytest.approx(tuple(value.item() for value in expected), rel=1e-5)


def test_result_has_scores_and_weights_of_best_validation_epoch(digits):
    run, scores = train_gcn(digits, settings=replace(SHORT, lr=0.3, epochs=40))
    valid = [score.valid for score in scores]

    assert run.best_epoch == valid.index(max(valid)) + 1 < 40
    assert (run.valid, run.test) == scores[run.best_epoch - 1][1:3]
    correct = run.network(digits.x, digits.adj).argmax(dim=1) == digits.y
    assert correct[digits.split.valid].double().mean() == run.valid != valid[-1]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_seed_determines_every_loss(digits, device, precision):
    data = digits.to(select_device(device), get_feature_dtype(precision))
    first, again, other = (train_gcn(data, precision, seed)[1] for seed in (1, 1, 2))

    assert first == again
    assert first != other
    assert first[-1].loss < 0.9 * first[0].loss


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", ["gat", "gatv2", "gin", "appnp"])
def test_model_learns_in_every_precision(digits, device, model, precision):
    data = digits.to(select_device(device), get_feature_dtype(precision))

    assert fit(model, data, replace(SHORT, hidden=32, dropout=0.2, lr=0.03), precision).test > 0.5


def test_warm_up_epochs_are_timed_separately(digits):
    pauses = iter([0, 0, 0, 1.0, 0.05, 0.05])
    run = train_with_listener(digits, replace(SHORT, epochs=6), on_epoch_end=lambda _: time.sleep(next(pauses)))

    assert run.warm_up_seconds >= 1.0
    assert 0.05 <= run.seconds_per_epoch < run.warm_up_seconds / 3


def test_single_epoch_has_timing(digits):
    run = fit("gcn", digits, replace(SHORT, epochs=1))

    assert run.seconds_per_epoch == run.warm_up_seconds > 0


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("classes", "norm", "options"),
    [(10, "none", {}), (2, "batch", {}), (10, "none", {"clip_norm": 1, "lr_schedule": "cosine"})],
)
def test_replayed_epochs_do_not_synchronize(digits, precision, classes, norm, options):
    def forbid_synchronization(module):
        is_warm = Loop.warm_up_epochs < module.history.epoch_count < SHORT.epochs
        torch.cuda.set_sync_debug_mode("error" if is_warm else "default")

    data = digits._replace(y=digits.y % classes, num_classes=classes).to(
        select_device("cuda"), get_feature_dtype(precision)
    )
    try:
        settings = replace(SHORT, norm=norm, **options)
        assert train_with_listener(data, settings, precision, on_epoch_end=forbid_synchronization).valid > 0.5
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("epochs", [SHORT.epochs, 10_000])
def test_non_finite_loss_raises(digits, device, epochs):
    started = []
    data = digits.to(select_device(device), torch.float32)

    with pytest.raises(TrainingError, match=r"the loss became (nan|inf) in epoch \d;"):
        train_with_listener(data, replace(SHORT, lr=1e30, epochs=epochs), on_epoch_start=started.append)
    assert len(started) <= GPU_CHECK_EPOCHS


def test_sigterm_raises_instead_of_returning_result(digits):
    previous = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(TrainingError, match="interrupted after 1 epochs of seed 0"):
            train_with_listener(digits, SHORT, on_epoch_end=lambda _: signal.raise_signal(signal.SIGTERM))
        assert signal.getsignal(signal.SIGTERM) is previous
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_bf16_is_rejected_on_gpu_that_only_emulates_it(monkeypatch, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Old GPU")

    with pytest.raises(TrainingError, match="Old GPU cannot compute in bf16"):
        create_precision_plugin(precision, torch.device("cuda", 0))


@pytest.mark.parametrize(("name", "published"), [("cora", 0.815), ("citeseer", 0.703)])
def test_gcn_in_bf16_reaches_published_accuracy(real_data, device, name, published):
    data = load_dataset(name, real_data, select_device(device))
    runs = [fit("gcn", data, DEFAULTS[name], "bf16", seed) for seed in range(2)]

    assert fmean(run.test for run in runs) > published - 0.005  # two seeds are noisier than ten


def test_slurm_checkpoint_of_another_job_is_not_resumed(digits, tmp_path, monkeypatch):
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("left here by Lightning when it requeued another program")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "train")

    assert len(train_gcn(digits, settings=replace(SHORT, epochs=2))[1]) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "mlp"}, TrainingError, "model must be one of gcn, .* got 'mlp'"),
        ({"model": 3}, TypeError, "model must be a name"),
        ({"model": torch.nn.Bilinear}, TrainingError, "Bilinear cannot be constructed"),
        ({"model": GCN(64, 3, hidden=4, layers=1)}, TrainingError, r"\(nodes, 10\); got \(1797, 3\)"),
        ({"settings": replace(SHORT, epochs=0)}, ValueError, "epochs must be an integer of at least 1; got 0"),
        ({"settings": replace(SHORT, lr_schedule="step")}, ValueError, "lr_schedule must be one of constant"),
        ({"settings": replace(SHORT, lr_schedule="cosine"), "scheduler": print}, ValueError, "either scheduler or"),
    ],
)
def test_invalid_argument_raises(digits, arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**{"model": "gcn", "data": digits, "settings": SHORT, **arguments})
