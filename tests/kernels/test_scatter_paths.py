"""Reductions by an unsorted index: bitwise equal to SpMM on the CPU, and independent of item order on a GPU."""

import pytest
import torch

import gnnsparse.scatter
from gnnsparse import SparseTensor
from gnnsparse.kernels.plan import CPU_SPLIT_LENGTH
from gnnsparse.kernels.scatter import CUDA_DTYPES, CUDA_MAX_ELEMENTS, scatter
from reference import assert_rounded_once, get_test_id


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize(
    ("dtype", "index_dtype"), [(torch.float32, torch.int64), (torch.float64, torch.int32)], ids=get_test_id
)
@pytest.mark.parametrize(
    ("item_count", "group_count", "width"), [(0, 0, 2), (0, 3, 2), (9, 4, 0), (257, 5, 3), (3000, 900, 47)]
)
def test_cpu_scatter_is_bitwise_equal_to_spmm(
    cpu_backend, set_threads, item_count, group_count, width, dtype, index_dtype, reduce
):
    x, index = (
        torch.randn(item_count, width, dtype=dtype),
        torch.randint(1, max(group_count - 1, 2), (item_count,), dtype=index_dtype),
    )
    index[::2] = group_count // 2
    x[:1], x[3:4] = torch.nan, -torch.inf
    expected = SparseTensor(row=index, col=torch.arange(item_count), sparse_sizes=(group_count, item_count)).matmul(
        x, reduce
    )
    for thread_count in (1, 2, 3):
        set_threads(thread_count)
        torch.testing.assert_close(
            scatter(x, index, group_count, reduce == "max"), expected, rtol=0, atol=0, equal_nan=True
        )


def test_cpu_scatter_rejects_a_group_longer_than_the_split_length():
    x, index = torch.ones(CPU_SPLIT_LENGTH + 1, 2), torch.zeros(CPU_SPLIT_LENGTH + 1, dtype=torch.int64)
    assert scatter(x, index, 1) is None
    assert scatter(x[1:], index[1:], 1).tolist() == [[CPU_SPLIT_LENGTH] * 2]


@pytest.mark.cuda
@pytest.mark.parametrize("is_max", [False, True])
@pytest.mark.parametrize("dtype", CUDA_DTYPES, ids=get_test_id)
@pytest.mark.parametrize(
    ("item_count", "group_count", "width"), [(0, 0, 2), (0, 3, 2), (9, 4, 0), (257, 5, 3), (3000, 901, 47)]
)
def test_cuda_scatter_is_accurate_at_every_scale_and_order_independent(item_count, group_count, width, dtype, is_max):
    index = torch.randint(1, max(group_count - 1, 2), (item_count,))
    index[::2] = group_count // 2
    min_exponent, max_exponent = (-24, 6) if dtype is torch.float16 else (-145, 118)
    scales = 2.0 ** torch.randint(min_exponent, max_exponent, (group_count, width)).double()
    x = (torch.randn(item_count, width) * scales[index]).to(dtype)
    adj = SparseTensor(row=index, col=torch.arange(item_count), sparse_sizes=(group_count, item_count))
    expected = adj.matmul(x.double(), "max" if is_max else "sum")

    out, order = scatter(x.cuda(), index.cuda(), group_count, is_max).cpu(), torch.randperm(item_count)
    info = torch.finfo(dtype)
    assert ((out - expected).abs() <= info.eps * (expected.abs() + info.smallest_normal) + 1e-7 * scales).all()
    assert torch.equal(scatter(x[order].cuda(), index[order].int().cuda(), group_count, is_max).cpu(), out)


@pytest.mark.cuda
@pytest.mark.parametrize("is_max", [False, True])
def test_cuda_scatter_propagates_non_finite_values(is_max):
    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-45, 0, -2])
    pairs = torch.cartesian_prod(values, values)
    out = scatter(pairs.view(-1, 1).cuda(), torch.arange(2 * len(pairs)).cuda() // 2, len(pairs), is_max)
    expected = pairs.amax(1) if is_max else pairs.sum(1)
    torch.testing.assert_close(out.cpu().squeeze(1), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("item_count", [CUDA_MAX_ELEMENTS, CUDA_MAX_ELEMENTS + 1])
def test_cuda_fixed_point_sum_does_not_overflow_at_the_size_limit(item_count):
    x, index = (
        torch.full((item_count,), -1.9921875, device="cuda"),
        torch.zeros(item_count, dtype=torch.int64, device="cuda"),
    )
    torch.testing.assert_close(gnnsparse.scatter.scatter(x, index), x[:1] * item_count, rtol=1e-3, atol=0)


def test_float16_mean_is_finite_when_its_sum_overflows(device):
    x, index = torch.full((3001, 2), 100.0, device=device).half(), torch.zeros(3001, dtype=torch.int64, device=device)
    assert_rounded_once(gnnsparse.scatter.scatter_mean(x, index, 0), x[:1].double())
