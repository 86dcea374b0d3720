"""The fused attention kernels against the float64 reference."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gnnsparse
import reference
from gnnsparse import SparseTensor
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.kernels.scalars import get_accumulator_dtype
from gnnsparse.ops.attention import MAX_HEAD_WIDTH, EdgeTerm, attend, create_settings
from gnnsparse.ops.attention_unfused import attend_unfused
from reference import FLOAT_DTYPES, create_edge_case_pattern, get_test_id, to_double

SLOPE = 0.25
NO_DROPOUT = AttentionSettings(SLOPE)
parametrize_version = pytest.mark.parametrize("is_v2", [False, True], ids=["gat", "gatv2"])


def create_operands(adj, is_v2, dtype=torch.float32, heads=3, width=8):
    """Scores are exact in fp32, so none changes its sign, and with it its slope, by rounding."""
    device, head = adj.device(), (heads, width)
    features = [reference.draw_exact((node_count, *head), dtype, device) for node_count in reversed(adj.sparse_sizes())]
    weights = [
        reference.draw_exact(head, get_accumulator_dtype(dtype), device) / (1 << width.bit_length() // 2)
        for _ in range(2)
    ]
    sources, targets, source_weights, target_weights = (tensor.requires_grad_() for tensor in (*features, *weights))
    return AttentionOperands(sources, targets, source_weights, None if is_v2 else target_weights)


def compute_outputs(out, operands, grad):
    leaves = [tensor for tensor in operands if tensor is not None]
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def attend_fused(adj, operands, settings=NO_DROPOUT, bias=None):
    return attend(adj.storage.pattern, False, operands, settings, bias)


def assert_matches_reference(adj, operands, settings=NO_DROPOUT, factors=1):
    out = attend_fused(adj, operands, settings)
    grad = reference.draw_exact(out.shape, out.dtype, out.device)
    float64_operands = [None if tensor is None else to_double(tensor.detach()).requires_grad_() for tensor in operands]
    expected = compute_outputs(reference.attention(adj, *float64_operands, SLOPE, factors), float64_operands, grad)
    max_term_count = max(int(adj.storage.rowcount().max()), operands.sources.size(2))
    rounding, sum_error = torch.finfo(out.dtype).eps, max_term_count * torch.finfo(get_accumulator_dtype(out.dtype)).eps
    for index, (actual, expected_tensor) in enumerate(zip(compute_outputs(out, operands, grad), expected, strict=True)):
        # The weights' gradients are sums of one rounded term per node; everything else is rounded once or twice.
        error = (sum_error + 2 * rounding * (index > 2)) * float(expected_tensor.abs().max().clamp(min=1))
        assert_close(to_double(actual), expected_tensor, rtol=rounding, atol=error)


@parametrize_version
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 6), (2, 47), (2, 64)], ids=str)
def test_forward_and_backward_match_reference_for_dtype_and_width(backend, is_v2, dtype, heads, width):
    adj = create_edge_case_pattern(backend)
    assert_matches_reference(adj, create_operands(adj, is_v2, dtype, heads, width))


@parametrize_version
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 520), (torch.float32, 1100)], ids=get_test_id)
def test_wide_heads_match_reference(device, is_v2, dtype, width):
    adj = create_edge_case_pattern(device, long_row_length=150)
    assert_matches_reference(adj, create_operands(adj, is_v2, dtype, 2, width))


@parametrize_version
@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_is_the_same_in_all_passes_and_unfused(backend, is_v2, p):
    adj = create_edge_case_pattern(backend)
    operands, settings = create_operands(adj, is_v2), create_settings(SLOPE, p, adj.device())
    dropped, undropped = (
        attend_unfused(adj.storage.pattern, operands, options)[1].detach() for options in (settings, NO_DROPOUT)
    )
    is_retained = dropped > 0
    assert float(is_retained.float().mean()) == pytest.approx(1 - p, abs=0.02)
    assert_close(dropped[is_retained] * (1 - p), undropped[is_retained])
    assert_matches_reference(adj, operands, settings, to_double(is_retained) / (1 - p) if p < 1 else 0)


@parametrize_version
def test_large_scores_give_finite_and_correct_results(backend, is_v2):
    adj = create_edge_case_pattern(backend)
    sources, targets, *weights = create_operands(adj, is_v2)
    weights = [None if tensor is None else (tensor.detach() * 8192).requires_grad_() for tensor in weights]
    operands = AttentionOperands(sources, targets, *weights)
    out = attend_fused(adj, operands)
    assert_close(to_double(out), reference.attention(adj, *operands, SLOPE), rtol=1e-5, atol=1e-5)
    assert all(bool(tensor.isfinite().all()) for tensor in compute_outputs(out, operands, torch.ones_like(out)))


@parametrize_version
def test_tied_scores_share_the_gradient_when_log_sum_exp_is_rounded(backend, is_v2):
    adj, features = reference.create_long_row(4, backend), torch.ones(4, 1, 8, device=backend, requires_grad=True)
    weights = torch.full((1, 8), 2.0**24, device=backend)
    out = attend_fused(adj, AttentionOperands(features, features.detach()[:1], weights, None if is_v2 else weights))
    assert torch.equal(torch.autograd.grad(out.sum(), features)[0], torch.full_like(features, 0.25))


@parametrize_version
def test_weight_gradient_may_exceed_the_float16_range(device, is_v2):
    adj = SparseTensor.from_dense(torch.ones(2, 2, device=device))
    block_diagonal = gnnsparse.cat([adj] * 3000, dim=(0, 1))
    sources = torch.tensor([-1, 1], dtype=torch.float16, device=device).repeat(3000).view(-1, 1, 1)
    weights = torch.zeros(1, 1, device=device, requires_grad=True)
    out = attend_fused(
        block_diagonal,
        AttentionOperands(sources, sources * 0, weights, None if is_v2 else weights.detach()),
        AttentionSettings(1.0),
    )
    assert torch.autograd.grad(out, weights, torch.full_like(out, 32))[0] == 6000 * 32


@parametrize_version
def test_a_nan_reaches_only_its_neighbours_and_head(backend, is_v2):
    adj = create_edge_case_pattern(backend)
    operands = create_operands(adj, is_v2, width=6)
    operands.sources.data[7, 1, 0] = torch.nan
    expected = torch.zeros(adj.size(0), 3, 6, dtype=torch.bool, device=backend)
    expected[adj.to_dense()[:, 7] > 0, 1] = True
    assert torch.equal(attend_fused(adj, operands).isnan(), expected)


@parametrize_version
def test_results_are_bitwise_equal_across_plans_and_thread_counts(device, is_v2, set_threads):
    adj = create_edge_case_pattern(device, row_count=900, column_count=800)
    operands, settings = create_operands(adj, is_v2), create_settings(SLOPE, 0.5, adj.device())
    grad, results = torch.randn(900, 3, 8, device=device), []
    for threads in (1, 2, 3, 1):
        set_threads(threads)
        results.append(compute_outputs(attend_fused(adj, operands, settings), operands, grad)[:3])
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


@parametrize_version
@pytest.mark.parametrize("sizes", [(0, 0), (0, 4), (4, 0), (4, 4)], ids=str)
def test_empty_pattern_gives_the_bias_and_zero_gradients(device, is_v2, sizes):
    adj = SparseTensor.from_dense(torch.zeros(sizes, device=device))
    operands, bias = create_operands(adj, is_v2), torch.randn(3, 8, device=device)
    out, *grads = compute_outputs(
        attend_fused(adj, operands, bias=bias), operands, torch.ones(sizes[0], 3, 8, device=device)
    )
    assert torch.equal(out, bias.expand(sizes[0], 3, 8))
    assert not any(bool(grad.any()) for grad in grads)


@parametrize_version
@pytest.mark.parametrize("is_shared", [False, True], ids=["separate", "shared"])
def test_first_and_second_derivatives_with_dropout(device, is_v2, is_shared):
    adj = create_edge_case_pattern(device, row_count=7, column_count=7, long_row_length=9)
    settings = create_settings(SLOPE, 0.3, adj.device())
    shapes = [(7, 2, 3), (7, 2, 3), (2, 3), (2, 3), (2, 3)]
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]

    def function(sources, targets, source_weights, target_weights, bias):
        targets = sources if is_shared else targets + sources  # one operand computed from another
        return attend_fused(
            adj, AttentionOperands(sources, targets, source_weights, None if is_v2 else target_weights), settings, bias
        )

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_unaligned_and_strided_operands(device):
    adj = create_edge_case_pattern(device, long_row_length=20)
    operands = create_operands(adj, is_v2=False)
    shifted = [torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor) for tensor in operands]
    strided = [tensor.mT.contiguous().mT for tensor in operands]
    for tensors in (shifted, strided):
        assert torch.equal(attend_fused(adj, AttentionOperands(*tensors)), attend_fused(adj, operands))


def test_invalid_operands_are_rejected(device):
    adj = create_edge_case_pattern(device, long_row_length=20)
    operands = create_operands(adj, is_v2=False)
    for change, error, message in [
        ({"sources": operands.sources[1:]}, ValueError, r"the sources must be torch.float32 of shape \(29, 3, 8\)"),
        ({"targets": operands.targets.double()}, ValueError, "the targets must be torch.float32"),
        ({"target_weights": operands.target_weights[1:]}, ValueError, "the attention parameter"),
        ({"sources": operands.sources.long()}, TypeError, "needs features of float16"),
        ({"sources": torch.zeros(29, 1, MAX_HEAD_WIDTH + 1, device=device)}, ValueError, "1 to 16,384 features"),
    ]:
        with pytest.raises(error, match=message):
            attend_fused(adj, operands._replace(**change))


def create_edge_term(adj, operands):
    head = operands.source_weights.shape
    values = reference.draw_exact((adj.nnz(),), operands.source_weights.dtype, adj.device())
    weights = reference.draw_exact(head if operands.is_v2 else head[:1], values.dtype, adj.device()) / 2
    return EdgeTerm(values, weights.requires_grad_())


def attend_with_edges(adj, operands, edge_term, settings=NO_DROPOUT):
    return attend(adj.storage.pattern, False, operands, settings, edge_term=edge_term)


def assert_edge_term_matches_unfused(adj, operands, settings=NO_DROPOUT):
    is_shared, edge_term = operands.targets is operands.sources, create_edge_term(adj, operands)
    out = attend_with_edges(adj, operands, edge_term, settings)
    grad = reference.draw_exact(out.shape, out.dtype, out.device)
    leaves = [*operands, edge_term.weights]
    float64_leaves = [None if tensor is None else tensor.detach().double().requires_grad_() for tensor in leaves]
    if is_shared:
        float64_leaves[1] = float64_leaves[0]
    edge_scores = edge_term.values.double().view(-1, *[1] * edge_term.weights.dim()) * float64_leaves[4]
    expected_out, _ = attend_unfused(adj.storage.pattern, AttentionOperands(*float64_leaves[:4]), settings, edge_scores)

    max_term_count = max(int(adj.storage.rowcount().max()), operands.sources.size(2))
    rounding, sum_error = torch.finfo(out.dtype).eps, max_term_count * torch.finfo(edge_term.values.dtype).eps
    actuals, expecteds = compute_outputs(out, leaves, grad), compute_outputs(expected_out, float64_leaves, grad)
    for index, (actual, expected) in enumerate(zip(actuals, expecteds, strict=True)):
        # These add up rounded terms. The last output, the edge weights' gradient, is never rounded to a half type.
        sums_rounded_terms = (actual.dim() == 2 and index < len(actuals) - 1) or (
            is_shared and index > 0 and actual.dim() == 3
        )
        error = (sum_error + 2 * rounding * sums_rounded_terms) * float(expected.abs().max().clamp(min=1))
        assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=error)


@parametrize_version
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 6), (2, 47), (2, 64)], ids=str)
def test_edge_term_matches_unfused_for_dtype_and_width(backend, is_v2, dtype, heads, width):
    adj = create_edge_case_pattern(backend)  # one row and one column are long enough to be split
    assert_edge_term_matches_unfused(adj, create_operands(adj, is_v2, dtype, heads, width))


@parametrize_version
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
@pytest.mark.parametrize("is_shared", [False, True], ids=["separate", "shared"])
def test_edge_term_matches_unfused_with_dropout(backend, is_v2, dtype, is_shared):
    adj = create_edge_case_pattern(backend, 31, 31)
    operands = create_operands(adj, is_v2, dtype)
    operands = operands._replace(targets=operands.sources) if is_shared else operands
    assert_edge_term_matches_unfused(adj, operands, create_settings(SLOPE, 0.3, adj.device()))


def test_edge_term_matches_unfused_for_gat_without_targets(backend):
    adj = create_edge_case_pattern(backend)
    assert_edge_term_matches_unfused(adj, create_operands(adj, False)._replace(targets=None, target_weights=None))


@parametrize_version
def test_edge_term_matches_unfused_for_wide_heads(device, is_v2):
    adj = create_edge_case_pattern(device, 37, 29, 150)
    assert_edge_term_matches_unfused(adj, create_operands(adj, is_v2, torch.float32, 2, 1100))


@parametrize_version
def test_zero_edge_weights_give_the_unweighted_result_bitwise(backend, is_v2):
    adj = create_edge_case_pattern(backend)
    operands = create_operands(adj, is_v2)
    values, weights = create_edge_term(adj, operands)
    grad = torch.randn(adj.size(0), 3, 8, device=backend)
    actual = compute_outputs(attend_with_edges(adj, operands, EdgeTerm(values, weights * 0)), operands, grad)
    assert_close(actual, compute_outputs(attend_fused(adj, operands), operands, grad), rtol=0, atol=0)


@parametrize_version
def test_edge_weight_gradient_is_bitwise_equal_across_plans_and_thread_counts(device, is_v2, set_threads):
    # Above 32,768 elements, the order of torch.sum would depend on the thread count.
    source_ids = torch.arange(100_000, device=device)
    adj = SparseTensor(row=source_ids % 900, col=source_ids)
    operands = create_operands(adj, is_v2, heads=1, width=1)
    edge_term, grad, results = create_edge_term(adj, operands), torch.randn(900, 1, 1, device=device), []
    for thread_count in (1, 2, 3, 1):
        set_threads(thread_count)
        results.append(compute_outputs(attend_with_edges(adj, operands, edge_term), [edge_term.weights], grad))
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


@parametrize_version
def test_edge_values_beyond_the_float16_range_give_finite_gradients(device, is_v2):
    adj = create_edge_case_pattern(device, 37, 29, 20)
    operands = create_operands(adj, is_v2, torch.float16)
    values, weights = create_edge_term(adj, operands)
    out = attend_with_edges(adj, operands, EdgeTerm(values * 2**22, weights))
    assert all(tensor.isfinite().all() for tensor in compute_outputs(out, [*operands, weights], torch.ones_like(out)))


@parametrize_version
@pytest.mark.parametrize("sizes", [(0, 0), (0, 4), (4, 0), (4, 4)], ids=str)
def test_edge_term_on_an_empty_pattern_gives_zeros(device, is_v2, sizes):
    adj = SparseTensor.from_dense(torch.zeros(sizes, device=device))
    operands = create_operands(adj, is_v2)
    edge_term = create_edge_term(adj, operands)
    out = attend_with_edges(adj, operands, edge_term)
    assert not any(
        tensor.any() for tensor in compute_outputs(out, [*operands, edge_term.weights], torch.ones_like(out))
    )


@parametrize_version
@pytest.mark.parametrize("is_shared", [False, True], ids=["separate", "shared"])
def test_edge_term_has_first_and_second_derivatives(device, is_v2, is_shared):
    adj = create_edge_case_pattern(device, 7, 7, 9)
    settings, values = create_settings(SLOPE, 0.3, adj.device()), torch.randn(adj.nnz(), device=device)
    shapes = [(7, 2, 3), (7, 2, 3), (2, 3), (2, 3), (2, 3), (2, 3) if is_v2 else (2,)]
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]

    def compute(sources, targets, source_weights, target_weights, bias, edge_weights):
        targets = sources if is_shared else targets
        operands = AttentionOperands(sources, targets, source_weights, None if is_v2 else target_weights)
        return attend(adj.storage.pattern, False, operands, settings, bias, EdgeTerm(values, edge_weights))

    assert torch.autograd.gradcheck(compute, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(compute, leaves, fast_mode=True)
    differentiable, fused = (
        torch.autograd.grad(compute(*leaves).sum(), leaves[-1], create_graph=flag) for flag in (True, False)
    )
    assert_close(differentiable, fused)


@parametrize_version
def test_edge_term_accepts_strided_tensors_of_another_dtype(device, is_v2):
    adj = create_edge_case_pattern(device, 37, 29, 20)
    operands = create_operands(adj, is_v2)
    edge_term = create_edge_term(adj, operands)
    results = []
    for dtype in (torch.float32, torch.float64):
        strided = EdgeTerm(*(torch.stack([tensor, -tensor], -1).to(dtype)[..., 0] for tensor in edge_term))
        results.append(attend_with_edges(adj, operands, strided))
    results.append(attend_with_edges(adj, operands, edge_term))
    outputs = [compute_outputs(out, [edge_term.weights], torch.ones_like(out)) for out in results]
    assert_close(outputs[:2], [outputs[2]] * 2, rtol=0, atol=0)


def test_invalid_edge_terms_are_rejected(device):
    adj = create_edge_case_pattern(device, 37, 29, 20)
    operands = create_operands(adj, is_v2=False)
    values, weights = edge_term = create_edge_term(adj, operands)
    for invalid, message in [
        (EdgeTerm(values[1:], weights), rf"edge_term.values must be real and of shape \({adj.nnz()},\)"),
        (EdgeTerm(values, operands.source_weights), r"edge_term.weights must be real and of shape \(3,\)"),
        (EdgeTerm(values.clone().requires_grad_(), weights), "edge_term.values must not require grad"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend_with_edges(adj, operands, invalid)
    with pytest.raises(ValueError, match="requires self_loops=False"):
        attend(adj.storage.pattern, True, operands, NO_DROPOUT, edge_term=edge_term)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="has no edge_term"):
        attend_with_edges(adj, operands, edge_term)


def test_modifying_edge_values_before_backward_is_an_error(device):
    adj = create_edge_case_pattern(device, 37, 29, 20)
    operands = create_operands(adj, is_v2=False)
    edge_term = create_edge_term(adj, operands)
    out = attend_with_edges(adj, operands, edge_term)
    edge_term.values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
