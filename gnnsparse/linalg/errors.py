"""The errors of a solve. Both are subclasses of torch's LinAlgError."""

from torch.linalg import LinAlgError


class SingularMatrixError(LinAlgError):
    """The matrix is singular, or within the rounding error of its values from a singular matrix."""


class ConvergenceError(LinAlgError):
    """The residual did not reach the tolerance."""
