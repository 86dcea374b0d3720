"""The Open Graph Benchmark's node classification datasets (Hu et al., 2020), with their official splits and scores.

ogb's dataset classes prompt for input, download over HTTP and fail on a second load, so only its catalog and its
Evaluator are used. The package is never imported: that would query PyPI for updates and import PyG. The directories
have ogb's layout, so a copy that ogb downloaded works unchanged.
"""

import importlib.util
import runpy
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets import ogb_raw
from gnnsparse.datasets.array_cache import load_cached_arrays, write_array
from gnnsparse.datasets.arrays import map_adjacency
from gnnsparse.datasets.dataset import Dataset, Sizes
from gnnsparse.datasets.download import download_file, lock_download_directory
from gnnsparse.datasets.errors import DatasetError, path_exists, translate_read_errors
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import UNLABELLED, Split, check_disjoint, is_labelled
from gnnsparse.datasets.staging import contains_files, extract_archive, populate_atomically
from gnnsparse.kernels import host_memory
from gnnsparse.sampling.arrays import as_tensor

# Node, stored edge and feature counts, to reject a graph that exceeds memory before it is downloaded.
PUBLISHED_SIZES = {
    "ogbn-arxiv": (169_343, 1_166_243, 128),
    "ogbn-products": (2_449_029, 61_859_140, 100),
    "ogbn-proteins": (132_534, 39_561_252, 8),
    "ogbn-papers100M": (111_059_956, 1_615_685_872, 128),
}
NAMES = tuple(PUBLISHED_SIZES)
ARRAY_NAMES = ("rowptr", "col", "x", "y", *Split._fields)


class CatalogEntry(NamedTuple):
    """A dataset in ogb's catalog."""

    url: str
    archive_directory: str
    release_file: str
    split_name: str
    task_count: int
    class_count: int
    is_binary: bool  # the raw files are .npz, not CSV
    has_node_features: bool

    @property
    def output_count(self) -> int:
        return self.task_count if self.task_count > 1 else self.class_count

    @property
    def files(self) -> list[str]:
        features = "node-feat" if self.has_node_features else "edge-feat"
        tables = [f"{name}.csv.gz" for name in ("num-node-list", "num-edge-list", "edge", features, "node-label")]
        raw_files = ["data.npz", "node-label.npz"] if self.is_binary else tables
        split_files = [f"split/{self.split_name}/{part}.csv.gz" for part in Split._fields]
        return [*(f"raw/{name}" for name in raw_files), *split_files]


def read_catalog_entry(name: str) -> CatalogEntry:
    row = pd.read_csv(_find_ogb_file("master.csv"), index_col=0, keep_default_na=False)[name]
    return CatalogEntry(
        url=row["url"].replace("http://", "https://", 1),
        archive_directory=row["download_name"],
        release_file=f"RELEASE_v{row['version']}.txt",
        split_name=row["split"],
        task_count=int(row["num tasks"]),
        class_count=int(row["num classes"]),
        is_binary=row["binary"] == "True",
        has_node_features=row["has_node_attr"] == "True",
    )


def get_expected_sizes(name: str, root: str | Path) -> Sizes:
    """The sizes, without downloading or parsing the graph. The entry count is a lower bound."""
    entry, directory = read_catalog_entry(name), _get_directory(name, root)
    node_count, edge_count, feature_count = PUBLISHED_SIZES[name]
    if contains_files(directory):
        _check_complete(entry, directory)
        node_count, edge_count = ogb_raw.read_declared_sizes(directory / "raw")
    return Sizes(node_count, edge_count, feature_count, entry.output_count)


def open_arrays(name: str, root: str | Path, url: str | None = None) -> dict[str, np.ndarray]:
    """Memory-map the arrays in ``ARRAY_NAMES``. The arguments are those of :func:`load_ogb`."""
    entry, directory = read_catalog_entry(name), _get_directory(name, root)
    if not contains_files(directory):
        _fetch_dataset(entry, directory, url or entry.url)
    _check_complete(entry, directory)
    files = [directory / file for file in entry.files]
    return load_cached_arrays(directory, files, ARRAY_NAMES, partial(_parse_raw_files, entry, directory))


def load_ogb(name: str, root: str | Path, url: str | None = None, maps_edges: bool = False) -> Dataset:
    """Load an OGB dataset. Edges are symmetrised, as in OGB's baselines. Features and labels stay memory-mapped.

    Args:
        name: One of ``NAMES``.
        root: Contains the dataset's directory, such as ``ogbn_arxiv``. If that is absent, it is extracted from OGB's
            archive in ``root``, such as ``arxiv.zip``, or else downloaded.
        url: The archive's address, if it is not OGB's.
        maps_edges: Whether the edges stay memory-mapped too.

    Returns:
        The graph on the CPU, with OGB's split and Evaluator.
    """
    arrays = open_arrays(name, root, url)
    tensors = {key: as_tensor(key, array) for key, array in arrays.items()}
    rowptr, col, x, y = (tensors[key] for key in ARRAY_NAMES[:4])
    if not maps_edges and (size := rowptr.nbytes + col.nbytes) > host_memory.get_free_bytes():
        raise DatasetError(f"the edges of {name} need {size / 1e9:,.1f} GB of memory, more than is free")
    with translate_read_errors(f"the cached arrays of {name}"):
        if maps_edges:
            adj = map_adjacency(arrays["rowptr"], arrays["col"], len(x))
        else:
            adj = SparseTensor(rowptr=rowptr, col=col, sparse_sizes=(len(x), len(x)))
    split = Split(*(tensors[part] for part in Split._fields))
    data = NodeData(adj, x, y, read_catalog_entry(name).output_count, split)
    return Dataset(name, data, official_score=partial(compute_official_score, name))


def compute_official_score(name: str, logits: Tensor, y: Tensor) -> float:
    """Score ``(N, outputs)`` logits against ``(N,)`` or ``(N, outputs)`` labels with ogb's Evaluator."""
    if y.dim() == 1:
        inputs = {"y_true": y[:, None], "y_pred": logits.argmax(dim=1, keepdim=True)}
    else:
        inputs = {"y_true": y.float().masked_fill(y == UNLABELLED, torch.nan), "y_pred": logits}
    (score,) = _load_evaluator_class()(name).eval(inputs).values()
    return float(score)


@cache
def _load_evaluator_class() -> Any:
    """Runs the one module, which imports nothing from its package."""
    return runpy.run_path(str(_find_ogb_file("evaluate.py")))["Evaluator"]


def _find_ogb_file(file_name: str) -> Path:
    spec = importlib.util.find_spec("ogb")
    if spec is None or spec.origin is None:
        raise DatasetError("the OGB datasets need the package ogb; install it with: pip install ogb")
    return Path(spec.origin).parent / "nodeproppred" / file_name


def _get_directory(name: str, root: str | Path) -> Path:
    return Path(root, name.replace("-", "_"))


def _fetch_dataset(entry: CatalogEntry, directory: Path, url: str) -> None:
    def extract_dataset(archive: Path, staging_directory: Path) -> None:
        extract_archive(archive, entry.archive_directory, staging_directory)
        _check_complete(entry, staging_directory)

    local_archive = directory.with_name(f"{entry.archive_directory}.zip")
    offline_hint = f"to work offline, save that file as {local_archive}"
    with populate_atomically(directory) as staging_directory:
        if path_exists(local_archive):
            extract_dataset(local_archive, staging_directory)
            return
        with lock_download_directory(directory.parent, local_archive.name) as download_directory:
            if contains_files(directory):  # another process downloaded it while this one waited for the lock
                return
            archive = download_directory / local_archive.name
            download_file(url, archive, offline_hint)
            try:
                extract_dataset(archive, staging_directory)
            except DatasetError as error:
                raise type(error)(f"{error} (downloaded from {url}; {offline_hint})") from error
            staging_directory.rename(directory)  # before the lock is released


def _check_complete(entry: CatalogEntry, directory: Path) -> None:
    if missing_files := [file for file in entry.files if not path_exists(directory / file)]:
        raise DatasetError(f"{directory} lacks {', '.join(missing_files)}: add them, or remove it to download it again")
    release_files = [path.name for path in directory.glob("RELEASE_v*.txt")]
    if release_files and entry.release_file not in release_files:
        raise DatasetError(
            f"{directory} has {release_files[0]}, but ogb expects {entry.release_file}; remove it to download it again"
        )


def _parse_raw_files(entry: CatalogEntry, directory: Path, output_directory: Path) -> None:
    print(f"Parsing {directory}; later loads use the cache", file=sys.stderr)
    raw_directory = directory / "raw"
    node_count, edge_count = ogb_raw.read_declared_sizes(raw_directory)

    def read_chunks(
        table: str, archive: str, array: str, dtype: type, row_count: int, **constraints: Any
    ) -> Iterator[np.ndarray]:
        if entry.is_binary:
            path = raw_directory / f"{archive}.npz"
            chunks = _read_npz_chunks(path, array, output_directory / "extracted.npy")
        else:
            path = raw_directory / f"{table}.csv.gz"
            chunks = ogb_raw.read_csv_chunks(path, dtype)
        return ogb_raw.validate_chunks(chunks, path, row_count, **constraints)

    # Labels are read first: they are small, and confirm node_count before it determines any allocation.
    labels = read_chunks(
        "node-label", "node-label", "node_label", np.float32, node_count, upper_bound=entry.class_count, allow_nan=True
    )
    label_dtype = np.int8 if entry.task_count > 1 else np.int64
    y = write_array(output_directory / "y.npy", _reshape_labels(labels, entry, raw_directory), label_dtype)
    _write_split(directory / "split" / entry.split_name, torch.from_numpy(y), output_directory)

    edge_chunks = read_chunks("edge", "data", "edge_index", np.int64, edge_count, upper_bound=node_count)
    edges = write_array(output_directory / "edges.npy", edge_chunks, np.int32)
    if edges.shape[1:] != (2,):
        raise DatasetError(f"the edges in {raw_directory} must have two columns; got shape {edges.shape}")
    ogb_raw.write_adjacency(edges, node_count, output_directory)
    if entry.has_node_features:
        features = read_chunks("node-feat", "data", "node_feat", np.float32, node_count)
    else:
        edge_features = read_chunks("edge-feat", "data", "edge_feat", np.float32, edge_count)
        features = iter([ogb_raw.average_edge_features(edges, edge_features, node_count)])
    write_array(output_directory / "x.npy", features, np.float32)
    (output_directory / "edges.npy").unlink()


def _read_npz_chunks(archive: Path, name: str, temporary_path: Path) -> Iterator[np.ndarray]:
    array = ogb_raw.extract_array(archive, name, temporary_path)
    yield from ogb_raw.split_into_chunks(array.T if name == "edge_index" else array.reshape(len(array), -1))
    temporary_path.unlink()


def _reshape_labels(chunks: Iterator[np.ndarray], entry: CatalogEntry, raw_directory: Path) -> Iterator[np.ndarray]:
    for chunk in chunks:
        if chunk.shape[1] != entry.task_count:
            raise DatasetError(
                f"the labels in {raw_directory} must have {entry.task_count} columns; got {chunk.shape[1]}"
            )
        yield chunk if entry.task_count > 1 else chunk[:, 0]


def _write_split(split_directory: Path, y: Tensor, output_directory: Path) -> None:
    parts = []
    for part in Split._fields:
        chunks = ogb_raw.read_csv_chunks(split_directory / f"{part}.csv.gz", np.int64)
        node_ids = np.sort(np.concatenate([*chunks]).ravel())
        np.save(output_directory / f"{part}.npy", node_ids)
        parts.append(torch.from_numpy(node_ids))
    check_disjoint(Split(*parts), len(y), split_directory)
    if not all(is_labelled(y[node_ids]).all() for node_ids in parts):
        raise DatasetError(f"{split_directory}: the split contains a node without a label")
