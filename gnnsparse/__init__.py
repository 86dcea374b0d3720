"""Sparse message passing for PyTorch on its own CPU and CUDA kernels."""

from importlib import import_module
from pkgutil import extend_path
from types import ModuleType

# In a checkout this directory shadows the installed package, which has the extension, models and datasets.
__path__ = extend_path(__path__, __name__)

from gnnsparse import nn, pytree  # noqa: F401
from gnnsparse.block import Block
from gnnsparse.coordinates import (
    coalesce,
    eye,
    from_scipy,
    from_torch_sparse,
    spadd,
    spmm,
    spspmm,
    to_scipy,
    to_torch_sparse,
    transpose,
)
from gnnsparse.functional import (
    __narrow_diag__,
    add,
    add_,
    add_nnz,
    add_nnz_,
    cat,
    empty_like,
    fill_diag,
    get_diag,
    index_select,
    index_select_nnz,
    masked_select,
    masked_select_nnz,
    matmul,
    max,
    mean,
    min,
    mul,
    mul_,
    mul_nnz,
    mul_nnz_,
    narrow,
    permute,
    randn_like,
    random_walk,
    remove_diag,
    reverse_cuthill_mckee,
    saint_subgraph,
    sample,
    sample_adj,
    sddmm,
    select,
    set_diag,
    softmax,
    sum,
    t,
)
from gnnsparse.module import SparseModule
from gnnsparse.ops import attention_operators, decompositions, operators  # noqa: F401
from gnnsparse.storage import SparseStorage
from gnnsparse.tensor import SparseTensor

__all__ = [
    "Block",
    "SparseModule",
    "SparseStorage",
    "SparseTensor",
    "__narrow_diag__",
    "add",
    "add_",
    "add_nnz",
    "add_nnz_",
    "cat",
    "coalesce",
    "empty_like",
    "eye",
    "fill_diag",
    "from_scipy",
    "from_torch_sparse",
    "get_diag",
    "index_select",
    "index_select_nnz",
    "masked_select",
    "masked_select_nnz",
    "matmul",
    "max",
    "mean",
    "min",
    "mul",
    "mul_",
    "mul_nnz",
    "mul_nnz_",
    "narrow",
    "nn",
    "permute",
    "randn_like",
    "random_walk",
    "remove_diag",
    "reverse_cuthill_mckee",
    "saint_subgraph",
    "sample",
    "sample_adj",
    "sddmm",
    "select",
    "set_diag",
    "softmax",
    "spadd",
    "spmm",
    "spspmm",
    "sum",
    "t",
    "to_scipy",
    "to_torch_sparse",
    "transpose",
]

_LAZY_MODULES = ("distributed", "dropin", "io", "linalg", "pyg", "sampling", "scatter")


def __getattr__(name: str) -> ModuleType:
    """Imports a subpackage at first use, because some of them load SciPy or pandas."""
    if name in _LAZY_MODULES:
        try:
            return import_module(f"{__name__}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{__name__}.{name}":
                raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
