import subprocess
import sys

import pytest
import torch

from gnnsparse.datasets import catalog, generated
from gnnsparse.datasets.digits import load_digits
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.models.hyperparameters import DEFAULTS


def assert_is_partition(split, num_nodes):
    assert torch.cat(split).sort().values.tolist() == list(range(num_nodes))


def test_digits_edges_mostly_connect_equal_classes():
    data = load_digits()
    adj = data.adj.to_dense()
    row, col, _ = data.adj.coo()

    assert torch.equal(adj, adj.T)
    assert adj.max() == 1
    assert adj.trace() == 0
    assert adj.sum(dim=1).min() == 10
    assert (data.y[row] == data.y[col]).float().mean() > 0.95


def test_digits_have_five_training_labels_per_class():
    data = load_digits()

    assert data.y[data.split.train].bincount().tolist() == [5] * 10
    assert data.y[data.split.valid].bincount().tolist() == [30] * 10
    assert_is_partition(data.split, 1797)


def test_generated_graph_is_symmetric_sorted_and_seeded(device):
    rowptr, col, _ = generated.generate_graph("cora-like", 1, device)
    row = torch.repeat_interleave(rowptr.diff())

    assert torch.equal(row * 2708 + col, (col * 2708 + row).unique())
    assert torch.equal(col, generated.generate_graph("cora-like", 1, device)[1])
    assert not torch.equal(col, generated.generate_graph("cora-like", 2, device)[1])


def test_generated_features_are_seeded_and_predict_the_class(device):
    data = generated.load_generated("cora-like", device=device)
    x, y, (train, _, test) = data.x, data.y, data.split

    assert x.shape == (2708, 128)
    assert {tensor.device.type for tensor in (data.adj.coo()[0], x, y, *data.split)} == {device}
    assert torch.equal(x, generated.load_generated("cora-like", device=device).x)
    assert_is_partition(data.split, 2708)
    centres = torch.stack([x[train][y[train] == label].mean(dim=0) for label in range(data.num_classes)])
    assert 0.25 < (torch.cdist(x[test], centres).argmin(dim=1) == y[test]).float().mean() < 0.75


def test_communities_are_mapped_to_forty_classes(monkeypatch):
    monkeypatch.setitem(generated.SHAPES, "small", generated.Shape(1000, 5000, 50, 10, 0.8))
    data = generated.load_generated("small")

    assert data.num_classes == 40
    assert torch.equal(data.y, generated.generate_graph("small")[2] % 40)


def test_generated_graphs_import_no_heavy_library():
    script = "import sys, gnnsparse.datasets.generated; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert not {"pytorch_lightning", "sklearn", "scipy", "pandas"} & set(modules.stdout.split())


def test_every_dataset_has_default_hyperparameters():
    assert set(DEFAULTS) == set(catalog.NAMES)


def test_unknown_name_error_lists_the_valid_names(tmp_path):
    with pytest.raises(DatasetError, match="'karate'; choose from digits, cora"):
        catalog.load_dataset("karate", tmp_path, torch.device("cpu"))
