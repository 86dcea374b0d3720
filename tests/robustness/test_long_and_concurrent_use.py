"""Threads, forks, a full disk and many steps."""

import gc
import multiprocessing
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

import gnnsparse
from gnnsparse import SparseTensor, train
from gnnsparse.kernels import host_memory, locality
from gnnsparse.kernels.cuda import compiler
from gnnsparse.kernels.plan import PLAN_VARIANT
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.training.listeners import ProgressBar
from gnnsparse.nn import GCNConv, SAGEConv
from training_runs import read_outcome, write_arrays

FORK = multiprocessing.get_context("fork")


def make_random_graph(node_count, nnz, device="cpu"):
    """A graph with communities of 50 nodes and one long row."""
    row = torch.randint(node_count, (nnz,))
    row[: nnz // 8] = 1
    col = row // 50 * 50 + torch.randint(min(node_count, 50), (nnz,))
    shuffled = torch.randperm(node_count)
    return SparseTensor(shuffled[row], None, shuffled[col], torch.rand(nnz), (node_count, node_count)).to(device)


def build_operations(x):
    """Functions of a matrix, each of which fills a different cache of its pattern."""
    layer = GCNConv(x.size(1), x.size(1)).to(x.device)

    def append_gradient(function):
        out = function(leaf := x.clone().requires_grad_())
        return torch.cat([out.detach().flatten(), torch.autograd.grad(out, leaf, out.detach())[0].flatten()])

    return [
        lambda matrix: matrix @ x,
        lambda matrix: append_gradient(matrix.matmul),
        lambda matrix: append_gradient(lambda leaf: matrix.matmul(leaf, "max")),
        lambda matrix: append_gradient(lambda leaf: gnnsparse.sddmm(matrix, leaf, leaf).storage.value()),
        lambda matrix: (matrix @ matrix).storage.value(),
        lambda matrix: matrix.set_diag().t().sum(0),
        lambda matrix: layer(x, matrix).detach(),
    ]


def test_threads_sharing_an_uncached_matrix_match_a_single_thread(device, monkeypatch):
    monkeypatch.setattr(locality, "CPU_FEATURE_BYTES", 0)
    monkeypatch.setattr(host_memory, "LARGE_BYTES", 1 << 16)
    monkeypatch.setattr(host_memory, "POOLED_BYTES", 1 << 16)
    adj, x = make_random_graph(2000, 20_000, device), torch.randn(2000, 16, device=device)
    functions = build_operations(x)
    expected, start = [function(adj) for function in functions], threading.Barrier(len(functions))

    def run_operations(offset):
        start.wait()
        order = [(offset + step) % len(functions) for step in range(len(functions))]
        return all(torch.equal(functions[index](adj), expected[index]) for index in order)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            for _ in range(4):
                adj.clear_cache_()
                assert all(pool.map(run_operations, range(len(functions))))
    finally:
        sys.setswitchinterval(interval)


def run_in_forks(function, process_count):
    """Run ``function`` in forked processes, and return whether it returned true in all of them."""
    children = [FORK.Process(target=lambda: sys.exit(0 if function() else 1)) for _ in range(process_count)]
    for child in children:
        child.start()
    try:
        for child in children:
            child.join(60)
        return [child.exitcode for child in children] == [0] * process_count
    finally:
        for child in children:
            child.kill()


def test_multithreaded_spmm_works_after_fork(set_threads):
    set_threads(2)
    adj, x = make_random_graph(2000, 100_000), torch.randn(2000, 64)
    expected = adj @ x
    assert run_in_forks(lambda: torch.get_num_threads() == 2 and torch.equal(adj @ x, expected), 2)
    assert torch.equal(adj @ x, expected)


def test_processes_write_the_kernel_cache_concurrently(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPARSE_KERNEL_CACHE", str(tmp_path / "single"))
    cubin, start = compiler.get_cubin(PLAN_VARIANT, 90), FORK.Barrier(3)
    monkeypatch.setenv("GNNSPARSE_KERNEL_CACHE", str(tmp_path / "shared"))
    original_compile = compiler._compile

    def compile_then_wait(*arguments):
        compiled = original_compile(*arguments)
        start.wait(60)  # all processes miss the cache, then write concurrently
        return compiled

    monkeypatch.setattr(compiler, "_compile", compile_then_wait)
    assert run_in_forks(lambda: compiler.get_cubin(PLAN_VARIANT, 90) == cubin, 3)
    (cache_file,) = (tmp_path / "shared").iterdir()
    assert compiler._read_cached_cubin(cache_file) == cubin


def test_full_disk_preserves_the_last_checkpoint_and_the_run_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = [*write_arrays("graph"), "--accelerator", "cpu", "--epochs", "6", "--checkpoint-seconds", "0", "--out"]
    train.main([*options, "uninterrupted"])
    limits, epochs = resource.getrlimit(resource.RLIMIT_FSIZE), count(1)

    def fill_disk(*_):
        if next(epochs) == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (Path("full/last.ckpt").stat().st_size // 2, limits[1]))

    try:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ProgressBar, "on_epoch_end", fill_disk)
            train.main([*options, "full"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write full/last.ckpt: File too large" in capsys.readouterr().err.splitlines()[-1]
    assert load_checkpoint("full/last.ckpt").epoch == 3
    assert not list(Path("full").glob(".*"))
    train.main([*options, "full", "--resume"])
    assert read_outcome("full") == read_outcome("uninterrupted")


@pytest.mark.measures_memory
def test_memory_is_constant_over_ten_thousand_steps_without_garbage_collection(set_threads):
    set_threads(1)
    graph, x = make_random_graph(50, 300), torch.randn(50, 64)
    value, gcn, sage = torch.nn.Parameter(torch.rand(300)), GCNConv(64, 4), SAGEConv(64, 4, "max")
    edge_index = torch.stack(graph.coo()[:2])

    def run_sampled_layer():
        block, node_ids = graph.sample_adj(torch.randperm(50)[:10], 3)
        return sage((x[node_ids], x[node_ids[:10]]), block)

    steps = [
        lambda: gcn(x, graph),
        lambda: graph.set_value(value) @ x,
        lambda: gcn(x, edge_index.clone()),
        run_sampled_layer,
        lambda: (graph.set_value(value) @ graph.clone().clear_cache_()).storage.value(),
    ]

    def measure_memory_after(step_count):
        for step in range(step_count):
            steps[step % len(steps)]().sum().backward()
        resident, cycle_object_count = (
            psutil.Process().memory_info().rss,
            gc.collect(),
        )  # which also empties the free lists
        return sys.getallocatedblocks(), resident, cycle_object_count

    while gc.collect():  # objects compiled by earlier tests take several passes to be collected
        pass
    gc.disable()
    try:
        before, after = measure_memory_after(500), measure_memory_after(9500)
    finally:
        gc.enable()
    assert after[0] - before[0] < 900  # one leaked object per step of one kind would give 1,900
    assert after[1] - before[1] < 4 << 20
    assert after[2] == 0
