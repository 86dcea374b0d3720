"""train.py on real processes, over gloo on loopback."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest

from gnnsparse import train
from gnnsparse.models.training import launch
from training_runs import (
    DETERMINISTIC_OPTIONS,
    assert_runs_close,
    read_outcome,
    read_result,
    run_commands,
    write_arrays,
)

pytestmark = pytest.mark.usefixtures("in_empty_directory")
CPU = "--accelerator", "cpu"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def rendezvous_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    return port


def list_ranks():
    """Return the children of this process's fork server, in the order of their start."""
    return sorted((rank for child in psutil.Process().children() for rank in child.children()), key=lambda p: p.pid)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("devices", "labels", "network"),
    [
        (2, {"classes": 2}, "--model gcn --runs 2"),
        (3, {"labels": 4}, "--model sage --norm batch --head conv"),
    ],
)
def test_partitioned_training_equals_single_process(command, devices, labels, network):
    # Without weight decay, Adam amplifies the rounding noise on a bias before BatchNorm to a full step.
    options = (
        *write_arrays("graph", **labels),
        *DETERMINISTIC_OPTIONS,
        *network.split(),
        *CPU,
        "--weight-decay",
        0.1,
        "--lr",
        1e-3,
    )
    command(*options, "--out", "one")
    command(*options, "--devices", devices, "--out", "several")

    assert_runs_close("one", "several")
    assert read_result("several")["settings"]["processes"] == devices
    assert f"processes {devices}, not 1" in command(*options, "--out", "several", "--resume", fails=True)


def test_partitioned_gcn_with_batch_norm_has_single_process_losses(command):
    """The scores differ: a zero bias before BatchNorm follows rounding noise, and the running means lag behind it."""
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, "--norm", "batch", *CPU
    command(*options, "--out", "one")
    command(*options, "--devices", 3, "--out", "three")

    losses = (pd.read_csv(f"{directory}/metrics.csv").loss for directory in ("one", "three"))
    pd.testing.assert_series_equal(*losses, rtol=1e-5)


def test_shared_graph_reaches_all_ranks_and_its_file_is_removed(command, fake_planetoid, tmp_path):
    options = "--dataset", "cora", "--root", fake_planetoid.root, *DETERMINISTIC_OPTIONS, "--input-dropout", 0, *CPU
    command(*options, "--out", "one")
    command(*options, "--devices", 2, "--out", "two")

    assert_runs_close("one", "two")
    assert list((tmp_path / "cache" / "gnnsparse" / "shared").iterdir()) == []


def test_sampling_on_three_ranks_counts_every_seed_once_with_empty_batch(command):
    """With all neighbours, three batches of 8 are one of 24. Of the 49 seeds, one is left for the last step."""
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, "--fanout", -1, -1, *CPU
    command(*options, "--batch-size", 24, "--out", "one")
    command(*options, "--batch-size", 8, "--devices", 3, "--out", "three")

    assert_runs_close("one", "three")


@pytest.mark.parametrize(
    ("devices", "mode", "signal_number", "message"),
    [
        (3, "--precision bf16", signal.SIGKILL, "rank 2 was ended by signal 9"),
        (2, "--fanout 3 2 --batch-size 12 --precision fp16", signal.SIGKILL, "rank 1 was ended by signal 9"),
        (2, "--fanout 3 2 --batch-size 12 --precision bf16-true", signal.SIGTERM, "interrupted after"),
    ],
)
def test_signal_to_one_rank_ends_run_that_resumes_exactly(command, stored, devices, mode, signal_number, message):
    options = "--edges", stored / "edges.csv", "--nodes", stored / "nodes.csv", "--label", "kind", *mode.split()
    options += "--hidden", 8, "--norm", "batch", "--epochs", 20, "--devices", devices, *CPU
    command(*options, "--out", "uninterrupted")

    def inspect_and_signal():
        wait_until(Path("interrupted/last.ckpt").exists)
        list_ranks()[-1].suspend()  # the others wait for it, so the run cannot end meanwhile
        try:
            addresses = {connection.laddr.ip for rank in list_ranks() for connection in rank.net_connections()}
            files = [
                {region.path for region in rank.memory_maps() if "arrays.pt" in region.path} for rank in list_ranks()
            ]
            return addresses, files
        finally:
            last = list_ranks()[-1]
            last.send_signal(signal_number)
            if signal_number != signal.SIGKILL:
                last.resume()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(inspect_and_signal)
        line = command(*options, "--checkpoint-seconds", 0, "--out", "interrupted", fails=True)
    addresses, files = future.result()

    assert message in line
    assert "--resume" in line
    assert list_ranks() == []
    assert addresses in ({"127.0.0.1"}, {"::1"})
    assert len(files[0]) == 1 and files == [files[0]] * devices
    assert not Path("interrupted/result.json").exists()
    command(*options, "--out", "interrupted", "--resume")
    assert read_outcome("interrupted") == read_outcome("uninterrupted")


def test_error_of_failing_rank_is_reported(command):
    Path("out").mkdir()
    Path("out/result.json").touch()

    assert "result.json exists" in command(*write_arrays("graph"), "--devices", 2, *CPU, "--out", "out", fails=True)


def test_two_machines_train_together_unless_options_differ(command, rendezvous_port, monkeypatch):
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, *CPU
    command(*options, "--out", "one")

    def run_both_machines(*first, second=(), fails=False):
        monkeypatch.setenv("NODE_RANK", "1")
        arguments = list(map(str, (*options, "--num-nodes", 2, "--out", "unused", *second)))
        with ThreadPoolExecutor() as pool:
            other = pool.submit(train.main, arguments)
            wait_until(list_ranks)
            monkeypatch.setenv("NODE_RANK", "0")
            line = command(*options, "--num-nodes", 2, *first, fails=fails)
        assert isinstance(other.exception(), SystemExit) if fails else other.exception() is None
        return line

    run_both_machines("--out", "two")
    assert_runs_close("one", "two")
    assert not Path("unused").exists()
    assert "it has lr 0.5, not 0.01" in run_both_machines("--out", "other", second=("--lr", 0.5), fails=True)


def test_torchrun_starts_the_ranks(command, rendezvous_port):
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, *CPU
    command(*options, "--out", "one")
    torchrun = (
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        rendezvous_port,
    )
    threads = "[path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]"
    Path("script.py").write_text(f"import pathlib, gnnsparse.train; gnnsparse.train.main(); print({threads})")
    arguments = sys.executable, "-m", *torchrun, "script.py", *options, "--out", "two"
    printed = subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout

    assert_runs_close("one", "two")
    assert printed.count("Wrote") == 1
    assert "gloo" not in printed  # such a thread could abort the process as it exits


def test_options_that_contradict_torchrun_are_rejected(command, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)

    assert "--devices is 4, but torchrun started 2" in command("--devices", 4, fails=True)


def test_other_models_are_partitioned_exactly(command, fake_planetoid):
    """All commands share one launch of the processes. Cora's features are sparse."""
    dense, sparse = write_arrays("graph"), ("--dataset", "cora", "--root", fake_planetoid.root, "--input-dropout", 0)
    options = {
        "gat": (*sparse, "--heads", 2, "--attention-dropout", 0),
        "gatv2": dense,
        "gin": dense,
        "appnp": (*sparse, "--hops", 3),
    }
    commands = {
        model: (*arguments, *DETERMINISTIC_OPTIONS, *CPU, "--model", model) for model, arguments in options.items()
    }
    launch.spawn_ranks(
        partial(run_commands, [(*arguments, "--out", f"{model}-2") for model, arguments in commands.items()]),
        "cpu",
        2,
        1,
    )

    for model, arguments in commands.items():
        command(*arguments, "--out", model)
        assert_runs_close(model, f"{model}-2")
        assert read_result(f"{model}-2")["settings"]["processes"] == 2


@pytest.mark.cuda
def test_single_gpu_on_nccl_equals_single_process(command):
    graph = write_arrays("graph")
    modes = {"partitioned": (), "sampled": ("--fanout", -1, -1, "--keep-on", "host"), "half": ("--precision", "bf16")}
    command(*graph, *DETERMINISTIC_OPTIONS, "--out", "plain")
    commands = [(*graph, *DETERMINISTIC_OPTIONS, *options, "--out", name) for name, options in modes.items()]
    commands[-1] += "--norm", "batch"
    launch.spawn_ranks(partial(run_commands, commands), "cuda", 1, 1)

    assert_runs_close("plain", "partitioned")
    assert_runs_close("plain", "sampled")
    loss = pd.read_csv("half/metrics.csv").loss
    assert loss.iloc[-1] < loss[0]
