"""Fast path: skip validation when the operands' dtype, device, shape and strides match a cached kernel launch."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import build_tensor_guard, get_dispatch_mode_count, get_forward_ad_level
from gnnsparse.kernels.memory import exceeds_storage, is_capturing, resolve_layout
from gnnsparse.kernels.tracing import skip_dynamo

MAX_FAST_PATHS = 8  # per pattern; a lookup is a linear search
# Building the guards costs more than one validation. A program that cycles through more operand types than fit would
# pay that on every call if each miss evicted an entry.
MISSES_PER_EVICTION = 16

type Operands = tuple[Tensor | None, Tensor, Tensor | None]  # lhs, rhs and bias


class FastPath:
    """A kernel launch for operands that passed validation and needed no cast, and the guards that recognise them.

    A guard compares class, dtype, device, sizes, strides, ``requires_grad`` and dispatch keys. The keys cover the
    layout, lazy negation and conjugation, JIT tracing, ``torch.func`` and whether autocast is enabled. They cover
    neither autocast's dtype nor dispatch modes, so ``find_fast_path`` tests those.
    """

    __slots__ = (
        "autocast_dtype",
        "device_type",
        "key",
        "launch",
        "matches_bias",
        "matches_lhs",
        "matches_rhs",
        "miss_count",
        "requires_grad",
    )

    def __init__(self, key: object, launch: Callable[..., Tensor], operands: Operands) -> None:
        self.key, self.launch = key, skip_dynamo(launch)
        self.matches_lhs, self.matches_rhs, self.matches_bias = map(_build_guard, operands)
        self.requires_grad = any(tensor is not None and tensor.requires_grad for tensor in operands)
        self.device_type = operands[1].device.type
        is_autocast = torch.is_autocast_enabled(self.device_type)
        self.autocast_dtype = torch.get_autocast_dtype(self.device_type) if is_autocast else None
        self.miss_count = 0  # lookups that failed while this was the newest entry of a full cache


def _build_guard(tensor: Tensor | None) -> Callable[[Any], bool]:
    return partial(operator.is_, None) if tensor is None else build_tensor_guard(tensor)


@skip_dynamo
def add_fast_path(
    fast_paths: tuple[FastPath, ...], key: object, operands: Operands, get_launch: Callable[[], Callable[..., Tensor]]
) -> tuple[FastPath, ...]:
    """Returns ``fast_paths`` with an entry for the validated ``operands``, if a kernel can read them without a copy."""
    if get_forward_ad_level() >= 0 or is_capturing(operands[1].device):
        return fast_paths
    for tensor in operands:
        if tensor is not None and not (tensor.is_contiguous() and tensor.numel() and resolve_layout(tensor) is tensor):
            return fast_paths
    if len(fast_paths) == MAX_FAST_PATHS:
        fast_paths[0].miss_count += 1
        if fast_paths[0].miss_count < MISSES_PER_EVICTION:
            return fast_paths
    return FastPath(key, get_launch(), operands), *fast_paths[: MAX_FAST_PATHS - 1]


@skip_dynamo
def find_fast_path(
    fast_paths: tuple[FastPath, ...], key: object, lhs: Tensor | None, rhs: Tensor, bias: Tensor | None
) -> FastPath | None:
    """The entry that matches the operands, which are then valid and may be launched eagerly; or None."""
    for path in fast_paths:
        if (
            path.matches_rhs(rhs)
            and path.matches_lhs(lhs)
            and path.matches_bias(bias)
            and path.key == key
            and (path.autocast_dtype is None or path.autocast_dtype is torch.get_autocast_dtype(path.device_type))
        ):
            break
    else:
        return None
    if get_forward_ad_level() >= 0 or get_dispatch_mode_count() or exceeds_storage(rhs):
        return None
    if (lhs is not None and exceeds_storage(lhs)) or (bias is not None and exceeds_storage(bias)):
        return None
    return path
