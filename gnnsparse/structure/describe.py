"""Formats a matrix as text."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import get_sizes

ENTRIES_PER_END = 4  # a long matrix shows this many entries at its start and at its end
INDENT = " " * len("SparseTensor(")


def compute_density(pattern: Pattern) -> float:
    return pattern.nnz / max(pattern.row_count * pattern.column_count, 1)


def format_matrix(
    pattern: Pattern, source: Tensor | None, requires_grad: bool, read_values: Callable[[Tensor], Tensor | None]
) -> str:
    """``source`` has the values' dtype and trailing shape. ``read_values`` is called with the entry ids to show."""
    nnz, percentage = pattern.nnz, 100 * compute_density(pattern)
    fields = [f"size={tuple(get_sizes(pattern, source))}", f"nnz={nnz}", f"density={percentage:.3g}%"]
    fields += ["no values" if source is None else f"dtype={source.dtype}", f"device='{pattern.device}'"]
    if requires_grad:
        fields.append("requires_grad=True")
    if torch.compiler.is_compiling():
        return f"SparseTensor({', '.join(fields)})"

    is_truncated = nnz > 3 * ENTRIES_PER_END
    entry_ids = pattern.rowptr.new_tensor(
        [*range(ENTRIES_PER_END), *range(nnz - ENTRIES_PER_END, nnz)] if is_truncated else list(range(nnz))
    )
    arrays = {"row": torch.searchsorted(pattern.rowptr, entry_ids, right=True) - 1, "col": pattern.col[entry_ids]}
    if source is not None and source.dim() == 1:
        with torch.no_grad(), suppress(ValueError):  # a matrix whose values were resized must still print
            if (value := read_values(entry_ids)) is not None:
                arrays["value"] = value
    lines = [", ".join(fields)]
    for name, array in arrays.items():
        items = [str(item) if isinstance(item, int) else f"{item:.4g}" for item in array.tolist()]
        if is_truncated:
            items.insert(ENTRIES_PER_END, "...")
        lines.append(f"{INDENT}{name}=[{', '.join(items)}]")
    return "SparseTensor(" + ",\n".join(lines) + ")"
