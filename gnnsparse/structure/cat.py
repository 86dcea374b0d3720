"""Concatenates matrices vertically, horizontally, diagonally or along a dimension of their values."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.segments import get_entry_rows
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import (
    Matrix,
    check_same_device,
    check_sizes,
    concatenate_values,
    get_sizes,
    validate_dim,
)
from gnnsparse.structure.build import build_pattern

# Above this count, one launch for each part costs more than materializing an offset for each element.
MAX_PARTS_SHIFTED_SEPARATELY = 8


@disable_tracing
def cat(matrices: Sequence[Matrix], dim: int | Sequence[int]) -> Matrix:
    if not matrices:
        raise ValueError("cat needs at least one matrix")
    patterns = [pattern for pattern, _ in matrices]
    check_same_device(patterns)
    if isinstance(dim, Sequence):
        if sorted(dim) != [0, 1]:
            raise ValueError(f"dim must be an integer, or (0, 1) for a block-diagonal matrix; got {dim!r}")
        return _stack_patterns(patterns, is_diagonal=True), concatenate_values(matrices)
    dim = validate_dim(dim, max(len(get_sizes(*matrix)) for matrix in matrices))
    if dim == 0:
        return _stack_patterns(patterns, is_diagonal=False), concatenate_values(matrices)
    if dim == 1:
        sizes = max(pattern.row_count for pattern in patterns), sum(pattern.column_count for pattern in patterns)
        check_sizes(*sizes)
        row = torch.cat([get_entry_rows(pattern) for pattern in patterns])
        return build_from_coordinates(row, _concatenate_columns(patterns), concatenate_values(matrices), sizes)
    values = [value for _, value in matrices if value is not None]
    if len(values) < len(matrices) or not all(have_same_entries(patterns[0], pattern) for pattern in patterns):
        raise ValueError(
            f"to be concatenated along dimension {dim}, all matrices must have values and the same entries"
        )
    return patterns[0], torch.cat(values, dim - 1)


def build_from_coordinates(row: Tensor, col: Tensor, value: Tensor | None, sizes: tuple[int, int]) -> Matrix:
    pattern, order = build_pattern(row, None, col, sizes)
    return pattern, value if value is None or order is None else value.index_select(0, order)


def have_same_entries(a: Pattern, b: Pattern) -> bool:
    if a is b:
        return True
    is_same_shape = (a.row_count, a.column_count, a.nnz, a.device) == (b.row_count, b.column_count, b.nnz, b.device)
    return is_same_shape and torch.equal(a.rowptr, b.rowptr) and torch.equal(a.col, b.col)


def _stack_patterns(patterns: Sequence[Pattern], is_diagonal: bool) -> Pattern:
    widths = [pattern.column_count for pattern in patterns]
    column_count = sum(widths) if is_diagonal else max(widths)
    check_sizes(sum(pattern.row_count for pattern in patterns), column_count)
    pointers = [patterns[0].rowptr, *(pattern.rowptr[1:] for pattern in patterns[1:])]
    rowptr = _concatenate_with_offsets(pointers, [pattern.nnz for pattern in patterns])
    col = _concatenate_columns(patterns) if is_diagonal else torch.cat([pattern.col for pattern in patterns])
    return Pattern(rowptr, col, column_count, all(pattern.is_distinct for pattern in patterns))


def _concatenate_columns(patterns: Sequence[Pattern]) -> Tensor:
    return _concatenate_with_offsets(
        [pattern.col for pattern in patterns], [pattern.column_count for pattern in patterns]
    )


def _concatenate_with_offsets(parts: list[Tensor], extents: list[int]) -> Tensor:
    """Concatenates ``parts``, and adds to each part the sum of the ``extents`` before it."""
    concatenated, lengths = torch.cat(parts), [part.size(0) for part in parts]
    shifts = list(accumulate(extents[:-1], initial=0))
    if len(parts) > MAX_PARTS_SHIFTED_SEPARATELY:
        repeats = torch.tensor(lengths, device=concatenated.device)
        return concatenated.add_(
            concatenated.new_tensor(shifts).repeat_interleave(repeats, output_size=concatenated.size(0))
        )
    for part, shift in zip(concatenated.split_with_sizes(lengths)[1:], shifts[1:], strict=True):
        part.add_(shift)
    return concatenated
