"""Detects torch's tracers and transforms, and disables them around code that they cannot trace."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from gnnsparse._torch_compat import (
    FakeTensor,
    are_func_transforms_active,
    disable_dispatch_modes,
    disable_func_transforms,
    exclude_from_dynamo,
    get_dispatch_mode_count,
    is_func_wrapper,
    is_grad_wrapper,
    is_jit_tracing,
    is_tracing_mode_active,
    unwrap_func_wrapper,
)


def is_traced() -> bool:
    """Whether a graph is being traced, so that control flow must not depend on tensor data."""
    if is_dynamo_compiling() or is_jit_tracing():
        return True
    return get_dispatch_mode_count() > 0 and is_tracing_mode_active()


def requires_dispatcher() -> bool:
    """Whether a tracer, a dispatch mode or ``torch.func`` must see a product as an operator."""
    return is_compiling() or is_jit_tracing() or get_dispatch_mode_count() > 0 or are_func_transforms_active()


def is_symbolic(tensor: Tensor) -> bool:
    """Whether ``tensor`` is a placeholder without data. Export also handles fake tensors outside of tracing."""
    return is_traced() or isinstance(tensor, FakeTensor)


def unwrap_indices(indices: Tensor) -> Tensor:
    """Removes the gradient wrappers that ``torch.func`` puts around every tensor, integer tensors included."""
    while is_grad_wrapper(indices):
        indices = unwrap_func_wrapper(indices)
    if is_func_wrapper(indices):
        raise RuntimeError("vmap and functionalize cannot transform the indices of a sparse matrix, only its values")
    return indices


def skip_dynamo[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Stops torch.compile from compiling the frames of ``function`` and its callees, at no cost per call.

    When Dynamo skips a frame, it still compiles that frame's callees, and compiled code would free a tensor whose
    address is in use. Dynamo still inlines ``function`` into a caller that it traces.
    """
    exclude_from_dynamo(function)
    return function


def disable_tracing[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that reads tensor data: torch.compile breaks its graph there, and other tracers raise."""
    skip_dynamo(function)

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # As a decorator, torch.compiler.disable would add Dynamo's import time, a second, to every program.
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        if is_traced():
            raise RuntimeError(
                "building or rearranging a sparse matrix cannot be traced or exported; "
                "do it beforehand, and pass the result in"
            )
        return function(*args, **kwargs)

    return wrapper


def disable_dispatch[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """``disable_tracing`` that also suspends ``torch.func`` and dispatch modes.

    Under ``torch.func`` new tensors have no memory. Selective checkpointing, a dispatch mode, would record the
    operations that fill a cache in the forward pass and miss them in the recomputation.
    """
    skip_dynamo(function)

    @disable_tracing
    def call_without_transforms(*args: Any, **kwargs: Any) -> Result:
        # Floating-point tensors stay wrapped, so a kernel rejects them: unwrapping would lose their gradient.
        unwrapped_args: Any = [unwrap_indices(argument) if _is_index(argument) else argument for argument in args]
        with disable_func_transforms(), disable_dispatch_modes():
            return function(*unwrapped_args, **kwargs)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Result:
        return call_without_transforms(*args, **kwargs) if requires_dispatcher() else function(*args, **kwargs)

    return wrapper


def disable_inference_mode[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function whose results are cached: autograd cannot save inference tensors when training starts."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return wrapper


def _is_index(argument: object) -> bool:
    return isinstance(argument, Tensor) and not (argument.is_floating_point() or argument.is_complex())
