"""Pads a block with empty rows, so that a layer written for a full graph can run on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gnnsparse.block import Block, Transform
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.pattern import Pattern
from gnnsparse.tensor import SparseTensor


@dataclass
class _HopRecord:
    is_active: bool = True
    first_inputs: list[Tensor] | None = None


class SquareBlock(Block):
    """Every source is a target. The added targets have no neighbours, so their results must not be propagated."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._padded_adj = self._pad_rows(block.adj)
        super().__init__(self._padded_adj, block.sources, degrees=block.degrees, is_sampled=block.is_sampled)
        self._hops = _HopRecord()  # The copies that replace_matrix makes share it.

    @property
    def supports_multiple_hops(self) -> bool:
        return False

    def record_hop(self, *inputs: object) -> None:
        """Reject a second hop, unless it reads only tensors of the first and therefore cannot depend on its result."""
        if not self._hops.is_active:
            return
        items = [item for value in inputs for item in (value if isinstance(value, tuple | list) else [value])]
        tensors, first_tensors = [item for item in items if isinstance(item, Tensor)], self._hops.first_inputs
        if first_tensors is None:
            self._hops.first_inputs = tensors
        elif not all(any(tensor is first for first in first_tensors) for tensor in tensors):
            raise ValueError(
                f"the layer propagates more than once, but {self._block} holds only one hop; give each hop a layer "
                "and a block of its own or, if the calls do not depend on each other, use @handles_blocks"
            )

    def stop_recording(self) -> None:
        """Activation checkpointing inside the layer repeats its hop in the backward pass."""
        self._hops.is_active, self._hops.first_inputs = False, None

    @disable_tracing
    def transform(self, function: Transform) -> SparseTensor:
        block = self._block
        if self.adj is not self._padded_adj:
            block = block.replace_matrix(self.adj.narrow(0, block.first_target, block.target_count))
            block.degrees, block.is_sampled = self.degrees, self.is_sampled
        return self._pad_rows(block.transform(function))

    @disable_tracing
    def _pad_rows(self, adj: SparseTensor) -> SparseTensor:
        pattern, value = adj.storage.matrix()
        row_count_before = self._block.first_target
        row_count_after = pattern.column_count - pattern.row_count - row_count_before
        rowptr = pattern.rowptr
        rowptr = torch.cat([rowptr.new_zeros(row_count_before), rowptr, rowptr[-1:].expand(row_count_after)])
        return SparseTensor._of(Pattern(rowptr, pattern.col, pattern.column_count, pattern.is_distinct), value)
