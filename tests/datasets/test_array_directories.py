import numpy as np
import pandas as pd
import pytest
import torch

from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.npz import load_npz
from gnnsparse.datasets.tables import Tables, load_tables

pytestmark = pytest.mark.filterwarnings("error")

NODE_COUNT = 20
NODES = np.arange(NODE_COUNT)
X = np.random.default_rng(0).random((NODE_COUNT, 2), dtype=np.float32)
WEIGHTS = np.arange(1, NODE_COUNT + 1, dtype=np.float32)
RING = {"rowptr": np.arange(NODE_COUNT + 1), "col": np.roll(NODES, 1).astype(np.int32), "x": X, "y": NODES % 2}


@pytest.fixture
def load(tmp_path):
    def load(arrays, **options):
        for name, array in (RING | arrays).items():
            np.save(tmp_path / f"{name}.npy", array)
        return load_arrays(str(tmp_path), **options)

    return load


def test_positive_float32_weights_stay_memory_mapped(load, tmp_path):
    adj = load({"weight": WEIGHTS}).data.adj

    assert adj.storage.value().tolist() == WEIGHTS.tolist()
    np.load(tmp_path / "weight.npy", mmap_mode="r+")[0] = 99
    assert adj.storage.value()[0] == 99


def test_weight_0_is_no_edge_unless_unweighted(load):
    adj = load({"weight": NODES}).data.adj
    unweighted = load({"weight": NODES}, unweighted=True).data.adj

    assert (adj.dtype(), adj.storage.value().tolist()) == (torch.float32, [*range(1, NODE_COUNT)])
    assert (unweighted.nnz(), unweighted.has_value()) == (NODE_COUNT, False)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(-WEIGHTS, "element 0 is -1.0"), (np.where(NODES == 3, np.nan, 1), "element 3 is nan"), (WEIGHTS[1:], "got 19")],
)
def test_invalid_weights_are_rejected(load, weights, message):
    with pytest.raises(DatasetError, match=rf"weight\.npy: .*{message}"):
        load({"weight": weights})


@pytest.mark.parametrize("split", [{"test": NODES[14:]}, {"test_mask": NODES >= 14, "val": NODES[:4]}])
def test_partial_split_keeps_its_test_nodes_out_of_training(load, split):
    train, valid, test = load(split).data.split

    assert (sorted([*train, *valid]), test.tolist()) == ([*range(14)], [*range(14, 20)])


@pytest.mark.parametrize("target", ["unmounted/test.npy", "test.npy"], ids=["dangling link", "link loop"])
def test_unreachable_split_file_is_an_error(load, tmp_path, target):
    (tmp_path / "test.npy").symlink_to(target)

    with pytest.raises(DatasetError, match=r"cannot read .*test\.npy"):
        load({})


@pytest.mark.parametrize("source", ["table", "npz", "arrays"])
@pytest.mark.parametrize(
    ("values", "option", "classes"),
    [
        ([-1, 0, 1, 2], None, ["0", "1", "2"]),
        ([-100, 0, 1, 1], None, ["0", "1"]),
        ([-1, 1, 1, 1], None, ["-1", "1"]),
        ([-1, 0, 1, 2], "class", ["-1", "0", "1", "2"]),
        ([-1, 0, 1, 1], "missing", ["0", "1"]),
        ([-1, 0, 1, 1], None, None),
        ([-2, -1, 1, 2], None, None),
    ],
)
def test_negative_labels_follow_one_rule_in_every_format(load, tmp_path, source, values, option, classes):
    y = np.array(values * 5)
    np.savez(tmp_path / "graph.npz", edges=[[0, 1]], node_features=X, node_labels=y)
    edges, nodes = pd.DataFrame({"source": [0], "target": [1]}), pd.DataFrame({"x": X[:, 0], "y": y})
    read = {
        "table": lambda: load_tables(Tables(edges, nodes, ["y"], negative_labels=option)),
        "npz": lambda: load_npz(tmp_path / "graph.npz", negative_labels=option),
        "arrays": lambda: load({"y": y}, negative_labels=option),
    }[source]

    if classes is None:
        with pytest.raises(DatasetError, match="--negative-labels class or --negative-labels missing"):
            read()
    else:
        dataset = read()
        assert dataset.classes == classes
        assert dataset.data.y.tolist() == [classes.index(label) if label in classes else -1 for label in map(str, y)]
