"""Compares each operation that returns a matrix with its dense equivalent, alone in each dtype and in random chains.

A step takes a matrix, and returns the result and the equivalent function of a dense matrix.
"""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import gnnsparse
from comparisons import create_tolerance_check
from gnnsparse import SparseModule, SparseTensor
from reference import HALF_DTYPES, assert_valid_pattern, densify, draw_exact, to_double
from strategies import DTYPES, SIZES, draw_cpu_configuration, index_tensors, matrices, one_of, patterns

SMALL_NNZ_COUNTS = st.integers(0, 40)
STEPS = []


def register_step(function):
    STEPS.append(function)
    return function


def get_value_dtype(adj):
    return adj.dtype() if adj.has_value() else None


def draw_operand(draw, adj, row_count, column_count):
    """A second operand without gradients, with the dtype of `adj` or without values, and its dense form."""
    other = draw(matrices(draw(one_of(get_value_dtype(adj), None)), row_count, column_count, SMALL_NNZ_COUNTS)).detach()
    return other, densify(other)


def mark_coalescing(function):
    """Marks a step whose result has no values if its operands have none, so that duplicate entries count once."""
    function.coalesces = True
    return function


@register_step
def transpose(draw, adj):
    return adj.t(), torch.t


@register_step
def narrow(draw, adj):
    dim = draw(one_of(0, 1))
    start = draw(st.integers(0, adj.size(dim)))
    length = draw(st.integers(0, adj.size(dim) - start))
    return adj.narrow(dim, start, length), lambda dense: dense.narrow(dim, start, length)


@register_step
def index_select(draw, adj):
    dim = draw(one_of(0, 1))
    index = draw(index_tensors(adj.size(dim), draw(st.integers(0, 12)) if adj.size(dim) else 0))
    argument = (index - draw(one_of(0, adj.size(dim)))).to(draw(one_of(torch.int64, torch.int32)))
    return adj.index_select(dim, argument), lambda dense: dense.index_select(dim, index)


@register_step
def masked_select(draw, adj):
    dim = draw(one_of(0, 1))
    mask = torch.rand(adj.size(dim)) < 0.7
    return adj.masked_select(dim, mask), lambda dense: dense[:, mask] if dim else dense[mask]


@register_step
def slice_matrix(draw, adj):
    slices = [draw(st.slices(size)) for size in adj.sparse_sizes()]
    row_ids, column_ids = (list(range(size))[key] for size, key in zip(adj.sparse_sizes(), slices, strict=True))
    return adj[slices[0], slices[1]], lambda dense: dense[row_ids][:, column_ids]


@register_step
def select_entries(draw, adj):
    keep, layout = torch.rand(adj.sparse_sizes()) < 0.7, draw(one_of("coo", "csc"))
    mask = keep.T[adj.t().coo()[:2]] if layout == "csc" else keep[adj.coo()[:2]]
    if draw(st.booleans()):
        return adj.masked_select_nnz(mask, layout), lambda dense: dense * keep
    return adj.index_select_nnz(mask.nonzero().flatten().flip(0), layout), lambda dense: dense * keep


@register_step
def resize_and_permute(draw, adj):
    size = max(adj.sparse_sizes()) + draw(one_of(0, 2))
    order = torch.randperm(size)
    return adj.sparse_resize((size, size)).permute(order), lambda dense: pad_to_square(dense, size)[order][:, order]


def pad_to_square(dense, size):
    return F.pad(dense, (0, size - dense.size(1), 0, size - dense.size(0)))


@register_step
def reshape(draw, adj):
    total = adj.size(0) * adj.size(1)
    row_count = draw(one_of(*[row_count for row_count in range(1, 100) if total % row_count == 0]))
    row_count = row_count if total // row_count <= 100 else adj.size(1)
    return adj.sparse_reshape(row_count, total // row_count), lambda dense: dense.reshape(row_count, total // row_count)


@register_step
def cat(draw, adj):
    dim = draw(one_of(0, 1, (0, 1)))
    other, other_dense = draw_operand(draw, adj, adj.size(0) if dim == 1 else 3, adj.size(1) if dim == 0 else 3)
    concatenate = torch.block_diag if dim == (0, 1) else lambda *pair: torch.cat(pair, dim)
    return gnnsparse.cat([adj, other], dim), lambda dense: concatenate(dense, other_dense.to(dense.dtype))


@register_step
@mark_coalescing
def coalesce(draw, adj):
    return adj.coalesce(), torch.clone


@register_step
@mark_coalescing
def to_symmetric(draw, adj):
    size = max(adj.sparse_sizes())
    return adj.to_symmetric(), lambda dense: pad_to_square(dense, size) + pad_to_square(dense, size).T


@register_step
def change_diagonal(draw, adj):
    k, fill = draw(st.integers(-3, 3) | st.just(0)), draw(one_of(0, 1, 2))
    is_diagonal = torch.arange(adj.size(1)) - torch.arange(adj.size(0))[:, None] == k
    changed = [adj.remove_diag(k), adj.set_diag(k=k), adj.fill_diag(2, k)][fill]
    return changed, lambda dense: dense.masked_fill(is_diagonal, fill)


@register_step
@mark_coalescing
def combine_with_sparse(draw, adj):
    other, other_dense = draw_operand(draw, adj, *adj.sparse_sizes())
    name = draw(one_of("add", "sub", "mul"))
    return getattr(adj, name)(other), lambda dense: getattr(dense, name)(other_dense)


@register_step
@mark_coalescing
def combine_with_itself(draw, adj):
    name = draw(one_of("add", "mul"))
    return getattr(adj, name)(adj), lambda dense: getattr(dense, name)(dense)


@register_step
def scale(draw, adj):
    row_count, column_count = adj.sparse_sizes()
    factor = draw_exact(
        draw(one_of((), (row_count, 1), (1, column_count), (row_count, column_count))), adj.dtype(), "cpu"
    )
    return adj.clone().mul_(factor) if draw(st.booleans()) else factor * adj, lambda dense: dense * factor


@register_step
def scale_entries(draw, adj):
    factor = draw_exact(adj.sparse_sizes(), adj.dtype(), "cpu")
    return adj.mul_nnz(factor.T[adj.t().coo()[:2]], "csc"), lambda dense: dense * factor


@register_step
def shift_entries(draw, adj):
    counts = densify(adj.set_value(None))
    return adj + 1 if draw(st.booleans()) else adj.add_nnz(1), lambda dense: dense + counts


@register_step
def apply_entrywise(draw, adj):
    name = draw(one_of("neg", "conj", "square", *["abs", "relu"] * (not adj.dtype().is_complex)))
    return getattr(adj, name)(), getattr(torch, name)


@register_step
@mark_coalescing
def multiply_by_sparse(draw, adj):
    other, other_dense = draw_operand(draw, adj, adj.size(1), draw(SIZES))
    mask = draw(st.none() | patterns(adj.size(0), other.size(1), SMALL_NNZ_COUNTS))
    is_in_mask = 1 if mask is None else densify(mask) > 0
    return adj.matmul(other, mask=mask), lambda dense: dense @ other_dense.to(dense.dtype) * is_in_mask


@register_step
def round_trip_torch_layout(draw, adj):
    layout = draw(one_of("coo", "csr", "csc", "bsr", "bsc"))
    if adj.dtype().is_complex and adj.requires_grad():  # torch rejects that in its compressed layouts
        layout = "coo"
    block = [[2 - size % 2 for size in adj.sparse_sizes()]] if layout[0] == "b" else []
    native = getattr(adj, f"to_torch_sparse_{layout}_tensor")(*block)
    return SparseTensor.from_torch_sparse_coo_tensor(native), torch.clone


@register_step
def round_trip_dense(draw, adj):
    is_entry = adj.to_dense().detach() != 0
    return SparseTensor.from_dense(adj.to_dense()), lambda dense: dense * is_entry


def save_and_load(adj):
    torch.save(adj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@register_step
def round_trip_serialization(draw, adj):
    """These round trips detach the values, so the original values are set again afterwards."""
    round_trip = draw(
        one_of(
            save_and_load,
            copy.deepcopy,
            lambda adj: pickle.loads(pickle.dumps(adj)),
            lambda adj: SparseModule(adj)(),
            lambda adj: pytree.tree_map(torch.clone, adj),
            lambda adj: SparseTensor.from_scipy(adj.to_scipy("csr"), adj.has_value()).to(adj.dtype()),
        )
    )
    restored = round_trip(adj.detach())
    assert restored == adj
    return restored.set_value(adj.storage.value()), torch.clone


@register_step
def update_caches(draw, adj):
    for _ in range(3):
        adj.t() @ torch.ones(adj.size(0), 2), adj.set_value(None) @ torch.ones(adj.size(1), 2)
    return draw(one_of(SparseTensor.optimize, SparseTensor.fill_cache_, SparseTensor.clear_cache_))(adj), torch.clone


def apply_step(function, draw, adj, dense, check):
    adj, dense_function = function(draw, adj)
    assert_valid_pattern(adj)
    dense = dense_function(dense)
    if getattr(function, "coalesces", False) and not adj.has_value():
        dense = (dense != 0).double()
    check(densify(adj).detach(), dense.detach())
    return adj, dense


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("function", STEPS, ids=lambda function: function.__name__)
@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_single_operation_matches_dense(function, data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(*DTYPES, None))
        adj = draw(matrices(dtype))
        apply_step(
            function,
            draw,
            adj,
            densify(adj),
            create_tolerance_check(2, dtype if dtype in HALF_DTYPES else torch.float32),
        )


@pytest.mark.filterwarnings("ignore:Sparse")
@settings(max_examples=settings().max_examples * 2)
@given(st.data())
def test_operation_chain_matches_dense_result_and_gradient(data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(torch.float64, torch.float64, torch.complex128, None))
        adj = draw(matrices(dtype, nnz_counts=SMALL_NNZ_COUNTS))
        value, dense, check = adj.storage.value(), densify(adj), create_tolerance_check(64, dtype or torch.float32)
        for function in draw(st.lists(one_of(*STEPS), min_size=2, max_size=6)):
            adj, dense = apply_step(function, draw, adj, dense, check)
        x = draw_exact((adj.size(1), 3), dense.dtype, "cpu")
        results = [adj @ x, adj.sum(0), adj.sum(1), adj.sum(), adj.get_diag()]
        expected = [dense @ x, dense.sum(0), dense.sum(1), dense.sum(), dense.diagonal()]
        results, expected = (torch.cat([to_double(part).flatten() for part in parts]) for parts in (results, expected))
        check(results.detach(), expected.detach())
        if value is not None:
            weights = draw_exact(expected.shape, expected.dtype, "cpu")
            check(*(torch.autograd.grad(out, value, weights, retain_graph=True)[0] for out in (results, expected)))


@given(st.data())
def test_constructors_sort_entries_stably(data):
    with draw_cpu_configuration(data) as draw:
        row_count, column_count = (draw(st.integers(1, 9) | one_of(70, 50_000)) for _ in range(2))
        count, index_dtype = draw(SMALL_NNZ_COUNTS | one_of(1500, 40_000)), draw(one_of(torch.int64, torch.int32))
        row, col, entry_ids = (
            draw(index_tensors(row_count, count)),
            draw(index_tensors(column_count, count)),
            torch.arange(count),
        )
        order, by_row = (row * column_count + col).argsort(stable=True), row.argsort(stable=True)
        rowptr = torch.searchsorted(row[by_row], torch.arange(row_count + 1)).to(index_dtype)
        index, sizes = torch.stack([row, col]).to(index_dtype), (row_count, column_count)
        for adj in (
            SparseTensor.from_edge_index(index, entry_ids, sizes),
            SparseTensor.from_edge_index(index.flip(0), entry_ids, sizes[::-1]).t(),
            SparseTensor(rowptr=rowptr, col=index[1, by_row], value=by_row, sparse_sizes=sizes),
        ):
            assert all(map(torch.equal, adj.coo(), (row[order], col[order], order)))
