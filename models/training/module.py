"""The LightningModules that train a network on a `Loop`.

`StandardModule` follows Lightning's conventions, so that any callback or scheduler works. Lightning's epoch and
validation loops cost several times a GPU epoch on a small graph, so a run without either uses `EpochStepModule`.
Both compute the same updates.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gnnsparse._torch_compat import has_hooks
from gnnsparse.datasets.datamodule import BatchDataModule, ValidatedBatchDataModule
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.replay import ReplayedStep, get_network_signature
from gnnsparse.models.training.hardware import get_synchronized_time
from gnnsparse.models.training.history import History
from gnnsparse.models.training.loops import Loop
from gnnsparse.models.training.optimization import FunctionalAdam, create_adam, create_scheduler
from gnnsparse.models.training.run_state import RunState, Timing
from gnnsparse.models.training.task import Batch

type SchedulerFactory = Callable[[Optimizer], Any]
LOGGED_NAMES = ("train_loss", "valid", "test", "valid_loss")  # for the columns of Scores


class EpochListener:
    """Observes the training epochs of either module. Unlike a Lightning callback, it adds no cost to other hooks."""

    def on_run_start(self, module: "TrainingModule") -> None: ...

    def on_epoch_start(self, module: "TrainingModule") -> None: ...

    def on_epoch_end(self, module: "TrainingModule") -> None:
        """Called after the evaluation, when `module.get_run_state` is valid."""

    def on_run_end(self, module: "TrainingModule") -> None: ...


class TrainingModule(LightningModule):
    """The optimizer, evaluation and state that both modules share.

    Attributes:
        network: The network that is trained.
        history: The scores of the completed epochs and the best weights, from `on_fit_start` on.
    """

    def __init__(
        self, loop: Loop, settings: Hyperparameters, listeners: Sequence[EpochListener], resume_state: RunState | None
    ) -> None:
        super().__init__()
        self.network, self.loop, self.settings = loop.network, loop, settings
        self.training_seconds: list[float] = []  # of each epoch's updates; empty if the loop is static
        self._listeners, self._resume_state = listeners, resume_state
        self._replay: ReplayedStep[Tensor] | None = None

    def create_data_module(self) -> BatchDataModule:
        raise NotImplementedError

    def get_trainer_limits(self) -> dict[str, Any]:
        """Return the Trainer arguments that set the length of the run."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        return self.network(*inputs)

    def on_fit_start(self) -> None:
        self.history = History(self.network, self.loop.task.metric, self.settings.epochs, self.device)

    def on_train_start(self) -> None:
        if self._resume_state:
            self._restore(self._resume_state)
        for listener in self._listeners:
            listener.on_run_start(self)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # Lightning's own clipping rejects manual optimization, and fused optimizers in mixed precision.
        if self.settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip_norm)

    def on_train_end(self) -> None:
        self.close()
        for listener in self._listeners:
            listener.on_run_end(self)

    def close(self) -> None:
        """Free the CUDA graphs, which hold the memory of all their activations."""
        self._replay = None
        self.loop.close()

    def get_run_state(self, timing: Timing) -> RunState:
        """Return a copy of the state between two epochs. Raises TrainingError if any loss was not finite."""
        self.history.require_finite_loss()
        optimizer = self.trainer.optimizers[0]
        latest = {
            "weights": self.history.weights,
            "optimizer": optimizer.state_dict()["state"],
            "scaler": self.trainer.precision_plugin.state_dict(),
            "random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state(),
        }
        for config in self.trainer.lr_scheduler_configs:
            latest |= {"scheduler": config.scheduler.state_dict(), "lr": optimizer.param_groups[0]["lr"]}
        scores, best_weights = _copy_to_host(self.history.scores), _copy_to_host(self.history.best_weights)
        return RunState(self.loop.seed, scores, timing, best_weights, _copy_to_host(latest))

    def _restore(self, state: RunState) -> None:
        self.history.restore(state)
        self.network.load_state_dict(state.latest["weights"])
        optimizer = self.trainer.optimizers[0]
        optimizer.load_state_dict({**optimizer.state_dict(), "state": _copy_to_host(state.latest["optimizer"])})
        for config in self.trainer.lr_scheduler_configs:
            config.scheduler.load_state_dict(state.latest["scheduler"])
            optimizer.param_groups[0]["lr"] = state.latest["lr"]
        self.trainer.precision_plugin.load_state_dict(state.latest["scaler"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(state.latest["random"], self.device)
        else:
            torch.set_rng_state(state.latest["random"])

    def _evaluate(self) -> list[Tensor]:
        evaluation = self.loop.evaluate()
        self.history.update_best_weights(evaluation.valid)
        return list(evaluation)

    def _replay_if_static(self, function: Callable[[], Tensor]) -> Tensor:
        if not self.loop.is_static:
            return function()
        if self._replay is None:
            self._replay = ReplayedStep(function, self.device)
        return self._replay()

    def _read_training_clock(self) -> float | None:
        """A static loop is not timed within an epoch, because that would synchronise with the GPU."""
        return None if self.loop.is_static else get_synchronized_time(self.device)

    def _record_training_time(self, start: float | None) -> None:
        if start is not None:
            self.training_seconds.append(get_synchronized_time(self.device) - start)

    def _log_scores(self, **extra: float) -> None:
        self.log_dict(dict(zip(LOGGED_NAMES, self.history.scores[-1], strict=True)) | extra, batch_size=1)


class EpochStepModule(TrainingModule):
    """Runs a whole epoch, with its evaluation, in each Lightning step. A static loop's epoch is one CUDA graph."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.automatic_optimization = False
        self._device_lr: Tensor | None = None

    def create_data_module(self) -> BatchDataModule:
        return BatchDataModule(itertools.count())

    def get_trainer_limits(self) -> dict[str, Any]:
        completed_epochs = len(self._resume_state.history) if self._resume_state else 0
        return {"max_epochs": 1, "limit_train_batches": self.settings.epochs - completed_epochs}

    def configure_optimizers(self) -> Any:
        optimizer = create_adam(self.network, self.settings.lr, self.settings.weight_decay)
        self._scheduler = create_scheduler(optimizer, self.settings, self.loop.task.metric)
        if self._scheduler and self.device.type == "cuda":  # a CUDA graph would freeze a float
            self._device_lr = torch.zeros((), dtype=torch.float32, device=self.device)
        return [optimizer], [self._scheduler] if self._scheduler else []

    def on_train_start(self) -> None:
        super().on_train_start()
        optimizer = self.trainer.optimizers[0]
        (self._group,) = optimizer.param_groups
        needs_optimizer = any(
            (self.loop.context.is_distributed, self.trainer.scaler, self.settings.clip_norm, self._scheduler)
        )
        # A user's network can have frozen or unused parameters.
        is_built_in = type(self.network) in NETWORKS.values() and all(p.requires_grad for p in self._group["params"])
        self._functional_adam = FunctionalAdam(optimizer) if is_built_in and not needs_optimizer else None

    def training_step(self, _: int) -> None:
        for listener in self._listeners:
            listener.on_epoch_start(self)
        lr = self._group["lr"]
        if self._device_lr is not None:
            self._device_lr.fill_(lr)
        self.history.append(self._replay_if_static(self._run_epoch))
        if self.trainer.loggers:
            epoch = float(self.history.epoch_count - 1)
            self._log_scores(lr=lr, epoch=epoch, step=epoch)  # Lightning's own counters restart in a resumed run
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(self.history.get_latest().valid)
        elif self._scheduler:
            self._scheduler.step()
        for listener in self._listeners:
            listener.on_epoch_end(self)

    def _run_epoch(self) -> Tensor:
        start = self._read_training_clock()
        loss = self.loop.train_epoch(self._update, self.history.epoch_count)
        self._record_training_time(start)
        self.network.eval()
        with torch.no_grad():
            evaluation = self._evaluate()
        self.network.train()
        return torch.stack([loss, *evaluation])

    def _update(self, batch: Batch) -> Tensor:
        loss_sum = self.loop.task.compute_loss(self.network, batch)
        update = self._functional_adam.update if self._functional_adam else self._update_with_optimizer
        with torch.autocast(self.device.type, enabled=False):
            update(loss_sum / self.loop.count_loss_terms(batch))
        torch.clear_autocast_cache()  # all updates of an epoch share one autocast region
        return loss_sum.detach()

    def _update_with_optimizer(self, loss: Tensor) -> None:
        self.trainer.optimizers[0].zero_grad()
        self.manual_backward(loss)
        lr = self._group["lr"]  # stays a float for the scheduler and the checkpoint
        self._group["lr"] = lr if self._device_lr is None else self._device_lr
        cast(LightningOptimizer, self.optimizers()).step()
        self._group["lr"] = lr


class _Gradients(NamedTuple):
    loss_sum: Tensor
    loss: Tensor
    loss_scale: Tensor
    values: tuple[Tensor | None, ...]  # of loss * loss_scale, for each trainable parameter


class _EpochBatches:
    """The loop's batches as an iterable with a length, which keeps Lightning from fetching ahead."""

    def __init__(self, module: TrainingModule) -> None:
        self._module = module

    def __len__(self) -> int:
        return len(self._module.loop)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._module.loop.iterate_batches(self._module.history.epoch_count)


class StandardModule(TrainingModule):
    """Uses Lightning's epochs, steps, validation loop and automatic optimization.

    A CUDA graph holds only the forward and backward pass of a step. The hooks and the optimizer run outside it, so
    they can change the gradients, the learning rate or any other value in `optimizer.param_groups`. After a
    callback changes the network, the graphs are captured again. A network with module hooks runs eagerly.
    """

    def __init__(self, *arguments: Any, scheduler_factory: SchedulerFactory | None = None) -> None:
        super().__init__(*arguments)
        self._scheduler_factory = scheduler_factory
        self._trainable: list[Tensor] = []
        self._gradients: _Gradients | None = None
        self._step_signature: list[object] = []
        self._evaluation_signature: list[object] = []

    def create_data_module(self) -> BatchDataModule:
        return ValidatedBatchDataModule(_EpochBatches(self))

    def get_trainer_limits(self) -> dict[str, Any]:
        return {"max_epochs": self.settings.epochs}

    def configure_optimizers(self) -> Any:
        optimizer = create_adam(self.network, self.settings.lr, self.settings.weight_decay)
        if self._scheduler_factory:
            scheduler = self._scheduler_factory(optimizer)
        else:
            scheduler = create_scheduler(optimizer, self.settings, self.loop.task.metric)
        if scheduler is None:
            return optimizer
        config = {"scheduler": scheduler} if isinstance(scheduler, LRScheduler) else scheduler
        return {"optimizer": optimizer, "lr_scheduler": {"monitor": "valid", **config}}

    def on_train_epoch_start(self) -> None:
        for listener in self._listeners:
            listener.on_epoch_start(self)
        self._loss_sums: list[Tensor] = []
        self._epoch_start = self._read_training_clock()

    def training_step(self, batch: Batch) -> Tensor:
        if not self.loop.replays_steps or self._has_module_hooks():
            loss_sum = self.loop.task.compute_loss(self.network, batch)
            self._loss_sums.append(loss_sum.detach())
            return loss_sum / self.loop.count_loss_terms(batch)
        if (signature := get_network_signature(self.network)) != self._step_signature:
            self._step_signature = signature
            self._trainable = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
            self.loop.close()
        gradients = self.loop.run_step(self._compute_gradients, batch)
        self._loss_sums.append(gradients.loss_sum.clone())
        self._gradients = gradients._replace(loss=gradients.loss.clone().requires_grad_())
        return self._gradients.loss

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        """After a replayed step, multiply its gradients by the factor that Lightning has applied to the loss."""
        super().backward(loss, *arguments, **options)
        if self._gradients is None:
            return
        gradients, self._gradients = self._gradients, None
        factor = cast(Tensor, gradients.loss.grad) / gradients.loss_scale
        for parameter, value in zip(self._trainable, gradients.values, strict=True):
            if value is not None:  # the fused optimizer needs the parameter's strides
                gradient = torch.mul(value, factor, out=torch.empty_like(parameter))
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def validation_step(self, _: object) -> None:
        self._record_training_time(self._epoch_start)
        if self.loop.is_static:
            signature = get_network_signature(self.network)
            if signature != self._evaluation_signature or self._has_module_hooks():
                self._evaluation_signature, self._replay = signature, None  # a new ReplayedStep starts eagerly
        evaluation = self._replay_if_static(lambda: torch.stack(self._evaluate()))
        self.history.append(torch.cat([self.loop.average_losses(self._loss_sums).view(1), evaluation]))
        self._log_scores()

    def on_train_epoch_end(self) -> None:
        for listener in self._listeners:
            listener.on_epoch_end(self)

    def _has_module_hooks(self) -> bool:
        return any(map(has_hooks, self.network.modules()))

    def _compute_gradients(self, batch: Batch) -> _Gradients:
        loss_sum = self.loop.task.compute_loss(self.network, batch)
        loss = loss_sum / self.loop.count_loss_terms(batch)
        scale = torch.ones_like(loss)
        if scaler := self.trainer.scaler:
            scale = scaler.scale(scale)
        with torch.autocast(self.device.type, enabled=False):
            values = torch.autograd.grad(loss, self._trainable, scale, allow_unused=True)
        return _Gradients(loss_sum.detach(), loss.detach(), scale, values)


def _copy_to_host(value: Any) -> Any:
    """Copy a tensor, or the tensors in nested dictionaries, to the CPU."""
    if isinstance(value, dict):
        return {key: _copy_to_host(item) for key, item in value.items()}
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
