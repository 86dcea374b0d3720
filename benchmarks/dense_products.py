"""SpMM, its backward, min and max, and SDDMM: for each, gnnsparse's call, the peers' calls and an error measure."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import gnnsparse
from benchmarks import cusparse
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor

SAMPLED_ROWS = 200
MAX_GATHERED_ELEMENTS = 1 << 28  # for the peer that materialises (nnz, features)
WARM_UP_CALLS = 4  # fills the caches
Prepare = Callable[[], Callable[[], Any]]


class Graph:
    """A pattern in the forms that the peers take, and a sample of its rows to check results on."""

    def __init__(self, adj: SparseTensor) -> None:
        self.adj = adj
        rowptr, col, _ = adj.csr()
        self.rowptr, self.col, lengths = rowptr.int(), col.int(), rowptr.diff()
        # On CUDA, embedding_bag's gradient uses a warp per entry, and crashes if the thread count exceeds 32 bits.
        self.bag_has_weight_gradient = col.is_cpu or 32 * len(col) < 2**31
        random_rows = torch.randint(len(lengths), (SAMPLED_ROWS,), device=col.device)
        self.sample = torch.cat([random_rows, lengths.argmax()[None]]).unique()
        self.sample_entries = torch.cat([torch.arange(*rowptr[row : row + 2].tolist()) for row in self.sample]).to(col)
        self.sample_row = torch.repeat_interleave(lengths[self.sample])  # indices into `sample`

    @cached_property
    def row(self) -> Tensor:
        return self.adj.storage.row().int()

    def to_torch_csr(self, value: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(self.rowptr, self.col, value, self.adj.sparse_sizes(), check_invariants=False)

    def gather_sources(self, x: Tensor) -> Tensor:
        return x.detach()[self.col[self.sample_entries]].double()

    def compute_reference(self, value: Tensor | None, x: Tensor, reduce: str) -> Tensor:
        """The sampled rows of a product, in float64."""
        terms = (
            self.gather_sources(x)
            if value is None
            else self.gather_sources(x) * value.detach()[self.sample_entries, None]
        )
        index = self.sample_row[:, None].expand_as(terms)
        return terms.new_zeros(len(self.sample), x.size(1)).scatter_reduce(0, index, terms, reduce, include_self=False)


class Comparison(NamedTuple):
    gnnsparse_call: Callable[[], Any]
    peers: dict[str, Prepare]
    compute_error: Callable[[Any], float]  # the relative error of any implementation's result


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.detach().double() - expected).norm() / expected.norm())


def _compute_gradient_error(out: Tensor, grad: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> float:
    """``out`` is homogeneous in each input, so each input times its gradient sums to ``out`` times ``grad``."""
    terms = out.detach().float() * grad
    total = terms.sum(dtype=torch.float64)
    sums = [(x.detach().float() * dx).sum(dtype=torch.float64) for x, dx in zip(inputs, gradients, strict=True)]
    return max(float((actual - total).abs() / terms.norm()) for actual in sums) / 4  # four standard deviations


def _call_embedding_bag(graph: Graph, x: Tensor, value: Tensor | None = None, mode: str = "sum") -> Tensor:
    return embedding_bag(graph.col, x, graph.rowptr, mode=mode, per_sample_weights=value, include_last_offset=True)


def _build_cusparse_peers(rowptr: Tensor, col: Tensor, value: Tensor, x: Tensor) -> dict[str, Prepare]:
    return {
        f"cuSPARSE {name}": partial(cusparse.prepare_spmm, rowptr, col, value, x, algorithm)
        for name, algorithm in cusparse.SPMM_ALGORITHMS.items()
    }


def build_forward_case(graph: Graph, value: Tensor, x: Tensor, _: Tensor) -> Comparison:
    adj, expected = graph.adj.set_value(value), graph.compute_reference(value, x, "sum")
    peers: dict[str, Prepare] = {"embedding_bag": lambda: partial(_call_embedding_bag, graph, x, value)}
    if x.is_cuda:
        peers = _build_cusparse_peers(graph.rowptr, graph.col, value, x)
    return Comparison(lambda: adj @ x, peers, lambda out: compute_relative_error(out[graph.sample], expected))


def build_backward_case(graph: Graph, value: Tensor, x: Tensor, grad: Tensor) -> Comparison:
    """The gradients to features and values, after a forward pass that is not timed."""
    value, x = value.detach().requires_grad_(), x.detach().requires_grad_()
    out = graph.adj.set_value(value) @ x

    def prepare_backward(result: Tensor, weights: Tensor = value) -> Callable[[], Sequence[Tensor]]:
        return lambda: torch.autograd.grad(result, (weights, x), grad, retain_graph=True)

    def prepare_torch_csr() -> Callable[[], Sequence[Tensor]]:
        csr = graph.to_torch_csr(value.detach()).requires_grad_()
        return prepare_backward(torch.sparse.mm(csr, x, "sum"), csr)

    def prepare_with_sddmm(transposed_spmm: Prepare) -> Callable[[], Sequence[Tensor]]:
        compute_value_grad, compute_x_grad = cusparse.prepare_sddmm(graph.rowptr, graph.col, grad, x), transposed_spmm()
        return lambda: (compute_value_grad(), compute_x_grad())

    peers: dict[str, Prepare] = {}
    if graph.bag_has_weight_gradient:
        peers["embedding_bag"] = lambda: prepare_backward(_call_embedding_bag(graph, x, value))
    if x.is_cuda and x.dtype == torch.float32:  # cuSPARSE runs without autograd, on pre-transposed values
        colptr, row, csc_value = graph.adj.set_value(value.detach()).csc()
        assert csc_value is not None
        transposed = _build_cusparse_peers(colptr.int(), row.int(), csc_value, grad)
        peers |= {name: partial(prepare_with_sddmm, prepare) for name, prepare in transposed.items()}
    elif x.is_cpu:
        peers["torch CSR"] = prepare_torch_csr

    def compute_error(gradients: Sequence[Tensor]) -> float:
        dense = [actual if actual.layout == torch.strided else actual.values() for actual in gradients]
        return _compute_gradient_error(out, grad, (value, x), dense)

    return Comparison(prepare_backward(out), peers, compute_error)


def build_extremum_case(reduce: str, graph: Graph, value: Tensor, x: Tensor, grad: Tensor) -> Comparison:
    """Unweighted, forward and backward."""
    x, expected = x.detach().requires_grad_(), graph.compute_reference(None, x, f"a{reduce}")

    def prepare_forward_and_backward(product: Callable[[], Tensor]) -> Callable[[], Sequence[Tensor]]:
        return lambda: (out := product(), *torch.autograd.grad(out, x, grad))

    def call_bag() -> Tensor:
        return (
            _call_embedding_bag(graph, x, mode="max")
            if reduce == "max"
            else -_call_embedding_bag(graph, -x, mode="max")
        )

    peers: dict[str, Prepare] = {"embedding_bag": lambda: prepare_forward_and_backward(call_bag)}
    if len(graph.col) * x.size(1) <= MAX_GATHERED_ELEMENTS:
        row, col, _ = graph.adj.coo()
        index = row[:, None].expand(-1, x.size(1))
        peers["scatter_reduce"] = lambda: prepare_forward_and_backward(
            lambda: torch.zeros_like(x).scatter_reduce_(
                0, index, x.index_select(0, col), f"a{reduce}", include_self=False
            )
        )
    if x.is_cpu:
        ones = graph.to_torch_csr(torch.ones_like(value))
        peers["torch CSR"] = lambda: prepare_forward_and_backward(lambda: torch.sparse.mm(ones, x, f"a{reduce}"))

    def compute_error(result: Sequence[Tensor]) -> float:
        return max(
            compute_relative_error(result[0][graph.sample], expected),
            _compute_gradient_error(result[0], grad, [x], result[1:]),
        )

    return Comparison(prepare_forward_and_backward(lambda: graph.adj.matmul(x, reduce)), peers, compute_error)


def build_sddmm_case(graph: Graph, value: Tensor, right: Tensor, left: Tensor) -> Comparison:
    expected = (left[graph.sample][graph.sample_row] * graph.gather_sources(right)).sum(1)
    weights_backward = torch.ops.aten._embedding_bag_per_sample_weights_backward
    peers: dict[str, Prepare] = {}
    if graph.bag_has_weight_gradient:
        arguments = left, right, graph.col, graph.rowptr[:-1], graph.row, 0
        peers["embedding_bag's weight gradient"] = lambda: partial(weights_backward, *arguments)
    if left.dtype == torch.float32 and left.is_cuda:
        peers["cuSPARSE"] = partial(cusparse.prepare_sddmm, graph.rowptr, graph.col, left, right)
    elif left.dtype == torch.float32:
        csr = graph.to_torch_csr(value)
        peers["sampled_addmm"] = lambda: lambda: torch.sparse.sampled_addmm(csr, left, right.t(), beta=0).values()
    return Comparison(
        lambda: gnnsparse.sddmm(graph.adj, left, right).storage.value(),
        peers,
        lambda out: compute_relative_error(out[graph.sample_entries], expected),
    )


OPERATIONS: dict[str, Callable[[Graph, Tensor, Tensor, Tensor], Comparison]] = {
    "forward": build_forward_case,
    "backward": build_backward_case,
    "max": partial(build_extremum_case, "max"),
    "min": partial(build_extremum_case, "min"),
    "sddmm": build_sddmm_case,
}


def prepare_implementations(comparison: Comparison, dtype: torch.dtype, label: str) -> dict[str, Callable[[], Any]]:
    """The implementations that support the case, warmed up and checked."""
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    for _ in range(WARM_UP_CALLS):
        comparison.gnnsparse_call()
    if not (error := comparison.compute_error(comparison.gnnsparse_call())) <= tolerance:
        raise SystemExit(f"{label}: gnnsparse is wrong, with a relative error of {error:.2g}")
    implementations = {"gnnsparse": comparison.gnnsparse_call}
    for name, prepare in comparison.peers.items():
        try:
            call = prepare()
            error = comparison.compute_error(call())
        except NotImplementedError:  # the peer lacks this dtype
            continue
        if not error <= 10 * tolerance:  # it is still timed
            print(f"{label}: {name} has a relative error of {error:.2g}")
        implementations[name] = call
    return implementations


def measure_graph(
    name: str,
    adj: SparseTensor,
    operations: Sequence[str],
    dtypes: dict[str, torch.dtype],
    widths: Sequence[int],
    budget: float,
) -> Iterator[Measurement]:
    graph, device = Graph(adj), adj.device().type
    for dtype_name, dtype in dtypes.items():
        value = torch.rand(adj.nnz(), device=device).to(dtype)
        for width in widths:
            x, grad = (torch.randn(adj.size(0), width, device=device).to(dtype) for _ in range(2))
            for operation in operations:
                case = f"{dtype_name} {width}"
                comparison = OPERATIONS[operation](graph, value, x, grad)
                times = time_implementations(
                    prepare_implementations(comparison, dtype, f"{operation}, {name}, {case}"), device, budget
                )
                del comparison
                yield from compare_with_best_peer(operation, name, case, times)
