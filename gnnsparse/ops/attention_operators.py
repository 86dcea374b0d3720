"""Fused attention as operators (see operators.py), for torch.compile, torch.export and dispatch modes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_forward_ad_level
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops import attention
from gnnsparse.ops.operators import PATTERN_SCHEMA, define_operator, library, resolve_pattern
from gnnsparse.pattern import Pattern
from gnnsparse.symbolic_pattern import unflatten_patterns

_OPERAND_SCHEMA = (
    f"{PATTERN_SCHEMA}, bool self_loops, bool targets_are_sources, "
    "Tensor sources, Tensor? targets, Tensor source_weights, Tensor? target_weights"
)
_SETTINGS_SCHEMA = "float slope, float dropout, Tensor? seed"


class CommonArguments(NamedTuple):
    """The arguments that both operators start with."""

    layouts: str
    indices: list[Tensor]
    sizes: list[int]
    self_loops: bool
    is_shared: bool
    sources: Tensor
    targets: Tensor | None
    source_weights: Tensor
    target_weights: Tensor | None

    def get_operands(self) -> AttentionOperands:
        return attention.restore_operands(*self[4:])

    def get_pattern(self) -> Pattern:
        (symbolic_pattern,) = unflatten_patterns(self.layouts, iter(self.indices), self.sizes)
        return attention.replace_self_loops(resolve_pattern(symbolic_pattern), self.self_loops)


def _validate_call(call: CommonArguments, settings: AttentionSettings, bias_or_grad: Tensor | None) -> Pattern:
    """Returns the pattern. A loaded program may be corrupt, and the kernels do not validate their arguments."""
    pattern, seed = call.get_pattern(), settings.seed
    attention.check_operands(pattern, call.get_operands(), bias_or_grad)
    if seed is not None and (seed.shape, seed.dtype, seed.device) != ((1,), torch.int64, pattern.device):
        raise ValueError(f"seed must be one int64 on {pattern.device}; got {seed.dtype} {tuple(seed.shape)}")
    return pattern


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, bias, settings = CommonArguments(*arguments[:9]), arguments[9], AttentionSettings(*arguments[10:])
    if get_forward_ad_level() >= 0:  # torch would give the result a tangent of zeros
        raise RuntimeError("a recorded attention layer has no forward-mode derivative; call the layer itself")
    return attention.compute_forward(_validate_call(call, settings, bias), call.get_operands(), settings, bias)


def _attend_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = CommonArguments(*arguments[:9])
    out = call.sources.new_empty((call.sizes[0], *call.sources.shape[1:]))
    return out, out.new_empty(out.shape[:2], dtype=get_accumulator_dtype(out.dtype))


def _attend_backward(*arguments: Any) -> list[Tensor]:
    call, (log_sums, grad), settings = (
        CommonArguments(*arguments[:9]),
        arguments[9:11],
        AttentionSettings(*arguments[11:]),
    )
    pattern = _validate_call(call, settings, grad)
    expected = (grad.shape[:-1], call.source_weights.dtype, grad.device)
    if grad.dim() != 3 or (log_sums.shape, log_sums.dtype, log_sums.device) != expected:
        raise ValueError(f"log_sums of shape {tuple(log_sums.shape)} do not match grad of shape {tuple(grad.shape)}")
    grads = attention.compute_fused_gradients(pattern, call.get_operands(), settings, log_sums, grad)
    return [tensor for tensor in grads if tensor is not None]


def _attend_backward_fake(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[5:9] if tensor is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call, bias, settings = CommonArguments(*inputs[:9]), inputs[9], AttentionSettings(*inputs[10:])
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*call[5:], output[1], settings.seed, *call.indices)
    ctx.layouts, ctx.non_tensor_arguments, ctx.settings = call.layouts, call[2:5], settings._replace(seed=None)
    ctx.bias_ndim = 0 if bias is None else bias.dim()


def _compute_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    saved_operands, (log_sums, seed, *indices) = saved[:4], saved[4:]
    call = CommonArguments(ctx.layouts, indices, *ctx.non_tensor_arguments, *saved_operands)
    settings = ctx.settings._replace(seed=seed)

    def compute_fused() -> attention.Gradients:
        grads = iter(torch.ops.gnnsparse.attend_backward(*call, log_sums, grad, *settings))
        return [None if tensor is None else next(grads) for tensor in saved_operands]

    grads, bias_grad = attention.compute_gradients(
        call.get_pattern, compute_fused, call.get_operands(), settings, ctx.bias_ndim, grad
    )
    return None, [None] * len(indices), None, None, None, *grads, bias_grad, None, None, None


define_operator(
    "attend", f"({_OPERAND_SCHEMA}, Tensor? addend, {_SETTINGS_SCHEMA}) -> (Tensor, Tensor)", _attend, _attend_fake
)
define_operator(
    "attend_backward",
    f"({_OPERAND_SCHEMA}, Tensor log_sums, Tensor grad, {_SETTINGS_SCHEMA}) -> Tensor[]",
    _attend_backward,
    _attend_backward_fake,
)
torch.library.register_autograd("gnnsparse::attend", _compute_gradients, setup_context=_save_for_backward, lib=library)
