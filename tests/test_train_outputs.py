import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score

from gnnsparse.models import checkpoint
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.tasks.classification import ACCURACY
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training import output
from gnnsparse.models.training.curves import plot_curves
from gnnsparse.models.training.hardware import PRECISIONS
from gnnsparse.models.training.listeners import ProgressBar
from gnnsparse.models.training.run_state import RunState, Timing
from training_runs import read_outcome, read_result

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def graph(stored):
    return "--edges", stored / "edges.csv", "--nodes", stored / "nodes.csv"


@pytest.fixture
def options(graph):
    return *graph, "--label", "kind", "--hidden", 8, "--norm", "batch", "--epochs", 14


@pytest.fixture
def interrupt(monkeypatch):
    """Return a function that raises a signal after the given number of further epochs."""

    def schedule_signal(number, epochs):
        remaining, original = iter(range(epochs - 1, -1, -1)), ProgressBar.on_epoch_end

        def count_down(*arguments):
            original(*arguments)
            if next(remaining, None) == 0:
                signal.raise_signal(number)

        monkeypatch.setattr(ProgressBar, "on_epoch_end", count_down)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield schedule_signal
    signal.signal(signal.SIGINT, previous)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_output_files_are_consistent_with_the_node_table(command, options, stored, device):
    printed = command(*options, "--runs", 2, "--lr", 0.1, "--epochs", 30, "--accelerator", device, "--out", "out")
    result, nodes = read_result("out"), pd.read_csv(stored / "nodes.csv")
    curves, predictions = pd.read_csv("out/metrics.csv"), pd.read_csv("out/predictions.csv")
    best = max(result["runs"], key=lambda run: run["valid"])
    accuracy = (predictions["prediction"] == predictions["label"]).groupby(predictions["split"]).mean()

    assert sorted(read_files("out")) == sorted(output.TRAINING_FILES)
    assert predictions["id"].tolist() == nodes["id"].tolist()
    assert predictions["label"].equals(nodes["kind"])
    assert set(predictions["prediction"][nodes["kind"].isna()]) == set(nodes["kind"].dropna())
    assert best["best_epoch"] < 30
    assert [accuracy["valid"], accuracy["test"]] == pytest.approx([best["valid"], best["test"]])
    assert curves.set_index(["seed", "epoch"]).loc[best["seed"], best["best_epoch"]]["test"] == pytest.approx(
        best["test"]
    )
    assert (len(curves), load_checkpoint("out/best.ckpt").epoch) == (60, best["best_epoch"])
    assert result["test"] > 2 * result["baseline"] == pytest.approx(2 / 3)
    assert "always guessing one class scores 33.33%" in printed
    assert "Features from nodes.csv: height, weight" in printed
    assert result["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert (result["settings"]["label"], result["settings"]["norm"]) == (["kind"], "batch")
    assert np.ptp(imread("out/curves.png")[..., :3], axis=2).max() > 0.3  # coloured lines


@pytest.mark.parametrize("labels", [["tall"], ["tall", "heavy"]], ids=["binary", "multi-label"])
def test_binary_targets_are_scored_by_roc_auc(command, stored, device, labels):
    nodes = pd.read_csv(stored / "nodes.csv")
    nodes["tall"], nodes["heavy"] = (nodes[name] > nodes[name].median() for name in ("height", "weight"))
    nodes[["id", "height", "weight", *labels]].to_csv("nodes.csv", index=False)
    graph = "--edges", stored / "edges.csv", "--nodes", "nodes.csv"
    command(*graph, "--label", *labels, "--epochs", 20, "--precision", "bf16", "--accelerator", device, "--out", "out")
    result, test = read_result("out"), pd.read_csv("out/predictions.csv").query("split == 'test'")
    columns = [f"p_{name}" for name in labels] if len(labels) > 1 else ["p_True"]

    assert (result["metric"], result["baseline"]) == ("rocauc", 0.5)
    assert 0.8 < result["test"] == pytest.approx(roc_auc_score(nodes.loc[test.index, labels], test[columns]))


def test_text_is_never_written_as_formula(command):
    ids = ["=1+1", "+cmd", "@a", "-x", "'=b", "007", "-5", "Zoë, Q", *"abcdefghijkl"]
    pd.DataFrame({"id": ids, "kind": ["=A1", "ok"] * 10}).to_csv("nodes.csv", index=False)
    Path("edges.csv").write_text("a,b\n")
    command("--edges", "edges.csv", "--nodes", "nodes.csv", "--label", "kind", "--epochs", 1, "--out", "out")
    predictions, text = pd.read_csv("out/predictions.csv"), Path("out/predictions.csv").read_text("utf-8")

    assert predictions["id"].tolist() == ["'" + text for text in ids[:5]] + ids[5:]
    assert {*predictions["prediction"], *predictions["label"]} == {"'=A1", "ok"}
    assert text.startswith('\ufeff"id"')
    assert '\n"007",' in text


@pytest.mark.parametrize(
    ("precision", "number", "epochs"),
    list(zip(PRECISIONS, [signal.SIGINT, signal.SIGTERM] * 2, [21, 6, 7, 14], strict=True)),
)
def test_interrupted_run_resumes_to_uninterrupted_result(
    command, options, interrupt, device, precision, number, epochs
):
    options = *options, "--runs", 2, "--precision", precision, "--accelerator", device
    command(*options, "--out", "reference")
    interrupt(number, epochs)

    assert "--resume continues it" in command(*options, fails=True)
    (directory,) = Path("runs").iterdir()
    assert len(pd.read_csv(directory / "metrics.csv")) == epochs
    assert not (directory / "result.json").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    command(*options, "--resume")
    assert read_outcome(directory) == read_outcome("reference")


def test_killed_run_resumes_to_uninterrupted_result(command, options):
    options = *options, "--accelerator", "cpu"
    endless = [*options, "--epochs", 10**6, "--checkpoint-seconds", 0, "--out", "killed"]
    script = Path(__file__).parents[1] / "train.py"
    with subprocess.Popen([sys.executable, script, *map(str, endless)], stderr=subprocess.DEVNULL) as process:
        try:
            while not Path("killed/metrics.csv").exists() and process.poll() is None:
                time.sleep(0.01)
            assert "another run is writing to killed" in command(*endless, "--resume", fails=True)
        finally:
            process.kill()
    options = *options, "--epochs", load_checkpoint("killed/last.ckpt").epoch + 5
    command(*options, "--out", "killed", "--resume")
    command(*options, "--out", "reference")

    assert read_outcome("killed") == read_outcome("reference")
    assert read_files("killed").keys() == read_files("reference").keys()


def test_failed_command_leaves_existing_run_unchanged(command, options, stored):
    options = *options, "--out", "out"
    command(*options, "--resume")  # as a job that may be restarted would begin
    before = read_files("out")
    Path("edges.csv").write_text((stored / "edges.csv").read_text() + "n0,n0\n")

    assert "or --resume to continue that run" in command(*options, fails=True)
    assert "it has lr 0.01, not 0.5" in command(*options, "--resume", "--lr", 0.5, fails=True)
    assert "it has epochs 14, not 3" in command(*options, "--resume", "--epochs", 3, fails=True)
    assert "trained on other nodes, edges" in command(*options, "--resume", "--edges", "edges.csv", fails=True)
    assert "has no column" in command(*options, "--overwrite", "--label", "nothing", fails=True)
    assert "the loss became" in command(*options, "--overwrite", "--lr", 1e30, "--norm", "none", fails=True)
    assert read_files("out") == before


def test_interrupted_overwrite_leaves_no_existing_files(command, options, interrupt):
    Path("out").mkdir()
    for name in (*output.TRAINING_FILES, "notes.txt"):
        Path("out", name).write_text("earlier")
    interrupt(signal.SIGINT, 2)
    command(*options, "--out", "out", "--overwrite", fails=True)

    assert [name for name, content in read_files("out").items() if content == b"earlier"] == ["notes.txt"]


def test_continuing_finished_run_archives_its_results(command, options, interrupt):
    options = *options, "--out", "out", "--resume"
    command(*options)
    command(*options)  # with nothing left to do
    before = read_files("out")
    interrupt(signal.SIGINT, 2)
    command(*options, "--epochs", 20, fails=True)

    assert {path.name for path in Path("out").iterdir()} == {"best.ckpt", "last.ckpt", "metrics.csv", "earlier-1"}
    assert read_files("out/earlier-1") == {
        name: before[name] for name in ("result.json", "predictions.csv", "curves.png")
    }


def test_resume_finds_directory_of_same_command(command, options):
    options = *options, "--epochs", 2
    variants = [], ["--hidden", 16], ["--split-seed", 1], ["--runs", 2], ["--epochs", 1]
    for variant in variants:
        command(*options, *variant)

    for number, variant in enumerate(variants, start=1):
        assert f"nodes-gcn-32-{number}" in command(*options, *variant, "--resume")
    assert "nodes-gcn-32-2" in command(*options, "--hidden", 16, "--epochs", 3, "--resume")
    assert "it has hidden 8, not 4" in command(*options, "--hidden", 4, "--resume", fails=True)


@pytest.mark.parametrize("option", ["--nodes", "--edges", "--features"])
def test_input_file_is_never_overwritten(command, options, graph, stored, option):
    Path("out").mkdir()
    for name in ("metrics.csv", "predictions.csv"):
        shutil.copy(stored / "nodes.csv", f"out/{name}")
    before = read_files("out")
    training = *options, option, Path("out/metrics.csv").absolute()
    predicting = (
        *graph,
        "--predict",
        stored.parent / "checkpoint-1/batch-norm/best.ckpt",
        option,
        "out/../out/predictions.csv",
    )

    for arguments in (training, predicting):
        assert "would destroy the input" in command(*arguments, "--out", "out", "--overwrite", fails=True)
    assert read_files("out") == before


@pytest.mark.parametrize("spelling", ["+39061{:02}", "12345678901234{:02}", "{}.0"])
def test_ids_keep_their_spelling(command, spelling):
    ids = [spelling.format(number) for number in range(20, 0, -1)]
    pd.DataFrame({"id": ids, "kind": ["a", "b"] * 10}).to_csv("nodes.csv", index=False)
    Path("edges.csv").write_text(f"source,target\n{ids[0]},{ids[1]}\n")
    graph = "--edges", "edges.csv", "--nodes", "nodes.csv"
    command(*graph, "--label", "kind", "--epochs", 1, "--out", "out")
    command(*graph, "--predict", "out/best.ckpt", "--out", "later")

    for directory in ("out", "later"):
        rows = Path(directory, "predictions.csv").read_text().splitlines()[1:]
        assert [row.split(",")[0] for row in rows] == [f'"{text}"' for text in ids]


def test_checkpoint_reproduces_predictions_of_its_run(command, device):
    command("--dataset", "cora-like", "--hidden", 8, "--epochs", 5, "--accelerator", device, "--out", "out")
    trained, before = pd.read_csv("out/predictions.csv"), read_files("out")
    command("--predict", "out/best.ckpt", "--accelerator", device, "--out", "out", "--overwrite")

    assert pd.read_csv("out/predictions.csv").equals(trained.drop(columns=["label", "split"]))
    assert {name for name in before if read_files("out")[name] != before[name]} == {"predictions.csv"}
    assert "predicts only on that" in command("--predict", "out/best.ckpt", "--dataset", "digits", fails=True)


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
def test_checkpoint_of_every_format_version_predicts_and_resumes(command, options, stored, device, version):
    shutil.copytree(stored.parent / f"checkpoint-{version}/batch-norm", "old")
    pd.read_csv(stored / "nodes.csv").drop(columns="kind")[::-1].to_csv("nodes.csv", index=False)
    graph = "--edges", stored / "edges.csv", "--nodes", "nodes.csv"
    command("--predict", "old/best.ckpt", *graph, "--accelerator", device, "--out", "new")
    actual, expected = pd.read_csv("new/predictions.csv"), pd.read_csv("old/predictions.csv")[::-1]

    pd.testing.assert_frame_equal(actual, expected[actual.columns].reset_index(drop=True), atol=1e-4)
    command(*options, "--epochs", 16, "--accelerator", "cpu", "--out", "old", "--resume")
    losses = pd.read_csv("old/metrics.csv")["loss"]
    assert losses[:14].tolist() == pytest.approx(
        load_checkpoint(stored.parent / f"checkpoint-{version}/batch-norm/last.ckpt").runs[0].history[:, 0].tolist()
    )
    assert losses[14:].mean() < losses[:2].mean()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": checkpoint.FORMAT, "version": 1, "info": Payload()}, "holds only tensors and plain values"),
        ({"format": checkpoint.FORMAT, "version": checkpoint.VERSION + 1}, "needs a newer gnnsparse"),
        ({"weight": torch.ones(1)}, "is not a gnnsparse checkpoint"),
    ],
)
def test_other_files_are_rejected_and_run_no_code(command, content, message):
    torch.save(content, "other.ckpt")

    assert message in command("--predict", "other.ckpt", fails=True)
    assert [path.name for path in Path().iterdir()] == ["other.ckpt"]


@pytest.mark.parametrize("out", [("--out", "runs/nodes-gcn-32-1"), ()], ids=["named", "searched"])
@pytest.mark.parametrize("target", ["unmounted/last.ckpt", "last.ckpt"], ids=["broken link", "link cycle"])
def test_unreachable_checkpoint_is_an_error_and_not_a_new_run(command, options, out, target):
    Path("runs/nodes-gcn-32-1").mkdir(parents=True)
    Path("runs/nodes-gcn-32-1/last.ckpt").symlink_to(target)

    assert "cannot read runs/nodes-gcn-32-1/last.ckpt" in command(*options, *out, "--resume", fails=True)
    assert [path.name for path in Path("runs/nodes-gcn-32-1").iterdir()] == ["last.ckpt"]


@pytest.mark.parametrize("step", ["compute_official_scores", "predict", "write_predictions"])
def test_checkpoints_are_written_before_any_later_step_can_fail(command, options, monkeypatch, step):
    def fail(*_, **__):
        raise TrainingError("injected failure")

    command(*options, "--out", "reference")
    with monkeypatch.context() as patch:
        patch.setattr(NodeTask, step, fail)
        assert "injected failure" in command(*options, "--out", "out", fails=True)

    assert load_checkpoint("out/last.ckpt").epoch == 14
    assert load_checkpoint("out/best.ckpt").epoch == load_checkpoint("reference/best.ckpt").epoch
    command(*options, "--out", "out", "--resume")
    assert read_outcome("out") == read_outcome("reference")


def test_resume_retries_official_evaluator_that_failed(command, options, monkeypatch):
    monkeypatch.setattr(NodeTask, "compute_official_scores", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command(*options, "--runs", 2, "--out", "out")
    monkeypatch.setattr(NodeTask, "compute_official_scores", lambda *_: [0.25, 0.125])
    command(*options, "--runs", 2, "--out", "out", "--resume")

    assert [(run["valid"], run["test"]) for run in read_result("out")["runs"]] == [(0.25, 0.125)] * 2


def test_plot_has_title_axis_labels_both_losses_and_legend_outside_axes():
    history = torch.rand(20, 4, dtype=torch.float64)
    figure = plot_curves([RunState(0, history, Timing(), {}, {})], ACCURACY, title := r"gcn on $\\price$")
    figure.draw_without_rendering()
    (legend,) = figure.legends

    assert figure.get_suptitle() == title
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes] == [
        ("epoch", "loss"),
        ("epoch", "accuracy (%)"),
    ]
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == history[:, [0, 3]].t().tolist()
    assert not any(legend.get_window_extent().overlaps(axes.get_tightbbox()) for axes in figure.axes)
