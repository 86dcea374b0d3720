"""Products, softmax and attention on random input."""

from contextlib import suppress

import torch
from hypothesis import given
from hypothesis import strategies as st

import gnnsparse
import reference
from comparisons import assert_matches_reference, create_tolerance_check
from gnnsparse import linalg
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.nn import relu_dropout
from gnnsparse.ops.attention import attend
from reference import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    REDUCTIONS,
    assert_rounded_once,
    assert_valid_pattern,
    densify,
    draw_exact,
    to_double,
)
from strategies import (
    DTYPES,
    NNZ_COUNTS,
    SIZES,
    THREAD_COUNTS,
    WIDTHS,
    draw_cpu_configuration,
    draw_normal,
    matrices,
    one_of,
    patterns,
    tensors,
)

PARALLEL_NNZ_COUNTS = NNZ_COUNTS | st.just(5000)  # enough for several threads


def value_dtypes(dtype):
    return one_of(dtype, None, *[torch.float32] * (dtype in HALF_DTYPES))


def reductions(dtype):
    return one_of(*REDUCTIONS[: 2 if dtype.is_complex else 4])


def select_check(reduce, term_count):
    """The operands' sums are exact. A mean divides them, and its gradient adds up to `term_count` quotients."""
    return (
        (lambda *pair: assert_rounded_once(*pair, magnitude=4 * term_count + 4))
        if reduce == "mean"
        else assert_rounded_once
    )


def densify_with_values(adj, value):
    return densify(adj.set_value(value))


@given(st.data())
def test_spmm_matches_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(*DTYPES))
        adj, reduce = draw(matrices(draw(value_dtypes(dtype)), nnz_counts=PARALLEL_NNZ_COUNTS)), draw(reductions(dtype))
        batch, width = draw(one_of((), (), (2,), (0,), (1, 2))), draw(WIDTHS)
        x = draw(
            tensors(draw(one_of((*batch, adj.size(1), width), (*batch, adj.size(1), width), adj.shape[1:])), dtype)
        )

        def compute_expected(value, x):
            node_major = x.unsqueeze(1) if x.dim() == 1 else x.movedim(-2, 0)
            out = reference.spmm(adj, value, node_major.flatten(1), reduce).unflatten(1, node_major.shape[1:])
            return out.squeeze(1) if x.dim() == 1 else out.movedim(0, -2)

        operands, check = [adj.storage.value(), x], select_check(reduce, adj.nnz() + 2 * width)
        assert_matches_reference(
            lambda value, x: adj.set_value(value).matmul(x, reduce), compute_expected, operands, check
        )


@given(st.data())
def test_spmm_is_independent_of_thread_count_and_caches(data):
    with draw_cpu_configuration(data) as draw:
        dtype, adj = draw(one_of(*FLOAT_DTYPES)), draw(patterns(nnz_counts=PARALLEL_NNZ_COUNTS))
        adj = adj.set_value(draw_normal((adj.nnz(),), dtype, "cpu"))
        x, reduce = draw(tensors((adj.size(1), draw(WIDTHS)), dtype, draw_normal)), draw(reductions(dtype))
        out = adj.matmul(x, reduce)
        (grad,) = torch.autograd.grad(out, x, out)
        for matrix in (adj, adj.optimize(), adj.clone().clear_cache_()):
            torch.set_num_threads(draw(THREAD_COUNTS))
            assert all(torch.equal(matrix.matmul(x.detach(), reduce), out) for _ in range(2))
            assert torch.equal(torch.autograd.grad(matrix.matmul(x, reduce), x, out)[0], grad)


@given(st.data())
def test_dense_times_sparse_and_per_head_products_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(*DTYPES))
        adj, width = draw(matrices(draw(value_dtypes(dtype)))), draw(WIDTHS)
        operands = [adj.storage.value(), draw(tensors((width, adj.size(0)), dtype))]
        assert_matches_reference(
            lambda value, x: x @ adj.set_value(value),
            lambda v, x: x @ densify_with_values(adj, v).to(x.dtype),
            operands,
        )
        heads = draw(st.integers(1, 3))
        assert_matches_reference(
            lambda value, x: adj.set_value(value).matmul(x, per_head=True),
            lambda value, x: torch.einsum("ijh,jhf->ihf", densify_with_values(adj, value), x),
            [draw(tensors((adj.nnz(), heads), dtype)), draw(tensors((adj.size(1), heads, width), dtype))],
        )


@given(st.data())
def test_sddmm_matches_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype, adj, width = draw(one_of(*DTYPES)), draw(patterns(nnz_counts=PARALLEL_NNZ_COUNTS)), draw(WIDTHS)
        assert_matches_reference(
            lambda left, right: gnnsparse.sddmm(adj, left, right).storage.value(),
            lambda left, right: reference.sddmm(adj, left, right),
            [draw(tensors((size, width), dtype)) for size in adj.sparse_sizes()],
        )


@given(st.data())
def test_spspmm_matches_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype, nnz_counts = draw(one_of(*DTYPES)), st.integers(0, 40) | st.just(600)
        a = draw(matrices(dtype, nnz_counts=nnz_counts))
        b = draw(matrices(draw(one_of(dtype, None)), a.size(1), draw(SIZES | one_of(3000, 100_000)), nnz_counts))
        mask = draw(st.none() | patterns(a.size(0), b.size(1), nnz_counts))
        product = a.matmul(b, mask=mask)  # while this is alive, the next product reuses its pattern
        assert_valid_pattern(product)
        row, col, _ = reference.spspmm(a, None, b, None)
        if mask is not None:
            row, col, _ = mask.coalesce().coo()
        assert torch.equal(product.storage.row(), row) and torch.equal(product.storage.col(), col)

        def compute_expected(a_value, b_value):
            product_row, product_col, values = reference.spspmm(a, a_value, b, b_value)
            keys, expected_keys = product_row * b.size(1) + product_col, row * b.size(1) + col
            positions = torch.searchsorted(keys, expected_keys)
            return torch.cat([values, values.new_zeros(1)])[positions] * torch.isin(expected_keys, keys)

        def compute_actual(a_value, b_value):
            return a.set_value(a_value).matmul(b.set_value(b_value), mask=mask).storage.value()

        repeated_result = assert_matches_reference(
            compute_actual, compute_expected, [a.storage.value(), b.storage.value()]
        )
        assert torch.equal(repeated_result, product.storage.value())


@given(st.data())
def test_scaled_products_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype = draw(one_of(*DTYPES[:6]))
        adj, width = draw(matrices(dtype)), draw(WIDTHS)
        value, (row_count, column_count) = adj.storage.value(), adj.sparse_sizes()
        alpha, beta = draw(one_of(1, -2, 0.5)), draw(one_of(1, 0, 0.25))
        function, tail = draw(one_of((linalg.addmm, (width,)), (linalg.addmv, ())))
        operands = [draw(tensors((row_count, *tail), dtype)), value, draw(tensors((column_count, *tail), dtype))]

        def compute_scaled(bias, value, x):
            return function(bias, adj.set_value(value), x, alpha=alpha, beta=beta)

        out = assert_matches_reference(
            compute_scaled, lambda bias, v, x: beta * bias + alpha * densify_with_values(adj, v) @ x, operands
        )
        assert torch.equal(compute_scaled(*(operand.detach() for operand in operands)), out)
        assert_matches_reference(
            lambda v, *pair: densify(linalg.sampled_addmm(adj.set_value(v), *pair, alpha=alpha, beta=beta)).to(dtype),
            lambda v, left, right: (
                beta * densify_with_values(adj, v) + alpha * (left @ right) * (densify_with_values(adj, None) > 0)
            ),
            [value, draw(tensors((row_count, width), dtype)), draw(tensors((width, column_count), dtype))],
        )


@given(st.data())
def test_solves_match_dense_solve(data):
    with draw_cpu_configuration(data) as draw:
        dtype, size = draw(one_of(torch.float32, torch.float64, torch.complex128)), draw(SIZES)
        adj = draw(matrices(dtype, size, size, st.integers(0, 40))).set_diag(torch.full((size,), 300.0))
        triangle, transpose = draw(one_of(None, torch.triu, torch.tril)), draw(st.booleans())

        def solve(value, b):
            if triangle is None:
                return linalg.solve(adj.set_value(value), b, transpose=transpose)
            return linalg.solve_triangular(adj.set_value(value), b, upper=triangle is torch.triu, transpose=transpose)

        def compute_expected(value, b):
            matrix = (triangle or torch.clone)(densify_with_values(adj, value))
            return torch.linalg.solve(matrix.T if transpose else matrix, b)

        b = draw(tensors((size, *draw(one_of((), (3,)))), dtype))
        assert_matches_reference(
            solve, compute_expected, [adj.storage.value().detach().requires_grad_(), b], create_tolerance_check(4)
        )


@given(st.data())
def test_softmax_and_relu_match_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype, adj, heads = draw(one_of(*FLOAT_DTYPES)), draw(patterns()), draw(one_of((), (1,), (3,)))
        assert_matches_reference(
            lambda scores: gnnsparse.softmax(adj.set_value(scores)).storage.value(),
            lambda scores: reference.softmax(adj, scores if heads else scores[:, None]).view(scores.shape),
            [draw(tensors((adj.nnz(), *heads), dtype, draw_normal))],
            create_tolerance_check(1 if dtype in HALF_DTYPES else 16),
        )
        x = draw(tensors((adj.size(0), draw(WIDTHS)), dtype))
        assert_matches_reference(lambda x: relu_dropout(x, training=False), torch.relu, [x])


@given(st.data())
def test_attention_matches_reference(data):
    with draw_cpu_configuration(data) as draw:
        dtype, (is_v2, is_shared, loops) = draw(one_of(*FLOAT_DTYPES)), draw(st.tuples(*[st.booleans()] * 3))
        size = draw(SIZES) if is_shared else None
        adj, head = draw(patterns(size, size)), (draw(st.integers(1, 3)), max(draw(WIDTHS), 1))
        features = [draw(tensors((size, *head), dtype)) for size in adj.sparse_sizes()[::-1]]
        # Scores are small and exact, so that no rounding moves one across 0, where the activation's slope changes.
        weights = [draw_exact(head, get_accumulator_dtype(dtype), "cpu").div(8).requires_grad_() for _ in range(2)]
        operands = [features[0], None if is_shared else features[1], weights[0], None if is_v2 else weights[1]]

        def compute_fused(sources, targets, *weights):
            attention_operands = AttentionOperands(sources, sources if is_shared else targets, *weights)
            return attend(adj.storage.pattern, loops, attention_operands, AttentionSettings(0.25))

        def compute_expected(sources, targets, *weights):
            graph = adj.set_diag() if loops else adj
            return reference.attention(graph, sources, sources if is_shared else targets, *weights, 0.25)

        # A row of equal entries has gradients that cancel, so only their rounding error remains, as it does in torch.
        roundings = 16 + adj.nnz() // 100 if dtype in HALF_DTYPES else 1000 + 40 * adj.nnz()
        assert_matches_reference(compute_fused, compute_expected, operands, create_tolerance_check(roundings, dtype))


@given(st.data())
def test_contract_operator_returns_finite_result_or_raises_on_corrupt_arguments(data):
    with draw_cpu_configuration(data) as draw:
        op_name = draw(one_of("sum", "mean", "symmetric_sum", "max", "sparse"))
        adjs = [draw(patterns(*draw(one_of((5, 5), (5, 40), (40, 5))))) for _ in range(2 if op_name == "sparse" else 1)]
        layouts = " ".join(draw(one_of("csr", "csr", "csr+loops")) for _ in adjs)
        dtypes = one_of(*draw(one_of([torch.float32], [torch.float32, *HALF_DTYPES], DTYPES)))
        shapes = one_of((5, 9), (40, 9), (9,), *[(adj.nnz(),) for adj in adjs])
        operands = [draw(st.none() | st.builds(draw_exact, shapes, dtypes, st.just("cpu"))) for _ in range(3)]
        aux_outputs = draw(st.lists(st.builds(draw_exact, shapes, st.just(torch.int32), st.just("cpu")), max_size=1))
        indices = [index for adj in adjs for index in adj.csr()[:2]] + aux_outputs
        sizes, dtype = [size for adj in adjs for size in adj.sparse_sizes()], draw(dtypes)
        for output_index in range(3):
            with suppress(ValueError, IndexError, AttributeError):  # AttributeError for a missing operand
                out, *_ = torch.ops.gnnsparse.contract(op_name, layouts, indices, sizes, output_index, dtype, *operands)
                assert to_double(out).isfinite().all()
