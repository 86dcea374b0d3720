"""One rank's rows of a graph."""

import copy
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.degrees import compute_row_statistics, split_rows
from gnnsparse.distributed.collectives import Group, gather_rows, sum_over_ranks
from gnnsparse.distributed.exchange import RowExchange
from gnnsparse.nn.gcn_norm import BlockNormalization
from gnnsparse.ops.normalize import compute_looped_degrees
from gnnsparse.ops.operands import cast, get_autocast_dtype
from gnnsparse.row_blocks import relabel_columns
from gnnsparse.tensor import SparseTensor


class Partition:
    """This rank's consecutive rows of a square matrix. All ranks must make the same calls in the same order.

    Args:
        rows: A matrix of shape ``(local nodes, all nodes)``. The ranks' rows follow each other in rank order, and
            a rank may have none. ``Partition.of`` cuts them from a full matrix.
        group: The process group; by default the global one.

    Attributes:
        nodes: The slice of this rank's nodes.
        block: The rows as a ``Block``. ``conv(features[part.nodes], part.block)`` returns this rank's rows of
            ``conv(features, adj)``, for any layer.
        sources: The ids of the rank's nodes and of their neighbours, in ascending order.
    """

    def __init__(self, rows: SparseTensor, group: Group = None) -> None:
        if not isinstance(rows, SparseTensor):
            raise TypeError(f"rows must be a SparseTensor; got {type(rows).__name__}")
        rank = dist.get_rank(group)
        shapes = gather_rows(torch.tensor([rows.sparse_sizes()], device=rows.device()), group).tolist()
        bounds = [0, *accumulate(row_count for row_count, _ in shapes)]
        if any(column_count != bounds[-1] for _, column_count in shapes):
            raise ValueError(f"the ranks' blocks must stack to a square matrix; got the shapes {shapes}")
        self.group, self.nodes = group, slice(bounds[rank], bounds[rank + 1])
        adj, self.sources, first_target = relabel_columns(rows, self.nodes.start)
        self._exchange = RowExchange(self.sources, bounds, rank, group)
        self.block = Block(adj, self.sources, first_target, exchange=self._exchange)

    @classmethod
    def of(cls, adj: SparseTensor, group: Group = None, device: torch.device | str | None = None) -> "Partition":
        """Cut this rank's rows from a full matrix, balancing both rows and entries.

        Args:
            adj: A square matrix, equal on all ranks.
            group: The process group; by default the global one.
            device: The device of the partition; by default that of ``adj``.

        Returns:
            This rank's partition.
        """
        if not isinstance(adj, SparseTensor):
            raise TypeError(f"adj must be a SparseTensor; got {type(adj).__name__}")
        if not adj.is_quadratic():
            raise ValueError(f"adj must be square; got shape {adj.sparse_sizes()}")
        mean_degree, rank = adj.nnz() // max(adj.size(0), 1), dist.get_rank(group)
        bounds = split_rows(adj.storage.pattern.rowptr, dist.get_world_size(group), max(mean_degree, 1))
        rows = adj.narrow(0, bounds[rank], bounds[rank + 1] - bounds[rank])
        return cls(rows if device is None else rows.to(device), group)

    @property
    def adj(self) -> SparseTensor:
        """The ``(local nodes, sources)`` matrix."""
        return self.block.adj

    @property
    def boundary_rows(self) -> int:
        """The number of rows that ``gather`` receives from other ranks, and that its backward pass sends."""
        return self.adj.size(1) - self.adj.size(0)

    def gather(self, x: Tensor) -> Tensor:
        """Collect the sources' rows from all ranks. Under autocast they are sent in its dtype.

        A node's gradient is summed over the ranks that read it, in rank order and in at least fp32.

        Args:
            x: This rank's rows, of shape ``(local nodes, F)``.

        Returns:
            A tensor of shape ``(sources, F)``.
        """
        return self._exchange(cast(x, get_autocast_dtype(x)) if isinstance(x, Tensor) else x)

    def matmul(self, x: Tensor, reduce: str = "sum") -> Tensor:
        """Compute this rank's rows of the full product.

        Args:
            x: This rank's rows, of shape ``(local nodes, F)``.
            reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        Returns:
            A tensor of shape ``(local nodes, F)``.
        """
        return self.adj.matmul(self.gather(x), reduce)

    __matmul__ = matmul

    def gcn_norm(self, dtype: torch.dtype = torch.float32) -> "Partition":
        """Normalise the rows with the degrees of the full graph.

        Args:
            dtype: The minimum precision of the values.

        Returns:
            The partition of ``gcn_norm(adj)``.
        """
        degree = compute_looped_degrees(compute_row_statistics(self.adj, self.block.first_target), 1.0, dtype)[:, 0]
        # All ranks raise together, so that none blocks in the next collective.
        if negative_count := int(sum_over_ranks((degree < 0).sum(), self.group)):
            raise ValueError(f"GCN normalisation needs degrees of at least 0, but {negative_count:,} are negative")
        normalized = copy.copy(self)
        normalized.block = self.block.replace_matrix(BlockNormalization(1.0, dtype, rescales_sample=False)(self.block))
        return normalized
