"""Caches arrays that were parsed from files in the user's cache directory, and memory-maps them."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.staging import create_staging_directory
from gnnsparse.sampling.layerwise import get_memory_limit

LAYOUT_VERSION = 1  # increment it whenever the same source files would give different arrays


def load_cached_arrays(
    source: Path, files: Sequence[Path], names: Sequence[str], build: Callable[[Path], None]
) -> dict[str, np.ndarray]:
    """Map the arrays ``<name>.npy`` that ``build`` writes into a directory. It reruns only if ``files`` change."""
    source_cache = user_cache_path("gnnsparse") / "arrays" / f"{source.name}-{_compute_digest(source.resolve())}"
    try:
        # ctime also detects a file that was replaced by one with the same size and mtime.
        file_stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
        directory = source_cache / _compute_digest((LAYOUT_VERSION, file_stats))

        def map_arrays() -> dict[str, np.ndarray]:
            return {name: map_array(directory / f"{name}.npy") for name in names}

        with suppress(OSError, ValueError, EOFError):
            return map_arrays()
        source_cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(source_cache.with_name(f"{source_cache.name}.lock")):  # only one process of a job parses
            with suppress(OSError, ValueError, EOFError):
                return map_arrays()
            shutil.rmtree(source_cache, ignore_errors=True)
            source_cache.mkdir(exist_ok=True)
            with create_staging_directory(directory) as staging_directory:
                build(staging_directory)
                staging_directory.rename(directory)
            return map_arrays()
    except OSError as error:
        raise DatasetError(
            f"cannot cache {source} in {source_cache.parent} (set XDG_CACHE_HOME to use another directory): {error}"
        ) from error


def map_array(path: Path) -> np.ndarray:
    """Map a .npy file copy-on-write. A large file is read-only instead, or Linux would count it as allocated memory."""
    return np.lib.format.open_memmap(path, mode="c" if path.stat().st_size < get_memory_limit() // 8 else "r")


def write_array(path: Path, chunks: Iterable[np.ndarray], dtype: type) -> np.ndarray:
    """Concatenate ``chunks`` along axis 0 into a .npy file, with one chunk in memory at a time, and map the file."""
    header = None
    with path.open("wb") as file:
        for chunk in chunks:
            chunk = np.ascontiguousarray(chunk, dtype=dtype)
            if header is None:
                header = np.lib.format.header_data_from_array_1_0(chunk)
                np.lib.format.write_array_header_1_0(file, header)
            else:
                header["shape"] = (header["shape"][0] + len(chunk), *chunk.shape[1:])
            file.write(chunk.data)
        assert header is not None
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)  # NumPy pads a header so that the first axis can grow
    return map_array(path)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
