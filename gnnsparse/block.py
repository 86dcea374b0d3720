"""The part of a graph that one layer reads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from gnnsparse.degrees import DegreeFunction, GraphDegrees, SourceDegrees, compute_row_statistics
from gnnsparse.kernels.cache import Cache
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import cast, get_autocast_dtype
from gnnsparse.ops.pattern_ops import FixedValues
from gnnsparse.tensor import SparseTensor

type Transform = Callable[[Block], SparseTensor]


class Block:
    """A sampled hop, a rank's partition, or a slice of layer-wise inference.

    Every layer accepts a block as its graph and returns the targets' rows. If the block has all neighbours of its
    targets, they equal those rows of the layer's output on the full graph. The layer's input has a row for each
    source or, if the block has an ``exchange``, for each target.

    ``NeighborLoader``, ``Partition`` and ``layerwise`` create blocks.

    Args:
        adj: The ``(targets, sources)`` matrix with the graph's values, without normalisation or added self-loops.
        sources: The sources' int64 ids in the full graph, of shape ``(sources,)``.
        first_target: The targets are the consecutive sources that start at this index.
        degrees: The degrees of the full graph, which GCN's normalisation and sampled sums need.
        is_sampled: Whether ``adj`` holds a uniform sample of each target's neighbours.
        exchange: Maps this rank's ``(targets, F)`` rows to the ``(sources, F)`` rows, by communication.
        precomputed: The results that ``transform`` returns for these functions.

    Example:
        >>> block = Block(SparseTensor.from_dense(torch.tensor([[0.0, 1.0, 1.0]])))
        >>> x = torch.tensor([[1.0], [2.0], [4.0]])
        >>> block @ x + block.targets(x)
        tensor([[7.]])
    """

    def __init__(
        self,
        adj: SparseTensor,
        sources: Tensor | None = None,
        first_target: int = 0,
        *,
        degrees: GraphDegrees | SourceDegrees | None = None,
        is_sampled: bool = False,
        exchange: Callable[[Tensor], Tensor] | None = None,
        precomputed: Mapping[Transform, SparseTensor] | None = None,
    ) -> None:
        if not isinstance(adj, SparseTensor):
            raise TypeError(f"adj must be a SparseTensor; got {type(adj).__name__}")
        pattern = adj.storage.pattern
        self.target_count, self.source_count = pattern.row_count, pattern.column_count
        if not 0 <= first_target <= self.source_count - self.target_count:
            raise ValueError(
                f"the targets must be among the sources; got adj of shape {adj.sparse_sizes()} "
                f"and first_target={first_target}"
            )
        if sources is None and degrees is not None:
            raise ValueError("a Block with degrees needs sources, the node ids at which it reads them")
        if sources is not None and sources.shape != (self.source_count,):
            raise ValueError(f"sources must have shape ({self.source_count},); got {tuple(sources.shape)}")
        self.adj, self.sources, self.first_target = adj, sources, first_target
        self.degrees, self.is_sampled, self.exchange = degrees, is_sampled, exchange
        self.used_transforms: dict[Transform, None] = {}  # An ordered set.
        self._precomputed = precomputed or {}
        self._cache: Cache | None = None

    @property
    def input_row_count(self) -> int:
        """The number of rows in a layer's input."""
        return self.source_count if self.exchange is None else self.target_count

    @property
    def supports_multiple_hops(self) -> bool:
        """Whether a layer's output is a valid input for the same block."""
        return self.input_row_count == self.target_count

    def targets[Rows: Tensor | SparseTensor](self, x: Rows, dim: int = 0) -> Rows:
        """Select the targets' rows.

        Args:
            x: A tensor or matrix with a row for each source, or for each target, along ``dim``.
            dim: The node dimension.

        Returns:
            A view of ``x`` with ``target_count`` rows along ``dim``.
        """
        if x.size(dim) == self.target_count:
            return x
        self._check_row_count(x, dim, self.source_count)
        return x.narrow(dim % x.dim(), self.first_target, self.target_count)  # type: ignore[return-value]

    def gather_sources(self, x: Tensor, dim: int = 0) -> Tensor:
        """Collect the sources' rows. With an ``exchange``, every rank must make this call.

        Args:
            x: A tensor with ``input_row_count`` rows along ``dim``.
            dim: The node dimension.

        Returns:
            A tensor with ``source_count`` rows along ``dim``; ``x`` itself if the block has no ``exchange``.
        """
        self._check_row_count(x, dim, self.input_row_count)
        if self.exchange is None:
            return x
        if x.dim() == 2 and dim in (0, -2):
            return self.exchange(x)
        rows = x.movedim(dim, 0)
        sources = self.exchange(rows.reshape(rows.size(0), rows.shape[1:].numel()))
        return sources.reshape(self.source_count, *rows.shape[1:]).movedim(0, dim)

    def matmul(self, x: Tensor, reduce: str = "sum") -> Tensor:
        """Aggregate a layer's input over each target's neighbours.

        Args:
            x: Features of shape ``(..., input_row_count, F)``.
            reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        Returns:
            A tensor of shape ``(..., targets, F)``.
        """
        self.record_hop(x)
        return self.adj.matmul(self.gather_sources(cast(x, get_autocast_dtype(x)), -min(x.dim(), 2)), reduce)

    __matmul__ = matmul

    def to(self, device: torch.device | str) -> Self:
        """Return the block with ``adj`` and ``sources`` on ``device``."""
        block = self.replace_matrix(self.adj.to(device))
        block.sources = None if self.sources is None else self.sources.to(device)
        return block

    def optimize(self) -> Self:
        """Return the block prepared for reuse in every step, as ``SparseTensor.optimize`` prepares a matrix."""
        return self.replace_matrix(self.adj.optimize())

    def replace_matrix(self, adj: SparseTensor) -> Self:
        """Return a block with the same nodes and the entries of ``adj``, which has the same shape."""
        block = object.__new__(type(self))  # copy.copy would call __getstate__.
        vars(block).update(vars(self))
        block.adj, block.used_transforms, block._precomputed, block._cache = adj, {}, {}, None
        return block

    def record_hop(self, *inputs: object) -> None:
        """Layers call this before each aggregation, so that a padded block can detect a second hop."""

    @disable_tracing
    def transform(self, function: Transform) -> SparseTensor:
        """Derive a matrix from the block, and cache it unless the block's values are mutable.

        Layers call this for every step that reads degrees or synchronises with a GPU. Code that captures a CUDA
        graph can therefore evaluate ``used_transforms`` outside the graph, and pass the results as ``precomputed``.

        Args:
            function: A hashable function from the block to a matrix with the shape of ``adj``.

        Returns:
            ``function(self)``.
        """
        if function in self._precomputed:
            return self._precomputed[function]
        self.used_transforms[function] = None
        if self.adj.has_value() and not isinstance(self.adj.storage.weights(), FixedValues):
            return function(self)
        if self._cache is None:
            self._cache = Cache(self.adj.device())
        return self._cache.get(("transform", function), partial(self._apply_transform, function))

    def gather_degrees(self, function: DegreeFunction) -> Tensor:
        """Return ``function`` of the sources' rows in the full graph, with shape ``(sources, K)``."""
        if self.degrees is not None and self.sources is not None:
            return self.degrees.gather(function, self.sources)
        if self.is_sampled or not self.supports_multiple_hops:
            raise ValueError(
                "this layer needs the degrees of the full graph, but the Block has degrees=None; "
                "use a block from NeighborLoader, Partition or layerwise"
            )
        return self.gather_sources(function(compute_row_statistics(self.adj, self.first_target), self.first_target))

    def __getstate__(self) -> dict[str, Any]:
        degrees = self.degrees
        if isinstance(degrees, GraphDegrees) and self.sources is not None:  # It refers to the full graph.
            degrees = degrees.select(self.sources)
        return vars(self) | {"_cache": None, "degrees": degrees}

    def __repr__(self) -> str:
        return f"Block(targets={self.target_count}, sources={self.source_count}, nnz={self.adj.nnz()})"

    def _apply_transform(self, function: Transform) -> SparseTensor:
        matrix = function(self)
        return matrix.optimize() if self.adj.storage.pattern.planner.is_reused else matrix

    def _check_row_count(self, x: Tensor | SparseTensor, dim: int, expected: int) -> None:
        if x.size(dim) != expected:
            raise ValueError(f"{self} needs features with {expected} rows in dimension {dim}; got {tuple(x.shape)}")
