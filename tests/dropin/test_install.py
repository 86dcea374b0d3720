"""dropin.install(): the modules, and the functions that only they have."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import gnnsparse
from gnnsparse import SparseStorage, SparseTensor, dropin
from gnnsparse.dropin import alias, scatter_package
from gnnsparse.dropin.patches import Patches

# Each line has a module or class of torch_sparse 0.6.18 or torch_scatter 2.1.2, and the public names that it defines.
NAMES_PATH = Path(__file__).parents[1] / "stored" / "torch-sparse-0.6.18" / "names.txt"
A = tensor([[1.0, 2.0], [0.0, 3.0]])


def get_process_state():
    modules = {name: module for name, module in sys.modules.items() if name.startswith("torch_s")}
    owners = SparseTensor, SparseStorage, torch.ops.torch_sparse, torch.ops.torch_scatter
    return modules, [dict(vars(owner)) for owner in owners], set(torch.serialization.get_safe_globals())


def test_every_public_name_of_both_packages_exists(installed):
    lines = [line.split() for line in NAMES_PATH.read_text().splitlines()]
    owners = {owner: resolve_name(owner) if ":" in owner else import_module(owner) for owner, *_ in lines}
    assert len(owners) > 35
    assert [(owner, name) for owner, *names in lines for name in names if not hasattr(owners[owner], name)] == []


def test_function_hides_the_submodule_of_the_same_name(installed):
    import torch_scatter.segment_csr
    import torch_sparse.matmul
    from torch_sparse import diag, spmm
    from torch_sparse.matmul import spmm as matrix_spmm

    assert torch_sparse.matmul is gnnsparse.matmul and torch_scatter.segment_csr is gnnsparse.scatter.segment_csr
    assert diag.fill_diag is gnnsparse.fill_diag and spmm is not matrix_spmm
    assert torch_scatter.composite.softmax.scatter_softmax is gnnsparse.scatter.scatter_softmax
    assert find_spec("torch_sparse.matmul").name == "torch_sparse.matmul"
    assert import_module("torch_sparse.testing").devices[0] == torch.device("cpu")
    with pytest.raises(ModuleNotFoundError):
        import_module("torch_sparse.absent")


def test_second_call_changes_nothing(installed):
    before = get_process_state()
    dropin.install()
    assert get_process_state() == before


def test_failed_call_changes_nothing():
    before = get_process_state()
    with patch.object(scatter_package, "install", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        dropin.install()
    assert get_process_state() == before


def test_call_after_importing_torch_sparse_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_sparse", ModuleType("torch_sparse"))
    with pytest.raises(RuntimeError, match="too late: torch_sparse is already imported"):
        dropin.install()


def test_real_torch_scatter_keeps_its_operators_and_is_what_pyg_imports(monkeypatch):
    real_package = ModuleType("torch_scatter")
    monkeypatch.setitem(sys.modules, "torch_scatter", real_package)
    monkeypatch.setattr(torch.ops.torch_scatter, "scatter_max", max, raising=False)
    with Patches() as patches:
        dropin.apply_patches(patches)
        with alias.hide_package("torch_scatter"):
            assert import_module("torch_scatter") is real_package
        assert import_module("torch_scatter").scatter_max is gnnsparse.scatter.scatter_max
        assert torch.ops.torch_scatter.scatter_max is max


def test_submodule_functions_compute_torch_sparses_results(installed, device):
    from torch_sparse.cat import cat_diag, cat_first, cat_second
    from torch_sparse.matmul import spmm_add, spmm_max, spmm_mean, spmm_min, spspmm_add
    from torch_sparse.reduce import reduction
    from torch_sparse.storage import get_layout
    from torch_sparse.utils import index_sort

    dense, x = A.to(device), tensor([[1.0], [10.0]], device=device)
    adj = SparseTensor.from_dense(dense)
    assert spmm_add(adj, x).tolist() == adj.spmm(x).tolist() == [[21], [30]]
    assert spmm_mean(adj, x).tolist() == [[10.5], [30]]
    assert [result.tolist() for result in spmm_min(adj, x)] == [[[1], [30]], [[0], [2]]]
    assert [result.tolist() for result in spmm_max(adj, x)] == [[[20], [30]], [[1], [2]]]
    assert spspmm_add(adj, adj).to_dense().tolist() == adj.spspmm(adj).to_dense().tolist() == (A @ A).tolist()
    assert_close(cat_first([adj, adj]).to_dense(), torch.vstack([dense, dense]))
    assert_close(cat_second([adj, adj]).to_dense(), torch.hstack([dense, dense]))
    assert_close(cat_diag([adj, adj]).to_dense(), torch.block_diag(dense, dense))
    assert reduction(adj, 0, "add").tolist() == [1, 5]
    assert (get_layout(None), get_layout("csc")) == ("coo", "csc")
    assert [result.tolist() for result in index_sort(tensor([2, 0, 1]), 3)] == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize(
    ("shape", "dim", "view"),
    [((3,), 1, (1, 3, 1)), ((4,), -1, (1, 1, 4)), ((2, 3), 1, (2, 3, 1)), ((2,), 0, (2, 1, 1))],
)
def test_broadcast_aligns_an_index_with_the_source(installed, shape, dim, view):
    import torch_scatter

    index = torch.randint(9, shape)
    assert_close(torch_scatter.utils.broadcast(index, torch.empty(2, 3, 4), dim), index.view(view).expand(2, 3, 4))


def test_assignment_to_value_replaces_the_values_in_csr_order(installed, device):
    adj = SparseTensor.from_edge_index(tensor([[1, 0, 0], [1, 1, 0]], device=device), torch.ones(3, device=device))
    x, value = torch.eye(2, device=device), tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    for _ in range(4):  # fills the caches
        adj @ x
    adj.storage._value *= 2
    assert (adj @ x).tolist() == [[2, 2], [0, 2]]

    adj.storage._value, adj.storage._csr2csc = value, None
    assert adj.storage._value is value and (adj @ x).tolist() == A.tolist()
    assert torch.autograd.grad((adj @ x)[0].sum(), value)[0].tolist() == [1, 1, 0]
    adj.storage._value = None
    assert not adj.has_value()
    with pytest.raises(ValueError, match="one for each entry"):
        adj.storage._value = value[:2]


@pytest.mark.parametrize(
    ("value_shape", "matrix_shape"),
    [((2, 9), (2, 4, 3)), ((2, 9), (4, 3)), ((3, 1, 9), (2, 4, 3)), ((9,), (2, 4, 3)), ((), (4, 3)), ((0, 9), (4, 3))],
)
def test_functional_spmm_broadcasts_values_per_head(installed, device, value_shape, matrix_shape):
    from torch_sparse import spmm

    row, col = index = torch.randint(4, (2, 9), device=device)
    leaves = value, matrix = [
        torch.randn(shape, device=device, requires_grad=True) for shape in (value_shape, matrix_shape)
    ]
    terms = matrix[..., col, :] * value.unsqueeze(-1)
    expected = terms.new_zeros(*terms.shape[:-2], 5, 3).index_add(-2, row, terms)
    actual = spmm(index, value, 5, 4, matrix)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True) for out in (actual, expected)))


def test_functional_spmm_rejects_mismatched_shapes(installed):
    from torch_sparse import spmm

    for value_shape, matrix_shape in [((2, 3), (3, 4, 1)), ((2, 3), (2, 1, 5)), ((3, 2), (4, 1))]:
        with pytest.raises(ValueError, match=r"\(\.\.\., 4, features\)"):
            spmm(torch.zeros(2, 3, dtype=torch.int64), torch.ones(value_shape), 4, 4, torch.ones(matrix_shape))
