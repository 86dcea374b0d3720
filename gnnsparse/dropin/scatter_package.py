"""The modules and operators of torch_scatter 2.1.2."""

import torch
from torch import Tensor

from gnnsparse import scatter
from gnnsparse.dropin import alias
from gnnsparse.dropin.patches import Patches

NAME, VERSION = "torch_scatter", "2.1.2"
_SUBMODULES = {
    "scatter": "scatter scatter_sum scatter_add scatter_mul scatter_mean scatter_min scatter_max",
    "segment_coo": "segment_coo segment_sum_coo segment_add_coo segment_mean_coo segment_min_coo segment_max_coo "
    "gather_coo",
    "segment_csr": "segment_csr segment_sum_csr segment_add_csr segment_mean_csr segment_min_csr segment_max_csr "
    "gather_csr",
    "composite": "scatter_std scatter_logsumexp scatter_softmax scatter_log_softmax",
    "composite.std": "scatter_std",
    "composite.logsumexp": "scatter_logsumexp",
    "composite.softmax": "scatter_softmax scatter_log_softmax",
}
# Each takes the arguments of the function of the same name.
_OPERATORS = (
    "scatter_sum scatter_mul scatter_mean scatter_min scatter_max "
    "segment_sum_coo segment_mean_coo segment_min_coo segment_max_coo gather_coo "
    "segment_sum_csr segment_mean_csr segment_min_csr segment_max_csr gather_csr"
)


def install(patches: Patches) -> None:
    alias.import_real_package(NAME)
    submodules = {module: alias.select_names(scatter, names) for module, names in _SUBMODULES.items()}
    submodules["scatter"]["broadcast"] = broadcast
    submodules["utils"] = {"broadcast": broadcast}
    submodules["testing"] = alias.build_testing_names([torch.float32, torch.float64])
    names = {name: getattr(scatter, name) for name in scatter.__all__}
    names.update(__all__=list(names), __version__=VERSION, cuda_version=alias.get_cuda_version())
    alias.install_package(NAME, names, submodules)
    alias.install_operators(
        patches, NAME, alias.select_names(scatter, _OPERATORS) | {"cuda_version": alias.get_cuda_version}
    )


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand ``src`` to the shape of ``other``. A vector lies along ``dim``; other tensors align at dimension 0."""
    leading_count = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    trailing_count = other.dim() - src.dim() - leading_count
    return src[(None,) * leading_count + (...,) + (None,) * trailing_count].expand_as(other)
