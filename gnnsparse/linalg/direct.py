"""Solves with SciPy's SuperLU, on the host and in double precision."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnsparse.linalg.errors import ConvergenceError, SingularMatrixError
from gnnsparse.linalg.host import build_host_matrix, solve_on_host
from gnnsparse.linalg.singularity import check_numerical_singularity, check_structural_singularity
from gnnsparse.linalg.superlu import SuperLU
from gnnsparse.pattern import Pattern

UNDERFLOW_THRESHOLD = float(np.finfo(np.float64).tiny / np.finfo(np.float64).eps)
# A solution is refined while its backward error exceeds TARGET_ERROR, and rejected if it exceeds MAX_ERROR.
# Stable factors of 17,000 unknowns leave up to 4e-14, as in SciPy, and a refinement doubles the time of a solve.
TARGET_ERROR, MAX_ERROR = 1e-13, 1e-11
MAX_REFINEMENTS = 5
# Smaller than SuperLU's defaults: up to 1.5x faster on 2D grids, and equally fast on 3D grids.
SUPERNODE_OPTIONS = {"relax": 1, "panel_size": 4}
# Minimum degree ordering is quadratic in a row's length. COLAMD skips rows longer than this factor times sqrt(N).
DENSE_ROW_FACTOR = 10


class DirectSolver:
    """Caches the factors of the most recent values."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self._cached: tuple[np.ndarray | None, Factors] | None = None

    def solve(self, value: Tensor | None, b: Tensor, transpose: bool) -> Tensor:
        cached, value_array = self._cached, None if value is None else value.numpy(force=True)
        # The values are compared, since a version counter would miss writes through .data or NumPy.
        if cached is None or not _are_equal(cached[0], value_array):
            is_single = value is not None and value.dtype in (torch.float32, torch.complex64)
            factors = Factors(build_host_matrix(self.pattern, value), np.float32 if is_single else np.float64)
            cached = self._cached = None if value_array is None else value_array.copy(), factors
        return solve_on_host(partial(cached[1].solve, transpose=transpose), b)


def _are_equal(cached: np.ndarray | None, value: np.ndarray | None) -> bool:
    if cached is None or value is None:
        return cached is value
    return cached.dtype == value.dtype and np.array_equal(cached, value)


class Factors:
    """The LU factors of a CSR ``matrix``, which is scaled in place. ``precision`` is its values' original dtype."""

    def __init__(self, matrix: Any, precision: type[np.floating]) -> None:
        check_structural_singularity(matrix)
        magnitudes = abs(matrix)
        options = _select_pivoting_options(matrix, magnitudes)
        # Pivots are chosen by magnitude, so the rows are equilibrated. Scaling by powers of two is exact.
        exponents = np.frexp(_sum_rows(magnitudes))[1]
        self._row_scale = np.ldexp(1.0, -exponents.clip(min=-1000))[:, None]
        matrix.data *= self._row_scale[:, 0].repeat(np.diff(matrix.indptr))
        try:
            self._lu = SuperLU(matrix.tocsc(), **SUPERNODE_OPTIONS, **options)
        except MemoryError:
            raise MemoryError(
                f"SuperLU could not factorize a matrix of {matrix.nnz:,} entries: its factors need too much memory, "
                "or it has more than the 71 million that SuperLU supports; use an iterative method"
            ) from None
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            raise SingularMatrixError("the matrix is singular: its factorization has a pivot of exactly zero") from None
        magnitudes.data = abs(matrix.data)
        check_numerical_singularity(matrix, magnitudes, self._lu, precision)
        self._operators = (matrix, magnitudes), (matrix.T, magnitudes.T)

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        if transpose:
            return self._solve_with_refinement(b, transpose) * self._row_scale
        return self._solve_with_refinement(b * self._row_scale, transpose)

    def _solve_with_refinement(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        matrix, magnitudes = self._operators[transpose]
        substitute = partial(self._lu.solve, trans="T" if transpose else "N")
        x, previous_error = substitute(b), np.inf
        for remaining in range(MAX_REFINEMENTS, -1, -1):
            residual = b - matrix @ x
            error = _compute_max_ratio(residual, magnitudes @ abs(x) + abs(b))
            if not (remaining and TARGET_ERROR < error <= previous_error / 2):
                break
            x, previous_error = x + substitute(residual), error
        # Where x and b should be zero, any rounding is a large componentwise error, so the final test uses max |x|.
        # NaN passes this test: the caller reports it as an overflow.
        if error > MAX_ERROR:
            error = _compute_max_ratio(residual, _sum_rows(magnitudes)[:, None] * abs(x).max(0) + abs(b))
        if error > MAX_ERROR:
            raise ConvergenceError(
                f"the factorization is unstable: refinement did not converge, and left a backward error of {error:.1e}"
            )
        return x


def _compute_max_ratio(residual: np.ndarray, scale: np.ndarray) -> float:
    return float((abs(residual) / (scale + UNDERFLOW_THRESHOLD)).max())


def _sum_rows(matrix: Any) -> np.ndarray:
    return matrix @ np.ones(matrix.shape[1])


def _select_pivoting_options(matrix: Any, magnitudes: Any) -> dict[str, Any]:
    """A dominant diagonal, as in Laplacians and PageRank, needs no pivoting, which allows an order with less fill."""
    limit = magnitudes.diagonal() * (2 + 1e-5)  # with a tolerance for a diagonal that was summed in fp32
    if (_sum_rows(magnitudes) > limit).any() and (_sum_rows(magnitudes.T) > limit).any():
        return {}
    max_length = max(np.diff(matrix.indptr).max(), np.bincount(matrix.indices).max())
    order = "COLAMD" if max_length > DENSE_ROW_FACTOR * matrix.shape[0] ** 0.5 else "MMD_AT_PLUS_A"
    return {"permc_spec": order, "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
