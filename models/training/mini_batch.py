"""Training on mini-batches, on one process or several."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

import torch
from torch import Tensor, nn

from gnnsparse.models.networks import is_capturable
from gnnsparse.models.replay import EAGER_CALLS, ReplayedStep
from gnnsparse.models.training import loops
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.hardware import create_precision_plugin
from gnnsparse.models.training.inference import get_parameter_dtype
from gnnsparse.models.training.padding import PaddedBatch, estimate_capacity, get_sizes, list_matrices
from gnnsparse.models.training.task import Batch, BatchLoader, Evaluation, NetworkOutput, Task

EXAMPLE_BATCHES = 8
# Above either limit, a step on an H100 takes longer than its Python code, so padding would only cost time and memory.
MAX_PADDED_NNZ, MAX_PADDED_INPUT_ELEMENTS = 1 << 22, 1 << 28


class MiniBatchLoop(loops.Loop):
    """One update for each batch of `loader`. The evaluation is exact.

    On a GPU, eager steps are bound by Python, and cuBLAS selects kernels again for each batch's sizes. So where it
    changes no result, batches are padded to one size and the step is a CUDA graph.
    """

    warm_up_epochs = 1

    def __init__(
        self,
        task: Task,
        network: nn.Module,
        seed: int,
        context: DistributedContext,
        loader: BatchLoader,
        precision: str,
    ) -> None:
        super().__init__(task, network, seed, context)
        self.loader = loader
        self._padded = self._create_padded_batch(precision) if self._can_pad(precision) else None
        if self._padded:  # only full batches count towards the capture, and an epoch's last one may be short
            self.replays_steps, self.warm_up_epochs = True, EAGER_CALLS // max(len(loader) - 1, 1) + 1

    def __len__(self) -> int:
        return len(self.loader)

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        self.context.seed_epoch(self.seed, epoch)
        dtype = get_parameter_dtype(self.network) if self.task.graph.is_streamed else None
        for batch in self.loader.iterate(epoch):
            if dtype:  # streamed features arrive in the dtype of their file
                batch.x = batch.x.to(dtype)
            yield batch

    def count_loss_terms(self, batch: Batch) -> Tensor | int:
        count = self.task.count_loss_terms(batch.targets)
        if not self.context.is_distributed:
            return count
        return self.context.reduce_sum(
            count if isinstance(count, Tensor) else torch.full((), count, device=self.task.device)
        )

    def run_step[Result](self, step: Callable[[Batch], Result], batch: Batch) -> Result:
        padded = self._padded
        if padded is None or not padded.try_copy_from(batch):
            return step(batch)
        if self._replay is None:
            self._replay = ReplayedStep(lambda: step(padded.create_batch()), self.task.device)
        return self._replay()

    def train_epoch(self, update: Callable[[Batch], Tensor], epoch: int) -> Tensor:
        # Handing each backward pass to autograd's device thread would add latency to every eager step.
        with torch.autograd.set_multithreading_enabled(False):
            return self.average_losses([self.run_step(update, batch).clone() for batch in self.iterate_batches(epoch)])

    def average_losses(self, loss_sums: list[Tensor]) -> Tensor:
        return self.context.reduce_sum(torch.stack(loss_sums).sum(dtype=torch.float64)) / self._term_count

    def evaluate(self) -> Evaluation:
        rows = self.task.compute_output(self.network, self.context)
        return self.task.evaluate(self.network, NetworkOutput(rows, lambda tensor: tensor.to(self.task.device)))

    def _can_pad(self, precision: str) -> bool:
        """Padding rows would count in a BatchNorm, and could overflow fp16. Streaming and ranks synchronise anyway."""
        x = self.task.graph.x
        return (
            isinstance(x, Tensor)
            and x.device.type == loops.CAPTURE_DEVICE_TYPE
            and not self.context.is_distributed
            and precision != "fp16"
            and is_capturable(self.network)
            and not any(isinstance(module, nn.BatchNorm1d) for module in self.network.modules())
        )

    def _create_padded_batch(self, precision: str) -> PaddedBatch | None:
        """Derive the capacity from the run's first batches, so that a resumed run pads, and so rounds, identically."""
        batches = (batch for epoch in range(EXAMPLE_BATCHES) for batch in self.loader.iterate(epoch))
        template = next(batches)
        # This call records the matrices that the layers derive from each block. They depend on the precision.
        with torch.no_grad(), create_precision_plugin(precision, self.task.device).forward_context():
            self.network.eval()(template.x, template.graph)
        self.network.train()
        transforms = [list(block.used_transforms) for block in template.graph]
        full_batches = (batch for batch in batches if batch.targets[0].shape == template.targets[0].shape)
        examples = chain([template], islice(full_batches, EXAMPLE_BATCHES - 1))
        sizes = [get_sizes(list_matrices(batch, transforms)) for batch in examples]
        capacity = estimate_capacity(sizes, self.task.graph.adj.size(0))
        input_elements = capacity.row_counts[0] * max(template.x.size(1), getattr(self.network, "hidden", 0))
        if sum(map(max, capacity.nnz)) > MAX_PADDED_NNZ or input_elements > MAX_PADDED_INPUT_ELEMENTS:
            return None
        return PaddedBatch(capacity, template, transforms)
