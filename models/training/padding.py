"""Copy sampled batches into tensors of fixed sizes, which a CUDA graph requires."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse import Block, SparseTensor
from gnnsparse.block import Transform
from gnnsparse.models.training.task import Batch
from gnnsparse.pattern import Pattern


class BatchSizes(NamedTuple):
    """The sizes of a batch in which each block's targets are its first sources and all of the next block's."""

    row_counts: list[int]  # the input rows, then each block's targets
    nnz: list[list[int]]  # for each block, of each of its matrices

    def flatten(self) -> list[int]:
        return [*self.row_counts, *(count for counts in self.nnz for count in counts)]


def list_matrices(batch: Batch, transforms: Sequence[Sequence[Transform]]) -> list[list[SparseTensor]]:
    """Return, for each block, its adjacency followed by the result of each of its `transforms`."""
    return [
        [block.adj, *map(block.transform, functions)] for block, functions in zip(batch.graph, transforms, strict=True)
    ]


def get_sizes(matrices: Sequence[Sequence[SparseTensor]]) -> BatchSizes:
    row_counts = [matrices[0][0].size(1), *(adj.size(0) for adj, *_ in matrices)]
    return BatchSizes(row_counts, [[matrix.nnz() for matrix in group] for group in matrices])


def estimate_capacity(examples: Sequence[BatchSizes], node_count: int) -> BatchSizes:
    """Return sizes that nearly all batches stay below.

    The maximum of eight examples plus their range is about four standard deviations above the mean.
    """

    def estimate_bounds(samples: Sequence[Sequence[int]]) -> list[int]:
        return [2 * max(values) - min(values) + 1 for values in zip(*samples, strict=True)]

    bounds = estimate_bounds([example.row_counts for example in examples])
    # A block needs at least as many sources as targets.
    row_counts = [min(max(bounds[index:]), node_count + 1) for index in range(len(bounds))]
    return BatchSizes(row_counts, [*map(estimate_bounds, zip(*(example.nnz for example in examples), strict=True))])


class PaddedMatrix:
    """Padding rows are empty, except that the last holds the padding entries, with value 0 and the last column."""

    def __init__(self, template: SparseTensor, row_count: int, column_count: int, nnz: int) -> None:
        pattern, value = template.storage.matrix()
        self._rowptr, self._col = pattern.rowptr.new_full((row_count + 1,), nnz), pattern.col.new_empty(nnz)
        self._value, self._column_count = None if value is None else value.new_empty(nnz), column_count

    def copy_from(self, matrix: SparseTensor) -> None:
        pattern, value = matrix.storage.matrix()
        _copy_and_pad(self._rowptr[:-1], pattern.rowptr, pattern.nnz)
        _copy_and_pad(self._col, pattern.col, self._column_count - 1)
        if self._value is not None and value is not None:
            _copy_and_pad(self._value, value, 0)

    def create_matrix(self) -> SparseTensor:
        """Return a matrix with a new pattern, because a pattern's caches are valid for one batch only."""
        return SparseTensor._of(Pattern(self._rowptr, self._col, self._column_count), self._value)


class PaddedBatch:
    """Static buffers for the batches whose targets have the shapes of `template`'s.

    No real row reads a padding row, so padding rows get zero gradients. While they are finite, they change no result.
    """

    def __init__(self, capacity: BatchSizes, template: Batch, transforms: Sequence[Sequence[Transform]]) -> None:
        assert isinstance(template.x, Tensor)
        self._limits, self._transforms = capacity.flatten(), transforms
        self._is_sampled = template.graph[0].is_sampled
        self._x = template.x.new_zeros((capacity.row_counts[0], template.x.size(1)))
        self._targets = tuple(map(torch.empty_like, template.targets))
        self._matrices = [
            [
                PaddedMatrix(matrix, capacity.row_counts[index + 1], capacity.row_counts[index], nnz)
                for matrix, nnz in zip(group, capacity.nnz[index], strict=True)
            ]
            for index, group in enumerate(list_matrices(template, transforms))
        ]

    def try_copy_from(self, batch: Batch) -> bool:
        """Copy `batch` into the buffers and return True, or return False if it does not fit."""
        if any(source.shape != buffer.shape for source, buffer in zip(batch.targets, self._targets, strict=True)):
            return False
        matrices = list_matrices(batch, self._transforms)
        if any(map(int.__ge__, get_sizes(matrices).flatten(), self._limits)):
            return False
        assert isinstance(batch.x, Tensor)
        _copy_and_pad(self._x, batch.x, 0)
        for buffer, source in zip(self._targets, batch.targets, strict=True):
            buffer.copy_(source)
        for padded_group, group in zip(self._matrices, matrices, strict=True):
            for padded, matrix in zip(padded_group, group, strict=True):
                padded.copy_from(matrix)
        return True

    def create_batch(self) -> Batch:
        blocks = []
        for functions, group in zip(self._transforms, self._matrices, strict=True):
            adj, *transformed = (padded.create_matrix() for padded in group)
            blocks.append(
                Block(adj, is_sampled=self._is_sampled, precomputed=dict(zip(functions, transformed, strict=True)))
            )
        return Batch(self._x, blocks, self._targets)


def _copy_and_pad(buffer: Tensor, source: Tensor, fill_value: int) -> None:
    head, tail = buffer.tensor_split([source.size(0)])
    head.copy_(source)
    tail.fill_(fill_value)
