import copy
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

from gnnsparse import SparseTensor
from gnnsparse.io import read_matrix_market
from gnnsparse.linalg import ConvergenceError, SingularMatrixError, factorize, iterative, solve, solve_triangular
from linear_systems import make_laplacian, make_nonsingular, make_second_difference, make_sparse_with_duplicates
from reference import COMPLEX_DTYPES, FLOAT_DTYPES, HALF_DTYPES, get_test_id, to_double

METHODS = ["direct", "cg", "bicgstab"]
ITERATIVE = METHODS[1:]
to_sparse = SparseTensor.from_dense


def make_double(rows, device):
    return torch.tensor(rows, dtype=torch.float64, device=device)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64], ids=get_test_id)
@pytest.mark.parametrize("value_dtype", [torch.float32, torch.float64], ids=get_test_id)
def test_overflow_raises_in_the_solution_but_not_in_the_gradient(device, method, dtype, value_dtype):
    A, large = SparseTensor.eye(2, dtype=value_dtype, device=device) * 1e-3, torch.finfo(dtype).max / 2
    with pytest.raises(SingularMatrixError, match=f"overflows {dtype}"):
        solve(A, torch.full((2,), large, dtype=dtype, device=device), method=method)

    b = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
    solve(A, b, method=method).backward(torch.full_like(b, large))
    assert not b.grad.isfinite().any()


def test_transpose_accepts_a_numpy_bool(device):
    A, b = to_sparse(make_double([[1, 2], [0, 4]], device)), make_double([1, 6], device)
    assert solve(A, b, transpose=np.True_).tolist() == [1, 1]


@pytest.mark.parametrize("method", METHODS)
class TestEveryMethod:
    @pytest.mark.parametrize("dtype", FLOAT_DTYPES + COMPLEX_DTYPES, ids=get_test_id)
    def test_matches_the_dense_solve(self, device, method, dtype):
        dense = make_nonsingular(20, torch.complex128 if dtype.is_complex else torch.float64, device, method == "cg")
        A = to_sparse(dense.to(dtype)) if dtype in HALF_DTYPES else make_sparse_with_duplicates(dense.to(dtype))
        tolerance = max(torch.finfo(dtype).eps, 1e-9 if torch.finfo(dtype).bits == 64 else 1e-4)
        for shape, transpose in [((20,), False), ((20, 3), True), ((2, 20, 3), False)]:
            b = torch.randn(shape[::-1], dtype=dense.dtype, device=device).to(dtype).permute(*range(len(shape))[::-1])
            original_b, x = b.clone(), solve(A, b, method=method, transpose=transpose)
            expected = torch.linalg.solve(to_double(A.t().to_dense() if transpose else A.to_dense()), to_double(b))
            assert (x.dtype, x.shape, x.device) == (dtype, b.shape, b.device) and torch.equal(b, original_b)
            assert (to_double(x) - expected).norm() <= tolerance * expected.norm()

    @pytest.mark.parametrize(
        ("matrix_dtype", "b_dtype", "x_dtype"),
        [
            (None, torch.int64, torch.float32),
            (torch.int64, torch.float64, torch.float64),
            (torch.float64, torch.float32, torch.float32),
            (torch.float32, torch.complex128, torch.complex128),
            (torch.complex64, torch.float32, torch.complex64),
        ],
        ids=get_test_id,
    )
    def test_result_has_the_dtype_of_b_unless_promoted(self, device, method, matrix_dtype, b_dtype, x_dtype):
        index = torch.tensor([0, 0, 1], device=device)
        A = SparseTensor(
            row=index, col=index, value=None if matrix_dtype is None else torch.ones_like(index).to(matrix_dtype)
        )
        unit = 1 + 2j if b_dtype.is_complex else 1
        x = solve(A, torch.full((2,), unit, dtype=b_dtype, device=device), method=method)
        torch.testing.assert_close(x, unit * torch.tensor([0.5, 1], dtype=x_dtype, device=device))

    def test_zero_sizes(self, device, method):
        for size, width in [(0, 2), (2, 0)]:
            A = SparseTensor.eye(size, device=device).requires_grad_()
            x = solve(A, torch.ones(size, width, device=device), method=method)
            x.sum().backward()
            assert x.shape == (size, width) and A.storage.value().grad.tolist() == [0] * size

    def test_columns_are_independent_in_scale_and_nan(self, device, method):
        dense = make_nonsingular(20, torch.float32, device, hermitian=True)
        scales = torch.tensor([1e-30, 1, 1e30, 0, torch.nan, torch.inf], device=device)
        b = torch.randn(20, 1, device=device)
        x = solve(to_sparse(dense), b * scales, method=method)
        torch.testing.assert_close(x[:, :3] / scales[:3], torch.linalg.solve(dense, b).expand(20, 3), atol=1e-4, rtol=0)
        assert x[:, 3].eq(0).all() and x[:, 4:].isnan().all()

    def test_default_device_has_no_effect(self, device, method):
        A, b = 2 * SparseTensor.eye(3, device=device), torch.ones(3, device=device)
        with torch.device("meta"):
            x = solve(A, b, method=method)
        assert x.tolist() == [0.5] * 3

    def test_autocast_has_no_effect(self, device, method):
        A, b = to_sparse(make_nonsingular(20, torch.float32, device, hermitian=True)), torch.randn(20, 2, device=device)
        with torch.autocast(device, torch.bfloat16):
            x = solve(A, b, method=method)
        assert torch.equal(x, solve(A, b, method=method))

    def test_singular_system_raises(self, device, method):
        A, b = to_sparse(make_laplacian(30, torch.float64, device)), torch.rand(30, dtype=torch.float64, device=device)
        with pytest.raises(torch.linalg.LinAlgError, match="singular"):
            solve(A, b, method=method, **({} if method == "direct" else {"max_iterations": 200}))

    def test_non_finite_values_raise(self, device, method):
        with pytest.raises(ValueError, match="finite values"):
            solve(to_sparse(make_double([[1, torch.nan], [0, 1]], device)), make_double([1, 1], device), method=method)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A, b: solve(A[:1], b), ValueError, r"square; got shape \(1, 2\)"),
        (lambda A, b: solve_triangular(A[:1], b, upper=True), ValueError, "square"),
        (lambda A, b: factorize(A[:1]), ValueError, "square"),
        (lambda A, b: solve(A, b[:1]), ValueError, r"b must have shape \(2,\) .* got \(1,\)"),
        (lambda A, b: solve(A, [1, 2]), TypeError, "b must be a dense tensor; got list"),
        (lambda A, b: solve(A, b.to("meta")), ValueError, "b is on meta"),
        (lambda A, b: solve(A.to_dense(), b), TypeError, "A must be .* got torch.strided"),
        (lambda A, b: solve(A.set_value(b.repeat(2, 1)), b), ValueError, "one for each entry"),
        (lambda A, b: solve(A, b, method="lu"), ValueError, "direct, cg, bicgstab; got 'lu'"),
        (lambda A, b: solve(A, b, rtol=1e-3), ValueError, "apply only to the methods"),
        (lambda A, b: solve(A, b, method="cg", rtol=0), ValueError, "between 0 and 1; got 0"),
        (lambda A, b: solve(A, b, method="cg", max_iterations=0), ValueError, "at least 1; got 0"),
    ],
)
def test_invalid_arguments_raise(device, call, error, message):
    with pytest.raises(error, match=message):
        call(SparseTensor.eye(2, device=device), torch.ones(2, device=device))


class TestSingularity:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=get_test_id)
    def test_numerically_singular_matrices_raise(self, device, dtype):
        for size in range(3, 60, 4):
            low_rank = torch.randn(size, size - 1).double() @ torch.randn(size - 1, size).double()
            scales = torch.logspace(-8, 8, size, dtype=dtype)
            graph = make_laplacian(size, dtype, "cpu")
            with_tiny_block = torch.block_diag(graph, 1e-20 * torch.eye(200, dtype=dtype))
            for dense in (low_rank.to(dtype), graph, scales[:, None] * graph, graph * scales, with_tiny_block):
                with pytest.raises(SingularMatrixError, match="singular"):
                    factorize(to_sparse(dense.to(device)))

    def test_empty_rows_and_stored_zeros_raise(self, device):
        with pytest.raises(SingularMatrixError, match="rank of 1 out of 2"):
            factorize(to_sparse(make_double([[1, 1], [0, 0]], device)))
        for _ in range(20):  # three rows have entries in only two columns
            dense = torch.rand(8, 8, dtype=torch.float64, device=device)
            dense[:3, 2:] = 0
            with pytest.raises(SingularMatrixError):
                factorize(to_sparse(torch.ones_like(dense)).set_value(dense.flatten()))

    def test_ill_conditioned_and_badly_scaled_matrices_are_solved(self, device):
        steps, scales = torch.arange(10).double(), torch.logspace(-100, 100, 30, dtype=torch.float64)
        hilbert = 1 / (steps[:, None] + steps + 1)
        doubling = torch.eye(100).double() - 2 * torch.diag(torch.ones(99), 1)
        general = torch.randn(30, 30).double()
        shifted = make_laplacian(30, torch.float64, "cpu") + 1e-12 * torch.eye(30)
        for dense in (hilbert, doubling, shifted, torch.diag(scales), scales[:, None] * general, general * scales):
            assert torch.linalg.cond(dense) > 1e12
            for transpose, matrix in ((False, dense), (True, dense.t())):
                b = matrix @ (torch.rand(len(dense)).double() / matrix.abs().amax(0))
                x = solve(to_sparse(dense.to(device)), b.to(device), transpose=transpose).cpu()
                assert ((matrix @ x - b).abs() <= 1e-14 * (matrix.abs() @ x.abs())).all()

    def test_real_matrices_match_scipy_residuals_or_are_singular(self, device, real_data):
        matrices = [read_matrix_market(file) for file in sorted((real_data / "matrix_market").iterdir())]
        square = [A for A in matrices if A.is_quadratic()]
        assert len(square) > 10
        for A in square:
            b, matrix = np.random.default_rng(0).standard_normal((A.size(0), 8)), A.to_scipy("csc") * np.float64(1)
            if A.size(0) < 100 and np.linalg.matrix_rank(matrix.toarray()) < A.size(0):
                with pytest.raises(SingularMatrixError):
                    factorize(A.to(device))
                continue
            solutions = (
                solve(A.to(device), make_double(b, device)).numpy(force=True),
                scipy.sparse.linalg.spsolve(matrix, b),
            )
            residual, scipy_residual = (np.linalg.norm(matrix @ x - b) / np.linalg.norm(b) for x in solutions)
            assert residual <= 3 * scipy_residual + 1e-16


class TestFactorization:
    @pytest.fixture
    def factorizations(self, monkeypatch):
        calls, splu = [], scipy.sparse.linalg.splu
        monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda *args, **kw: calls.append(1) or splu(*args, **kw))
        return calls

    def test_factors_are_reused_by_later_solves_and_gradients(self, device, factorizations):
        A = to_sparse(make_nonsingular(8, torch.float64, device)).requires_grad_()
        b = torch.randn(8, dtype=torch.float64, device=device)
        factors = factorize(A)
        factors.solve(factors.solve(b), transpose=True).sum().backward()
        assert len(factorizations) == 1
        solve(A, b).sum().backward()
        assert len(factorizations) == 2

    def test_changed_values_are_factorized_again(self, device):
        value = torch.nn.Parameter(torch.ones(2, device=device))
        index, b = torch.tensor([1, 0], device=device), torch.ones(2, device=device)
        A = SparseTensor(row=index, col=index, value=value)
        factors = factorize(A)
        value.data[0] = 2
        assert factors.solve(b).tolist() == [1, 0.5]
        A.set_value_(4 * b)
        assert factors.solve(b).tolist() == [0.25, 0.25]
        A.mul_(0)
        with pytest.raises(SingularMatrixError):
            factors.solve(b)

    def test_gradient_uses_the_values_of_its_forward_pass(self, device):
        A, b = SparseTensor.eye(2, device=device), torch.ones(2, device=device, requires_grad=True)
        factors = factorize(A)
        first = factors.solve(b)
        A.set_value_(torch.full((2,), 4.0, device=device))
        (first + factors.solve(b)).sum().backward()
        assert b.grad.tolist() == [1.25, 1.25]

    def test_supports_copying_and_use_after_inference_mode(self, device):
        A, b = (2 * SparseTensor.eye(2, device=device)).requires_grad_(), torch.ones(2, device=device)
        with torch.inference_mode():
            factors = factorize(A)
        for instance in (factors, copy.deepcopy(factors), pickle.loads(pickle.dumps(factors))):
            assert instance.solve(b).tolist() == [0.5, 0.5]
        factors.solve(b).sum().backward()
        assert A.storage.value().grad.tolist() == [-0.25, -0.25]


class TestIterations:
    @pytest.mark.parametrize("method", ITERATIVE)
    def test_reaching_max_iterations_raises(self, device, method):
        with pytest.raises(ConvergenceError, match=r"did not converge: after 3 iterations .* max_iterations"):
            solve(
                to_sparse(make_second_difference(50, torch.float32, device)),
                torch.ones(50, device=device),
                method=method,
                max_iterations=3,
            )

    @pytest.mark.parametrize("method", ITERATIVE)
    def test_convergence_is_tested_on_the_true_residual(self, device, method):
        A, b = to_sparse(make_second_difference(40, torch.float32, device)), torch.rand(40, device=device)
        with pytest.raises(ConvergenceError, match="double precision"):  # only the recurrence's residual reaches rtol
            solve(A, b, method=method, rtol=1e-7)
        assert (A @ solve(A, b, method=method) - b).norm() < 3.5e-4 * b.norm()
        assert (A @ solve(A, b.double(), method=method, rtol=1e-12) - b).norm() < 1e-12 * b.norm()

    @pytest.mark.parametrize("method", ITERATIVE)
    def test_diagonal_system_converges_in_one_iteration(self, device, method):
        diagonal = torch.logspace(0, 6, 50, device=device)
        x = solve(to_sparse(torch.diag(diagonal)), diagonal, method=method, max_iterations=1)
        torch.testing.assert_close(x, torch.ones_like(x))

    def test_bicgstab_supports_one_hot_columns_and_zeros_on_the_diagonal(self, device):
        identity = torch.eye(12, dtype=torch.float64, device=device)
        for dense in (identity - 0.85 * identity.roll(1, 0), make_double([[0, 2, 1], [1, 3, 0], [1, 0, 2]], device)):
            x = solve(to_sparse(dense), identity[: len(dense), : len(dense)], method="bicgstab")
            torch.testing.assert_close(x, dense.inverse())

    @pytest.mark.parametrize("method", ITERATIVE)
    def test_longer_check_interval_synchronises_less_with_identical_results(self, device, method, monkeypatch):
        A, b = (
            to_sparse(make_second_difference(64, torch.float64, device)),
            torch.randn(64, 3, dtype=torch.float64, device=device),
        )
        reads, solutions, read = [], {}, torch.Tensor.__bool__
        monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: reads.append(1) or read(tensor))
        for interval in (1, 8):
            reads.clear()
            monkeypatch.setitem(iterative.ITERATIONS_PER_CHECK, device, interval)
            solutions[interval] = solve(A, b, method=method), len(reads)
        assert torch.equal(solutions[1][0], solutions[8][0]) and solutions[8][1] < solutions[1][1] / 4

    @pytest.mark.parametrize("method", ITERATIVE)
    def test_result_is_independent_of_the_thread_count(self, device, method, set_threads):
        matrix = scipy.sparse.diags([-1.0, 9.0, -1.0], [-1, 0, 1], (70_001, 70_001), dtype=np.float32)
        A, b, solutions = SparseTensor.from_scipy(matrix).to(device), torch.randn(70_001, device=device), []
        for thread_count in (1, 2):
            set_threads(thread_count)
            solutions.append(solve(A, b, method=method))
        assert torch.equal(*solutions)


class TestTriangular:
    @pytest.mark.parametrize("upper", [False, True])
    @pytest.mark.parametrize("unitriangular", [False, True])
    @pytest.mark.parametrize("transpose", [False, True])
    def test_matches_the_dense_solve(self, device, upper, unitriangular, transpose):
        for dtype in (torch.float32, torch.complex128):
            dense, b = make_nonsingular(9, dtype, device), torch.randn(2, 9, 3, dtype=dtype, device=device)
            if unitriangular:
                dense[0, 0] = 0
            x = solve_triangular(
                make_sparse_with_duplicates(dense), b, upper=upper, unitriangular=unitriangular, transpose=transpose
            )
            matrix, side = (dense.t(), not upper) if transpose else (dense, upper)
            torch.testing.assert_close(
                x, torch.linalg.solve_triangular(matrix, b, upper=side, unitriangular=unitriangular)
            )

    def test_error_names_the_row_with_a_zero_diagonal(self, device):
        with pytest.raises(SingularMatrixError, match="zero in row 1"):
            solve_triangular(to_sparse(make_double([[1, 1], [1, 0]], device)), make_double([1, 1], device), upper=True)

    def test_other_triangle_is_not_read(self, device):
        A = to_sparse(make_double([[2, 1], [torch.nan, 1]], device))
        assert solve_triangular(A, make_double([3, 1], device), upper=True).tolist() == [1, 1]


@pytest.fixture
def superlu_threads(monkeypatch):
    """Receives the creating and the freeing thread of each SuperLU object. SciPy leaks it unless they are equal."""
    splu, records = scipy.sparse.linalg.splu, queue.Queue()

    class RecordingSuperLU:
        def __init__(self, *arguments, **options):
            self.solve, self.creator = splu(*arguments, **options).solve, threading.current_thread()

        def __del__(self):
            records.put((self.creator, threading.current_thread()))

    monkeypatch.setattr(scipy.sparse.linalg, "splu", RecordingSuperLU)
    return records


def run_in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_factors_from_an_exited_thread_stay_usable_and_are_freed_by_their_creator(superlu_threads):
    A, b, creators = 2 * SparseTensor.eye(3), torch.ones(3), set()
    for _ in range(5):
        assert run_in_new_thread(factorize, A).solve(b).tolist() == [0.5] * 3
        creator, freeing_thread = superlu_threads.get(timeout=30)
        assert creator is freeing_thread
        creators.add(creator)
    assert len(creators) == 1


def test_factors_from_the_main_thread_are_freed_by_it(superlu_threads):
    holder = [factorize(SparseTensor.eye(3))]
    run_in_new_thread(holder.clear)
    solve(SparseTensor.eye(3), torch.ones(3))
    assert list(superlu_threads.queue) == [(threading.main_thread(),) * 2] * 2


def test_factorization_error_reaches_the_calling_thread():
    with pytest.raises(SingularMatrixError, match="pivot of exactly zero"):
        run_in_new_thread(factorize, to_sparse(torch.ones(2, 2)))


@pytest.mark.measures_memory
def test_solves_in_short_lived_threads_do_not_leak():
    matrix = scipy.sparse.diags([-1.0, -1.0, 5.0, -1.0, -1.0], [-100, -1, 0, 1, 100], (10_000, 10_000))
    A, b = SparseTensor.from_scipy(matrix), torch.ones(10_000, dtype=torch.float64, requires_grad=True)

    def measure_rss_after(solve_count):
        for _ in range(solve_count):
            run_in_new_thread(solve, A, b).sum().backward()  # the autograd graph holds the factors
        return psutil.Process().memory_info().rss

    initial_rss = measure_rss_after(5)
    assert measure_rss_after(25) - initial_rss < 40 << 20  # each leaked factorization takes over 4 MB


def test_superlu_memory_error_gets_a_message(monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr(scipy.sparse.linalg, "splu", raise_memory_error)
    with pytest.raises(MemoryError, match=r"3 entries.*iterative method"):
        factorize(SparseTensor.eye(3))
