"""Neighbour sampling against torch_sparse's ``neighbor_sample``, which PyG's NeighborLoader calls."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, cycle, repeat
from typing import Any

import torch
from torch import Tensor

from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor
from gnnsparse.dropin.neighbors import neighbor_sample
from gnnsparse.sampling import NeighborLoader

CASES = [([15, 10, 5], 1024), ([25, 10], 512), ([10, 10], 64)]  # fan-outs, batch size


def _check_sample(
    name: str, rowptr: Tensor, col: Tensor, sample: tuple[Tensor, ...], seed_count: int, fanout: int
) -> None:
    node, source, target, edge = sample
    is_in_row = (rowptr[node[target]] <= edge) & (edge < rowptr[node[target] + 1])
    counts = target.bincount(minlength=seed_count)[:seed_count]
    expected_counts = rowptr.diff()[node[:seed_count]].clamp(max=fanout)
    if not (is_in_row.all() and torch.equal(col[edge], node[source]) and torch.equal(counts, expected_counts)):
        raise SystemExit(f"sampling, {name}: a sample is wrong")


def _build_sampler(
    operator: Callable[..., Any], rowptr: Tensor, col: Tensor, seed_sets: Sequence[Tensor], fanouts: list[int]
) -> Callable[[], Any]:
    seeds = cycle(seed_sets)
    return lambda: operator(rowptr, col, next(seeds), fanouts, False, True)


def measure_graph(name: str, adj: SparseTensor, budget: float) -> Iterator[Measurement]:
    """The loader samples more than its peer: at each hop for all nodes so far, not only for the frontier."""
    if adj.is_cuda() or find_spec("torch_sparse") is None:
        raise SystemExit("the sampling benchmark needs --device cpu and the peers extra")
    import_module("torch_sparse")
    rowptr, col, _ = adj.csr()
    for fanouts, batch_size in CASES:
        loader = NeighborLoader(adj, fanouts, batch_size=batch_size, shuffle=True)
        batches = chain.from_iterable(repeat(loader))
        seed_sets = torch.randperm(adj.batch_size(0)).split(batch_size)

        implementations = {
            "NeighborLoader": batches.__next__,
            "gnnsparse": _build_sampler(neighbor_sample, rowptr, col, seed_sets, fanouts),
            "torch_sparse": _build_sampler(torch.ops.torch_sparse.neighbor_sample, rowptr, col, seed_sets, fanouts),
        }
        next(batches)
        for implementation in ("gnnsparse", "torch_sparse"):
            _check_sample(name, rowptr, col, implementations[implementation](), len(seed_sets[0]), fanouts[0])
        times, case = (
            time_implementations(implementations, "cpu", budget),
            f"{'/'.join(map(str, fanouts))} of {batch_size}",
        )
        loader_seconds = times.pop("NeighborLoader")
        yield from compare_with_best_peer("NeighborLoader", name, case, {**times, "gnnsparse": loader_seconds})
        yield from compare_with_best_peer("neighbor_sample", name, case, times)
