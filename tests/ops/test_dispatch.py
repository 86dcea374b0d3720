"""A product validates each operand once and chooses its route once."""

import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gnnsparse.kernels import fast_path
from gnnsparse.ops.sddmm import sddmm
from gnnsparse.ops.spmm import spmm
from reference import HALF_DTYPES, REDUCTIONS, create_edge_case_pattern, create_small_matrix, get_test_id

PRODUCTS = {
    "spmm": lambda pattern, value, x: spmm(pattern, value, x),
    "spmm with bias": lambda pattern, value, x: spmm(pattern, value, x, "mean", x),
    "max": lambda pattern, value, x: spmm(pattern, value, x, "max"),
    "sddmm": lambda pattern, value, x: sddmm(pattern, x, x),
}


def count_calls(function):
    """The Python calls that `function` makes, by name."""
    counts = Counter()
    sys.setprofile(lambda frame, event, _: counts.update([frame.f_code.co_name] * (event == "call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return counts


def create_operands(device, requires_grad):
    value, x = (torch.rand(shape, device=device, requires_grad=requires_grad) for shape in [(3,), (2, 4)])
    return create_small_matrix(device).storage.pattern, value, x


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_are_checked_once_with_and_without_fast_path(device, name, requires_grad):
    pattern, value, x = create_operands(device, requires_grad)
    operand_count = 3 if name == "spmm with bias" else 2

    first, *_, last = (count_calls(lambda: PRODUCTS[name](pattern, value, x)) for _ in range(5))

    assert (first["check_operand"], first["exceeds_storage"], first["select_route"]) == (
        operand_count,
        operand_count,
        1,
    )
    assert (last["check_operand"], last["exceeds_storage"], last["select_route"]) == (0, operand_count, 0)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_dispatch_mode_sees_one_operator_call_despite_a_fast_path(device, name, requires_grad):
    operands, operators = create_operands(device, requires_grad), []

    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    *_, expected = (PRODUCTS[name](*operands) for _ in range(5))
    with RecordOperators():
        actual = PRODUCTS[name](*operands)

    assert operators.count(torch.ops.gnnsparse.contract.default) == 1
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("feature_shape", [(), (3,)], ids=["vector", "matrix"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_fast_path_gives_the_same_first_and_second_derivatives(device, reduce, feature_shape):
    pattern = create_edge_case_pattern(device, long_row_length=20).storage.pattern
    inputs = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in [(pattern.nnz,), (pattern.column_count, *feature_shape)]
    ]

    def differentiate():
        out = spmm(pattern, *inputs, reduce)
        grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return out, *grads, *torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    expected, *_, actual = (differentiate() for _ in range(4))

    assert count_calls(lambda: spmm(pattern, *inputs, reduce))["check_operand"] == 0
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("name", PRODUCTS)
def test_fast_path_respects_grad_mode_and_checks_storage(device, name):
    pattern, value, x = create_operands(device, requires_grad=True)
    for is_grad_enabled in [False] * 4 + [True, False]:
        with torch.set_grad_enabled(is_grad_enabled):
            assert PRODUCTS[name](pattern, value, x).requires_grad is is_grad_enabled

    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="without memory"):
        PRODUCTS[name](pattern, value, x)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=get_test_id)
def test_fast_path_distinguishes_autocast_dtypes(device, dtype):
    pattern, value, x = create_operands(device, requires_grad=False)
    x, (other_dtype,) = x.to(dtype), set(HALF_DTYPES) - {dtype}

    with torch.autocast(device, dtype):
        *_, counts = (count_calls(lambda: spmm(pattern, value, x)) for _ in range(5))
    with torch.autocast(device, other_dtype):
        out = spmm(pattern, value, x)

    assert counts["check_operand"] == 0
    assert out.dtype is other_dtype


def test_fast_paths_are_bounded_and_a_new_shape_eventually_replaces_an_old_one():
    pattern = create_small_matrix("cpu").storage.pattern
    for width in range(1, 3 * fast_path.MAX_FAST_PATHS):
        spmm(pattern, None, torch.ones(2, width))
    x = torch.ones(2, 100)

    *_, counts = (count_calls(lambda: spmm(pattern, None, x)) for _ in range(fast_path.MISSES_PER_EVICTION + 1))

    assert len(pattern.fast_paths) == fast_path.MAX_FAST_PATHS
    assert counts["check_operand"] == 0


def test_operator_rejects_a_freed_operand_inside_a_func_wrapper(device):
    pattern, value, x = create_operands(device, requires_grad=False)
    x.untyped_storage().resize_(4)

    with pytest.raises(RuntimeError, match=r"without memory|out of bounds for storage"):
        torch.func.grad(lambda x: spmm(pattern, value, x).sum())(x)
