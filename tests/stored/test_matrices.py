"""Matrices written by released versions. The files are never regenerated."""

import pickle
from pathlib import Path

import torch

from gnnsparse import SparseModule, SparseTensor

DIRECTORY = Path(__file__).with_name("matrix-1")
EXPECTED = [[1, 2, 0], [0, 3, 0]]


def test_torch_save_file_loads_weights_only(device):
    matrices = torch.load(DIRECTORY / "matrices.pt", map_location=device, weights_only=True)

    assert matrices["pattern"].to_dense().tolist() == [[1, 1, 0], [0, 1, 0]]
    assert matrices["fixed"].to_dense().tolist() == matrices["learned"].to_dense().tolist() == EXPECTED
    assert (matrices["fixed"].dtype(), matrices["learned"].requires_grad()) == (torch.bfloat16, True)


def test_pickle_with_unsorted_parameter_loads():
    matrix = pickle.loads((DIRECTORY / "learned.pickle").read_bytes())

    assert matrix.to_dense().tolist() == EXPECTED
    assert matrix.requires_grad()


def test_sparse_module_state_dict_loads():
    row, col, value = torch.tensor([1, 0, 0]), torch.tensor([1, 1, 0]), torch.nn.Parameter(torch.zeros(3))
    module = SparseModule(SparseTensor(row=row, col=col, value=value, sparse_sizes=(2, 3)))
    module.load_state_dict(torch.load(DIRECTORY / "module_state.pt", weights_only=True))

    assert module().to_dense().tolist() == EXPECTED
