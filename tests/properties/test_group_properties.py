"""Reductions, scatters, pools, samples and files on random input."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

import gnnsparse
import reference
from comparisons import assert_matches_reference, create_tolerance_check
from gnnsparse import SparseTensor, io, nn, scatter
from gnnsparse.sampling import NeighborLoader
from reference import FLOAT_DTYPES, HALF_DTYPES, REDUCTIONS, assert_valid_pattern, densify
from strategies import (
    DTYPES,
    NNZ_COUNTS,
    SIZES,
    WIDTHS,
    draw_cpu_configuration,
    draw_normal,
    index_tensors,
    matrices,
    one_of,
    patterns,
    tensors,
)


def build_scatter_matrix(index, size):
    """A matrix with a row for each group and a column for each item."""
    return SparseTensor(row=index, col=torch.arange(len(index)), sparse_sizes=(size, len(index)))


def reduce_by_index(index, size, items, reduce):
    out = reference.spmm(build_scatter_matrix(index, size), None, items if items.dim() == 2 else items[:, None], reduce)
    return out if items.dim() == 2 else out[:, 0]


def draw_grouped_items(draw, dtype, generate=reference.draw_exact):
    size = draw(SIZES)
    index = draw(index_tensors(size, draw(NNZ_COUNTS) if size else 0))
    return index, size, draw(tensors((len(index), *draw(st.just(()) | st.tuples(WIDTHS))), dtype, generate))


@given(st.data())
def test_entry_reductions_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype, adj, reduce = draw(one_of(*FLOAT_DTYPES)), draw(patterns()), draw(one_of(*REDUCTIONS))
        value, (row, col, _) = draw(tensors((adj.nnz(), *draw(one_of((), (3,)))), dtype)), adj.coo()
        keys, entry = (row * adj.size(1) + col).unique(return_inverse=True)
        function, index, size = draw(
            one_of(
                (lambda matrix: getattr(matrix, reduce)(0), col, adj.size(1)),
                (lambda matrix: getattr(matrix, reduce)(1), row, adj.size(0)),
                (lambda matrix: matrix.coalesce(reduce).storage.value(), entry, len(keys)),
            )
        )
        assert_matches_reference(
            lambda v: function(adj.set_value(v)),
            lambda v: reduce_by_index(index, size, v, reduce),
            [value],
            create_tolerance_check(1),
        )


@given(st.data())
def test_scatters_segments_and_pools_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        reduce = draw(one_of(*REDUCTIONS))
        index, size, items = draw_grouped_items(draw, draw(one_of(*FLOAT_DTYPES)))
        sorted_index = index.sort().values
        pointers = torch.searchsorted(sorted_index, torch.arange(size + 1))
        pool = {"sum": nn.global_add_pool, "mean": nn.global_mean_pool, "max": nn.global_max_pool}.get(reduce)
        for function, groups in (
            (lambda x: scatter.scatter(x, index.int(), 0, dim_size=size, reduce=reduce), index),
            (lambda x: scatter.scatter(x.t(), index, -1, dim_size=size, reduce=reduce).t(), index),
            (lambda x: scatter.segment_coo(x, sorted_index, dim_size=size, reduce=reduce), sorted_index),
            (lambda x: scatter.segment_csr(x, pointers, reduce=reduce), sorted_index),
            *[(lambda x: pool(x, index, size), index)] * (pool is not None),
        ):
            assert_matches_reference(
                function,
                lambda x, groups=groups: reduce_by_index(groups, size, x, reduce),
                [items],
                create_tolerance_check(1),
            )
        by_group = draw(tensors((size, *items.shape[1:]), items.dtype))
        assert_matches_reference(lambda x: scatter.gather_coo(x, index), lambda x: x[index], [by_group])
        assert_matches_reference(lambda x: scatter.gather_csr(x, pointers), lambda x: x[sorted_index], [by_group])


@given(st.data())
def test_composite_scatters_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(*FLOAT_DTYPES))
        index, size, items = draw_grouped_items(draw, dtype, draw_normal)
        is_empty = (index.bincount(minlength=size) == 0).view(-1, *[1] * (items.dim() - 1))

        def compute_logsumexp(x):
            return (reduce_by_index(index, size, x.exp(), "sum") + is_empty).log()

        function, expected = draw(
            one_of(
                (scatter.scatter_softmax, lambda x: (x - compute_logsumexp(x)[index]).exp()),
                (scatter.scatter_log_softmax, lambda x: x - compute_logsumexp(x)[index]),
                (scatter.scatter_logsumexp, compute_logsumexp),
            )
        )
        check = (
            create_tolerance_check(1) if dtype in HALF_DTYPES else create_tolerance_check(64, torch.float32)
        )  # the scatters add an eps of 1e-12
        assert_matches_reference(lambda x: function(x, index, 0, dim_size=size), expected, [items], check)


@given(st.data())
def test_samples_contain_only_graph_entries(data):
    with draw_cpu_configuration(data) as draw:
        size = max(draw(SIZES), 1)
        adj = draw(patterns(size, size))
        adj, (row, col, _) = adj.set_value(torch.arange(adj.nnz())), adj.coo()
        seeds = torch.randperm(size)[: draw(st.integers(1, size))]
        fanout, replace = draw(one_of(-1, 0, 1, 3, 70)), draw(st.booleans())
        (batch,) = NeighborLoader(adj, [fanout], seeds, size, replace=replace)
        degrees = row.bincount(minlength=size)[seeds]
        counts = degrees if fanout < 0 else (degrees > 0) * fanout if replace else degrees.clamp(max=fanout)
        for block, nodes in (adj.sample_adj(seeds, fanout, replace), (batch.adjs[0], batch.nodes)):
            assert_valid_pattern(block)
            target, source, entry_ids = block.coo()
            assert torch.equal(row[entry_ids], seeds[target]) and torch.equal(col[entry_ids], nodes[source])
            assert torch.equal(block.storage.rowcount(), counts)
            assert replace or len(entry_ids.unique()) == len(entry_ids)

        assert torch.equal(densify(adj.saint_subgraph(seeds)[0]), densify(adj)[seeds][:, seeds])
        can_step = densify(adj.set_value(None)) > 0
        can_step |= (~can_step.any(1)).diag()
        walks = adj.random_walk(seeds, 3)
        assert can_step[walks[:, :-1], walks[:, 1:]].all() and can_step[seeds[:, None], adj.sample(2, seeds)].all()


@given(st.data())
def test_matrix_market_and_index_functions_preserve_the_matrix(data):
    with draw_cpu_configuration(data) as draw, tempfile.TemporaryDirectory() as directory:
        adj = draw(matrices(draw(one_of(*DTYPES)), nnz_counts=st.integers(0, 40))).detach()
        io.write_matrix_market(Path(directory, "a.mtx"), adj)
        assert torch.equal(densify(io.read_matrix_market(Path(directory, "a.mtx"))), densify(adj))
        (row, col, value), sizes = adj.coo(), adj.sparse_sizes()
        arguments = torch.stack([row, col]).flip(1), reference.to_double(value).flip(0)
        for result, expected in (
            (gnnsparse.coalesce(*arguments, *sizes), densify(adj)),
            (gnnsparse.transpose(*arguments, *sizes), densify(adj).T),
            (gnnsparse.spadd(*arguments, *arguments, *sizes), 2 * densify(adj)),
            (gnnsparse.from_scipy(gnnsparse.to_scipy(*arguments, *sizes)), densify(adj)),
            (gnnsparse.from_torch_sparse(gnnsparse.to_torch_sparse(*arguments, *sizes)), densify(adj)),
        ):
            assert torch.equal(densify(SparseTensor.from_edge_index(*result, expected.shape)), expected)
