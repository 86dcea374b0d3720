"""Graphs in a .npz file, in the two layouts that public collections use.

Platonov et al. (2023)   edges (E, 2), node_features, node_labels, and train_masks, val_masks, test_masks (splits, N)
Shchur et al. (2018)     adj_data, adj_indices, adj_indptr, adj_shape; the same for attr_, or attr_matrix; labels;
                         and optionally node_names and class_names
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets.adjacency import FP32, WEIGHT_REQUIREMENT, find_invalid_weights, merge_edges
from gnnsparse.datasets.dataset import Dataset, Encoding
from gnnsparse.datasets.errors import translate_read_errors
from gnnsparse.datasets.features import compact_features
from gnnsparse.datasets.labels import are_negatives_missing, encode_label_matrix
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.options import GraphOptions, select_read_mode
from gnnsparse.datasets.split_names import read_array_splits
from gnnsparse.datasets.splits import UNLABELLED, complete_split
from gnnsparse.io.cells import format_list
from gnnsparse.io.files import FilePath
from gnnsparse.pattern import MAX_SIZE
from gnnsparse.structure.scipy_sparse import validate_scipy

WEIGHT_NAME = re.compile(r"(?i)(edges?_?)?(weight|value)s?|w")
_POSSIBLE_WEIGHT_NAME = re.compile(r"(?i)edges?_?(attr|feat|feature|data|count|score|strength|w|wt)s?")
_VERSION_1_MASK_NAME = re.compile(r"(train|val|test)_masks?")


def load_npz(path: FilePath, *, encoding: Encoding | None = None, resume: bool = False, **options: Any) -> Dataset:
    """Read a graph from a .npz file. Features are used unchanged, and arrays of pickled objects are never loaded.

    Args:
        path: The file.
        encoding: A checkpoint's encoding, to read the file for prediction, without labels and split.
        resume: With `encoding`, read the file to continue that checkpoint's training.
        **options: The fields of `GraphOptions`.

    Returns:
        The data set. A damaged or ambiguous file raises `DatasetError`.
    """
    path, settings = Path(path), GraphOptions(**options)
    mode = select_read_mode(settings, encoding, resume)
    with translate_read_errors(path), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        if "edges" not in arrays and "adj_indptr" not in arrays:
            raise ValueError(f"it needs the array edges or adj_indptr, but has {format_list(arrays.files) or 'none'}")
        x = _read_features(arrays)
        node_count = x.size(0)
        edges = _read_edges(arrays, node_count, with_weights=mode.weights != "ignored")
        adj, weight_mode, edge_note = merge_edges(edges, mode.directed, mode.weights, path)
        encoding = mode.encoding or Encoding(mode.directed, version=mode.version, weights=weight_mode)
        ids = _read_names(arrays, "node_names", node_count)
        notes = [f"Nodes: {node_count:,}, with {x.size(1):,} features", edge_note]
        if not mode.with_labels:
            return Dataset(path.stem, NodeData.unlabelled(adj, x), ids, encoding=encoding, notes=notes)

        y, classes = _read_labels(arrays, node_count, settings.negative_labels, mode.version, path)
        names = [name for name in arrays.files if mode.version > 1 or _VERSION_1_MASK_NAME.fullmatch(name)]
        partial_splits = read_array_splits(names, arrays.__getitem__, node_count, path)
        splits, split_notes = zip(
            *(complete_split(y, split, settings.split_seed) for split in partial_splits), strict=True
        )
    notes.append(split_notes[0])
    if len(splits) > 1:
        notes.append(f"The file has {len(splits)} splits; the run with seed s takes split s modulo {len(splits)}")
    data = NodeData(adj, x, y, len(classes), splits[0])
    return Dataset(path.stem, data, ids, None, classes, splits, encoding, notes)


def _read_array(arrays: NpzFile, *names: str) -> np.ndarray:
    """Return the first of `names` that the file has."""
    for name in names:
        if name in arrays:
            return np.asarray(arrays[name])
    raise ValueError(f"it needs the array {' or '.join(names)}, but has {format_list(arrays.files)}")


def _read_csr(arrays: NpzFile, prefix: str) -> scipy.sparse.csr_array:
    data, indices, indptr, shape = (
        _read_array(arrays, f"{prefix}_{part}") for part in ("data", "indices", "indptr", "shape")
    )
    if shape.max() > MAX_SIZE:
        raise ValueError(f"{prefix}_shape is {shape.tolist()}, but a matrix has at most {MAX_SIZE:,} rows and columns")
    return validate_scipy(scipy.sparse.csr_array((data, indices, indptr), shape=tuple(shape)))


def _read_features(arrays: NpzFile) -> Tensor | SparseTensor:
    x = _read_csr(arrays, "attr") if "attr_indptr" in arrays else _read_array(arrays, "node_features", "attr_matrix")
    if x.ndim != 2 or x.dtype.kind not in "biuf" or 0 in x.shape:
        raise ValueError(f"the features must be real numbers of shape (nodes, features); got {x.dtype} {x.shape}")
    values = x if isinstance(x, np.ndarray) else x.data
    if not (is_finite := np.abs(values) <= np.float32(FP32.max)).all():
        index = int(is_finite.argmin())
        row = index // x.shape[1] if isinstance(x, np.ndarray) else np.searchsorted(x.indptr, index, side="right") - 1
        raise ValueError(f"row {row} of the features, counted from 0, holds {values.flat[index]}")
    return compact_features(x)


def _read_edges(arrays: NpzFile, node_count: int, with_weights: bool) -> SparseTensor:
    if "edges" in arrays:
        pairs = arrays["edges"]
        if pairs.ndim != 2 or 2 not in pairs.shape or pairs.dtype.kind not in "iu":
            raise ValueError(f"edges must be integers of shape (edges, 2); got {pairs.dtype} {pairs.shape}")
        pairs = pairs if pairs.shape[1] == 2 else pairs.T
        name = find_weight_array(arrays.files) if with_weights else None
        weights = None if name is None else arrays[name]
    else:
        matrix = _read_csr(arrays, "adj").tocoo()
        if matrix.shape != (node_count, node_count):
            raise ValueError(f"adj_shape is {matrix.shape}, but there are features for {node_count:,} nodes")
        pairs = np.stack(matrix.coords if with_weights else matrix.nonzero(), axis=1)
        name, weights = "adj_data", matrix.data if with_weights else None
    if (is_out_of_range := ((pairs < 0) | (pairs >= node_count)).any(axis=1)).any():
        index = is_out_of_range.argmax()
        raise ValueError(f"edges[{index}] is {pairs[index].tolist()}, but the nodes are 0 to {node_count - 1}")
    value = None
    if weights is not None:
        if weights.shape not in ((len(pairs),), (len(pairs), 1)) or weights.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} must be real numbers of shape ({len(pairs)},); got {weights.dtype} {weights.shape}"
            )
        if (is_invalid := find_invalid_weights(weights := weights.ravel())).any():
            raise ValueError(f"{name}[{is_invalid.argmax()}] is {weights[is_invalid.argmax()]}, {WEIGHT_REQUIREMENT}")
        value = torch.from_numpy(weights.astype(np.float64))
    source, target = torch.from_numpy(pairs.astype(np.int64)).t()
    return SparseTensor(row=target, col=source, value=value, sparse_sizes=(node_count, node_count)).clone()


def find_weight_array(names: list[str]) -> str | None:
    """Return the one of the array `names` that holds edge weights, if any."""
    if len(matches := sorted(filter(WEIGHT_NAME.fullmatch, names))) > 1:
        raise ValueError(f"{format_list(matches)} may each hold the edge weights; keep one, or pass --unweighted")
    if not matches and (others := list(filter(_POSSIBLE_WEIGHT_NAME.fullmatch, names))):
        raise ValueError(f"{others[0]} may hold edge weights; if so rename it edge_weight, else pass --unweighted")
    return matches[0] if matches else None


def _read_names(arrays: NpzFile, key: str, count: int | None = None) -> np.ndarray | None:
    if key not in arrays:
        return None
    names = arrays[key]
    if names.ndim != 1 or count not in (None, len(names)):
        raise ValueError(f"{key} must be a list of {count or 'some'} names; got shape {names.shape}")
    return np.asarray(np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names.astype(str), dtype=object)


def _read_labels(
    arrays: NpzFile, node_count: int, negative_labels: str | None, version: int, path: Path
) -> tuple[Tensor, list[str]]:
    labels, names = _read_array(arrays, "node_labels", "labels"), _read_names(arrays, "class_names")
    if labels.ndim not in (1, 2) or len(labels) != node_count:
        raise ValueError(f"the labels must have a row for each of the {node_count:,} nodes; got shape {labels.shape}")
    if labels.dtype.kind == "f" and (labels[labels >= 0] % 1 != 0).any():
        raise ValueError("the labels have fractions, so they are measurements and not classes")
    if labels.ndim == 2 and labels.shape[1] > 1:
        y = encode_label_matrix(labels, negative_labels)
        if (y == UNLABELLED).any() or not (y.sum(dim=1) == 1).all():
            return y, _get_class_names(np.arange(y.size(1)), names)
        labels = y.argmax(dim=1).numpy()  # one-hot rows are classes

    labels = labels.reshape(node_count)
    if labels.dtype.kind in "US":
        has_label = (labels := labels.astype(str)) != ""
    else:
        labels = np.where(has_label := np.isfinite(labels), labels, 0).astype(np.int64)
        distinct = np.unique(labels[has_label]).tolist()
        if version == 1 and distinct != [-1, 1]:
            negative_labels = "missing"
        if are_negatives_missing(distinct, not has_label.all(), negative_labels, f"{path}: the label array"):
            has_label &= labels >= 0
    values, codes = np.unique(labels[has_label], return_inverse=True)
    if len(values) < 2:
        raise ValueError(f"the labels need at least two classes, but have {len(values)}")
    y = torch.full((node_count,), UNLABELLED)
    y[torch.from_numpy(has_label)] = torch.from_numpy(codes)
    return y, _get_class_names(values, names)


def _get_class_names(values: np.ndarray, names: np.ndarray | None) -> list[str]:
    if names is None or values.dtype.kind != "i":
        return [str(value) for value in values]
    if not 0 <= values[0] <= values[-1] < len(names):
        raise ValueError(f"class_names has {len(names)} names, but the labels run from {values[0]} to {values[-1]}")
    return list(names[values])
