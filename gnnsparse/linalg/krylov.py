"""Conjugate gradients and BiCGSTAB with a Jacobi preconditioner, on all columns at once.

Each method updates ``x`` and ``residual`` in place. After each iteration it yields a mask of the active columns, whose
squared residual norm exceeds ``threshold``. The other columns get a step size of zero, so extra iterations do not
change them, and neither method synchronises with the device.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gnnsparse.ops.segments import build_segment_pattern
from gnnsparse.ops.spmm import spmm
from gnnsparse.pattern import Pattern
from gnnsparse.structure.diagonal import get_diagonal


class System:
    """A matrix, and the operations on blocks of shape ``(N, K)`` that the methods use."""

    def __init__(self, pattern: Pattern, value: Tensor | None, dtype: torch.dtype) -> None:
        self.pattern, self.value = pattern, value
        diagonal = get_diagonal(pattern, value).to(dtype)
        self.preconditioner = diagonal.masked_fill(diagonal == 0, 1).reciprocal_().unsqueeze(1)
        self.generator = torch.Generator(pattern.device).manual_seed(0)
        self._zero = diagonal.new_zeros(())
        # The result of torch.sum on the CPU depends on the thread count, whereas SpMM's does not.
        self._single_segment = None if diagonal.is_cuda else pattern.get_cached("all rows", self._build_single_segment)

    def _build_single_segment(self) -> Pattern:
        row_count = self.pattern.row_count
        return build_segment_pattern(torch.tensor([0, row_count], device=self.pattern.device), row_count)

    def multiply(self, x: Tensor) -> Tensor:
        return spmm(self.pattern, self.value, x)

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """The inner product of each pair of columns, with shape ``(1, K)``."""
        terms = left.conj() * right
        return terms.sum(0, keepdim=True) if self._single_segment is None else spmm(self._single_segment, None, terms)

    def compute_squared_norm(self, x: Tensor) -> Tensor:
        return self.dot(x, x).real

    def divide_active(self, numerator: Tensor, denominator: Tensor, active: Tensor) -> Tensor:
        return torch.where(active, numerator / denominator, self._zero)


def iterate_cg(system: System, x: Tensor, residual: Tensor, threshold: Tensor) -> Iterator[Tensor]:
    active = system.compute_squared_norm(residual) > threshold
    direction = system.preconditioner * residual
    rho = system.dot(residual, direction)
    while True:
        image = system.multiply(direction)
        step = system.divide_active(rho, system.dot(direction, image), active)
        x.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        active &= system.compute_squared_norm(residual) > threshold
        yield active
        preconditioned = torch.mul(system.preconditioner, residual, out=image)
        rho, previous_rho = system.dot(residual, preconditioned), rho
        torch.addcmul(preconditioned, direction, system.divide_active(rho, previous_rho, active), out=direction)


def iterate_bicgstab(system: System, x: Tensor, residual: Tensor, threshold: Tensor) -> Iterator[Tensor]:
    active = system.compute_squared_norm(residual) > threshold
    # The usual choice, the initial residual, breaks down on a one-hot right-hand side in a directed graph.
    shadow = torch.randn(x.size(0), 1, dtype=x.dtype, device=x.device, generator=system.generator)
    direction, preconditioned = residual.clone(), torch.empty_like(x)
    rho = system.dot(shadow, residual)
    while True:
        image = system.multiply(torch.mul(system.preconditioner, direction, out=preconditioned))
        step = system.divide_active(rho, system.dot(shadow, image), active)
        x.addcmul_(preconditioned, step)
        residual.addcmul_(image, step, value=-1)

        residual_image = system.multiply(torch.mul(system.preconditioner, residual, out=preconditioned))
        image_squared_norm = system.compute_squared_norm(residual_image)
        active &= image_squared_norm > 0  # the first half-step may have been exact
        omega = system.divide_active(system.dot(residual_image, residual), image_squared_norm, active)
        x.addcmul_(preconditioned, omega)
        residual.addcmul_(residual_image, omega, value=-1)
        active &= (system.compute_squared_norm(residual) > threshold) & (omega != 0)
        yield active
        rho, previous_rho = system.dot(shadow, residual), rho
        direction.addcmul_(image, omega, value=-1)
        torch.addcmul(
            residual, direction, system.divide_active(rho * step, previous_rho * omega, active), out=direction
        )


METHODS: dict[str, Callable[[System, Tensor, Tensor, Tensor], Iterator[Tensor]]] = {
    "cg": iterate_cg,
    "bicgstab": iterate_bicgstab,
}
