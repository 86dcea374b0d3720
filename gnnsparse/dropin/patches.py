"""Records changes to other packages, so that a failed ``install()`` or ``enable()`` can undo them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

_MISSING = object()


class Patches(ExitStack):
    """A context manager that undoes its changes on exit, unless ``pop_all()`` committed them."""

    def set_attribute(self, owner: object, name: str, value: Any) -> None:
        """Set ``owner.name`` to ``value``."""
        previous = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if previous is _MISSING:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, previous)

    def replace_function(self, package: str, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        """Rebind ``original`` in every loaded module of ``package`` that defines or imports it."""
        for module_name in _list_modules(package):
            module = sys.modules[module_name]
            if getattr(module, "__dict__", {}).get(original.__name__) is original:
                self.set_attribute(module, original.__name__, replacement)

    def track_imports(self, package: str) -> None:
        """Restore the current ``sys.modules`` entries of ``package`` on exit."""
        previous = {name: sys.modules[name] for name in _list_modules(package)}

        def restore_modules() -> None:
            remove_modules(package)
            sys.modules.update(previous)

        self.callback(restore_modules)

    def track_safe_globals(self) -> None:
        """Restore the current allowlist of ``torch.load(weights_only=True)`` on exit."""
        self.callback(torch.serialization.add_safe_globals, torch.serialization.get_safe_globals())
        self.callback(torch.serialization.clear_safe_globals)


def remove_modules(package: str) -> dict[str, Any]:
    """Remove ``package`` and its submodules from ``sys.modules``, and return those entries."""
    return {name: sys.modules.pop(name) for name in _list_modules(package)}


def _list_modules(package: str) -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] == package]
