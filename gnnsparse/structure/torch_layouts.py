"""Conversions to and from torch's own sparse tensors."""

import torch
from torch import Tensor

from gnnsparse._torch_compat import get_raw_coo_indices, get_raw_coo_values
from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import get_entry_rows
from gnnsparse.ops.trilinear import requires_autograd
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import Matrix, get_sizes, get_values_or_ones
from gnnsparse.structure.blocks import Blocksize, from_blocks, to_blocks, validate_blocksize
from gnnsparse.structure.coalesce import coalesce, get_coalesced_pattern, sum_duplicates
from gnnsparse.structure.convert import convert_compressed_indices, convert_coo_indices

BLOCK_LAYOUTS = (torch.sparse_bsr, torch.sparse_bsc)
COLUMN_MAJOR_LAYOUTS = (torch.sparse_csc, torch.sparse_bsc)
LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *BLOCK_LAYOUTS)


@disable_tracing
def from_torch(mat: Tensor, has_value: bool) -> Matrix:
    """Validates the indices, which torch does not. Duplicate entries of a COO tensor are summed, as torch sums them."""
    if not isinstance(mat, Tensor) or mat.layout not in LAYOUTS:
        actual = mat.layout if isinstance(mat, Tensor) else type(mat).__name__
        raise TypeError(f"expected a torch sparse tensor in COO, CSR, CSC, BSR or BSC layout; got {actual}")
    if mat.dim() - mat.dense_dim() != 2:
        raise ValueError(f"expected two sparse dimensions and no batch; got a tensor of shape {tuple(mat.shape)}")
    if mat.layout is torch.sparse_coo:
        pattern, order = convert_coo_indices(get_raw_coo_indices(mat), (mat.size(0), mat.size(1)))
        return _from_coo(mat, pattern, order) if has_value else (get_coalesced_pattern(pattern), None)
    return from_compressed(mat, *get_compressed_indices(mat), mat.values() if has_value else None)


def from_compressed(mat: Tensor, pointers: Tensor, indices: Tensor, value: Tensor | None) -> Matrix:
    """From the arrays of ``mat``; if it is a batch, from the arrays of its block-diagonal form."""
    batch_size, (row_count, column_count) = get_batch_shape(mat).numel(), get_compressed_shape(mat)
    pattern, order = convert_compressed_indices(pointers, indices, (batch_size * row_count, batch_size * column_count))
    value = _reorder_values(value, order)
    if mat.layout in COLUMN_MAJOR_LAYOUTS:
        value = None if value is None else value.index_select(0, pattern.get_csc_order())
        pattern = pattern.transposed()
    return from_blocks(pattern, value, *_get_blocksize(mat)) if mat.layout in BLOCK_LAYOUTS else (pattern, value)


def get_batch_shape(mat: Tensor) -> torch.Size:
    return mat.shape[: mat.dim() - mat.dense_dim() - 2]


def get_compressed_indices(mat: Tensor) -> tuple[Tensor, Tensor]:
    if mat.layout in COLUMN_MAJOR_LAYOUTS:
        return mat.ccol_indices(), mat.row_indices()
    return mat.crow_indices(), mat.col_indices()


def get_compressed_shape(mat: Tensor) -> tuple[int, int]:
    """The matrix shape in blocks, with the compressed dimension first."""
    batch_dim_count, (height, width) = len(get_batch_shape(mat)), _get_blocksize(mat)
    row_count, column_count = mat.shape[batch_dim_count : batch_dim_count + 2]
    if min(height, width) < 1 or row_count % height or column_count % width:
        raise ValueError(f"blocks of shape {(height, width)} do not tile a matrix of shape {(row_count, column_count)}")
    return (
        (column_count // width, row_count // height)
        if mat.layout in COLUMN_MAJOR_LAYOUTS
        else (row_count // height, column_count // width)
    )


def _get_blocksize(mat: Tensor) -> tuple[int, ...]:
    first = len(get_batch_shape(mat)) + 1
    return tuple(mat.values().shape[first : first + 2]) if mat.layout in BLOCK_LAYOUTS else (1, 1)


def _from_coo(mat: Tensor, pattern: Pattern, order: Tensor | None) -> Matrix:
    if mat.is_coalesced():
        return pattern, _reorder_values(mat.values(), order)
    if not requires_autograd(mat):
        return coalesce(pattern, _reorder_values(get_raw_coo_values(mat), order), "sum")
    # Only a coalesced tensor gives values that have a gradient.
    upcast = mat.float() if mat.dtype in HALF_TYPES else mat
    return get_coalesced_pattern(pattern), cast(upcast.coalesce().values(), mat.dtype)


def get_coo_index(pattern: Pattern) -> Tensor:
    """Rows and columns as a new int64 tensor of shape ``(2, entries)``."""
    index = pattern.rowptr.new_empty((2, pattern.nnz))
    index[0].copy_(get_entry_rows(pattern))
    index[1].copy_(pattern.col)
    return index


def _reorder_values(value: Tensor | None, order: Tensor | None) -> Tensor | None:
    """Always a copy, whatever the order. torch.compile also fails on a view of a sparse tensor."""
    if value is None:
        return None
    return value.clone() if order is None else value.index_select(0, order)


@disable_tracing
def to_torch(
    pattern: Pattern, value: Tensor | None, layout: torch.layout, dtype: torch.dtype | None, blocksize: Blocksize = 1
) -> Tensor:
    """Compressed tensors must have no duplicate entries, so those are summed."""
    sizes = get_sizes(pattern, value)
    dtype = dtype or (torch.get_default_dtype() if value is None else value.dtype)
    if layout is torch.sparse_coo:
        index, value = get_coo_index(pattern), get_values_or_ones(pattern, value, dtype)
        return torch.sparse_coo_tensor(
            index, value, sizes, device=pattern.device, is_coalesced=pattern.is_distinct, check_invariants=False
        )
    pattern, value = sum_duplicates(pattern, value)
    value = get_values_or_ones(pattern, value, dtype)
    if layout in BLOCK_LAYOUTS:
        pattern, value = to_blocks(pattern, value, *validate_blocksize(blocksize, pattern))
    if layout in COLUMN_MAJOR_LAYOUTS:
        value, pattern = value.index_select(0, pattern.get_csc_order()), pattern.transposed()
    indices = pattern.rowptr.clone(), pattern.col.long()
    return torch.sparse_compressed_tensor(
        *indices, value.contiguous(), sizes, layout=layout, device=pattern.device, check_invariants=False
    )
