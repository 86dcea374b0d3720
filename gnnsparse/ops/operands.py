"""The validation and dtype rules that all products share."""

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.tracing import is_symbolic
from gnnsparse.symbolic_pattern import AnyPattern

MAX_WIDTH = 2**27  # a row's size in bytes must fit 32 bits
DTYPES = frozenset({*SCALAR_TYPES, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool})
_AUTOCAST_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})


def check_operand(name: str, tensor: Tensor, pattern: AnyPattern) -> None:
    """Raises unless ``tensor`` is dense, of a supported dtype, on the device of ``pattern`` and fully allocated."""
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        actual = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a dense tensor; got {actual}")
    if tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a nested tensor")
    if type(tensor) is not Tensor and not is_symbolic(tensor) and _is_wrapper_subclass(tensor):
        raise TypeError(f"{name} must hold its own memory, for the kernels to read; got a {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; accepted are {', '.join(sorted(map(str, DTYPES)))}")
    if tensor.device != pattern.device:
        raise ValueError(f"{name} is on {tensor.device}, but the sparse matrix is on {pattern.device}")
    check_storage_size(tensor)


def _is_wrapper_subclass(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def check_value(value: Tensor, pattern: AnyPattern, name: str = "value") -> None:
    """Called on every product, because a parameter can be moved or resized after the matrix was built."""
    check_operand(name, value, pattern)
    if value.shape != (pattern.nnz,):
        hint = " (for values per head, use matmul with per_head=True)" if value.dim() == 2 and name == "value" else ""
        raise ValueError(f"{name} must have shape ({pattern.nnz},), one for each entry; got {tuple(value.shape)}{hint}")


def check_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"a node may have at most {MAX_WIDTH:,} features, batches included; got {width:,}")


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that ``torch.mm`` would cast ``x`` to."""
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and x.dtype in _AUTOCAST_DTYPES:
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _get_dtype_category(dtype: torch.dtype) -> int:
    """The rank of ``dtype`` in the order bool, integer, floating point, complex."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def get_result_dtype(dense: torch.dtype, value: torch.dtype | None) -> torch.dtype:
    """The dense operand's dtype, promoted if the values' category is higher. Sums of bool are int64."""
    if value is not None and value is not dense and _get_dtype_category(value) > _get_dtype_category(dense):
        return torch.promote_types(dense, value)
    return torch.int64 if dense is torch.bool else dense


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # a no-op `to` still takes 1 µs


def cast_weights(value: Tensor, dtype: torch.dtype) -> Tensor:
    """``value`` for a kernel that runs in ``dtype``. It is never rounded to a half type."""
    return value if value.dtype is dtype else cast(value, get_accumulator_dtype(dtype))


def cast_features(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x`` for a kernel whose result has ``dtype``. Integers are not rounded to a half type."""
    if x.dtype is dtype and dtype in SCALAR_TYPES:
        return x
    return cast(x, dtype if x.is_floating_point() else get_accumulator_dtype(dtype))
