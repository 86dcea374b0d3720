"""When the locality schedule and its layouts are selected, and that results stay bitwise equal."""

import pytest
import torch

import gnnsparse
import reference
from gnnsparse import SparseTensor
from gnnsparse.kernels import locality, spmm
from gnnsparse.kernels.cuda import rows
from reference import get_test_id

NODE_COUNT, COMMUNITY_SIZE, DEGREE = 8192, 128, 24


@pytest.fixture(autouse=True)
def lower_schedule_thresholds(monkeypatch):
    monkeypatch.setattr(locality, "DENSE_DEGREE", 8)
    monkeypatch.setattr(locality, "DENSE_FEATURE_BYTES", {"cpu": NODE_COUNT * 16, "cuda": NODE_COUNT * 16})


def create_community_graph(device, internal_fraction=0.9, shuffled=True):
    """Directed, with one long row and one long column."""
    row = torch.arange(NODE_COUNT).repeat_interleave(DEGREE)
    internal_col = row // COMMUNITY_SIZE * COMMUNITY_SIZE + torch.randint(COMMUNITY_SIZE, row.shape)
    col = internal_col.where(torch.rand(row.shape) < internal_fraction, torch.randint(NODE_COUNT, row.shape))
    row[:2500], col[-2500:] = 7, 9
    label = torch.randperm(NODE_COUNT) if shuffled else torch.arange(NODE_COUNT)
    return SparseTensor(row=label[row], col=label[col], sparse_sizes=(NODE_COUNT, NODE_COUNT)).to(device)


def is_scheduled(adj, width):
    return adj.storage.pattern.get_plan(torch.empty(0, width)).is_grouped


@pytest.mark.parametrize("reduce", reference.REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
@pytest.mark.parametrize("width", [9, 47, 128])
def test_scheduled_results_are_bitwise_equal(backend, width, dtype, reduce, monkeypatch):
    pattern = create_community_graph(backend)
    value = torch.randn(pattern.nnz(), device=backend, requires_grad=True)
    x = torch.randn(NODE_COUNT, width, device=backend).to(dtype).requires_grad_()

    def compute_outputs():
        out = pattern.set_value(value).matmul(x, reduce)
        return out, *torch.autograd.grad(out, (value, x), out)

    expected = compute_outputs()
    monkeypatch.setattr(spmm, "CPU_COPY_MIN_ENTRIES", 0)
    monkeypatch.setattr(spmm, "CPU_COPY_MIN_ENTRIES_PER_ROW", 0)
    monkeypatch.setattr(rows, "DENSE_ENTRIES_PER_TASK", 0)
    monkeypatch.setattr(rows, "DENSE_MIN_TASKS", 0)
    pattern.fill_cache_()
    assert all(torch.equal(*pair) for pair in zip(expected, compute_outputs(), strict=True))
    assert is_scheduled(pattern, width)
    assert is_scheduled(pattern.t(), width)


def test_schedule_requires_reuse_and_features_larger_than_the_cache(device):
    adj = create_community_graph(device)
    assert [is_scheduled(adj, 64) for _ in range(3)] == [False, False, True]
    assert not is_scheduled(adj, 2)


@pytest.mark.parametrize(
    "options", [{"internal_fraction": 0}, {"shuffled": False}], ids=["no communities", "already in order"]
)
def test_schedule_is_not_built_without_a_locality_gain(device, options):
    assert not is_scheduled(create_community_graph(device, **options).fill_cache_(), 64)


def test_schedule_search_preserves_the_global_random_state(device):
    adj = create_community_graph(device).fill_cache_()
    torch.manual_seed(1)
    expected = torch.rand(4, device=device)
    torch.manual_seed(1)
    assert is_scheduled(adj, 64)
    assert torch.equal(torch.rand(4, device=device), expected)


def test_scheduled_pattern_works_as_a_mask(device):
    adj = create_community_graph(device).fill_cache_()
    before = gnnsparse.matmul(adj, adj, mask=adj).storage.value()
    assert is_scheduled(adj, 64)
    assert torch.equal(gnnsparse.matmul(adj, adj, mask=adj).storage.value(), before)
