import os
import pickle

import numpy as np
import pytest
import torch

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.node_data import UNLABELLED
from gnnsparse.datasets.planetoid import PARTS, load_planetoid

pytestmark = pytest.mark.filterwarnings("error")


def load_offline(root, name="cora"):
    return load_planetoid(name, root, url="no-download:")


def test_features_and_labels_are_assigned_to_their_nodes(fake_planetoid):
    data = load_offline(fake_planetoid.root)

    expected = torch.nn.functional.normalize(torch.from_numpy(fake_planetoid.x), p=1)
    torch.testing.assert_close(data.x.to_dense(), expected)
    fake_planetoid.y[fake_planetoid.skipped_node] = UNLABELLED
    assert data.y.tolist() == fake_planetoid.y.tolist()
    assert data.num_classes == 3


def test_split_is_the_public_split(fake_planetoid):
    split = load_offline(fake_planetoid.root).split

    assert split.train.tolist() == list(range(6))
    assert split.valid.tolist() == list(range(6, 506))
    assert split.test.tolist() == sorted(fake_planetoid.test)


def test_edges_are_symmetric_without_duplicates_or_self_loops(fake_planetoid):
    directed = torch.eye(530).roll(1, dims=1)
    directed[0, 7] = 1

    assert torch.equal(load_offline(fake_planetoid.root).adj.to_dense(), directed + directed.T)


def test_loading_does_not_modify_the_directory(fake_planetoid):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in [fake_planetoid.root, *fake_planetoid.root.rglob("*")]}

    before = get_modification_times()
    load_offline(fake_planetoid.root)
    assert get_modification_times() == before


@pytest.mark.parametrize(
    ("name", "shape", "edge_count", "class_count", "unlabelled_count"),
    [("cora", (2708, 1433), 5278, 7, 0), ("citeseer", (3327, 3703), 4552, 6, 15)],
)
def test_real_files_have_their_published_sizes(real_data, name, shape, edge_count, class_count, unlabelled_count):
    data = load_offline(real_data, name)

    assert (data.x.size(0), data.num_features) == shape
    assert data.adj.nnz() == 2 * edge_count
    assert data.y[data.split.train].bincount().tolist() == [20] * class_count
    assert (len(data.split.valid), len(data.split.test)) == (500, 1000)
    assert (data.y == UNLABELLED).sum() == unlabelled_count
    torch.testing.assert_close(data.x.to_dense().sum(dim=1), (data.y != UNLABELLED).float())


@pytest.mark.parametrize("part", PARTS[:-1])
def test_pickle_that_calls_a_function_is_rejected(fake_planetoid, tmp_path, part):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (fake_planetoid.directory / f"ind.cora.{part}").write_bytes(pickle.dumps(CreatesDirectory()))

    with pytest.raises(DatasetError, match=rf"ind\.cora\.{part}: '\w+\.mkdir' is not allowed"):
        load_offline(fake_planetoid.root)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("part", ["allx", "ty", "graph", "test.index"])
@pytest.mark.parametrize("content", [b"<html>Sign in</html>", b"\x80\x02}q", pickle.dumps("text")])
def test_error_names_the_corrupt_file(fake_planetoid, part, content):
    (fake_planetoid.directory / f"ind.cora.{part}").write_bytes(content)

    with pytest.raises(DatasetError, match=rf"^cannot read \S+ind\.cora\.{part}: .+$"):
        load_offline(fake_planetoid.root)


def set_first_entry(field, value):
    def change(matrix):
        getattr(matrix, field)[0] = value
        return matrix

    return change


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("allx", set_first_entry("indices", 99), r"cannot read .*allx"),
        ("allx", set_first_entry("data", np.nan), "must be finite"),
        ("ally", np.zeros_like, "one class set in each row"),
        ("graph", lambda graph: {**graph, 3: [9999]}, r"cannot read .*graph"),
        ("ty", lambda labels: labels[:-1], "number of rows"),
        ("tx", lambda features: features[:, :-1], "number of features or classes"),
        ("graph", lambda _: {node: [0] for node in range(515)}, "nodes from 510 to 514"),
    ],
)
def test_invalid_content_is_reported(fake_planetoid, part, change, message):
    (fake_planetoid.directory / f"ind.cora.{part}").write_bytes(pickle.dumps(change(fake_planetoid.parts[part])))

    with pytest.raises(DatasetError, match=message):
        load_offline(fake_planetoid.root)


def test_duplicate_test_node_is_reported(fake_planetoid):
    (fake_planetoid.directory / "ind.cora.test.index").write_text("511\n" * len(fake_planetoid.test))

    with pytest.raises(DatasetError, match="19 distinct nodes"):
        load_offline(fake_planetoid.root)


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_loads_from_a_str_path(fake_planetoid, protocol):
    expected = load_offline(fake_planetoid.root)
    for part, content in fake_planetoid.parts.items():
        (fake_planetoid.directory / f"ind.cora.{part}").write_bytes(pickle.dumps(content, protocol))
    actual = load_offline(str(fake_planetoid.root))

    assert torch.equal(actual.x.to_dense(), expected.x.to_dense())
    assert torch.equal(actual.y, expected.y)


@pytest.mark.parametrize("target", ["cora", "unmounted"], ids=["symlink loop", "broken symlink"])
def test_unreachable_directory_is_an_error_and_starts_no_download(server, tmp_path, target):
    (tmp_path / "cora").symlink_to(tmp_path / target)

    with pytest.raises(DatasetError, match=r"cannot read \S+cora"):
        load_planetoid("cora", tmp_path, server.url)
    assert server.requests == []
