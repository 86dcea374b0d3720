"""torch_sparse's sampling functions."""

import pytest
import torch
from scipy import stats

import gnnsparse
from gnnsparse import SparseTensor
from reference import create_edge_case_pattern


@pytest.mark.parametrize("count", [-1, 0, 3, 100])
def test_sample_adj_takes_entries_of_a_rectangular_matrix_with_their_gradient(device, count):
    adj = create_edge_case_pattern(device, long_row_length=300)
    value = torch.arange(float(adj.nnz()), device=device).requires_grad_()
    (row, col, _), subset = adj.coo(), torch.tensor([3, 35, 0, 4], device=device)
    block, nodes = gnnsparse.sample_adj(adj.set_value(value), subset, count)
    local_row, local_col, sampled_values = block.coo()
    degree = adj.storage.rowcount()[subset]
    assert torch.equal(nodes[:4], subset) and block.sparse_sizes() == (4, len(nodes))
    assert torch.equal(block.storage.rowcount(), degree if count < 0 else degree.clamp(max=count))
    assert torch.equal(subset[local_row], row[sampled_values.long()]) and torch.equal(
        nodes[local_col], col[sampled_values.long()]
    )
    assert torch.equal(
        torch.autograd.grad(sampled_values.sum(), value)[0],
        sampled_values.long().bincount(minlength=len(value)).float(),
    )


def test_random_walk_is_uniform_and_stays_at_nodes_without_neighbors(backend):
    dense = torch.tensor([[0, 1, 1, 9], [1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]], device=backend)
    paths = SparseTensor.from_dense(dense).random_walk(torch.zeros(9000, dtype=torch.int32, device=backend), 3).cpu()
    steps = (4 * paths[:, :-1] + paths[:, 1:]).flatten().bincount(minlength=16).view(4, 4)
    assert paths.shape == (9000, 4) and not paths[:, 0].any()
    assert (steps > 0).tolist() == ((dense.cpu() + torch.diag(torch.tensor([0, 0, 0, 1]))) > 0).tolist()
    assert stats.chisquare(steps[0, 1:]).pvalue > 1e-3 and stats.chisquare(steps[2, :2]).pvalue > 1e-3


def test_sample_draws_columns_per_row_and_follows_the_seed(device):
    adj = SparseTensor.from_dense(torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 0]], device=device))
    draws = [torch.manual_seed(seed) and adj.sample(50) for seed in (1, 1, 2)]
    assert [set(row) for row in draws[0].tolist()] == [{1, 2}, {1}, {0}]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert adj.sample(2, torch.tensor([2])).tolist() == [[0, 0]]


def test_saint_subgraph_equals_dense_indexing(device):
    adj = create_edge_case_pattern(device, 29, 29, long_row_length=300)
    adj = adj.set_value(torch.randn(adj.nnz(), dtype=torch.float64, device=device))
    nodes = torch.tensor([28, 3, 7, 4, 11, 1], device=device)
    part, entries = adj.saint_subgraph(nodes)
    torch.testing.assert_close(part.to_dense(), adj.to_dense()[nodes][:, nodes])
    assert torch.equal(part.storage.value(), adj.storage.value()[entries])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseTensor.eye(3).sample_adj(torch.tensor([3]), 2), "out of range"),
        (lambda: SparseTensor.eye(3).sample_adj(torch.tensor([1.0]), 2), "must be a dense tensor of"),
        (lambda: SparseTensor.eye(3).random_walk(torch.tensor([0]), -1), "walk_length must be between 0"),
        (lambda: SparseTensor.eye(3).random_walk(torch.zeros(10**4).long(), 2**31 - 1), "needs [0-9,.]+ GB"),
        (lambda: SparseTensor.eye(3).sample(2**31 - 1, torch.zeros(10**4).long()), "needs [0-9,.]+ GB"),
        (lambda: SparseTensor.eye(3, 2).random_walk(torch.tensor([0]), 1), "needs a square matrix"),
        (lambda: SparseTensor.eye(3, 2).saint_subgraph(torch.tensor([0])), "needs a square matrix"),
        (lambda: SparseTensor.eye(3, 2).sample(1), "a row to sample from is empty"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((TypeError, ValueError, IndexError, MemoryError), match=message):
        call()
