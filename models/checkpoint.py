"""The checkpoint format: plain dictionaries, numbers, strings and tensors, so that loading one runs no code.

Every release reads the checkpoints of all earlier ones. To change the meaning of a key, increment VERSION, add a
migration to MIGRATIONS, and add a checkpoint to tests/stored.
"""

import io
import math
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch
import torch.nn.functional as F
from torch import nn

from gnnsparse.datasets.dataset import Encoding
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.networks import NETWORKS, build_network
from gnnsparse.models.training.run_state import RunState, Timing, Weights

FORMAT, VERSION = "gnnsparse checkpoint", 2


@dataclass(frozen=True)
class ModelInfo:
    """What is needed to rebuild a network, to encode its input and to name its outputs."""

    model: str  # a key of NETWORKS, or package.module:Class
    settings: Hyperparameters
    precision: str
    device: str
    dataset: str
    fingerprint: str  # of the training data
    num_features: int
    classes: list[str]
    is_multilabel: bool
    encoding: Encoding | None
    processes: int = 1
    planned_runs: int | None = None  # distinguishes commands that differ only in --runs
    is_weighted: bool = False  # whether the network was trained with edge weights


@dataclass(frozen=True)
class Checkpoint:
    """The content of best.ckpt or last.ckpt.

    Attributes:
        info: The network's settings and the description of its data.
        weights: The network's state_dict after `epoch` of the run with `seed`.
        runs: The states to resume from; empty in best.ckpt.
    """

    info: ModelInfo
    weights: Weights
    seed: int
    epoch: int
    runs: list[RunState]

    def network(self, network_class: type[nn.Module] | None = None) -> nn.Module:
        """Rebuild the network.

        Args:
            network_class: The class that was trained. Required unless it is built in: a checkpoint imports nothing.

        Returns:
            The network on the CPU, in fp32 and in evaluation mode.
        """
        if network_class is None and self.info.model not in NETWORKS:
            raise TrainingError(
                f"the checkpoint was trained with the model {self.info.model!r}, which it does not import by itself; "
                "if you trust that code, name it with --model, or pass its class as network_class"
            )
        if network_class is None:
            network_class = NETWORKS[self.info.model]
            self._validate_shapes(network_class)
        with torch.random.fork_rng(devices=[]):
            network = self._build(network_class)
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise TrainingError(f"the checkpoint's weights do not fit {network_class.__name__}: {reason}") from error
        return network.eval()

    def write(self, file: IO[bytes]) -> None:
        runs = [{**vars(run), "timing": run.timing._asdict()} for run in self.runs]
        torch.save({"format": FORMAT, "version": VERSION, **vars(self), "info": asdict(self.info), "runs": runs}, file)

    def to_bytes(self) -> bytes:
        self.write(file := io.BytesIO())
        return file.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Checkpoint":
        return _parse_content(torch.load(io.BytesIO(content), weights_only=True))

    def _build(self, network_class: type[nn.Module]) -> nn.Module:
        options = self.info.settings.get_network_options() | {"weighted": self.info.is_weighted}
        return build_network(network_class, self.info.num_features, len(self.info.classes), options)

    def _validate_shapes(self, network_class: type[nn.Module]) -> None:
        """Compare the shapes on the meta device, so that a damaged size allocates nothing."""
        with suppress(RuntimeError, TypeError, ValueError), torch.device("meta"):
            is_plausible = self.info.settings.layers <= len(self.weights)
            if is_plausible and _get_shapes(self._build(network_class).state_dict()) == _get_shapes(self.weights):
                return
        raise TrainingError("the checkpoint is damaged: its settings do not fit its weights")


def load_checkpoint(path: Path | str) -> Checkpoint:
    """Read a checkpoint of this or any earlier release, without running code from it.

    Args:
        path: A best.ckpt or last.ckpt file.

    Returns:
        The checkpoint, with its tensors on the CPU.

    Raises:
        TrainingError: The file is unreadable, damaged, not a checkpoint, or from a newer release.
    """
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise TrainingError(f"cannot read {path}: {error.strerror}") from error
    try:
        with file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about the pickles that it then rejects
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TrainingError(
            f"{path} is not a gnnsparse checkpoint, which holds only tensors and plain values"
        ) from error
    except Exception:  # a damaged archive can raise anything
        raise TrainingError(f"{path} is damaged, or not a gnnsparse checkpoint") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise TrainingError(f"{path} is not a gnnsparse checkpoint")
    try:
        if content["version"] > VERSION:
            raise TrainingError(f"{path} has format version {content['version']}, which needs a newer gnnsparse")
        for version in range(content["version"], VERSION):
            MIGRATIONS[version](content)
        return _parse_content(content)
    except (KeyError, TypeError) as error:
        raise TrainingError(f"{path} is damaged, or from a newer gnnsparse: {error}") from error


def _migrate_from_version_1(content: dict[str, Any]) -> None:
    """Add the validation loss, which is unknown, to each history. The other new fields have compatible defaults."""
    for run in content["runs"]:
        run["history"] = F.pad(run["history"], (0, 1), value=math.nan)


# Each converts the content of its version to the next version, in place.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _migrate_from_version_1}


def _get_shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _parse_content(content: dict[str, Any]) -> Checkpoint:
    info = content["info"]
    encoding = info["encoding"] and Encoding(**info["encoding"])
    return Checkpoint(
        info=ModelInfo(**{**info, "settings": Hyperparameters(**info["settings"]), "encoding": encoding}),
        weights=content["weights"],
        seed=content["seed"],
        epoch=content["epoch"],
        runs=[RunState(**{**run, "timing": Timing(**run["timing"])}) for run in content["runs"]],
    )
