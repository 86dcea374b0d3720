import gc
import weakref

import pytest
import torch

import reference
from gnnsparse import SparseTensor
from gnnsparse.kernels import host_memory

ROW_COUNT = 100_000


@pytest.fixture
def adj():
    gc.collect()
    return SparseTensor(row=torch.arange(ROW_COUNT), col=torch.arange(ROW_COUNT) % 7).fill_cache_()


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 160), (torch.float32, 100)])
def test_large_output_is_correct_with_and_without_streaming_stores(backend, adj, dtype, width):
    x = reference.draw_exact((7, width), dtype, backend)
    for reduce in ("sum", "max"):
        assert torch.equal(adj.to(backend).matmul(x, reduce), x[torch.arange(ROW_COUNT) % 7])


def test_block_is_reused_only_after_all_views_are_freed(adj):
    x = torch.ones(7, 64)
    out = adj @ x
    address, view = out.data_ptr(), out[5].numpy()
    del out
    assert (adj @ (2 * x)).data_ptr() != address
    assert view.tolist() == [1] * 64
    del view
    assert (adj @ x).data_ptr() == address


def test_large_output_supports_inplace_changes_under_autograd(adj):
    x = torch.ones(7, 64, requires_grad=True)
    (adj @ x).mul_(2).sum().backward()
    assert x.grad.sum() == 2 * ROW_COUNT * 64


def test_idle_blocks_are_bounded_and_freed_with_the_last_pattern(monkeypatch):
    monkeypatch.setattr(host_memory, "_pools", weakref.WeakValueDictionary())
    adj = SparseTensor(row=torch.arange(ROW_COUNT), col=torch.arange(ROW_COUNT) % 7).fill_cache_()
    outputs = [adj @ torch.ones(7, 64) for _ in range(host_memory.MAX_IDLE_BLOCKS + 2)]
    del outputs
    blocks = [weakref.ref(block) for block in host_memory.get_shared_pool()._idle]
    assert len(blocks) == host_memory.MAX_IDLE_BLOCKS
    del adj
    assert not any(block() for block in blocks)
