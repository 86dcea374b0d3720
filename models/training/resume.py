"""Decide whether an experiment can continue from a checkpoint, and find that checkpoint."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from gnnsparse.datasets.errors import path_exists
from gnnsparse.models.checkpoint import Checkpoint, load_checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training import output
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.models.training.optimization import EPOCH_DEPENDENT_SCHEDULES


@dataclass(frozen=True)
class ExperimentConfig:
    model: str  # the name that checkpoints store
    network_class: type[nn.Module]
    settings: Hyperparameters
    precision: str
    device: str
    seeds: range
    processes: int = 1
    checkpoint_seconds: float = 30
    logger: str | None = None


def list_run_settings(source: Any, first_seed: int) -> dict[str, object]:
    """Return the values of an `ExperimentConfig` or a `ModelInfo` that determine the course of training."""
    names = "model", "precision", "device", "processes"
    return {**{name: getattr(source, name) for name in names}, "seed": first_seed, **asdict(source.settings)}


def describe_differences(actual: dict[str, object], expected: dict[str, object]) -> str:
    return "; ".join(f"{key} {value}, not {expected[key]}" for key, value in actual.items() if value != expected[key])


def find_resume_mismatch(config: ExperimentConfig, saved: Checkpoint, get_fingerprint: Callable[[], str]) -> str | None:
    """Return why `config` cannot continue from `saved`, or None. More runs, or more epochs of one run, are allowed."""
    if not saved.runs:
        return "it holds only weights, and nothing to resume"
    stored, requested = list_run_settings(saved.info, saved.runs[0].seed), list_run_settings(config, config.seeds[0])
    can_change_epochs = len(saved.runs) == 1 and config.settings.lr_schedule not in EPOCH_DEPENDENT_SCHEDULES
    if can_change_epochs and saved.epoch <= config.settings.epochs:
        del stored["epochs"]
    if len(saved.runs) > len(config.seeds):
        stored["runs"], requested["runs"] = f"{len(saved.runs)} or more", len(config.seeds)
    if differences := describe_differences(stored, requested):
        return f"it has {differences}"
    if saved.info.fingerprint != get_fingerprint():
        return "it was trained on other nodes, edges, edge weights, features, labels or split"
    return None


def select_resume_directory(
    config: ExperimentConfig, directories: Sequence[Path], get_fingerprint: Callable[[Checkpoint], str]
) -> Path:
    """Return the first directory with exactly `config`; else the first that can be extended to it; else the first."""
    if len(directories) == 1:
        return directories[0]
    extendable = []
    for directory in directories:
        try:
            saved = load_checkpoint(directory / output.LAST)
        except TrainingError as error:
            if isinstance(error.__cause__, OSError):  # it may be the latest checkpoint of this command
                raise
            print(f"Skipped: {error}", file=sys.stderr)
            continue
        if find_resume_mismatch(config, saved, partial(get_fingerprint, saved)) is None:
            if (saved.info.settings.epochs, saved.info.planned_runs) == (config.settings.epochs, len(config.seeds)):
                return directory
            extendable.append(directory)
    return (extendable or directories)[0]


def read_last_checkpoint(directory: Path | None, context: DistributedContext) -> Checkpoint | None:
    """Return rank 0's last.ckpt on every rank, since machines need not share a file system.

    `directory` is None on the other ranks, and on rank 0 if the run is not resumed.
    """
    saved = None
    if directory and path_exists(directory / output.LAST):
        saved = load_checkpoint(directory / output.LAST)
    elif directory:
        print(f"There is no {directory / output.LAST} yet, so training starts from the beginning", file=sys.stderr)
    if not context.is_distributed:
        return saved
    content = context.all_gather_bytes(saved.to_bytes() if saved else b"")[0]
    return Checkpoint.from_bytes(content) if content else None
