"""Train one network from one seed with a Lightning Trainer."""

import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning import callbacks as lightning_callbacks
from pytorch_lightning.loggers.logger import DummyLogger, Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.plugins.precision import Precision
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch import nn

from gnnsparse.distributed import summing_ddp, sync_batch_norm
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training.context import SINGLE_PROCESS, DistributedContext
from gnnsparse.models.training.hardware import create_precision_plugin
from gnnsparse.models.training.listeners import Checkpointer, EpochTimer, StoppingConditions, create_interrupted_error
from gnnsparse.models.training.loops import FullBatchLoop, Loop, PartitionedLoop
from gnnsparse.models.training.mini_batch import MiniBatchLoop
from gnnsparse.models.training.module import (
    EpochListener,
    EpochStepModule,
    SchedulerFactory,
    StandardModule,
    TrainingModule,
)
from gnnsparse.models.training.run_state import RunState, Timing
from gnnsparse.models.training.task import Task

# For a callback that is given no directory. Lightning's default is the working directory, from which a SLURM job
# would resume any other program's hpc_ckpt_*.ckpt.
CALLBACK_DIRECTORY = "lightning_logs"


def train_run(
    task: Task,
    model: nn.Module | type[nn.Module],
    settings: Hyperparameters,
    precision: str,
    seed: int,
    *,
    callbacks: Sequence[Callback] = (),
    scheduler: SchedulerFactory | None = None,
    loggers: Sequence[Logger] = (),
    listeners: Sequence[EpochListener] = (),
    resume_state: RunState | None = None,
    save: Callable[[RunState], None] = lambda _: None,
    save_interval_seconds: float = math.inf,
    context: DistributedContext = SINGLE_PROCESS,
) -> tuple[RunState, nn.Module]:
    """Train `model`, a network or its class, on `task`. The arguments before `listeners` are those of `fit`.

    `save` receives the state every `save_interval_seconds`, after an interrupt and at the end. With `resume_state`,
    which excludes `callbacks` and `scheduler`, the result equals that of an uninterrupted run.

    Returns:
        The final state, and the network with its final weights on the CPU.
    """
    if resume_state and (callbacks or scheduler):
        raise ValueError("resume_state holds no state for callbacks or a scheduler factory; pass only one of them")
    task.validate()
    if task.device.type == "cuda":
        torch.cuda.set_device(task.device)
    plugin = create_precision_plugin(precision, task.device)
    torch.manual_seed(seed)
    network = model if isinstance(model, nn.Module) else task.build_network(model, settings)
    context.barrier()
    if context.is_distributed:
        network = sync_batch_norm(network, context.group)
    plugin.convert_module(network).to(task.device).train()  # all in place
    loop = create_loop(task, network, settings, precision, seed, context)
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with torch.no_grad():  # the first call allocates lazy parameters
            task.compute_loss(network, next(loop.iterate_batches(0)))

    timer = EpochTimer(resume_state.timing if resume_state else Timing())
    checkpointer = Checkpointer(timer, save, save_interval_seconds)
    arguments = loop, settings, [timer, StoppingConditions(), *listeners, checkpointer], resume_state
    module: TrainingModule
    if callbacks or scheduler:
        module = StandardModule(*arguments, scheduler_factory=scheduler)
        loggers = loggers or [DummyLogger()]  # LearningRateMonitor requires a logger
    else:
        module = EpochStepModule(*arguments)
    with closing(module), _silence_lightning_hints(), checkpointer.defer_sigint():
        try:
            _create_trainer(module, plugin, callbacks, loggers).fit(module, datamodule=module.create_data_module())
        except SystemExit as error:  # Lightning exits without a message, and after SIGTERM with status 0
            raise create_interrupted_error(module) from error
    return checkpointer.state, network


def create_loop(
    task: Task, network: nn.Module, settings: Hyperparameters, precision: str, seed: int, context: DistributedContext
) -> Loop:
    if (loader := task.create_loader(settings, seed, context)) is not None:
        return MiniBatchLoop(task, network, seed, context, loader, precision)
    return (PartitionedLoop if context.is_distributed else FullBatchLoop)(task, network, seed, context)


class SummingDDPStrategy(DDPStrategy):
    """DDP that sums the ranks' gradients, and that never unpickles what another rank sent."""

    def __init__(self, context: DistributedContext) -> None:
        super().__init__()
        self._context = context

    def configure_ddp(self) -> None:
        assert self.model is not None
        self.model = summing_ddp(self.model)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Send JSON instead of a pickle. Lightning broadcasts only paths and flags."""
        return json.loads(self._context.all_gather_bytes(json.dumps(obj, default=os.fspath).encode())[src])


def _create_trainer(
    module: TrainingModule, plugin: Precision, callbacks: Sequence[Callback], loggers: Sequence[Logger]
) -> Trainer:
    device, context = module.loop.task.device, module.loop.context

    def has_callback(callback_class: type[Callback]) -> bool:
        return any(isinstance(callback, callback_class) for callback in callbacks)

    return Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" and not context.is_distributed else context.local_world_size,
        num_nodes=context.world_size // context.local_world_size,
        strategy=SummingDDPStrategy(context) if context.is_distributed else "auto",
        # An explicit environment keeps Lightning from treating a SLURM or MPI job as a distributed run.
        plugins=[plugin, TorchElasticEnvironment() if context.is_distributed else LightningEnvironment()],
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        logger=list(loggers) or False,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        default_root_dir=CALLBACK_DIRECTORY if callbacks else os.devnull,
        enable_checkpointing=has_callback(lightning_callbacks.Checkpoint),
        enable_model_summary=has_callback(lightning_callbacks.ModelSummary),
        enable_progress_bar=has_callback(lightning_callbacks.ProgressBar),
        **module.get_trainer_limits(),
    )


@contextmanager
def _silence_lightning_hints() -> Iterator[None]:
    """Hide Lightning's hints and tips, but no warning that can indicate a bug."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", message=".*LeafSpec")  # Lightning uses a class that torch deprecates
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
