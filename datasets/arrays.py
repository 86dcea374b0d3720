"""A graph as a directory of .npy files, which are memory-mapped and never loaded at once."""

from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets import ogb_raw
from gnnsparse.datasets.adjacency import WEIGHT_REQUIREMENT, find_invalid_weights, select_weight_mode
from gnnsparse.datasets.array_cache import map_array
from gnnsparse.datasets.dataset import Dataset, Encoding, WeightMode
from gnnsparse.datasets.errors import translate_read_errors
from gnnsparse.datasets.labels import are_negatives_missing, encode_label_matrix
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.npz import find_weight_array
from gnnsparse.datasets.options import GraphOptions, select_read_mode
from gnnsparse.datasets.split_names import read_array_splits
from gnnsparse.datasets.splits import UNLABELLED, Split, complete_split
from gnnsparse.io.files import FilePath
from gnnsparse.pattern import MAX_SIZE, Pattern
from gnnsparse.sampling.arrays import as_tensor

INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8")


def load_arrays(
    directory: FilePath, *, encoding: Encoding | None = None, resume: bool = False, **options: Any
) -> Dataset:
    """Map a graph from .npy files. Edges and features are used unchanged: nothing is mirrored or standardised.

    Args:
        directory: Holds rowptr `(N + 1,)`, col `(nnz,)`, x `(N, features)` and y `(N,)` or `(N, labels)`, and
            optionally weight `(nnz,)` and the parts of a split, such as train, valid and test.
        encoding: A checkpoint's encoding, to read the files for prediction, without labels and split.
        resume: With `encoding`, read the files to continue that checkpoint's training.
        **options: The fields of `GraphOptions` that `ARRAY_OPTIONS` lists.

    Returns:
        The data set. Damaged or ambiguous files raise `DatasetError`.
    """
    directory, settings = Path(directory), GraphOptions(**options)
    mode = select_read_mode(settings, encoding, resume)
    x = _map_file(directory / "x.npy", ("float32", "float16"), (2,))
    rowptr, col = _map_file(directory / "rowptr.npy", ("int64", "int32")), _map_file(directory / "col.npy", ("int32",))
    with translate_read_errors(directory):
        # Listed rather than tested with Path.exists(), to which an unreachable file looks absent.
        names = [path.stem for path in directory.iterdir() if path.suffix == ".npy"]
        if 0 in x.shape:
            raise ValueError(f"x.npy must have shape (nodes, features); got {x.shape}")
        adj = map_adjacency(rowptr, col, len(x))
        weight_name = None if mode.weights == "ignored" else find_weight_array(names)
    adj, weight_mode = _add_weights(adj, directory, weight_name, mode.weights)
    deque(ogb_raw.validate_chunks(ogb_raw.split_into_chunks(x), directory / "x.npy", len(x)), maxlen=0)
    name, features = directory.resolve().name, as_tensor("x", x)
    encoding = mode.encoding or Encoding(directed=True, is_mapped=True, version=mode.version, weights=weight_mode)
    notes = [f"Nodes: {len(x):,}, with {x.shape[1]:,} features", f"Edges: {len(col):,}, used as they are"]
    notes[-1] += f"; weights from {weight_name}.npy" if adj.has_value() else ""
    notes[-1] += f"; {len(col) - adj.nnz():,} of weight 0 dropped" if adj.nnz() < len(col) else ""
    if not mode.with_labels:
        return Dataset(name, NodeData.unlabelled(adj, features), encoding=encoding, notes=notes)

    def map_part(part_name: str) -> np.ndarray:
        return _map_file(directory / f"{part_name}.npy", (*INTEGER_DTYPES, "bool"))

    y, classes = _read_labels(directory / "y.npy", len(x), "missing" if mode.version == 1 else settings.negative_labels)
    names = [name for name in names if mode.version > 1 or name in Split._fields]
    split, split_note = complete_split(y, read_array_splits(names, map_part, len(x), directory)[0], settings.split_seed)
    data = NodeData(adj, features, y, len(classes), split)
    return Dataset(name, data, class_names=classes, encoding=encoding, notes=[*notes, split_note])


def map_adjacency(rowptr: np.ndarray, col: np.ndarray, node_count: int) -> SparseTensor:
    """Return the pattern that shares memory with the int32 `col`, which must not change. The constructor would copy."""
    if node_count > MAX_SIZE or len(rowptr) != node_count + 1:
        raise ValueError(
            f"rowptr has {len(rowptr):,} elements for {node_count:,} nodes; it needs one more than the nodes"
        )
    if rowptr[0] != 0 or rowptr[-1] != len(col) or (rowptr[1:] < rowptr[:-1]).any():
        raise ValueError(f"rowptr must be non-decreasing from 0 to {len(col):,}, the length of col")
    rowptr = rowptr.astype(np.int64, copy=False)
    for start in range(0, len(col), ogb_raw.ELEMENTS_PER_CHUNK):
        chunk = col[start : start + ogb_raw.ELEMENTS_PER_CHUNK + 1]
        if chunk.min() < 0 or chunk.max() >= node_count:
            raise ValueError(f"col names a node outside 0 to {node_count - 1}")
        decreases = np.flatnonzero(chunk[1:] < chunk[:-1]) + start + 1
        row_ends = np.searchsorted(rowptr, decreases)
        if len(unsorted := row_ends[rowptr[row_ends] != decreases]):
            raise ValueError(f"col must be sorted within each row, but is not in row {unsorted[0] - 1}")
    return SparseTensor._of(Pattern(as_tensor("rowptr", rowptr), as_tensor("col", col), node_count), None)


def _map_file(path: Path, dtypes: tuple[str, ...], dims: tuple[int, ...] = (1,)) -> np.ndarray:
    with translate_read_errors(path):
        array = map_array(path)
        if array.dtype not in map(np.dtype, dtypes) or array.ndim not in dims or not array.flags.c_contiguous:
            expected = f"{' or '.join(dtypes)} in {' or '.join(map(str, dims))} dimension(s), stored row by row"
            raise ValueError(f"it must hold {expected}; got {array.dtype} of shape {array.shape}")
        return array


def _add_weights(
    adj: SparseTensor, directory: Path, name: str | None, mode: WeightMode | None
) -> tuple[SparseTensor, WeightMode]:
    """Positive float32 weights stay mapped. Another dtype, or a weight of 0, requires a copy in memory."""
    if name is None:
        return adj, select_weight_mode(mode, False, True, directory)
    weights = _map_file(path := directory / f"{name}.npy", ("float32", "float64", "float16", *INTEGER_DTYPES))
    has_zeros, is_binary = False, True
    with translate_read_errors(path):
        if len(weights) != adj.nnz():
            raise ValueError(
                f"it must have a weight for each of the {adj.nnz():,} elements of col; got {len(weights):,}"
            )
        for start in range(0, len(weights), ogb_raw.ELEMENTS_PER_CHUNK):
            chunk = weights[start : start + ogb_raw.ELEMENTS_PER_CHUNK]
            if (is_invalid := find_invalid_weights(chunk)).any():
                raise ValueError(
                    f"element {start + is_invalid.argmax()} is {chunk[is_invalid][0]}, {WEIGHT_REQUIREMENT}"
                )
            has_zeros |= not chunk.astype(np.float32, copy=False).all()
            is_binary &= bool(((chunk == 0) | (chunk == 1)).all())
    mode, values = select_weight_mode(mode, True, is_binary, directory), as_tensor(name, weights).float()
    if mode == "values":
        adj = SparseTensor._of(adj.storage.pattern, values)
    return adj.masked_select_nnz(values != 0, layout="coo") if has_zeros else adj, mode


def _read_labels(path: Path, node_count: int, negative_labels: str | None) -> tuple[Tensor, list[str]]:
    labels = _map_file(path, INTEGER_DTYPES, (1, 2))
    with translate_read_errors(path):
        if len(labels) != node_count or labels.size == 0:
            raise ValueError(f"it must have a row for each of the {node_count:,} nodes; got shape {labels.shape}")
        if labels.size > node_count:
            return encode_label_matrix(labels, negative_labels), [str(index) for index in range(labels.shape[1])]
        values = np.unique(labels).tolist()
        if values[0] < 0 and len(values) > 1 and not are_negatives_missing(values, False, negative_labels, path):
            return torch.from_numpy(np.searchsorted(values, labels.ravel())), [str(value) for value in values]
        if not 1 <= values[-1] < node_count:
            raise ValueError(f"the classes must be two or more, numbered from 0; the highest is {values[-1]}")
        y = torch.from_numpy(np.maximum(labels.ravel(), UNLABELLED, dtype=np.int64))
        return y, [str(label) for label in range(values[-1] + 1)]
