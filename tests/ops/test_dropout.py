import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gnnsparse.nn import relu_dropout
from reference import FLOAT_DTYPES, get_test_id


@pytest.mark.parametrize("element_count", [0, 1, 63, 64, 1001, 40_003])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
def test_elements_and_gradients_are_zeroed_or_scaled(backend, dtype, element_count):
    x = torch.randn(element_count + 1, device=backend).to(dtype)[1:].requires_grad_()
    grad = torch.randn_like(x)
    out = relu_dropout(x, 0.75)
    out.backward(grad)
    is_retained = out != 0
    assert not (is_retained & (x <= 0)).any()
    assert torch.equal(out, 4 * x * is_retained)
    assert torch.equal(x.grad, 4 * grad * is_retained)
    assert torch.equal(relu_dropout(x, 0.75, training=False), x.relu())


@pytest.mark.parametrize("p", [0.1, 0.5, 0.99])
def test_mask_is_independent_across_elements_and_calls(backend, p):
    x = torch.ones(4096, 256, device=backend)
    centered_mask, second_mask = (relu_dropout(x, p).ne(0).double() - (1 - p) for _ in range(2))
    variance = p * (1 - p)
    assert centered_mask.mean().abs() < 5 * (variance / x.numel()) ** 0.5
    assert centered_mask.mean(0).abs().max() < 5.5 * (variance / 4096) ** 0.5
    for other in (
        second_mask,
        *(centered_mask.flatten().roll(shift).view_as(x) for shift in (1, 2, 8, 64, 256, 65536)),
    ):
        assert (centered_mask * other).mean().abs() < 5 * variance / x.numel() ** 0.5


def test_mask_depends_on_seed_but_not_thread_count(backend, set_threads):
    x, results = torch.randn(300, 200, device=backend).t(), []
    for thread_count in (1, 3):
        set_threads(thread_count)
        torch.manual_seed(5)
        results.append(relu_dropout(x))
    assert torch.equal(*results)


def test_checkpointing_redraws_the_same_mask(device):
    x = torch.rand(500, device=device, requires_grad=True)
    out = checkpoint(relu_dropout, x, use_reentrant=False)
    out.sum().backward()
    assert torch.equal(x.grad, 2.0 * (out != 0))


def test_gradcheck_passes_to_second_order(device):
    def apply_with_seed(x):
        torch.manual_seed(0)
        return relu_dropout(x, 0.3) ** 2

    x = torch.randn(3, 9, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(apply_with_seed, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(apply_with_seed, x)


def test_nan_propagates_and_p_may_be_one(backend):
    x = torch.tensor([torch.nan] * 50 + [1.0], device=backend)
    assert relu_dropout(x, 0.9)[:50].isnan().all()
    assert relu_dropout(x, 1.0)[50] == 0


@pytest.mark.cuda
def test_cuda_graph_replay_draws_a_new_mask():
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = relu_dropout(x)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_invalid_probability_and_dtype_are_rejected():
    with pytest.raises(ValueError, match=r"between 0 and 1; got 1\.5"):
        relu_dropout(torch.ones(2), 1.5)
    with pytest.raises(TypeError, match=r"torch\.int64"):
        relu_dropout(torch.arange(2))
