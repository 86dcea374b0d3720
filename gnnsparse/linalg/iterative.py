"""Runs a Krylov method on the operands' device until the true residual is small."""

from numbers import Real

import torch
from torch import Tensor

from gnnsparse.linalg.errors import ConvergenceError
from gnnsparse.linalg.host import check_finite
from gnnsparse.linalg.krylov import METHODS, System
from gnnsparse.ops.operands import cast
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import validate_integer

DEFAULT_RTOL = {torch.float32: 1e-5, torch.float64: 1e-10}
DEFAULT_MAX_ITERATIONS = 10_000
# On a GPU, each convergence check is a synchronisation.
ITERATIONS_PER_CHECK = {"cpu": 1, "cuda": 8}
# The recurrence's residual drifts from the true residual, so it must reach this fraction of the tolerance.
RECURRENCE_TOLERANCE_FRACTION = 0.5


class IterativeSolver:
    def __init__(self, pattern: Pattern, method: str, rtol: float | None, max_iterations: int | None) -> None:
        if rtol is not None and not (isinstance(rtol, Real) and 0 < rtol < 1):
            raise ValueError(f"rtol must be a number between 0 and 1; got {rtol!r}")
        if max_iterations is not None and validate_integer("max_iterations", max_iterations) < 1:
            raise ValueError(f"max_iterations must be at least 1; got {max_iterations}")
        self.pattern, self.method, self.rtol = pattern, method, rtol
        self.max_iterations = max_iterations or DEFAULT_MAX_ITERATIONS

    def solve(self, value: Tensor | None, b: Tensor, transpose: bool) -> Tensor:
        if b.size(1) == 0:
            return torch.empty_like(b)
        pattern = self.pattern
        if value is not None:
            value = cast(value.index_select(0, pattern.get_csc_order()) if transpose else value, b.dtype)
        system = System(pattern.transposed() if transpose else pattern, value, b.dtype)
        # Squared norms of a small gradient would underflow, so each column is scaled to 1.
        scale = b.abs().amax(0, keepdim=True).clamp(min=torch.finfo(b.dtype).tiny)
        is_nonfinite = ~scale.isfinite()
        x = self._solve_with_restarts(system, (b / scale).masked_fill_(is_nonfinite, 0))
        return x.mul_(scale.masked_fill_(is_nonfinite, torch.nan))

    def _solve_with_restarts(self, system: System, b: Tensor) -> Tensor:
        """Restart the method from the true residual as long as each restart halves it."""
        rtol = self.rtol or DEFAULT_RTOL[b.dtype.to_real()]
        b_squared_norm = system.compute_squared_norm(b)
        b_squared_norm = b_squared_norm.masked_fill(b_squared_norm == 0, 1)
        x, residual, error = torch.zeros_like(b), b.clone(), torch.ones_like(b_squared_norm)
        threshold, iteration_count = b_squared_norm * (RECURRENCE_TOLERANCE_FRACTION * rtol) ** 2, 0
        while True:
            correction = torch.zeros_like(b)
            iteration_count += self._iterate(
                system, correction, residual, threshold, self.max_iterations - iteration_count
            )
            candidate = correction.add_(x)
            residual = b - system.multiply(candidate)
            previous_error, candidate_error = error, (system.compute_squared_norm(residual) / b_squared_norm).sqrt()
            x = torch.where(candidate_error < previous_error, candidate, x)
            error = torch.fmin(candidate_error, previous_error)
            if (max_error := float(error.max())) <= rtol:
                return x
            should_restart = (error > rtol) & (error < previous_error / 2)
            if iteration_count >= self.max_iterations or not should_restart.any():
                break
            residual.masked_fill_(~should_restart, 0)

        has_stalled = iteration_count < self.max_iterations
        if has_stalled and self.rtol is None and max_error <= torch.finfo(b.dtype).eps ** 0.5:
            return x
        if system.value is not None:
            check_finite(bool(system.value.isfinite().all()))
        raise ConvergenceError(
            f"{self.method} did not converge: after {iteration_count:,} iterations the relative residual is "
            f"{max_error:.1e}, above rtol={rtol:g}. {self._format_advice(has_stalled, b.dtype)}"
        )

    def _iterate(self, system: System, x: Tensor, residual: Tensor, threshold: Tensor, iteration_limit: int) -> int:
        """Iterate until all columns converge or ``iteration_limit`` is reached, and return the iteration count."""
        interval = ITERATIONS_PER_CHECK[x.device.type]
        for iteration, active in enumerate(METHODS[self.method](system, x, residual, threshold), start=1):
            if iteration == iteration_limit or (iteration % interval == 0 and not active.any()):
                break
        return iteration

    def _format_advice(self, has_stalled: bool, dtype: torch.dtype) -> str:
        cause = "singular or not Hermitian positive definite" if self.method == "cg" else "singular"
        remedy = "a larger max_iterations"
        if has_stalled:
            remedy = "a larger rtol" if dtype.to_real() is torch.float64 else "double precision"
        return f"The matrix may be {cause}. Try {remedy}, or method='direct'"
