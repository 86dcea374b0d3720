"""Validates the sources, indices and sizes of the scatter functions."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import assume_true, is_exporting
from gnnsparse.kernels.capacity import check_fits
from gnnsparse.kernels.memory import check_storage_size, clone_as_tensor
from gnnsparse.kernels.tracing import is_symbolic
from gnnsparse.pattern import MAX_SIZE
from gnnsparse.structure.build import check_device, format_decrease_error


def get_last_dim(name: str, index: Tensor, src: Tensor) -> int:
    return validate_index(name, index, src).dim() - 1


def check_source(src: Tensor) -> None:
    if not isinstance(src, Tensor) or src.layout is not torch.strided or src.dim() == 0:
        actual = f"{src.layout} of shape {tuple(src.shape)}" if isinstance(src, Tensor) else type(src).__name__
        raise TypeError(f"src must be a dense tensor with at least one dimension; got {actual}")
    check_device(src.device)
    check_storage_size(src)


def check_index_type(name: str, index: Tensor) -> None:
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        actual = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor; got {actual}")


def validate_index(name: str, index: Tensor, src: Tensor) -> Tensor:
    check_source(src)
    check_index_type(name, index)
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(f"{name} must have 1 to {src.dim()} dimensions, as src has; got shape {tuple(index.shape)}")
    if index.device != src.device:
        raise ValueError(f"{name} is on {index.device}, but src is on {src.device}")
    check_storage_size(index)
    return index if type(index) is Tensor or is_symbolic(index) else clone_as_tensor(index)


def broadcast_index(name: str, index: Tensor, src: Tensor, dim: int, length: int) -> Tensor:
    """A one-dimensional ``index`` lies along ``dim``. Otherwise its dimensions are the first ones of ``src``."""
    if index.shape == (length,):
        return index
    if is_exporting():  # Axes reads the strides, which an exported program does not check.
        index = index.contiguous()
    shape = [length] if index.dim() == 1 else [*src.shape[:dim], length, *src.shape[dim + 1 :]]
    try:
        return index[(..., *[None] * (len(shape) - index.dim()))].expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} of shape {tuple(index.shape)} does not fit src of shape {tuple(src.shape)} along dimension {dim}"
        ) from None


def infer_group_count(index: Tensor, size: int | None, name: str = "index") -> int:
    """``size`` if every index is below it, or the highest index plus 1 if ``size`` is None."""
    minimum, maximum = map(int, index.aminmax()) if index.numel() else (0, -1)
    limit = MAX_SIZE if size is None else size
    if minimum < 0 or maximum >= limit:
        actual = minimum if minimum < 0 else maximum
        raise IndexError(f"{name} must be at least 0 and below {limit:,}; got {actual}")
    return maximum + 1 if size is None else size


def trace_group_count(index: Tensor) -> int:
    """The highest index plus 1 as a symbolic size, which is computed when the traced program runs."""
    count: Any = (torch.cat([index.flatten(), index.new_full((1,), -1)]).amax(0) + 1).item()
    assume_true(count >= 0)
    return count


def validate_pointers(indptr: Tensor, length: int | None, batch_count: int) -> tuple[int, int, int]:
    """The lowest pointer, the highest pointer, and the number of items in a batch."""
    first, last = map(int, indptr.aminmax()) if indptr.numel() else (0, 0)
    length = last if length is None else length
    if first < 0 or last > length:
        raise IndexError(f"indptr must lie between 0 and {length}, the number of items; got {first} to {last}")
    counts = indptr.diff()
    if validate_count(counts.numel()) and int(counts.min()) < 0:
        raise ValueError(format_decrease_error("indptr", indptr))
    check_fits(indptr.device, validate_count(length * batch_count), 12, "items (up to the last pointer)")
    return first, last, length


def validate_count(count: int) -> int:
    if count > MAX_SIZE:
        raise ValueError(f"there may be at most {MAX_SIZE:,} indices and as many groups; got {count:,}")
    return count
