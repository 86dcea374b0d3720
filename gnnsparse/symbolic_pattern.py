"""Patterns during tracing, which are known only by their index tensors, and their form as operator arguments."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gnnsparse.pattern import Pattern

CSR, LOOPS = "csr", "+loops"


class SymbolicPattern:
    """A pattern whose index tensors get their data only when the traced graph runs.

    ``layout`` is "csr" for ``indices = [rowptr, col]``, or a flow for ``[edge_index]``. The suffix "+loops" adds the
    missing self-loops. Their number depends on the data, so ``nnz`` then includes one per row, and values are padded.
    """

    fast_paths = ()

    def __init__(self, layout: str, indices: list[Tensor], row_count: int, column_count: int) -> None:
        self.layout, self.indices, self.row_count, self.column_count = layout, indices, row_count, column_count
        self.nnz = indices[-1].size(-1) + (row_count if layout.endswith(LOOPS) else 0)
        self.device = indices[-1].device

    def with_self_loops(self) -> "SymbolicPattern":
        return SymbolicPattern(self.layout + LOOPS, self.indices, self.row_count, self.column_count)


AnyPattern = Pattern | SymbolicPattern
type FlatPatterns = tuple[str, list[Tensor], list[int]]


def to_symbolic(pattern: AnyPattern) -> SymbolicPattern:
    if isinstance(pattern, SymbolicPattern):
        return pattern
    return SymbolicPattern(CSR, [pattern.rowptr, pattern.col], pattern.row_count, pattern.column_count)


def flatten_patterns(*patterns: AnyPattern) -> FlatPatterns:
    """The patterns as the operator arguments that ``operators.PATTERN_SCHEMA`` declares."""
    symbolic_patterns = [to_symbolic(pattern) for pattern in patterns]
    sizes = [size for pattern in symbolic_patterns for size in (pattern.row_count, pattern.column_count)]
    if torch.jit.is_tracing():  # The tracer of torch 2.11 would record a kernel's result as a constant.
        raise RuntimeError("gnnsparse does not support torch.jit.trace; use torch.export or torch.compile")
    layouts = " ".join([pattern.layout for pattern in symbolic_patterns])
    return layouts, [tensor for pattern in symbolic_patterns for tensor in pattern.indices], sizes


def unflatten_patterns(layouts: str, indices: Iterator[Tensor], sizes: Sequence[int]) -> list[SymbolicPattern]:
    """The inverse of ``flatten_patterns``. Any further tensors remain in the iterator ``indices``."""
    return [
        SymbolicPattern(
            layout, [next(indices) for _ in range(2 if layout.startswith(CSR) else 1)], row_count, column_count
        )
        for layout, row_count, column_count in zip(layouts.split(), sizes[::2], sizes[1::2], strict=True)
    ]
