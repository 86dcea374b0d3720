"""Conversions between entries and dense blocks of them, as the BSR and BSC layouts store a matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.ops.segments import get_entry_rows
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, check_sizes, validate_integer
from gnnsparse.structure.cat import build_from_coordinates

type Blocksize = int | Sequence[int]


def validate_blocksize(blocksize: Blocksize, pattern: Pattern) -> tuple[int, int]:
    sizes = list(blocksize) if isinstance(blocksize, Sequence) else [blocksize] * 2
    height, width = (validate_integer("a block's size", size) for size in sizes) if len(sizes) == 2 else (0, 0)
    if min(height, width) < 1 or pattern.row_count % height or pattern.column_count % width:
        raise ValueError(
            f"blocksize must be one or two positive integers that divide the matrix's shape "
            f"{(pattern.row_count, pattern.column_count)}; got {blocksize!r}"
        )
    return height, width


def from_blocks(blocks: Pattern, value: Tensor | None, height: int, width: int) -> Matrix:
    """Every element of a block becomes an entry, zeros too. ``value`` is ``(blocks, height, width, ...)``."""
    sizes, shape = (blocks.row_count * height, blocks.column_count * width), (blocks.nnz, height, width)
    check_sizes(*sizes)
    offsets = torch.arange(max(height, width), dtype=torch.int32, device=blocks.device)
    row = (get_entry_rows(blocks).view(-1, 1, 1) * height + offsets[:height, None]).expand(shape)
    col = (blocks.col.view(-1, 1, 1) * width + offsets[:width]).expand(shape)
    return build_from_coordinates(row.flatten(), col.flatten(), None if value is None else value.flatten(0, 2), sizes)


def to_blocks(pattern: Pattern, value: Tensor, height: int, width: int) -> tuple[Pattern, Tensor]:
    """The blocks that contain an entry, padded with zeros. The entries must be distinct."""
    row_count, column_count = pattern.row_count // height, pattern.column_count // width
    row, col = get_entry_rows(pattern).long(), pattern.col.long()
    keys, block = (row // height * column_count + col // width).unique(return_inverse=True)
    blocks = Pattern.from_sorted(
        keys // max(column_count, 1), keys % max(column_count, 1), row_count, column_count, is_distinct=True
    )
    check_fits(pattern.device, blocks.nnz * height * width, 2 * value[:1].nbytes, "block elements")
    zeros = value.new_zeros((blocks.nnz, height, width, *value.shape[1:]))
    return blocks, zeros.index_put((block, row % height, col % width), value)
