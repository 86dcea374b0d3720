"""The interface between a learning task and the code that trains it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from gnnsparse import SparseTensor
from gnnsparse.models.checkpoint import ModelInfo
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.hardware import create_precision_plugin
from gnnsparse.models.training.inference import InputGraph, compute_checksum, infer_all_nodes
from gnnsparse.models.training.results import Metric

type Targets = tuple[Tensor, ...]  # the supervision of one update; only the task interprets it


class Batch:
    """The input of one update. Not a dataclass or tuple, whose tensors Lightning would cast to bf16 in "bf16-true".

    Args:
        x: The input features.
        graph: The network's second argument: an adjacency, a `Block`, or a list with a `Block` for each hop.
        targets: The supervision.
    """

    def __init__(self, x: Tensor | SparseTensor, graph: Any, targets: Targets) -> None:
        self.x, self.graph, self.targets = x, graph, targets


class BatchLoader(Protocol):
    """One rank's mini-batches. Every rank has the same number of them."""

    def __len__(self) -> int: ...

    def iterate(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches of `epoch`, which depend on nothing but the seed, the rank and `epoch`."""


class NetworkOutput(NamedTuple):
    """The rows of the network's output that this rank has computed, possibly on the host."""

    rows: Tensor
    # Concatenates a tensor over the ranks that share the output, and moves it to the task's device.
    gather: Callable[[Tensor], Tensor] = lambda tensor: tensor
    first_row: int = 0


class Evaluation(NamedTuple):
    """float64 scalars on the task's device. The scores are NaN unless the network's output is finite."""

    valid: Tensor
    test: Tensor
    valid_loss: Tensor


class Task(ABC):
    """A data set with its batches, network head, loss, metric and prediction table.

    `compute_loss`, `count_loss_terms` and `evaluate` can be captured in a CUDA graph. On one device they must not
    synchronise with it.

    Attributes:
        graph: The edges that carry messages in training, and the node features.
        device: The device that the network trains on.
        metric: The metric of `evaluate`.
        baseline_name: What `compute_baseline_score` scores, for the printed summary.
        notes: How the data was read, for result.json.
        split_count: The number of splits that `select_seed` cycles through.
    """

    graph: InputGraph
    device: torch.device
    metric: Metric
    baseline_name: str
    notes: Sequence[str] = ()
    split_count: int = 1

    def select_seed(self, seed: int) -> Self:
        """Return the task for the run with `seed`, which may have its own split."""
        return self

    @abstractmethod
    def validate(self) -> None:
        """Raise TrainingError if the data cannot be trained on or scored."""

    @abstractmethod
    def build_network(self, network_class: type[nn.Module], settings: Hyperparameters) -> nn.Module:
        """Return an encoder of `network_class` with this task's head, on the CPU."""

    @abstractmethod
    def get_targets(self, nodes: slice | None = None) -> Targets:
        """Return the targets of a full-batch update; with `nodes`, those of the rank that computes these rows."""

    @abstractmethod
    def create_loader(self, settings: Hyperparameters, seed: int, context: DistributedContext) -> BatchLoader | None:
        """Return the mini-batches, or None if `settings` select full-batch training."""

    @abstractmethod
    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Run `network` on `batch`, and return the fp32 sum of the loss terms. Padding may append output rows."""

    @abstractmethod
    def count_loss_terms(self, targets: Targets) -> Tensor | int:
        """Return the number of terms that `compute_loss` sums for `targets`."""

    def compute_output(self, network: nn.Module, context: DistributedContext) -> Tensor:
        """Return the complete, exact output of `network` on every rank. By default it has a row for each node."""
        return infer_all_nodes(network, self.graph, self.device, context)

    @torch.no_grad()
    def predict(self, network: nn.Module, precision: str, context: DistributedContext) -> Tensor:
        """Move `network` to the device and `precision`, and return its output. It is fp32 unless streamed."""
        plugin = create_precision_plugin(precision, self.device)
        plugin.convert_module(network).to(self.device).eval()  # all in place
        with plugin.forward_context():
            output = self.compute_output(network, context)
        if not compute_checksum(output).isfinite():
            raise TrainingError(f"the network's output is not finite in precision {precision}")
        return output if self.graph.is_streamed else output.float()

    @abstractmethod
    def evaluate(self, network: nn.Module, output: NetworkOutput) -> Evaluation:
        """Score `output`. Every rank gets the same result. `network` is passed for a head that decodes it."""

    @abstractmethod
    def compute_baseline_score(self) -> float:
        """Return the test score of a trivial predictor."""

    def compute_official_scores(self, get_output: Callable[[], Tensor]) -> list[float] | None:
        """Return the validation and test score of the data set's own evaluator, or None if it has none."""
        return None

    @abstractmethod
    def describe_data(self, with_fingerprint: bool) -> dict[str, Any]:
        """Return the fields of `ModelInfo` that depend on the data. The fingerprint reads all of it."""

    @abstractmethod
    def write_predictions(self, file: IO[bytes], output: Tensor, info: ModelInfo, with_targets: bool) -> None:
        """Write predictions.csv from the result of `compute_output`; `with_targets` adds the labels and the split."""
