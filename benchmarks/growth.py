"""How time and memory grow on the CPU when a graph has ten times the nodes and entries: python -m benchmarks.growth

Each call gets a matrix without caches. Memory is the peak above the resident size before the call, so this needs Linux.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import gnnsparse
from gnnsparse import SparseTensor, nn, scatter

DEGREE, WIDTH, COMMUNITY_SIZE = 8, 16, 1000


class Operands:
    """Edges stay within communities, so that both sizes have similar cache hit rates. One row is very long."""

    def __init__(self, node_count: int) -> None:
        self.row = torch.randint(node_count, (node_count * DEGREE,))
        self.col = self.row // COMMUNITY_SIZE * COMMUNITY_SIZE + torch.randint(COMMUNITY_SIZE, self.row.shape)
        self.row[: node_count // 2] = 0
        self.value, self.x = torch.rand(node_count * DEGREE), torch.randn(node_count, WIDTH, requires_grad=True)
        self.size, self.order = (node_count, node_count), torch.randperm(node_count)
        self._adj, self.sparser_matrix = (
            self.build_matrix(),
            SparseTensor(row=self.col[-node_count:], col=self.order, sparse_sizes=self.size),
        )

    def build_matrix(self) -> SparseTensor:
        return SparseTensor(row=self.row, col=self.col, value=self.value, sparse_sizes=self.size)

    @property
    def adj(self) -> SparseTensor:
        return self._adj.copy().clear_cache_()

    def run_backward(self, out: Tensor) -> None:
        torch.autograd.grad(out, self.x, out.detach())


CALLS: dict[str, Callable[[Operands], object]] = {
    "construction": Operands.build_matrix,
    "transpose": lambda inputs: inputs.adj.t(),
    "to_symmetric": lambda inputs: inputs.adj.to_symmetric(),
    "permute": lambda inputs: inputs.adj.permute(inputs.order),
    "set_diag": lambda inputs: inputs.adj.set_diag(),
    "sum, fwd+bwd": lambda inputs: inputs.run_backward(inputs.adj @ inputs.x),
    "max, fwd+bwd": lambda inputs: inputs.run_backward(inputs.adj.matmul(inputs.x, "max")),
    "sddmm, fwd+bwd": lambda inputs: inputs.run_backward(
        gnnsparse.sddmm(inputs.adj, inputs.x, inputs.x).storage.value()
    ),
    "sparse product": lambda inputs: inputs.adj @ inputs.sparser_matrix,
    "softmax": lambda inputs: gnnsparse.softmax(inputs.adj),
    "scatter_max": lambda inputs: scatter.scatter_max(inputs.value, inputs.row),
    "sample_adj": lambda inputs: inputs.adj.sample_adj(inputs.order, 4),
    "GCNConv, fwd+bwd": lambda inputs: inputs.run_backward(nn.GCNConv(WIDTH, WIDTH)(inputs.x, inputs.adj)),
    "GATConv, fwd+bwd": lambda inputs: inputs.run_backward(nn.GATConv(WIDTH, WIDTH)(inputs.x, inputs.adj)),
}


def read_status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_cost(call: Callable[[Operands], object], operands: Operands) -> tuple[float, int]:
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the small graph reuses memory that is already resident
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes, start = read_status_bytes("VmRSS"), time.perf_counter()
    call(operands)
    return time.perf_counter() - start, read_status_bytes("VmHWM") - initial_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=170, help="thousands in the smaller graph (default: %(default)s)")
    node_count = parser.parse_args().nodes * COMMUNITY_SIZE
    torch.manual_seed(0)
    small, large = Operands(node_count), Operands(10 * node_count)
    for name, call in CALLS.items():
        (seconds, size), (large_seconds, large_size) = (
            min(measure_cost(call, inputs) for _ in range(3)) for inputs in (small, large)
        )
        print(
            f"{name:20} {seconds * 1e3:6.0f} ms {large_seconds / seconds:5.1f}x"
            f"{size / 1e6:7.0f} MB {large_size / size:5.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
