"""The dispatch and the gradient rule of every product.

A product ``out = left * right`` is a contraction of the scalar ``sum(out * left * right)``, which is linear in each
of its three operands. ``output_index`` selects the operand to compute; the other two, in order, are ``lhs`` and
``rhs``. The gradient with respect to an operand is the contraction that computes that operand, so one rule gives the
derivatives of SpMM, SDDMM and the other products, to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gnnsparse._torch_compat import get_forward_ad_level, is_legacy_batched_tensor, set_forward_ad_enabled
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.tracing import requires_dispatcher, skip_dynamo
from gnnsparse.symbolic_pattern import AnyPattern, flatten_patterns

OUT, LEFT, RIGHT = range(3)  # Exported programs store these values.
INPUT_INDICES = {OUT: (LEFT, RIGHT), LEFT: (OUT, RIGHT), RIGHT: (OUT, LEFT)}  # of lhs and rhs, by output index

type Shapes = tuple[Sequence[int], Sequence[int], Sequence[int]]
type TensorMetadata = tuple[torch.dtype, torch.Size, torch.device] | None
type Route = Callable[[TrilinearOp, int, torch.dtype, Tensor | None, Tensor | None, Tensor | None], Tensor]


class TrilinearOp:
    """Maps each output index to a kernel. The other methods describe the operation to the operator (operators.py)."""

    __slots__ = ()
    requires_operator = False

    def __init_subclass__(cls) -> None:
        skip_dynamo(cls.contract)  # it takes tensors' addresses

    def contract(self, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Any = None, /) -> Tensor:
        """Launches the kernel that computes operand ``output_index`` in ``dtype``, without autograd.

        ``lhs`` and ``rhs`` are validated, storage size included. None represents an operand of ones. ``bias`` is
        broadcast and added to the result.
        """
        raise NotImplementedError

    def get_shapes(self, output_index: int, lhs: Any, rhs: Any) -> Shapes:
        """The shapes of the operands ``OUT``, ``LEFT`` and ``RIGHT``."""
        raise NotImplementedError

    def get_definition(self) -> tuple[str, Sequence[AnyPattern]]:
        """The key of this operation in ``operators.TRILINEAR_OPS``, and its patterns."""
        raise NotImplementedError

    def get_aux_outputs(self) -> list[Tensor]:
        """Auxiliary outputs of the first contraction that later contractions read, such as argmax indices."""
        return []

    def create_fake_aux_outputs(self, rhs: Any) -> list[Tensor]:
        """Uninitialised tensors with the metadata of the auxiliary outputs, for tracing."""
        return []

    def set_aux_outputs(self, aux_outputs: list[Tensor]) -> None:
        """Stores the auxiliary outputs that an equal operation computed."""

    def get_saved_tensors(self) -> Sequence[Tensor]:
        """Tensors that autograd must check for in-place changes between the forward and the backward pass."""
        return ()


# Dispatch


def contract(
    op: TrilinearOp,
    output_index: int,
    dtype: torch.dtype,
    lhs: Tensor | None,
    rhs: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    """Differentiable ``op.contract``, for operands of the right shape and dtype whose storage is not yet checked."""
    for operand in (lhs, rhs, bias):
        if operand is not None:
            check_storage_size(operand)
    route = call_operator if op.requires_operator else select_route(lhs, rhs, bias)
    return route(op, output_index, dtype, lhs, rhs, bias)


def select_route(lhs: Tensor | None, rhs: Tensor | None, bias: Tensor | None = None) -> Route:
    """Chooses between the registered operator and the eager launch, which autograd records if an operand needs it.

    Every product makes this choice once, after validation. A route takes the arguments of ``contract``.
    """
    if requires_dispatcher():
        return call_operator
    if torch.is_grad_enabled():
        for operand in (lhs, rhs, bias):
            if operand is not None and operand.requires_grad:
                return launch_with_autograd
    return launch_with_autograd if get_forward_ad_level() >= 0 else launch


@skip_dynamo
def launch(op: TrilinearOp, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Any) -> Tensor:
    return op.contract(output_index, dtype, lhs, rhs, bias)


def call_operator(op: TrilinearOp, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Any) -> Tensor:
    out: Tensor
    out, *aux_outputs = torch.ops.gnnsparse.contract(*get_operator_arguments(op), output_index, dtype, lhs, rhs, bias)
    if aux_outputs:
        op.set_aux_outputs(aux_outputs)
    return out


def get_operator_arguments(op: TrilinearOp) -> tuple[str, str, list[Tensor], list[int]]:
    """The first four arguments of ``gnnsparse::contract``, which identify ``op``."""
    name, patterns = op.get_definition()
    layouts, indices, sizes = flatten_patterns(*patterns)
    return name, layouts, indices + op.get_aux_outputs(), sizes


def requires_autograd(tensor: Tensor | None) -> bool:
    """Whether reverse-mode or forward-mode autograd may track ``tensor``."""
    if tensor is None:
        return False
    return (tensor.requires_grad and torch.is_grad_enabled()) or get_forward_ad_level() >= 0


# Gradients


def check_gradient(grad: Tensor | None) -> None:
    """Raises if a kernel cannot read the incoming gradient ``grad``."""
    if grad is None:
        return
    if is_legacy_batched_tensor(grad):
        raise RuntimeError("gnnsparse does not support vectorize=True or is_grads_batched=True; use torch.func.jacrev")
    check_storage_size(grad)


def get_tensor_metadata(tensor: Tensor | None) -> TensorMetadata:
    return None if tensor is None else (tensor.dtype, tensor.shape, tensor.device)


def check_saved_tensor(saved: Tensor, expected: TensorMetadata) -> None:
    """Raises if ``saved`` was replaced through ``.data``, as ``Module.to`` does. Autograd does not detect that."""
    if (actual := get_tensor_metadata(saved)) != expected:
        raise RuntimeError(f"an operand changed between the forward and the backward pass, from {expected} to {actual}")
    check_storage_size(saved)


class TrilinearRule:
    """The methods of the autograd function. Its inputs are the arguments of ``contract``."""

    @staticmethod
    def forward(ctx: Any, op: TrilinearOp, output_index: int, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        lhs, rhs, bias = operands
        ctx.op, ctx.output_index, ctx.dtype = op, output_index, dtype
        ctx.input_metadata = get_tensor_metadata(lhs), get_tensor_metadata(rhs), get_tensor_metadata(bias)
        lhs_needs_grad, rhs_needs_grad, _ = ctx.needs_input_grad[3:]
        # Each operand is needed only for the other's gradient, so constant values let the features be freed.
        ctx.save_for_backward(lhs if rhs_needs_grad else None, rhs if lhs_needs_grad else None, *op.get_saved_tensors())
        ctx.set_materialize_grads(False)
        out = op.contract(output_index, dtype, lhs, rhs, bias)
        if get_forward_ad_level() >= 0 or op.requires_operator:
            ctx.save_for_forward(lhs, rhs)
            ctx.output_shape = out.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None, None, None]
        if grad is None:
            return None, None, None, *grads
        check_gradient(grad)
        op, saved, needs_grad, metadata = ctx.op, ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.input_metadata
        input_indices = INPUT_INDICES[ctx.output_index]
        for position in (0, 1):
            if not needs_grad[position]:
                continue
            other = saved[1 - position]
            if other is not None:
                check_saved_tensor(other, metadata[1 - position])
                other = other.conj() if other.is_complex() else other
            lhs, rhs = (grad, other) if ctx.output_index < input_indices[1 - position] else (other, grad)
            route = call_operator if op.requires_operator else select_route(lhs, rhs)
            grads[position] = route(op, input_indices[position], metadata[position][0], lhs, rhs, None)
        if needs_grad[2]:
            grads[2] = grad.sum_to_size(metadata[2][1])
        return None, None, None, *grads

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        # Autograd disables forward mode in this method, so an outer torch.func.jvp would get zeros.
        with set_forward_ad_enabled(True):
            lhs, rhs = (
                None if dual is None else forward_ad.unpack_dual(dual, level=0).primal for dual in ctx.saved_tensors
            )
            # A tangent's dtype may differ from its primal's.
            lhs_tangent, rhs_tangent, bias_tangent = (
                None if tangent is None else tangent.to(metadata[0])
                for tangent, metadata in zip(tangents[3:], ctx.input_metadata, strict=True)
            )
            terms = []
            if lhs_tangent is not None:
                terms.append(contract(ctx.op, ctx.output_index, ctx.dtype, lhs_tangent, rhs))
            if rhs_tangent is not None:
                terms.append(contract(ctx.op, ctx.output_index, ctx.dtype, lhs, rhs_tangent))
            if bias_tangent is not None:
                terms.append(bias_tangent.expand(ctx.output_shape).clone())
            return sum(terms[1:], terms[0])


class _Contract(TrilinearRule, torch.autograd.Function):
    pass


@skip_dynamo
def launch_with_autograd(
    op: TrilinearOp, output_index: int, dtype: torch.dtype, lhs: Any, rhs: Any, bias: Any
) -> Tensor:
    out: Tensor = _Contract.apply(op, output_index, dtype, lhs, rhs, bias)
    return out
