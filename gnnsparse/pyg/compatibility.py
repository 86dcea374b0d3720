"""Imports PyG 2.8 on versions of torch and Python that it does not support."""

import typing
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from gnnsparse.dropin.patches import Patches


def import_pyg(patches: Patches) -> None:
    """Import ``torch_geometric``. Each of the two patches is applied only if its error would occur."""
    patches.track_imports("torch_geometric")
    # Importing PyG adds to two registries of torch, which would reject or shadow the classes of a second import.
    patches.set_attribute(IterDataPipe, "functions", dict(IterDataPipe.functions))
    patches.track_safe_globals()
    with Patches() as during_import:
        # PyG passes two dataclasses to torch.jit.script at import; torch 2.16 has no such function.
        if not hasattr(torch.jit, "script"):
            during_import.set_attribute(torch.jit, "script", lambda cls: cls)
        import_module("torch_geometric")

    eval_type = import_module("torch_geometric.inspector").eval_type
    try:
        eval_type("int", {})
    except TypeError:  # Python 3.15 requires the type_params argument of typing._eval_type.
        patches.replace_function("torch_geometric", eval_type, _evaluate_type)


def allow_data_classes() -> None:
    """Let ``torch.load(weights_only=True)`` read ``Data`` and ``HeteroData``. PyG allows them, but not their parts."""
    data, storage = import_module("torch_geometric.data.data"), import_module("torch_geometric.data.storage")
    stores = [storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage]
    torch.serialization.add_safe_globals([data.DataEdgeAttr, data.DataTensorAttr, *stores])


def _evaluate_type(value: Any, namespace: dict[str, Any]) -> Any:
    annotation = typing.ForwardRef(value) if isinstance(value, str) else value
    return typing._eval_type(annotation, namespace, None, type_params=())  # type: ignore[attr-defined]
