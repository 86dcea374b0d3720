"""Linear systems: the public solves, their checks and their dtype rule."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.kernels.tracing import disable_tracing, is_traced
from gnnsparse.linalg.adjoint import Solver, solve_with_autograd
from gnnsparse.linalg.direct import DirectSolver
from gnnsparse.linalg.iterative import IterativeSolver
from gnnsparse.linalg.krylov import METHODS
from gnnsparse.linalg.triangular import TriangularSolver, extract_triangle
from gnnsparse.ops.operands import cast, check_operand, check_value, get_result_dtype
from gnnsparse.structure.arguments import Matrix
from gnnsparse.structure.batches import Batch, is_batched
from gnnsparse.structure.cat import have_same_entries
from gnnsparse.tensor import SparseTensor, as_sparse


def _require_eager[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make ``function`` one graph break for torch.compile, and an error under other tracers."""
    eager = disable_tracing(function)

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_traced() and not is_dynamo_compiling():
            raise RuntimeError("a sparse solve depends on its operands' values, so it cannot be traced or exported")
        return eager(*args, **kwargs)

    return wrapper


@_require_eager
def solve(
    A: SparseTensor | Tensor,
    b: Tensor,
    *,
    method: str = "direct",
    transpose: bool = False,
    rtol: float | None = None,
    max_iterations: int | None = None,
) -> Tensor:
    """Solve ``A @ x = b``, with gradients to ``b`` and to the values of ``A``.

    Args:
        A: A real or complex sparse matrix of shape ``(N, N)``. A torch sparse tensor may have batch dimensions.
        b: The right-hand sides, of shape ``(N,)`` or ``(..., N, K)``.
        method: "direct" factorizes on the host. "cg", for a Hermitian positive definite matrix, and "bicgstab"
            iterate on the operands' device.
        transpose: Solve ``A.t() @ x = b`` instead.
        rtol: For an iterative method, the limit for each column's ``|b - A x| / |b|``. The default is 1e-5, or 1e-10
            in double precision, and is relaxed if rounding prevents it. An explicit value is strict.
        max_iterations: For an iterative method. The default is 10,000.

    Returns:
        ``x``, with the shape and device of ``b``. It has the dtype of ``b``, promoted if that is an integer type, or
        if it is real and ``A`` is complex.

    Raises:
        SingularMatrixError: ``A`` is singular or numerically singular, or ``x`` overflows its dtype.
        ConvergenceError: The residual does not reach the tolerance.

    >>> A = SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 4.0]]))
    >>> solve(A, torch.tensor([5.0, 8.0]))
    tensor([1., 2.])
    """
    if method not in ("direct", *METHODS):
        raise ValueError(f"method must be one of direct, {', '.join(METHODS)}; got {method!r}")
    if method == "direct" and (rtol is not None or max_iterations is not None):
        raise ValueError(
            f"rtol and max_iterations apply only to the methods {' and '.join(METHODS)}; got method='direct'"
        )

    def solve_matrix(matrix: Matrix, b: Tensor) -> Tensor:
        pattern, value = matrix
        solver = DirectSolver(pattern) if method == "direct" else IterativeSolver(pattern, method, rtol, max_iterations)
        return _solve(solver, value, b, transpose)

    return _solve_batch(solve_matrix, A, b)


@_require_eager
def solve_triangular(
    A: SparseTensor | Tensor, b: Tensor, *, upper: bool, unitriangular: bool = False, transpose: bool = False
) -> Tensor:
    """Solve with one triangle of ``A``, by substitution on the host. The other triangle is not read.

    Args:
        A: A sparse matrix of shape ``(N, N)``. A torch sparse tensor may have batch dimensions.
        b: The right-hand sides, of shape ``(N,)`` or ``(..., N, K)``.
        upper: Use the upper triangle of ``A``, not the lower. It is selected before ``transpose`` applies.
        unitriangular: Treat the diagonal as ones.
        transpose: Solve with the transpose of the triangle.

    Returns:
        ``x``, with the shape and device of ``b``, and the dtype rule of :func:`solve`.

    Raises:
        SingularMatrixError: The diagonal has a zero, or ``x`` overflows its dtype.

    >>> A = SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [7.0, 4.0]]))
    >>> solve_triangular(A, torch.tensor([5.0, 8.0]), upper=True)
    tensor([1., 2.])
    """

    def solve_matrix(matrix: Matrix, b: Tensor) -> Tensor:
        pattern, value = extract_triangle(*matrix, upper, unitriangular)
        return _solve(TriangularSolver(pattern, upper), value, b, transpose)

    return _solve_batch(solve_matrix, A, b)


class Factorization:
    """The LU factors of a matrix, as :func:`factorize` returns them. A solve factorizes again if ``A`` has changed.

    Args:
        A: A sparse matrix of shape ``(N, N)``, which is stored by reference.
    """

    @_require_eager
    def __init__(self, A: SparseTensor | Tensor) -> None:
        self._matrix = A
        pattern, _ = _validate_square_matrix(A)
        self._solver = DirectSolver(pattern)
        self.solve(
            torch.empty(pattern.row_count, 0, device=pattern.device)
        )  # factorizes now, and so raises if singular

    @_require_eager
    def solve(self, b: Tensor, *, transpose: bool = False) -> Tensor:
        """Solve ``A @ x = b`` with the cached factors.

        Args:
            b: The right-hand sides, of shape ``(N,)`` or ``(..., N, K)``.
            transpose: Solve ``A.t() @ x = b`` instead.

        Returns:
            ``x``, with the shape and device of ``b``, and the dtype rule of :func:`solve`.
        """
        pattern, value = _validate_square_matrix(self._matrix)
        if not have_same_entries(pattern, self._solver.pattern):
            self._solver = DirectSolver(pattern)
        return _solve(self._solver, value, b, transpose)

    def __reduce__(self) -> tuple[Any, ...]:
        return Factorization, (self._matrix,)  # SuperLU's factors cannot be pickled


def factorize(A: SparseTensor | Tensor) -> Factorization:
    """Compute an LU factorization on the host, for repeated solves and their gradients.

    Args:
        A: A sparse matrix of shape ``(N, N)``, without batch dimensions.

    Returns:
        A :class:`Factorization`, whose ``solve`` reuses the factors until the values of ``A`` change.

    Raises:
        SingularMatrixError: ``A`` is singular or numerically singular.

    >>> factors = factorize(SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 4.0]])))
    >>> factors.solve(torch.tensor([5.0, 8.0])), factors.solve(torch.tensor([1.0, 6.0]), transpose=True)
    (tensor([1., 2.]), tensor([1., 1.]))
    """
    return Factorization(A)


def _validate_square_matrix(A: SparseTensor | Tensor) -> Matrix:
    pattern, value = as_sparse("A", A).storage.matrix()
    if pattern.row_count != pattern.column_count:
        raise ValueError(
            f"the matrix of a linear system must be square; got shape {(pattern.row_count, pattern.column_count)}"
        )
    if value is not None:
        check_value(value, pattern, "the value of A")
    return pattern, value


def _solve_batch(solve_matrix: Callable[[Matrix, Tensor], Tensor], A: SparseTensor | Tensor, b: Tensor) -> Tensor:
    """Solve a batch one matrix at a time, so that the tolerance and the errors apply to each matrix."""
    if not is_batched(A):
        return solve_matrix(_validate_square_matrix(A), b)
    batch = Batch.from_tensor(A)

    def solve_members(stacked: Tensor) -> Tensor:
        members = [_validate_square_matrix(SparseTensor._of(*member)) for member in batch.split_members()]
        if not members:
            return stacked.clone()
        return torch.cat(list(map(solve_matrix, members, stacked.tensor_split(len(members), dim=-2))), dim=-2)

    return batch.apply(solve_members, b)


def _solve(solver: Solver, value: Tensor | None, b: Tensor, transpose: bool) -> Tensor:
    size = solver.pattern.row_count
    check_operand("b", b, solver.pattern)
    if b.dim() == 0 or b.size(-2 if b.dim() > 1 else 0) != size:
        raise ValueError(
            f"for a matrix of shape {(size, size)}, b must have shape ({size},) or (..., {size}, columns); "
            f"got {tuple(b.shape)}"
        )
    dtype = get_result_dtype(
        get_result_dtype(b.dtype, None if value is None else value.dtype), torch.get_default_dtype()
    )
    compute_dtype = torch.promote_types(dtype, torch.float32)
    if value is not None:
        compute_dtype = torch.promote_types(compute_dtype, value.dtype)
        value = value.float() if value.dtype in HALF_TYPES else value

    row_major = cast(b, compute_dtype).unsqueeze(1) if b.dim() == 1 else cast(b, compute_dtype).movedim(-2, 0)
    columns = row_major.flatten(1)
    solve_columns = partial(solve_with_autograd, solver, value, transpose=bool(transpose), result_dtype=dtype)
    if compute_dtype.is_complex and (value is None or not value.is_complex()):  # real factors serve both parts
        parts = solve_columns(torch.cat([columns.real, columns.imag], dim=1))
        x = torch.complex(*parts.tensor_split(2, dim=1))
    else:
        x = solve_columns(columns)
    x = x.squeeze(1) if b.dim() == 1 else x.unflatten(1, row_major.shape[1:]).movedim(0, -2).contiguous()
    return cast(x, dtype)
