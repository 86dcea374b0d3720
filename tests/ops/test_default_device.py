"""Operations allocate on their operands' device, whatever torch's default device is."""

import pytest
import torch
from torch.testing import assert_close

import gnnsparse
from gnnsparse import SparseTensor
from gnnsparse.kernels import host_memory
from gnnsparse.nn import relu_dropout
from gnnsparse.ops.linear import linear
from small_network import create_adjacency, create_operands

OPERATIONS = {
    "sum": lambda adj, x: adj @ x,
    "mean": lambda adj, x: adj.set_value(None).matmul(x, "mean"),
    "max": lambda adj, x: adj.matmul(x, "max"),
    "vector": lambda adj, x: adj @ x[:, 0],
    "batch": lambda adj, x: adj @ torch.stack([x, x]),
    "dense times sparse": lambda adj, x: x.t().contiguous() @ adj,
    "per head": lambda adj, x: gnnsparse.sddmm(adj, *[x.view(-1, 2, 2)] * 2).matmul(x.view(-1, 2, 2), per_head=True),
    "sddmm": lambda adj, x: gnnsparse.sddmm(adj, x, x),
    "spspmm": lambda adj, x: adj @ adj,
    "masked spspmm": lambda adj, x: adj.matmul(adj, mask=adj),
    "softmax": lambda adj, x: gnnsparse.softmax(adj),
    "row and column factors": lambda adj, x: adj * x[:, :1] * x[:, 1:2].t(),
    "dense factor": lambda adj, x: adj * (x @ x.t()),
    "reductions": lambda adj, x: torch.stack([adj.sum(0), adj.mean(1), adj.max(0), adj.min(1)]) + adj.sum(),
    "counts": lambda adj, x: adj.set_value(None).sum(0) * adj.set_value(None).sum(1) * x[:, 0],
    "dropout": lambda adj, x: relu_dropout(x),
    "linear": lambda adj, x: linear(x.bfloat16(), x.bfloat16(), None),
    "vmap": lambda adj, x: torch.func.vmap(adj.matmul)(torch.stack([x, x])),
}


@pytest.mark.parametrize("is_pooled", [False, True], ids=["small", "pooled"])
@pytest.mark.parametrize(
    ("operand_device", "default_device"),
    [
        ("cpu", "meta"),
        pytest.param("cpu", "cuda", marks=pytest.mark.cuda),
        pytest.param("cuda", "meta", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_result_and_gradients_do_not_depend_on_default_device(
    name, operand_device, default_device, is_pooled, monkeypatch
):
    if is_pooled:
        monkeypatch.setattr(host_memory, "LARGE_BYTES", 1)
        monkeypatch.setattr(host_memory, "POOLED_BYTES", 1)
    index, value, x = create_operands(operand_device, torch.float32)

    def run_on_new_matrix():
        torch.manual_seed(0)
        adj, results = create_adjacency(index, value), []
        for _ in range(4):  # reaches the fast path
            out = OPERATIONS[name](adj, x)
            out = out.to_dense() if isinstance(out, SparseTensor) else out
            grads = torch.autograd.grad(out.square().sum(), (value, x), retain_graph=True, materialize_grads=True)
            results.append((out, *grads))
        return results

    with torch.device(default_device):
        actual = run_on_new_matrix()

    assert_close(actual, run_on_new_matrix(), rtol=0, atol=0)
