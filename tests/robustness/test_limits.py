"""A single large input value must raise an error before it exhausts memory. The tests run under a memory limit."""

import resource
import signal

import numpy as np
import psutil
import pytest
import scipy.sparse
import torch

import gnnsparse
from gnnsparse import SparseTensor, io, nn, scatter, train
from gnnsparse.models.checkpoint import load_checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.training import hardware, launch
from gnnsparse.nn import GCNConv, SAGEConv, gcn_norm
from gnnsparse.sampling import NeighborLoader

pytestmark = pytest.mark.measures_memory
MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS = 3 << 30, 30
with_large_ids = pytest.mark.parametrize("large_id", [2 * 10**9, 10**12])
# The required or the allowed size. torch's allocator reports bytes, so its error does not match.
ERROR_PATTERN = r"GB|2,147,483,647|out of range|the matrix has"


@pytest.fixture(autouse=True)
def limit_memory_and_time():
    def fail_on_timeout(*_):
        pytest.fail(f"timed out after {TIMEOUT_SECONDS} s")

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGALRM, fail_on_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_LIMIT_BYTES, limits[1]))
    signal.alarm(TIMEOUT_SECONDS)
    yield
    signal.alarm(0)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    signal.signal(signal.SIGALRM, handler)


PAIR, ONES, X = torch.tensor([0, 1]), torch.ones(2), torch.ones(2, 4)


def make_wide_matrix(ids):
    """A matrix that needs little memory until an operation allocates per column."""
    return SparseTensor(row=PAIR, col=ids, value=ONES)


def get_size(ids):
    return int(ids[1]) + 1


ENTRY_POINTS = {
    "row": lambda ids: SparseTensor(row=ids, col=PAIR),
    "unsorted row": lambda ids: SparseTensor(row=ids.flip(0), col=PAIR),
    "trusted row": lambda ids: SparseTensor(ids, None, PAIR, None, (get_size(ids), 2), True, True),
    "sparse_sizes": lambda ids: SparseTensor(row=PAIR, col=PAIR, sparse_sizes=(get_size(ids), 2)),
    "expanded indices": lambda ids: SparseTensor(
        row=PAIR[:1].expand(get_size(ids)), col=PAIR[:1].expand(get_size(ids))
    ),
    "from_scipy": lambda ids: SparseTensor.from_scipy(scipy.sparse.coo_array(([1, 1], (ids.tolist(), [0, 1])))),
    "from torch": lambda ids: gnnsparse.matmul(
        gnnsparse.to_torch_sparse(torch.stack([ids, PAIR]), ONES, get_size(ids), 2), X
    ),
    "eye": lambda ids: gnnsparse.eye(get_size(ids)),
    "coalesce": lambda ids: gnnsparse.coalesce(torch.stack([ids, ids]), ONES, get_size(ids), get_size(ids)),
    "resize": lambda ids: SparseTensor.eye(2).sparse_resize((get_size(ids), 2)),
    "reshape": lambda ids: make_wide_matrix(ids).sparse_reshape(-1, 2),
    "transpose": lambda ids: make_wide_matrix(ids).t(),
    "to_symmetric": lambda ids: make_wide_matrix(ids).to_symmetric(),
    "to_dense": lambda ids: make_wide_matrix(ids).to_dense(),
    "blocks": lambda ids: make_wide_matrix(ids).to_torch_sparse_bsr_tensor((2, get_size(ids))),
    "column sums": lambda ids: make_wide_matrix(ids).sum(0),
    "column maxima": lambda ids: make_wide_matrix(ids).max(0),
    "column counts": lambda ids: make_wide_matrix(ids).storage.colcount(),
    "every other column": lambda ids: make_wide_matrix(ids)[:, ::2],
    "from the left": lambda ids: ONES @ make_wide_matrix(ids),
    "selection": lambda ids: SparseTensor.eye(2)[ids],
    "scatter of scalars": lambda ids: scatter.scatter(ONES, ids),
    "scatter of rows": lambda ids: scatter.scatter(X, ids, 0),
    "scatter_max": lambda ids: scatter.scatter_max(ONES, ids),
    "scatter_softmax": lambda ids: scatter.scatter_softmax(ONES, ids),
    "scatter_std": lambda ids: scatter.scatter_std(ONES, ids),
    "dim_size": lambda ids: scatter.scatter(X, PAIR, 0, dim_size=get_size(ids)),
    "gather_csr": lambda ids: scatter.gather_csr(ONES[:1], ids),
    "gcn_norm": lambda ids: gcn_norm(torch.stack([ids, PAIR])),
    "GCNConv": lambda ids: GCNConv(4, 2)(X, torch.stack([PAIR, ids])),
    "SAGEConv": lambda ids: SAGEConv(4, 2)((X, None), torch.stack([PAIR, PAIR]), size=(2, get_size(ids))),
    "GATConv": lambda ids: nn.GATConv(4, 2)((X, None), torch.stack([PAIR, PAIR]), size=(2, get_size(ids))),
    "messages": lambda ids: nn.MessagePassing().propagate(torch.stack([PAIR, PAIR]), (2, get_size(ids)), x=(X, None)),
    "add pool": lambda ids: nn.global_add_pool(X, ids),
    "mean pool": lambda ids: nn.global_mean_pool(X.half(), ids),
    "max pool": lambda ids: nn.global_max_pool(X, ids),
    "walk": lambda ids: SparseTensor.eye(2).random_walk(PAIR, get_size(ids)),
    "sample": lambda ids: SparseTensor.eye(2).sample(get_size(ids)),
    "fan-out": lambda ids: next(iter(NeighborLoader(SparseTensor.eye(2), [get_size(ids)], replace=True))),
}


@with_large_ids
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_large_id_raises(entry_point, large_id):
    with pytest.raises((ValueError, IndexError, MemoryError), match=ERROR_PATTERN):
        ENTRY_POINTS[entry_point](torch.tensor([0, large_id]))


def test_row_operations_allocate_nothing_per_column():
    value, scale = torch.ones(2, requires_grad=True), torch.ones(2, 1, requires_grad=True)
    adj = make_wide_matrix(torch.tensor([0, 2 * 10**9])).set_value(value)
    (scale * gnnsparse.softmax(adj) + adj).set_diag(k=1).sum(1).sum().backward()
    assert value.grad.tolist() == [1, 1] and scale.grad.tolist() == [[1], [1]]


def test_too_large_result_of_small_operands_raises():
    count = 10**5
    zeros = torch.zeros(count, dtype=torch.int64)
    column = SparseTensor(row=torch.arange(count), col=zeros)
    with pytest.raises(MemoryError, match=r"10,000,000,000 elements need 40\.0 GB, but only \d\.\d GB"):
        column @ torch.ones(1, count)
    with pytest.raises(torch.OutOfMemoryError, match="10,000,000,000 selected entries"):
        column.t()[zeros]


@with_large_ids
def test_large_id_in_a_file_is_rejected_or_renumbered(tmp_path, large_id):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate pattern general\n{large_id} 2 1\n{large_id} 1\n")
    with pytest.raises(io.FormatError, match=ERROR_PATTERN):
        io.read_matrix_market(tmp_path / "a.mtx")
    (tmp_path / "edges.csv").write_text(f"source,target\n0,{large_id}\n")
    adj, ids = io.read_edge_list(tmp_path / "edges.csv")
    assert (adj.sparse_sizes(), ids.tolist()) == ((2, 2), [0, large_id])


def write_npz(directory, **changes):
    nodes = np.arange(40)
    arrays = {"edges": np.stack([nodes, nodes[::-1]], 1), "node_features": np.ones((40, 2)), "node_labels": nodes % 2}
    np.savez(directory / "graph.npz", **arrays | changes)
    return "--dataset", directory / "graph.npz"


def write_sparse_npz(directory, indptr, width):
    return write_npz(
        directory, attr_data=np.ones(40), attr_indices=np.zeros(40, int), attr_indptr=indptr, attr_shape=[40, width]
    )


COMMANDS = {
    "edge": lambda directory, large_id: write_npz(directory, edges=np.array([[0, 1], [0, large_id], [2, 3]])),
    "feature": lambda directory, large_id: write_sparse_npz(directory, np.arange(41), large_id),
    "pointer": lambda directory, large_id: write_sparse_npz(directory, [0, large_id, *[0] * 39], 2),
    "hidden": lambda directory, large_id: (*write_npz(directory), "--hidden", large_id),
    "layers": lambda directory, large_id: (*write_npz(directory), "--layers", large_id),
    "epochs": lambda directory, large_id: (*write_npz(directory), "--epochs", large_id),
    "heads": lambda directory, large_id: (
        *write_npz(directory),
        "--model",
        "gat",
        "--heads",
        large_id,
        "--hidden",
        large_id,
    ),
    "sampled hidden": lambda directory, large_id: (*write_npz(directory), "--hidden", large_id, "--fanout", 2, 2),
    "sampled feature": lambda directory, large_id: (
        *write_sparse_npz(directory, np.arange(41), large_id),
        "--fanout",
        2,
        2,
    ),
}


@with_large_ids
@pytest.mark.parametrize("name", COMMANDS)
def test_train_reports_a_large_value_in_one_line(tmp_path, capsys, monkeypatch, name, large_id):
    monkeypatch.setattr(hardware, "get_total_memory", lambda _: 32 << 30)
    with pytest.raises(SystemExit):
        train.main(
            [*map(str, COMMANDS[name](tmp_path, large_id)), "--accelerator", "cpu", "--out", str(tmp_path / "out")]
        )
    line = capsys.readouterr().err.splitlines()[-1]
    assert any(reason in line for reason in ("GB", "at most", "the nodes are 0 to 39", "indptr must"))


@pytest.mark.parametrize(
    ("setting", "value"), [("hidden", 2 * 10**9), ("layers", 10**12), ("hidden", 1), ("layers", 1)]
)
def test_checkpoint_with_settings_inconsistent_with_its_weights_is_rejected(tmp_path, pytestconfig, setting, value):
    content = torch.load(pytestconfig.rootpath / "tests/stored/checkpoint-1/gcn/best.ckpt")
    content["info"]["settings"][setting] = value
    torch.save(content, tmp_path / "tampered.ckpt")
    with pytest.raises(TrainingError, match="the checkpoint is damaged"):
        load_checkpoint(tmp_path / "tampered.ckpt").network()


def test_process_count_that_exceeds_memory_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "start_processes", None)
    with pytest.raises(TrainingError, match="2,000,000,000 processes need at least"):
        launch.spawn_ranks(print, "cpu", 2 * 10**9, 1)
