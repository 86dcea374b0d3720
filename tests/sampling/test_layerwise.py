import errno
import os

import pytest
import torch

from gnnsparse import SparseTensor
from gnnsparse.nn import SAGEConv
from gnnsparse.sampling import layerwise as module
from gnnsparse.sampling.layerwise import layerwise

NODE_COUNT = 200


@pytest.fixture
def adj():
    """With a long row and empty rows."""
    row = torch.cat([torch.randint(5, NODE_COUNT - 5, (500,)), torch.full((NODE_COUNT,), 77)])
    return SparseTensor(
        row=row, col=torch.randint(NODE_COUNT, row.shape), value=torch.rand(row.shape), sparse_sizes=(NODE_COUNT,) * 2
    )


def product(x, block):
    return block.adj @ x


@pytest.mark.parametrize("block_bytes", [1, 50_000, 1 << 30])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_blocks_of_any_size_give_the_whole_graphs_output(adj, device, block_bytes, is_streamed):
    conv, x, home = SAGEConv(6, 3).to(device), torch.randn(NODE_COUNT, 6), "cpu" if is_streamed else device
    layers = [product, lambda x, block: conv((x, block.targets(x)), block.adj)]
    actual = layerwise(layers, adj.to(home), x.to(home), device=device, block_bytes=block_bytes)

    assert actual.device.type == home
    assert not actual.requires_grad
    torch.testing.assert_close(actual.to(device), conv((adj @ x).to(device), adj.to(device)))


def test_outputs_too_large_for_memory_go_to_a_file_or_raise(adj, monkeypatch):
    x = torch.randn(NODE_COUNT, 6)
    monkeypatch.setattr(module, "get_memory_limit", lambda: 1000)
    assert torch.equal(layerwise([product] * 2, adj, x, block_bytes=50_000), adj @ (adj @ x))

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", raise_no_space)
    with pytest.raises(MemoryError, match="which TMPDIR sets: No space left"):
        layerwise([product], adj, x)


def test_invalid_shapes_are_rejected(adj):
    with pytest.raises(ValueError, match="a row of x for each node"):
        layerwise([product], adj, torch.ones(3, 2))
    with pytest.raises(ValueError, match="a row for each target"):
        layerwise([lambda x, _: x], adj, torch.ones(NODE_COUNT, 2), block_bytes=50_000)
