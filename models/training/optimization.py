"""The optimizer and its learning-rate schedules."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.adam import adam

from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training.results import Metric

PLATEAU_FACTOR, PLATEAU_EPOCHS = 0.5, 10
EPOCH_DEPENDENT_SCHEDULES = ("cosine", "linear")  # each epoch's rate depends on the total number of epochs


def create_adam(network: nn.Module, lr: float, weight_decay: float = 0.0) -> torch.optim.Adam:
    is_cuda = next(network.parameters()).is_cuda
    return torch.optim.Adam(network.parameters(), lr, weight_decay=weight_decay, fused=True, capturable=is_cuda)


class FunctionalAdam:
    """Differentiates a loss and applies torch's functional Adam to the state of an optimizer from `create_adam`.

    It calls no hooks and sets no `grad`, which saves about 0.3 ms of Python in each eager step. Every parameter must
    be trainable and used, and the optimizer's state must not be replaced afterwards.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        (self._group,) = optimizer.param_groups
        self._trainable: list[Tensor] = self._group["params"]
        for parameter in self._trainable:
            if not optimizer.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": parameter.new_zeros((), dtype=torch.float32), **moments}
        self._means, self._squares, self._steps = (
            [optimizer.state[parameter][name] for parameter in self._trainable]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        self._weights = [parameter.detach() for parameter in self._trainable]

    def update(self, loss: Tensor) -> None:
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self._trainable)]
        beta1, beta2 = self._group["betas"]
        options = {name: self._group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        adam(self._weights, gradients, self._means, self._squares, [], self._steps, beta1=beta1, beta2=beta2, **options)


def create_scheduler(
    optimizer: Optimizer, settings: Hyperparameters, metric: Metric
) -> lr_scheduler.LRScheduler | None:
    """Return the scheduler for `settings.lr_schedule`, to be stepped after each epoch; None for a constant rate."""
    match settings.lr_schedule:
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, settings.epochs)
        case "linear":
            return lr_scheduler.LinearLR(optimizer, 1.0, 0.0, settings.epochs)
        case "plateau":
            return lr_scheduler.ReduceLROnPlateau(
                optimizer, "max" if metric.is_maximized else "min", PLATEAU_FACTOR, PLATEAU_EPOCHS
            )
    return None
