import pytest
import torch
from torch.testing import assert_close

import reference
from gnnsparse import SparseTensor, softmax
from reference import FLOAT_DTYPES, create_edge_case_pattern, get_test_id


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=get_test_id)
@pytest.mark.parametrize("head_shape", [(), (3,)], ids=str)
def test_softmax_matches_reference(device, dtype, head_shape):
    adj = create_edge_case_pattern(device)
    scores = reference.draw_exact((adj.nnz(), *head_shape), dtype, device)
    actual = softmax(adj.set_value(scores)).storage.value()
    expected = reference.softmax(adj, scores.view(adj.nnz(), -1)).view_as(scores)
    assert actual.dtype is dtype
    reference.assert_rounded_once(actual, expected, 64 * expected)


def test_large_and_infinite_scores_give_finite_weights(device):
    scores = torch.tensor([[1e4, 1e4, -1e4], [-1e4, -torch.inf, 0]], device=device)
    expected = torch.tensor([[0.5, 0.5, 0], [1, 0, 0]], device=device)
    assert torch.equal(softmax(SparseTensor.from_dense(scores)).to_dense(), expected)


def test_pattern_without_values_gets_uniform_weights(device):
    adj = create_edge_case_pattern(device, long_row_length=20)
    assert_close(softmax(adj).storage.value(), 1 / adj.storage.rowcount()[adj.storage.row()])


@pytest.mark.parametrize("head_shape", [(), (2,)], ids=str)
def test_softmax_passes_gradcheck_to_second_order(device, head_shape):
    adj = create_edge_case_pattern(device, row_count=7, column_count=7, long_row_length=9)
    scores = torch.randn(adj.nnz(), *head_shape, dtype=torch.float64, device=device, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda value: softmax(adj.set_value(value)).storage.value(), [scores], fast_mode=True)


def test_integer_values_are_rejected():
    with pytest.raises(TypeError, match="floating-point values"):
        softmax(reference.create_small_matrix("cpu", torch.int64))
