"""train.py's early stopping, schedules, logger, configuration files and help."""

import re
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gnnsparse import train
from gnnsparse.models.commands import validate_command
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.training.listeners import ProgressBar
from training_runs import read_outcome, read_result, write_arrays

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("in_empty_directory")]


@pytest.fixture
def options(device):
    return *write_arrays("graph"), "--hidden", 8, "--accelerator", device


def read_scalars(directory, name):
    return {event.step: event.value for event in EventAccumulator(directory).Reload().Scalars(name)}


def test_early_stopping_ends_every_run_and_resume_does_not_continue_it(command, options):
    options = *options, "--early-stopping-epochs", 4, "--lr", 0.1, "--out", "out", "--resume"
    command(*options)
    command(*options, "--runs", 2)
    outcome = read_outcome("out")
    command(*options, "--runs", 2)

    last_epochs = pd.read_csv("out/metrics.csv").groupby("seed").epoch.max().tolist()
    assert last_epochs == [run["best_epoch"] + 4 for run in read_result("out")["runs"]]
    assert read_outcome("out") == outcome


@pytest.mark.parametrize(
    ("schedule", "lr", "expected_factors"),
    [("cosine", 0.01, {0: 1, 8: 0.5}), ("linear", 0.01, {4: 0.75, 12: 0.25}), ("plateau", 1e-7, {11: 1, 12: 0.5})],
)
def test_schedule_is_logged_and_resumes_exactly(command, options, monkeypatch, schedule, lr, expected_factors):
    options = *options, "--lr-schedule", schedule, "--lr", lr, "--clip-norm", 0.5, "--logger", "tensorboard"
    options += "--epochs", 16, "--checkpoint-seconds", 0
    command(*options, "--out", "reference")

    def fail_in_epoch_7(_, module):
        if module.history.epoch_count == 7:
            raise TrainingError("injected failure")

    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "on_epoch_end", fail_in_epoch_7)
        command(*options, "--out", "out", fails=True)
    command(*options, "--out", "out", "--resume")

    assert read_outcome("out") == read_outcome("reference")
    rates = read_scalars("out/tensorboard/seed-0", "lr")
    assert {epoch: rates[epoch] / lr for epoch in expected_factors} == pytest.approx(expected_factors)
    losses = dict(enumerate(pd.read_csv("out/metrics.csv").loss))
    assert read_scalars("out/tensorboard/seed-0", "train_loss") == pytest.approx(losses)


def test_epochs_cannot_be_raised_under_decaying_schedule(command, options):
    options = *options, "--lr-schedule", "cosine", "--out", "out", "--resume"
    command(*options, "--epochs", 2)

    assert "it has epochs 2, not 3" in command(*options, "--epochs", 3, fails=True)


def test_overwrite_removes_existing_tensorboard_events(command, options):
    options = *options, "--epochs", 2, "--logger", "tensorboard", "--out", "out"
    command(*options, "--runs", 2)
    command(*options, "--overwrite")

    assert [path.parent.name for path in Path("out").rglob("events.*")] == ["seed-0"]


CONFIG_FILES = {
    "run.toml": 'model = "SAGE"\nlr = 1e-3\nweight-decay = 0\nfanout = [3, -1]\nlabel = -1\ndirected = true\n'
    "edges_header = false\nresume = false\nepochs = 9",
    "run.yaml": "model: SAGE\nlr: 1e-3\nweight_decay: 0\nfanout: [3, -1]\nlabel: -1\ndirected: yes\n"
    "edges-header: no\nresume: false\nepochs: 9",
    "run.json": '{"model": "SAGE", "lr": 1e-3, "weight_decay": 0, "fanout": [3, -1], "label": ["-1"], '
    '"directed": true, "edges_header": false, "epochs": 9}',
}


@pytest.mark.parametrize("name", CONFIG_FILES)
def test_config_file_equals_command_line_which_overrides_it(name):
    Path(name).write_text(CONFIG_FILES[name])
    actual = train.parse_command(["--epochs", "2", "--config", name])
    arguments = (
        "--model sage --lr 0.001 --weight-decay 0 --fanout 3 -1 --label -1 --directed --edges-header no --epochs 2"
    )

    assert actual.run_options.pop("config") == Path(name)
    assert actual == train.parse_command(arguments.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [("run.yaml", "clip_norm: null\nlogger:\nout: ~\n"), ("run.yaml", "# epochs: 3\n"), ("run.toml", "ignore = []")],
)
def test_empty_config_value_keeps_the_default(name, text):
    Path(name).write_text(text)

    assert train.parse_command(["--config", name]) == train.Command({"config": Path(name)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "--config run.toml: unknown option 'epoch'"),
        ("epochs = 0", "--config run.toml: argument --epochs: expected an integer of at least 1, got '0'"),
        ("epochs = [1, 2]", "invalid value for epochs: [1, 2]"),
        ("directed = 3", "directed must be true or false"),
        ("epochs: 3", "--config run.toml: Expected '='"),
        ("heads = 2", "--heads is for --model gat or gatv2"),
        (None, "cannot read --config run.toml: No such file"),
    ],
)
def test_invalid_config_file_gives_one_line_error(command, text, message):
    if text:
        Path("run.toml").write_text(text)

    assert message in command("--config", "run.toml", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model missing_module:Network", "cannot import model missing_module:Network: No module named"),
        ("--model user_models:Missing", "has no attribute 'Missing'"),
        ("--model pathlib:Path", "must be a subclass of torch.nn.Module"),
        ("--model user_models:TwoLayerNetwork --layers 3", "--layers has no effect"),
        ("--unweighted", "--unweighted is for a graph given by"),
    ],
)
def test_unusable_model_or_option_gives_one_line_error(command, arguments, message):
    assert message in command(*arguments.split(), fails=True)


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_exit_successfully(capsys, option):
    with pytest.raises(SystemExit) as exit_info:
        train.main([option])
    text = " ".join(capsys.readouterr().out.split())

    assert exit_info.value.code == 0
    if option == "--version":
        assert text == f"gnnsparse {metadata.version('gnnsparse')}"
    else:
        assert "training set (default: 200; 500 for ogbn-arxiv;" in re.sub(r"- (?=\w)", "-", text)
        assert "examples:" in text


@pytest.mark.parametrize("example", train.EXAMPLES.splitlines()[1:-1])
def test_help_example_is_valid(example):
    validate_command(train.parse_command(example.split()[1:]))
