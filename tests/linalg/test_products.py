import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from gnnsparse import SparseTensor, matmul
from gnnsparse.linalg import addmm, addmv, sampled_addmm, solve, solve_triangular
from linear_systems import make_nonsingular
from reference import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    assert_rounded_once,
    assert_valid_pattern,
    create_edge_case_pattern,
    densify,
    draw_exact,
    get_test_id,
    to_double,
)

SCALES = [(1, 1), (1, -2.5), (0.5, 1), (-0.25, 3), (0, 1), (0, 2), (2, 0)]  # beta, alpha
every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES + COMPLEX_DTYPES, ids=get_test_id)


def make_weighted_matrix(dtype, device, row_count=12, column_count=10):
    pattern = create_edge_case_pattern(device, row_count, column_count, long_row_length=40)
    return pattern.set_value(draw_exact((pattern.nnz(),), dtype, device))


def generate_layouts(shape, dtype, device):
    """Row-major, column-major and sliced."""
    yield draw_exact(shape, dtype, device)
    yield draw_exact(shape[::-1], dtype, device).permute(*range(len(shape))[::-1])
    yield draw_exact((*shape, 3), dtype, device)[..., 1]


def check_scales(function, input, lhs, rhs, dense_input, product, dtype):
    for beta, alpha in [*SCALES, *([(1j, 2 - 1j)] if dtype.is_complex else [])]:
        out = function(input, lhs, rhs, beta=beta, alpha=alpha)
        if isinstance(out, SparseTensor):
            assert_valid_pattern(out)
            out = out.to_dense()
        assert out.dtype is dtype
        assert_rounded_once(out, beta * dense_input + alpha * product)


@every_dtype
class TestRoundedOnce:
    def test_addmv(self, device, dtype):
        adj = make_weighted_matrix(dtype, device)
        for x, y in zip(generate_layouts((10,), dtype, device), generate_layouts((12,), dtype, device), strict=True):
            for input in (y, y[0]):
                check_scales(addmv, input, adj, x, to_double(input), densify(adj) @ to_double(x), dtype)

    @pytest.mark.parametrize("shapes", [((12, 5), (10, 5)), ((5,), (10, 5)), ((12, 1), (2, 3, 10, 5))], ids=str)
    def test_addmm(self, device, dtype, shapes):
        adj = make_weighted_matrix(dtype, device)
        for input, x in zip(*(generate_layouts(shape, dtype, device) for shape in shapes), strict=True):
            check_scales(addmm, input, adj, x, to_double(input), densify(adj) @ to_double(x), dtype)

    def test_addmm_with_sparse_input_or_second_factor(self, device, dtype):
        a, b, c = (
            make_weighted_matrix(dtype, device),
            make_weighted_matrix(dtype, device, 10, 7),
            make_weighted_matrix(dtype, device, 12, 7),
        )
        x, y = draw_exact((12, 10), dtype, device), draw_exact((12, 7), dtype, device)
        check_scales(addmm, c, a, b, densify(c), densify(a) @ densify(b), dtype)
        check_scales(addmm, y, a, b, to_double(y), densify(a) @ densify(b), dtype)
        check_scales(addmm, y, x, b, to_double(y), to_double(x) @ densify(b), dtype)

    @pytest.mark.parametrize("batches", [((), ()), ((2, 1), (3,))], ids=str)
    def test_sampled_addmm(self, device, dtype, batches):
        adj = make_weighted_matrix(dtype, device)
        sides = (
            generate_layouts((*batches[0], 12, 5), dtype, device),
            generate_layouts((*batches[1], 5, 10), dtype, device),
        )
        for left, right in zip(*sides, strict=True):
            product = (to_double(left) @ to_double(right) * (densify(adj.set_value(None)) != 0)).movedim(
                (-2, -1), (0, 1)
            )
            dense = densify(adj).view(12, 10, *[1] * (product.dim() - 2))
            check_scales(sampled_addmm, adj, left, right, dense, product, dtype)


def build_calls(dtype, device):
    """One call for each function and combination of sparse and dense operands."""
    a, b, c = (
        make_weighted_matrix(dtype, device, 7, 4),
        make_weighted_matrix(dtype, device, 6, 3)[:4],
        make_weighted_matrix(dtype, device, 7, 3),
    )
    vector_shapes, matrix_shapes = [(7,), (4,)], [(7, 3), (4, 3), (7, 4)]
    y, x, input, right, left = (draw_exact(shape, dtype, device) for shape in vector_shapes + matrix_shapes)
    return [(addmv, y, a, x), (addmm, input, a, right), (addmm, c, a, b), (sampled_addmm, c, left, right)]


def get_values(operand):
    return operand.storage.value() if isinstance(operand, SparseTensor) else operand


def replace_values(operand, value):
    return operand.set_value(value) if isinstance(operand, SparseTensor) else value


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=get_test_id)
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, -2), (0, 3)])
def test_gradients(device, dtype, beta, alpha):
    for function, *operands in build_calls(dtype, device):

        def call(*values, function=function, operands=operands):
            return get_values(function(*map(replace_values, operands, values), beta=beta, alpha=alpha))

        leaves = [get_values(operand).clone().requires_grad_() for operand in operands]
        assert gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
@pytest.mark.parametrize("is_learned", [False, True])
def test_zero_beta_ignores_nan(device, dtype, is_learned):
    for function, input, *factors in build_calls(dtype, device):
        nans = torch.full_like(get_values(input), torch.nan, requires_grad=is_learned)
        out = get_values(function(replace_values(input, nans), *factors, beta=0))
        assert torch.equal(out, get_values(function(input, *factors, beta=0)))
        assert not is_learned or torch.autograd.grad(out.sum(), nans)[0].eq(0).all()


def test_operands_are_neither_modified_nor_aliased(device):
    for function, *operands in build_calls(torch.float32, device):
        originals = [get_values(operand).clone() for operand in operands]
        for beta, alpha in SCALES:
            get_values(function(*operands, beta=beta, alpha=alpha)).fill_(7)
        assert all(map(torch.equal, originals, map(get_values, operands)))


def test_autocast_casts_the_dense_operands_and_rounds_once(device):
    for function, *operands in build_calls(torch.float32, device):
        for beta, alpha in SCALES[:4]:
            with torch.autocast(device, torch.bfloat16):
                out = get_values(function(*operands, beta=beta, alpha=alpha))
            torch.testing.assert_close(
                out, get_values(function(*operands, beta=beta, alpha=alpha)).bfloat16(), rtol=0, atol=0
            )


def test_missing_values_are_ones_and_integers_promote_only_for_fractional_alpha(device):
    ones = torch.ones(2, 2, dtype=torch.int64, device=device)
    pattern = SparseTensor.from_dense(ones, has_value=False)
    assert addmm(pattern, pattern, pattern).to_dense().tolist() == [[3, 3], [3, 3]]
    for function, operands in [(addmm, (ones, pattern, ones)), (sampled_addmm, (pattern, ones, ones))]:
        for alpha in (2, 0.25, 1j):
            torch.testing.assert_close(function(*operands, alpha=alpha).to_dense(), 1 + alpha * 2 * ones)


def test_zero_sizes(device):
    for row_count, inner, width in [(0, 2, 2), (2, 0, 2), (2, 2, 0)]:
        input, left, right = (
            torch.ones(size, device=device) for size in [(row_count, width), (row_count, inner), (inner, width)]
        )
        sparse, expected = SparseTensor.from_dense, torch.addmm(input, left, right, beta=2)
        assert torch.equal(addmm(input, sparse(left), right, beta=2), expected)
        assert torch.equal(addmm(sparse(input), sparse(left), sparse(right), beta=2).to_dense(), expected)
        assert torch.equal(sampled_addmm(sparse(input), left, right, beta=2).to_dense(), expected)


def test_vmap_and_compile_agree_with_eager(device):
    (_, y, adj, x), (_, input, _, right), *_ = build_calls(torch.float32, device)

    def call_both(y, input):
        return addmv(y, adj, x, beta=2), addmm(input, adj, right, alpha=3)

    expected = call_both(y, input)
    torch.testing.assert_close(
        [out[1] for out in torch.vmap(call_both)(y.repeat(2, 1), input.repeat(2, 1, 1))], expected
    )
    torch.testing.assert_close(torch.compile(call_both, backend="aot_eager", fullgraph=True)(y, input), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, ones: addmv(ones(3), a, ones(2)), ValueError, r"broadcast to .* \(2,\); got \(3,\)"),
        (lambda a, ones: addmm(ones(3, 2, 2), a, ones(2, 2)), ValueError, "broadcast to"),
        (lambda a, ones: addmv(ones(2), a, ones(3)), ValueError, "cannot multiply"),
        (lambda a, ones: addmv(ones(2), a, ones(2, 1)), ValueError, "one dimension"),
        (lambda a, ones: addmm(ones(2), a, ones(2)), ValueError, "two dimensions"),
        (lambda a, ones: addmv(ones(2).to("meta"), a, ones(2)), ValueError, "input is on meta"),
        (lambda a, ones: addmv(a, a, ones(2)), TypeError, "input must be a dense tensor"),
        (lambda a, ones: addmv(ones(2), a, ones(2), alpha=ones(())), TypeError, "alpha must be a number"),
        (lambda a, ones: addmm(ones(2), ones(2, 2), ones(2, 2)), TypeError, "must be sparse"),
        (lambda a, ones: addmm(a, a, ones(2, 2)), TypeError, "sampled_addmm"),
        (lambda a, ones: addmm(a[:1], a, a), ValueError, r"product's shape \(2, 2\); got \(1, 2\)"),
        (lambda a, ones: sampled_addmm(a, ones(2, 3), ones(2, 3)), ValueError, r"got \(2, 3\) and \(2, 3\)"),
        (lambda a, ones: sampled_addmm(a, ones(2, 2, 2), ones(3, 2, 2)), ValueError, "batches that broadcast"),
    ],
)
def test_invalid_arguments_raise(device, call, error, message):
    with pytest.raises(error, match=message):
        call(SparseTensor.eye(2, device=device), lambda *size: torch.ones(*size, device=device))


NATIVE = {
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 3)),
    "bsc": lambda dense: dense.to_sparse_bsc((3, 2)),
}


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
class TestNativeOperands:
    @staticmethod
    def make_matrices(batch):
        """Nonsingular matrices with different patterns, but equal entry and block counts."""
        base = make_nonsingular(6, torch.float64, "cpu")
        members = [(base.flip(0, 1) if index % 2 else base) * (index + 1) for index in range(torch.Size(batch).numel())]
        return torch.stack(members).view(*batch, 6, 6)

    @pytest.mark.parametrize("layout", NATIVE)
    @pytest.mark.parametrize(("batch", "dense_batch"), [((), ()), ((2,), ()), ((2, 1, 3), (2, 1, 4, 3))], ids=str)
    def test_products_and_solves_match_dense(self, device, layout, batch, dense_batch):
        dense = self.make_matrices(batch)
        native, dense = NATIVE[layout](dense).to(device), dense.to(device)
        x, vector = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(*dense_batch, 6, 2), (6,)])
        torch.testing.assert_close(addmm(x, native, x, beta=2), 2 * x + dense @ x)
        torch.testing.assert_close(addmv(vector, native, vector, alpha=2), vector + 2 * dense @ vector)
        torch.testing.assert_close(matmul(x.mT, native), x.mT @ dense)
        torch.testing.assert_close(matmul(vector, native), vector @ dense)
        torch.testing.assert_close(solve(native, x), dense.inverse() @ x)
        torch.testing.assert_close(solve(native, vector, method="bicgstab"), dense.inverse() @ vector)
        torch.testing.assert_close(solve_triangular(native, x, upper=True), dense.triu().inverse() @ x)

    def test_rectangular_batch_gradients(self, device):
        dense = torch.stack([torch.eye(6, 4), torch.eye(6, 4).flip(0)]).double() * 3
        native = dense.to_sparse_csr().to(device).requires_grad_()
        dense = dense.to(device).requires_grad_()
        left, right = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(2, 6, 3), (3, 4)])
        mask, left = dense.detach() != 0, left.requires_grad_()

        sampled = sampled_addmm(native, left, right, beta=2)
        assert sampled.layout is torch.sparse_csr
        expected = 2 * dense + left @ right * mask
        torch.testing.assert_close(sampled.detach().to_dense(), expected)
        squares = sampled.values().square(), expected.square()
        for outs in (squares, (matmul(native, right.t()) * left, dense @ right.t() * left)):
            actual_grads, expected_grads = (
                torch.autograd.grad(outs[0].sum(), (native, left)),
                torch.autograd.grad(outs[1].sum(), (dense, left)),
            )
            torch.testing.assert_close(
                (actual_grads[0].to_dense(), actual_grads[1]), (expected_grads[0] * mask, expected_grads[1])
            )

    def test_column_index_is_validated_per_batch_member(self, device):
        crow, col = torch.tensor([[0, 1], [0, 1]], device=device), torch.tensor([[2], [0]], device=device)
        batch = torch.sparse_csr_tensor(crow, col, col.float(), (2, 1, 2), check_invariants=False)
        with pytest.raises(ValueError, match="between 0 and 1"):
            matmul(batch, torch.ones(2, device=device))

    def test_batches_must_broadcast(self, device):
        with pytest.raises(ValueError, match=r"broadcast; got \(2,\) and \(3,\)"):
            matmul(self.make_matrices((2,)).to_sparse_csr().to(device), torch.ones(3, 6, 1, device=device))
