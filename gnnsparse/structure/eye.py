"""The identity's pattern."""

import torch

from gnnsparse.kernels.capacity import check_rows_fit
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import check_sizes, validate_integer
from gnnsparse.structure.build import check_device


def build_identity_pattern(row_count: int, column_count: int, device: torch.device | str | None) -> Pattern:
    row_count, column_count = validate_integer("M", row_count), validate_integer("N", column_count)
    check_sizes(row_count, column_count)
    device = torch.empty(0, device=device).device
    check_device(device)
    check_rows_fit(device, row_count)
    rowptr = torch.arange(row_count + 1, device=device)
    col = torch.arange(min(row_count, column_count), dtype=torch.int32, device=device)
    pattern = Pattern(
        rowptr.clamp_(max=column_count) if row_count > column_count else rowptr, col, column_count, is_distinct=True
    )
    pattern.is_symmetric = row_count == column_count
    return pattern
