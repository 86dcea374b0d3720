"""Sparse times sparse. Every call computes the result's pattern. Operands are converted before the timing."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import scipy.sparse
import torch

from benchmarks.report import Measurement
from benchmarks.timing import Call, measure_peak_bytes, time_implementations
from gnnsparse import SparseTensor
from gnnsparse.kernels.capacity import get_total_memory

SAMPLED_ROWS = 50
# torch's CPU product leaks 8 bytes for each entry of its result, so larger cases each get a process.
MAX_TERMS_IN_PROCESS = 10_000_000
PEER_BYTES_PER_ENTRY = 32  # the peers hold several copies of a result


def _to_scipy(matrix: SparseTensor) -> scipy.sparse.csr_array:
    rowptr, col, value = matrix.cpu().csr()
    assert value is not None
    return scipy.sparse.csr_array((value.float().numpy(), col.int().numpy(), rowptr.int().numpy()), matrix.shape)


def _prepare_torch_csr(a: SparseTensor, b: SparseTensor) -> Call:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")  # again, in a new process
    left, right = (
        torch.sparse_csr_tensor(rowptr.int(), col.int(), value, a.shape, check_invariants=False)
        for rowptr, col, value in (a.csr(), b.csr())
    )
    return lambda: left @ right


def _prepare_scipy(a: SparseTensor, b: SparseTensor) -> Call:
    left, right = _to_scipy(a), _to_scipy(b)
    return lambda: (left @ right).sort_indices()


def _prepare_graphblas(a: SparseTensor, b: SparseTensor) -> Call:
    import graphblas  # only the CPU benchmark needs it

    graphblas.ss.config["nthreads"] = torch.get_num_threads()
    left, right = (graphblas.io.from_scipy_sparse(_to_scipy(matrix)) for matrix in (a, b))
    return lambda: (left @ right).new().wait("materialize")  # which sorts the result


PEERS: dict[str, dict[str, Callable[[SparseTensor, SparseTensor], Call]]] = {
    "cpu": {"MKL (torch CSR)": _prepare_torch_csr, "GraphBLAS": _prepare_graphblas, "SciPy": _prepare_scipy},
    "cuda": {"torch CSR": _prepare_torch_csr},
}


def _check_product(a: SparseTensor, b: SparseTensor, label: str) -> None:
    """Sampled rows, the longest among them, against SciPy in float64. Values are positive, so none cancel."""
    out = a @ b
    rowptr, col, value = out.csr()
    assert value is not None
    rows = [*torch.randint(a.size(0), (SAMPLED_ROWS,)).tolist(), int(rowptr.diff().argmax())]
    expected = _to_scipy(a)[rows].astype(np.float64) @ _to_scipy(b).astype(np.float64)
    expected.sort_indices()
    entry_ids = torch.cat([torch.arange(*rowptr[row : row + 2].tolist()) for row in rows]).to(col)
    tolerance = max(torch.finfo(value.dtype).eps, 1e-5)
    same_pattern = np.array_equal(col[entry_ids].cpu(), expected.indices)
    if not (same_pattern and np.allclose(value[entry_ids].double().cpu(), expected.data, rtol=tolerance, atol=0)):
        raise SystemExit(f"{label}: gnnsparse is wrong")


def _prepare_forward_and_backward(a: SparseTensor, b: SparseTensor, label: str) -> Call:
    a_value, b_value = (matrix.storage.value().detach().requires_grad_() for matrix in (a, b))
    grad = (a @ b).storage.value().uniform_()

    def call() -> Sequence[torch.Tensor]:
        out = (a.set_value(a_value) @ b.set_value(b_value)).storage.value()
        return out, *torch.autograd.grad(out, (a_value, b_value), grad)

    # The product is linear in each operand, so each times its gradient sums to the result times `grad`.
    pairs = zip(call(), (grad, a_value, b_value), strict=True)
    totals = [float((x.detach().float() * y.detach()).sum(dtype=torch.float64)) for x, y in pairs]
    if not np.allclose(totals, totals[0], rtol=max(torch.finfo(grad.dtype).eps, 1e-5)):
        raise SystemExit(f"{label}: gnnsparse's gradient is wrong")
    return call


def _count_terms(a: SparseTensor, b: SparseTensor) -> int:
    return int((a.storage.colcount() * b.storage.rowcount()).sum())


def _fits_in_memory(a: SparseTensor, b: SparseTensor) -> bool:
    return min(_count_terms(a, b), a.size(0) * b.size(1)) * PEER_BYTES_PER_ENTRY < get_total_memory(a.device())


def measure_graph(name: str, adj: SparseTensor, dtypes: dict[str, torch.dtype], budget: float) -> Iterator[Measurement]:
    device = adj.device().type
    for dtype_name, dtype in dtypes.items():
        a = adj.set_value((torch.rand(adj.nnz(), device=device) + 0.5).to(dtype))
        for product, b in {"A @ A": a, "A @ A.t()": a.t()}.items():
            case = f"{dtype_name} {product}"
            if not _fits_in_memory(a, b):
                print(f"{name}, {case}: skipped, since the peers' result would not fit")
            elif device == "cpu" and _count_terms(a, b) > MAX_TERMS_IN_PROCESS:
                with ProcessPoolExecutor(
                    1, get_context("spawn"), torch.set_num_threads, (torch.get_num_threads(),)
                ) as pool:
                    yield from pool.submit(_measure_case, name, case, a, b, budget).result()
            else:
                yield from _measure_case(name, case, a, b, budget)


def _measure_case(name: str, case: str, a: SparseTensor, b: SparseTensor, budget: float) -> list[Measurement]:
    device, label = a.device().type, f"{name}, {case}"
    _check_product(a, b, label)
    implementations: dict[str, Call] = {"gnnsparse": lambda: a @ b}
    # No CPU peer has a half type.
    for peer, prepare in PEERS[device].items() if device == "cuda" or a.dtype() == torch.float32 else ():
        try:
            (call := prepare(a, b))()
            implementations[peer] = call
        except (RuntimeError, ModuleNotFoundError) as error:  # python-graphblas is optional
            print(f"{label}: {peer} fails: {str(error).splitlines()[0][:90]}")
    times = time_implementations(
        {**implementations, "with backward": _prepare_forward_and_backward(a, b, label)}, device, budget
    )

    measurements = []
    for peer in list(implementations)[1:]:
        measurements.append(Measurement(f"spspmm, {peer}", name, case, times["gnnsparse"], peer, times[peer]))
        if device == "cuda":
            peak, peer_peak = (
                measure_peak_bytes(implementations["gnnsparse"]),
                measure_peak_bytes(implementations[peer]),
            )
            measurements.append(Measurement("spspmm, peak bytes", name, case, peak, peer, peer_peak))
    backward_title = "spspmm, time with backward (lower is better)"
    return [
        *measurements,
        Measurement(backward_title, name, case, times["gnnsparse"], "the forward pass", times["with backward"]),
    ]
