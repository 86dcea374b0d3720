"""Imports the libraries that gnnsparse is compared with."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from gnnsparse.dropin.patches import Patches
from gnnsparse.pyg import compatibility


@cache
def import_pyg() -> ModuleType:
    """PyG on its own kernels: with the patches that it needs to run at all, but without ``gnnsparse.pyg.enable()``."""
    compatibility.import_pyg(Patches())
    return import_module("torch_geometric")


def import_if_installed(name: str) -> ModuleType | None:
    return import_module(name) if find_spec(name) else None
