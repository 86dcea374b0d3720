from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gnnsparse
import reference
from reference import assert_rounded_once, create_edge_case_pattern, draw_exact

pytestmark = pytest.mark.cuda


@pytest.fixture
def operands():
    adj = create_edge_case_pattern("cuda")
    return adj, draw_exact((adj.size(1), 40), torch.float32, "cuda")


def test_spmm_is_ordered_after_previous_work_on_its_stream(operands):
    adj, x = operands
    adj @ x  # compile first, since the delay of compiling would hide a race
    delayed_x = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = adj @ delayed_x.copy_(x)
    torch.cuda.synchronize()
    assert_rounded_once(out, reference.spmm(adj, None, x))


def test_spmm_runs_in_a_thread_without_a_cuda_context(operands):
    adj, x = operands
    expected = [adj @ x for _ in range(4)][-1]
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(adj.matmul, x).result(), expected)


@pytest.mark.parametrize("calls_before", [0, 5])
def test_captured_spmm_replays_with_new_features(operands, calls_before):
    adj, x = operands
    for _ in range(calls_before):
        adj @ x
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = [adj @ x for _ in range(4)][-1]
    for _ in range(4):  # eager calls must neither use what the capture built nor free what it reads
        assert_rounded_once(adj @ x, reference.spmm(adj, None, x))
    x.copy_(draw_exact(x.shape, x.dtype, "cuda"))
    graph.replay()
    assert_rounded_once(out, reference.spmm(adj, None, x))


def test_first_spmm_does_not_synchronize(operands):
    adj, x = operands
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = adj @ x
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_rounded_once(out, reference.spmm(adj, None, x))


def test_spmm_with_more_slices_than_one_grid_dimension():
    adj = reference.create_small_matrix("cuda")
    x = draw_exact((2, 32 * 70_000 + 1), torch.float32, "cuda")
    assert torch.equal(adj @ x, adj.to_dense() @ x)


def test_spmm_and_sddmm_with_more_than_int32_max_feature_elements():
    node_count, width, degree = 8_700_000, 256, 8
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    col = torch.randint(node_count, (node_count, degree), device="cuda").sort().values
    adj = gnnsparse.SparseTensor(rowptr=torch.arange(node_count + 1, device="cuda") * degree, col=col.flatten())
    assert adj.nnz() > 2**26
    x = torch.empty(adj.size(1), width, dtype=torch.bfloat16, device="cuda").random_(-3, 4)
    out = adj @ x
    dots = gnnsparse.sddmm(adj, out, x).storage.value().view(node_count, degree)
    for rows in (slice(0, 1000), slice(-1000, None)):
        sources = x[col[rows]].double()
        assert_rounded_once(out[rows], sources.sum(1))
        assert_rounded_once(dots[rows], (out[rows, None] * sources).sum(2))


def test_concurrent_streams_do_not_share_scratch_memory(operands):
    adj, x = operands
    expected = [adj @ (x * factor) for factor in range(4)]
    torch.cuda.synchronize()
    results, streams = [], [torch.cuda.Stream() for _ in expected]
    for factor, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that the streams' products run together
            results.append([adj @ (x * factor) for _ in range(50)])
    torch.cuda.synchronize()
    assert all(
        torch.equal(out, expected_out) for outs, expected_out in zip(results, expected, strict=True) for out in outs
    )


@pytest.mark.parametrize("width", [1, 3, 600, 20_000])
def test_row_lengths_near_split_boundaries_with_implicit_and_explicit_plans(width):
    lengths = torch.tensor([0, 1, 63, 64, 65, 127, 128, 129, 192, 700])[torch.randint(10, (1000,))]
    rowptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    adj = gnnsparse.SparseTensor(rowptr=rowptr, col=torch.randint(50, (int(rowptr[-1]),))).cuda()
    x = draw_exact((50, width), torch.float32, "cuda")
    expected = adj.to_dense() @ x
    assert all(torch.equal(adj @ x, expected) for _ in range(5))
