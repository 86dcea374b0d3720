"""Files that torch_sparse 0.6.18 wrote with torch 2.8. They are never regenerated."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import tensor

from gnnsparse import SparseStorage, SparseTensor

pytestmark = pytest.mark.usefixtures("installed")
DIRECTORY = Path(__file__).parents[1] / "stored" / "torch-sparse-0.6.18"
A = [[1, 2], [0, 3]]
STATE = {"_row": tensor([0, 1]), "_rowptr": None, "_col": tensor([1, 0]), "_value": None, "_sparse_sizes": (2, 2)}


@pytest.mark.parametrize("weights_only", [False, True])
def test_matrices_load_with_sorted_columns(device, weights_only):
    matrices = torch.load(DIRECTORY / "matrices.pt", device, weights_only=weights_only)
    assert not matrices.pop("pattern").has_value()
    assert list(matrices) == ["coo", "csr", "cached", "unsorted columns"]
    for adj in matrices.values():
        assert type(adj) is SparseTensor and adj.storage.col().tolist() == [0, 1, 1]
        assert (adj @ torch.eye(2, device=device)).tolist() == A


def test_pickle_module_file_loads_and_is_saved_in_gnnsparse_format():
    saved = pickle.dumps(pickle.loads((DIRECTORY / "matrix.pickle").read_bytes()))
    assert b"torch_sparse" not in saved
    assert pickle.loads(saved).to_dense().tolist() == A


def test_legacy_format_is_rejected_before_its_uninitialised_tensors_are_read():
    with pytest.raises(ValueError, match=r"format before torch 1\.6"):
        torch.load(DIRECTORY / "legacy_format.pt", weights_only=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_col": tensor([1, 2])}, "index 2"),
        ({"_row": tensor([0, -1])}, "negative"),
        ({"_rowptr": tensor([0, 2, 2])}, "disagree"),
        ({"_row": None}, "row or rowptr"),
        ({"_col": [1, 0]}, "int64 tensor"),
        ({"_value": torch.ones(3)}, "one for each entry"),
        ({"_sparse_sizes": None}, "two integers"),
    ],
)
def test_damaged_storage_is_rejected(changes, message):
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        SparseStorage.__new__(SparseStorage).__setstate__(STATE | changes)


def test_incomplete_state_is_rejected():
    with pytest.raises(ValueError, match="lacks _row, _rowptr"):
        SparseStorage.__new__(SparseStorage).__setstate__({"_col": tensor([0])})
    with pytest.raises(ValueError, match="not a complete SparseStorage"):
        SparseTensor.__new__(SparseTensor).__setstate__({"storage": SparseStorage.__new__(SparseStorage)})


def test_stored_caches_are_ignored():
    storage = SparseStorage.__new__(SparseStorage)
    storage.__setstate__(STATE | {"_csr2csc": tensor([7, 7]), "_colptr": tensor([9])})
    assert (storage.csr2csc().tolist(), storage.colptr().tolist()) == ([1, 0], [0, 1, 2])
