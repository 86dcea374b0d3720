"""Degrees of a full graph, computed lazily and in chunks of rows, for the blocks that are cut from it."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.cache import Cache
from gnnsparse.ops.normalize import sum_rows
from gnnsparse.ops.pattern_ops import FixedValues
from gnnsparse.tensor import SparseTensor

# Maps the result of compute_row_statistics, and the first row's index for error messages, to a (row_count, K) tensor.
# It must be hashable, because it is the cache key of its result.
type DegreeFunction = Callable[[Tensor, int], Tensor]
type RowChunks = Callable[[], Iterable[tuple[SparseTensor, int]]]
type CacheLookup = Callable[[Any, Callable[[], Tensor]], Tensor]

MAX_ENTRIES_PER_CHUNK = 1 << 22


class GraphDegrees:
    """Evaluates degree functions for all nodes of a graph, each at most once.

    Args:
        iterate_chunks: Yields consecutive chunks of the graph's rows, each with the index of its first row.
        device: The device of the results.
        requires_grad: Whether the graph's values are learned. Results are then computed on every call.
        get_cached: Looks up or builds an item in a cache that is valid for the lifetime of the graph.
    """

    def __init__(
        self,
        iterate_chunks: RowChunks,
        device: torch.device,
        requires_grad: bool,
        get_cached: CacheLookup | None = None,
    ) -> None:
        self._iterate_chunks, self._device, self._get_cached = iterate_chunks, device, get_cached
        self._cache = None if requires_grad else Cache(device)

    @classmethod
    def from_matrix(cls, adj: SparseTensor, device: torch.device) -> "GraphDegrees":
        """Create the degrees of a square matrix. Mutable values are read once, at first use."""
        requires_grad = adj.has_value() and adj.requires_grad()
        return cls(partial(iterate_row_chunks, adj), device, requires_grad, _get_cache_lookup(adj))

    def gather(self, function: DegreeFunction, sources: Tensor) -> Tensor:
        """Return ``function`` of the rows ``sources``, with shape ``(sources, K)``."""
        key = "degrees", function

        def compute() -> Tensor:
            chunks = self._iterate_chunks()
            return torch.cat([function(compute_row_statistics(rows, start), start) for rows, start in chunks])

        def load() -> Tensor:
            degrees = compute() if self._get_cached is None else self._get_cached(key, compute)
            return degrees.to(self._device)

        degrees = load() if self._cache is None else self._cache.get(key, load)
        return degrees.to(sources.device).index_select(0, sources)

    def select(self, sources: Tensor) -> "SourceDegrees":
        """Return the degrees of ``sources`` alone, without a gradient."""
        return SourceDegrees(self.gather(_keep_statistics, sources).detach())

    def __reduce__(self) -> tuple[object, ...]:
        return GraphDegrees, (self._iterate_chunks, self._device, self._cache is None)


class SourceDegrees:
    """The degrees of one block's sources. A block is pickled with these, and therefore without the full graph."""

    def __init__(self, statistics: Tensor) -> None:
        self._statistics = statistics

    def gather(self, function: DegreeFunction, sources: Tensor) -> Tensor:
        """Return ``function`` of the block's sources, with shape ``(sources, K)``."""
        return function(self._statistics.to(sources.device), 0)


def compute_row_statistics(rows: SparseTensor, first_row: int) -> Tensor:
    """Return a float64 tensor with each row's sum, its entry count, and 1 if it has no self-loop or else 0.

    The self-loop of row r is in column ``first_row + r``. The sum is NaN unless the values are real scalars.
    """
    pattern, value = rows.storage.matrix()
    row_sum = entry_count = pattern.rowcount().double()
    if value is not None:
        is_summable = value.dim() == 1 and not value.is_complex()
        row_sum = sum_rows(pattern, value.double()).squeeze(1) if is_summable else torch.full_like(row_sum, torch.nan)
    row, lacks_loop = pattern.row(), torch.ones_like(entry_count)
    lacks_loop[row[pattern.col - first_row == row]] = 0
    return torch.stack([row_sum, entry_count, lacks_loop], dim=1)


def _keep_statistics(statistics: Tensor, first_row: int) -> Tensor:
    return statistics


def _get_cache_lookup(adj: SparseTensor) -> CacheLookup | None:
    """Mutable values have no cache."""
    weights = adj.storage.weights()
    if weights is None:
        return adj.storage.pattern.get_cached
    return weights.cache.get if isinstance(weights, FixedValues) else None


def iterate_row_chunks(adj: SparseTensor) -> Iterable[tuple[SparseTensor, int]]:
    for start, end in pairwise(split_rows(adj.storage.pattern.rowptr, adj.nnz() // MAX_ENTRIES_PER_CHUNK + 1)):
        yield adj.narrow(0, start, end - start), start


def split_rows(rowptr: Tensor, chunk_count: int, row_cost: int = 1) -> list[int]:
    """Return the ``chunk_count + 1`` row bounds of chunks of equal cost. An entry costs 1. A chunk may be empty."""
    cost = torch.arange(rowptr.size(0), device=rowptr.device).mul_(row_cost).add_(rowptr)
    total = int(cost[-1])
    targets = cost.new_tensor([total * index // chunk_count for index in range(chunk_count + 1)])
    return torch.searchsorted(cost, targets).tolist()
