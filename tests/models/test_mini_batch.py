import multiprocessing
import resource
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from gnnsparse import train
from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.models.hyperparameters import USER_DATA_DEFAULTS
from gnnsparse.models.networks import GCN, GIN, NETWORKS, APPNPNetwork
from gnnsparse.models.replay import ReplayedStep
from gnnsparse.models.tasks.node import NodeTask, SeedNodeLoader
from gnnsparse.models.training import loops, mini_batch
from gnnsparse.models.training.context import SINGLE_PROCESS
from gnnsparse.models.training.hardware import PRECISIONS, select_device
from gnnsparse.models.training.padding import BatchSizes, PaddedBatch, estimate_capacity, get_sizes, list_matrices
from training_runs import (
    DETERMINISTIC_OPTIONS,
    NODE_COUNT,
    TRAINING_NODE_COUNT,
    assert_runs_close,
    read_outcome,
    read_result,
    write_arrays,
)

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("in_empty_directory")]


@pytest.mark.parametrize(
    ("model", "network", "keep_on", "labels"),
    [
        ("gcn", "--skip identity --head linear --norm layer", "host", 1),
        ("gcn", "--skip none --head conv", "device", 4),
        ("sage", "--skip linear --head conv", "host", 4),
        ("gat", "--heads 2", "host", 1),
        ("gatv2", "--skip none --head conv", "device", 1),
        ("gin", "--head conv", "host", 1),
        ("appnp", "--hops 2 --layers 3 --skip identity", "host", 1),
    ],
)
def test_single_batch_with_all_neighbours_equals_full_batch(command, device, model, network, keep_on, labels):
    options = (
        *write_arrays("graph", labels),
        *DETERMINISTIC_OPTIONS,
        "--model",
        model,
        *network.split(),
        "--accelerator",
        device,
    )
    command(*options, "--out", "reference")
    printed = command(*options, "--fanout", -1, -1, "--keep-on", keep_on, "--out", "sampled")

    assert_runs_close("reference", "sampled")
    assert ("stay on the host" in printed) == (keep_on == "host")


def test_sparse_features_can_be_sampled(command, fake_planetoid, device):
    options = (
        "--dataset",
        "cora",
        "--root",
        fake_planetoid.root,
        *DETERMINISTIC_OPTIONS,
        "--input-dropout",
        0,
        "--model",
        "sage",
    )
    command(*options, "--accelerator", device, "--out", "reference")
    command(*options, "--accelerator", device, "--fanout", -1, -1, "--keep-on", "host", "--out", "sampled")

    assert_runs_close("reference", "sampled")


def build_linear_gin(*channels, **options):
    network = GIN(*channels, **options)
    del network.convs[0].nn[1:]  # the non-linear modules
    return network


@pytest.mark.parametrize("build", [GCN, build_linear_gin, partial(APPNPNetwork, hops=1)], ids=["gcn", "gin", "appnp"])
def test_sampled_sum_is_unbiased(device, build):
    data = load_arrays(Path(write_arrays("graph")[1])).data.to(select_device(device), torch.float32)
    data = data._replace(x=data.x + 3)  # so that wrong weights do not cancel
    network, draw_count = build(12, 2, hidden=8, layers=1).to(device), 300
    loader = SeedNodeLoader(
        data._replace(y=torch.arange(NODE_COUNT, device=device)),
        replace(USER_DATA_DEFAULTS, fanout=(2,)),
        0,
        SINGLE_PROCESS,
    )
    with torch.no_grad():
        batches = [batch for epoch in range(draw_count) for batch in loader.iterate(epoch)]
        samples = torch.stack([network(batch.x, batch.graph)[batch.targets[0].argsort()] for batch in batches])
        exact = network(data.x, data.adj)[data.split.train]

    assert samples.std(dim=0).mean() > 0.1
    assert ((samples.mean(dim=0) - exact).abs() <= 4.5 * samples.std(dim=0) / draw_count**0.5 + 1e-4).all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("model", NETWORKS)
def test_padding_changes_no_logit_or_gradient(device, model, weighted):
    task = NodeTask(
        load_arrays(Path(write_arrays("graph", weighted=weighted)[1])).to(select_device(device), torch.float32)
    )
    settings = replace(
        USER_DATA_DEFAULTS, layers=2, hidden=8, dropout=0, norm="layer", fanout=(3, 2), batch_size=8, hops=2
    )
    network = task.build_network(NETWORKS[model], settings).to(device)
    *batches, last = task.create_loader(settings, 0, SINGLE_PROCESS).iterate(0)

    def compute_logits_and_gradients(batch):
        logits = network(batch.x, batch.graph)[: len(batch.targets[0])]
        return logits, torch.autograd.grad(task.compute_loss(network, batch), list(network.parameters()))

    expected = list(map(compute_logits_and_gradients, batches))
    transforms = [list(block.used_transforms) for block in batches[0].graph]
    sizes = [get_sizes(list_matrices(batch, transforms)) for batch in batches]
    padded = PaddedBatch(estimate_capacity(sizes, NODE_COUNT), batches[0], transforms)
    for batch, expected_values in zip(batches, expected, strict=True):
        assert padded.try_copy_from(batch)
        torch.testing.assert_close(compute_logits_and_gradients(padded.create_batch()), expected_values)
    assert not padded.try_copy_from(last)  # it has fewer seeds

    for full_index in range(len(sizes[0].flatten())):  # each dimension needs at least one padding element
        limits = (size + (index != full_index) for index, size in enumerate(sizes[0].flatten()))
        capacity = BatchSizes(
            [next(limits) for _ in sizes[0].row_counts], [[next(limits) for _ in counts] for counts in sizes[0].nnz]
        )
        assert not PaddedBatch(capacity, batches[0], transforms).try_copy_from(batches[0])


def test_source_capacity_covers_targets_and_is_capped_by_node_count():
    examples = [BatchSizes([50, 20, 8], [[100], [30]]), BatchSizes([50, 45, 8], [[110], [30]])]
    assert estimate_capacity(examples, node_count=1000) == ([71, 71, 9], [[121], [31]])
    assert estimate_capacity(examples, node_count=60) == ([61, 61, 9], [[121], [31]])


@pytest.mark.parametrize(
    ("options", "is_padded"),
    [
        *((f"--model {model}", True) for model in ("gcn", "sage", "gat", "gin")),
        ("--model appnp", True),
        ("--model sage --norm batch", False),
        ("--model sage --precision fp16", False),
    ],
)
def test_replayed_steps_equal_eager_steps(command, monkeypatch, device, options, is_padded):
    options = *write_arrays("graph"), *DETERMINISTIC_OPTIONS, *options.split(), "--accelerator", device
    options = *options, "--fanout", 3, 2, "--batch-size", 8, "--lr", 0.001
    replays, replay = [], ReplayedStep.__call__
    monkeypatch.setattr(ReplayedStep, "__call__", lambda step: replays.append(1) or replay(step))
    monkeypatch.setattr(loops, "CAPTURE_DEVICE_TYPE", device)
    command(*options, "--out", "replayed")
    assert len(replays) >= 20 if is_padded else not replays
    monkeypatch.setattr(mini_batch, "MAX_PADDED_INPUT_ELEMENTS", 0)
    replays.clear()
    command(*options, "--out", "eager")

    assert not replays
    assert_runs_close("replayed", "eager")


@pytest.mark.parametrize(
    ("precision", "keep_on"), [*zip(PRECISIONS, ["device", "device", "host", "host"], strict=True)]
)
def test_resumed_run_equals_uninterrupted_run_and_predicts_identically(command, device, precision, keep_on):
    graph, placement = write_arrays("graph"), ("--keep-on", keep_on, "--accelerator", device)
    batches = (
        "--fanout",
        3,
        2,
        "--batch-size",
        (TRAINING_NODE_COUNT - 1) // 4,
        "--norm",
        "batch",
    )  # the last has one seed
    options = *graph, *placement, *batches, "--precision", precision
    command(*options, "--epochs", 5, "--out", "uninterrupted")
    command(*options, "--epochs", 2, "--out", "resumed")
    command(*options, "--epochs", 5, "--out", "resumed", "--resume")
    command(*graph, *placement, "--predict", "resumed/best.ckpt", "--out", "again")

    assert read_outcome("resumed") == read_outcome("uninterrupted")
    assert pd.read_csv("again/predictions.csv").probability.equals(pd.read_csv("resumed/predictions.csv").probability)
    loss, result = pd.read_csv("resumed/metrics.csv").loss, read_result("resumed")
    assert loss.iloc[-1] < 0.9 * loss[0]
    assert 0 < result["training_seconds_per_epoch"] < result["seconds_per_epoch"]
    assert "fanout (3, 2), not (3, 3)" in command(
        *options, "--fanout", 3, 3, "--out", "resumed", "--resume", fails=True
    )


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ("--model gat --attention-dropout 0.3", "bf16"),
        ("--model gatv2 --attention-dropout 0.3 --fanout 3 2 --batch-size 16", "bf16"),
        ("--model sage --fanout 3 2 --batch-size 8", "bf16"),
        ("--model gin --fanout 3 2 --batch-size 16", "fp16"),
        ("--model appnp --fanout 3 2 2 --batch-size 16 --teleport 0.5", "bf16-true"),
    ],
)
def test_every_model_resumes_and_predicts(command, device, options, precision):
    graph = *write_arrays("graph"), "--accelerator", device
    options = *graph, *options.split(), "--precision", precision, "--hidden", 16
    command(*options, "--epochs", 6, "--out", "uninterrupted")
    command(*options, "--epochs", 2, "--out", "resumed")
    command(*options, "--epochs", 6, "--out", "resumed", "--resume")
    command(*graph, "--predict", "resumed/best.ckpt", "--keep-on", "host", "--out", "again")

    assert read_outcome("resumed") == read_outcome("uninterrupted")
    tables = (pd.read_csv(f"{directory}/predictions.csv").probability for directory in ("again", "resumed"))
    pd.testing.assert_series_equal(*tables, rtol=0, atol=0.05)


def train_with_memory_limit(headroom, arguments):
    limit = psutil.Process().memory_info().data + headroom
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with pytest.raises(MemoryError):
        np.load("graph/x.npy")
    torch.set_num_threads(1)
    train.main(arguments)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts mapped memory against this limit")
def test_features_larger_than_memory_limit_are_streamed():
    write_arrays("graph")
    node_count = 40_000 if torch.version.cuda else 20_000  # a CUDA build's libraries add 0.6 GB to the limit
    feature_count, headroom = 8192, 500 << 20
    rowptr = np.load("graph/rowptr.npy")
    np.save("graph/rowptr.npy", np.pad(rowptr, (0, node_count - NODE_COUNT), "edge"))
    np.save("graph/y.npy", np.pad(np.load("graph/y.npy"), (0, node_count - NODE_COUNT), constant_values=-1))
    x = np.load("graph/x.npy")
    np.lib.format.open_memmap("graph/x.npy", "w+", np.float32, (node_count, feature_count))[:NODE_COUNT, :12] = (
        x  # a sparse file
    )

    multiprocessing.set_forkserver_preload(["gnnsparse.train"])
    arguments = "--dataset graph --fanout 3 --hidden 4 --epochs 1 --accelerator cpu --out out"
    process = multiprocessing.get_context("forkserver").Process(
        target=train_with_memory_limit, args=(headroom, arguments.split())
    )
    process.start()
    process.join()

    assert process.exitcode == 0
    assert read_result("out")["settings"]["keep_on"] == "host"
