"""GAT and GATv2 attention on the fused kernels, whose memory use is O(nodes x features + nnz)."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import are_func_transforms_active, get_forward_ad_level
from gnnsparse.kernels import attention as kernel
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.attention import EdgeTerm as EdgeTerm
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.ops.attention_unfused import attend_unfused
from gnnsparse.ops.dropout import check_probability
from gnnsparse.ops.linear import multiply_transposed
from gnnsparse.ops.operands import cast, check_operand, check_width
from gnnsparse.ops.trilinear import check_gradient, check_saved_tensor, get_tensor_metadata, requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.structure.diagonal import set_diagonal
from gnnsparse.symbolic_pattern import AnyPattern, flatten_patterns

MAX_HEAD_WIDTH = 1 << 14  # on a GPU, one group of lanes holds an entire head
type Gradients = Sequence[Tensor | None]


def can_fuse_attention() -> bool:
    """The kernels have a reverse-mode first derivative, but no rule for forward mode or ``torch.func``."""
    return get_forward_ad_level() < 0 and not are_func_transforms_active()


def create_settings(slope: float, dropout: float, device: torch.device) -> AttentionSettings:
    """Validates ``dropout`` and, unless it is 0, draws a seed on ``device``."""
    check_probability(dropout)
    return AttentionSettings(slope, dropout, torch.randint(2**62, (1,), device=device) if dropout else None)


def attend(
    pattern: AnyPattern,
    self_loops: bool,
    operands: AttentionOperands,
    settings: AttentionSettings,
    bias: Tensor | None = None,
    edge_term: EdgeTerm | None = None,
) -> Tensor:
    """Aggregates the sources of each row, weighted by the softmax of their attention scores.

    Args:
        pattern: The (targets, sources) pattern.
        self_loops: Whether to replace the diagonal with exactly one entry per row.
        operands: The features and attention parameters.
        settings: The slope of the leaky ReLU, and dropout.
        bias: ``(heads, width)`` or the result's shape; added before rounding.
        edge_term: A scalar edge feature. Both tensors are cast to the accumulator dtype, and only ``weights`` is
            differentiable. It requires ``self_loops=False`` and ``not requires_dispatcher()``.

    Returns:
        ``(row_count, heads, width)``.
    """
    check_operands(pattern, operands, bias)
    if edge_term is not None:
        edge_term = _validate_edge_term(pattern, self_loops, operands, edge_term)
    out: Tensor
    if requires_dispatcher():
        is_shared = operands.targets is operands.sources
        distinct_operands = operands._replace(targets=None) if is_shared else operands
        out, _ = torch.ops.gnnsparse.attend(
            *flatten_patterns(pattern), self_loops, is_shared, *distinct_operands, bias, *settings
        )
        return out
    assert isinstance(pattern, Pattern)
    pattern = replace_self_loops(pattern, self_loops)
    tensors = (*operands, bias, *(edge_term or ()))
    if not any(map(requires_autograd, tensors)):
        return compute_forward(pattern, operands, settings, bias, edge_term)[0]
    out = _Attend.apply(pattern, settings, *tensors)
    return out


def replace_self_loops(pattern: Pattern, self_loops: bool) -> Pattern:
    return set_diagonal(pattern, None, None, 0)[0] if self_loops else pattern


def check_operands(pattern: AnyPattern, operands: AttentionOperands, bias: Tensor | None) -> None:
    sources, targets, source_weights, target_weights = operands
    check_operand("the features", sources, pattern)
    dtype, head = sources.dtype, tuple(sources.shape[1:])
    if not (dtype.is_floating_point and dtype in SCALAR_TYPES):
        raise TypeError(f"attention needs features of float16, bfloat16, float32 or float64; got {dtype}")
    if len(head) != 2 or 0 in head or head[1] > MAX_HEAD_WIDTH:
        raise ValueError(f"attention needs heads of 1 to {MAX_HEAD_WIDTH:,} features; got (heads, features) = {head}")
    check_width(head[0] * head[1])
    for name, tensor, shape, expected_dtype in (
        ("the sources", sources, (pattern.column_count, *head), dtype),
        ("the targets", targets, (pattern.row_count, *head), dtype),
        ("the attention parameter", source_weights, head, get_accumulator_dtype(dtype)),
        ("the attention parameter", target_weights, head, get_accumulator_dtype(dtype)),
        ("the bias", bias, head if bias is None or bias.dim() == 2 else (pattern.row_count, *head), dtype),
    ):
        if tensor is not None:
            check_operand(name, tensor, pattern)
            if tensor.shape != shape or tensor.dtype is not expected_dtype:
                raise ValueError(
                    f"{name} must be {expected_dtype} of shape {shape}; got {tensor.dtype} {tuple(tensor.shape)}"
                )


def _validate_edge_term(
    pattern: AnyPattern, self_loops: bool, operands: AttentionOperands, edge_term: EdgeTerm
) -> EdgeTerm:
    """Returns ``edge_term`` in the accumulator dtype."""
    if requires_dispatcher():
        raise RuntimeError("the operator gnnsparse::attend has no edge_term; use attend_unfused under a tracer or mode")
    if self_loops:
        raise ValueError("edge_term requires self_loops=False and a pattern that already has its self-loops")
    head = tuple(operands.source_weights.shape)
    for name, tensor, shape in (
        ("edge_term.values", edge_term.values, (pattern.nnz,)),
        ("edge_term.weights", edge_term.weights, head if operands.is_v2 else head[:1]),
    ):
        check_operand(name, tensor, pattern)
        if tensor.shape != shape or tensor.is_complex():
            raise ValueError(f"{name} must be real and of shape {shape}; got {tensor.dtype} {tuple(tensor.shape)}")
    if requires_autograd(edge_term.values):
        raise ValueError("edge_term.values must not require grad; attend_unfused computes that gradient")
    dtype = operands.source_weights.dtype
    return EdgeTerm(cast(edge_term.values, dtype), cast(edge_term.weights, dtype))


def compute_forward(
    pattern: Pattern,
    operands: AttentionOperands,
    settings: AttentionSettings,
    bias: Tensor | None,
    edge_term: EdgeTerm | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of the scores for each row and head."""
    return kernel.run_forward(pattern.get_plan(operands.sources), operands, settings, bias, edge_term)


def compute_fused_gradients(
    pattern: Pattern,
    operands: AttentionOperands,
    settings: AttentionSettings,
    log_sums: Tensor,
    grad: Tensor,
    edge_term: EdgeTerm | None = None,
) -> Gradients:
    """One gradient per operand and, with ``edge_term``, one more for its weights.

    If the targets are the sources, their gradient is None and is included in that of the sources.
    """
    entry_ids = None if settings.seed is None and edge_term is None else pattern.get_csc_order()
    plans = pattern.get_plan(operands.sources), pattern.transposed().get_plan(grad)
    result = kernel.run_backward(*plans, entry_ids, operands, settings, log_sums, grad, edge_term)
    grads = _finish_v2_gradients(operands, result) if operands.is_v2 else _finish_gat_gradients(operands, result)
    if edge_term is None:
        return grads
    assert result.edge_grad_terms is not None
    edge_sum = _sum_terms(result.edge_grad_terms, edge_term.weights.dtype)
    if not operands.is_v2:
        return *grads, edge_sum
    source_grad, target_grad, weights_grad, _ = grads
    return (
        source_grad,
        target_grad,
        weights_grad.addcmul_(edge_sum, edge_term.weights),
        None,
        edge_sum * operands.source_weights,
    )


type _OperandGradients = tuple[Tensor, Tensor | None, Tensor, Tensor | None]


def _finish_v2_gradients(operands: AttentionOperands, result: kernel.BackwardResult) -> _OperandGradients:
    sources, targets, weights, _ = operands
    weights_grad = _sum_terms(result.weight_grad_terms, weights.dtype)
    if targets is sources:
        return result.source_grad.add_(result.target_grad), None, weights_grad, None
    return result.source_grad, result.target_grad, weights_grad, None


def _finish_gat_gradients(operands: AttentionOperands, result: kernel.BackwardResult) -> _OperandGradients:
    sources, targets, _, target_weights = operands
    source_grad, target_score_grads, source_score_grads, _ = result
    if targets is sources:
        score_grads = torch.stack([source_score_grads, target_score_grads], dim=1)
        source_weights_grad, target_weights_grad = _compute_weight_gradients(score_grads, sources)
        return source_grad, None, source_weights_grad.clone(), target_weights_grad.clone()
    (source_weights_grad,) = _compute_weight_gradients(source_score_grads.unsqueeze(1), sources)
    if targets is None or target_weights is None:
        return source_grad, None, source_weights_grad, None
    (target_weights_grad,) = _compute_weight_gradients(target_score_grads.unsqueeze(1), targets)
    target_grad = cast(target_score_grads.unsqueeze(2) * target_weights, sources.dtype)
    return source_grad, target_grad, source_weights_grad, target_weights_grad


def _compute_weight_gradients(score_grads: Tensor, features: Tensor) -> Tensor:
    """``(K, heads, width)`` from ``(nodes, K, heads)``. One product over all pairs of heads is the fastest method."""
    pairs = _sum_over_nodes(score_grads.flatten(1), features).view(*score_grads.shape[1:], *features.shape[1:])
    return pairs.diagonal(dim1=1, dim2=2).mT.clone(memory_format=torch.contiguous_format)


def _sum_terms(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """``terms.sum(0, dtype=dtype)`` as a product, since the order of ``torch.sum`` depends on the thread count."""
    return _sum_over_nodes(terms.new_ones(terms.size(0), 1, dtype=dtype), terms).view(terms.shape[1:])


def _sum_over_nodes(factors: Tensor, features: Tensor) -> Tensor:
    device_type = features.device.type
    # Entering an autocast context takes longer than a small product.
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        return multiply_transposed(factors, features.flatten(1), factors.dtype)


def compute_gradients(
    get_pattern: Callable[[], Pattern],
    compute_fused: Callable[[], Gradients],
    operands: AttentionOperands,
    settings: AttentionSettings,
    bias_ndim: int,
    grad: Tensor,
    edge_term: EdgeTerm | None = None,
) -> tuple[Gradients, Tensor | None]:
    """Returns the gradients in the order of ``compute_fused_gradients``, and that of the bias.

    ``bias_ndim`` is 0 if the bias needs no gradient. If the gradients must be differentiable, they are computed
    with ``attend_unfused``.
    """
    check_gradient(grad)
    bias_grad = None if bias_ndim == 0 else grad if bias_ndim == 3 else grad.sum(0)
    create_graph = torch.is_grad_enabled()
    if not create_graph and can_fuse_attention():
        return compute_fused(), bias_grad
    with torch.enable_grad():
        # Separate views, so that a gradient is not counted twice if one operand was computed from another.
        tensors = (*operands, *(() if edge_term is None else (edge_term.weights,)))
        views: Any = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        differentiable = [view if view is not None and view.requires_grad else None for view in views]
        if operands.targets is operands.sources:
            views[1], differentiable[1] = views[0], None
        edge_scores = None
        if edge_term is not None:
            edge_weights = views.pop()
            edge_scores = edge_term.values[(..., *[None] * edge_weights.dim())] * edge_weights
        out, _ = attend_unfused(get_pattern(), AttentionOperands(*views), settings, edge_scores, repeats_fused=True)
    inputs = [view for view in differentiable if view is not None]
    grads = iter(torch.autograd.grad(out, inputs, grad, create_graph=create_graph) if inputs else ())
    return [None if view is None else next(grads) for view in differentiable], bias_grad


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, settings: AttentionSettings, *tensors: Any) -> Tensor:
        """``tensors`` are the four operands, the bias and, optionally, the two tensors of an edge term."""
        operands, bias, edge_tensors = AttentionOperands(*tensors[:4]), tensors[4], tensors[5:]
        edge_term = EdgeTerm(*edge_tensors) if edge_tensors else None
        out, log_sums = compute_forward(pattern, operands, settings, bias, edge_term)
        ctx.pattern, ctx.settings, ctx.is_shared = pattern, settings, operands.targets is operands.sources
        ctx.bias_ndim = bias.dim() if ctx.needs_input_grad[6] else 0
        distinct_operands = operands._replace(targets=None) if ctx.is_shared else operands
        ctx.save_for_backward(log_sums, *distinct_operands, *edge_tensors)
        ctx.input_metadata = [get_tensor_metadata(tensor) for tensor in (*operands, *edge_tensors)]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        log_sums, *tensors = ctx.saved_tensors
        operands, edge_tensors = restore_operands(ctx.is_shared, *tensors[:4]), tensors[4:]
        edge_term = EdgeTerm(*edge_tensors) if edge_tensors else None
        for tensor, metadata in zip((*operands, *edge_tensors), ctx.input_metadata, strict=True):
            if tensor is not None:
                check_saved_tensor(tensor, metadata)

        def compute_fused() -> Gradients:
            return compute_fused_gradients(ctx.pattern, operands, ctx.settings, log_sums, grad, edge_term)

        grads, bias_grad = compute_gradients(
            lambda: ctx.pattern, compute_fused, operands, ctx.settings, ctx.bias_ndim, grad, edge_term
        )
        edge_grads = () if edge_term is None else (None, grads[4])
        return None, None, *grads[:4], bias_grad, *edge_grads


def restore_operands(is_shared: bool, sources: Tensor, targets: Tensor | None, *weights: Any) -> AttentionOperands:
    """The operands from saved tensors, where targets that are the sources were saved as None."""
    return AttentionOperands(sources, sources if is_shared else targets, *weights)
