"""Validates a loader's graph and features, which are read in place and never copied in full."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnsparse.degrees import MAX_ENTRIES_PER_CHUNK, GraphDegrees, split_rows
from gnnsparse.kernels.memory import check_storage_size
from gnnsparse.kernels.sample import Adjacency
from gnnsparse.ops.segments import gather_rows
from gnnsparse.structure.arguments import check_sizes
from gnnsparse.structure.build import check_device
from gnnsparse.structure.sample import get_adjacency_arrays
from gnnsparse.tensor import SparseTensor

Array = Tensor | np.ndarray
GraphInput = SparseTensor | Sequence[Array]


def as_tensor(name: str, array: Array) -> Tensor:
    if isinstance(array, np.ndarray):
        with warnings.catch_warnings():  # The tensor is only read.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array)
    if not isinstance(array, Tensor) or array.layout is not torch.strided:
        actual = array.layout if isinstance(array, Tensor) else type(array).__name__
        raise TypeError(f"{name} must be a dense tensor or a NumPy array; got {actual}")
    check_device(array.device)
    check_storage_size(array)
    return array


class Graph(NamedTuple):
    adjacency: Adjacency
    values: SparseTensor | Tensor | None

    def gather_values(self, entry_ids: Tensor) -> Tensor | None:
        if isinstance(self.values, SparseTensor):
            return self.values.storage.values_at(entry_ids)
        if self.values is None:
            return None
        _check_values(self.values, self.adjacency.col)  # A parameter may have been resized.
        return gather_rows(self.values, entry_ids)

    def create_degrees(self, device: torch.device) -> GraphDegrees:
        if isinstance(self.values, SparseTensor):
            return GraphDegrees.from_matrix(self.values, device)
        return GraphDegrees(self._iterate_row_chunks, device, self.values is not None and self.values.requires_grad)

    def _iterate_row_chunks(self) -> Iterator[tuple[SparseTensor, int]]:
        """Yield the arrays as validated matrices of bounded size."""
        assert not isinstance(self.values, SparseTensor)
        rowptr, col, node_count = self.adjacency
        if bool((rowptr.diff() < 0).any()):
            raise ValueError("rowptr must be non-decreasing")
        for start, end in pairwise(split_rows(rowptr, col.size(0) // MAX_ENTRIES_PER_CHUNK + 1)):
            entries = slice(int(rowptr[start]), int(rowptr[end]))
            value = None if self.values is None else self.values[entries]
            chunk_rowptr = rowptr[start : end + 1] - entries.start
            yield SparseTensor(None, chunk_rowptr, col[entries], value, (end - start, node_count)), start


def _check_values(value: Tensor, col: Tensor) -> None:
    if value.shape[:1] != col.shape:
        raise ValueError(f"value must have {col.size(0)} rows, one for each entry; got shape {tuple(value.shape)}")
    check_storage_size(value)


def validate_graph(graph: GraphInput) -> Graph:
    if isinstance(graph, SparseTensor):
        if not graph.is_quadratic():
            raise ValueError(f"the graph must be square; got shape {graph.sparse_sizes()}")
        return Graph(get_adjacency_arrays(graph.storage.pattern), graph.copy())
    if not isinstance(graph, tuple | list) or len(graph) not in (2, 3):
        raise TypeError(
            "the graph must be a SparseTensor whose rows are targets, such as SparseTensor.from_edge_index(...).t(), "
            f"or the arrays (rowptr, col) or (rowptr, col, value); got {type(graph).__name__}"
        )
    rowptr, col = (_validate_index_array(name, array) for name, array in zip(("rowptr", "col"), graph, strict=False))
    value = as_tensor("value", graph[2]) if len(graph) == 3 and graph[2] is not None else None
    if len(devices := {array.device for array in (rowptr, col, value) if array is not None}) > 1:
        raise ValueError(f"the graph's arrays must be on one device; got {' and '.join(sorted(map(str, devices)))}")
    if rowptr.size(0) == 0 or (int(rowptr[0]), int(rowptr[-1])) != (0, col.size(0)):
        raise ValueError(f"rowptr must run from 0 to {col.size(0)}, the length of col")
    if value is not None:
        _check_values(value, col)
    node_count = rowptr.size(0) - 1
    check_sizes(node_count, node_count)
    return Graph(Adjacency(rowptr, col, node_count), value)


def _validate_index_array(name: str, array: Array) -> Tensor:
    index = as_tensor(name, array)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold int32 or int64; got {index.dtype}")
    if index.dim() != 1 or not index.is_contiguous():
        raise ValueError(f"{name} must be contiguous and have one dimension; got shape {tuple(index.shape)}")
    return index
