"""One graph with features, labels and a split."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets.splits import UNLABELLED, Split

__all__ = ["UNLABELLED", "NodeData"]


# Not a dataclass: with bf16-true Lightning would copy it at every step, or raise if it were frozen.
class NodeData(NamedTuple):
    """A node classification problem on N nodes.

    Args:
        adj: `(N, N)` adjacency with a row for each target. It has float32 values if and only if the graph is weighted.
        x: `(N, features)`, dense or sparse.
        y: `(N,)` int64, a class or `UNLABELLED`. For several labels, `(N, labels)` int8 of 0, 1 and `UNLABELLED`.
        num_classes: The number of classes, or of labels.
        split: The training, validation and test nodes.
        is_streamed: Whether `adj` and `x` stay on the host and are copied to the device of `y` in chunks.
    """

    adj: SparseTensor
    x: Tensor | SparseTensor
    y: Tensor
    num_classes: int
    split: Split
    is_streamed: bool = False

    @classmethod
    def unlabelled(cls, adj: SparseTensor, x: Tensor | SparseTensor) -> "NodeData":
        """Return a graph for prediction, with no labels and an empty split."""
        no_nodes = torch.empty(0, dtype=torch.int64)
        return cls(adj, x, torch.full((adj.size(0),), UNLABELLED), 0, Split(no_nodes, no_nodes, no_nodes))

    @property
    def num_features(self) -> int:
        return self.x.size(1)

    @property
    def is_multilabel(self) -> bool:
        return self.y.dim() == 2

    @property
    def is_weighted(self) -> bool:
        return self.adj.has_value()

    def to(self, device: torch.device, dtype: torch.dtype) -> "NodeData":
        """Return a copy with all tensors on `device` and the features in `dtype`. Edge weights keep their dtype."""
        return self._move_tensors(device, device, self.x.to(device).to(dtype), is_streamed=False)

    def streamed_to(self, device: torch.device) -> "NodeData":
        """Return a copy with only the labels and the split on `device`. Memory-mapped tensors stay mapped."""
        return self._move_tensors(torch.device("cpu"), device, self.x.cpu(), is_streamed=True)

    def _move_tensors(
        self, graph_device: torch.device, label_device: torch.device, x: Tensor | SparseTensor, is_streamed: bool
    ) -> "NodeData":
        split = Split(*(nodes.to(label_device) for nodes in self.split))
        return NodeData(self.adj.to(graph_device), x, self.y.to(label_device), self.num_classes, split, is_streamed)
