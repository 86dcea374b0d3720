"""Views the operands of a scatter as matrices."""

import math

import torch
from torch import Tensor


class Axes:
    """Maps tensors to matrices whose rows run along ``dim`` and along the batch dimensions, in which the index varies.

    The remaining dimensions become the ``width`` columns.
    """

    def __init__(self, src: Tensor, index: Tensor | None, dim: int) -> None:
        """``index`` has one dimension or as many as ``src``. None stands for a one-dimensional index."""
        self.dim = dim
        batch_dims = []
        if index is not None and index.dim() > 1:
            batch_dims = [other for other in range(src.dim()) if other != dim and _varies_along(index, other)]
        self._row_dims = (*batch_dims, dim)
        self._leading_dims = tuple(range(len(self._row_dims)))
        self._batch_shape = [src.size(other) for other in batch_dims]
        self._feature_shape = [size for other, size in enumerate(src.shape) if other not in self._row_dims]
        self._is_matrix = src.dim() == 2 and self._row_dims == (0,)
        self._is_vector = src.dim() == 1
        self.batch_count, self.width = math.prod(self._batch_shape), math.prod(self._feature_shape)

    def flatten_index(self, index: Tensor) -> Tensor:
        """``index`` with shape ``(batch_count, length)``."""
        if index.dim() > 1:
            index = index.movedim(self._row_dims, self._leading_dims)
            for _ in self._feature_shape:
                index = index.select(-1, 0)
        return index.reshape(self.batch_count, index.size(-1))

    def flatten(self, x: Tensor) -> Tensor:
        """``x`` with shape ``(batch_count * x.size(dim), width)``."""
        if self._is_matrix:
            return x
        if self._is_vector:
            return x.unsqueeze(1)
        return x.movedim(self._row_dims, self._leading_dims).reshape(self.batch_count * x.size(self.dim), self.width)

    def unflatten(self, matrix: Tensor, length: int) -> Tensor:
        """The inverse of ``flatten``, with size ``length`` along ``dim``."""
        if self._is_matrix:
            return matrix
        if self._is_vector:
            return matrix.squeeze(1).contiguous()
        reshaped = matrix.reshape(*self._batch_shape, length, *self._feature_shape)
        return reshaped.movedim(self._leading_dims, self._row_dims).contiguous()


def offset_batches(index: Tensor, size: int) -> Tensor:
    """One index for all batches, from shape ``(batch_count, length)``. Each batch has ``size`` groups."""
    return (index + size * torch.arange(index.size(0), device=index.device).unsqueeze(1)).flatten()


def _varies_along(index: Tensor, dim: int) -> bool:
    return index.size(dim) == 0 or (index.size(dim) > 1 and index.stride(dim) != 0)
