"""The modules and operators of torch_sparse 0.6.18. What gnnsparse lacks is delegated to the real package."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

import gnnsparse
from gnnsparse.dropin import alias, pickles, sparse_functions, sparse_operators
from gnnsparse.dropin.neighbors import neighbor_sample
from gnnsparse.dropin.patches import Patches
from gnnsparse.storage import CACHED_KEYS, SparseStorage
from gnnsparse.tensor import SparseTensor

NAME, VERSION = "torch_sparse", "0.6.18"
# The top-level names of gnnsparse, by the submodule in which torch_sparse defines them.
_SUBMODULES = {
    "add": "add add_ add_nnz add_nnz_",
    "bandwidth": "reverse_cuthill_mckee",
    "cat": "cat",
    "coalesce": "coalesce",
    "convert": "to_torch_sparse from_torch_sparse to_scipy from_scipy",
    "diag": "remove_diag set_diag fill_diag get_diag",
    "eye": "eye",
    "index_select": "index_select index_select_nnz",
    "masked_select": "masked_select masked_select_nnz",
    "matmul": "matmul",
    "mul": "mul mul_ mul_nnz mul_nnz_",
    "narrow": "narrow __narrow_diag__",
    "permute": "permute",
    "reduce": "sum mean min max",
    "rw": "random_walk",
    "saint": "saint_subgraph",
    "sample": "sample sample_adj",
    "select": "select",
    "spadd": "spadd",
    "spspmm": "spspmm",
    "transpose": "t transpose",
}
# The names that only these submodules have.
_SUBMODULE_FUNCTIONS = {
    "cat": "cat_first cat_second cat_diag",
    "matmul": "spmm spmm_sum spmm_add spmm_mean spmm_min spmm_max spspmm spspmm_sum spspmm_add",
    "reduce": "reduction",
    "storage": "get_layout layouts",
    "utils": "index_sort is_scalar Final",
}
_OPERATORS = (
    "ind2ptr ptr2ind non_diag_mask relabel relabel_one_hop random_walk saint_subgraph sample_adj "
    "spmm_sum spmm_mean spmm_min spmm_max"
)
_SAMPLER_OPERATORS = ("ego_k_hop_sample_adj", "hetero_neighbor_sample", "hetero_temporal_neighbor_sample", "hgt_sample")
_METIS_OPERATORS = ("partition", "partition2", "mt_partition")


def install(patches: Patches) -> None:
    real_package = alias.import_real_package(NAME)
    metis = _get_metis_functions(real_package)
    names = {name: getattr(gnnsparse, name) for name in gnnsparse.__all__}
    names.update(spmm=sparse_functions.spmm_coordinates, partition=metis["partition"], __version__=VERSION)
    names.update(__all__=[name for name in names if name != "nn"], cuda_version=alias.get_cuda_version())
    alias.install_package(NAME, names, _build_submodules(metis))

    operators = alias.select_names(sparse_operators, _OPERATORS) | {"cuda_version": alias.get_cuda_version}
    operators |= {name: _make_missing(name, ImportError) for name in _SAMPLER_OPERATORS}
    # After a RuntimeError, PyG's ClusterData tries another METIS binding.
    operators |= {name: _make_missing(name, RuntimeError) for name in _METIS_OPERATORS}
    alias.install_operators(patches, NAME, operators)
    patches.set_attribute(torch.ops.torch_sparse, "neighbor_sample", neighbor_sample)

    patches.set_attribute(SparseTensor, "partition", metis["partition"])
    patches.set_attribute(SparseTensor, "spmm", sparse_functions.spmm)
    patches.set_attribute(SparseTensor, "spspmm", sparse_functions.spspmm)
    _patch_storage(patches)
    pickles.install(patches)


def _build_submodules(metis: alias.Namespace) -> dict[str, alias.Namespace]:
    submodules = {module: alias.select_names(gnnsparse, names) for module, names in _SUBMODULES.items()}
    for module, names in _SUBMODULE_FUNCTIONS.items():
        submodules.setdefault(module, {}).update(alias.select_names(sparse_functions, names))
    submodules["storage"] |= alias.select_names(SparseStorage, "share_memory_ is_shared")
    submodules["tensor"] = alias.select_names(SparseTensor, "share_memory_ is_shared to cpu cuda from_scipy to_scipy")
    submodules["metis"] = metis
    submodules["spmm"] = {"spmm": sparse_functions.spmm_coordinates}
    submodules["testing"] = alias.build_testing_names([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    submodules["typing"] = {"pyg_lib": object, "WITH_PYG_LIB": False, "WITH_INDEX_SORT": False}
    # torch_sparse's submodules import the two classes, and some programs import them from there.
    classes = alias.select_names(gnnsparse, "SparseTensor SparseStorage")
    return {module: classes | names for module, names in submodules.items()}


def _patch_storage(patches: Patches) -> None:
    # torch_sparse's callers, PyG among them, pass trust_data=True with is_sorted=True where only the rows are sorted.
    patches.set_attribute(SparseStorage, "allows_trust_data", False)
    patches.set_attribute(SparseStorage, "_value", property(SparseStorage.value, _assign_value))
    for key in CACHED_KEYS:  # They are derived from the indices, so an assignment is ignored, as in the constructor.
        patches.set_attribute(SparseStorage, f"_{key}", property(lambda _: None, lambda _, cached: None))


def _assign_value(storage: SparseStorage, value: torch.Tensor | None) -> None:
    storage.set_value_(value)


def _get_metis_functions(real_package: ModuleType | None) -> alias.Namespace:
    if real_package is None:
        return {name: _make_missing(name, ImportError) for name in ("partition", "weight2metis")}
    return {"partition": _make_delegate(real_package, "partition"), "weight2metis": real_package.metis.weight2metis}


def _make_missing(name: str, error_class: type[Exception]) -> Callable[..., NoReturn]:
    def raise_error(*args: Any, **kwargs: Any) -> NoReturn:
        raise error_class(
            f"gnnsparse has no {name}: it requires 'torch-sparse', or for PyG's neighbour loaders 'pyg-lib'"
        )

    return raise_error


def _make_delegate(real_package: ModuleType, name: str) -> Callable[..., Any]:
    def convert_result(result: Any) -> Any:
        if isinstance(result, real_package.SparseTensor):
            rowptr, col, value = result.csr()
            return SparseTensor(None, rowptr, col, value, result.sparse_sizes())
        return tuple(map(convert_result, result)) if isinstance(result, tuple) else result

    def call_real_method(src: SparseTensor, *args: Any, **kwargs: Any) -> Any:
        converted = real_package.SparseTensor(None, *src.csr(), src.sparse_sizes(), True, True)
        return convert_result(getattr(converted, name)(*args, **kwargs))

    return call_real_method
