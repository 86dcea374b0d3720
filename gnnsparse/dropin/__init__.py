"""Installs gnnsparse under the names ``torch_sparse`` and ``torch_scatter``. Only ``gnnsparse.pyg`` imports this."""

import sys

from gnnsparse.dropin import alias, scatter_package, sparse_package
from gnnsparse.dropin.patches import Patches

__all__ = ["install"]


def install() -> None:
    """Make ``import torch_sparse`` and ``import torch_scatter`` give gnnsparse, for the rest of the process.

    This covers their submodules, their ``torch.ops`` and torch_sparse's pickles. Call it before anything imports
    torch_sparse. A program that uses PyG calls ``gnnsparse.pyg.enable()`` instead, which includes it. If it raises, it
    undoes its changes. A second call does nothing.

    Raises:
        RuntimeError: The real ``torch_sparse`` is already imported.
    """
    with Patches() as patches:
        apply_patches(patches)
        patches.pop_all()


def apply_patches(patches: Patches) -> None:
    """Implement ``install()``, and record the changes in ``patches``."""
    if alias.is_installed(sparse_package.NAME):
        return
    if sys.modules.get(sparse_package.NAME) is not None:
        raise RuntimeError(
            "gnnsparse was installed too late: torch_sparse is already imported, and has bound another SparseTensor. "
            "Call gnnsparse.dropin.install() or gnnsparse.pyg.enable() before anything imports torch_sparse"
        )
    patches.track_imports(scatter_package.NAME)
    patches.track_imports(sparse_package.NAME)
    # In this order, so that a real torch_sparse binds the real torch_scatter.
    sparse_package.install(patches)
    scatter_package.install(patches)
