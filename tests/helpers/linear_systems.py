"""Small linear systems."""

import torch

from gnnsparse import SparseTensor


def make_sparse_with_duplicates(dense):
    """The matrix with every entry stored twice, in two unequal parts, and shuffled."""
    row, col = dense.nonzero().t()
    value, order = dense[row, col], torch.randperm(2 * len(row), device=dense.device)
    parts = torch.cat([value * 1.5, value * -0.5])
    return SparseTensor(
        row=row.repeat(2)[order], col=col.repeat(2)[order], value=parts[order], sparse_sizes=dense.shape
    )


def make_nonsingular(size, dtype, device, hermitian=False):
    """A dense tensor that is mostly zero and diagonally dominant."""
    dense = torch.randn(size, size, dtype=dtype) * (torch.rand(size, size) < 0.3)
    dense = dense + dense.mH if hermitian else dense
    return (dense + torch.diag(dense.abs().sum(1) + 1)).to(device)


def make_laplacian(size, dtype, device):
    """The Laplacian of a connected graph with random weights. It is singular up to rounding."""
    weights = torch.rand(size, size, dtype=dtype) * (torch.rand(size, size) < 0.2)
    weights = weights + torch.diag(torch.rand(size - 1, dtype=dtype), 1)
    weights = (weights + weights.t()).fill_diagonal_(0)
    return (torch.diag(weights.sum(1)) - weights).to(device)


def make_second_difference(size, dtype, device):
    """The second-difference matrix, whose condition number is about size²."""
    superdiagonal = torch.diag(torch.ones(size - 1, dtype=dtype), 1)
    return (2 * torch.eye(size, dtype=dtype) - superdiagonal - superdiagonal.t()).to(device)
