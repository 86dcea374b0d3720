import numpy as np
import pytest
import scipy.sparse
import torch

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.npz import load_npz

pytestmark = pytest.mark.filterwarnings("error")

COUNT = 15
X = np.random.default_rng(0).random((COUNT, 4), dtype=np.float32)
Y = np.arange(COUNT) % 3
PART = np.stack([np.arange(COUNT) // 5, 2 - np.arange(COUNT) // 5])
MASKED = {"train_masks": PART == 0, "val_masks": PART == 1, "test_masks": PART == 2}
LISTED = {"edges": np.array([[0, 1], [0, 2], [5, 4]]), "node_features": X, "node_labels": Y}


def create_csr_arrays(prefix, dense):
    matrix = scipy.sparse.csr_array(dense)
    return {f"{prefix}_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


ADJ = scipy.sparse.coo_array((np.ones(3), tuple(LISTED["edges"].T)), shape=(COUNT, COUNT))
COMPRESSED = {**create_csr_arrays("adj", ADJ), **create_csr_arrays("attr", X), "labels": Y}


@pytest.fixture
def load(tmp_path):
    def load(arrays, **options):
        np.savez(tmp_path / "graph.npz", **arrays)
        return load_npz(str(tmp_path / "graph.npz"), **options)

    return load


@pytest.mark.parametrize("arrays", [LISTED, COMPRESSED], ids=["edges", "CSR"])
def test_both_layouts_give_the_same_graph(load, arrays):
    data = load(arrays).data

    assert torch.equal(data.x, torch.from_numpy(X))
    assert data.y.tolist() == Y.tolist()
    assert data.adj.to_dense().tolist() == (ADJ + ADJ.T).toarray().tolist()
    assert load(arrays, directed=True).data.adj.to_dense().tolist() == ADJ.T.toarray().tolist()
    assert [data.y[part].bincount().tolist() for part in data.split] == [[3] * 3, [1] * 3, [1] * 3]


@pytest.mark.parametrize("arrays", [{**COMPRESSED, "adj_data": [2, 0.5, 0]}, {**LISTED, "edge_weight": [2, 0.5, 0]}])
def test_edge_weights_are_used_unless_unweighted(load, arrays):
    adj = load(arrays).data.adj

    assert (adj.dtype(), adj.nnz()) == (torch.float32, 4)
    assert adj.to_dense()[:3, :3].tolist() == [[0, 2, 0.5], [2, 0, 0], [0.5, 0, 0]]
    assert not load(arrays, unweighted=True).data.is_weighted
    assert not load(COMPRESSED).data.is_weighted


@pytest.mark.parametrize(
    "split",
    [
        {"idx_train": np.arange(10), "idx_test": np.arange(10, 15)},
        {"test_idx": np.arange(10, 15)},
        {"test_mask": PART[0] == 2},
        {"split": np.where(PART[0] == 2, "test", "train")},
        {"val_masks": PART == 1, "test_masks": (PART == 2).T},
    ],
    ids=" ".join,
)
def test_partial_split_keeps_its_test_nodes_out_of_training(load, split):
    train, valid, test = load({**LISTED, **split}).data.split

    assert (sorted([*train, *valid]), test.tolist()) == ([*range(10)], [*range(10, 15)])


def test_runs_take_the_files_splits_in_turn(load):
    dataset = load({**LISTED, **MASKED})

    assert [dataset.select_split(seed).split.train[0] for seed in range(3)] == [0, 10, 0]


def test_node_and_class_names_are_read(load):
    dataset = load(
        {**COMPRESSED, "class_names": ["a", "b", "c"], "node_names": [f"n{index}" for index in range(COUNT)]}
    )

    assert (dataset.classes, dataset.ids[3]) == (["a", "b", "c"], "n3")


@pytest.mark.parametrize(
    ("labels", "classes", "start"),
    [
        (np.array([np.nan, 7, 10**12])[Y], ["7", "1000000000000"], [-1, 0, 1]),
        (np.array([np.nan, 1, 0])[Y], ["0", "1"], [-1, 1, 0]),
        (np.array([-1, 1, 1])[Y], ["-1", "1"], [0, 1, 1]),
        (np.array(["", "b", "a"])[Y], ["a", "b"], [-1, 1, 0]),
        (np.eye(3)[Y], ["0", "1", "2"], [0, 1, 2]),
        (np.array([[1, 1], [0, np.nan], [0, 0]])[Y], ["0", "1"], [[1, 1], [0, -1], [0, 0]]),
    ],
)
def test_label_array_kinds(load, labels, classes, start):
    dataset = load({**LISTED, "node_labels": labels})

    assert (dataset.classes, dataset.data.y[:3].tolist()) == (classes, start)


INVALID_ARRAYS = {
    "needs the array edges or adj_indptr, but has data": {"data": X},
    "needs the array node_labels or labels": {"edges": LISTED["edges"], "node_features": X},
    r"edges\[0\] is \[0, 1000000000000\], but the nodes are 0 to 14": {**LISTED, "edges": np.array([[0, 10**12]])},
    "row 2 of the features, counted from 0, holds nan": {
        **LISTED,
        "node_features": np.where(Y[:, None] == 2, np.nan, X),
    },
    "a row for each of the 15 nodes": {**LISTED, "node_labels": Y[1:]},
    "measurements and not classes": {**LISTED, "node_labels": X[:, 0]},
    "Object arrays cannot be loaded": {**LISTED, "node_labels": Y.astype(object)},
    "node 0 is in the split more than once": {**LISTED, **MASKED, "test_masks": PART == 0},
    r"adj_data\[1\] is -1, but an edge weight must be .* --unweighted": {**COMPRESSED, "adj_data": [1, -1, 2]},
    r"weights must be real numbers of shape \(3,\)": {**LISTED, "weights": np.ones(4)},
    "split must hold train, valid, test": {**LISTED, "split": PART[0]},
    "edge_counts may hold edge weights": {**LISTED, "edge_counts": [2, 1, 5]},
    "give a part of the split twice": {**LISTED, **MASKED, "idx_test": [1]},
    "indices must be <": {**COMPRESSED, "adj_indices": np.array([1, 2, 99])},
    "at most 2,147,483,647": {**COMPRESSED, "attr_shape": np.array([COUNT, 10**12])},
}


@pytest.mark.parametrize("message", INVALID_ARRAYS)
def test_invalid_array_error_names_the_file(load, message):
    with pytest.raises(DatasetError, match=rf"graph\.npz.*{message}"):
        load(INVALID_ARRAYS[message])


@pytest.mark.parametrize(
    ("file", "nodes", "edges", "features", "classes", "splits"),
    [("cora_npz/cora.npz", 2708, 5278, 1433, 7, 1), ("minesweeper/minesweeper.npz", 10_000, 39_402, 7, 2, 10)],
)
def test_real_files_have_their_published_sizes(real_data, file, nodes, edges, features, classes, splits):
    dataset = load_npz(real_data / file)
    data = dataset.data

    assert (len(data.y), data.adj.nnz(), data.num_features) == (nodes, 2 * edges, features)
    assert (data.num_classes, len(dataset.splits)) == (classes, splits)
