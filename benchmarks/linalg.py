"""addmv, PageRank and direct solves, against MKL, cuSPARSE, torch's CSR and SciPy."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import MatrixRankWarning, spsolve
from torch import Tensor

from benchmarks import cusparse
from benchmarks.dense_products import Comparison, Graph, Prepare, compute_relative_error, prepare_implementations
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor, linalg
from gnnsparse.io import read_matrix_market

GRAPH_OPERATIONS = ("addmv", "pagerank")
SYSTEM_OPERATIONS = ("solve", "residuals")
DAMPING, PAGERANK_WIDTH, PAGERANK_ITERATIONS = 0.85, 40, 10
SCALES = {"unscaled": (1.0, 1.0), "alpha and beta": (DAMPING, 1 - DAMPING)}
RESIDUAL_COLUMNS = 32


def build_addmv_case(graph: Graph, alpha: float, beta: float, prepared: bool) -> Comparison:
    device, node_count = graph.col.device, graph.adj.size(0)
    value, x, y = (torch.rand(size, device=device) for size in (graph.adj.nnz(), node_count, node_count))
    adj, csr = graph.adj.set_value(value), graph.to_torch_csr(value)
    expected = alpha * graph.compute_reference(value, x[:, None], "sum")[:, 0] + beta * y[graph.sample]
    peers: dict[str, Prepare] = {"torch.addmv": lambda: partial(torch.addmv, y, csr, x, beta=beta, alpha=alpha)}
    if prepared and x.is_cuda:
        arguments = graph.rowptr, graph.col, value, x, y, alpha, beta
        peers = {
            f"cuSPARSE {name}": partial(cusparse.prepare_spmv, *arguments, algorithm)
            for name, algorithm in cusparse.SPMV_ALGORITHMS.items()
        }
    elif prepared:
        peers["MKL in place"] = lambda: partial(y.clone().addmv_, csr, x, beta=beta, alpha=alpha)
    gnnsparse_call = partial(linalg.addmv, y, adj, x, beta=beta, alpha=alpha)
    return Comparison(gnnsparse_call, peers, lambda out: compute_relative_error(out[graph.sample], expected))


def build_pagerank_case(graph: Graph, alpha: float, beta: float) -> Comparison:
    """The part of the damping that ``alpha`` and ``beta`` do not apply is multiplied into the operands beforehand."""
    device, node_count = graph.col.device, graph.adj.size(0)
    value = DAMPING / alpha / graph.adj.storage.colcount()[graph.col].float()
    # Dense, since powers of a one-hot start would time the processor's handling of subnormal numbers.
    restart = torch.rand(node_count, PAGERANK_WIDTH, device=device) * ((1 - DAMPING) / beta)
    csr = graph.to_torch_csr(value)

    def iterate(step: Callable[..., Tensor], matrix: Any, restart: Tensor = restart) -> Tensor:
        x = restart
        for _ in range(PAGERANK_ITERATIONS):
            x = step(restart, matrix, x, beta=beta, alpha=alpha)
        return x

    def step_without_mkl(restart: Tensor, csr: Tensor, x: Tensor, beta: float, alpha: float) -> Tensor:
        out = torch.sparse.mm(csr, x, "sum")
        return (out if alpha == 1 else out.mul_(alpha)).add_(restart, alpha=beta)

    peers: dict[str, Prepare] = {"torch.addmm": lambda: partial(iterate, torch.addmm, csr)}
    if device.type == "cpu":
        peers["torch.sparse.mm"] = lambda: partial(iterate, step_without_mkl, csr)
    expected = iterate(torch.addmm, graph.to_torch_csr(value.double()), restart[:, :2].double())
    gnnsparse_call = partial(iterate, linalg.addmm, graph.adj.set_value(value))
    return Comparison(gnnsparse_call, peers, lambda out: compute_relative_error(out[:, :2], expected))


def measure_graph(name: str, adj: SparseTensor, operations: Sequence[str], budget: float) -> Iterator[Measurement]:
    graph, comparisons = Graph(adj), {}
    if "addmv" in operations:
        comparisons |= {
            "addmv": partial(build_addmv_case, prepared=True),
            "addmv as torch calls it": partial(build_addmv_case, prepared=False),
        }
    if "pagerank" in operations:
        comparisons["pagerank"] = build_pagerank_case
    for operation, build_case in comparisons.items():
        for case, scales in SCALES.items():
            implementations = prepare_implementations(
                build_case(graph, *scales), torch.float32, f"{operation}, {name}, {case}"
            )
            yield from compare_with_best_peer(
                operation, name, case, time_implementations(implementations, adj.device().type, budget)
            )


def _build_grid_matrix(point_count: int, dim_count: int, stencil: Sequence[float]) -> Any:
    matrix = line = scipy.sparse.diags(stencil, [-1, 0, 1], (point_count, point_count))
    for _ in range(dim_count - 1):
        matrix = scipy.sparse.kronsum(matrix, line)
    return matrix.tocsr()


# Each has about 17,000 unknowns. The last two have no dominant diagonal.
SYSTEMS: dict[str, Callable[[], Any]] = {
    "Poisson 130²": lambda: _build_grid_matrix(130, 2, [-1.0, 2.0, -1.0]),
    "Poisson 130², fp32": lambda: _build_grid_matrix(130, 2, [-1.0, 2.0, -1.0]).astype(np.float32),
    "Poisson 26³": lambda: _build_grid_matrix(26, 3, [-1.0, 2.0, -1.0]),
    "convection 130²": lambda: _build_grid_matrix(130, 2, [-2.5, 2.0, 0.5]),
    "Helmholtz 130²": lambda: _build_grid_matrix(130, 2, [-1.0, 1.9, -1.0]),
}


def _compute_residual(matrix: Any, x: Tensor | np.ndarray, b: np.ndarray) -> float:
    x = x.numpy(force=True) if isinstance(x, Tensor) else x
    return float(np.linalg.norm(matrix @ x.astype(np.promote_types(x.dtype, np.float64)) - b) / np.linalg.norm(b))


def measure_solves(device: str, budget: float) -> Iterator[Measurement]:
    for name, build in SYSTEMS.items():
        matrix = build()
        A = SparseTensor.from_scipy(matrix).to(device)
        b = torch.randn(A.size(0), dtype=A.dtype(), device=device)
        b_array = b.numpy(force=True)
        implementations = {"first": partial(linalg.solve, A, b), "repeated": partial(linalg.factorize(A).solve, b)}
        peers = {
            f"spsolve on {layout.upper()}": partial(spsolve, matrix.asformat(layout), b_array)
            for layout in ("csr", "csc")
        }
        residuals = {
            implementation: _compute_residual(matrix, call(), b_array)
            for implementation, call in (implementations | peers).items()
        }
        if not all(residuals[variant] <= 3 * min(residuals[peer] for peer in peers) for variant in implementations):
            raise SystemExit(f"{name}: gnnsparse is wrong, with the residuals {residuals}")
        times = time_implementations(implementations | peers, device, budget)
        for variant in implementations:
            yield from compare_with_best_peer(
                f"{variant} solve", name, "time", {"gnnsparse": times[variant]} | {peer: times[peer] for peer in peers}
            )
        yield Measurement(
            "speedup from a cached factorization", name, "time", times["repeated"], "first solve", times["first"]
        )


def measure_residuals(directory: Path, device: str) -> Iterator[Measurement]:
    """Relative residuals on the square matrices in ``directory``, clamped from below to the unit roundoff."""
    for file in sorted(directory.glob("*.mtx*")):
        A, name = read_matrix_market(file), file.name.partition(".")[0]
        if not A.is_quadratic():
            continue
        matrix = A.to_scipy("csr") * np.float64(1)
        b = torch.randn(A.size(0), RESIDUAL_COLUMNS, dtype=torch.float64)
        try:
            solutions = {"gnnsparse": linalg.solve(A.to(device), b.to(device))}
        except linalg.SingularMatrixError:
            print(f"{name}: rejected as singular; its rank is {np.linalg.matrix_rank(matrix.toarray())} of {A.size(0)}")
            continue
        with warnings.catch_warnings(action="error", category=MatrixRankWarning):
            solutions |= {
                f"spsolve on {layout.upper()}": spsolve(matrix.asformat(layout), b.numpy()) for layout in ("csr", "csc")
            }
        residuals = {
            implementation: max(_compute_residual(matrix, x, b.numpy()), 2**-53)
            for implementation, x in solutions.items()
        }
        yield from compare_with_best_peer("residuals", name, "residual", residuals)
