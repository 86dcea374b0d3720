"""The error that every reader raises, and file system checks that raise it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class DatasetError(Exception):
    """A dataset cannot be downloaded or read. The message is one line, written for the user."""


@contextmanager
def translate_read_errors(source: object) -> Iterator[None]:
    """Raise a ``DatasetError`` that names ``source``. A parser can raise any exception type on corrupt input."""
    try:
        yield
    except (DatasetError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        raise DatasetError(f"cannot read {source}: {reason}") from error


def path_exists(path: Path) -> bool:
    """Like ``Path.exists``, which also returns False for an unreachable path. This raises ``DatasetError`` instead."""
    with translate_read_errors(path):
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        path.stat()  # raises for a broken symbolic link, such as one to an unmounted volume
    return True
