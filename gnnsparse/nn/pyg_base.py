"""Makes gnnsparse's layers instances of PyG's ``MessagePassing`` once PyG is imported.

PyG's explainers, ``to_hetero`` and ``get_num_hops`` find layers with ``isinstance``, and silently skip all others.
PyG's class has no metaclass with which to register a virtual subclass, so it becomes a real base class.
"""

import sys
from typing import Any

from torch import nn


def inherit_from_pyg(cls: type[nn.Module]) -> None:
    """Insert PyG's base class above ``cls`` without inheriting its behaviour. Do nothing if PyG is not imported."""
    if not hasattr(sys.modules.get("torch_geometric"), "nn"):
        return
    pyg_class: Any = sys.modules["torch_geometric"].nn.MessagePassing
    if issubclass(cls, pyg_class) or issubclass(pyg_class, cls):
        return

    class PyGBase(pyg_class):
        explain = None  # Both are properties in PyG.
        decomposed_layers = 1
        forward = nn.Module.forward  # PyG's returns None.
        __repr__ = nn.Module.__repr__

        def __init__(self) -> None:
            super(pyg_class, self).__init__()

        def __setstate__(self, state: dict[str, Any]) -> None:
            super(pyg_class, self).__setstate__(state)

    cls.__bases__ = (PyGBase,)
