"""The datasets that can be loaded by name."""

from pathlib import Path

import torch
from platformdirs import user_cache_path

from gnnsparse.datasets import generated, ogb, planetoid
from gnnsparse.datasets.dataset import Dataset, Sizes
from gnnsparse.datasets.digits import load_digits
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.node_data import NodeData

NAMES = ("digits", *planetoid.NAMES, *ogb.NAMES, *generated.SHAPES)


def get_default_root() -> Path:
    """The default directory for downloaded datasets."""
    return user_cache_path("gnnsparse") / "datasets"


def get_expected_sizes(name: str, root: str | Path) -> Sizes | None:
    """The sizes of a dataset that is slow to load, without loading it. None for the other datasets."""
    return ogb.get_expected_sizes(name, root) if name in ogb.NAMES else None


def open_dataset(name: str, root: str | Path, device: torch.device, maps_edges: bool = False) -> Dataset:
    """Load a dataset by name.

    Args:
        name: One of ``NAMES``.
        root: The directory that contains, or receives, the downloaded datasets.
        device: Where a generated graph is created. All other datasets are returned on the CPU.
        maps_edges: Whether the edges of an OGB dataset stay memory-mapped.

    Returns:
        The graph with its name and, for OGB, its official score function.
    """
    if name == "digits":
        return Dataset(name, load_digits())
    if name in planetoid.NAMES:
        return Dataset(name, planetoid.load_planetoid(name, root))
    if name in ogb.NAMES:
        return ogb.load_ogb(name, root, maps_edges=maps_edges)
    if name in generated.SHAPES:
        return Dataset(name, generated.load_generated(name, device=str(device)))
    raise DatasetError(f"unknown dataset {name!r}; choose from {', '.join(NAMES)}")


def load_dataset(name: str, root: str | Path, device: torch.device, dtype: torch.dtype = torch.float32) -> NodeData:
    """The graph of :func:`open_dataset` on ``device``, with its features in ``dtype``."""
    return open_dataset(name, root, device).data.to(device, dtype)
