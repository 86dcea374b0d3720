"""Launches the passes of graph attention (csrc/common/attention.h)."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.arguments import NULL
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import WARP, get_kernel
from gnnsparse.kernels.cuda.rows import LOAD_BYTES, make_aligned
from gnnsparse.kernels.dropout import pack_dropout_params
from gnnsparse.kernels.memory import allocate_empty, get_address, get_float_bits, make_contiguous
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from gnnsparse.kernels.scratch import get_scratch
from gnnsparse.kernels.tracing import disable_dispatch

PASSES = ("forward", "target_grad", "source_grad")  # in the order of Pass
TARGET_STATS_SCALARS = 4  # fields of TargetStats
PARTIAL_SCALARS = 4  # RowAccumulator::kScalarCount
CPU_MAX_PACK_LANES = 32
# Every lane of a group repeats an entry's scalar work, so each lane takes this many features where the width allows.
CUDA_FEATURES_PER_LANE = 16


class AttentionOperands(NamedTuple):
    """Features are ``(nodes, heads, width)`` in one dtype, and weights ``(heads, width)`` in its accumulator dtype."""

    sources: Tensor
    targets: Tensor | None
    source_weights: Tensor
    target_weights: Tensor | None  # GAT only: targets without target_weights select GATv2

    @property
    def is_v2(self) -> bool:
        return self.targets is not None and self.target_weights is None


class AttentionSettings(NamedTuple):
    slope: float
    dropout: float = 0.0
    seed: Tensor | None = None  # one int64; None disables dropout


class EdgeTerm(NamedTuple):
    """Adds ``values[e] * weights`` to the argument of the leaky ReLU for entry ``e``."""

    values: Tensor  # (nnz,), in the pattern's entry order
    weights: Tensor  # (heads,) in GAT, (heads, width) in GATv2


class BackwardResult(NamedTuple):
    """The outputs of the two backward passes, as csrc/common/attention.h defines them."""

    source_grad: Tensor  # in GAT it includes the targets' gradient if the targets are the sources
    target_grad: Tensor  # in GAT (targets, heads): the gradient of each target's score term
    weight_grad_terms: Tensor
    edge_grad_terms: Tensor | None


class HeadShape(NamedTuple):
    """How a group of lanes covers one head: the macros ITEMS, LANES and LOADS of csrc/cuda/attention.cu."""

    item_count: int
    lane_count: int
    load_count: int


@disable_dispatch
def run_forward(
    plan: Plan,
    operands: AttentionOperands,
    settings: AttentionSettings,
    bias: Tensor | None,
    edge_term: EdgeTerm | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result plus ``bias``, and the log-sum-exp of the scores for each row and head."""
    sources = operands.sources
    out = allocate_empty(sources, (plan.row_count, *sources.shape[1:]), sources.dtype)
    log_sums = allocate_empty(sources, out.shape[:2], get_accumulator_dtype(sources.dtype))
    _run_pass("forward", plan, edge_term, operands, settings, log_sums, out=out, bias=bias)
    return out, log_sums


@disable_dispatch
def run_backward(
    plan: Plan,
    transposed_plan: Plan,
    entry_ids: Tensor | None,
    operands: AttentionOperands,
    settings: AttentionSettings,
    log_sums: Tensor,
    grad: Tensor,
    edge_term: EdgeTerm | None = None,
) -> BackwardResult:
    """``entry_ids`` maps the transposed pattern's entries to the pattern's. Dropout and ``edge_term`` require it."""
    sources, grad = operands.sources, make_aligned(grad)
    ndim, dtype = (3, sources.dtype) if operands.is_v2 else (2, log_sums.dtype)
    target_stats = allocate_empty(sources, (*log_sums.shape, TARGET_STATS_SCALARS), log_sums.dtype)
    source_grad = allocate_empty(sources, sources.shape, sources.dtype)
    target_grad = allocate_empty(sources, grad.shape[:ndim], dtype)
    weight_grad_terms = allocate_empty(sources, sources.shape[:ndim], dtype)
    transposed_edge_term = edge_grad_terms = None
    if edge_term is not None:
        assert entry_ids is not None
        transposed_edge_term = edge_term._replace(values=edge_term.values.index_select(0, entry_ids))
        edge_grad_terms = allocate_empty(sources, sources.shape[:ndim], log_sums.dtype)
    common = (operands, settings, make_contiguous(log_sums), grad, target_stats, target_grad)
    _run_pass("target_grad", plan, edge_term, *common, out=target_grad)
    _run_pass(
        "source_grad",
        transposed_plan,
        transposed_edge_term,
        *common,
        out=source_grad,
        weight_grad_terms=weight_grad_terms,
        edge_grad_terms=edge_grad_terms,
        entry_ids=entry_ids,
    )
    return BackwardResult(source_grad, target_grad, weight_grad_terms, edge_grad_terms)


def _run_pass(
    pass_name: str,
    plan: Plan,
    edge_term: EdgeTerm | None,
    operands: AttentionOperands,
    settings: AttentionSettings,
    log_sums: Tensor,
    grad: Tensor | None = None,
    target_stats: Tensor | None = None,
    score_grads: Tensor | None = None,
    *,
    out: Tensor,
    bias: Tensor | None = None,
    weight_grad_terms: Tensor | None = None,
    edge_grad_terms: Tensor | None = None,
    entry_ids: Tensor | None = None,
) -> None:
    if plan.row_count == 0:
        return
    is_v2, dtype, is_cuda = operands.is_v2, operands.sources.dtype, operands.sources.is_cuda
    source_count, head_count, width = operands.sources.shape
    if is_cuda:
        shape = select_head_shape(dtype, width)
        padded_width = math.prod(shape)
    else:
        padded_width = width + CPU_MAX_PACK_LANES
    sum_row_count = 1 if not is_v2 else 2 if edge_grad_terms is None else 3  # feature rows in a partial result
    partial_stride = PARTIAL_SCALARS + padded_width * sum_row_count
    arrival_counters = partial = NULL
    if partial_count := plan.partial_count * head_count:
        partial_bytes = partial_count * partial_stride * log_sums.element_size()
        _owner, arrival_counters, partial = get_scratch(out, partial_count, partial_bytes)

    sources, targets, source_weights, target_weights, bias = [
        None if tensor is None else make_aligned(tensor) for tensor in (*operands, bias)
    ]
    edge_values, edge_weights = (None, None) if edge_term is None else map(make_aligned, edge_term)
    args = structs.AttentionArgs(
        plan=plan.packed_args,
        pass_id=PASSES.index(pass_name),
        is_v2=is_v2,
        head_count=head_count,
        width=width,
        source_count=source_count,
        target_count=log_sums.size(0),
        partial_stride=partial_stride,
        slope=get_float_bits(settings.slope, log_sums.dtype),
        sources=get_address(sources),
        targets=get_address(targets),
        source_weights=get_address(source_weights),
        target_weights=get_address(target_weights),
        log_sums=log_sums.data_ptr(),
        dropout=pack_dropout_params(settings.seed, settings.dropout),
        bias=get_address(bias),
        bias_stride=head_count * width if bias is not None and bias.dim() == 3 else 0,
        grad=get_address(grad),
        target_stats=get_address(target_stats),
        entry_ids=get_address(entry_ids),
        entry_ids_are_int64=entry_ids is not None and entry_ids.dtype is torch.int64,
        targets_are_sources=operands.targets is operands.sources,
        out=out.data_ptr(),
        score_grads=get_address(score_grads),
        weight_grad_terms=get_address(weight_grad_terms),
        partial=partial,
        arrival_counters=arrival_counters,
        edge_values=get_address(edge_values),
        edge_weights=get_address(edge_weights),
        edge_grad_terms=get_address(edge_grad_terms),
    )
    if is_cuda:
        variant = get_cuda_variant(dtype, pass_name, is_v2, settings.seed is not None, edge_term is not None, shape)
        get_kernel(variant, "attention", out.get_device()).launch(plan.task_count * shape.lane_count, args, head_count)
    else:
        cpu.run_kernel(_cpu.attention, dtype, args)


@lru_cache(256)
def select_head_shape(dtype: torch.dtype, width: int) -> HeadShape:
    item_count = math.gcd(width, LOAD_BYTES // dtype.itemsize)
    lane_count = min(1 << ((width - 1) // CUDA_FEATURES_PER_LANE).bit_length(), WARP)
    return HeadShape(item_count, lane_count, -(-width // (item_count * lane_count)))


@cache
def get_cuda_variant(
    dtype: torch.dtype, pass_name: str, is_v2: bool, has_dropout: bool, has_edge_term: bool, shape: HeadShape
) -> Variant:
    return create_variant(
        "attention",
        SCALAR=SCALAR_TYPES[dtype],
        PASS=pass_name,
        V2=int(is_v2),
        HAS_DROPOUT=int(has_dropout),
        HAS_EDGE_TERM=int(has_edge_term),
        ITEMS=shape.item_count,
        LANES=shape.lane_count,
        LOADS=shape.load_count,
    )
