"""Replaces the two PyG functions that would bypass gnnsparse's kernels for a sparse product."""

from functools import wraps
from importlib import import_module
from typing import Any

from torch import Tensor

from gnnsparse.dropin.patches import Patches
from gnnsparse.ops.spmm import REDUCTIONS
from gnnsparse.structure.convert import convert_edge_index
from gnnsparse.tensor import SparseTensor


def install(patches: Patches) -> None:
    original = import_module("torch_geometric.utils").spmm

    @wraps(original)
    def spmm(src: Any, other: Tensor, reduce: str = "sum") -> Tensor:
        # On the CPU, the original converts fixed values to a torch CSR tensor at each call.
        if isinstance(src, SparseTensor) and reduce in REDUCTIONS:
            return src.matmul(other, reduce)
        return original(src, other, reduce)

    patches.replace_function("torch_geometric", original, spmm)
    patches.set_attribute(import_module("torch_geometric.edge_index"), "_torch_sparse_spmm", _multiply_edge_index)


def _multiply_edge_index(
    input: Any, other: Tensor, value: Tensor | None = None, reduce: str = "sum", transpose: bool = False
) -> Tensor:
    """Implement ``EdgeIndex.matmul`` where PyG would call torch_sparse's operators."""
    shape = input.get_sparse_size(int(transpose)), other.size(-2 if other.dim() > 1 else 0)
    pattern, order = convert_edge_index(input._data, shape, "source_to_target" if transpose else "target_to_source")
    return SparseTensor._of(pattern, value, order).matmul(other, {"amin": "min", "amax": "max"}.get(reduce, reduce))
