"""Solves with one triangle of a matrix, by SciPy's substitution on the host."""

from functools import partial

import numpy as np
from torch import Tensor

from gnnsparse.linalg.errors import SingularMatrixError
from gnnsparse.linalg.host import build_host_matrix, solve_on_host
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix
from gnnsparse.structure.diagonal import set_diagonal
from gnnsparse.structure.select import filter_entries, get_diagonal_offsets


def extract_triangle(pattern: Pattern, value: Tensor | None, upper: bool, unit_diagonal: bool) -> Matrix:
    """The upper or lower triangle. The values that it excludes get a zero gradient."""

    def build() -> tuple[Pattern, Tensor]:
        offsets = get_diagonal_offsets(pattern)
        return filter_entries(pattern, offsets >= 0 if upper else offsets <= 0)

    triangle, entry_ids = pattern.get_cached(("triangle", upper), build)
    value = None if value is None else value.index_select(0, entry_ids)
    return set_diagonal(triangle, value, None, 0) if unit_diagonal else (triangle, value)


class TriangularSolver:
    def __init__(self, pattern: Pattern, upper: bool) -> None:
        self.pattern, self.upper = pattern, upper

    def solve(self, value: Tensor | None, b: Tensor, transpose: bool) -> Tensor:
        from scipy.sparse.linalg import spsolve_triangular

        matrix = build_host_matrix(self.pattern, value)
        if len(zero_rows := np.flatnonzero(matrix.diagonal() == 0)):
            raise SingularMatrixError(f"the triangular matrix is singular: its diagonal is zero in row {zero_rows[0]}")
        matrix, lower = (matrix.T, self.upper) if transpose else (matrix, not self.upper)
        return solve_on_host(partial(spsolve_triangular, matrix, lower=lower, overwrite_A=True, overwrite_b=True), b)
