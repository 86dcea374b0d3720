"""Record each epoch's scores and the best weights on the training device, without synchronising with it."""

import math

import torch
from torch import Tensor, nn

from gnnsparse.kernels.capacity import check_fits
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.training.results import Metric
from gnnsparse.models.training.run_state import RunState, Scores


class History:
    """The scores of up to `capacity` epochs. Its tensors are not module buffers, which "bf16-true" would round."""

    def __init__(self, network: nn.Module, metric: Metric, capacity: int, device: torch.device) -> None:
        check_fits(device, capacity, 8 * len(Scores._fields), "epochs' scores")
        self.epoch_count = 0
        self.weights = network.state_dict()  # these tensors share storage with the parameters
        self.best_weights = {name: tensor.clone() for name, tensor in self.weights.items()}
        self._metric = metric
        self._scores = torch.zeros((capacity, len(Scores._fields)), dtype=torch.float64, device=device)
        self._best_valid = self._scores.new_tensor(-math.inf if metric.is_maximized else math.inf)

    @property
    def scores(self) -> Tensor:
        """`(epoch_count, 4)`, with the columns of `Scores`."""
        return self._scores[: self.epoch_count]

    def append(self, scores: Tensor) -> None:
        self._scores[self.epoch_count] = scores
        self.epoch_count += 1

    def get_latest(self) -> Scores:
        return Scores(*self._scores[self.epoch_count - 1].tolist())

    def update_best_weights(self, valid: Tensor) -> None:
        """Copy the current weights if `valid` is the best validation score so far."""
        is_best = valid > self._best_valid if self._metric.is_maximized else valid < self._best_valid
        if valid.is_cpu and not is_best:  # a CUDA graph cannot branch, so it relies on `where`
            return
        torch.where(is_best, valid, self._best_valid, out=self._best_valid)
        for current, best in zip(self.weights.values(), self.best_weights.values(), strict=True):
            torch.where(is_best, current, best, out=best)

    def require_finite_loss(self) -> None:
        losses = self.scores[:, 0].cpu()
        if len(indices := (~losses.isfinite()).nonzero()):
            index = int(indices[0])
            raise TrainingError(
                f"the loss became {float(losses[index])} in epoch {index + 1}; try a lower learning rate"
            )

    def restore(self, state: RunState) -> None:
        self.epoch_count = len(state.history)
        self.scores.copy_(state.history)
        self._best_valid.fill_(self._metric.find_best(state.history[:, 1])[0])
        for name, tensor in self.best_weights.items():
            tensor.copy_(state.best_weights[name])
