"""NVIDIA's Python bindings, imported on demand, with their status codes converted to exceptions."""

import importlib
import shlex
import sys
from functools import cache
from typing import Any

import torch

DEFAULT_CUDA_MAJOR_VERSION = 13  # used with a torch that has no CUDA, which can compile kernels but not run them


@cache
def import_bindings(name: str) -> Any:
    """Import ``cuda.bindings.driver`` or ``cuda.bindings.nvrtc``, in the major version of torch's CUDA."""
    if torch.version.hip:
        raise RuntimeError("gnnsparse's GPU kernels need an NVIDIA GPU; this torch is built for AMD's ROCm")
    major_version = get_cuda_major_version()
    command = format_install_command(f"cuda-bindings=={major_version}.*")
    try:
        version = importlib.import_module("cuda.bindings").__version__
        if torch.version.cuda and version.split(".")[0] != str(major_version):
            raise RuntimeError(
                f"torch is built for CUDA {torch.version.cuda}, but cuda-bindings has version {version}; run: {command}"
            )
        return importlib.import_module(f"cuda.bindings.{name}")
    except (ImportError, AttributeError) as error:  # an uninstalled package can leave an empty namespace
        raise RuntimeError(f"gnnsparse's CUDA kernels need the package cuda-bindings; run: {command}") from error


def get_cuda_major_version() -> int:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else DEFAULT_CUDA_MAJOR_VERSION


def format_install_command(requirement: str) -> str:
    """The shell command that installs ``requirement`` into the running interpreter's environment."""
    return shlex.join([sys.executable, "-m", "pip", "install", requirement])


def check_result(result: tuple[Any, ...]) -> Any:
    """Raise if the status in ``result[0]`` is an error. Return the one remaining value, or else a list of them."""
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call made by gnnsparse failed with {status.name}")
    return values[0] if len(values) == 1 else values
