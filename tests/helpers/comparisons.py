"""Compares a function, and its gradients, with its reference in double precision."""

import torch

from reference import assert_rounded_once, draw_exact, to_double


def create_tolerance_check(roundings, dtype=None):
    """For results with intermediate rounding: allows `roundings` times eps, relative to max(1, the largest element)."""

    def check(actual, expected):
        assert actual.shape == expected.shape
        if actual.numel():
            eps = torch.finfo(dtype or actual.dtype).eps
            assert (to_double(actual) - expected).abs().max() <= roundings * eps * expected.abs().max().clamp(min=1)

    return check


def assert_matches_reference(function, reference, operands, check=assert_rounded_once):
    """The reference gets a double-precision copy of each operand. Returns the function's result."""
    copies = [
        None if operand is None else to_double(operand.detach()).requires_grad_(operand.requires_grad)
        for operand in operands
    ]
    actual, expected = function(*operands), reference(*copies)
    check(actual.detach(), expected.detach())
    grad_indices = [index for index, operand in enumerate(operands) if operand is not None and operand.requires_grad]
    if grad_indices and expected.requires_grad:
        weights = draw_exact(actual.shape, actual.dtype, "cpu")
        actual_grads = torch.autograd.grad(
            actual, [operands[index] for index in grad_indices], weights, materialize_grads=True
        )
        expected_grads = torch.autograd.grad(
            expected, [copies[index] for index in grad_indices], to_double(weights), materialize_grads=True
        )
        for pair in zip(actual_grads, expected_grads, strict=True):
            check(*pair)
    return actual.detach()
