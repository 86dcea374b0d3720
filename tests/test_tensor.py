import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from gnnsparse import SparseStorage, SparseTensor
from reference import create_edge_case_pattern, create_small_matrix, get_test_id

DENSE = [[0.0, 2.0, 1.0], [0.0, 0.0, 0.0], [4.0, 0.0, 3.0], [0.0, 0.0, 0.0]]


def to_lists(tensors):
    return [part.tolist() for part in tensors]


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=get_test_id)
def test_constructors_build_same_sorted_matrix(device, index_dtype):
    row, col = edge_index = tensor([[0, 0, 2, 2], [2, 1, 2, 0]], dtype=index_dtype, device=device)
    rowptr, value = row.new_tensor([0, 2, 2, 4, 4]), tensor([1.0, 2.0, 3.0, 4.0], device=device)
    for adj in (
        SparseTensor(row=row.flip(0), col=col.flip(0), value=value.flip(0), sparse_sizes=(4, None)),
        SparseTensor(row=row, col=col, value=value, sparse_sizes=(4, 3), is_sorted=True),
        SparseTensor(row=row, col=col, value=value, sparse_sizes=(4, 3), trust_data=True),
        SparseTensor(rowptr=rowptr, col=col, value=value),
        SparseTensor(row=row, rowptr=rowptr, col=col, value=value),
        SparseTensor.from_edge_index(edge_index, value, (4, 3)),
        SparseTensor.from_dense(tensor(DENSE, device=device)),
    ):
        assert adj.to_dense().tolist() == DENSE
        assert to_lists(adj.coo()) == [[0, 0, 2, 2], [1, 2, 0, 2], [2, 1, 4, 3]]
        assert to_lists(adj.csr()) == [[0, 2, 2, 4, 4], [1, 2, 0, 2], [2, 1, 4, 3]]
        assert to_lists(adj.csc()) == [[0, 1, 2, 4], [2, 0, 0, 2], [4, 2, 1, 3]]
        assert {index.dtype for arrays in (adj.coo(), adj.csr(), adj.csc()) for index in arrays[:2]} == {torch.int64}
        assert (adj.sizes(), adj.nnz(), adj.device().type) == ([4, 3], 4, device)


def test_duplicates_keep_input_order_and_are_summed(device):
    row, col = tensor([[1, 0, 1, 0], [0, 0, 0, 0]], device=device)
    value = tensor([8.0, 1.0, 4.0, 2.0], device=device, requires_grad=True)
    adj = SparseTensor(row=row, col=col, value=value)
    assert adj.storage.value().tolist() == [1, 2, 8, 4]
    assert adj.to_dense().tolist() == [[3], [12]]
    assert adj.set_value(None).to_dense().tolist() == [[2], [2]]
    adj.to_dense().backward(tensor([[1.0], [5.0]], device=device))
    assert value.grad.tolist() == [5, 1, 5, 1]


def test_to_dense_rounds_many_duplicates_once(device):
    index = torch.zeros(5000, dtype=torch.int64, device=device)
    assert SparseTensor(row=index, col=index, value=torch.ones_like(index).bfloat16()).to_dense().item() == 4992


def test_transpose_matches_dense_and_is_involution(device):
    adj = create_edge_case_pattern(device)
    adj = adj.set_value(torch.randint(9, (adj.nnz(),), device=device))
    assert torch.equal(adj.t().to_dense(), adj.to_dense().t())
    assert to_lists(adj.t().t().coo()) == to_lists(adj.coo())
    assert adj.t().t().storage.pattern is adj.storage.pattern
    assert to_lists(adj.set_value(adj.csc()[2], layout="csc").coo()) == to_lists(adj.coo())


def test_symmetric_pattern_is_shared_with_transpose(device):
    adj = SparseTensor.from_dense(tensor([[0, 1], [2, 3]], device=device))
    assert adj.t().storage.pattern is adj.storage.pattern
    assert adj.t().to_dense().tolist() == [[0, 2], [1, 3]]


def test_writes_to_returned_indices_do_not_change_pattern(device):
    rowptr, col = tensor([0, 1, 2], device=device), tensor([0, 1], dtype=torch.int32, device=device)
    adj = SparseTensor(rowptr=rowptr, col=col, is_sorted=True, trust_data=True)
    storage = adj.storage
    for index in (
        rowptr,
        col,
        *adj.coo()[:2],
        *adj.csr()[:2],
        *adj.csc()[:2],
        storage.colptr(),
        storage.rowcount(),
        storage.colcount(),
        storage.csr2csc(),
        storage.csc2csr(),
        storage._row,
        storage._rowptr,
        storage._col,
        adj.to_torch_sparse_csr_tensor().crow_indices(),
    ):
        index.fill_(10**6)
    assert (adj @ tensor([1.0, 2.0], device=device)).tolist() == [1, 2]
    assert to_lists([storage.row(), storage.colcount(), storage.csr2csc(), storage.csc2csr()]) == [
        [0, 1],
        [1, 1],
        [0, 1],
        [0, 1],
    ]


def test_storage_accepts_torch_sparse_arguments_and_computes_caches(device):
    row, col = tensor([[0, 0, 2, 2], [1, 2, 0, 2]], device=device)
    storage = SparseStorage(row, None, col, None, (4, 3), *[row * 99] * 5, True, False)
    assert storage.cached_keys() == []
    assert storage.fill_cache_().num_cached_keys() == 5
    arrays = storage.rowcount(), storage.colptr(), storage.colcount(), storage.csr2csc(), storage.csc2csr()
    assert to_lists(arrays) == [[2, 0, 2, 0], [0, 1, 2, 4], [1, 1, 2], [2, 0, 1, 3], [1, 2, 0, 3]]
    assert not storage.clear_cache_().has_csr2csc()
    assert SparseStorage.empty().sparse_sizes() == (0, 0)


def test_dtype_conversion_methods(device):
    names = {"half": "float16", "float": "float32", "double": "float64", "byte": "uint8", "char": "int8"}
    names |= {"short": "int16", "int": "int32", "long": "int64", "bool": "bool", "bfloat16": "bfloat16"}
    assert {method: get_test_id(getattr(create_small_matrix(device), method)().dtype()) for method in names} == names
    template = torch.ones(1, dtype=torch.int8, device=device)
    assert create_small_matrix("cpu").type_as(template).device_as(template) == create_small_matrix(device, torch.int8)


def test_equality_compares_entries_and_values(device):
    adj = create_small_matrix(device)
    assert adj == create_small_matrix(device) and adj.set_value(None) == create_small_matrix(device).set_value(None)
    assert all(adj != other for other in (adj * 2, adj.t(), adj.set_value(None), adj.sparse_resize((2, 3)), 1))
    assert {adj: 1}[adj] == 1


def test_repr_shows_metadata_and_first_and_last_entries(device):
    adj = SparseTensor.eye(100, 200, device=device).mul_nnz(torch.arange(100, device=device) / 8).requires_grad_()
    assert [line.strip() for line in repr(adj).splitlines()] == [
        f"SparseTensor(size=(100, 200), nnz=100, density=0.5%, dtype=torch.float32, device='{adj.device()}', "
        "requires_grad=True,",
        "row=[0, 1, 2, 3, ..., 96, 97, 98, 99],",
        "col=[0, 1, 2, 3, ..., 96, 97, 98, 99],",
        "value=[0, 0.125, 0.25, 0.375, ..., 12, 12.12, 12.25, 12.38])",
    ]
    assert "no values" in repr(adj[:0].set_value(None))


def test_to_converts_only_requested_properties(device):
    adj = create_small_matrix("cpu")
    assert adj.to("cpu") is adj.to(torch.float32) is adj
    assert adj.to(torch.bfloat16).storage.pattern is adj.storage.pattern
    assert not adj.set_value(None).to(torch.float16).has_value()
    moved = adj.to(device, torch.float64)
    assert (moved.device().type, moved.dtype()) == (device, torch.float64)
    assert moved.cpu().to_dense().tolist() == [[1, 2], [0, 3]]
    with pytest.raises(ValueError, match="cpu and cuda devices; got meta"):
        adj.to("meta")


def test_billion_columns_need_no_memory(device):
    adj = SparseTensor(row=tensor([0, 1, 1]), col=tensor([10**9 - 1, 5, 0]), sparse_sizes=(2, 10**9)).to(device)
    assert adj.storage.col().tolist() == [10**9 - 1, 0, 5]


def test_pattern_and_caches_are_freed_without_garbage_collection():
    gc.disable()
    try:
        adj = create_edge_case_pattern("cpu")
        adj.t().t().matmul(torch.ones(adj.size(1), requires_grad=True), "mean").sum().backward()
        patterns = [weakref.ref(matrix.storage.pattern) for matrix in (adj, adj.t())]
        del adj
        assert [pattern() for pattern in patterns] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"row": tensor([0, -1])}, ValueError, "row holds the index -1"),
        ({"col": tensor([-1, 0])}, ValueError, "col holds the index -1"),
        (
            {"row": tensor([0, 2]), "is_sorted": True},
            ValueError,
            "row holds the index 2, but the matrix has 2 rows",
        ),
        (
            {"col": tensor([0, 2**32])},
            ValueError,
            "col holds the index 4294967296, but the matrix has 2 columns",
        ),
        ({"row": tensor([0, 10**12]), "sparse_sizes": None}, ValueError, "at most 2,147,483,647 rows"),
        ({"sparse_sizes": (2**32, 2**32)}, ValueError, "between 0 and 2,147,483,647"),
        ({"sparse_sizes": (2, -1)}, ValueError, "between 0 and"),
        ({"sparse_sizes": (2.0, 2)}, TypeError, "two integers"),
        ({"sparse_sizes": (2, 2, 2)}, TypeError, "two integers"),
        ({"row": tensor([0.0, 1.0])}, TypeError, "row must be an int32 or int64 tensor; got torch.float32"),
        ({"col": [0, 1]}, TypeError, "col must be an int32 or int64 tensor; got list"),
        ({"col": tensor([[0, 1]])}, ValueError, "col must have one dimension"),
        ({"row": tensor([0])}, ValueError, "equally long; got 1 and 2"),
        ({"row": tensor([0, 1]).to_sparse()}, TypeError, "row must be a dense tensor; got torch.sparse_coo"),
        ({"row": None}, ValueError, "needs col, and row or rowptr"),
        (
            {"value": tensor([1.0])},
            ValueError,
            r"value must have shape \(2,\), one for each entry; got \(1,\)",
        ),
        ({"value": [1.0, 2.0]}, TypeError, "value must be a dense tensor; got list"),
        (
            {"row": None, "rowptr": tensor([0, 3, 2])},
            ValueError,
            "rowptr must be non-decreasing; got rowptr.1. = 3 and rowptr.2. = 2",
        ),
        ({"row": None, "rowptr": tensor([1, 1, 2])}, ValueError, "rowptr must run from 0 to 2"),
        ({"row": None, "rowptr": tensor([0, 1, 3])}, ValueError, "rowptr must run from 0 to 2"),
        ({"row": None, "rowptr": tensor([0, 2])}, ValueError, "rowptr must have 3 elements"),
        ({"rowptr": tensor([0, 2, 2])}, ValueError, "row and rowptr were both given, but they disagree"),
    ],
)
def test_invalid_input_raises_descriptive_error(device, arguments, error, message):
    arguments = {"row": tensor([0, 1]), "col": tensor([0, 1]), "sparse_sizes": (2, 2), **arguments}
    with pytest.raises(error, match=message):
        SparseTensor(
            **{
                name: argument.to(device) if torch.is_tensor(argument) else argument
                for name, argument in arguments.items()
            }
        )


def save_and_load(adj):
    file = io.BytesIO()
    torch.save(adj, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda adj: pickle.loads(pickle.dumps(adj)), save_and_load])
def test_serialized_copy_works_after_original_is_freed(device, make_copy):
    row, col = tensor([[1, 0, 0], [1, 1, 0]], device=device)
    adj = SparseTensor(row=row, col=col, value=torch.nn.Parameter(tensor([3.0, 2.0, 1.0], device=device)))
    x = tensor([1.0, 10.0], device=device)
    adj @ x
    adj = make_copy(adj)
    assert (adj @ x).tolist() == [21, 30]
    assert adj.requires_grad()


FORMAT_1 = {
    "format": 1,
    "sparse_sizes": (2, 2),
    "rowptr": tensor([0, 2, 3]),
    "col": tensor([0, 1, 1], dtype=torch.int32),
    "value": tensor([3.0, 2.0, 1.0]),
    "order": tensor([2, 1, 0], dtype=torch.int32),
}


def load_state(state):
    adj = SparseTensor.__new__(SparseTensor)
    adj.__setstate__(state)
    return adj


def test_format_1_loads():
    assert load_state(FORMAT_1).to_dense().tolist() == [[1, 2], [0, 3]]


def test_incomplete_or_foreign_state_is_rejected():
    with pytest.raises(ValueError, match="damaged: it lacks col"):
        load_state({name: part for name, part in FORMAT_1.items() if name != "col"})
    for state in ({"storage": None}, (1, 2)):
        with pytest.raises(ValueError, match="no format number"):
            load_state(state)


def test_multidimensional_values_storage_and_optimized_matrix_round_trip(device):
    blocks = create_small_matrix(device).set_value(torch.rand(3, 2, 2, device=device))
    for adj in (blocks, create_small_matrix(device).optimize()):
        assert save_and_load(adj) == adj == SparseTensor.from_storage(save_and_load(adj.storage))


def collate_products(matrices):
    return matrices[0], matrices[0] @ torch.ones(2), matrices[0] @ matrices[0]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_worker_multiplies_and_returns_matrices(start_method):
    adj = create_small_matrix("cpu").optimize()
    expected = collate_products([adj])
    ((returned, product, square),) = DataLoader(
        [adj], collate_fn=collate_products, num_workers=1, multiprocessing_context=start_method
    )
    assert (returned, product.tolist(), square) == (adj, expected[1].tolist(), expected[2])


def test_share_memory_leaves_no_stale_plan():
    adj, x = create_edge_case_pattern("cpu"), torch.rand(29, 4)
    adj = adj.set_value(torch.rand(adj.nnz()))
    other, before = adj.copy(), [adj @ x for _ in range(5)][-1]
    address = other.storage.pattern.col.data_ptr()
    assert not adj.is_shared() and adj.share_memory_().is_shared()
    assert other.storage.pattern.col.data_ptr() == address
    assert torch.equal(adj @ x, before) and torch.equal(other @ x, before)


@pytest.mark.cuda
def test_pinned_matrix_moves_to_gpu():
    pinned = create_small_matrix("cpu").pin_memory()
    assert pinned.is_pinned() and not create_small_matrix("cpu").is_pinned()
    assert pinned.cuda(non_blocking=True) == create_small_matrix("cuda")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "saved in format 2"),
        ({"col": tensor([0, 1, 7])}, "col holds the index 7"),
        ({"col": tensor([1, 0, 1])}, "damaged"),
        ({"order": tensor([2, 1, 9])}, "damaged"),
        ({"order": tensor([2.0, 1.0, 0.0])}, "damaged: the order"),
        ({"order": [2, 1, 0]}, "damaged: the order"),
        ({"rowptr": tensor([0, 4, 3])}, "damaged: rowptr must be non-decreasing"),
        ({"rowptr": None}, "damaged"),
        ({"sparse_sizes": None}, "damaged: sparse_sizes must be two integers"),
        ({"value": tensor([1.0])}, r"damaged: value must have shape \(3,\)"),
        ({"format": tensor([1, 1])}, "saved in format"),
    ],
)
def test_damaged_or_newer_state_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        load_state({**FORMAT_1, **change})
