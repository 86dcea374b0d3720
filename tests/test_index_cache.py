"""The cache of conversions of index tensors: one validity rule for every kind of index, and a bounded size."""

import gc
import weakref

import pytest
import torch
from torch import tensor
from torch.utils import _pytree as pytree

from gnnsparse import SparseTensor, index_cache, matmul
from gnnsparse.nn import GCNConv, global_add_pool
from gnnsparse.scatter import segment_csr
from gnnsparse.structure.convert import convert_edge_index

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
FLOW = "source_to_target"


def multiply_edge_index(index, x):
    return SparseTensor._of(convert_edge_index(index, (2, 3), FLOW)[0], None) @ x


def multiply_coo(index, x):
    return matmul(torch.sparse_coo_tensor(index, torch.ones_like(x), (2, 3), check_invariants=False), x)


def multiply_csr(rowptr, x):
    col = multiply_csr.columns.setdefault(x.device, torch.arange(3, device=x.device))
    return matmul(torch.sparse_csr_tensor(rowptr, col, torch.ones_like(x), (2, 3), check_invariants=False), x)


multiply_csr.columns = {}

# Each function sums items 0 | 1, 2. After index[position] = value it sums 0, 1 | 2.
SUMS = {
    "edge_index": (multiply_edge_index, [[0, 1, 2], [0, 1, 1]], (1, 1), 0),
    "scatter index": (lambda index, x: global_add_pool(x[:, None], index, 2)[:, 0], [0, 1, 1], 1, 0),
    "pointers": (lambda index, x: segment_csr(x, index), [0, 1, 3], 1, 2),
    "torch COO": (multiply_coo, [[0, 1, 1], [0, 1, 2]], (0, 1), 0),
    "torch CSR": (multiply_csr, [0, 1, 3], 1, 2),
}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(index_cache, "_entries", {})


@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.parametrize("get_alias", [lambda index: index, lambda index: index.data], ids=["in place", "data"])
def test_conversion_is_reused_until_index_changes(device, kind, get_alias):
    compute_sums, contents, position, value = SUMS[kind]
    index, x = tensor(contents, device=device), tensor([1.0, 2.0, 4.0], device=device)
    assert compute_sums(index, x).tolist() == [1, 6]
    (entry,) = index_cache._entries.values()
    conversions = list(entry.conversions.values())

    assert compute_sums(index, x).tolist() == [1, 6]
    assert list(index_cache._entries.values()) == [entry]
    assert [id(conversion) for conversion in entry.conversions.values()] == list(map(id, conversions))

    get_alias(index)[position] = value
    assert compute_sums(index, x).tolist() == [3, 4]
    get_alias(index)[position] = 9
    with pytest.raises((IndexError, ValueError), match="9"):
        compute_sums(index, x)


@pytest.mark.parametrize("kind", SUMS)
def test_write_through_numpy_is_detected(kind):
    compute_sums, contents, position, value = SUMS[kind]
    index, x = tensor(contents), tensor([1.0, 2.0, 4.0])
    compute_sums(index, x)
    index.numpy()[position] = value
    assert compute_sums(index, x).tolist() == [3, 4]


@pytest.mark.parametrize("kind", ["edge_index", "scatter index", "pointers", "torch COO"])
def test_entry_is_removed_with_its_index(kind):
    compute_sums, contents, _, _ = SUMS[kind]
    index = tensor(contents)
    compute_sums(index, torch.ones(3))
    assert index_cache.get_cached_bytes() > 0
    del index
    assert index_cache.get_cached_bytes() == 0


def test_write_to_pytree_leaf_through_data_is_detected(device):
    adj = SparseTensor.eye(2, device=device)
    leaves, structure = pytree.tree_flatten(adj)
    leaves[1].data[0] = 1
    assert pytree.tree_unflatten(leaves, structure).to_dense().tolist() == [[0, 1], [0, 1]]
    assert pytree.tree_map(torch.clone, adj) == adj


def test_one_edge_index_with_many_node_counts_retains_few_patterns():
    edge_index, conv, patterns = torch.randint(10, (2, 50)), GCNConv(2, 2), []
    for node_count in range(10, 210):
        conv(torch.ones(node_count, 2), edge_index)
        patterns.append(weakref.ref(convert_edge_index(edge_index, (node_count, node_count), FLOW)[0]))
    gc.collect()
    retained = [position for position, pattern in enumerate(patterns) if pattern() is not None]
    assert retained == list(range(200 - index_cache.MAX_CONVERSIONS_PER_INDEX, 200))


@pytest.mark.parametrize(
    ("limit", "setting", "expected_count"), [("MAX_ENTRY_COUNT", 5, 5), ("BASE_BYTE_LIMIT", 0, 16)]
)
def test_many_live_indices_are_evicted_in_lru_order(monkeypatch, limit, setting, expected_count):
    monkeypatch.setattr(index_cache, limit, setting)
    indices = [tensor([[0, 1], [1, 0]]) for _ in range(40)]
    patterns = []
    for index in indices:
        patterns.append(weakref.ref(convert_edge_index(index, (2, 2), FLOW)[0]))
        convert_edge_index(indices[0], (2, 2), FLOW)
    retained = [position for position, pattern in enumerate(patterns) if pattern() is not None]
    assert retained == [0, *range(41 - expected_count, 40)]


def test_slices_of_one_tensor_are_bounded(monkeypatch):
    monkeypatch.setattr(index_cache, "MAX_ENTRY_COUNT", 5)
    batch = torch.zeros(100, dtype=torch.int64)
    for start in range(50):
        global_add_pool(torch.ones(3, 1), batch[start : start + 3])
    assert len(index_cache._entries) == 5


def test_float_index_does_not_match_cached_integer_index():
    index = torch.zeros(2, 3, dtype=torch.int32)
    convert_edge_index(index, (1, 1), FLOW)
    with pytest.raises(TypeError, match="int32 or int64"):
        convert_edge_index(index.view(torch.float32), (1, 1), FLOW)


def test_torch_sparse_values_are_not_cached(device):
    matrix, x = torch.eye(2, device=device).to_sparse_csr(), torch.ones(2, device=device)
    first = SparseTensor.from_torch_sparse_csr_tensor(matrix)
    matrix.values().mul_(3)
    assert SparseTensor.from_torch_sparse_csr_tensor(matrix).storage.pattern is first.storage.pattern
    assert (matmul(matrix, x).tolist(), (first @ x).tolist()) == ([3, 3], [1, 1])
