"""Each process group runs all checks, because starting it takes longer than they do."""

import copy
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from gnnsparse import SparseTensor
from gnnsparse.distributed import Partition, SyncBatchNorm, gather_rows, sum_over_ranks, summing_ddp, sync_batch_norm
from gnnsparse.nn import APPNP, GCNConv, MessagePassing, SAGEConv, gcn_norm
from gnnsparse.sampling.layerwise import layerwise
from layer_cases import LAYERS, WIDTH, create_layer

NODE_COUNT = 61


def create_graph(device, weighted=False):
    """Directed, with a long row, empty rows, repeats and some self-loops, one of them twice."""
    row, col = torch.randint(NODE_COUNT - 4, (200,)), torch.randint(NODE_COUNT, (200,))
    row = torch.cat([row, torch.full((NODE_COUNT,), 9), torch.tensor([3, 3, 40, 5, 5])])
    col = torch.cat([col, torch.arange(NODE_COUNT), torch.tensor([3, 3, 40, 50, 50])])
    value = torch.rand(len(row), dtype=torch.float64) if weighted else None
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=(NODE_COUNT, NODE_COUNT)).to(device)


def create_partitions(adj):
    """Return the balanced partition, and one in which the first of several ranks has no node."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, end = {1: [0, NODE_COUNT], 2: [0, 0, NODE_COUNT], 3: [0, 0, 2, NODE_COUNT]}[ranks][rank : rank + 2]
    return Partition.of(adj), Partition(adj.narrow(0, start, end - start))


def check_products_and_their_gradients(device):
    for weighted in (False, True):
        adj = create_graph(device, weighted)
        for part in create_partitions(adj):
            for reduce in ("sum", "mean", "max"):
                full = torch.randn(NODE_COUNT, 5, dtype=torch.float64).to(device).requires_grad_()
                local = full.detach()[part.nodes].requires_grad_()
                expected, actual = adj.matmul(full, reduce), part.matmul(local, reduce)
                assert torch.equal(actual, expected[part.nodes])
                for out, x in ((expected, full), (actual, local)):
                    (first,) = torch.autograd.grad(out.pow(3).sum(), x, create_graph=True)
                    (first.square().sum() + out.sum()).backward()
                torch.testing.assert_close(local.grad, full.grad[part.nodes])
            normalised = part.gcn_norm(torch.float64)
            expected = gcn_norm(adj, dtype=torch.float64).to_dense()[part.nodes][:, part.sources]
            torch.testing.assert_close(normalised.adj.to_dense(), expected)


def check_every_layer_on_a_partition_block(device):
    for is_weighted in (False, True):
        adj, x = (
            create_graph(device, is_weighted),
            torch.randn(NODE_COUNT, WIDTH, dtype=torch.float64).to(device).requires_grad_(),
        )
        for part, optimizes in zip(create_partitions(adj), (True, False), strict=True):
            block = part.block.optimize() if optimizes else part.block
            for layer in [*(create_layer(name, device) for name in LAYERS), APPNP(3, 0.2)]:
                local_x = x.detach()[part.nodes].requires_grad_()
                expected, actual = layer(x, adj), layer(local_x, block)
                torch.testing.assert_close(actual, expected[part.nodes])
                (expected_grad,) = torch.autograd.grad(expected.sin().sum(), x)
                torch.testing.assert_close(
                    torch.autograd.grad(actual.sin().sum(), local_x)[0], expected_grad[part.nodes]
                )


def check_autocast_does_not_round_the_sources_of_a_custom_layer(device):
    adj, positions, layer = create_graph(device), torch.randn(NODE_COUNT, 3).to(device), MessagePassing("max")
    part = Partition.of(adj)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = layer.propagate(part.block, x=positions[part.nodes]), layer.propagate(adj, x=positions)
    torch.testing.assert_close(actual, expected[part.nodes])


def check_only_boundary_rows_are_sent(device):
    nodes = torch.arange(300)
    part = Partition.of(SparseTensor(row=nodes.repeat(2), col=torch.cat([nodes.roll(1), nodes.roll(-1)])).to(device))
    assert part.boundary_rows == (2 if dist.get_world_size() > 1 else 0)
    assert part.nodes.stop - part.nodes.start == 300 // dist.get_world_size()
    assert torch.equal(part.gather(nodes[part.nodes, None].to(device))[:, 0], part.sources)


def check_half_sums_are_rounded_once(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    term = torch.tensor(256.0 if rank == 0 else 1.0, dtype=torch.bfloat16, device=device)  # 256 + 1 rounds to 256
    expected = torch.tensor(255.0 + ranks).bfloat16().item()
    part = Partition.of(SparseTensor.from_dense(torch.ones(6, 6)).to(device))
    x = torch.ones(6 // ranks, 3, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        gathered = part.gather(x)
    gathered.backward(term.expand(6, 3))
    assert gathered.dtype == torch.bfloat16
    assert (x.grad == expected).all()

    layer = summing_ddp(nn.Linear(1, 64, dtype=torch.bfloat16, device=device))
    layer(term.view(1, 1)).sum().backward()
    assert (layer.module.weight.grad == expected).all()
    assert sum_over_ranks(term) == expected


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn, self.norm, self.sage = GCNConv(5, 8, normalize=False), nn.BatchNorm1d(8), SAGEConv(8, 3)

    def forward(self, x, normalised, adj, gather):
        x = self.norm(self.gcn(gather(x), normalised)).relu()
        return self.sage((gather(x), x), adj)


def check_a_network_with_batch_norm(device):
    adj, y = create_graph(device), torch.randint(3, (NODE_COUNT,)).to(device)
    x = torch.randn(NODE_COUNT, 5, dtype=torch.float64).to(device) + 3
    for part in create_partitions(adj):
        single_process = Network().double().to(device)
        shared = summing_ddp(sync_batch_norm(copy.deepcopy(single_process)))
        expected = F.cross_entropy(single_process(x, gcn_norm(adj, dtype=torch.float64), adj, lambda x: x), y)
        expected.backward()
        steps = []
        for step in range(3):
            shared.zero_grad()
            logits = shared(x[part.nodes], part.gcn_norm(torch.float64).adj, part.adj, part.gather)
            loss = F.cross_entropy(logits, y[part.nodes], reduction="sum") / NODE_COUNT
            loss.backward()
            steps.append([parameter.grad.clone() for parameter in shared.parameters()])
            if step == 0:
                torch.testing.assert_close(shared.module.state_dict(), single_process.state_dict())
        torch.testing.assert_close(sum_over_ranks(loss), expected)
        torch.testing.assert_close(steps[0], [parameter.grad for parameter in single_process.parameters()])
        torch.testing.assert_close(steps[0], steps[2], rtol=0, atol=0)


def check_batch_norm_options(device):
    x = (torch.randn(12, 4) + 100).to(device)
    local = slice(dist.get_rank(), None, dist.get_world_size())
    for options in ({"affine": False}, {"momentum": None}, {"track_running_stats": False}):
        single_process, synced = (
            nn.BatchNorm1d(4, **options).to(device).double(),
            SyncBatchNorm(4, **options).to(device),
        )
        for is_training in (True, True, False):
            expected = single_process.train(is_training)(x.double())[local].float()
            torch.testing.assert_close(synced.train(is_training)(x[local]), expected, atol=1e-4, rtol=1e-4)
    half = x[local].bfloat16().requires_grad_()
    SyncBatchNorm(4).to(device, torch.bfloat16)(half).square().sum().backward()
    assert half.grad.isfinite().all()


def check_ranks_share_layerwise_inference(device):
    adj, x, targets = create_graph("cpu"), torch.randn(NODE_COUNT, 4), []

    def layer(x, block):
        targets.append(block.targets(block.sources))
        return block.adj @ x

    actual = layerwise([layer, layer], adj, x, device=device, block_bytes=20_000, group=dist.group.WORLD)
    torch.testing.assert_close(actual, adj @ (adj @ x))
    assert gather_rows(torch.cat(targets)).bincount().tolist() == [2] * NODE_COUNT


def check_errors(device):
    adj = create_graph(device)
    with pytest.raises(ValueError, match="must stack to a square matrix"):
        Partition(adj.narrow(0, 0, 7))
    with pytest.raises(ValueError, match="must be square"):
        Partition.of(adj.narrow(0, 0, 7))
    with pytest.raises(ValueError, match="a row for each node of this rank"):
        Partition.of(adj).gather(torch.ones(NODE_COUNT + 1, 2, device=device))
    with pytest.raises(ValueError, match="1 are negative"):
        Partition.of(SparseTensor.from_dense(torch.tensor([1.0, 1, -1]).diag()).to(device)).gcn_norm()


def run_checks(rank, ranks, device, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store.as_uri(), timedelta(seconds=120), ranks, rank)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(device)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_on_gloo_compute_what_one_process_does(ranks, tmp_path):
    torch.multiprocessing.set_forkserver_preload(["gnnsparse.train"])  # The ranks share one import.
    torch.multiprocessing.start_processes(
        run_checks, (ranks, "cpu", tmp_path / "store"), ranks, start_method="forkserver"
    )


@pytest.mark.cuda
def test_ranks_on_nccl_compute_what_one_process_does(tmp_path):
    ranks = min(torch.cuda.device_count(), 3)
    torch.multiprocessing.spawn(run_checks, (ranks, "cuda", tmp_path / "store"), ranks)
