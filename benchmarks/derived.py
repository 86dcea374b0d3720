"""Operations built from SpMM and SDDMM, against their fastest equivalents in torch and PyG, in fp32."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import gnnsparse
from benchmarks.layers import MAX_NNZ, check_close
from benchmarks.peers import import_pyg
from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import time_implementations
from gnnsparse import SparseTensor, linalg

WIDTH, HEADS, BATCH_SIZE = 64, 4, 4


class Case(NamedTuple):
    shapes: Sequence[tuple[int, ...]]  # of the operands, which all get a gradient
    implementations: dict[str, Callable[..., Tensor]]


def _build_cases(adj: SparseTensor) -> dict[str, Case]:
    pyg = import_pyg()
    gcn_norm, softmax = pyg.nn.conv.gcn_conv.gcn_norm, pyg.utils.softmax
    node_count, nnz, (row, col, _), rowptr = adj.size(0), adj.nnz(), adj.coo(), adj.storage.rowptr()
    fixed_value, edge_index, per_head_shape = (
        torch.rand(nnz, device=adj.device()),
        torch.stack([col, row]),
        (node_count, HEADS, 16),
    )
    weighted = adj.set_value(fixed_value)
    csr, transposed = weighted.to_torch_sparse_csr_tensor(), weighted.t().to_torch_sparse_csr_tensor()
    colptr, csc_row, csc_value = weighted.csc()

    def call_embedding_bag(x: Tensor, value: Tensor | None = None, mode: str = "sum") -> Tensor:
        return embedding_bag(col, x, rowptr, mode=mode, per_sample_weights=value, include_last_offset=True)

    def call_sampled_addmm(left: Tensor, right: Tensor, beta: float = 0) -> Tensor:
        return torch.sparse.sampled_addmm(csr, left, right.t(), beta=beta).values()

    def apply_per_head(product: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        return torch.stack(
            [product(*head) for head in zip(*(operand.unbind(1) for operand in operands), strict=True)], 1
        )

    softmaxes = {
        "gnnsparse": lambda value: gnnsparse.softmax(adj.set_value(value)).storage.value(),
        "PyG by index": lambda value: softmax(value, row, num_nodes=node_count),
        "PyG by pointers": lambda value: softmax(value, ptr=rowptr),
    }
    return {
        "softmax": Case([(nnz,)], softmaxes),
        f"softmax, {HEADS} heads": Case([(nnz, HEADS)], softmaxes),
        "SpMM per head": Case(
            [per_head_shape, (nnz, HEADS)],
            {
                "gnnsparse": lambda x, value: adj.set_value(value).matmul(x, per_head=True),
                "embedding_bag": partial(apply_per_head, call_embedding_bag),
                "messages": lambda x, value: torch.zeros_like(x).index_add(
                    0, row, x.index_select(0, col) * value[..., None]
                ),
            },
        ),
        "SDDMM per head": Case(
            [per_head_shape, per_head_shape],
            {
                "gnnsparse": lambda left, right: gnnsparse.sddmm(adj, left, right).storage.value(),
                "sampled_addmm": partial(apply_per_head, call_sampled_addmm),
                "messages": lambda left, right: (left.index_select(0, row) * right.index_select(0, col)).sum(2),
            },
        ),
        "sampled_addmm": Case(
            [(node_count, WIDTH)] * 2,
            {
                "gnnsparse": lambda left, right: linalg.sampled_addmm(weighted, left, right.t()).storage.value(),
                "sampled_addmm": partial(call_sampled_addmm, beta=1),
            },
        ),
        "dense @ sparse": Case(
            [(WIDTH, node_count)],
            {
                "gnnsparse": lambda x: x @ weighted,
                "torch CSR": lambda x: x @ csr,
                "torch CSR, transposed": lambda x: (transposed @ x.t()).t(),
                "embedding_bag": lambda x: embedding_bag(
                    csc_row, x.t().contiguous(), colptr[:-1], mode="sum", per_sample_weights=csc_value
                ).t(),
            },
        ),
        "mean": Case(
            [(node_count, WIDTH)],
            {"gnnsparse": lambda x: adj.matmul(x, "mean"), "embedding_bag": partial(call_embedding_bag, mode="mean")},
        ),
        "batched SpMM": Case(
            [(BATCH_SIZE, node_count, WIDTH // 2)],
            {
                "gnnsparse": weighted.matmul,
                "embedding_bag": lambda x: torch.stack([call_embedding_bag(batch, fixed_value) for batch in x]),
            },
        ),
        "gcn_norm": Case(
            [(nnz,)],
            {
                "gnnsparse": lambda value: gnnsparse.nn.gcn_norm(edge_index, value, node_count)[1],
                "PyG": lambda value: gcn_norm(edge_index, value, node_count)[1],
            },
        ),
    }


def _run_forward_and_backward(call: Callable[..., Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    out = call(*operands)
    return [out.detach(), *torch.autograd.grad(out, operands, out.detach())]


def _run_forward(call: Callable[..., Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [call(*operands)]


def measure_graph(name: str, adj: SparseTensor, budget: float) -> Iterator[Measurement]:
    if adj.nnz() > MAX_NNZ:
        print(f"{name} has too many entries for the peers' messages", file=sys.stderr)
        return
    for title, case in _build_cases(adj).items():
        operands = [torch.rand(shape, device=adj.device(), requires_grad=True) for shape in case.shapes]
        for passes, run in (("forward", _run_forward), ("and backward", _run_forward_and_backward)):
            implementations = {key: partial(run, call, operands) for key, call in case.implementations.items()}
            check_close(f"{title}, {name}", implementations)
            yield from compare_with_best_peer(
                "derived", title, f"{name}, {passes}", time_implementations(implementations, adj.device().type, budget)
            )
