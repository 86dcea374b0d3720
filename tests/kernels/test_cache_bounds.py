"""The caches of launchers and scratch memory are bounded, and eviction changes no result."""

import pytest
import torch

import gnnsparse
from gnnsparse import SparseTensor
from gnnsparse.kernels import plan, scratch


def create_matrix(device):
    """Its first row is split on every device, so products need scratch memory."""
    row = torch.tensor([0] * 2100 + [1, 2])
    return SparseTensor(row=row, col=torch.arange(len(row)) % 3, sparse_sizes=(3, 3)).to(device).fill_cache_()


def test_launcher_count_is_bounded_over_many_feature_widths(device, monkeypatch):
    monkeypatch.setattr(plan, "MAX_LAUNCHERS", 5)
    adj = create_matrix(device)
    dense = adj.to_dense()
    for width in [*range(4, 16), 4]:
        x = torch.ones(3, width, device=device)
        assert torch.equal(adj @ x, dense @ x)
        assert gnnsparse.sddmm(adj, x, x).storage.value().unique().tolist() == [width]
    assert len(adj.storage.pattern.get_plan().launchers) == 5


@pytest.mark.cuda
def test_scratch_is_cached_for_a_bounded_number_of_streams():
    adj, x = create_matrix("cuda"), torch.ones(3, 8, device="cuda")
    expected, results = adj.to_dense() @ x, []
    torch.cuda.synchronize()
    for _ in range(2 * scratch.MAX_CACHED_STREAMS):
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(adj @ x)
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
    assert scratch._get_stream_scratch.cache_info().currsize == scratch.MAX_CACHED_STREAMS


@pytest.mark.cuda
def test_captured_graph_replays_after_its_launcher_and_all_scratch_are_evicted(monkeypatch):
    monkeypatch.setattr(plan, "MAX_LAUNCHERS", 2)
    adj, x = create_matrix("cuda"), torch.ones(3, 8, device="cuda")
    adj @ x
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = adj @ x
    for width in range(12, 60, 4):
        adj @ torch.ones(3, width, device="cuda")
    scratch._get_stream_scratch.cache_clear()
    torch.cuda.empty_cache()
    x.fill_(2)
    graph.replay()
    assert torch.equal(out, adj.to_dense() @ x)
