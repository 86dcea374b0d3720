"""Sends each rank the rows that it reads from other ranks, and returns their gradients."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse.distributed.collectives import Group, exchange_counts, exchange_rows
from gnnsparse.ops.operands import check_operand
from gnnsparse.tensor import SparseTensor


class RowExchange:
    """Maps each rank's ``(local nodes, F)`` rows to its ``(sources, F)`` rows.

    Args:
        sources: The ids of the nodes that this rank reads, in ascending order.
        bounds: The first node of each rank, and the node count.
        rank: This rank.
        group: The process group.
    """

    def __init__(self, sources: Tensor, bounds: list[int], rank: int, group: Group) -> None:
        self._group, self._node_count = group, bounds[rank + 1] - bounds[rank]
        # Ascending sources are grouped by owner. A rank also sends to itself, which is a local copy.
        self._receive_counts = torch.searchsorted(sources, sources.new_tensor(bounds)).diff().tolist()
        self._send_counts = exchange_counts(self._receive_counts, sources.device, group)
        self._send_index = exchange_rows(sources, self._receive_counts, self._send_counts, group) - bounds[rank]
        copy_ids = torch.arange(self._send_index.size(0), device=sources.device)
        shape = self._node_count, copy_ids.size(0)
        self._copies_by_node = SparseTensor(row=self._send_index, col=copy_ids, sparse_sizes=shape)

    def __call__(self, x: Tensor) -> Tensor:
        check_operand("x", x, self._copies_by_node.storage.pattern)
        if x.dim() != 2 or x.size(0) != self._node_count:
            raise ValueError(
                f"x must have shape ({self._node_count}, features), a row for each node of this rank; "
                f"got {tuple(x.shape)}"
            )
        out: Tensor = _ExchangeFunction.apply(x, self, False)
        return out

    def send_rows(self, x: Tensor) -> Tensor:
        rows = x.index_select(0, self._send_index)
        return exchange_rows(rows, self._send_counts, self._receive_counts, self._group)

    def sum_copies(self, x: Tensor) -> Tensor:
        copies = exchange_rows(x, self._receive_counts, self._send_counts, self._group)
        # index_add_ would use atomics on a GPU, and round every half-precision term.
        with torch.autocast(x.device.type, enabled=False):
            return self._copies_by_node.matmul(copies)


class _ExchangeFunction(torch.autograd.Function):
    """Sending rows and summing their copies are linear maps, and each is the adjoint of the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: RowExchange, is_adjoint: bool) -> Tensor:
        ctx.exchange, ctx.is_adjoint = exchange, is_adjoint
        return exchange.sum_copies(x) if is_adjoint else exchange.send_rows(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _ExchangeFunction.apply(grad, ctx.exchange, not ctx.is_adjoint), None, None
