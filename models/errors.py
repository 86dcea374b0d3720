"""The errors that end training."""

import torch

from gnnsparse.datasets.errors import DatasetError


class TrainingError(Exception):
    """Training cannot start or finish as requested. The message is one line, written for the user."""


class UsageError(TrainingError):
    """The options of a command are invalid."""


class TrainingInterruptedError(TrainingError):
    """SIGINT or SIGTERM ended a run."""


class CommunicationError(TrainingError):
    """A collective operation failed because another rank did."""


def format_user_error(error: BaseException) -> str | None:
    """Return the one-line message for `error`, or None if it is a bug that needs a traceback."""
    if isinstance(error, DatasetError | TrainingError):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return f"out of memory: {' '.join(str(error).split())}"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else None
