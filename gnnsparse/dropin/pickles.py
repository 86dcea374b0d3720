"""Reads torch_sparse's pickles, which hold its objects' attributes. Saving still uses gnnsparse's format."""

from typing import Any

import torch

from gnnsparse._torch_compat import is_legacy_load_active
from gnnsparse.dropin.patches import Patches
from gnnsparse.storage import SparseStorage
from gnnsparse.tensor import SparseTensor

# The constructor's arguments, in order. The other attributes are caches, which are not trusted.
_STORAGE_FIELDS = ("_row", "_rowptr", "_col", "_value", "_sparse_sizes")


def install(patches: Patches) -> None:
    restore_storage, restore_tensor = SparseStorage.__setstate__, SparseTensor.__setstate__

    def set_storage_state(self: SparseStorage, state: Any) -> None:
        if _is_torch_sparse_state(state, "_col"):
            _restore_torch_sparse_storage(self, state)
        else:
            restore_storage(self, state)

    def set_tensor_state(self: SparseTensor, state: Any) -> None:
        if not _is_torch_sparse_state(state, "storage"):
            restore_tensor(self, state)
        elif isinstance(storage := state["storage"], SparseStorage) and hasattr(storage, "pattern"):
            self.storage = storage
        else:
            raise ValueError("this saved torch_sparse matrix is damaged: its storage is not a complete SparseStorage")

    patches.set_attribute(SparseStorage, "__setstate__", set_storage_state)
    patches.set_attribute(SparseTensor, "__setstate__", set_tensor_state)
    patches.track_safe_globals()
    torch.serialization.add_safe_globals(
        [(SparseStorage, "torch_sparse.storage.SparseStorage"), (SparseTensor, "torch_sparse.tensor.SparseTensor")]
    )


def _is_torch_sparse_state(state: Any, field: str) -> bool:
    return isinstance(state, dict) and field in state and "format" not in state


def _restore_torch_sparse_storage(storage: SparseStorage, state: dict[str, Any]) -> None:
    """Validates the entries. They are also sorted, because torch_sparse may hold unsorted columns."""
    if is_legacy_load_active():
        raise ValueError(
            "cannot read a torch_sparse matrix from torch.save's format before torch 1.6, whose tensors have no data "
            "while it is unpickled; load the file with torch_sparse and save it again with torch.save's defaults"
        )
    if missing := [field for field in _STORAGE_FIELDS if field not in state]:
        raise ValueError(f"this saved torch_sparse matrix is damaged: it lacks {', '.join(missing)}")
    try:
        if not isinstance(sizes := state["_sparse_sizes"], tuple | list) or None in sizes:
            raise TypeError(f"sparse_sizes must be two integers, (rows, columns); got {sizes!r}")
        SparseStorage.__init__(storage, *(state[field] for field in _STORAGE_FIELDS))
    except (TypeError, ValueError) as error:
        raise ValueError(f"this saved torch_sparse matrix is damaged: {error}") from None
