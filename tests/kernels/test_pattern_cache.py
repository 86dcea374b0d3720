"""The cache of structures derived from a pattern is bounded, and never frees what a CUDA graph reads."""

import weakref
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from gnnsparse.kernels.cache import MAX_VARIANTS, Cache
from gnnsparse.ops.normalize import normalize
from reference import create_small_matrix


def fill_cache(cache, device, keys):
    """Returns weak references to the cached tensors."""
    return [weakref.ref(cache.get(key, partial(torch.zeros, 1000, device=device))) for key in keys]


@pytest.mark.parametrize(
    "create_key",
    [lambda index: ("weights", index), lambda _: ("weights", float("nan")), lambda index: (index, 0), float],
    ids=["named", "nan", "unnamed tuple", "number"],
)
def test_eviction_frees_all_but_recent_variants(device, create_key):
    cache = Cache(torch.empty(0, device=device).device)

    references = fill_cache(cache, device, map(create_key, range(3 * MAX_VARIANTS)))

    assert [reference() is not None for reference in references] == [False] * 2 * MAX_VARIANTS + [True] * MAX_VARIANTS


def test_eviction_retains_string_keys_other_names_and_recently_used_variants():
    cache = Cache(torch.device("cpu"))
    references = fill_cache(cache, "cpu", ["transposed", ("index", 0), ("weights", "reused")])

    for index in range(3 * MAX_VARIANTS):
        fill_cache(cache, "cpu", [("weights", index), ("weights", "reused")])

    assert all(reference() is not None for reference in references)
    assert ("weights", 0) not in cache


def test_none_is_cached():
    cache, calls = Cache(torch.device("cpu")), []

    for _ in range(2):
        assert cache.get("transposed", lambda: calls.append(1)) is None

    assert calls == [1]


@pytest.mark.parametrize("has_value", [False, True])
def test_normalizing_with_many_fill_values_retains_a_bounded_number_of_results(device, has_value):
    adj = (create_small_matrix(device) if has_value else create_small_matrix(device).set_value(None)).optimize()

    references = [
        weakref.ref(normalize(adj.storage.pattern, adj.storage.weights(), float(fill), torch.float32)[1].value)
        for fill in range(1, 3 * MAX_VARIANTS)
    ]

    assert sum(reference() is not None for reference in references) == MAX_VARIANTS


@pytest.mark.cuda
@pytest.mark.parametrize("is_built_on_capture_stream", [False, True])
def test_item_read_by_a_captured_graph_is_not_evicted(is_built_on_capture_stream):
    cache, stream, graph = Cache(torch.empty(0, device="cuda").device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    get_item = partial(cache.get, ("weights", "captured"), partial(torch.ones, 1000, device="cuda"))
    with torch.cuda.stream(stream if is_built_on_capture_stream else None):
        reference = weakref.ref(get_item())
    with torch.cuda.graph(graph, stream=stream):
        out = 2 * get_item()

    fill_cache(cache, "cuda", [("weights", index) for index in range(3 * MAX_VARIANTS)])
    graph.replay()

    assert reference() is not None
    assert_close(out, torch.full_like(out, 2))


@pytest.mark.cuda
def test_eviction_waits_for_a_reader_on_another_stream():
    cache, stream = Cache(torch.empty(0, device="cuda").device), torch.cuda.Stream()
    get_item = partial(cache.get, ("weights", "shared"), partial(torch.ones, 1000, device="cuda"))
    get_item()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # clock cycles; delays the read below until after the eviction
        out = 2 * get_item()

    fill_cache(cache, "cuda", [("weights", index) for index in range(3 * MAX_VARIANTS)])
    torch.cuda.synchronize()

    assert ("weights", "shared") not in cache
    assert_close(out, torch.full_like(out, 2))
