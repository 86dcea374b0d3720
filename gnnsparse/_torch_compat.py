"""Every private torch interface that gnnsparse uses, each with the reason that no public interface serves.

A torch upgrade can break these without notice, so no other source file refers to one. All are tested on torch 2.11
and 2.16. Names used on hot paths are bound directly to torch's C functions, so they add no Python frame.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._C._dynamo.eval_frame
import torch._C._dynamo.guards
import torch._functorch.pyfunctorch
import torch._functorch.utils
import torch._subclasses.fake_tensor
import torch._subclasses.functional_tensor
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor, nn
from torch.autograd import forward_ad

# Tracers and transforms. The only public query is torch.compiler.is_compiling, which misses make_fx, fake tensors,
# dispatch modes and torch.func. Under each of those a kernel would receive a tensor without memory.

are_func_transforms_active = torch._C._are_functorch_transforms_active
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing  # torch.jit.is_tracing wraps this in two Python calls
FakeTensor = torch._subclasses.fake_tensor.FakeTensor
_TRACING_MODE_KEYS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_tracing_mode_active() -> bool:
    """Whether a fake tensor mode or a proxy (``make_fx``) mode is on the dispatch mode stack."""
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODE_KEYS))


def is_exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11, ``torch.compiler.is_exporting`` is also true in torch.compile."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)  # torch 2.16 has neither it nor that error
    return torch.compiler.is_exporting() if flag is None else flag


# Cached index tensors must be built outside every mode and transform. No public context manager suspends those.
disable_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
disable_func_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack

# torch.func.debug_unwrap also removes vmap's wrappers, which changes the shape, and is undefined inside a transform.
is_grad_wrapper = torch._C._functorch.is_gradtrackingtensor
is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_func_wrapper = torch._C._functorch.get_unwrapped

# The batched tensors of torch.autograd.functional's vectorize=True have no memory, and no public attribute shows it.
is_legacy_batched_tensor = torch._C._functorch.is_legacy_batchedtensor


def exclude_from_dynamo(function: Callable[..., Any]) -> None:
    """Marks ``function`` and its callees as never compiled.

    ``torch.compiler.disable`` imports Dynamo, which takes a second, and adds a wrapper to every call.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def build_tensor_guard(tensor: Tensor) -> Callable[[Any], bool]:
    """Returns a predicate: whether an object has the class, dtype, device, sizes, strides, ``requires_grad`` and
    dispatch keys of ``tensor``. It is one C call, and dispatch keys have no public accessor."""
    guard_class: Any = torch._C._dynamo.guards.TensorGuards  # its stub omits the tensor arguments
    predicate: Callable[[Any], bool] = guard_class(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return predicate


# Forward-mode autograd.

# Returns -1 outside `forward_ad.dual_level`. The public test, `unpack_dual`, is a Python call for each operand.
get_forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
# Autograd disables forward mode inside a Function's methods, and nested torch.func.jvp needs it enabled again.
is_forward_ad_enabled = forward_ad._is_fwd_grad_enabled
set_forward_ad_enabled = forward_ad._set_fwd_grad_enabled

# An operator's autograd kernel. With the public torch.library.register_autograd, torch.func.grad raises and
# torch.func.jvp returns zeros. These are the parts from which torch builds the kernels of its own operators.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
enable_single_level_function = torch._functorch.utils.enable_single_level_autograd_function
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
KEYS_AFTER_AUTOGRAD = torch._C._after_autograd_keyset

# torch.library.register_torch_dispatch needs the class of the mode that sees every operator during ONNX export.
FunctionalTensorMode = torch._subclasses.functional_tensor.FunctionalTensorMode

# torch.export accepts a custom input class only if it is registered here. The module has no public alias.
register_pytree_node = torch.utils._pytree.register_pytree_node
SequenceKey = torch.utils._pytree.SequenceKey

# Tensors.

# Autograd's efficient zeros have a null data pointer, like fake tensors, but are valid operands.
is_zero_tensor = Tensor._is_zerotensor
# `indices()` and `values()` raise on an uncoalesced COO tensor, and `coalesce()` would use unvalidated indices.
get_raw_coo_indices = Tensor._indices
get_raw_coo_values = Tensor._values
# A reshape that autograd does not track as a view, so a custom Function's output can still be modified in place.
unsafe_view = torch.ops.aten._unsafe_view
# A device-side assertion: it does not synchronise, so it can be compiled and captured in a CUDA graph.
assert_async = torch._assert_async
# Tells a tracer a fact about a size that depends on data, and asserts it when the program runs. It has no public name.
assume_true = torch._check
# Row pointers from sorted row indices in one pass. torch.searchsorted also needs an arange and a search per row.
convert_rows_to_rowptr = torch._convert_indices_from_coo_to_csr


def is_legacy_load_active() -> bool:
    """Whether the caller is inside ``torch.load`` of the format before torch 1.6.

    That loader fills the tensors only after it has unpickled every object, and nothing public shows it.
    """
    loader_code = torch.serialization._legacy_load.__code__
    return any(frame.f_code is loader_code for frame, _ in traceback.walk_stack(None))


# Devices.


def _reject_cuda_stream_query(device_index: int) -> int:
    raise RuntimeError(f"cannot get the stream of CUDA device {device_index}: torch was built without CUDA")


# The current stream's handle. torch.cuda.current_stream builds a Python object, which costs more than a launch.
get_current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _reject_cuda_stream_query)


def is_onednn_half_supported(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies matrices of ``dtype`` (bfloat16 or float16) on this processor.

    ``torch.cpu.get_capabilities`` lists instruction sets, but not which of them torch's oneDNN build uses.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    operators = torch.ops.mkldnn
    query = operators._is_mkldnn_bf16_supported if dtype is torch.bfloat16 else operators._is_mkldnn_fp16_supported
    return bool(query())


# Modules.


def has_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` runs a hook, its own or a global one, or a ``forward`` set on the instance.

    Hooks can be registered publicly but not listed. This is the condition that ``nn.Module.__call__`` tests.
    """
    registry = nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_backward_pre_hooks
        or registry._global_backward_hooks
        or "forward" in module.__dict__
    )


class ModuleWithStateHooks(nn.Module):
    """Calls overridable methods around ``.to()`` and ``load_state_dict``, and before ``state_dict``.

    ``.to()`` has no public hook. A public load hook cannot skip the module, and is absent from older pickled modules.
    """

    def prepare_state_access(self) -> None:
        """Runs before the parameters and buffers are converted, saved or overwritten."""

    def finish_conversion(self) -> None:
        """Runs after ``.to()`` and similar methods."""

    def prepare_load(self, tensors: dict[str, Any], prefix: str, errors: list[str]) -> bool:
        """Gets the module's own items of a state dict, without ``prefix``. Returns whether to load them."""
        return True

    def finish_load(self) -> None:
        """Runs after the items were loaded."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.prepare_state_access()
        super()._apply(*args, **kwargs)
        self.finish_conversion()
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self.prepare_state_access()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.prepare_state_access()
        names = [name for name, tensor in (self._parameters | self._buffers).items() if tensor is not None]
        names = [name for name in names if name not in self._non_persistent_buffers_set and prefix + name in state_dict]
        if names and not self.prepare_load({name: state_dict[prefix + name] for name in names}, prefix, args[-1]):
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        if names:
            self.finish_load()
