"""Writes a dataset's directory atomically: it is either complete or absent."""

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock
from tqdm import tqdm

from gnnsparse.datasets.errors import DatasetError, path_exists, translate_read_errors

CHUNK_BYTES = 1 << 20
STAGING_PREFIX = ".gnnsparse-partial-"
LOCK_FILE = "lock"


class DiskSpaceError(DatasetError):
    """The file system has too little free space. The data itself may be valid."""


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that can be renamed to ``directory``.

    It is removed on exit. If the process is killed, the next call for the same parent directory removes it.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    for lock_path in directory.parent.glob(f"{STAGING_PREFIX}*/{LOCK_FILE}"):
        with suppress(OSError), FileLock(lock_path, timeout=0):  # a running process still holds its lock
            shutil.rmtree(lock_path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory.parent, ignore_cleanup_errors=True) as parent,
        FileLock(Path(parent, LOCK_FILE)),
    ):
        staging_directory = Path(parent, directory.name)  # has default permissions, whereas its parent has mode 0700
        staging_directory.mkdir()
        yield staging_directory


@contextmanager
def populate_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and rename it to ``directory`` if the block succeeds."""
    try:
        if contains_files(directory):
            raise DatasetError(f"cannot download into {directory}, which contains other files")
        with create_staging_directory(directory) as staging_directory:
            print(f"Fetching {directory}", file=sys.stderr)
            yield staging_directory
            if not contains_files(directory):  # another process may have finished first
                staging_directory.rename(directory)
    except OSError as error:
        raise DatasetError(f"cannot download into {directory}: {error}") from error


def extract_archive(archive: Path, prefix: str, directory: Path) -> None:
    """Extract the members below ``prefix/`` of a zip file as regular files. zipfile verifies each member's CRC-32."""
    with translate_read_errors(archive.name), zipfile.ZipFile(archive) as zip_file:
        members = {}
        for member in zip_file.infolist():
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"its member {member.filename!r} is outside the target directory")
            if name.parts[:1] == (prefix,) and not member.is_dir():
                members[directory.joinpath(*name.parts[1:])] = member
        size = sum(member.file_size for member in members.values())  # zipfile reads at most a member's declared size
        require_disk_space(directory, size)
        with create_progress_bar(f"Unpacking {archive.name}", size) as progress_bar:
            for path, member in members.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with zip_file.open(member) as source, path.open("wb") as file:
                    while chunk := source.read(CHUNK_BYTES):
                        progress_bar.update(file.write(chunk))


def create_progress_bar(description: str, total_bytes: int | None, initial_bytes: int = 0) -> tqdm:
    return tqdm(desc=description, total=total_bytes, initial=initial_bytes, unit="B", unit_scale=True)


def require_disk_space(directory: Path, size: int) -> None:
    if size > (free_bytes := shutil.disk_usage(directory).free):
        raise DiskSpaceError(
            f"{size / 1e9:,.1f} GB are needed in {directory}, but only {free_bytes / 1e9:,.1f} GB are free"
        )


def contains_files(directory: Path) -> bool:
    with translate_read_errors(directory):
        return path_exists(directory) and any(directory.iterdir())
