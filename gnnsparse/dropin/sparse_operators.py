"""The functions of ``torch.ops.torch_sparse``. Unlike the originals, they validate their indices.

Arguments that only cache something derived from the indices are ignored. Columns need not be sorted within rows.
"""

import torch
from torch import Tensor

from gnnsparse.dropin.sparse_functions import find_product_extrema
from gnnsparse.kernels.sample import Adjacency, sample_hop, sample_walks
from gnnsparse.kernels.tracing import disable_tracing
from gnnsparse.pattern import compress_rows, expand_rowptr
from gnnsparse.sampling.arrays import validate_graph
from gnnsparse.scatter.arguments import check_index_type, infer_group_count
from gnnsparse.structure.arguments import check_sizes
from gnnsparse.structure.build import build_pattern, format_decrease_error
from gnnsparse.structure.convert import convert_compressed_indices
from gnnsparse.structure.sample import draw_seed, find_induced_entries, sample_block, validate_count, validate_nodes
from gnnsparse.tensor import SparseTensor

type OptionalTensor = Tensor | None


def _check_vector(name: str, index: Tensor) -> None:
    check_index_type(name, index)
    if index.dim() != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(index.shape)}")


@disable_tracing
def ind2ptr(ind: Tensor, row_count: int) -> Tensor:
    """The row pointers of sorted rows."""
    _check_vector("ind", ind)
    infer_group_count(ind, validate_count("the row count", row_count), "ind")
    if bool((ind.diff() < 0).any()):
        raise ValueError(format_decrease_error("ind", ind))
    return compress_rows(ind.contiguous(), row_count)


@disable_tracing
def ptr2ind(ptr: Tensor, nnz: int) -> Tensor:
    """Each entry's row."""
    _check_vector("ptr", ptr)
    return build_pattern(None, ptr, ptr.new_zeros(nnz, dtype=torch.int32), (None, 1))[0].row().long()


@disable_tracing
def non_diag_mask(row: Tensor, col: Tensor, row_count: int, column_count: int, k: int) -> Tensor:
    """For sorted entries outside diagonal ``k``: which entries are theirs after that diagonal is inserted."""
    if build_pattern(row, None, col, (row_count, column_count))[1] is not None:
        raise ValueError("row and col must be sorted by row, then column")
    diagonal_length = max(min(row_count + min(k, 0), column_count - max(k, 0)), 0)
    preceding_counts = (row + min(k, 0) + (col > row + k)).clamp(0, diagonal_length)
    positions = torch.arange(row.size(0), device=row.device) + preceding_counts
    mask = row.new_zeros(row.size(0) + diagonal_length, dtype=torch.bool)
    return mask.index_fill_(0, positions[col != row + k], True)


# Products


@disable_tracing
def _convert_matrix(
    rowptr: Tensor, col: Tensor, value: OptionalTensor, mat: Tensor
) -> tuple[SparseTensor, OptionalTensor]:
    """The matrix, and each of its entries' positions in ``col`` unless that is sorted."""
    _check_vector("rowptr", rowptr)
    _check_vector("col", col)
    if mat.dim() < 2:
        raise ValueError(f"mat must have shape (..., columns, features); got {tuple(mat.shape)}")
    pattern, order = convert_compressed_indices(rowptr, col, (None, mat.size(-2)))
    return SparseTensor._of(pattern, value, order), order


def spmm_sum(
    row: OptionalTensor,
    rowptr: Tensor,
    col: Tensor,
    value: OptionalTensor,
    colptr: OptionalTensor,
    csr2csc: OptionalTensor,
    mat: Tensor,
) -> Tensor:
    return _convert_matrix(rowptr, col, value, mat)[0].matmul(mat)


def spmm_mean(
    row: OptionalTensor,
    rowptr: Tensor,
    col: Tensor,
    value: OptionalTensor,
    rowcount: OptionalTensor,
    colptr: OptionalTensor,
    csr2csc: OptionalTensor,
    mat: Tensor,
) -> Tensor:
    return _convert_matrix(rowptr, col, value, mat)[0].matmul(mat, "mean")


def spmm_min(rowptr: Tensor, col: Tensor, value: OptionalTensor, mat: Tensor) -> tuple[Tensor, Tensor]:
    return _find_extrema(*_convert_matrix(rowptr, col, value, mat), mat, "min")


def spmm_max(rowptr: Tensor, col: Tensor, value: OptionalTensor, mat: Tensor) -> tuple[Tensor, Tensor]:
    return _find_extrema(*_convert_matrix(rowptr, col, value, mat), mat, "max")


def _find_extrema(adj: SparseTensor, order: OptionalTensor, mat: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    out, entry_ids = find_product_extrema(adj, mat, reduce)
    return out, entry_ids if order is None else torch.constant_pad_nd(order.long(), (0, 1), adj.nnz())[entry_ids]


# Sampling


def _validate_square_graph(rowptr: Tensor, col: Tensor, nodes: Tensor) -> tuple[Adjacency, Tensor]:
    graph = validate_graph((rowptr.contiguous(), col.contiguous())).adjacency
    return graph, validate_nodes(nodes, graph.row_count, col.device)


def _validate_rectangular_graph(rowptr: Tensor, col: Tensor, nodes: Tensor) -> tuple[Adjacency, Tensor]:
    graph, nodes = _validate_square_graph(rowptr, col, nodes)
    column_count = infer_group_count(col, None, "col")
    check_sizes(graph.row_count, column_count)
    return graph._replace(column_count=column_count), nodes


@disable_tracing
def random_walk(rowptr: Tensor, col: Tensor, start: Tensor, walk_length: int) -> Tensor:
    """Walks of shape ``(starts, walk_length + 1)``."""
    graph, start = _validate_square_graph(rowptr, col, start)
    return sample_walks(graph, start, validate_count("walk_length", walk_length), draw_seed())


@disable_tracing
def saint_subgraph(idx: Tensor, rowptr: Tensor, row: Tensor, col: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``(row, col, entry_ids)`` of the entries among the nodes ``idx``, which are renumbered in their order."""
    new_rowptr, new_col, entry_ids = find_induced_entries(*_validate_square_graph(rowptr, col, idx))
    new_row = expand_rowptr(new_rowptr, new_col.size(0)).long()
    order = _argsort_within_rows(new_row, entry_ids, col.size(0))
    return new_row, new_col[order].long(), entry_ids[order]


def _argsort_within_rows(row: Tensor, entry_ids: Tensor, nnz: int) -> Tensor:
    """The permutation that restores the graph's order in each row. The sampler may sort rows by their new columns."""
    return torch.add(entry_ids, row.long(), alpha=nnz).argsort()


def sample_adj(
    rowptr: Tensor, col: Tensor, idx: Tensor, num_neighbors: int, replace: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``(rowptr, col, nodes, entry_ids)`` of a sample of the rows ``idx``. ``col`` indexes ``nodes``."""
    graph, targets = _validate_rectangular_graph(rowptr, col, idx)
    fanout = validate_count("num_neighbors", max(num_neighbors, -1), -1)
    pattern, entry_ids, nodes = sample_block(graph, targets, fanout, bool(replace), draw_seed())
    return pattern.rowptr.clone(), pattern.col.long(), nodes, entry_ids


@disable_tracing
def relabel(col: Tensor, idx: Tensor) -> tuple[Tensor, Tensor]:
    """``(new_col, nodes)`` with ``nodes[new_col] == col``. ``nodes`` is ``idx``, then the others as they occur."""
    _check_vector("col", col)
    _check_vector("idx", idx)
    ids, seed_count = torch.cat([idx, col]).long(), idx.size(0)
    positions = torch.arange(ids.size(0), device=ids.device)
    groups = ids.unique(return_inverse=True)[1]
    first_positions = positions.scatter_reduce(0, groups, positions, "amin", include_self=False)[groups]
    is_listed = (first_positions == positions) | (positions < seed_count)
    return (is_listed.cumsum(0) - 1)[first_positions[seed_count:]], ids[is_listed]


@disable_tracing
def relabel_one_hop(
    rowptr: Tensor, col: Tensor, value: OptionalTensor, idx: Tensor, bipartite: bool
) -> tuple[Tensor, Tensor, OptionalTensor, Tensor]:
    """``(rowptr, col, value, nodes)`` of the rows ``idx``, after ``relabel``. It is square unless ``bipartite``."""
    graph, targets = _validate_rectangular_graph(rowptr, col, idx)
    if value is not None and value.shape[:1] != col.shape:
        raise ValueError(f"value must have {col.size(0)} rows, one for each entry; got shape {tuple(value.shape)}")
    hop = sample_hop(graph, targets, 0, -1, False, 0)
    row = expand_rowptr(hop.rowptr, hop.entry_ids.size(0))
    entry_ids = hop.entry_ids[_argsort_within_rows(row, hop.entry_ids, col.size(0))]
    new_col, nodes = relabel(col[entry_ids], targets)
    empty_row_count = 0 if bipartite else nodes.size(0) - targets.size(0)
    new_rowptr = torch.constant_pad_nd(hop.rowptr, (0, empty_row_count), new_col.size(0))
    return new_rowptr, new_col, None if value is None else value[entry_ids], nodes
