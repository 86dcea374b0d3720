from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, vmap

from gnnsparse import SparseTensor
from gnnsparse.linalg import factorize, solve, solve_triangular
from linear_systems import make_nonsingular, make_sparse_with_duplicates
from reference import get_test_id

SOLVES = {
    "direct": solve,
    "transposed": partial(solve, transpose=True),
    "factorized": lambda A, b: factorize(A).solve(b),
    "cg": partial(solve, method="cg", rtol=1e-13),
    "bicgstab": partial(solve, method="bicgstab", rtol=1e-13, transpose=True),
    "upper": partial(solve_triangular, upper=True),
    "unit lower transposed": partial(solve_triangular, upper=False, unitriangular=True, transpose=True),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=get_test_id)
@pytest.mark.parametrize("name", SOLVES)
def test_gradients_of_first_and_second_order(device, name, dtype):
    A = make_sparse_with_duplicates(make_nonsingular(4, dtype, device, hermitian=name == "cg"))
    inputs = A.storage.value().requires_grad_(), torch.randn(4, 2, dtype=dtype, device=device, requires_grad=True)

    def function(value, b):
        matrix = A.set_value(value)
        return SOLVES[name](
            matrix + matrix.t().set_value(matrix.t().storage.value().conj()) if name == "cg" else matrix, b
        )

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.complex128), (torch.complex128, torch.float64)], ids=str)
def test_gradients_between_real_and_complex(device, dtypes):
    A = make_sparse_with_duplicates(make_nonsingular(4, dtypes[0], device))
    inputs = A.storage.value().requires_grad_(), torch.randn(4, dtype=dtypes[1], device=device, requires_grad=True)
    assert gradcheck(lambda value, b: solve(A.set_value(value), b), inputs, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=get_test_id)
def test_value_gradient_has_the_value_dtype(device, dtype):
    A = (2 * SparseTensor.eye(2, dtype=dtype, device=device)).requires_grad_()
    solve(A, torch.ones(2, dtype=torch.float64, device=device)).sum().backward()
    torch.testing.assert_close(A.storage.value().grad, torch.full((2,), -0.25, dtype=dtype, device=device))


@pytest.fixture
def problem(device):
    dense = make_nonsingular(3, torch.float64, device) + 0.1
    return SparseTensor.from_dense(dense), dense.flatten(), torch.randn(3, dtype=torch.float64, device=device)


TRANSFORMS = {
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "forward twice": lambda function: jacfwd(jacfwd(function)),
    "reverse over forward": lambda function: jacrev(jacfwd(function)),
    "third order": lambda function: jacfwd(jacrev(jacrev(function))),
    "gradients of a batch": lambda function: (
        lambda value: vmap(grad(lambda member: function(member).sum()))(torch.stack([value, value + 1]))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["direct", "factorized", "bicgstab", "upper"])
def test_torch_func_agrees_with_dense(problem, name, transform):
    A, value, b = problem
    select_matrix = {"bicgstab": torch.t, "upper": torch.triu}.get(name, torch.clone)
    actual = TRANSFORMS[transform](lambda value: SOLVES[name](A.set_value(value), b * value[:3]))(value)
    expected = TRANSFORMS[transform](lambda value: select_matrix(value.view(3, 3)).inverse() @ (b * value[:3]))(value)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["direct", "bicgstab"])
def test_compiled_function_matches_eager_for_changing_values(problem, name):
    A, value, b = problem

    def loss(value):
        return SOLVES[name](A.set_value(value * 2), b).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager")
    for matrix_value in (value.requires_grad_(), value + 1):
        torch.testing.assert_close(
            *((out := call(matrix_value), torch.autograd.grad(out, matrix_value)) for call in (compiled, loss))
        )


def test_export_is_rejected(problem):
    A, _, b = problem
    factors = factorize(A)

    class Model(torch.nn.Module):
        def forward(self, b):
            return factors.solve(b)

    with pytest.raises(RuntimeError, match=r"solve .* cannot be traced or exported"):
        torch.export.export(Model(), (b,))
