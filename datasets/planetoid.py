"""Cora, CiteSeer and PubMed with the public split of Yang, Cohen and Salakhutdinov (2016).

A dataset is eight files `ind.<name>.<part>`:

    allx, ally   features and one-hot labels of the nodes 0, 1, 2, ...
    x, y         the first rows of those: the training nodes
    tx, ty       the same for the test nodes, whose ids are the lines of test.index
    graph        the neighbours of each node
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets.adjacency import build_undirected_adjacency
from gnnsparse.datasets.download import download_file
from gnnsparse.datasets.errors import DatasetError, path_exists, translate_read_errors
from gnnsparse.datasets.node_data import UNLABELLED, NodeData
from gnnsparse.datasets.safe_pickle import load_pickle
from gnnsparse.datasets.splits import Split
from gnnsparse.datasets.staging import populate_atomically

NAMES = ("cora", "citeseer", "pubmed")
PARTS = ("x", "y", "allx", "ally", "tx", "ty", "graph", "test.index")
URL = "https://raw.githubusercontent.com/kimiyoung/planetoid/master/data"
# In sha256sum's format: Cora and CiteSeer at commit af6abf468a of that repository. No digests of PubMed are known.
DIGEST_FILE = Path(__file__).with_name("planetoid.sha256")
VALID_NODE_COUNT = 500  # the validation nodes follow the training nodes


class _NodeSubset(NamedTuple):
    """The features and labels of a subset of the nodes."""

    x: SparseTensor
    one_hot: Tensor


def load_planetoid(name: str, root: str | Path, url: str | None = None) -> NodeData:
    """Load a Planetoid dataset, and download it if none of its files is present.

    Args:
        name: One of ``NAMES``.
        root: The files are ``root/name/ind.*``.
        url: The address of a directory with the files, if it is not ``URL``. Its files are not compared with digests.

    Returns:
        The graph on the CPU. Features are a sparse ``(N, F)`` matrix whose rows are scaled to sum to 1.
    """
    directory = Path(root, name)
    files = [_get_file_name(name, part) for part in PARTS]
    missing_files = [file for file in files if not path_exists(directory / file)]
    if not missing_files:
        return _read_directory(name, directory)
    if missing_files != files:
        raise DatasetError(f"{directory} lacks {', '.join(missing_files)}: add them, or remove it to download it again")

    digests = {} if url else read_digests()
    offline_hint = f"to work offline, save the {len(files)} files ind.{name}.* in {directory}"
    with populate_atomically(directory) as staging_directory:
        for file in files:
            path = staging_directory.with_name(file)  # keeps the download's metadata out of the dataset
            download_file(f"{url or URL}/{file}", path, offline_hint, digests.get(file))
            path.rename(staging_directory / file)
        return _read_directory(name, staging_directory)  # inside the block, so that an invalid download is discarded


def read_digests() -> dict[str, str]:
    """The SHA-256 digests of the published files, by file name."""
    return {file: digest for digest, file in map(str.split, DIGEST_FILE.read_text().splitlines())}


def _get_file_name(name: str, part: str) -> str:
    return f"ind.{name}.{part}"


def _read_directory(name: str, directory: Path) -> NodeData:
    def read_part[T](part: str, parse: Callable[[Path], T]) -> T:
        path = directory / _get_file_name(name, part)
        with translate_read_errors(path):
            return parse(path)

    def read_subset(prefix: str) -> _NodeSubset:
        return _NodeSubset(read_part(f"{prefix}x", _parse_features), read_part(f"{prefix}y", _parse_labels))

    train, non_test, test = read_subset(""), read_subset("all"), read_subset("t")
    adj, test_nodes = read_part("graph", _parse_graph), read_part("test.index", _parse_node_ids)
    if mismatch := _find_mismatch(train, non_test, test, test_nodes, adj.size(0)):
        raise DatasetError(f"the files in {directory} are inconsistent: {mismatch}")
    return _build_node_data(adj, non_test, test, test_nodes, num_train=len(train.one_hot))


def _parse_features(path: Path) -> SparseTensor:
    matrix = load_pickle(path)
    value = torch.tensor(matrix.data, dtype=torch.float32)
    if not (value.isfinite() & (value >= 0)).all():
        raise ValueError("word weights must be finite and non-negative")
    rowptr, col = torch.tensor(matrix.indptr), torch.tensor(matrix.indices)
    return SparseTensor(rowptr=rowptr, col=col, value=value, sparse_sizes=matrix.shape)


def _parse_labels(path: Path) -> Tensor:
    one_hot = torch.tensor(load_pickle(path))
    if one_hot.dim() != 2 or not (one_hot.count_nonzero(dim=1) == 1).all():
        raise ValueError("expected a matrix with one class set in each row")
    return one_hot


def _parse_graph(path: Path) -> SparseTensor:
    neighbours = load_pickle(path)
    edges = torch.tensor(
        [(node, neighbour) for node, neighbour_ids in neighbours.items() for neighbour in neighbour_ids]
    )
    return build_undirected_adjacency(edges[:, 0], edges[:, 1], num_nodes=len(neighbours))


def _parse_node_ids(path: Path) -> Tensor:
    return torch.tensor([int(token) for token in path.read_text().split()], dtype=torch.int64)


def _find_mismatch(
    train: _NodeSubset, non_test: _NodeSubset, test: _NodeSubset, test_nodes: Tensor, num_nodes: int
) -> str | None:
    """Describe an inconsistency between the files, or return None."""
    subsets = (train, non_test, test)
    non_test_count = len(non_test.one_hot)
    if any(subset.x.size(0) != len(subset.one_hot) for subset in subsets):
        return "features and labels differ in their number of rows"
    if len({(subset.x.size(1), subset.one_hot.size(1)) for subset in subsets}) > 1:
        return "the files differ in their number of features or classes"
    if len(train.one_hot) + VALID_NODE_COUNT > non_test_count:
        return f"allx has {non_test_count} rows, too few for the training nodes and {VALID_NODE_COUNT} more"
    if not len(test_nodes) == len(test_nodes.unique()) == len(test.one_hot):
        return f"test.index must list {len(test.one_hot)} distinct nodes, one for each row of tx"
    if ((test_nodes < non_test_count) | (test_nodes >= num_nodes)).any():
        return f"test.index must list nodes from {non_test_count} to {num_nodes - 1}"
    return None


def _build_node_data(
    adj: SparseTensor, non_test: _NodeSubset, test: _NodeSubset, test_nodes: Tensor, num_train: int
) -> NodeData:
    num_nodes = adj.size(0)
    # CiteSeer has nodes that are in neither subset. They keep their edges, and get no features and no label.
    y = torch.full((num_nodes,), UNLABELLED)
    entries = []
    for nodes, subset in ((torch.arange(len(non_test.one_hot)), non_test), (test_nodes, test)):
        y[nodes] = subset.one_hot.nonzero()[:, 1]
        position, word, weight = subset.x.coo()
        entries.append((nodes[position], word, weight))

    row, col, value = (torch.cat(parts) for parts in zip(*entries, strict=True))
    row_sum = torch.zeros(num_nodes).index_add_(0, row, value)
    value /= row_sum.where(row_sum > 0, 1)[row]
    x = SparseTensor(row=row, col=col, value=value, sparse_sizes=(num_nodes, non_test.x.size(1))).clone()

    valid = torch.arange(num_train, num_train + VALID_NODE_COUNT)
    split = Split(torch.arange(num_train), valid, test_nodes.sort().values)
    return NodeData(adj, x, y, non_test.one_hot.size(1), split)
