import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

from gnnsparse import train
from gnnsparse.nn import GCNConv, SAGEConv
from training_runs import read_result

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("in_empty_directory")]


def train_briefly(*arguments):
    train.main(["--dataset", "cora-like", "--epochs", "2", "--hidden", "16", *map(str, arguments)])


@pytest.fixture
def get_error_line(capsys):
    """Run the command, and return the one line with which it fails before training."""

    def run_and_fail(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            train_briefly(*arguments)
        assert exit_info.value.code != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_and_fail


def test_script_learns_digits_and_prints_no_warning(device):
    script = Path(__file__).parents[1] / "train.py"
    command = [sys.executable, script, "--precision", "bf16", "--accelerator", device]
    process = subprocess.run(command, capture_output=True, check=True)

    bar, after_bar = process.stderr.decode().split("\n")
    assert all(frame.startswith(f"digits-gcn-bf16 on {device}") for frame in bar.split("\r")[1:])
    assert "200/200" in bar
    assert after_bar == ""
    summary, written = process.stdout.decode().splitlines()
    assert summary.startswith("Test accuracy 9")
    assert written == "Wrote runs/digits-gcn-bf16-1/result.json"
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert read_result("runs/digits-gcn-bf16-1")["test"] > 0.9


@pytest.mark.parametrize("dataset", ["cora-like", "cora"], ids=["dense features", "sparse features"])
@pytest.mark.parametrize("model", ["gcn", "sage"])
@pytest.mark.parametrize(
    ("precision", "activations", "weights"),
    [
        ("32", torch.float32, torch.float32),
        ("bf16", torch.bfloat16, torch.float32),
        ("fp16", torch.float16, torch.float32),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
    ],
)
def test_requested_precision_is_used(
    fake_planetoid, device, dataset, model, precision, activations, weights, monkeypatch
):
    layers, logits = set(), set()

    def record_dtypes(module, _, output):
        if isinstance(module, GCNConv | SAGEConv):
            layers.add((module.training, output.device.type, output.dtype, next(module.parameters()).dtype))

    def cross_entropy(scores, *arguments, original=torch.nn.functional.cross_entropy, **options):
        logits.add(scores.dtype)
        return original(scores, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", cross_entropy)
    with torch.nn.modules.module.register_module_forward_hook(record_dtypes):
        data = ("--dataset", dataset, "--root", fake_planetoid.root)
        train_briefly(*data, "--model", model, "--precision", precision, "--accelerator", device)

    assert layers == {(training, device, activations, weights) for training in (True, False)}
    assert logits == {torch.float32}


def test_result_is_mean_of_runs_with_consecutive_seeds():
    train_briefly("--runs", 3, "--seed", 5, "--out", "three")
    train_briefly("--seed", 6, "--out", "one")
    result, (single_run,) = read_result("three"), read_result("one")["runs"]

    assert result["metric"] == "accuracy"
    assert [run["seed"] for run in result["runs"]] == [5, 6, 7]
    for key in ("test", "valid", "seconds_per_epoch"):
        assert result[key] == pytest.approx(fmean(run[key] for run in result["runs"]))
    assert result["test_std"] == pytest.approx(stdev(run["test"] for run in result["runs"]))
    assert (single_run["valid"], single_run["test"]) == (result["runs"][1]["valid"], result["runs"][1]["test"])
    assert read_result("one")["test_std"] == 0


def test_options_override_defaults_and_names_are_case_insensitive():
    train_briefly("--dataset", "Cora-LIKE", "--model", "SAGE", "--dropout", 0, "--accelerator", "cpu", "--out", "out")

    assert read_result("out")["settings"] == {
        "fanout": [],
        "batch_size": 1024,
        "processes": 1,
        "keep_on": "device",
        "dataset": "cora-like",
        "model": "sage",
        "precision": "32",
        "device": "cpu",
        "layers": 3,
        "hidden": 16,
        "dropout": 0.0,
        "input_dropout": 0.0,
        "lr": 0.01,
        "weight_decay": 0.0,
        "epochs": 2,
        "norm": "none",
        "skip": "none",
        "head": "conv",
    }


def test_repeated_command_gets_new_directory():
    train_briefly()
    train_briefly()

    assert sorted(map(str, Path().rglob("*.json"))) == [
        "runs/cora-like-gcn-32-1/result.json",
        "runs/cora-like-gcn-32-2/result.json",
    ]


def test_existing_result_is_replaced_only_with_overwrite(get_error_line):
    train_briefly("--out", "out", "--seed", 1)

    assert "pass --overwrite" in get_error_line("--out", "out", "--seed", 2)
    assert read_result("out")["runs"][0]["seed"] == 1
    train_briefly("--out", "out", "--seed", 2, "--overwrite")
    assert read_result("out")["runs"][0]["seed"] == 2


@pytest.mark.parametrize("out", ["file", "file/below", "directory"])
def test_unusable_out_is_rejected_before_training(get_error_line, out):
    Path("file").touch()
    Path("directory/result.json").mkdir(parents=True)

    assert f"cannot write results to {out}" in get_error_line("--out", out, "--overwrite")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--epochs", "0", "at least 1, got '0'"),
        ("--runs", "two", "at least 1, got 'two'"),
        ("--hidden", "1.5", "an integer"),
        ("--seed", "-1", "from 0 to"),
        ("--dropout", "1", "below 1"),
        ("--lr", "nan", "above 0"),
        ("--weight-decay", "-1", "at least 0"),
        ("--precision", "8", "bf16-true"),
        ("--dataset", "karate", "citeseer"),
        ("--model", "mlp", "sage"),
    ],
)
def test_invalid_value_gives_one_line_error(get_error_line, option, value, message):
    line = get_error_line(option, value)

    assert option in line
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--label kind", "--label is for a graph given by --edges and --nodes"),
        ("--directed", "--directed is for a graph given by"),
        ("--edges e --nodes n --label kind", "each name a graph"),
        ("--predict best.ckpt", "is for training"),
        ("--resume --overwrite", "choose one"),
        ("--resume", "there is no runs/cora-like-gcn-32-N/last.ckpt"),
        ("--hidden 1000000 --layers 3", "needs at least"),
        ("--batch-size 8", "add --fanout"),
        ("--keep-on host", "add --fanout"),
        ("--fanout 5 0", "or -1 for all"),
        ("--fanout 5 5 --layers 3", "each of the 3 layers, but has 2"),
        ("--model appnp --fanout 5 5 --hops 3", "each of the 3 hops, but has 2"),
        ("--heads 2", "--heads is for --model gat or gatv2"),
        ("--model gat --teleport 0.2", "--teleport is for --model appnp"),
        ("--model gatv2 --heads 3", "must be a multiple of --heads 3"),
        ("--devices 0", "at least 1"),
        ("--num-nodes 2", "needs MASTER_ADDR, MASTER_PORT, NODE_RANK"),
    ],
)
def test_conflicting_options_give_one_line_error(get_error_line, arguments, message):
    assert message in get_error_line(*arguments.split())


@pytest.mark.parametrize("name", ["gpu", "cuda"])
def test_missing_gpu_is_not_replaced_by_cpu(get_error_line, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert "needs a CUDA GPU" in get_error_line("--accelerator", name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["auto", "gpu"])
def test_gpu_is_selected(name):
    train_briefly("--accelerator", name, "--out", "out")

    assert read_result("out")["settings"]["device"] == "cuda"


def test_damaged_data_set_gives_one_line_error_and_no_output_directory(get_error_line, fake_planetoid):
    (fake_planetoid.directory / "ind.cora.graph").write_bytes(b"")

    assert "ind.cora.graph" in get_error_line("--dataset", "cora", "--root", fake_planetoid.root, "--out", "out")
    assert not Path("out").exists()
