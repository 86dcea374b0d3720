"""Puts a package of given names into ``sys.modules`` and ``torch.ops``, in front of any real package of that name."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import torch

from gnnsparse.dropin.patches import Patches, remove_modules

type Namespace = dict[str, Any]

# The attribute of an installed package that holds the entries of `sys.modules` that it replaced.
_REPLACED_MODULES = "__gnnsparse_replaced_modules__"


def is_installed(package: str) -> bool:
    return hasattr(sys.modules.get(package), _REPLACED_MODULES)


def import_real_package(package: str) -> ModuleType | None:
    """Import the real package if there is one, which registers its operators."""
    try:
        return import_module(package)
    except Exception:  # A build for another torch version raises many exception types; PyG ignores them too.
        return None


def install_package(package: str, names: Namespace, submodules: Mapping[str, Namespace]) -> None:
    """Replace ``package`` in ``sys.modules``. The keys of ``submodules`` are relative names, parents first.

    As in the real packages, a function hides the attribute of a submodule with the same name.
    """
    names = names | {_REPLACED_MODULES: remove_modules(package)}
    namespaces = {package: names} | {f"{package}.{name}": namespace for name, namespace in submodules.items()}
    parents = {name.rpartition(".")[0] for name in namespaces}
    for name, namespace in namespaces.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=name in parents))
        vars(module).update(namespace)
        parent, _, attribute = name.rpartition(".")
        if parent:
            vars(sys.modules[parent]).setdefault(attribute, module)


@contextmanager
def hide_package(package: str) -> Iterator[None]:
    """In this context, importing the installed ``package`` gives the real one, or raises an ImportError."""
    replaced = getattr(sys.modules[package], _REPLACED_MODULES)
    with Patches() as patches:
        patches.track_imports(package)
        remove_modules(package)
        sys.modules.update({package: None} | replaced)
        yield


def install_operators(patches: Patches, package: str, operators: Mapping[str, Callable[..., Any]]) -> None:
    """Add functions to ``torch.ops.<package>``. A real package keeps its operators, because PyG may be using them."""
    namespace = getattr(torch.ops, package)
    for name, operator in operators.items():
        if not hasattr(namespace, name):
            patches.set_attribute(namespace, name, operator)


def select_names(owner: object, names: str) -> Namespace:
    """The attributes of ``owner`` that are listed in ``names``, separated by spaces."""
    return {name: getattr(owner, name) for name in names.split()}


def get_cuda_version() -> int:
    """torch's CUDA version in the form 13000 for 13.0, or -1 without CUDA."""
    if torch.version.cuda is None:
        return -1
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    return 1000 * major + 10 * minor


def build_testing_names(grad_dtypes: list[torch.dtype]) -> Namespace:
    """The submodule ``testing``, which test suites of dependent projects import."""

    def get_attribute(name: str) -> list[torch.device]:
        if name != "devices":
            raise AttributeError(f"module 'testing' has no attribute {name!r}")
        # Evaluated on demand, because querying CUDA makes it unusable in forked workers.
        return [torch.device("cpu"), *([torch.device("cuda:0")] if torch.cuda.is_available() else [])]

    def create_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        return None if x is None else torch.tensor(x, dtype=dtype, device=device)

    return {
        "reductions": ["sum", "add", "mean", "min", "max"],
        "dtypes": [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64],
        "grad_dtypes": grad_dtypes,
        "tensor": create_tensor,
        "__getattr__": get_attribute,
    }
