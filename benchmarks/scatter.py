"""gnnsparse.scatter against torch_scatter or, where that is not installed, torch's own functions, as PyG uses them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.dense_products import WARM_UP_CALLS
from benchmarks.peers import import_if_installed
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.structure import check_equal
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor, scatter

WIDTHS = (1, 32)


class NativeTorch:
    """torch_scatter's signatures on torch's functions, along dimension 0 of a matrix."""

    @staticmethod
    def scatter(src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str = "sum") -> Tensor:
        out, index = src.new_zeros(dim_size, src.size(1)), index[:, None].expand_as(src)
        if reduce == "sum":
            return out.scatter_add_(0, index, src)
        return out.scatter_reduce_(0, index, src, {"max": "amax"}.get(reduce, reduce), include_self=False)

    @classmethod
    def scatter_softmax(cls, src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
        weights = (src - cls.scatter(src.detach(), index, 0, dim_size, "max").index_select(0, index)).exp()
        return weights / cls.scatter(weights, index, 0, dim_size).index_select(0, index)

    @staticmethod
    def segment_csr(src: Tensor, indptr: Tensor) -> Tensor:
        return torch.segment_reduce(src, "sum", offsets=indptr)

    @staticmethod
    def gather_csr(src: Tensor, indptr: Tensor) -> Tensor:
        return src.repeat_interleave(indptr.diff(), 0)


def _run_forward_and_backward(call: Callable[[Any, Tensor], Tensor], library: Any, src: Tensor) -> Tensor:
    src = src.detach().requires_grad_()
    out = call(library, src)
    return torch.autograd.grad(out, src, out.detach())[0]


def measure_graph(name: str, adj: SparseTensor, budget: float) -> Iterator[Measurement]:
    """One item for each entry: in shuffled order for the scatters, and sorted for the segments."""
    node_count, device, indptr = adj.size(0), adj.device(), adj.storage.rowptr()
    index = adj.storage.row()[torch.randperm(adj.nnz(), device=device)]
    peer = import_if_installed("torch_scatter")
    libraries = {"gnnsparse": scatter, **({"torch": NativeTorch} if peer is None else {"torch_scatter": peer})}
    calls: dict[str, Callable[[Any, Tensor], Tensor]] = {
        "scatter sum": lambda library, src: library.scatter(src, index, 0, dim_size=node_count),
        "scatter mean": lambda library, src: library.scatter(src, index, 0, dim_size=node_count, reduce="mean"),
        "scatter max": lambda library, src: library.scatter(src, index, 0, dim_size=node_count, reduce="max"),
        "scatter_softmax": lambda library, src: library.scatter_softmax(src, index, 0, dim_size=node_count),
        "segment_csr": lambda library, src: library.segment_csr(src, indptr),
        "segment_csr, new pointers": lambda library, src: library.segment_csr(src, indptr.clone()),
        "gather_csr": lambda library, src: library.gather_csr(src, indptr),
        "gather_csr, new pointers": lambda library, src: library.gather_csr(src, indptr.clone()),
    }
    if peer is not None:
        row = adj.storage.row()
        calls |= {
            "scatter_std": lambda library, src: library.scatter_std(src, index, 0, dim_size=node_count),
            "scatter_logsumexp": lambda library, src: library.scatter_logsumexp(src, index, 0, dim_size=node_count),
            "segment_coo": lambda library, src: library.segment_coo(src, row, dim_size=node_count),
            "gather_coo": lambda library, src: library.gather_coo(src, row),
            "segment_max_csr": lambda library, src: library.segment_max_csr(src, indptr)[0],
        }
    for width in WIDTHS:
        src = torch.rand(max(adj.nnz(), node_count), width, device=device)
        for title, call in calls.items():
            case_src = src[: node_count if title.startswith("gather") else adj.nnz()]
            for passes, run in (("", call), (" and backward", partial(_run_forward_and_backward, call))):
                implementations = {key: partial(run, library, case_src) for key, library in libraries.items()}
                results = {key: implementation() for key, implementation in implementations.items()}
                # torch shares the gradient among ties, and torch_scatter's is NaN where the deviation is 0.
                if not (passes and title == ("scatter max" if peer is None else "scatter_std")):
                    check_equal(f"{title}{passes}, {name}", results)
                del results
                for _ in range(WARM_UP_CALLS):
                    implementations["gnnsparse"]()
                times = time_implementations(implementations, device.type, budget)
                yield from compare_with_best_peer("scatter", title + passes, f"{name} {width}", times)
