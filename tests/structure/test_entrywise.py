import pytest
import torch

from gnnsparse import SparseTensor, empty_like, randn_like
from reference import assert_valid_pattern, create_edge_case_pattern, draw_exact, get_test_id

NAMES = [
    name for name, member in vars(SparseTensor).items() if "of each element" in str(member.__doc__) and name[0] != "_"
]
COMPLEX_NAMES = ["abs", "angle", "conj", "imag", "log1p", "neg", "real", "sgn", "sin", "sqrt", "tanh"]
CASES = [(name, torch.float64) for name in NAMES if name != "imag"] + [
    (name, torch.complex128) for name in COMPLEX_NAMES
]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=get_test_id)
def test_function_applies_to_summed_duplicates(device, name, dtype):
    pattern = create_edge_case_pattern(device, long_row_length=40)
    value = (draw_exact((pattern.nnz(),), dtype, device) / 2).requires_grad_()
    adj = pattern.set_value(value)
    out, expected = getattr(adj, name)(), getattr(torch, name)(adj.to_dense())
    assert_valid_pattern(out)
    torch.testing.assert_close(out.to_dense(), expected, equal_nan=True)
    if expected.requires_grad:
        weights = draw_exact(expected.shape, expected.dtype, device)
        gradients = (torch.autograd.grad(item, value, weights) for item in (out.to_dense(), expected))
        torch.testing.assert_close(*gradients, equal_nan=True)


def test_result_dtype_matches_torch(device):
    index = torch.zeros(4, dtype=torch.int64, device=device)
    pattern = SparseTensor(row=index, col=index)
    for adj in (pattern, pattern.fill_value(1, torch.int8), pattern.fill_value(1, torch.bfloat16)):
        torch.testing.assert_close(adj.sqrt().to_dense(), adj.to_dense().sqrt())
        torch.testing.assert_close(abs(-adj).to_dense(), adj.to_dense())


def test_pattern_is_shared_unless_duplicates_are_merged(device):
    with_duplicates = create_edge_case_pattern(device, long_row_length=40)
    distinct = with_duplicates.coalesce()
    assert (
        with_duplicates.neg().storage.pattern
        is with_duplicates.conj().storage.pattern
        is with_duplicates.storage.pattern
    )
    assert distinct.sin().storage.pattern is distinct.storage.pattern


@pytest.mark.parametrize("like", [empty_like, randn_like])
def test_like_functions_share_pattern(device, like):
    pattern = create_edge_case_pattern(device)
    heads = pattern.set_value(torch.ones(pattern.nnz(), 2, dtype=torch.float64, device=device))
    for adj in (pattern, heads):
        new = like(adj)
        assert new.storage.pattern is adj.storage.pattern and (new.shape, new.dtype()) == (adj.shape, adj.dtype())
    learned = like(heads, dtype=torch.float16, requires_grad=True).storage.value()
    assert learned.dtype is torch.float16 and learned.requires_grad and learned.is_leaf


def test_randn_like_is_standard_normal(device):
    std, mean = torch.std_mean(randn_like(create_edge_case_pattern(device)).storage.value())
    assert abs(mean) < 0.1 and abs(std - 1) < 0.1
