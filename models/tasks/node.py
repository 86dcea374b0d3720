"""Node classification, with one class or several labels for each node."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import IO, Any, Self

import torch
from torch import Tensor, nn

from gnnsparse import SparseTensor
from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import PART_NAMES
from gnnsparse.models.checkpoint import ModelInfo
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.networks import build_network
from gnnsparse.models.tasks.class_table import write_class_table
from gnnsparse.models.tasks.classification import (
    ACCURACY,
    compute_roc_auc,
    count_labels,
    select_metric,
    sum_cross_entropy,
)
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.inference import compute_checksum
from gnnsparse.models.training.task import Batch, Evaluation, NetworkOutput, Targets, Task
from gnnsparse.sampling import NeighborLoader

ENTRIES_PER_CHUNK = 1 << 22


class NodeTask(Task):
    """The network's output is the logits, so there is no separate head.

    Targets are `(y, rows)`, where `rows` are the output rows that `y` labels; or `(y,)` for the first rows.

    Args:
        dataset: The graph with its labels and splits, after `Dataset.to`.
    """

    baseline_name = "always guessing one class"

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.graph = self.data = dataset.data
        self.device, self.notes, self.split_count = self.data.y.device, dataset.notes, len(dataset.splits) or 1
        self.metric = select_metric(self.data.y, self.data.num_classes)

    def select_seed(self, seed: int) -> Self:
        return type(self)(replace(self.dataset, data=self.dataset.select_split(seed)))

    def validate(self) -> None:
        for name, nodes in zip(PART_NAMES, self.data.split, strict=True):
            if len(nodes) == 0:
                raise TrainingError(f"there are no {name} nodes")
            y = self.data.y[nodes]
            if self.metric != ACCURACY and not ((y == 0).any(dim=0) & (y == 1).any(dim=0)).any():
                raise TrainingError(
                    f"the {len(nodes):,} {name} nodes all have the same label, but ROC AUC needs both; "
                    "label more nodes, or change the split"
                )

    def build_network(self, network_class: type[nn.Module], settings: Hyperparameters) -> nn.Module:
        options = settings.get_network_options() | {"weighted": self.data.is_weighted}
        return build_network(network_class, self.data.num_features, self.data.num_classes, options)

    def get_targets(self, nodes: slice | None = None) -> Targets:
        return self._select_targets(self.data.split.train, nodes)

    def create_loader(
        self, settings: Hyperparameters, seed: int, context: DistributedContext
    ) -> "SeedNodeLoader | None":
        return SeedNodeLoader(self.data, settings, seed, context) if settings.fanout else None

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        try:
            logits, (y, *rows) = network(batch.x, batch.graph), batch.targets
        except (TypeError, AttributeError) as error:
            if not (isinstance(batch.graph, list) and "list" in str(error)):
                raise
            raise TrainingError(
                f"with a fanout, {type(network).__name__}.forward(x, adj) receives a list with a Block for each hop, "
                f"and must pass adj[i] to layer i: {error}"
            ) from error
        if logits.dim() != 2 or logits.size(1) != self.data.num_classes:
            raise TrainingError(
                f"the network must return logits of shape (nodes, {self.data.num_classes}); got {tuple(logits.shape)}"
            )
        if rows:
            logits = logits.index_select(0, rows[0])
        return sum_cross_entropy(logits if len(logits) == len(y) else logits[: len(y)], y)

    def count_loss_terms(self, targets: Targets) -> Tensor | int:
        return count_labels(targets[0])

    def evaluate(self, network: nn.Module, output: NetworkOutput) -> Evaluation:
        logits, gather, first_row = output
        y, rows = self._valid_targets
        term_count = count_labels(y)
        if len(logits) < len(self.data.y):
            y, rows = self._select_targets(rows, slice(first_row, first_row + len(logits)))
        loss_sum = sum_cross_entropy(logits.index_select(0, rows.to(logits.device)), y.to(logits.device))
        loss_sum, checksum = gather(torch.stack([loss_sum, compute_checksum(logits)]).view(1, 2)).sum(dim=0).double()
        valid, test = torch.stack(self._compute_scores(logits, gather)) + 0 * checksum  # NaN unless it is finite
        return Evaluation(valid, test, loss_sum / term_count)

    def compute_baseline_score(self) -> float:
        """Return the test score of predicting the training nodes' most frequent class for every node."""
        y = self.data.y[self.data.split.train]
        counts = (y == 1).sum(dim=0) if self.data.is_multilabel else y.bincount(minlength=self.data.num_classes)
        return float(self._compute_scores(counts.float().expand(len(self.data.y), -1), lambda rows: rows)[1])

    def compute_official_scores(self, get_output: Callable[[], Tensor]) -> list[float] | None:
        if (score := self.dataset.official_score) is None:
            return None
        logits = get_output()
        return [score(logits[nodes.to(logits.device)].float(), self.data.y[nodes]) for nodes in self.data.split[1:]]

    def describe_data(self, with_fingerprint: bool) -> dict[str, Any]:
        return {
            "dataset": self.dataset.name,
            "fingerprint": compute_fingerprint(self.dataset) if with_fingerprint else "",
            "num_features": self.data.num_features,
            "classes": self.dataset.classes,
            "is_multilabel": self.data.is_multilabel,
            "is_weighted": self.data.is_weighted,
            "encoding": self.dataset.encoding,
        }

    def write_predictions(self, file: IO[bytes], output: Tensor, info: ModelInfo, with_targets: bool) -> None:
        write_class_table(file, output, info, self.dataset, self.data.split if with_targets else None)

    @cached_property
    def _valid_targets(self) -> Targets:
        return self._select_targets(self.data.split.valid, None)

    def _select_targets(self, nodes: Tensor, row_range: slice | None) -> Targets:
        if row_range is None:
            return self.data.y[nodes], nodes
        nodes = nodes[(row_range.start <= nodes) & (nodes < row_range.stop)]
        return self.data.y[nodes], nodes - row_range.start

    def _compute_scores(self, logits: Tensor, gather: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the validation and the test score. Rows are reduced before `gather`, which may copy them."""
        y, parts = self.data.y, self.data.split[1:]
        if self.metric == ACCURACY:
            is_correct = gather(logits.argmax(dim=1)) == y
            return [is_correct[nodes].mean(dtype=torch.float64) for nodes in parts]
        if self.data.is_multilabel:
            score = gather(logits)
            return [compute_roc_auc(score[nodes].float(), y[nodes]) for nodes in parts]
        score = gather(logits.float().diff(dim=1))
        return [compute_roc_auc(score[nodes], y[nodes, None]) for nodes in parts]


class SeedNodeLoader:
    """Batches of sampled neighbourhoods. Each epoch uses every training node as a seed once, on one of the ranks."""

    def __init__(self, data: NodeData, settings: Hyperparameters, seed: int, context: DistributedContext) -> None:
        self._data = data
        self._loader = NeighborLoader(
            data.adj,
            settings.fanout,
            data.split.train.to(data.adj.device()),
            settings.batch_size,
            features=data.x if isinstance(data.x, Tensor) else None,
            shuffle=True,
            seed=seed,
            device=data.y.device,
            rank=context.rank,
            world_size=context.world_size,
        )

    def __len__(self) -> int:
        return len(self._loader)

    def iterate(self, epoch: int) -> Iterator[Batch]:
        self._loader.epoch = epoch
        for batch in self._loader:
            x: Tensor | SparseTensor | None = batch.x
            if x is None:
                x = self._data.x.index_select(0, batch.nodes.to(self._data.adj.device())).to(batch.nodes.device)
            yield Batch(x, batch.blocks, (self._data.y.index_select(0, batch.seeds),))


def compute_fingerprint(dataset: Dataset) -> str:
    """Return the name of a built-in data set, or a checksum of a user's, whose files can move or change."""
    if dataset.encoding is None:
        return dataset.name
    data = dataset.data
    features = [data.x] if isinstance(data.x, Tensor) else data.x.csr()
    splits = [nodes for split in dataset.splits or [data.split] for nodes in split]
    pattern, checksum = data.adj.storage.pattern, 0
    # The indices are widened to int64 in chunks, since they may not fit in memory.
    indices = (chunk.long() for chunk in (pattern.rowptr, *pattern.col.split(ENTRIES_PER_CHUNK)))
    for tensor in chain(indices, (data.adj.storage.read_value(), *features, data.y, *splits)):
        if tensor is not None:
            checksum = zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return f"crc32 {checksum:08x}"
