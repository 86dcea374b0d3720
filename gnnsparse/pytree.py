"""Registers SparseTensor as a pytree node, so that an exported program can take or return one."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gnnsparse._torch_compat import FakeTensor, SequenceKey, register_pytree_node
from gnnsparse.index_cache import get_public_copy, get_source_tensor
from gnnsparse.kernels.tracing import disable_dispatch, is_symbolic
from gnnsparse.pattern import Pattern
from gnnsparse.serialization import validate_order
from gnnsparse.storage import SparseStorage
from gnnsparse.structure.convert import convert_csr
from gnnsparse.tensor import SparseTensor


@disable_dispatch
def _create_column_marker(pattern: Pattern) -> Tensor:
    return pattern.col.new_empty((pattern.column_count, 0))


def _get_column_marker(pattern: Pattern) -> Tensor:
    """An empty tensor whose first dimension is the column count.

    An integer would be a constant of the exported program, but a tensor's size can be dynamic. Export identifies
    inputs by ``id``, so the tensor is cached.
    """
    if pattern.column_marker is not None:
        return pattern.column_marker
    if is_symbolic(pattern.col):
        return pattern.col.new_empty((pattern.column_count, 0))
    pattern.column_marker = _create_column_marker(pattern)
    return pattern.column_marker


def _flatten_with_keys(matrix: SparseTensor) -> tuple[list[tuple[Any, Tensor]], None]:
    storage, pattern = matrix.storage, matrix.storage.pattern
    value, order = storage.get_leaves()
    tensors = (
        get_public_copy(pattern.rowptr),
        get_public_copy(pattern.col),
        _get_column_marker(pattern),
        value,
        None if order is None else get_public_copy(order),
    )
    leaves = [tensor for tensor in tensors if tensor is not None]
    return [(SequenceKey(position), leaf) for position, leaf in enumerate(leaves)], None


def _flatten(matrix: SparseTensor) -> tuple[list[Tensor], None]:
    return [leaf for _, leaf in _flatten_with_keys(matrix)[0]], None


def _unflatten(leaves: Any, _: None) -> Any:
    leaves = list(leaves)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):  # torch also builds trees of per-leaf metadata
        return leaves
    rowptr, col, column_marker, value, order = leaves + [None] * (5 - len(leaves))
    if is_symbolic(col):
        pattern = Pattern(rowptr, col, column_marker.size(0))
        if is_dynamo_compiling() or isinstance(col, FakeTensor):
            return SparseTensor._of(pattern, value, order)
        # Export's copy of a module attribute outlives the trace, and a gather would leave it with fake values.
        return SparseTensor._wrap_storage(SparseStorage.from_shared_values(pattern, value, order))
    pattern = convert_csr(rowptr, col, rowptr.size(0) - 1, column_marker.size(0))
    order = None if order is None else _get_private_order(order, pattern)
    return SparseTensor._wrap_storage(SparseStorage.from_shared_values(pattern, value, order))


@disable_dispatch
def _get_private_order(order: Tensor, pattern: Pattern) -> Tensor:
    """The tensor that ``order`` is an unmodified public copy of, or else a validated copy of ``order``."""
    source = get_source_tensor(order)
    return source if source is not order and source.size(0) == pattern.nnz else validate_order(order, pattern)


register_pytree_node(
    SparseTensor,
    _flatten,
    _unflatten,
    serialized_type_name="gnnsparse.SparseTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
