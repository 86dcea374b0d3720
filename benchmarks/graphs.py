"""The graphs that are timed: generated ones, and real ones from a data directory (docs/benchmarks.md lists them)."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from gnnsparse import SparseTensor
from gnnsparse.datasets import generated
from gnnsparse.datasets.planetoid import load_planetoid

Pairs = np.ndarray  # (edges, 2)


def _read_table(path: Path, **options: object) -> Pairs:
    return pd.read_csv(path, **{"header": None, "comment": "#", **options}).to_numpy()


def _add_reverse_edges(pairs: Pairs) -> Pairs:
    return np.concatenate([pairs, pairs[:, ::-1]])


def _read_planetoid(data: Path, name: str) -> Pairs:
    return torch.stack(load_planetoid(name, data).adj.coo()[:2], dim=1).numpy()


def _read_npz(data: Path, name: str) -> Pairs:
    return _add_reverse_edges(np.load(data / name / f"{name}.npz")["edges"])


def _read_metis(path: Path) -> Pairs:
    lines = path.read_text().splitlines()[1:]
    return np.array([(node, int(neighbour) - 1) for node, line in enumerate(lines) for neighbour in line.split()])


def _read_molecules(raw: Path) -> Pairs:
    node_counts, edge_counts = (_read_table(raw / f"num-{part}-list.csv.gz")[:, 0] for part in ("node", "edge"))
    return _add_reverse_edges(
        _read_table(raw / "edge.csv.gz") + np.repeat(node_counts.cumsum() - node_counts, edge_counts)[:, None]
    )


def _factorize_ids(pairs: Pairs) -> Pairs:
    return pd.factorize(pairs.ravel())[0].reshape(-1, 2)


# Directed graphs stay directed; a file that lists each undirected edge once is mirrored.
REAL: dict[str, Callable[[Path], Pairs]] = {
    "cornell": lambda data: _factorize_ids(_read_table(data / "webkb_cornell/cornell.cites", sep=r"\s+", comment=None)),
    "cora": lambda data: _read_planetoid(data, "cora"),
    "citeseer": lambda data: _read_planetoid(data, "citeseer"),
    "chameleon": lambda data: _read_npz(data, "chameleon_filtered"),
    "actor": lambda data: _read_npz(data, "actor"),
    "twitch": lambda data: _add_reverse_edges(_read_table(data / "twitch_engb/ENGB_edges.csv", header=0)),
    "minesweeper": lambda data: _read_npz(data, "minesweeper"),
    "road": lambda data: _read_table(data / "road_bremen/bremen_dist.gr", sep=" ", usecols=[1, 2]),
    "wiki-vote": lambda data: _read_table(data / "wiki_vote/wiki-Vote.txt", sep="\t"),
    "molecules": lambda data: _read_molecules(data / "ogbg_molbace/raw"),
    "mesh": lambda data: _read_metis(data / "mesh_wing/wing.graph"),
    "facebook": lambda data: _add_reverse_edges(_read_table(data / "facebook_pages/facebook_edges.csv", header=0)),
    "slashdot": lambda data: _read_table(data / "soc_slashdot0902/soc-Slashdot0902.txt.gz", sep="\t"),
    "caida": lambda data: _add_reverse_edges(_read_table(data / "caida_routers/tech-RL-caida.edges.gz", sep=" ") - 1),
    "gowalla": lambda data: np.stack(scipy.sparse.load_npz(data / "gowalla_bipartite/s_adj_mat.npz").nonzero(), 1),
    "ddi": lambda data: _add_reverse_edges(_read_table(data / "ogbl_ddi/raw/edge.csv.gz")),
}
GENERATED = list(generated.SHAPES)


def load_graph(name: str, data: Path | None, device: str, seed: int) -> SparseTensor:
    """A square pattern without duplicate entries."""
    if name in GENERATED:
        rowptr, col, _ = generated.generate_graph(name, seed, device)
        return SparseTensor(rowptr=rowptr, col=col, sparse_sizes=(None, len(rowptr) - 1))
    assert data is not None
    pairs = torch.from_numpy(REAL[name](data).astype(np.int64)).to(device)
    node_count = int(pairs.max()) + 1
    key = (pairs[:, 0] * node_count + pairs[:, 1]).unique()
    return SparseTensor(row=key // node_count, col=key % node_count, sparse_sizes=(node_count, node_count))
