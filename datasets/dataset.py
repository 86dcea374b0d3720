"""A graph to train on, with its source's metadata: node ids, class names, splits and the feature encoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import Split

ENCODING_VERSION = 2

type WeightMode = Literal["ignored", "binary", "values"]


@dataclass(frozen=True)
class Encoding:
    """How a user's files became a graph. A checkpoint stores it, so that other files are read the same way.

    The field names are part of the checkpoint format. The defaults describe a checkpoint of format 1. The network's
    input has, in this order, `columns`, `indicators`, `categories` and `tokens`.

    Args:
        directed: Whether messages pass only from source to target.
        id_column: The name of the node table's id column. None if the source was not a table.
        columns: The numeric features, which become `(value - mean) / scale`.
        mean: One number for each of `columns`.
        scale: One number for each of `columns`.
        tokens: The feature ids, each of which becomes a 0/1 feature.
        is_mapped: Whether the source was an array directory.
        version: The rules by which labels and splits were read.
        weights: "values" if the adjacency holds the edge weights, "binary" if it has no values and a weight of 0 only
            removes its edge, "ignored" if weights are not read.
        fill: The replacement for a missing value in each of `columns`. If empty, `mean` is used.
        clipped: Those of `columns` that are clipped to [-1, 1] after scaling.
        indicators: Those of `columns` that get a 0/1 feature for "the value is missing".
        categories: For each categorical column, the values that get a 0/1 feature.
        edge_columns: The edge list's columns, if the user chose them: names, or positions if it had no header.
    """

    directed: bool
    id_column: str | None = None
    columns: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    is_mapped: bool = False
    version: int = 1
    weights: WeightMode = "ignored"
    fill: list[float] = field(default_factory=list)
    clipped: list[str] = field(default_factory=list)
    indicators: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    edge_columns: list[str | int] = field(default_factory=list)


class Sizes(NamedTuple):
    """The sizes that determine whether a graph fits into memory."""

    node_count: int
    nnz: int
    feature_count: int
    class_count: int
    has_dense_features: bool = True

    @classmethod
    def from_data(cls, data: NodeData) -> "Sizes":
        return cls(len(data.y), data.adj.nnz(), data.num_features, data.num_classes, isinstance(data.x, Tensor))


@dataclass(frozen=True)
class Dataset:
    """What a reader returns.

    Args:
        name: The name of the data set, or the stem of its file.
        data: The graph on N nodes, with its first split.
        ids: `(N,)` node ids, if they are not 0, 1, 2, ...
        row_order: `(N,)` the node in each row of the user's file, if that order differs from the nodes'.
        class_names: The name of each class, if they are not 0, 1, 2, ...
        splits: All splits, if the source has several.
        encoding: How a user's files were read. None for a built-in data set.
        notes: Lines for the user that report how the source was read.
        official_score: The benchmark's metric, a function of fp32 logits and labels.
        written_ids: `ids` as the user spelled them, which may sort differently.
    """

    name: str
    data: NodeData
    ids: np.ndarray | None = None
    row_order: np.ndarray | None = None
    class_names: Sequence[str] = ()
    splits: Sequence[Split] = ()
    encoding: Encoding | None = None
    notes: Sequence[str] = ()
    official_score: Callable[[Tensor, Tensor], float] | None = None
    written_ids: np.ndarray | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.class_names) or [str(label) for label in range(self.data.num_classes)]

    def select_split(self, seed: int) -> NodeData:
        """Return `data` with split number `seed` modulo the split count, so that consecutive runs use each in turn."""
        if not self.splits:
            return self.data
        split = self.splits[seed % len(self.splits)]
        return self.data._replace(split=Split(*(nodes.to(self.data.y.device) for nodes in split)))

    def to(self, device: torch.device, dtype: torch.dtype, streamed: bool = False) -> "Dataset":
        """Return a copy whose `data` is moved by `NodeData.to`, or by `NodeData.streamed_to` if `streamed`."""
        return replace(self, data=self.data.streamed_to(device) if streamed else self.data.to(device, dtype))
