"""Runs PyTorch Geometric on gnnsparse."""

import sys
from importlib.util import find_spec

from gnnsparse import dropin
from gnnsparse.dropin import alias
from gnnsparse.dropin.patches import Patches
from gnnsparse.nn.message_passing import MessagePassing
from gnnsparse.nn.pyg_base import inherit_from_pyg
from gnnsparse.pyg import compatibility, layers, products

__all__ = ["enable"]

_is_enabled = False


def enable() -> None:
    """Import PyG with gnnsparse in place of torch_sparse, for the rest of the process.

    Call it before anything imports PyG. It includes ``gnnsparse.dropin.install()``, but PyG keeps its own scatter
    functions. It also makes PyG 2.8 work on Python 3.15 and torch 2.16. If it raises, it undoes its changes. A second
    call does nothing.

    Raises:
        RuntimeError: ``torch_geometric`` or ``torch_sparse`` is already imported.
        ImportError: ``torch_geometric`` is not installed.
    """
    global _is_enabled
    if _is_enabled:
        return
    for package in ("torch_geometric", "torch_sparse"):
        if sys.modules.get(package) is not None and not alias.is_installed(package):
            raise RuntimeError(
                f"gnnsparse.pyg.enable() was called too late: {package} is already imported. "
                "Call it before anything imports torch_geometric or torch_sparse, as ogb's data sets do"
            )
    if any(name.startswith("torch_geometric.") for name in sys.modules):
        raise RuntimeError(
            "gnnsparse.pyg.enable() was called too late: an import of torch_geometric has failed, and left it partly "
            "loaded. Restart Python, and call enable() first"
        )
    if find_spec("torch_geometric") is None:
        raise ImportError("gnnsparse.pyg.enable() needs the package torch-geometric, which is not installed")

    with Patches() as patches:
        dropin.apply_patches(patches)
        # With torch_scatter, PyG would give a tied maximum's gradient to one item instead of sharing it, and its
        # reductions would validate their indices, which synchronizes a GPU and prevents CUDA graph capture.
        with alias.hide_package("torch_scatter"):
            compatibility.import_pyg(patches)
        compatibility.allow_data_classes()
        products.install(patches)
        layers.install(patches)
        inherit_from_pyg(MessagePassing)
        patches.pop_all()
    _is_enabled = True
