"""Compiles a source in csrc/cuda with NVRTC, and caches the cubin on disk. Needs no GPU."""

import contextlib
import hashlib
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch

from gnnsparse.kernels.cuda.bindings import (
    check_result,
    format_install_command,
    get_cuda_major_version,
    import_bindings,
)

OLDEST_ARCHITECTURE = 75
MAX_CACHED_CUBINS = 4096  # each upgrade of gnnsparse or NVRTC leaves the previous entries unused
_CACHE_FILE_NAME = re.compile(r"\w+-[0-9a-f]{32}")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Variant(NamedTuple):
    """``csrc/cuda/<source>.cu`` with the macros that specialise it, each as ``NAME=value``."""

    source: str
    macros: tuple[str, ...] = ()


def create_variant(source: str, **macros: str | int) -> Variant:
    return Variant(source, tuple(f"{name}={value}" for name, value in macros.items()))


@cache
def read_sources() -> dict[str, bytes]:
    """Every file that a kernel may include, by its name in an #include."""
    package = Path(__file__).parents[2]
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"  # wheel, or checkout
    paths = sorted([*root.glob("common/*.h"), *root.glob("cuda/*.cu*")])
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def get_cache_directory() -> Path:
    return Path(os.environ.get("GNNSPARSE_KERNEL_CACHE") or platformdirs.user_cache_path("gnnsparse") / "kernels")


def get_cubin(kernel: Variant, architecture: int) -> bytes:
    """The cubin of ``kernel`` for a compute capability such as 90."""
    options = [f"-arch=sm_{_select_architecture(architecture)}", "-std=c++17", "-fmad=false", "-default-device"]
    options += [f"-D{macro}" for macro in kernel.macros]
    key = hashlib.sha256(repr((kernel.source, options, get_nvrtc_version(), read_sources())).encode()).hexdigest()
    path = get_cache_directory() / f"{kernel.source}-{key[:32]}"
    cubin = _read_cached_cubin(path)
    if cubin is None:
        cubin = _compile(f"cuda/{kernel.source}.cu", options)
        _write_cached_cubin(path, cubin)
    return cubin


@cache
def get_nvrtc_version() -> str:
    """The full version, such as "13.2.86". nvrtcVersion omits the patch number, and patches fix miscompilations."""
    ptx = _run_nvrtc("an empty program", b"", [], "PTX").decode()
    if version := re.search(r"Cuda compilation tools, release [\d.]+, V([\d.]+)", ptx):
        return version[1]
    raise RuntimeError(f"cannot find NVRTC's version in its PTX header:\n{ptx}")


@cache
def _load_nvrtc() -> Any:
    """The bindings use the NVRTC that the process has loaded, or else that in site-packages. Both are torch's."""
    nvrtc, major_version = import_bindings("nvrtc"), get_cuda_major_version()
    package = "nvidia-cuda-nvrtc-cu12" if major_version == 12 else "nvidia-cuda-nvrtc"
    command = format_install_command(f"{package}=={torch.version.cuda or major_version}.*")
    try:
        major, minor = check_result(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise RuntimeError(f"gnnsparse cannot load NVRTC, which compiles its CUDA kernels; run: {command}") from error
    if torch.version.cuda and major != major_version:
        raise RuntimeError(
            f"torch is built for CUDA {torch.version.cuda}, but NVRTC is {major}.{minor}; run: {command}"
        )
    return nvrtc


def _select_architecture(architecture: int) -> int:
    """A cubin also runs on later minor versions, which is how torch supports GPUs that are newer than its NVRTC."""
    if architecture < OLDEST_ARCHITECTURE:
        raise RuntimeError(
            f"gnnsparse needs a GPU of compute capability {OLDEST_ARCHITECTURE / 10} or newer; "
            f"this one has {architecture / 10}"
        )
    supported: list[int] = check_result(_load_nvrtc().nvrtcGetSupportedArchs())
    compatible = [number for number in supported if number // 10 == architecture // 10 and number <= architecture]
    if not compatible:
        raise RuntimeError(
            f"NVRTC supports compute capabilities up to {max(supported) / 10}, but none is compatible with this GPU's "
            f"{architecture / 10}; install a torch that is built for a newer CUDA"
        )
    return max(compatible)


def _compile(name: str, options: list[str]) -> bytes:
    return _run_nvrtc(name, read_sources()[name], options, "CUBIN")


def _run_nvrtc(name: str, source: bytes, options: list[str], output_format: str) -> bytes:
    nvrtc, headers = _load_nvrtc(), read_sources()
    header_names = [header_name.encode() for header_name in headers]
    program = check_result(nvrtc.nvrtcCreateProgram(source, b"kernel", len(headers), [*headers.values()], header_names))

    def read_output(output_name: str) -> bytes:
        buffer = bytearray(check_result(getattr(nvrtc, f"nvrtcGet{output_name}Size")(program)))
        check_result(getattr(nvrtc, f"nvrtcGet{output_name}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = read_output("ProgramLog")[:-1].decode()
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(options)}:\n{log}")
        return read_output(output_format)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_cached_cubin(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, cubin = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_cached_cubin(path: Path, cubin: bytes) -> None:
    # If the cache is not writable, the next process compiles again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            temporary_path.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            temporary_path.replace(path)
        _evict_oldest_cubins(path.parent)


def _evict_oldest_cubins(directory: Path) -> None:
    paths = [path for path in directory.iterdir() if _CACHE_FILE_NAME.fullmatch(path.name)]
    if len(paths) > MAX_CACHED_CUBINS:
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)[:-MAX_CACHED_CUBINS]:
            path.unlink(missing_ok=True)
