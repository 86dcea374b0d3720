"""Every variant of the SpMM and SDDMM kernels against the reference, forward and backward.

The reference stays on the CPU, since compute-sanitizer makes every GPU operation slow.
"""

import pytest
import torch

import gnnsparse
import reference
from gnnsparse.kernels.cuda import rows
from gnnsparse.kernels.plan import TILE_STEPS
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype
from reference import assert_rounded_once, create_edge_case_pattern, draw_exact, get_test_id

OPERANDS = [
    (dtype, value_dtype)
    for dtype in SCALAR_TYPES
    for value_dtype in dict.fromkeys([None, dtype, get_accumulator_dtype(dtype)])
]
CASES = [
    (*operands, reduce)
    for operands in OPERANDS
    for reduce in reference.REDUCTIONS
    if reduce == "sum" or operands[0].is_floating_point or (reduce == "mean") == operands[0].is_complex
]
# A mean's gradient has the only inexact terms here, and the long column sums a thousand of them sequentially.
MEAN_GRADIENT_MAGNITUDE = 500


def get_cpu_widths():
    """Each number of packs in a tile, at each pack size, with a full and a partial last pack; then several tiles."""
    return sorted({1, 2, 3, 47, 100, 300, *(size * packs - packs % 2 for size in (2, 16) for packs in range(2, 17))})


def get_cuda_widths(dtype):
    """Each load size with each number of lanes, and with several slices."""
    max_items = 16 // dtype.itemsize
    narrow = [items * loads for items in (1, 2, 4) if items < max_items for loads in (1, 3, 7, 13, 21, 47)]
    return narrow + [max_items * loads for loads in (1, 2, 3, 7, 13, 32, 70)]


def generate_widths(device, dtype, monkeypatch):
    """Yields widths, followed on a GPU by widths that are padded."""
    yield from get_cpu_widths() if device == "cpu" else get_cuda_widths(dtype)
    max_items = 16 // dtype.itemsize
    if device == "cuda" and max_items > 1:
        monkeypatch.setattr(rows, "PAD_MIN_ENTRIES", 0)
        monkeypatch.setattr(rows, "PAD_MIN_ENTRIES_PER_ROW", 0)
        yield from (max_items * loads - 1 for loads in (1, 2, 3, 7, 13, 32, 70))


def compute_gradients(out, inputs, grad):
    return torch.autograd.grad(out, inputs, grad.to(out))


@pytest.mark.parametrize(("dtype", "value_dtype", "reduce"), CASES, ids=get_test_id)
def test_spmm_and_its_gradients_match_the_reference(backend, dtype, value_dtype, reduce, monkeypatch):
    host_pattern = create_edge_case_pattern("cpu", long_row_length=2300 if backend == "cpu" else 700)
    pattern, differentiable = host_pattern.to(backend), dtype != torch.int64
    for width in generate_widths(backend, dtype, monkeypatch):
        host_inputs = [draw_exact((pattern.size(1), width), dtype, "cpu")]
        host_inputs += [] if value_dtype is None else [draw_exact((pattern.nnz(),), value_dtype, "cpu")]
        wide_inputs = [reference.to_double(tensor).clone().requires_grad_() for tensor in host_inputs]
        inputs = [tensor.to(backend) for tensor in host_inputs]
        x, adj = inputs[0], pattern.set_value(None if value_dtype is None else inputs[1])
        no_grad_out = adj.matmul(x, reduce).cpu()
        for tensor in inputs:
            tensor.requires_grad_(differentiable)

        out = adj.matmul(x, reduce)
        expected = reference.spmm(host_pattern, None if value_dtype is None else wide_inputs[1], wide_inputs[0], reduce)
        assert out.dtype == dtype
        assert torch.equal(out.cpu(), no_grad_out)
        assert_rounded_once(no_grad_out, expected, expected.abs() if reduce == "mean" else 0)
        if differentiable:
            grad = draw_exact(out.shape, dtype, "cpu")
            pairs = zip(
                compute_gradients(out, inputs, grad), compute_gradients(expected, wide_inputs, grad), strict=True
            )
            for actual, expected_grad in pairs:
                assert_rounded_once(actual.cpu(), expected_grad, MEAN_GRADIENT_MAGNITUDE if reduce == "mean" else 0)


@pytest.mark.parametrize("max_length", [3, 30, 60, 120, 400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=get_test_id)
def test_spmv_matches_reference_for_row_lengths(backend, dtype, max_length):
    row = torch.repeat_interleave(torch.cat([torch.randint(max_length, (2000,)), torch.tensor([2100])]))
    adj = gnnsparse.SparseTensor(row=row, col=torch.randint(50, row.shape), value=draw_exact(row.shape, dtype, "cpu"))
    x = draw_exact((50, 1), dtype, "cpu")
    expected, adj, x = reference.spmm(adj, adj.storage.value(), x), adj.to(backend), x.to(backend)
    for _ in range(4):  # with the implicit and the explicit plan
        assert_rounded_once((adj @ x).cpu(), expected)


@pytest.mark.parametrize("empty_row_count", [0, 5000])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_spmv_matches_reference_for_every_tile_boundary_within_a_row(backend, reduce, empty_row_count):
    """Each row, with its end, is one step longer than a tile, so a boundary occurs at every offset in a row."""
    lengths = torch.tensor(
        [0] * empty_row_count + [TILE_STEPS] * (TILE_STEPS + 1) + [40 * TILE_STEPS] + [0] * empty_row_count
    )
    row = torch.repeat_interleave(lengths)
    adj = gnnsparse.SparseTensor(row=row, col=torch.randint(50, row.shape), sparse_sizes=(len(lengths), 50))
    x = draw_exact((50, 1), torch.float32, "cpu")
    expected, adj, x = reference.spmm(adj, None, x, reduce), adj.to(backend), x.to(backend)
    for _ in range(4):
        assert_rounded_once(adj.matmul(x, reduce).cpu(), expected)


@pytest.mark.parametrize("dtype", SCALAR_TYPES, ids=get_test_id)
def test_sddmm_matches_the_reference(backend, dtype, monkeypatch):
    host_pattern = create_edge_case_pattern("cpu", long_row_length=2300)
    pattern = host_pattern.to(backend)
    for width in generate_widths(backend, dtype, monkeypatch):
        left, right = (draw_exact((size, width), dtype, "cpu") for size in pattern.sparse_sizes())
        out = gnnsparse.sddmm(pattern, left.to(backend), right.to(backend)).storage.value()
        assert out.dtype == dtype
        assert_rounded_once(out.cpu(), reference.sddmm(host_pattern, left, right))


@pytest.mark.parametrize("width", [1, 3, 9, 47])
@pytest.mark.parametrize("dtype", reference.FLOAT_DTYPES, ids=get_test_id)
def test_nan_reaches_only_its_neighbours(backend, dtype, width):
    adj = gnnsparse.SparseTensor.from_dense(torch.eye(5, device=backend), has_value=False)
    x = torch.ones(5, width, dtype=dtype, device=backend)
    x[2] = torch.nan
    is_finite = torch.tensor([True, True, False, True, True], device=backend)
    for reduce in reference.REDUCTIONS:
        assert torch.equal(adj.matmul(x, reduce).isfinite(), is_finite[:, None].expand(5, width))
    assert torch.equal(gnnsparse.sddmm(adj, x, x).storage.value().isfinite(), is_finite)


@pytest.mark.parametrize("dtype", reference.HALF_DTYPES, ids=get_test_id)
def test_half_types_convert_exactly_as_torch_does(backend, dtype):
    all_values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend).view(dtype).view(1, -1)
    for factor in [1.0, 1.5, 1 + 2**-8, 1 + 2**-11, 0.3, 2**-10]:
        adj = gnnsparse.SparseTensor.from_dense(torch.tensor([[factor]], device=backend))
        expected = (all_values.float() * factor).to(dtype)
        for reduce in ("sum", "max"):
            torch.testing.assert_close(adj.matmul(all_values, reduce), expected, rtol=0, atol=0, equal_nan=True)
