"""A batch of torch's compressed matrices as one block-diagonal matrix, so that a product needs one launch."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import check_operand
from gnnsparse.pattern import Pattern
from gnnsparse.structure import torch_layouts
from gnnsparse.structure.arguments import Matrix, check_sizes, get_values_or_ones


def is_batched(operand: object) -> TypeGuard[Tensor]:
    if not isinstance(operand, Tensor) or operand.layout not in torch_layouts.LAYOUTS:
        return False
    return operand.layout is not torch.sparse_coo and len(torch_layouts.get_batch_shape(operand)) > 0


class Batch(NamedTuple):
    shape: torch.Size
    row_count: int  # of one member
    column_count: int
    pattern: Pattern
    value: Tensor | None

    @classmethod
    def from_tensor(cls, mat: Tensor) -> "Batch":
        batch_dim_count = len(torch_layouts.get_batch_shape(mat))
        row_count, column_count = mat.shape[batch_dim_count : batch_dim_count + 2]
        return cls(mat.shape[:batch_dim_count], row_count, column_count, *_build_block_diagonal(mat, batch_dim_count))

    def split_members(self) -> list[Matrix]:
        member_count, value = self.shape.numel(), get_values_or_ones(self.pattern, self.value)
        rowptr, col = self._split_indices(self.pattern)
        patterns = [
            Pattern(rowptr[member].clone(), col[member].clone(), self.column_count) for member in range(member_count)
        ]
        return list(zip(patterns, value.unflatten(0, col.shape), strict=True))

    def to_csr(self, pattern: Pattern, value: Tensor | None) -> Tensor:
        """Converts a matrix on this block-diagonal pattern, or on its coalesced form, back to a batched CSR tensor."""
        if pattern.nnz != self.pattern.nnz:
            raise ValueError("a batched sparse tensor must not repeat an entry; got one that does")
        rowptr, col = self._split_indices(pattern)
        arrays = rowptr, col.long(), get_values_or_ones(pattern, value).view(col.shape)
        crow_indices, col_indices, values = (array.unflatten(0, self.shape) for array in arrays)
        return torch.sparse_csr_tensor(
            crow_indices,
            col_indices,
            values,
            (*self.shape, self.row_count, self.column_count),
            device=pattern.device,
            check_invariants=False,
        )

    def _split_indices(self, pattern: Pattern) -> tuple[Tensor, Tensor]:
        """``rowptr`` and ``col`` with a row for each member. In torch, all members have the same number of entries."""
        member_count = self.shape.numel()
        nnz, member = pattern.nnz // max(member_count, 1), torch.arange(member_count, device=pattern.device)[:, None]
        rowptr = pattern.rowptr[member * self.row_count + torch.arange(self.row_count + 1, device=pattern.device)]
        return rowptr - member * nnz, (pattern.col.view(member_count, nnz) - member * self.column_count).int()

    def stack_operand(self, name: str, x: Tensor) -> Tensor:
        """``(members * N, F)`` from ``(..., N, F)``, whose batch must broadcast to this one."""
        if broadcast_shapes(self.shape, x.shape[:-2]) != self.shape:
            raise ValueError(f"{name}'s batch must broadcast to {tuple(self.shape)}; got {tuple(x.shape[:-2])}")
        return x.expand(*self.shape, -1, -1).flatten(0, -2)

    def apply(self, function: Callable[[Tensor], Tensor], x: Tensor, transpose: bool = False) -> Tensor:
        """``function`` of the block-diagonal matrix, on ``x`` of shape ``(N,)`` or ``(..., N, F)``."""
        check_operand("the dense operand", x, self.pattern)
        row_count, column_count = (
            (self.column_count, self.row_count) if transpose else (self.row_count, self.column_count)
        )
        if x.dim() == 0 or x.size(-2 if x.dim() > 1 else 0) != column_count:
            raise ValueError(
                f"a batch of matrices of shape {(row_count, column_count)} takes a dense operand of shape "
                f"({column_count},) or (..., {column_count}, features); got {tuple(x.shape)}"
            )
        if x.dim() == 1:
            return self.apply(function, x.unsqueeze(1), transpose).squeeze(-1)
        if (shape := broadcast_shapes(self.shape, x.shape[:-2])) is None:
            raise ValueError(f"the batches must broadcast; got {tuple(self.shape)} and {tuple(x.shape[:-2])}")
        # Dimensions along which the matrices vary are merged into the rows. The others remain batch dimensions of x.
        varying_dims = [dim - 2 for dim in range(-len(self.shape), 0) if self.shape[dim] != 1]
        row_dims, sizes = list(range(-2 - len(varying_dims), -2)), [size for size in self.shape if size != 1]
        out = function(x.expand(*shape, -1, -1).movedim(varying_dims, row_dims).flatten(-2 - len(varying_dims), -2))
        return out.unflatten(-2, (*sizes, row_count)).movedim(row_dims, varying_dims).contiguous()


def broadcast_shapes(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, if there is one."""
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(other if size == 1 else size for size, other in pairs)


@disable_tracing
def _build_block_diagonal(mat: Tensor, batch_dim_count: int) -> Matrix:
    member_count = mat.shape[:batch_dim_count].numel()
    row_count, column_count = mat.shape[batch_dim_count : batch_dim_count + 2]
    check_sizes(member_count * row_count, member_count * column_count)
    pointers, indices = (
        array.flatten(0, batch_dim_count - 1).long() for array in torch_layouts.get_compressed_indices(mat)
    )
    nnz, index_limit = indices.size(1), torch_layouts.get_compressed_shape(mat)[1]
    # Validate before adding offsets, after which an out-of-range index could be valid for the next member.
    if bool(
        (pointers[:, 0] != 0).any() | (pointers[:, -1] != nnz).any() | ((indices < 0) | (indices >= index_limit)).any()
    ):
        raise ValueError(
            f"in each matrix of a batch, the compressed indices must run from 0 to {nnz}, and the others must be "
            f"between 0 and {index_limit - 1}"
        )
    member = torch.arange(member_count, device=mat.device)[:, None]
    pointers = torch.cat([pointers.new_zeros(1), (pointers[:, 1:] + member * nnz).flatten()])
    return torch_layouts.from_compressed(
        mat, pointers, (indices + member * index_limit).flatten(), mat.values().flatten(0, batch_dim_count)
    )
