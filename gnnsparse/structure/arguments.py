"""Validates and converts the arguments that the structural operations share."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size, clone_as_tensor
from gnnsparse.ops.operands import cast, check_operand
from gnnsparse.pattern import MAX_SIZE, Pattern

type Matrix = tuple[Pattern, Tensor | None]


def check_entry_values(value: Tensor, pattern: Pattern) -> None:
    check_operand("value", value, pattern)
    if value.dim() == 0 or value.size(0) != pattern.nnz:
        expected = f"({pattern.nnz}, ...)" if value.dim() > 1 else f"({pattern.nnz},)"
        raise ValueError(f"value must have shape {expected}, one for each entry; got {tuple(value.shape)}")


def get_sizes(pattern: Pattern, value: Tensor | None) -> list[int]:
    return [pattern.row_count, pattern.column_count, *(() if value is None else value.shape[1:])]


def validate_integer(name: str, number: int) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {number!r}") from None


def validate_dim(dim: int, dim_count: int) -> int:
    dim = validate_integer("dim", dim)
    if not -dim_count <= dim < dim_count:
        raise IndexError(f"dim must be between {-dim_count} and {dim_count - 1}; got {dim}")
    return dim % dim_count


def check_sizes(row_count: int, column_count: int) -> None:
    if not (0 <= row_count <= MAX_SIZE and 0 <= column_count <= MAX_SIZE):
        raise ValueError(f"a matrix has between 0 and {MAX_SIZE:,} rows and columns; got {(row_count, column_count)}")


def is_csc_layout(layout: str | None) -> bool:
    if layout not in (None, "coo", "csr", "csc"):
        raise ValueError(f"layout must be 'coo', 'csr' or 'csc'; got {layout!r}")
    return layout == "csc"


def _validate_vector(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.layout is not torch.strided:
        actual = f"{tensor.dtype}, {tensor.layout}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a dense tensor of {' or '.join(map(str, dtypes))}; got {actual}")
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(tensor.shape)}")
    check_storage_size(tensor)
    tensor = tensor if type(tensor) is Tensor else clone_as_tensor(tensor)
    return tensor if tensor.device == device else tensor.to(device)


def validate_index(index: Tensor, size: int, device: torch.device) -> Tensor:
    """``index`` as int64 positions below ``size``. Negative indices count from the end."""
    index = cast(_validate_vector("the index", index, (torch.int64, torch.int32), device), torch.int64)
    if index.size(0) == 0:
        return index
    minimum, maximum = map(int, index.aminmax())
    if minimum < -size or maximum >= size:
        raise IndexError(f"the index {maximum if maximum >= size else minimum} is out of range for size {size}")
    return index.remainder(size) if minimum < 0 else index


def validate_mask(mask: Tensor, size: int, device: torch.device) -> Tensor:
    mask = _validate_vector("the mask", mask, (torch.bool,), device)
    if mask.size(0) != size:
        raise IndexError(f"the mask must have shape ({size},); got {tuple(mask.shape)}")
    return mask


def check_same_device(patterns: Sequence[Pattern]) -> None:
    if len(devices := {pattern.device for pattern in patterns}) > 1:
        raise ValueError(f"the matrices must be on one device; got {' and '.join(sorted(map(str, devices)))}")


def get_values_or_ones(pattern: Pattern, value: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """The values, in ``dtype`` if one is given; ones for a pattern."""
    if value is None:
        return torch.ones(pattern.nnz, dtype=dtype, device=pattern.device)
    return value if dtype is None else cast(value, dtype)


def concatenate_values(matrices: Sequence[Matrix]) -> Tensor | None:
    """The values of all matrices in a common dtype. If any has values, a matrix without them contributes ones."""
    values = [value for _, value in matrices if value is not None]
    if not values:
        return None
    if len(shapes := {value.shape[1:] for value in values}) > 1:
        raise ValueError(f"the values of each entry must have one shape; got {sorted(map(tuple, shapes))}")
    if len(values) == len(matrices):
        return torch.cat(values)
    one = values[0].new_ones((), dtype=reduce(torch.promote_types, {value.dtype for value in values}))
    shape = shapes.pop()
    return torch.cat([one.expand(pattern.nnz, *shape) if value is None else value for pattern, value in matrices])
