"""The output directory of a command."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from gnnsparse.atomic_write import write_atomically
from gnnsparse.datasets.errors import path_exists
from gnnsparse.models.errors import TrainingError

RESULT, METRICS, CURVES, PREDICTIONS = "result.json", "metrics.csv", "curves.png", "predictions.csv"
BEST, LAST = "best.ckpt", "last.ckpt"
TRAINING_FILES = (RESULT, LAST, BEST, METRICS, CURVES, PREDICTIONS)
FINAL_FILES = (RESULT, CURVES, PREDICTIONS)  # only a finished run has these
TENSORBOARD = "tensorboard"
LOCK = ".gnnsparse.lock"
RUNS_DIRECTORY = Path("runs")


class OutputDirectory:
    """Writes files atomically, and deletes the `stale_paths` after the first write, so that runs are never mixed."""

    def __init__(self, path: Path, stale_paths: Sequence[Path] = ()) -> None:
        self.path, self._stale_paths = path, stale_paths

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path / name
        try:
            with write_atomically(path) as file:
                yield file
                if name == LAST and not self._stale_paths:
                    self._archive_final_files()
            for stale_path in self._stale_paths:
                if stale_path != path:
                    stale_path.unlink(missing_ok=True)
            self._stale_paths = ()
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
            raise TrainingError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error

    def _archive_final_files(self) -> None:
        """When a finished run continues, keep its results, but not next to a checkpoint that they do not match."""
        if names := [name for name in FINAL_FILES if (self.path / name).exists()]:
            archive = _create_numbered_directory(self.path, "earlier")
            for name in names:
                (self.path / name).rename(archive / name)
            print(f"\nMoved the earlier {', '.join(names)} to {archive}", file=sys.stderr)


@contextmanager
def claim_output_directory(
    path: Path | None,
    label: str,
    file_names: Sequence[str],
    input_paths: Sequence[Path],
    overwrite: bool = False,
    resume: bool = False,
) -> Iterator[OutputDirectory]:
    """Lock and yield `path`, or a new `runs/<label>-<number>`. A directory that this creates is removed if empty.

    Raises TrainingError if one of `file_names` is not writable, is one of `input_paths`, or exists without
    `overwrite` or `resume`.
    """
    with ExitStack() as stack:
        try:
            is_new = path is None or not path.exists()
            directory = path or _create_numbered_directory(RUNS_DIRECTORY, label)
            directory.mkdir(parents=True, exist_ok=True)
            if is_new:
                stack.callback(_remove_if_empty, directory)
            stack.enter_context(_lock_directory(directory))
            existing = [directory / name for name in file_names if path_exists(directory / name)]
            _reject_input_paths(existing, input_paths)
            is_resumed = resume and directory / LAST in existing
            if existing and not (overwrite or is_resumed):
                hint = ", or --resume to continue that run" if directory / LAST in existing else ""
                raise TrainingError(f"{existing[0]} exists; choose another --out, or pass --overwrite{hint}")
            for existing_path in existing:
                existing_path.open("r+b").close()
            for name in file_names:
                for partial_path in directory.glob(f".{name}.*.partial"):  # left by a process that was killed
                    partial_path.unlink()
            if overwrite and LAST in file_names:
                existing += directory.glob(f"{TENSORBOARD}/seed-*/events.out.tfevents.*")
        except OSError as error:
            raise TrainingError(f"cannot write results to {path or RUNS_DIRECTORY}: {error}") from error
        yield OutputDirectory(directory, () if is_resumed else existing)


def list_resumable_directories(label: str) -> list[Path]:
    """Return the directories `runs/<label>-<number>` that hold a checkpoint, the highest number first."""
    pattern = re.compile(rf"{re.escape(label)}-([0-9]+)")
    try:
        paths = list(RUNS_DIRECTORY.iterdir()) if path_exists(RUNS_DIRECTORY) else []
    except OSError as error:
        raise TrainingError(f"cannot read {RUNS_DIRECTORY}: {error.strerror}") from error
    by_number = {
        int(match[1]): path for path in paths if (match := pattern.fullmatch(path.name)) and path_exists(path / LAST)
    }
    if not by_number:
        raise TrainingError(
            f"there is no {RUNS_DIRECTORY / label}-N/{LAST} to resume; name the run's directory with --out"
        )
    return [by_number[number] for number in sorted(by_number, reverse=True)]


def _reject_input_paths(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    for output_path, input_path in itertools.product(output_paths, input_paths):
        if input_path.exists() and output_path.samefile(input_path):
            raise TrainingError(f"writing {output_path} would destroy the input {input_path}; choose another --out")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise TrainingError(f"another run is writing to {directory}; choose another --out") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (directory / LOCK).unlink()
        lock.release()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _create_numbered_directory(parent: Path, label: str) -> Path:
    parent.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        directory = parent / f"{label}-{next(numbers)}"
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
