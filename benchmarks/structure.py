"""SparseTensor's other operations against torch_sparse or, where that is not installed, torch's COO tensor and SciPy.

Here a table's rows are operations, and its columns graphs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import gnnsparse
from benchmarks.peers import import_if_installed
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations

MAX_DENSE_ELEMENTS = 1 << 24
BLOCK_COUNT = 32


class Operation(NamedTuple):
    """Each implementation takes the inputs, in which ``a`` and ``b`` are that library's matrices."""

    shared: Callable[[Any], Any]  # for gnnsparse and torch_sparse
    torch: Callable[[Any], Any] | None = None
    scipy: Callable[[Any], Any] | None = None


def _gather_values(matrix: Any) -> Any:
    """gnnsparse reorders a matrix's values at their first use. The peers do so at once, so it must be timed."""
    if isinstance(matrix, gnnsparse.SparseTensor):
        matrix.storage.read_value()
    return matrix


def _build_coo(index: torch.Tensor, value: torch.Tensor, sizes: Any) -> torch.Tensor:
    return torch.sparse_coo_tensor(index, value, sizes, check_invariants=False).coalesce()


def _select_entries(a: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.sparse_coo_tensor(a.indices()[:, mask], a.values()[mask], a.shape, is_coalesced=True)


def _remove_diagonal(a: torch.Tensor) -> torch.Tensor:
    return _select_entries(a, a.indices()[0] != a.indices()[1])


def _set_unit_diagonal(a: torch.Tensor) -> torch.Tensor:
    return (_remove_diagonal(a) + _build_coo(*gnnsparse.eye(a.size(0), device=a.device), a.shape)).coalesce()


def _scale_along(a: torch.Tensor, factors: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.sparse_coo_tensor(a.indices(), a.values() * factors[a.indices()[dim]], a.shape, is_coalesced=True)


def _reduce_along(a: torch.Tensor, dim: int, reduce: str) -> torch.Tensor:
    zeros = a.values().new_zeros(a.size(1 - dim))
    return zeros.scatter_reduce_(0, a.indices()[1 - dim], a.values(), reduce, include_self=reduce == "sum")


def _normalise(inputs: Any) -> Any:
    adj = inputs.a.fill_diag(1.0)
    scale = adj.sum(dim=1).rsqrt()
    return scale.view(-1, 1) * adj * scale.view(1, -1)


def _normalise_with_torch(inputs: Any) -> torch.Tensor:
    adj = _set_unit_diagonal(inputs.a)
    scale = _reduce_along(adj, 1, "sum").rsqrt()
    return _scale_along(_scale_along(adj, scale, 0), scale, 1)


OPERATIONS = {
    "from shuffled pairs": Operation(
        lambda inputs: _gather_values(
            inputs.library.SparseTensor.from_edge_index(inputs.shuffled, inputs.value, inputs.sizes)
        ),
        lambda inputs: _build_coo(inputs.shuffled, inputs.value, inputs.sizes),
        lambda inputs: scipy.sparse.csr_array((inputs.value, inputs.shuffled), inputs.sizes),
    ),
    "from sorted pairs": Operation(
        lambda inputs: inputs.library.SparseTensor.from_edge_index(inputs.index, inputs.value, inputs.sizes),
        lambda inputs: _build_coo(inputs.index, inputs.value, inputs.sizes),
        lambda inputs: scipy.sparse.csr_array((inputs.value, inputs.index), inputs.sizes),
    ),
    "from_dense": Operation(
        lambda inputs: inputs.library.SparseTensor.from_dense(inputs.dense),
        lambda inputs: inputs.dense.to_sparse(),
        lambda inputs: scipy.sparse.csr_array(inputs.dense),
    ),
    "from_scipy": Operation(lambda inputs: inputs.library.SparseTensor.from_scipy(inputs.scipy)),
    # gnnsparse caches the conversion of a torch tensor, so each call converts a new copy, which is timed too.
    "from a copy of torch COO": Operation(
        lambda inputs: inputs.library.SparseTensor.from_torch_sparse_coo_tensor(inputs.coo.clone())
    ),
    "from a copy of torch CSR": Operation(
        lambda inputs: inputs.library.SparseTensor.from_torch_sparse_csr_tensor(inputs.csr.clone())
    ),
    "eye": Operation(lambda inputs: inputs.library.SparseTensor.eye(inputs.node_count, device=inputs.value.device)),
    "to_dense": Operation(
        lambda inputs: inputs.corner.to_dense(),
        lambda inputs: inputs.corner.to_dense(),
        lambda inputs: inputs.corner.toarray(),
    ),
    "to_scipy": Operation(lambda inputs: inputs.a.to_scipy("csr")),
    "to torch COO": Operation(lambda inputs: inputs.a.to_torch_sparse_coo_tensor()),
    "to torch CSR": Operation(
        lambda inputs: inputs.a.to_torch_sparse_csr_tensor(), lambda inputs: inputs.a.to_sparse_csr()
    ),
    "coo": Operation(lambda inputs: inputs.a.coo()[0], None, lambda inputs: inputs.a.tocoo().row),
    "csc": Operation(
        lambda inputs: inputs.a.csc()[2],
        lambda inputs: inputs.a.to_sparse_csc().values(),
        lambda inputs: inputs.a.tocsc().data,
    ),
    "set_value": Operation(lambda inputs: inputs.a.set_value(inputs.value, "coo")),
    "t": Operation(
        lambda inputs: _gather_values(inputs.a.t()),
        lambda inputs: inputs.a.t().coalesce(),
        lambda inputs: inputs.a.T.tocsr(),
    ),
    "narrow rows": Operation(
        lambda inputs: inputs.a.narrow(0, 1, inputs.half),
        lambda inputs: inputs.a.narrow_copy(0, 1, inputs.half),
        lambda inputs: inputs.a[1 : inputs.half + 1],
    ),
    "narrow columns": Operation(
        lambda inputs: inputs.a.narrow(1, 1, inputs.half),
        lambda inputs: inputs.a.narrow_copy(1, 1, inputs.half),
        lambda inputs: inputs.a[:, 1 : inputs.half + 1],
    ),
    "index_select rows": Operation(
        lambda inputs: inputs.a.index_select(0, inputs.node_ids),
        lambda inputs: inputs.a.index_select(0, inputs.node_ids).coalesce(),
        lambda inputs: inputs.a[inputs.node_ids],
    ),
    "index_select columns": Operation(
        lambda inputs: inputs.a.index_select(1, inputs.node_ids),
        lambda inputs: inputs.a.index_select(1, inputs.node_ids).coalesce(),
        lambda inputs: inputs.a[:, inputs.node_ids].sorted_indices(),
    ),
    "masked_select rows": Operation(
        lambda inputs: inputs.a.masked_select(0, inputs.mask),
        lambda inputs: inputs.a.index_select(0, inputs.mask.nonzero()[:, 0]).coalesce(),
        lambda inputs: inputs.a[inputs.mask],
    ),
    "masked_select columns": Operation(
        lambda inputs: inputs.a.masked_select(1, inputs.mask),
        lambda inputs: inputs.a.index_select(1, inputs.mask.nonzero()[:, 0]).coalesce(),
        lambda inputs: inputs.a[:, inputs.mask],
    ),
    "index_select_nnz": Operation(
        lambda inputs: inputs.a.index_select_nnz(inputs.entry_ids, "coo"),
        lambda inputs: _select_entries(inputs.a, inputs.entry_ids),
    ),
    "masked_select_nnz": Operation(
        lambda inputs: inputs.a.masked_select_nnz(inputs.entry_mask, "coo"),
        lambda inputs: _select_entries(inputs.a, inputs.entry_mask),
    ),
    "permute": Operation(
        lambda inputs: inputs.a.permute(inputs.order),
        lambda inputs: _build_coo(inputs.order.argsort()[inputs.a.indices()], inputs.a.values(), inputs.sizes),
        lambda inputs: inputs.a[inputs.order][:, inputs.order].sorted_indices(),
    ),
    "cat rows": Operation(
        lambda inputs: inputs.library.cat([inputs.a, inputs.b], 0),
        lambda inputs: torch.cat([inputs.a, inputs.b]),
        lambda inputs: scipy.sparse.vstack([inputs.a, inputs.b]),
    ),
    "cat columns": Operation(
        lambda inputs: inputs.library.cat([inputs.a, inputs.b], 1),
        lambda inputs: torch.cat([inputs.a, inputs.b], 1).coalesce(),
        lambda inputs: scipy.sparse.hstack([inputs.a, inputs.b]),
    ),
    f"cat {BLOCK_COUNT} blocks": Operation(
        lambda inputs: inputs.library.cat(inputs.blocks, (0, 1)),
        None,
        lambda inputs: scipy.sparse.block_diag(inputs.blocks, "csr"),
    ),
    "get_diag": Operation(lambda inputs: inputs.a.get_diag(), None, lambda inputs: inputs.a.diagonal()),
    "remove_diag": Operation(lambda inputs: inputs.a.remove_diag(), lambda inputs: _remove_diagonal(inputs.a)),
    "set_diag": Operation(lambda inputs: inputs.a.set_diag(), lambda inputs: _set_unit_diagonal(inputs.a)),
    "a + b": Operation(
        lambda inputs: inputs.a + inputs.b,
        lambda inputs: (inputs.a + inputs.b).coalesce(),
        lambda inputs: inputs.a + inputs.b,
    ),
    "a * b": Operation(
        lambda inputs: inputs.a * inputs.b, lambda inputs: inputs.a * inputs.b, lambda inputs: inputs.a * inputs.b
    ),
    "scale rows": Operation(
        lambda inputs: inputs.a * inputs.scale.view(-1, 1), lambda inputs: _scale_along(inputs.a, inputs.scale, 0)
    ),
    "scale columns": Operation(
        lambda inputs: inputs.a * inputs.scale.view(1, -1), lambda inputs: _scale_along(inputs.a, inputs.scale, 1)
    ),
    "mul_nnz": Operation(lambda inputs: inputs.a.mul_nnz(inputs.value, "coo")),
    "sum": Operation(
        lambda inputs: inputs.a.sum(), lambda inputs: inputs.a.values().sum(), lambda inputs: inputs.a.sum()
    ),
    "sum rows": Operation(
        lambda inputs: inputs.a.sum(1), lambda inputs: _reduce_along(inputs.a, 1, "sum"), lambda inputs: inputs.a.sum(1)
    ),
    "sum columns": Operation(
        lambda inputs: inputs.a.sum(0), lambda inputs: _reduce_along(inputs.a, 0, "sum"), lambda inputs: inputs.a.sum(0)
    ),
    "max rows": Operation(lambda inputs: inputs.a.max(1), lambda inputs: _reduce_along(inputs.a, 1, "amax")),
    "max columns": Operation(lambda inputs: inputs.a.max(0), lambda inputs: _reduce_along(inputs.a, 0, "amax")),
    "coalesce": Operation(
        lambda inputs: inputs.with_duplicates.coalesce(), lambda inputs: inputs.with_duplicates.coalesce()
    ),
    "to_symmetric": Operation(
        lambda inputs: inputs.a.to_symmetric(),
        lambda inputs: (inputs.a + inputs.a.t()).coalesce(),
        lambda inputs: inputs.a + inputs.a.T,
    ),
    "is_symmetric": Operation(lambda inputs: inputs.a.is_symmetric()),
    "sparse_resize": Operation(lambda inputs: inputs.a.sparse_resize((inputs.node_count + 9, inputs.node_count + 9))),
    "sparse_reshape, merging rows": Operation(lambda inputs: inputs.even.sparse_reshape(inputs.half, -1)),
    "sparse_reshape, splitting rows": Operation(lambda inputs: inputs.even.sparse_reshape(-1, inputs.half)),
    "reverse_cuthill_mckee": Operation(lambda inputs: inputs.a.reverse_cuthill_mckee()[0]),
    "GCN normalisation": Operation(_normalise, _normalise_with_torch),
    "coalesce(index)": Operation(
        lambda inputs: inputs.library.coalesce(inputs.shuffled, inputs.value, *inputs.sizes)[1],
        lambda inputs: _build_coo(inputs.shuffled, inputs.value, inputs.sizes).values(),
    ),
    "transpose(index)": Operation(
        lambda inputs: inputs.library.transpose(inputs.index, inputs.value, *inputs.sizes)[1],
        lambda inputs: _build_coo(inputs.index.flip(0), inputs.value, inputs.sizes).values(),
    ),
    "spadd(index)": Operation(
        lambda inputs: inputs.library.spadd(inputs.index, inputs.value, inputs.shuffled, inputs.value, *inputs.sizes)[1]
    ),
    "spmm(index)": Operation(
        lambda inputs: inputs.library.spmm(inputs.shuffled, inputs.value, *inputs.sizes, inputs.x),
        lambda inputs: _build_coo(inputs.shuffled, inputs.value, inputs.sizes) @ inputs.x,
    ),
}


def _build_inputs(adj: gnnsparse.SparseTensor) -> dict[str, Any]:
    """Tensors, and matrices with random values. ``b`` shares about half of a's entries."""
    node_count, nnz, device = adj.size(0), adj.nnz(), adj.device()
    value, index = torch.rand(nnz, device=device) + 1, torch.stack(adj.coo()[:2])
    a, order, entry_mask = adj.set_value(value), torch.randperm(node_count, device=device), value < 1.5
    b_index = torch.stack([index[0], index[1].where(entry_mask, order[index[1]])])
    side, block, half = min(node_count, int(MAX_DENSE_ELEMENTS**0.5)), node_count // BLOCK_COUNT, node_count // 2
    return {
        "node_count": node_count,
        "half": half,
        "sizes": (node_count, node_count),
        "value": value,
        "index": index,
        "order": order,
        "shuffled": index[:, torch.randperm(nnz, device=device)],
        "node_ids": order[:half].clone(),
        "mask": order < half,
        "entry_mask": entry_mask,
        "entry_ids": entry_mask.nonzero()[:, 0],
        "scale": torch.rand(node_count, device=device),
        "x": torch.rand(node_count, 32, device=device),
        "dense": a[:side, :side].to_dense(),
        "scipy": a.to_scipy("csr"),
        "coo": a.to_torch_sparse_coo_tensor(),
        "csr": a.to_torch_sparse_csr_tensor(),
        "a": a,
        "corner": a[:side, :side],
        "even": a[: 2 * half],
        "b": gnnsparse.SparseTensor.from_edge_index(b_index, value, adj.shape).coalesce(),
        "with_duplicates": gnnsparse.SparseTensor.from_edge_index(
            torch.cat([index, b_index], 1), value.repeat(2), adj.shape
        ),
        "blocks": [a[start : start + block] for start in range(0, BLOCK_COUNT * block, max(block, 1))],
    }


def _convert_for_peer(peer: str, library: Any, operand: Any) -> Any:
    if isinstance(operand, list):
        return [_convert_for_peer(peer, library, item) for item in operand]
    if not isinstance(operand, gnnsparse.SparseTensor):
        is_dense = isinstance(operand, torch.Tensor) and operand.layout is torch.strided
        return operand.numpy() if peer == "SciPy" and is_dense else operand
    if peer == "SciPy":
        return scipy.sparse.csr_array(operand.to_scipy("csr"))
    if peer == "torch":
        return operand.to_torch_sparse_coo_tensor()
    row, (rowptr, col, value) = operand.storage.row(), operand.csr()
    return library.SparseTensor(row, rowptr, col, value, operand.sparse_sizes(), is_sorted=True)


def _to_comparable(result: Any) -> list[torch.Tensor]:
    if scipy.sparse.issparse(result):
        result = gnnsparse.SparseTensor.from_scipy(result)
    elif isinstance(result, torch.Tensor) and result.layout is not torch.strided:
        result = gnnsparse.SparseTensor.from_torch_sparse_coo_tensor(result)
    if isinstance(result, gnnsparse.SparseTensor) and result.is_cuda() and result.has_value():
        # On CUDA, torch's a * b stores a 0 where only one operand has an entry.
        result = result.masked_select_nnz(result.storage.value() != 0, "coo")
    parts = result.coo() if hasattr(result, "coo") else [result]
    return [torch.as_tensor(np.asarray(part) if np.isscalar(part) else part).cpu().double() for part in parts]


def check_equal(label: str, results: dict[str, Any]) -> None:
    expected = _to_comparable(results["gnnsparse"])
    for peer, result in results.items():
        pairs = zip(_to_comparable(result), expected, strict=True)
        is_index = [True, True, False] if len(expected) == 3 else [False]
        for (part, expected_part), is_exact in zip(pairs, is_index, strict=True):
            tolerance = 0 if is_exact else 1e-3  # the peers' error on a long row reaches 2e-4
            if part.shape != expected_part.shape or not torch.allclose(part, expected_part, tolerance, tolerance):
                raise SystemExit(f"{label}: gnnsparse and {peer} disagree")


def _run_uncached(call: Callable[[Any], Any], inputs: Any, matrices: list[Any]) -> Any:
    for matrix in matrices:
        matrix.clear_cache_()
    return call(inputs)


class _Recorder:
    """Records which of the inputs an operation reads."""

    def __init__(self, inputs: SimpleNamespace) -> None:
        self.inputs, self.read = inputs, {}

    def __getattr__(self, name: str) -> Any:
        return self.read.setdefault(name, getattr(self.inputs, name))


def measure_graph(name: str, adj: gnnsparse.SparseTensor, budget: float) -> Iterator[Measurement]:
    """A first call starts from matrices whose ``clear_cache_`` was called; torch_sparse keeps row and rowptr then."""
    device, torch_sparse, base_inputs = adj.device().type, import_if_installed("torch_sparse"), _build_inputs(adj)
    libraries: dict[str, Any] = {"gnnsparse": gnnsparse, "torch_sparse": torch_sparse}
    if torch_sparse is None:
        libraries = {"gnnsparse": gnnsparse, "torch": None, **({"SciPy": None} if device == "cpu" else {})}
    inputs = {
        peer: SimpleNamespace(
            library=library, **{key: _convert_for_peer(peer, library, item) for key, item in base_inputs.items()}
        )
        for peer, library in libraries.items()
    }
    for title, operation in OPERATIONS.items():
        implementations = {
            peer: {"torch": operation.torch, "SciPy": operation.scipy}.get(peer, operation.shared) for peer in inputs
        }
        calls = {peer: implementation for peer, implementation in implementations.items() if implementation is not None}
        recorders = {peer: _Recorder(inputs[peer]) for peer in calls}
        check_equal(f"{title}, {name}", {peer: call(recorders[peer]) for peer, call in calls.items()})
        cached = {
            peer: [item for item in recorder.read.values() if hasattr(item, "clear_cache_")]
            for peer, recorder in recorders.items()
        }
        uncached_calls = {
            peer: partial(_run_uncached, call, inputs[peer], cached[peer]) for peer, call in calls.items()
        }
        yield from compare_with_best_peer(
            "structure", title, f"{name}, first", time_implementations(uncached_calls, device, budget)
        )
        if cached["gnnsparse"]:
            cached_calls = {peer: partial(call, inputs[peer]) for peer, call in calls.items()}
            for call in cached_calls.values():
                call()
            yield from compare_with_best_peer(
                "structure", title, f"{name}, again", time_implementations(cached_calls, device, budget)
            )
