"""gnnsparse.scatter against loops over the groups, and against torch_scatter where that is installed."""

import inspect
import itertools

import pytest
import torch
from torch import tensor

from gnnsparse import scatter
from reference import HALF_DTYPES, draw_exact, get_test_id

GROUP_COUNT = 6
# The shapes of src and index, and the dimension.
LAYOUTS = [
    ((40,), (40,), -1),
    ((40, 5), (40,), 0),
    ((3, 20, 2), (20,), 1),
    ((3, 20, 2), (1, 20), -2),
    ((3, 20, 2), (3, 20), 1),
    ((20, 2, 3), (20, 1, 3), 0),
    ((2, 20), (2, 20), 1),
    ((0, 3), (0,), 0),
    ((9, 0), (9,), 0),
    ((0, 9), (0, 9), 1),
]
REFERENCES = {
    "sum": torch.sum,
    "mean": lambda items: items.sum() / max(len(items), 1),
    "mul": torch.prod,
    "min": lambda items: items.min(0).values if len(items) else items.sum(),
    "max": lambda items: items.max(0).values if len(items) else items.sum(),
    "logsumexp": lambda items: items.logsumexp(0) if len(items) else items.sum(),
    "std": lambda items: items.std() if len(items.unique()) > 1 else items.sum() * 0,
}


def build_operands(layout, device):
    """Groups 0 and 5 are empty, and ties and zeros are common."""
    src_shape, index_shape, dim = layout
    src = draw_exact(src_shape, torch.float64, device).requires_grad_()
    return src, torch.randint(1, GROUP_COUNT - 1, index_shape, device=device), dim


def split_vectors(src, index, dim):
    """src and its index as lists of vectors along dim, and the function that restores the shape from such a list."""
    index_dim = dim % src.dim() if index.dim() == 1 else 0
    index = index[(None,) * index_dim + (...,) + (None,) * (src.dim() - index.dim() - index_dim)].expand(src.shape)
    src, index = src.movedim(dim, -1), index.movedim(dim, -1)
    pairs = [(src[position], index[position]) for position in itertools.product(*map(range, src.shape[:-1]))]

    def stack_results(results, length):
        stacked = torch.stack(results) if results else src.flatten()
        return stacked.view(*src.shape[:-1], length).movedim(-1, dim)

    return pairs, stack_results


def reduce_by_loops(function, src, index, dim):
    pairs, stack_results = split_vectors(src, index, dim)
    return stack_results(
        [
            torch.stack([function(line[line_index == group]) for group in range(GROUP_COUNT)])
            for line, line_index in pairs
        ],
        GROUP_COUNT,
    )


def assert_same_with_gradient(actual, expected, src):
    torch.testing.assert_close(actual, expected)
    weights = torch.rand_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, src, weights) for out in (actual, expected)))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("reduce", REFERENCES)
def test_scatter_matches_loop_over_groups(device, layout, reduce):
    src, index, dim = build_operands(layout, device)
    actual = getattr(scatter, f"scatter_{reduce}")(src, index, dim, dim_size=GROUP_COUNT)
    if reduce in ("min", "max"):
        actual, arg = actual
        assert torch.equal(actual, scatter.scatter(src, index.int(), dim, dim_size=GROUP_COUNT, reduce=reduce))
        padded = torch.cat([src, src.sum(dim, keepdim=True) * 0], dim)
        assert_same_with_gradient(padded.gather(dim, arg), reduce_by_loops(REFERENCES[reduce], src, index, dim), src)
    assert actual.is_contiguous()
    assert_same_with_gradient(actual, reduce_by_loops(REFERENCES[reduce], src, index, dim), src)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_softmax_matches_dense_softmax_per_group(device, layout):
    src, index, dim = build_operands(layout, device)

    def expected():
        pairs, stack_results = split_vectors(src, index, dim)
        logs = [
            line.where(line_index[:, None] == line_index, -torch.inf).log_softmax(1).diagonal()
            for line, line_index in pairs
        ]
        return stack_results(logs, src.size(dim))

    assert_same_with_gradient(scatter.scatter_softmax(src + 1000, index, dim), expected().exp(), src)
    assert_same_with_gradient(scatter.scatter_log_softmax(src + 1000, index, dim), expected(), src)


POINTERS = [[0, 0, 3, 4, 4, 9, 9], [2, 2, 3, 4, 4, 7, 7]]


@pytest.mark.parametrize(
    ("shape", "pointers"),
    [((9,), POINTERS[0]), ((9, 3), POINTERS[1]), ((2, 9, 3), POINTERS[:1]), ((2, 9, 3), POINTERS)],
    ids=["vector", "a part", "broadcast", "batch"],
)
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segment_and_gather_functions_match_loop(device, shape, pointers, reduce):
    src, indptr = draw_exact(shape, torch.float64, device).requires_grad_(), tensor(pointers, device=device)
    dim = indptr.dim() - 1
    index = (torch.arange(9, device=device)[:, None] >= indptr[..., None, :]).sum(-1) - 1  # -1 and 6 are outside
    expected = reduce_by_loops(REFERENCES[reduce], src, index, dim)
    assert_same_with_gradient(scatter.segment_csr(src, indptr, reduce=reduce), expected, src)
    torch.testing.assert_close(scatter.segment_csr(src, indptr, torch.ones_like(expected), reduce), expected)

    group_values = expected.detach().requires_grad_()
    is_inside, index = (index >= 0) & (index < GROUP_COUNT), index.clamp(0, GROUP_COUNT - 1)
    trailing = (..., *[None] * (src.dim() - index.dim()))
    gathered = group_values.gather(dim, index[trailing].expand(shape))
    expected_gather = gathered.where(is_inside[trailing], 7)
    assert torch.equal(scatter.gather_csr(group_values.detach(), indptr, torch.full_like(src, 7)), expected_gather)
    assert_same_with_gradient(
        scatter.gather_csr(group_values, indptr, torch.full_like(src, 7)), expected_gather, group_values
    )
    gathered = group_values.gather(dim, index[trailing].expand(shape))
    assert_same_with_gradient(scatter.gather_coo(group_values, index), gathered, group_values)
    assert_same_with_gradient(
        scatter.segment_coo(src, index, None, GROUP_COUNT, reduce),
        reduce_by_loops(REFERENCES[reduce], src, index, dim),
        src,
    )


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [5, 3, 13]), ("mean", [5, 3, 6.5]), ("mul", [6, 3, 72]), ("min", [2, 3, 3]), ("max", [3, 3, 6])],
)
def test_out_is_included_in_reduction(device, reduce, expected):
    src, index = tensor([2.0, 4.0, 6.0], device=device).double(), tensor([0, 2, 2], device=device)
    out = torch.full_like(src, 3)
    assert scatter.scatter(src, index, out=out, reduce=reduce) is out
    assert out.tolist() == expected
    inputs = src.requires_grad_(), torch.full_like(src, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda src, out: scatter.scatter(src, index, 0, out.clone(), reduce=reduce), inputs)


def test_arg_index_is_length_where_out_supplies_maximum(device):
    src, index = tensor([3.0, 4.0, torch.nan, 1.0], device=device), tensor([0, 1, 2, 2], device=device)
    extrema, arg = scatter.scatter_max(src, index, out=torch.full((4,), 3.0, device=device))
    assert (extrema.nan_to_num(-1).tolist(), arg.tolist()) == ([3, 4, -1, 3], [4, 1, 2, 4])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
def test_half_types_are_summed_in_fp32(device, dtype):
    ones, index = torch.ones(5000, dtype=dtype, device=device), torch.zeros(5000, dtype=torch.int64, device=device)
    one, indptr = ones[:1].clone().requires_grad_(), tensor([0, 5000], device=device)
    gradients = [
        torch.autograd.grad(out, one, ones)[0]
        for out in (scatter.gather_csr(one, indptr), scatter.gather_coo(one, index))
    ]
    sums = (
        scatter.scatter_sum(ones, index),
        scatter.scatter_sum(ones, index, out=ones[:1] * 0),
        scatter.segment_csr(ones, indptr),
    )
    for total in (*sums, *gradients):
        assert torch.equal(total, ones.new_tensor([5000]))
    assert scatter.scatter_mean(ones * 100, index).item() == 100
    assert torch.equal(scatter.scatter_softmax(ones, index), torch.full_like(ones, 1 / 5000))


def test_autocast_does_not_change_result(device):
    src, index = torch.rand(50, 3, device=device), torch.randint(4, (50,), device=device)
    with torch.autocast(device, torch.bfloat16):
        autocast_results = scatter.scatter_sum(src, index, 0), scatter.scatter_softmax(src, index, 0)
    assert all(
        map(torch.equal, autocast_results, (scatter.scatter_sum(src, index, 0), scatter.scatter_softmax(src, index, 0)))
    )


def test_integer_mean_keeps_dtype_and_rounds_like_torch_scatter(device):
    src, index = tensor([-1, -2, 5], dtype=torch.int32, device=device), tensor([0, 0, 1], device=device)
    results = scatter.scatter_mean(src, index), scatter.segment_mean_coo(src, index), scatter.scatter_min(src, index)[0]
    assert [(out.dtype, out.tolist()) for out in results] == [(torch.int32, [first, 5]) for first in (-2, -1, -2)]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_vector_reduction_matches_matrix_reduction(device, reduce):
    src, index = (
        draw_exact((20_003,), torch.float64, device).requires_grad_(),
        torch.randint(1, 9, (20_003,), device=device),
    )
    src.detach()[[5, 7]], index[[5, 7]] = torch.nan, 3
    outs = (
        scatter.scatter(src, index, reduce=reduce),
        scatter.scatter(src[:, None].repeat(1, 2), index, 0, reduce=reduce)[:, 0],
    )
    index.zero_()  # which the gradients must not see
    torch.testing.assert_close(*outs, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(out, src, torch.arange(9).to(out)) for out in outs))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_requires_grad_does_not_change_bits(device, reduce):
    src, indptr = torch.randn(9000, device=device), tensor([0, 3, 3, 40, 700, 9000], device=device)
    index = torch.randint(3, (9000,), device=device)
    for call in (
        lambda x: scatter.segment_csr(x, indptr, reduce=reduce),
        lambda x: scatter.scatter(x, index, reduce=reduce),
    ):
        assert torch.equal(call(src), call(src.clone().requires_grad_()))


def test_modified_pointers_are_detected(device):
    src, indptr = tensor([1.0, 2.0, 4.0], device=device), tensor([0, 1, 3], device=device)
    with torch.inference_mode():
        assert all(scatter.segment_csr(src, indptr).tolist() == [1, 6] for _ in range(4))
    assert scatter.segment_csr(src.repeat(2), indptr).tolist() == [1, 6]
    out = scatter.segment_csr(src.requires_grad_(), indptr)
    indptr.data[1] = 2  # the version counter does not change
    assert torch.autograd.grad(out, src, out.detach())[0].tolist() == [1, 6, 6]
    assert scatter.segment_csr(src, indptr).tolist() == [3, 4]
    assert scatter.gather_csr(src[:2], indptr).tolist() == [1, 1, 2]
    indptr.data[1] = 4
    with pytest.raises(IndexError, match="between 0 and 3"):
        scatter.segment_csr(src, indptr)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_complete_and_partial_segments_give_same_bits(device, reduce, width, dtype):
    src = torch.randn(5001, width, device=device).to(dtype).requires_grad_()
    indptr, grad = tensor([0, 0, 3, 3, 40, 5000, 5000], device=device), torch.randn(6, width, device=device).to(dtype)
    grad[[0, 2, 5]] = torch.nan  # of empty segments
    outs = [scatter.segment_csr(items, indptr, reduce=reduce) for items in (src[:-1], src)]
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out, src, grad)[0] for out in outs))


def test_long_vector_sum_is_accurate():
    src, index = torch.full((1_000_000,), 0.1), torch.zeros(1_000_000, dtype=torch.int64)
    assert scatter.scatter_sum(src, index).item() == pytest.approx(100_000, rel=1e-4)


@pytest.mark.parametrize("width", [1, 8])
def test_result_is_independent_of_thread_count(device, set_threads, width):
    src = torch.randn(50_000, width, device=device, requires_grad=True)
    index = torch.randint(9, (50_000,), device=device)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        out = scatter.scatter_sum(src * scatter.gather_coo(src[:9], index), index, 0)
        results.append(torch.cat([out, *torch.autograd.grad(out.square().sum(), src)]))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, -1), 0),
            IndexError,
            "at least 0 and below .*; got -1",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 0, dim_size=2),
            IndexError,
            "below 2; got 2",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index([0, 1], [0, 1], [2, 0]), 0, dim_size=2),
            IndexError,
            "below 2; got 2",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2)),
            ValueError,
            r"\(3,\) does not fit src of shape \(3, 2\)",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0.0, 1, 2), 0),
            TypeError,
            "int32 or int64 tensor; got torch.float32",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 2),
            IndexError,
            "dim must be between -2 and 1",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 0, dim_size=-1),
            ValueError,
            "dim_size must be between",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 0, reduce="any"),
            ValueError,
            "max, mul; got 'any'",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 0, src.t()),
            ValueError,
            "out must have src's shape",
        ),
        (
            lambda src, build_index: scatter.scatter(src, build_index(0, 1, 2), 0, src.half()),
            TypeError,
            "got torch.float16",
        ),
        (lambda src, build_index: scatter.scatter([1.0], build_index(0)), TypeError, "src must be a dense tensor"),
        (lambda src, build_index: scatter.scatter_softmax(src.long(), build_index(0, 1)), ValueError, "floating-point"),
        (
            lambda src, build_index: scatter.segment_csr(src, build_index(0, 4)),
            IndexError,
            "between 0 and 3, the number of items; got 0 to 4",
        ),
        (
            lambda src, build_index: scatter.segment_csr(src, build_index(0, 2, 1, 3)),
            ValueError,
            "indptr must be non-decreasing",
        ),
        (
            lambda src, build_index: scatter.segment_csr(src, build_index([0, 2], [2, 1], [0, 2])),
            ValueError,
            "indptr must be non-decreasing",
        ),
        (lambda src, build_index: scatter.segment_csr(src, build_index(0, 3), src), ValueError, "out must have size 1"),
        (lambda src, build_index: scatter.gather_csr(src, build_index(0, 3)), ValueError, "src must have size 1"),
        (lambda src, build_index: scatter.gather_coo(src, build_index(3)), IndexError, "below 3; got 3"),
    ],
)
def test_invalid_input_raises_descriptive_error(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 2, device=device), lambda *index: tensor(index, device=device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", scatter.__all__)
def test_function_matches_torch_scatter(name):
    reference = getattr(pytest.importorskip("torch_scatter", reason="needs the peers extra"), name)
    function = getattr(scatter, name)
    signatures = [{p.name: p.default for p in inspect.signature(f).parameters.values()} for f in (function, reference)]
    assert list(signatures[0].items()) == list(signatures[1].items())
    cases = [build_operands(layout, "cpu") for layout in LAYOUTS[:7]]
    if name.endswith("coo"):
        cases = [(src, index.sort().values) for src, index, _ in cases if index.shape == src.shape[: index.dim()]]
    elif name.endswith("csr"):
        shape = (2, GROUP_COUNT if name == "gather_csr" else 9, 3)
        cases = [
            (draw_exact(shape, torch.float64, "cpu").requires_grad_(), tensor([POINTERS[0], [0, 1, 2, 5, 8, 9, 9]]))
        ]
    for src, *arguments in cases:
        src = (src.detach() + 3 + torch.rand_like(src)).requires_grad_()  # its gradients fail at ties and zeros
        expected = reference(src, *arguments)
        torch.testing.assert_close(function(src, *arguments), expected, rtol=1e-5, atol=1e-5)
        if name != "scatter_std":  # its gradient is NaN for a group of one
            outs = [f(src, *arguments) for f in (function, reference)]
            assert_same_with_gradient(*(out[0] if isinstance(out, tuple) else out for out in outs), src)
        if "out" in signatures[0] and name != "scatter_logsumexp":  # it gives NaN for an empty group then
            out = torch.full_like(expected[0] if isinstance(expected, tuple) else expected, 3.5)
            results = [f(src.detach(), *arguments, out=out.clone()) for f in (function, reference)]
            if name in (
                "segment_min_coo",
                "segment_max_coo",
            ):  # where `out` has the extremum, it returns the previous group's arg index
                results = [extrema for extrema, _ in results]
            torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
