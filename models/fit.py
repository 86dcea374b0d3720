"""Train a network from Python."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from torch import nn

from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.models.hyperparameters import Hyperparameters, defaults
from gnnsparse.models.networks import import_network_class
from gnnsparse.models.option_types import validate_fields
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.hardware import get_feature_dtype
from gnnsparse.models.training.module import SchedulerFactory
from gnnsparse.models.training.results import Run
from gnnsparse.models.training.run import train_run
from gnnsparse.models.training.run_state import Scores
from gnnsparse.models.training.task import Task


@dataclass(frozen=True, kw_only=True)
class FitResult(Run):
    """The fields of a run in result.json, and the following.

    Attributes:
        network: The network with the weights of `best_epoch`, in evaluation mode, on the device of the data.
        history: The training `loss`, `valid`, `test` and `valid_loss` of each epoch.
    """

    network: nn.Module = field(repr=False, compare=False)
    history: list[Scores] = field(repr=False)


def fit(
    model: str | nn.Module | type[nn.Module],
    data: NodeData | Task,
    settings: Hyperparameters | None = None,
    precision: str = "32",
    seed: int = 0,
    callbacks: Sequence[Callback] = (),
    *,
    logger: Logger | Sequence[Logger] = (),
    scheduler: SchedulerFactory | None = None,
) -> FitResult:
    """Train a network with Adam on the device that holds `data`.

    Args:
        model: A key of `NETWORKS`, `"package.module:Class"`, a network class, a `MessagePassing` layer class, or a
            network, which is trained in place. `network(x, adj)` must return `(nodes, classes)` logits. With
            `settings.fanout`, `adj` is a list with a `Block` for each hop.
        data: A graph with labels and a split, or a `Task`.
        settings: The hyperparameters. By default those that train.py uses for a user's files.
        precision: "32", "bf16", "fp16" or "bf16-true".
        seed: The seed for dropout, for sampling, and for the weights of a network that this call constructs.
        callbacks: Lightning callbacks. They can monitor `train_loss`, `valid_loss`, `valid` and `test`.
        logger: One or several Lightning loggers, which receive those four values after each epoch.
        scheduler: A function from the optimizer to a torch scheduler, which is stepped after each epoch, or to a
            Lightning scheduler configuration. `ReduceLROnPlateau` monitors `valid`.

    Returns:
        The scores at the best validation epoch, the network with that epoch's weights, and every epoch's scores.

    Raises:
        TrainingError: The data cannot be scored, the loss is not finite, or a signal interrupted the run.

    >>> from dataclasses import replace
    >>> from gnnsparse.datasets.digits import load_digits
    >>> data = load_digits()
    >>> result = fit("sage", data, replace(defaults("digits"), epochs=3))
    >>> len(result.history), result.network(data.x, data.adj).shape
    (3, torch.Size([1797, 10]))
    """
    if not (isinstance(model, str | nn.Module) or (isinstance(model, type) and issubclass(model, nn.Module))):
        raise TypeError(f"model must be a name, a torch.nn.Module or a subclass of it; got {model!r}")
    settings = settings or defaults(None, model=model if isinstance(model, str) else "")
    validate_fields(settings)
    if scheduler and settings.lr_schedule:
        raise ValueError(f"pass either scheduler or settings.lr_schedule; got both, with {settings.lr_schedule!r}")
    if not isinstance(data, Task):
        data = NodeTask(Dataset("data", data).to(data.y.device, get_feature_dtype(precision), data.is_streamed))
    state, network = train_run(
        data,
        import_network_class(model) if isinstance(model, str) else model,
        settings,
        precision,
        seed,
        callbacks=[callbacks] if isinstance(callbacks, Callback) else callbacks,
        scheduler=scheduler,
        loggers=[logger] if isinstance(logger, Logger) else logger or (),
    )
    run = state.summarize(data.metric)
    network.load_state_dict(state.best_weights)
    network.zero_grad()
    history = [Scores(*row) for row in state.history.tolist()]
    return FitResult(**vars(run), network=network.to(data.device).eval(), history=history)
