"""How an epoch runs: the interface, and full-batch training on one process or several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from gnnsparse.distributed import Partition, gather_rows
from gnnsparse.models.networks import is_capturable
from gnnsparse.models.replay import EAGER_CALLS, ReplayedStep
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.inference import get_parameter_dtype
from gnnsparse.models.training.task import Batch, Evaluation, NetworkOutput, Task

CAPTURE_DEVICE_TYPE = "cuda"


class Loop(ABC):
    """Supplies the batches of each epoch and the evaluation after it. The Lightning module runs the updates."""

    is_static = False  # whether every epoch runs the same kernels on the same tensors, without synchronising
    replays_steps = False  # whether `run_step` uses a CUDA graph
    warm_up_epochs = EAGER_CALLS + 1

    def __init__(self, task: Task, network: nn.Module, seed: int, context: DistributedContext) -> None:
        self.task, self.network, self.seed, self.context = task, network, seed, context
        self._term_count = task.count_loss_terms(task.get_targets())
        self._replay: ReplayedStep[Any] | None = None

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return 1

    @abstractmethod
    def iterate_batches(self, epoch: int) -> Iterator[Batch]: ...

    @abstractmethod
    def evaluate(self) -> Evaluation: ...

    def count_loss_terms(self, batch: Batch) -> Tensor | int:
        """Return the number of loss terms that all ranks together have in the update on `batch`."""
        return self._term_count

    def run_step[Result](self, step: Callable[[Batch], Result], batch: Batch) -> Result:
        """Return `step(batch)`. A replay repeats the first `step` since `close`, and overwrites its last result."""
        return step(batch)

    def train_epoch(self, update: Callable[[Batch], Tensor], epoch: int) -> Tensor:
        """Call `update`, which returns a loss sum, on each batch. Return the epoch's mean loss."""
        return self.average_losses([update(batch) for batch in self.iterate_batches(epoch)])

    def average_losses(self, loss_sums: list[Tensor]) -> Tensor:
        """Return the float64 mean loss over all ranks, from this rank's loss sum for each batch of an epoch."""
        (loss_sum,) = loss_sums
        return self.context.reduce_sum(loss_sum / self._term_count).double()

    def close(self) -> None:
        """Free the CUDA graph. The garbage collector might do so during the next capture, which would fail it."""
        self._replay = None


class FullBatchLoop(Loop):
    """One update on the whole graph, on one device."""

    def __init__(self, task: Task, network: nn.Module, seed: int, context: DistributedContext) -> None:
        super().__init__(task, network, seed, context)
        self._batch = Batch(task.graph.x, task.graph.adj.optimize(), task.get_targets())
        self.is_static = is_capturable(network)
        self.replays_steps = self.is_static and task.device.type == CAPTURE_DEVICE_TYPE

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        yield self._batch

    def run_step[Result](self, step: Callable[[Batch], Result], batch: Batch) -> Result:
        if not self.replays_steps:
            return step(batch)
        if self._replay is None:
            self._replay = ReplayedStep(partial(step, batch), self.task.device)
        return self._replay()

    def evaluate(self) -> Evaluation:
        return self.task.evaluate(self.network, NetworkOutput(self.network(self._batch.x, self._batch.graph)))


class PartitionedLoop(Loop):
    """One exact update on the whole graph, with a block of rows on each rank.

    Only this rank's rows of the graph and the features are read, so both can be memory-mapped files.
    """

    def __init__(self, task: Task, network: nn.Module, seed: int, context: DistributedContext) -> None:
        super().__init__(task, network, seed, context)
        self.partition = Partition.of(task.graph.adj, context.group, task.device)
        nodes = self.partition.nodes
        x = task.graph.x.narrow(0, nodes.start, nodes.stop - nodes.start).to(task.device)
        self._batch = Batch(
            x.to(get_parameter_dtype(network)), self.partition.block.optimize(), task.get_targets(nodes)
        )

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        self.context.seed_epoch(self.seed, epoch)
        yield self._batch

    def evaluate(self) -> Evaluation:
        rows, gather = self.network(self._batch.x, self._batch.graph), partial(gather_rows, group=self.context.group)
        return self.task.evaluate(self.network, NetworkOutput(rows, gather, self.partition.nodes.start))
