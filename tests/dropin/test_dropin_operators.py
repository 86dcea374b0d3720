"""torch.ops.torch_sparse and torch.ops.torch_scatter after dropin.install()."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from gnnsparse import scatter

pytestmark = pytest.mark.usefixtures("installed")
ops = torch.ops.torch_sparse


@pytest.fixture
def graph(device):
    """``(rowptr, col, value)`` of a square matrix. The columns of row 0 are unsorted, and row 1 is empty."""
    arrays = [0, 3, 3, 5, 6], [3, 0, 2, 0, 1, 2], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    return [tensor(array, device=device) for array in arrays]


def to_lists(tensors):
    assert all(result.dtype in (torch.int64, torch.float32) for result in tensors)
    return [result.tolist() for result in tensors]


def test_rows_convert_to_pointers_and_back(device):
    pointers = ops.ind2ptr(tensor([0, 0, 2], device=device), 3)
    assert to_lists([pointers, ops.ptr2ind(pointers, 3)]) == [[0, 2, 2, 3], [0, 0, 2]]
    pointers = ops.ind2ptr(pointers[:0], 2)
    assert to_lists([pointers, ops.ptr2ind(pointers, 0)]) == [[0, 0, 0], []]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("ind2ptr", ([0, 3], 3), IndexError, "got 3"),
        ("ind2ptr", ([1, 0], 3), ValueError, "non-decreasing"),
        ("ptr2ind", ([0, 2, 1, 3], 3), ValueError, "non-decreasing"),
        ("ptr2ind", ([0, 4], 3), ValueError, "from 0 to 3"),
        ("spmm_max", ([0, 1], [2], None, [[1.0], [2.0]]), ValueError, "index 2"),
        ("non_diag_mask", ([1, 0], [0, 1], 2, 2, 0), ValueError, "sorted"),
        ("sample_adj", ([0, 1], [0], [1], 1, False), IndexError, "index 1"),
    ],
)
def test_invalid_indices_are_rejected(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, name)(*(tensor(argument) if isinstance(argument, list) else argument for argument in arguments))


def test_products_accept_unsorted_columns_and_give_gradients(graph, device):
    rowptr, col, value = graph
    x = tensor([[10.0], [1.0], [-1.0], [2.0]], device=device, requires_grad=True)
    out = ops.spmm_sum(None, rowptr, col, value.requires_grad_(), None, None, x)
    assert out.flatten().tolist() == [19, 0, 45, -6]
    assert to_lists(torch.autograd.grad(out.sum(), (value, x))) == [[2, 10, -1, 10, 1, -1], [[6], [5], [9], [1]]]
    assert ops.spmm_mean(None, rowptr, col, None, None, None, None, x)[1:].flatten().tolist() == [0, 5.5, -1]

    maxima, entry_ids = ops.spmm_max(rowptr, col, value, torch.stack([x, -x]))
    assert maxima.squeeze(2).tolist() == [[20, 0, 40, -6], [3, 0, -5, 6]]
    assert entry_ids.squeeze(2).tolist() == [[1, 6, 3, 5], [2, 6, 4, 5]]
    assert torch.autograd.grad(maxima[0].sum(), value)[0].tolist() == [0, 10, 0, 10, 0, -1]
    assert to_lists(ops.spmm_min(rowptr, col, None, x)) == [[[-1], [0], [1], [-1]], [[2], [6], [4], [5]]]


@pytest.mark.parametrize("shape", [(4, 6), (6, 4)])
@pytest.mark.parametrize("k", [-3, -1, 0, 2])
def test_non_diag_mask_marks_the_entries_beside_an_inserted_diagonal(device, shape, k):
    is_diagonal = torch.ones(shape, dtype=torch.bool, device=device).tril(k).triu(k)
    is_entry = (torch.rand(shape, device=device) < 0.6) & ~is_diagonal
    assert_close(ops.non_diag_mask(*is_entry.nonzero().t(), *shape, k), is_entry[is_entry | is_diagonal])


def test_relabelling_numbers_nodes_by_first_occurrence(graph, device):
    rowptr, col, value = graph
    assert to_lists(ops.relabel(col, tensor([2], device=device))) == [[1, 2, 0, 2, 3, 0], [2, 3, 0, 1]]
    rows = tensor([2, 0], device=device)
    expected = [[0, 2, 5], [1, 2, 3, 1, 0], [4, 5, 1, 2, 3], [2, 0, 1, 3]]
    assert to_lists(ops.relabel_one_hop(rowptr, col, value, rows, True)) == expected
    assert ops.relabel_one_hop(rowptr, col, None, rows, False)[0].tolist() == [0, 2, 5, 5, 5]


def test_samplers_return_entries_of_the_graph(graph, device):
    rowptr, col, _ = graph
    row, nodes = ops.ptr2ind(rowptr, 6), tensor([2, 0], device=device)
    assert to_lists(ops.saint_subgraph(nodes, rowptr, row, col)) == [[0, 1, 1], [1, 1, 0], [3, 1, 2]]

    wide_col = col + 5  # more columns than rows
    new_rowptr, new_col, sources, entry_ids = ops.sample_adj(rowptr, wide_col, nodes, 2, False)
    assert to_lists([new_rowptr, sources[:2], row[entry_ids]]) == [[0, 2, 4], [2, 0], [2, 2, 0, 0]]
    assert_close(sources[new_col], wide_col[entry_ids])

    walks = ops.random_walk(rowptr, col, nodes.repeat(20), 1)
    assert set(map(tuple, walks.tolist())) == {(2, 0), (2, 1), (0, 3), (0, 0), (0, 2)}


def test_missing_operators_name_the_required_package():
    for name in ("ego_k_hop_sample_adj", "hetero_neighbor_sample", "hetero_temporal_neighbor_sample", "hgt_sample"):
        with pytest.raises(ImportError, match=f"no {name}: it requires 'torch-sparse'"):
            getattr(ops, name)()
    for name in ("partition", "partition2", "mt_partition"):
        with pytest.raises(RuntimeError, match=f"no {name}: it requires 'torch-sparse'"):
            getattr(ops, name)()


def test_scatter_operators_take_torch_scatters_positional_arguments(device):
    src, index, indptr = (tensor(array, device=device) for array in ([1.0, 2.0, 4.0], [0, 0, 2], [0, 2, 2, 3]))
    operators = torch.ops.torch_scatter
    assert operators.scatter_mul(src, index, 0, None, 3).tolist() == [2, 1, 4]
    for reduce in ("sum", "mean", "min", "max"):
        expected = getattr(scatter, f"scatter_{reduce}")(src, index)
        assert_close(getattr(operators, f"scatter_{reduce}")(src, index, 0, None, 3), expected)
        assert_close(getattr(operators, f"segment_{reduce}_coo")(src, index, None, 3), expected)
        assert_close(getattr(operators, f"segment_{reduce}_csr")(src, indptr, None), expected)
    assert (
        to_lists([operators.gather_coo(src, index, None), operators.gather_csr(src, indptr, None)]) == [[1, 1, 4]] * 2
    )
    assert (operators.cuda_version() == ops.cuda_version() == -1) == (torch.version.cuda is None)
