"""Selection, diagonals, concatenation and reshaping, each compared with the same operation on the dense matrix."""

import numpy as np
import pytest
import torch
from torch import tensor

import gnnsparse
from gnnsparse import SparseTensor, cat
from gnnsparse.scatter import scatter
from reference import (
    assert_matches_dense,
    assert_valid_pattern,
    create_edge_case_pattern,
    create_small_matrix,
    draw_exact,
)

ROWS, COLUMNS = 37, 29


def build_index(matrix, *indices):
    return tensor(indices, device=matrix.device() if isinstance(matrix, SparseTensor) else matrix.device)


def build_mask(matrix, size):
    return build_index(matrix, *range(size)) % 3 != 1


# The operation on the sparse matrix, and on the dense one if it differs.
SELECTIONS = {
    "rows": (lambda a: a.narrow(0, 2, 9), None),
    "last rows": (lambda a: a.narrow(0, -4, 4), None),
    "no rows": (lambda a: a.narrow(0, ROWS, 0), None),
    "columns": (lambda a: a.narrow(1, 20, 9), None),
    "first columns": (lambda a: a.narrow(1, 0, 7), None),
    "no columns": (lambda a: a.narrow(1, 3, 0), None),
    "select": (lambda a: a.select(1, -1), lambda d: d[:, -1:]),
    "block": (lambda a: a.__narrow_diag__((2, 20), (5, 9)), lambda d: d[2:7, 20:]),
    "index rows": (lambda a: a.index_select(0, build_index(a, 0, 0, 4, 3, 5, 3, 9, 36)), None),
    "index columns": (lambda a: a.index_select(1, build_index(a, 28, 0, 7, 28, 2).int()), None),
    "index nothing": (lambda a: a.index_select(1, build_index(a).long()), None),
    "mask rows": (lambda a: a.masked_select(0, build_mask(a, ROWS)), lambda d: d[build_mask(d, ROWS)]),
    "mask columns": (lambda a: a.masked_select(1, build_mask(a, COLUMNS)), lambda d: d[:, build_mask(d, COLUMNS)]),
    "[:, 0:99]": (lambda a: a[:, 0:99], None),
    "[0:99]": (lambda a: a[0:99], None),
    "[-99:5, 9:2]": (lambda a: a[-99:5, 9:2], None),
    "[1::2, ::3]": (lambda a: a[1::2, ::3], None),
    "[::-1]": (lambda a: a[::-1], lambda d: d.flip(0)),
    "[negative]": (lambda a: a[build_index(a, -1, -34)], None),
    "[list]": (lambda a: a[[4, 3]], None),
    "[[]]": (lambda a: a[[]], None),
    "[array]": (lambda a: a[:, np.arange(COLUMNS)[::-2]], lambda d: d.flip(1)[:, ::2]),
    "[mask on the cpu]": (lambda a: a[build_mask(a, ROWS).cpu()], None),
    "[int, int]": (lambda a: a[np.int64(3), tensor(-1)], lambda d: d[3:4, -1:]),
    "[tensor, tensor]": (
        lambda a: a[build_index(a, 4, 3), build_index(a, 28, 1, 2)],
        lambda d: d[build_index(d, 4, 3)][:, build_index(d, 28, 1, 2)],
    ),
    "[..., slice]": (lambda a: a[..., 1:], None),
    "permute": (lambda a: a[:COLUMNS].permute(build_index(a, *range(28, -1, -1))), lambda d: d[:COLUMNS].flip(0, 1)),
    "t": (lambda a: a.t(), lambda d: d.transpose(0, 1)),
    "reshape": (lambda a: a.sparse_reshape(-1, ROWS), lambda d: d.reshape(COLUMNS, ROWS, *d.shape[2:])),
    "rows joined in pairs": (
        lambda a: a[: ROWS // 2 * 2].sparse_reshape(-1, 2 * COLUMNS),
        lambda d: d[: ROWS // 2 * 2].unflatten(0, (-1, 2)).flatten(1, 2),
    ),
    "one row": (lambda a: a.sparse_reshape(1, -1), lambda d: d.flatten(0, 1)[None]),
    "grow": (lambda a: a.sparse_resize((40, 33))[:ROWS, :COLUMNS], lambda d: d),
    "shrink": (lambda a: a.sparse_resize((ROWS - 1, COLUMNS)), lambda d: d[:-1]),
    "cat rows": (lambda a: cat([a, a[2:5], a[:0]], 0), lambda d: torch.cat([d, d[2:5]], 0)),
    "cat columns": (lambda a: cat([a[:, 20:], a], 1), lambda d: torch.cat([d[:, 20:], d], 1)),
    "cat many": (lambda a: cat([a[i : i + 2] for i in range(0, ROWS, 2)], 0), lambda d: d),
    "get_diag": (lambda a: a[2:, 27:].get_diag(), lambda d: d[2:, 27:].diagonal().movedim(-1, 0)),
}


@pytest.fixture(params=[None, (), (2, 3)], ids=["pattern", "values", "blocks"])
def adj(request, device):
    pattern = create_edge_case_pattern(device, ROWS, COLUMNS, long_row_length=60)
    if request.param is None:
        return pattern
    return pattern.set_value(draw_exact((pattern.nnz(), *request.param), torch.float64, device).requires_grad_())


@pytest.mark.parametrize("name", SELECTIONS)
def test_selection_matches_dense(adj, name):
    sparse, dense = SELECTIONS[name]
    assert_matches_dense(sparse, dense or sparse, adj)


@pytest.mark.parametrize("k", [0, 3, 25, -2, -36, 29, -(2**40)])
def test_diagonal_operations_match_dense(adj, k):
    row, col = torch.arange(ROWS, device=adj.device())[:, None], torch.arange(COLUMNS, device=adj.device())
    is_on_diagonal = (col - row == k).view(ROWS, COLUMNS, *[1] * (adj.dim() - 2))
    assert_matches_dense(lambda a: a.remove_diag(k), lambda d: d * ~is_on_diagonal, adj)
    assert_matches_dense(lambda a: a.fill_diag(2.5, k), lambda d: d.where(~is_on_diagonal, 2.5), adj)
    assert_matches_dense(lambda a: a.set_diag(k=k), lambda d: d.where(~is_on_diagonal, 1), adj)
    values = draw_exact((int(is_on_diagonal.sum()), *adj.shape[2:]), torch.float64, adj.device()).requires_grad_()
    assert_matches_dense(lambda a, v: a.set_diag(v, k), lambda d, v: d.masked_scatter(is_on_diagonal, v), adj, values)


def test_pattern_gets_values_unless_diagonal_is_ones(device):
    pattern = create_small_matrix(device).set_value(None)
    assert not pattern.set_diag().has_value() and not pattern.fill_diag(1.0).has_value()
    assert pattern.fill_diag(2.0).to_dense().tolist() == [[2, 1], [0, 2]]
    assert create_small_matrix(device, torch.int32).fill_diag(7.0).dtype() == torch.int32
    assert create_small_matrix(device, torch.int32).fill_diag(0.5).to_dense().tolist() == [[0.5, 2], [0, 0.5]]


def test_set_diag_reuses_pattern_and_reads_current_values(device):
    adj = create_small_matrix(device)
    first = adj.set_diag()
    adj.storage.value().fill_(5)
    assert adj.set_diag().storage.pattern is first.storage.pattern
    assert adj.set_diag().to_dense().tolist() == [[1, 5], [0, 1]]


def test_get_diag_sums_duplicates(device):
    index = torch.zeros(2, dtype=torch.int64, device=device)
    adj = SparseTensor(row=index, col=index, value=tensor([1.0, 2.0], device=device))
    assert adj.get_diag().tolist() == [3]
    assert adj.set_value(None).get_diag().tolist() == [2]


def test_value_dimensions_are_selected_and_concatenated(device):
    adj = create_edge_case_pattern(device, long_row_length=60)
    adj = adj.set_value(draw_exact((adj.nnz(), 2, 3), torch.float64, device).requires_grad_())
    assert (adj.sizes(), adj.size(-1), adj.numel()) == ([ROWS, COLUMNS, 2, 3], 3, 6 * adj.nnz())
    for select in (
        lambda a: a.narrow(2, 1, 1),
        lambda a: a[..., build_index(a, 2, 2, 0)],
        lambda a: a[..., build_mask(a, 3)],
    ):
        assert_matches_dense(select, select, adj)
    assert_matches_dense(lambda a: cat([a, a[..., :1]], -1), lambda d: torch.cat([d, d[..., :1]], -1), adj)


@pytest.mark.parametrize("layout", ["coo", "csc"])
def test_entry_positions_depend_on_layout(device, layout):
    adj = create_edge_case_pattern(device, long_row_length=60).coalesce()
    adj = adj.set_value(torch.arange(1.0, adj.nnz() + 1, device=device), layout)  # each value is its position + 1
    dense, index = adj.to_dense(), tensor([40, 3, -1, 17, 3], device=device)
    multiplicity = sum(dense == number + 1 for number in index % adj.nnz())
    for part, expected in (
        (adj.index_select_nnz(index, layout), dense * multiplicity),
        (adj.masked_select_nnz(build_mask(adj, adj.nnz()), layout), dense * (dense % 3 != 2)),
        (adj.mul_nnz(torch.arange(adj.nnz(), device=device) + 1, layout), dense * dense),
        (adj.clone().add_nnz_(torch.arange(adj.nnz(), device=device) + 1, layout), dense + dense),
    ):
        assert_valid_pattern(part)
        assert torch.equal(part.to_dense(), expected)


@pytest.mark.parametrize("count", [3, 20])
def test_block_diagonal_cat_counts_pattern_as_ones(device, count):
    blocks = [draw_exact((number % 3, number % 4 + 1), torch.float32, device) for number in range(count)]
    matrices = [SparseTensor.from_dense(block) for block in blocks]
    matrices[2], blocks[2] = matrices[2].set_value(None), blocks[2].bool().float()
    concatenated = cat(matrices, (0, 1))
    assert_valid_pattern(concatenated)
    assert torch.equal(concatenated.to_dense(), torch.block_diag(*blocks))
    assert not cat([matrix.set_value(None) for matrix in matrices], [0, 1]).has_value()


def test_cat_uses_largest_size_in_other_dimension(device):
    adj = create_small_matrix(device)
    assert cat([adj[:, :1], adj], 0).to_dense().tolist() == [[1, 0], [0, 0], [1, 2], [0, 3]]
    assert cat([adj[:1], adj], 1).to_dense().tolist() == [[1, 2, 1, 2], [0, 0, 0, 3]]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_coalesce_and_to_symmetric_reduce_duplicates(adj, reduce):
    row, col, value = adj.coo()
    doubled_value = None if value is None else torch.cat([value, value])
    for merged, keys, terms in (
        (adj.coalesce(reduce), row * ROWS + col, value),
        (adj.to_symmetric(reduce), torch.cat([row * ROWS + col, col * ROWS + row]), doubled_value),
    ):
        assert_valid_pattern(merged)
        assert merged.is_coalesced() and not adj.is_coalesced()
        assert torch.equal(merged.storage.row() * ROWS + merged.storage.col(), keys.unique())
        if terms is None:
            assert not merged.has_value()
            continue
        method = getattr(torch, {"min": "amin", "max": "amax"}.get(reduce, reduce))
        expected = torch.stack([method(terms[keys == key], 0) for key in keys.unique()])
        torch.testing.assert_close(merged.storage.value(), expected)


def test_is_symmetric_considers_values_and_duplicates(device):
    row, col = tensor([[0, 0, 1], [1, 1, 0]], device=device)
    adj = SparseTensor(row=row, col=col, value=tensor([1.0, 2.0, 3.0], device=device))
    assert adj.is_symmetric() and adj.set_value(None).coalesce().is_symmetric()
    assert not any(
        other.is_symmetric()
        for other in (adj.set_value(None), adj.coalesce("max"), create_small_matrix(device), adj[:1])
    )


def test_reverse_cuthill_mckee_restores_shuffled_path(device):
    nodes = torch.randperm(50, device=device)
    path = SparseTensor(row=nodes[1:], col=nodes[:-1], value=torch.rand(49, device=device), sparse_sizes=(50, 50))
    banded, order = gnnsparse.reverse_cuthill_mckee(path)
    assert path.bandwidth() > 10
    assert (banded.bandwidth(), banded.avg_bandwidth()) == (1, 1)
    assert (banded.bandwidth_proportion(0), banded.bandwidth_proportion(1)) == (0, 1)
    assert torch.equal(banded.to_dense(), (path + path.t()).to_dense()[order][:, order])


@pytest.mark.parametrize("sizes", [(3, 3), (2, 5), (5, 2), (0, 3)], ids=str)
def test_eye(device, sizes):
    identity = SparseTensor.eye(*sizes, dtype=torch.float64, device=device, fill_cache=True)
    assert_valid_pattern(identity)
    assert torch.equal(identity.t().to_dense(), torch.eye(*sizes, dtype=torch.float64, device=device).t())


@pytest.mark.parametrize("sizes", [(0, 0), (0, 3), (3, 0), (3, 3)], ids=str)
def test_operations_accept_matrix_without_entries(device, sizes):
    adj = SparseTensor.from_dense(torch.zeros(sizes, device=device)).requires_grad_()
    for sparse, dense in (
        (lambda a: a[::2, ::2].coalesce().remove_diag(), lambda d: d[::2, ::2]),
        (lambda a: a.fill_diag(2.0), lambda d: d + 2 * torch.eye(*sizes, device=device)),
        (lambda a: a.get_diag(), torch.diagonal),
        (lambda a: cat([a, a], 1) - cat([a, a], 1) * cat([a, a], 1), lambda d: torch.cat([d, d], 1)),
        (lambda a: cat([a, a], (0, 1)), lambda d: torch.block_diag(d, d)),
        (lambda a: a.to_symmetric()[: sizes[0], : sizes[1]], lambda d: d),
        (lambda a: a.max(0).sum() + a.mean(1).sum() + a.mean() + a.min(), torch.sum),
    ):
        assert_matches_dense(sparse, dense, adj)
    assert (adj.bandwidth(), adj.avg_bandwidth(), adj.density(), adj.avg_row_length()) == (0, 0, 0, 0)


def test_two_billion_columns_need_no_memory_and_do_not_overflow(device):
    last = 2**31 - 2
    row, col = tensor([[2, 2, 0, 2], [last, 2, last, last]], device=device)
    adj = SparseTensor(row=row, col=col, value=torch.ones(4, device=device), sparse_sizes=(3, last + 1))
    assert [part.tolist() for part in adj.coalesce().coo()] == [[0, 2, 2], [last, 2, last], [1, 1, 2]]
    assert (adj * adj + adj.set_diag()).sum(1).tolist() == [3, 1, 8]
    assert adj[1:, last:].to_dense().tolist() == [[0], [2]]
    with pytest.raises(ValueError, match="2,147,483,647"):
        cat([adj, adj], 1)
    with pytest.raises(ValueError, match="2,147,483,647"):
        gnnsparse.coalesce(torch.stack([row, col]), None, 2**32, 2**32)


def test_structure_cached_in_inference_mode_supports_training(device):
    adj = create_edge_case_pattern(device, long_row_length=60)

    def compute_loss(value):
        matrix = adj.set_value(value, "csc").set_diag().remove_diag().coalesce()
        return (matrix * matrix.sum(1)[:, None] * matrix.max(0)[None]).sum()

    value = torch.rand(adj.nnz(), device=device)
    with torch.inference_mode():
        compute_loss(value)
        part = adj[2:9, ::2]
    compute_loss(value.requires_grad_()).backward()
    x = torch.ones(part.size(1), device=device, requires_grad=True)
    (part @ x).sum().backward()
    assert value.grad.count_nonzero() > 0
    assert torch.equal(x.grad, part.sum(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.narrow(0, 1, 2), IndexError, "start 1 and length 2 are out of range for dimension 0 of size 2"),
        (lambda a: a.narrow(1, -3, 1), IndexError, "out of range"),
        (lambda a: a.narrow(1, 1, -1), IndexError, "out of range"),
        (lambda a: a.narrow(2, 0, 1), IndexError, "dim must be between -2 and 1; got 2"),
        (lambda a: a.narrow(0, 0.5, 1), TypeError, "start must be an integer; got 0.5"),
        (lambda a: a[2], IndexError, "out of range"),
        (lambda a: a[:, [0, 2]], IndexError, "index 2 is out of range for size 2"),
        (lambda a: a[[-3]], IndexError, "index -3 is out of range"),
        (lambda a: a[[0.5]], TypeError, "int64 or torch.int32; got torch.float32"),
        (lambda a: a[[[0]]], ValueError, "one dimension"),
        (lambda a: a[[True]], IndexError, r"mask must have shape \(2,\); got \(1,\)"),
        (lambda a: a[None], TypeError, "got NoneType"),
        (lambda a: a[0, 0, 0], IndexError, "2 dimensions; got 3 indices"),
        (lambda a: a[..., ...], IndexError, "one ellipsis"),
        (lambda a: a.index_select_nnz(build_index(a, 3)), IndexError, "index 3 is out of range for size 3"),
        (lambda a: a.masked_select_nnz(build_index(a, 1, 0, 1)), TypeError, "torch.bool; got torch.int64"),
        (lambda a: a.index_select_nnz(build_index(a, 0), "dense"), ValueError, "layout must be"),
        (lambda a: a[:1].permute(build_index(a, 0)), ValueError, "square"),
        (lambda a: a.sparse_resize((1, 2)), ValueError, "1 rows, since row 1 holds an entry"),
        (lambda a: a.sparse_resize((2, 1)), ValueError, "1 columns, since column 1 holds an entry"),
        (lambda a: a.sparse_resize((-1, 2)), ValueError, "between 0 and"),
        (lambda a: a.sparse_reshape(3, -1), ValueError, r"cannot reshape a matrix of shape \(2, 2\) to \(3, -1\)"),
        (lambda a: a.sparse_reshape(-2, -2), ValueError, "cannot reshape"),
        (lambda a: a.set_diag(build_index(a, 1, 2, 3)), ValueError, r"needs values of shape \(2,\); got \(3,\)"),
        (lambda a: a.coalesce("mul"), ValueError, "must be one of"),
        (lambda a: cat([], 0), ValueError, "at least one"),
        (lambda a: cat(a, 0), TypeError, "list of matrices"),
        (lambda a: cat([a, a.to_dense()], 0), TypeError, "got Tensor"),
        (lambda a: cat([a, a], (0, 2)), ValueError, "block-diagonal"),
        (lambda a: cat([a, a.set_value(build_index(a, [1], [2], [3]))], 0), ValueError, "one shape"),
        (lambda a: cat([b := a.set_value(build_index(a, [1], [2], [3])), b.t()], 2), ValueError, "the same entries"),
        (lambda a: gnnsparse.set_diag(a.to_dense()), TypeError, "src must be a gnnsparse.SparseTensor"),
    ],
)
def test_invalid_input_raises_descriptive_error(device, call, error, message):
    with pytest.raises(error, match=message):
        call(create_small_matrix(device))


class StructuralModel(torch.nn.Module):
    def forward(self, adj, x):
        adj = (adj + adj.t()).set_diag()[1:, ::2]
        return scatter((adj * adj.sum(1)[:, None]) @ x, build_index(x, 0).expand(adj.size(0)), 0)


def test_compile_breaks_graph_and_export_raises():
    adj = create_edge_case_pattern("cpu", COLUMNS, COLUMNS, long_row_length=60)
    x = draw_exact((15, 2), torch.float64, "cpu").requires_grad_()
    compiled = torch.compile(StructuralModel(), backend="eager")
    assert_matches_dense(lambda x: compiled(adj, x), lambda x: StructuralModel()(adj, x), x)
    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        torch.export.export(StructuralModel(), (adj, x))
