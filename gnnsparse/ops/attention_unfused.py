"""Graph attention composed of general operations. It stores tensors for each entry, and supports all of autograd."""

import torch
from torch import Tensor
from torch.nn.functional import dropout, leaky_relu

from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.dropout import compute_factors
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.ops.heads import spmm_per_head
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import gather_at_entries
from gnnsparse.ops.softmax import softmax_rows
from gnnsparse.pattern import Pattern


def attend_unfused(
    pattern: Pattern,
    operands: AttentionOperands,
    settings: AttentionSettings,
    edge_term: Tensor | None = None,
    reduce: str = "sum",
    repeats_fused: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the result and the attention weights. The arguments are those of ``compute_attention_weights``."""
    weights = compute_attention_weights(pattern, operands, settings, edge_term, repeats_fused)
    return aggregate_heads(pattern, weights, operands.sources, reduce), weights


def compute_attention_weights(
    pattern: Pattern,
    operands: AttentionOperands,
    settings: AttentionSettings,
    edge_term: Tensor | None = None,
    repeats_fused: bool = False,
) -> Tensor:
    """Return the ``(nnz, heads)`` weights after dropout.

    ``edge_term`` is added before the leaky ReLU. Its shape is ``(nnz, heads)`` in GAT and ``(nnz, heads, width)`` in
    GATv2. ``repeats_fused`` requires the dropout mask of the fused kernels, even under a transform.
    """
    source_term, target_term = compute_node_terms(operands)
    total = gather_at_entries(pattern, source_term, 1)
    if target_term is not None:
        total = total + gather_at_entries(pattern, target_term, 0)
    scores = compute_scores(total, edge_term, settings.slope, operands.source_weights if operands.is_v2 else None)
    weights = softmax_rows(pattern, scores)
    if settings.seed is None:
        return weights
    if requires_dispatcher() and not repeats_fused:  # vmap may need a separate mask for each sample.
        return dropout(weights, settings.dropout)
    return weights * compute_factors(weights.shape, weights.dtype, settings.dropout, settings.seed)


def compute_node_terms(operands: AttentionOperands) -> tuple[Tensor, Tensor | None]:
    """Return what each source and each target adds to a score before the leaky ReLU, in the accumulator dtype."""

    def compute_term(features: Tensor, weights: Tensor | None) -> Tensor:
        features = cast(features, operands.source_weights.dtype)
        return features if weights is None else (features * weights).sum(-1)

    source_term = compute_term(operands.sources, None if operands.is_v2 else operands.source_weights)
    return source_term, None if operands.targets is None else compute_term(operands.targets, operands.target_weights)


def compute_scores(node_terms: Tensor, edge_term: Tensor | None, slope: float, v2_weights: Tensor | None) -> Tensor:
    """Return the ``(edges, heads)`` scores from the sum of each edge's node terms."""
    activated = leaky_relu(node_terms if edge_term is None else node_terms + edge_term, slope)
    return activated if v2_weights is None else (activated * v2_weights).sum(-1)


def aggregate_heads(pattern: Pattern, weights: Tensor, sources: Tensor, reduce: str) -> Tensor:
    with torch.autocast(pattern.device.type, enabled=False):
        return spmm_per_head(pattern, weights, sources, reduce)
