"""The state of one run between two epochs."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training.results import Metric, Run

type Weights = dict[str, Tensor]


class Scores(NamedTuple):
    """One epoch's mean training loss, and the evaluation after its updates."""

    loss: float
    valid: float
    test: float
    valid_loss: float


class Timing(NamedTuple):
    warm_up_seconds: float = 0.0
    warm_up_epochs: int = 0
    seconds: float = 0.0  # of the epochs after the warm-up
    epochs: int = 0
    # The parts of `warm_up_seconds` and `seconds` before each evaluation, where those are timed separately.
    training_warm_up_seconds: float = 0.0
    training_seconds: float = 0.0

    def add(self, other: "Timing") -> "Timing":
        return Timing._make(map(operator.add, self, other))

    @property
    def seconds_per_epoch(self) -> float:
        return self.seconds / self.epochs if self.epochs else self.warm_up_seconds / self.warm_up_epochs

    @property
    def training_seconds_per_epoch(self) -> float | None:
        training = Timing(self.training_warm_up_seconds, self.warm_up_epochs, self.training_seconds, self.epochs)
        return training.seconds_per_epoch or None


def should_stop_early(history: Tensor, settings: Hyperparameters, metric: Metric) -> bool:
    """Return whether `history`, with the columns of `Scores`, ends in `early_stopping_epochs` without improvement."""
    limit = settings.early_stopping_epochs
    return limit is not None and len(history) - 1 - metric.find_best(history[:, 1].cpu())[1] >= limit


@dataclass
class RunState:
    """Everything that is needed to report or resume a run. Its tensors are on the CPU."""

    seed: int
    history: Tensor  # (epochs, 4) float64, with the columns of Scores
    timing: Timing
    best_weights: Weights
    latest: dict[str, Any]  # what the next epoch depends on: weights, optimizer, scaler, random, and any scheduler
    official: list[float] | None = None  # the validation and test score, if the data set has its own evaluator

    def is_finished(self, settings: Hyperparameters, metric: Metric) -> bool:
        return len(self.history) == settings.epochs or should_stop_early(self.history, settings, metric)

    def summarize(self, metric: Metric) -> Run:
        """Return the scores at the first epoch with the best validation score."""
        best_valid, index = metric.find_best(self.history[:, 1])
        if not math.isfinite(best_valid):
            raise TrainingError("the network's output was never finite; try a lower learning rate")
        valid, test = self.official or self.history[index, 1:3].tolist()
        times = self.timing.seconds_per_epoch, self.timing.warm_up_seconds, self.timing.training_seconds_per_epoch
        return Run(self.seed, index + 1, valid, test, *times)
