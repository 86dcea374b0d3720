"""Converts OGB's raw files to arrays on disk, one chunk at a time.

ogb's readers load every file into memory, in 64 bits and more than once: 57 GB of features for papers100M.
"""

import shutil
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gnnsparse import SparseTensor
from gnnsparse.datasets.array_cache import map_array, write_array
from gnnsparse.datasets.errors import DatasetError, path_exists, translate_read_errors
from gnnsparse.datasets.splits import UNLABELLED
from gnnsparse.datasets.staging import CHUNK_BYTES, require_disk_space
from gnnsparse.pattern import MAX_SIZE

ELEMENTS_PER_CHUNK = 1 << 23
ENTRIES_PER_BLOCK = 1 << 25  # sorting one block takes about 2 GB
MAX_BLOCKS = 24  # each block needs a pass over all edges, so a very large graph gets larger blocks


def read_csv_chunks(path: Path, dtype: type) -> Iterator[np.ndarray]:
    """Yield the rows of a CSV file without a header, as two-dimensional chunks."""
    with translate_read_errors(path):
        width = pd.read_csv(path, header=None, nrows=1).shape[1]
        with pd.read_csv(path, header=None, dtype=dtype, chunksize=max(ELEMENTS_PER_CHUNK // width, 1)) as chunks:
            for chunk in chunks:
                yield chunk.to_numpy()


def split_into_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    rows_per_chunk = max(ELEMENTS_PER_CHUNK * len(array) // max(array.size, 1), 1)
    for start in range(0, max(len(array), 1), rows_per_chunk):
        yield array[start : start + rows_per_chunk]


def extract_array(archive: Path, name: str, path: Path) -> np.ndarray:
    """Copy the array ``name`` of a .npz file to ``path``, and map it."""
    with translate_read_errors(archive), zipfile.ZipFile(archive) as zip_file:
        require_disk_space(path.parent, zip_file.getinfo(f"{name}.npy").file_size)
        with zip_file.open(f"{name}.npy") as source, path.open("wb") as file:
            shutil.copyfileobj(source, file, CHUNK_BYTES)
        return map_array(path)


def read_declared_sizes(raw_directory: Path) -> tuple[int, int]:
    """The node count and the count of stored edges."""
    if path_exists(archive := raw_directory / "data.npz"):
        with translate_read_errors(archive), np.load(archive) as arrays:
            counts = [arrays[f"num_{part}_list"] for part in ("nodes", "edges")]
    else:
        paths = (raw_directory / f"num-{part}-list.csv.gz" for part in ("node", "edge"))
        counts = [next(read_csv_chunks(path, np.int64)) for path in paths]
    if any(count.size != 1 for count in counts):
        raise DatasetError(f"{raw_directory} must contain one graph; got {counts[0].size}")
    node_count, edge_count = (int(count.item()) for count in counts)
    if not 0 < node_count <= MAX_SIZE:
        raise DatasetError(f"{raw_directory} declares {node_count:,} nodes; expected 1 to {MAX_SIZE:,}")
    return node_count, edge_count


def validate_chunks(
    chunks: Iterator[np.ndarray], source: Path, row_count: int, upper_bound: int | None = None, allow_nan: bool = False
) -> Iterator[np.ndarray]:
    """Yield ``chunks``, which must have ``row_count`` rows in total.

    Values must be finite, or integers in ``[0, upper_bound)`` if that is set. ``allow_nan`` maps NaN to UNLABELLED.
    """
    rows_read = 0
    for chunk in chunks:
        is_valid = np.isfinite(chunk) if upper_bound is None else (chunk >= 0) & (chunk < upper_bound)
        if upper_bound is not None and chunk.dtype.kind == "f":
            is_valid &= chunk == chunk.round()
        if allow_nan:
            is_valid |= np.isnan(chunk)
        if not is_valid.all():
            index = np.unravel_index(is_valid.argmin(), chunk.shape)
            expected = "a finite number" if upper_bound is None else f"an integer from 0 to {upper_bound - 1}"
            raise DatasetError(f"{source}, row {rows_read + index[0] + 1}: {chunk[index]} is not {expected}")
        rows_read += len(chunk)
        yield np.nan_to_num(chunk, nan=UNLABELLED) if allow_nan else chunk
    if rows_read != row_count:
        raise DatasetError(f"{source} has {rows_read:,} rows, but the dataset declares {row_count:,}")


def write_adjacency(edges: np.ndarray, node_count: int, directory: Path) -> None:
    """Write rowptr.npy and col.npy for both directions of the ``(E, 2)`` edges, coalesced in blocks of rows."""
    degree = np.zeros(node_count, dtype=np.int64)
    for chunk in split_into_chunks(edges):
        degree += np.bincount(chunk.ravel(), minlength=node_count)
    block_nnz = max(ENTRIES_PER_BLOCK, 2 * len(edges) // MAX_BLOCKS)
    block_starts = np.searchsorted(degree.cumsum(), np.arange(block_nnz, 2 * len(edges), block_nnz))
    rowptr = np.zeros(node_count + 1, dtype=np.int64)

    def generate_columns() -> Iterator[np.ndarray]:
        for start, end in pairwise(sorted({0, *block_starts.tolist(), node_count})):
            block_edges = [
                pairs[(start <= pairs[:, 0]) & (pairs[:, 0] < end)]
                for chunk in split_into_chunks(edges)
                for pairs in (chunk, chunk[:, ::-1])
            ]
            row, col = torch.from_numpy(np.concatenate(block_edges)).t()
            block = SparseTensor(row=row - start, col=col, sparse_sizes=(end - start, node_count)).coalesce()
            rowptr[start : end + 1] = rowptr[start] + block.storage.rowptr().numpy()
            yield block.storage.col().numpy()

    write_array(directory / "col.npy", generate_columns(), np.int32)
    np.save(directory / "rowptr.npy", rowptr)


def average_edge_features(edges: np.ndarray, feature_chunks: Iterator[np.ndarray], node_count: int) -> np.ndarray:
    """For each node the mean of the features of its edges, or 0 if it has no edge."""
    total, degree, offset = torch.zeros((), dtype=torch.float64), torch.zeros(node_count, 1), 0
    for chunk in feature_chunks:
        features = torch.tensor(chunk, dtype=torch.float64)[: len(edges) - offset]
        total = total.expand(node_count, features.size(1)).contiguous()
        for endpoints in torch.tensor(edges[offset : offset + len(features)]).long().t():
            total.index_add_(0, endpoints, features)
            degree += endpoints.bincount(minlength=node_count)[:, None]
        offset += len(features)
    return (total / degree.clamp(min=1)).numpy()
