"""Copies a system to the host for SciPy, in double precision, and the solution back to its device.

The conversions use one thread: idle torch or BLAS threads spin, which makes a solve up to 5x slower.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnsparse.pattern import Pattern
from gnnsparse.structure.scipy_sparse import to_scipy


def build_host_matrix(pattern: Pattern, value: Tensor | None) -> Any:
    """A SciPy CSR matrix with duplicate entries summed."""
    matrix = to_scipy(pattern, value, "csr", None)
    matrix.data = matrix.data.astype(np.promote_types(matrix.dtype, np.float64), copy=False)
    matrix.sum_duplicates()
    check_finite(bool(np.isfinite(matrix.data).all()))
    return matrix


def check_finite(are_finite: bool) -> None:
    if not are_finite:
        raise ValueError("the matrix of a linear system must have finite values; got NaN or infinity")


def solve_on_host(solve: Callable[[np.ndarray], np.ndarray], b: Tensor) -> Tensor:
    """Call ``solve`` with a copy of the finite columns of ``b``. The other columns of the result are NaN."""
    b_array = b.numpy(force=True)
    is_finite = np.isfinite(b_array).all(0)
    columns = np.array(
        b_array if is_finite.all() else b_array[:, is_finite], np.promote_types(b_array.dtype, np.float64), order="F"
    )
    with np.errstate(all="ignore"):
        solution = solve(columns) if columns.size else columns
        x = np.full(b_array.shape, np.nan, b_array.dtype)
        x[:, slice(None) if is_finite.all() else is_finite] = solution
    return torch.from_numpy(x).to(b.device)
