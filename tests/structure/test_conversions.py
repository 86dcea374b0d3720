"""SciPy, torch's sparse layouts, and the functions on (index, value)."""

import inspect

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import tensor

import gnnsparse
from gnnsparse import SparseTensor
from reference import (
    assert_matches_dense,
    assert_valid_pattern,
    create_edge_case_pattern,
    create_small_matrix,
    densify,
    draw_exact,
)

LAYOUTS = ["coo", "csr", "csc"]


def build_weighted(device, *shape):
    adj = create_edge_case_pattern(device, long_row_length=60)
    return adj.set_value(draw_exact((adj.nnz(), *shape), torch.float64, device).requires_grad_())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scipy_round_trip_shares_no_memory(device, layout):
    adj = build_weighted(device)
    scipy_matrix, expected = adj.to_scipy(layout), densify(adj).detach().cpu()
    assert scipy_matrix.format == layout and np.array_equal(scipy_matrix.toarray(), expected)
    restored = SparseTensor.from_scipy(scipy_matrix)
    for array in vars(scipy_matrix).values():
        for part in array if isinstance(array, tuple) else [array]:
            if isinstance(part, np.ndarray):
                part.fill(0)
    assert torch.equal(restored.to_dense(), expected) and torch.equal(adj.to_dense().cpu(), expected)
    assert create_small_matrix(device, torch.bfloat16).to_scipy(layout).toarray().tolist() == [[1, 2], [0, 3]]


def test_from_scipy_sorts_columns():
    scipy_matrix = scipy.sparse.csr_array(([1.0, 2.0, 4.0, 8.0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    adj = SparseTensor.from_scipy(scipy_matrix).coalesce()
    assert (adj.nnz(), adj.to_dense().tolist()) == (3, [[2, 0, 5], [0, 8, 0]])
    assert not SparseTensor.from_scipy(scipy_matrix, has_value=False).has_value()


@pytest.mark.parametrize("shape", [(), (2,)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_sparse_round_trip(device, layout, shape):
    adj = build_weighted(device, *shape).detach()
    native = getattr(adj, f"to_torch_sparse_{layout}_tensor")()
    assert native.layout == getattr(torch, f"sparse_{layout}")
    assert torch.equal(native.cpu().to_dense(), densify(adj).cpu())
    restored = getattr(SparseTensor, f"from_torch_sparse_{layout}_tensor")(native)
    assert_valid_pattern(restored)
    assert restored == adj.coalesce()
    assert SparseTensor.from_torch_sparse_coo_tensor(native, has_value=False) == restored.set_value(None)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_torch_sparse_round_trip_has_gradients(device, layout):
    def round_trip(adj):
        return SparseTensor.from_torch_sparse_coo_tensor(getattr(adj, f"to_torch_sparse_{layout}_tensor")())

    assert_matches_dense(round_trip, lambda dense: dense, build_weighted(device))


def test_pattern_converts_to_duplicate_counts(device):
    adj = create_edge_case_pattern(device, long_row_length=60)
    native = adj.to_torch_sparse_csr_tensor(torch.float64)
    torch.sparse_csr_tensor(
        native.crow_indices(), native.col_indices(), native.values(), adj.shape, check_invariants=True
    )
    assert torch.equal(native.cpu().to_dense(), densify(adj).cpu())


def test_unvalidated_torch_indices_are_rejected(device):
    rowptr, col, value = tensor([0, 2], device=device), tensor([1, 7], device=device), torch.ones(2, device=device)
    for native in (
        torch.sparse_csr_tensor(rowptr, col, value, (1, 2), check_invariants=False),
        torch.sparse_coo_tensor(torch.stack([col * 0, col]), value, (1, 2), check_invariants=False),
    ):
        with pytest.raises(ValueError, match="holds the index 7"):
            gnnsparse.matmul(native, value)


def test_from_dense_accepts_value_dimensions(device):
    dense = tensor([[[0.0, 0.0], [1.0, -1.0]], [[0.0, torch.nan], [0.0, 0.0]]], device=device)
    adj = SparseTensor.from_dense(dense)
    assert (adj.nnz(), adj.sizes()) == (2, [2, 2, 2])
    torch.testing.assert_close(adj.to_dense(), dense, equal_nan=True)


def test_coordinate_functions_match_dense(device):
    index = torch.stack([torch.randint(size, (30,), device=device) for size in (4, 5)])
    value, x = (draw_exact(shape, torch.float64, device).requires_grad_() for shape in ((30,), (2, 5, 3)))

    def to_dense(index, value, *sizes):
        return value.new_zeros(sizes).index_put(tuple(index), value, accumulate=True)

    def coalesced_to_dense(index, value, *sizes):
        assert bool((index[0] * sizes[1] + index[1]).diff().gt(0).all())
        return to_dense(index, value, *sizes)

    for function, expected in (
        (lambda v: coalesced_to_dense(*gnnsparse.coalesce(index, v, 4, 5), 4, 5), lambda d: d),
        (lambda v: coalesced_to_dense(*gnnsparse.transpose(index, v, 4, 5), 5, 4), torch.t),
        (lambda v: to_dense(*gnnsparse.transpose(index, v, 4, 5, coalesced=False), 5, 4), torch.t),
        (
            lambda v: coalesced_to_dense(*gnnsparse.spadd(index, v, index.flip(1), 2 * v.flip(0), 4, 5), 4, 5),
            lambda d: 3 * d,
        ),
        (lambda v: gnnsparse.spmm(index, v, 4, 5, x), lambda d: d @ x),
        (
            lambda v: coalesced_to_dense(*gnnsparse.from_torch_sparse(gnnsparse.to_torch_sparse(index, v, 4, 5)), 4, 5),
            lambda d: d,
        ),
    ):
        assert_matches_dense(function, lambda v, expected=expected: expected(to_dense(index, v, 4, 5)), value)
    restored = gnnsparse.from_scipy(gnnsparse.to_scipy(index, value, 4, 5))
    assert [part.tolist() for part in restored] == [index.tolist(), value.tolist()]
    assert torch.equal(to_dense(*gnnsparse.eye(3, torch.int8, device), 3, 3), torch.eye(3, device=device).char())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SparseTensor.from_scipy(np.eye(2)), TypeError, "SciPy sparse matrix.*got ndarray"),
        (
            lambda: create_small_matrix("cpu").set_value(torch.ones(3, 2)).to_scipy(),
            ValueError,
            "one value for each entry",
        ),
        (lambda: create_small_matrix("cpu").to_scipy("lil"), ValueError, "layout must be"),
        (lambda: SparseTensor.from_torch_sparse_csr_tensor(torch.eye(2)), TypeError, "got torch.strided"),
        (lambda: SparseTensor.from_dense(torch.ones(2)), ValueError, r"two dimensions or more.*\(2,\)"),
        (lambda: gnnsparse.spmm(*gnnsparse.eye(2), 2, 2, torch.ones(5, 1)), ValueError, "cannot multiply"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_signatures_match_torch_sparse():
    torch_sparse = pytest.importorskip("torch_sparse", reason="needs torch-sparse")
    out_of_scope = {"partition", "__version__"}

    def get_argument_names(function):
        names = list(inspect.signature(function).parameters)
        return names[1:] if names[:1] in (["self"], ["src"]) else names

    for actual_owner, expected_owner, names in (
        (gnnsparse, torch_sparse, torch_sparse.__all__),
        (SparseTensor, torch_sparse.SparseTensor, [name for name in dir(torch_sparse.SparseTensor) if name[0] != "_"]),
        (
            gnnsparse.SparseStorage,
            torch_sparse.SparseStorage,
            [name for name in dir(torch_sparse.SparseStorage) if name[0] != "_"],
        ),
    ):
        for name in set(names) - out_of_scope:
            expected = get_argument_names(getattr(expected_owner, name))
            assert get_argument_names(getattr(actual_owner, name))[: len(expected)] == expected, name
