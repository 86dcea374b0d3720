import threading

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from gnnsparse import SparseTensor
from gnnsparse.nn import SAGEConv
from gnnsparse.sampling import NeighborLoader

NODE_COUNT = 700


def create_graph(device="cpu", nodes=NODE_COUNT):
    """Rows of 0 to 20 entries and a long row. Each entry's value is its index, which identifies sampled entries."""
    lengths = torch.randint(21, (nodes,))
    lengths[3], lengths[4] = 400, 0
    row = torch.repeat_interleave(lengths)
    adj = SparseTensor(row=row, col=torch.randint(nodes, row.shape), sparse_sizes=(nodes, nodes))
    return adj.set_value(torch.arange(adj.nnz())).to(device)


def list_batches(loader):
    return [
        [tensor.tolist() for tensor in (batch.nodes, *(array for adj in batch.adjs for array in adj.csr()))]
        for batch in loader
    ]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanouts", [[3], [5, 2, 1], [-1, 4], [100, 0], [64, 65]], ids=str)
def test_hop_samples_fanout_entries_per_target(backend, fanouts, replace):
    adj, features = create_graph(backend), torch.randn(NODE_COUNT, 3, device=backend)
    (row, col, _), degree = adj.coo(), adj.storage.rowcount()
    seeds = torch.tensor([3, 4, 9, 3, *range(600, 640)], device=backend)
    batches = list(NeighborLoader(adj, fanouts, seeds, 16, features=features, replace=replace))
    assert torch.equal(torch.cat([batch.seeds for batch in batches]), seeds)
    for batch in batches:
        nodes, targets = batch.nodes, len(batch.seeds)
        assert torch.equal(batch.x, features[nodes])
        assert len(nodes.unique()) == len(nodes) - targets + len(batch.seeds.unique())
        for fanout, block in zip(fanouts, reversed(batch.adjs), strict=True):
            local_row, local_col, entries = block.coo()
            assert block.size(0) == targets
            assert torch.equal(nodes[local_row], row[entries]) and torch.equal(nodes[local_col], col[entries])
            assert (local_row * NODE_COUNT * 2 + local_col).diff().ge(0).all()
            degrees = degree[nodes[:targets]]
            expected = degrees if fanout < 0 else fanout * degrees.sign() if replace else degrees.clamp(max=fanout)
            assert torch.equal(block.storage.rowcount(), expected)
            assert replace or len((local_row * adj.nnz() + entries).unique()) == block.nnz()
            assert set(range(targets, block.size(1))) <= set(local_col.tolist())
            targets = block.size(1)
        assert targets == len(nodes)


def test_batches_are_the_same_on_every_device_and_number_of_threads(backend, set_threads):
    adj = create_graph(nodes=5000)

    def sample(device, threads):
        set_threads(threads)
        return list_batches(NeighborLoader(adj.to(device), [6, 4], batch_size=2000, shuffle=True, seed=5))

    assert sample(backend, 3) == sample("cpu", 1)


def test_seed_and_the_epoch_decide_the_batches():
    adj = create_graph()
    loader = NeighborLoader(adj, [2], shuffle=True, seed=1)
    first, second = list_batches(loader), list_batches(loader)
    loader.epoch = 1
    assert first != second == list_batches(loader)
    assert first != list_batches(NeighborLoader(adj, [2], shuffle=True, seed=2))
    unseeded = [torch.manual_seed(seed) and list_batches(NeighborLoader(adj, [2])) for seed in (1, 1, 2)]
    assert unseeded[0] == unseeded[1] != unseeded[2]


def sample_row_positions(device, degree, fanout, replace, count):
    """(count, fanout) positions, from identical rows."""
    rowptr = torch.arange(count + 1, device=device) * degree
    position = torch.arange(count * degree, device=device) % degree
    (batch,) = NeighborLoader((rowptr, position, position), [fanout], batch_size=count, replace=replace, seed=0)
    return batch.adjs[0].storage.value().view(count, fanout).cpu()


@pytest.mark.parametrize(("degree", "fanout", "subsets"), [(5, 2, 10), (7, 3, 35), (6, 5, 6)])
def test_every_subset_is_equally_likely_and_rows_are_independent(device, degree, fanout, subsets):
    subset_ids = (
        (2 ** sample_row_positions(device, degree, fanout, False, 40_000)).sum(1).unique(return_inverse=True)[1]
    )
    assert stats.chisquare(subset_ids.bincount(minlength=subsets)).pvalue > 1e-3
    assert stats.chisquare((subset_ids[::2] * subsets + subset_ids[1::2]).bincount(minlength=subsets**2)).pvalue > 1e-3


def test_draws_with_replacement_are_independent(device):
    low, high = sample_row_positions(device, 4, 2, True, 40_000).t()
    probabilities = torch.ones(4, 4).triu() + torch.ones(4, 4).triu(1)
    actual = (4 * low + high).bincount(minlength=16)[probabilities.flatten() > 0]
    assert stats.chisquare(actual, 40_000 * probabilities[probabilities > 0] / 16).pvalue > 1e-3


@pytest.mark.parametrize(("degree", "fanout"), [(100, 70), (1500, 70)], ids=["by scanning", "by Floyd's algorithm"])
def test_large_fan_out_is_uniform_too(device, degree, fanout):
    counts = sample_row_positions(device, degree, fanout, False, 2000).flatten().bincount(minlength=degree)
    statistic = stats.chisquare(counts).statistic * (degree - 1) / (degree - fanout)  # no entry is drawn twice
    assert 1e-3 < stats.chi2.sf(statistic, degree - 1) < 1 - 1e-3


def test_all_neighbours_give_the_full_batch_result_and_gradient(device):
    adj, x = create_graph(device).set_value(None), torch.randn(NODE_COUNT, 4, device=device, requires_grad=True)
    convs = [SAGEConv(4, 4).to(device) for _ in range(2)]
    batch = next(iter(NeighborLoader(adj, [-1, -1], batch_size=50, shuffle=True, features=x)))
    full, part = x, batch.x
    for conv, block in zip(convs, batch.adjs, strict=True):
        full, part = conv(full, adj), conv((part, part[: block.size(0)]), block)
    assert_close(*((out, *torch.autograd.grad(out.sum(), x)) for out in (part, full[batch.seeds])))


@pytest.mark.parametrize("count", [0, 2, 25, 50])
def test_ranks_take_equal_steps_and_partition_the_seeds(count):
    adj, seeds = create_graph(), torch.randperm(NODE_COUNT)[:count]
    loaders = [NeighborLoader(adj, [2], seeds, 4, shuffle=True, seed=0, rank=rank, world_size=3) for rank in range(3)]
    rank_batches = [[batch.seeds.tolist() for batch in loader] for loader in loaders]
    assert {*map(len, rank_batches), *map(len, loaders)} == {-(-count // 12)}
    assert sorted(seed for batches in rank_batches for batch in batches for seed in batch) == sorted(seeds.tolist())


@pytest.mark.filterwarnings("error")
def test_memory_mapped_arrays_give_equal_batches_on_the_requested_device(device, tmp_path):
    adj, features, mask = create_graph(), torch.randn(NODE_COUNT, 5), torch.rand(NODE_COUNT) < 0.5
    rowptr, col, value = adj.csr()
    for number, array in enumerate((rowptr, col.int(), value, features)):
        np.save(tmp_path / f"{number}.npy", array.numpy())
    *arrays, mapped = (np.load(tmp_path / f"{number}.npy", mmap_mode="r") for number in range(4))
    loader = NeighborLoader(arrays, [3, 3], mask.numpy(), 64, features=mapped, seed=0, device=device)
    assert list_batches(loader) == list_batches(NeighborLoader(adj, [3, 3], mask.nonzero()[:, 0], 64, seed=0))
    for batch in loader:
        assert {batch.x.device.type, batch.seeds.device.type, batch.adjs[0].device().type} == {device}
        assert torch.equal(batch.x.cpu(), features[batch.nodes.cpu()])


@pytest.mark.cuda
@pytest.mark.parametrize("location", ["cuda", "pinned", "cpu"])
def test_batch_memory_stays_valid_during_slow_kernels_and_no_thread_leaks(location):
    adj, features, threads = create_graph("cuda"), torch.randn(NODE_COUNT, 64), threading.active_count()
    argument = features.pin_memory() if location == "pinned" else features.to(location)
    results = []
    for batch in NeighborLoader(adj, [4], batch_size=50, features=argument):
        torch.cuda._sleep(10_000_000)
        results.append((batch.nodes.clone(), batch.x.clone()))
        if len(results) == 10:
            break
    assert all(torch.equal(x.cpu(), features[nodes.cpu()]) for nodes, x in results)
    assert threading.active_count() == threads


@pytest.mark.cuda
def test_loader_applies_back_pressure_for_a_slow_device():
    used = []
    for _ in NeighborLoader(create_graph("cuda"), [4], batch_size=NODE_COUNT // 10):
        assert all(event.query() for event in used[:-1])
        torch.cuda._sleep(20_000_000)
        used.append(torch.cuda.current_stream().record_event())
    assert len(used) >= 10


@pytest.mark.parametrize(
    ("rowptr", "col", "message"),
    [
        ([0, 1, 2], [0, 2], "col holds an index"),
        ([0, 1, 2], [-1, 0], "col holds an index"),
        ([0, 1, 2], [0, 2**32], "col holds an index"),
        ([0, 10**12, 2], [0, 1], "rowptr must be non-decreasing"),
        ([0, -5, 2], [0, 1], "rowptr must be non-decreasing"),
        ([0, 1, 3], [0, 1], "rowptr must run from 0 to 2"),
    ],
)
@pytest.mark.parametrize("fanout", [2, -1])
def test_corrupt_arrays_are_reported(device, rowptr, col, message, fanout):
    with pytest.raises(ValueError, match=message):
        list(NeighborLoader([torch.tensor(array, device=device) for array in (rowptr, col)], [fanout]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": torch.zeros(2, 5, dtype=torch.int64)}, "from_edge_index"),
        ({"graph": SparseTensor.eye(2, 3)}, "must be square"),
        ({"fanouts": 10}, "a number for each layer"),
        ({"fanouts": [5, -2]}, "each fan-out must be between -1"),
        ({"fanouts": [2.5]}, "must be an integer"),
        ({"batch_size": 0}, "batch_size must be between 1"),
        ({"seeds": torch.tensor([NODE_COUNT])}, "out of range"),
        ({"seeds": torch.tensor([-1])}, "must not be negative"),
        ({"seeds": torch.tensor([True])}, "mask must have shape"),
        ({"features": torch.zeros(3, 2)}, "one for each node"),
        ({"rank": 2, "world_size": 2}, "rank must be between 0 and 1"),
        ({"world_size": 2, "shuffle": True}, "the same seed"),
        ({"fanouts": [2**31 - 1], "replace": True}, "needs [0-9,.]+ GB"),
    ],
)
def test_invalid_input_is_reported(options, message):
    with pytest.raises((TypeError, ValueError, IndexError, MemoryError), match=message):
        list(NeighborLoader(**{"graph": create_graph(), "fanouts": [2], **options}))
