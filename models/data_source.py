"""The graph that a command names: a built-in data set, a .npz file, an array directory or tables."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from gnnsparse.datasets import catalog, ogb
from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.datasets.dataset import ENCODING_VERSION, Dataset, Encoding
from gnnsparse.datasets.npz import load_npz
from gnnsparse.datasets.options import ARRAY_OPTIONS, GraphOptions
from gnnsparse.datasets.tables import Tables, load_tables
from gnnsparse.models.checkpoint import ModelInfo
from gnnsparse.models.errors import TrainingError

type SourceKind = Literal["built-in", "npz", "arrays", "tables"]

APPLICABLE_OPTIONS: dict[SourceKind, list[str]] = {
    "built-in": [],
    "npz": [option.name for option in fields(GraphOptions)],
    "arrays": list(ARRAY_OPTIONS),
    "tables": [option.name for option in fields(Tables)],
}
USAGES = {"npz": "--dataset FILE.npz", "arrays": "--dataset DIRECTORY", "tables": "--edges and --nodes"}


def get_source_kind(encoding: Encoding | None) -> SourceKind:
    if encoding is None:
        return "built-in"
    return "arrays" if encoding.is_mapped else "npz" if encoding.id_column is None else "tables"


@dataclass(frozen=True)
class DataSource:
    dataset: str | Path  # not used for tables
    options: Mapping[str, Any]  # the fields of Tables that the user gave
    root: Path

    @property
    def kind(self) -> SourceKind:
        if "edges" in self.options or "nodes" in self.options:
            return "tables"
        return "built-in" if isinstance(self.dataset, str) else "arrays" if self.dataset.is_dir() else "npz"

    @property
    def name(self) -> str:
        source = self.options.get("nodes", self.dataset)
        return source.stem if isinstance(source, Path) else source

    @property
    def is_memory_mapped(self) -> bool:
        return self.kind == "arrays" or (self.kind == "built-in" and self.dataset in ogb.NAMES)

    def list_files(self) -> list[Path]:
        return [value for value in (self.dataset, *self.options.values()) if isinstance(value, Path)]

    def describe_options(self) -> dict[str, Any]:
        """Return the options for result.json."""
        return dict(self.options) if self.kind == "tables" else {"dataset": self.dataset, **self.options}

    def load(
        self, device: torch.device, maps_edges: bool, encoding: Encoding | None = None, resume: bool = False
    ) -> Dataset:
        """Read the data. An `encoding` reads it as a checkpoint did: without labels, unless `resume` is true."""
        if self.kind == "tables":
            return load_tables(Tables(**self.options), encoding, resume=resume)
        if isinstance(self.dataset, str):
            return catalog.open_dataset(self.dataset, self.root, device, maps_edges)
        load = load_arrays if self.kind == "arrays" else load_npz
        return load(self.dataset, encoding=encoding, resume=resume, **self.options)

    def select_resume_encoding(self, info: ModelInfo) -> Encoding | None:
        """Return the checkpoint's encoding if it has older reading rules. Otherwise a resumed run needs none."""
        encoding = info.encoding
        is_older = encoding is not None and encoding.version < ENCODING_VERSION
        return encoding if is_older and get_source_kind(encoding) == self.kind else None

    def require_same_kind(self, info: ModelInfo, checkpoint_path: Path) -> None:
        """Each kind of source encodes its features differently, so predictions on another would be meaningless."""
        kind = get_source_kind(info.encoding)
        if kind != self.kind or (kind == "built-in" and self.dataset != info.dataset):
            usage = USAGES.get(kind, f"--dataset {info.dataset}")
            raise TrainingError(f"{checkpoint_path} was trained on {usage}, and predicts only on that")
