"""Element-wise functions that map 0 to 0, and so preserve sparsity."""

from collections.abc import Callable

import torch
from torch import Tensor

from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, get_values_or_ones
from gnnsparse.structure.coalesce import sum_duplicates

# These commute with sums, so duplicate entries need not be merged.
ADDITIVE = frozenset({torch.neg, torch.conj, torch.real, torch.imag})


def apply_entrywise(pattern: Pattern, value: Tensor | None, function: Callable[[Tensor], Tensor]) -> Matrix:
    """Equals ``function`` of the dense matrix: duplicates are summed first, and a missing value counts as 1."""
    dtype = torch.get_default_dtype() if value is None else value.dtype
    if function not in ADDITIVE:
        pattern, value = sum_duplicates(pattern, value)
    return pattern, function(get_values_or_ones(pattern, value, dtype)).resolve_conj()
