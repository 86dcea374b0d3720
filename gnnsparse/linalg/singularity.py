"""Distinguishes singular matrices from those that are only ill-conditioned or badly scaled.

SuperLU reports only a pivot of exactly zero, which rounding makes rare. The usual condition number would reject
``diag(1, 1e-20)``, so the test here is whether changing each value in its last digit could make the matrix singular.
"""

from typing import Any

import numpy as np

from gnnsparse.linalg.errors import SingularMatrixError

# Elimination accumulates rounding errors, so a singular matrix's estimate can be this factor below 1 / epsilon.
ELIMINATION_ROUNDINGS = 8
# The estimate is a lower bound. It is accepted once it has converged, or if it is below this fraction of the limit.
SAFE_FRACTION = 1e-4
MAX_ITERATIONS = 3
# The factors of a singular matrix are those of a nearby nonsingular one, and leave a relative residual of about 1.
MAX_MISMATCH = 0.25


def check_structural_singularity(matrix: Any) -> None:
    """Raise if the pattern alone makes ``matrix`` singular, which SuperLU does not always report cleanly."""
    from scipy.sparse.csgraph import structural_rank

    if not matrix.diagonal().all() and (rank := structural_rank(matrix)) < matrix.shape[0]:
        raise SingularMatrixError(
            f"the matrix is singular: whatever its values, its entries allow a rank of {rank:,} out of "
            f"{matrix.shape[0]:,}, as when a row or column is empty"
        )


def check_numerical_singularity(matrix: Any, magnitudes: Any, lu: Any, precision: type[np.floating]) -> None:
    """Estimates the spectral radius of ``|A⁻¹| |A|``, which no scaling of rows or columns changes.

    Inverse iteration finds the vectors ``u`` and ``v`` that ``A`` shrinks most from the left and from the right. The
    estimate is the cancellation between them, ``|u|ᵀ |A| |v| / uᴴ A v``. ``matrix`` must be row-equilibrated.
    """
    limit = 1 / max(float(np.finfo(precision).eps), ELIMINATION_ROUNDINGS * float(np.finfo(np.float64).eps))
    with np.errstate(all="ignore"):
        u = np.ones(matrix.shape[0])
        v = np.random.default_rng(0).standard_normal(u.shape) / (magnitudes.T @ u)
        weights, previous_condition = magnitudes @ abs(v), 0.0
        for _ in range(MAX_ITERATIONS):
            u = lu.solve(_compute_signs(v) * (magnitudes.T @ abs(u)), trans="H")
            u /= abs(u).max()
            target = _compute_signs(u) * weights
            v = lu.solve(target)
            product = (abs(u) * weights).sum()  # uᴴ A v, as a sum of positive terms
            mismatch = abs((u.conj() * (matrix @ v - target)).sum()) / product
            weights = magnitudes @ abs(v)
            condition = (abs(u) * weights).sum() / product
            if not (condition < limit and mismatch < MAX_MISMATCH):
                hint = "; if its values are exact, convert them to double precision" if precision is np.float32 else ""
                raise SingularMatrixError(
                    f"the matrix is numerically singular: however it is scaled, its condition number is above "
                    f"{limit:.0e}, the limit for {precision.__name__} values{hint}"
                )
            if condition < max(SAFE_FRACTION * limit, 2 * previous_condition):
                return
            weights, previous_condition = weights / weights.max(), condition


def _compute_signs(vector: np.ndarray) -> np.ndarray:
    magnitudes = abs(vector)
    return np.divide(vector, magnitudes, out=np.ones_like(vector), where=magnitudes >= np.finfo(np.float64).tiny)
