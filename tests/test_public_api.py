"""Properties that hold for every public name of SparseTensor, SparseStorage, the functions and gnnsparse.scatter."""

import copy
import inspect
import pickle
import typing
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import gnnsparse
from gnnsparse import SparseModule, SparseStorage, SparseTensor, scatter

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

# SparseStorage also has methods for the rest of the package, which torch_sparse lacks.
INTERNAL_STORAGE_NAMES = {
    *("from_pattern", "from_shared_values", "read_value", "weights", "values_at", "matrix", "get_source_and_order"),
    *("get_leaves", "combine_", "set_requires_grad", "with_fixed_values", "select"),
}
PUBLIC_FUNCTIONS = {
    f"{label}.{name}": member
    for label, owner, names in [
        ("SparseTensor", SparseTensor, [name for name in vars(SparseTensor) if name[0] != "_"]),
        ("SparseStorage", SparseStorage, {name for name in vars(SparseStorage) if name[0] != "_"}),
        ("gnnsparse", gnnsparse, gnnsparse.__all__),
        ("scatter", scatter, scatter.__all__),
    ]
    for name in sorted(names)
    if inspect.isroutine(member := getattr(owner, name))
    and not (owner is SparseStorage and name in INTERNAL_STORAGE_NAMES)
}


def get_parameters(function):
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_describes_arguments_and_result(name):
    function = PUBLIC_FUNCTIONS[name]
    docstring = inspect.getdoc(function)
    typing.get_type_hints(function)  # raises if a method shadows a type's name
    assert "Returns" in docstring or "returns" in docstring
    lines = docstring.partition("Args:\n")[2].partition("\n\n")[0].splitlines()
    documented = {word.strip(" *") for line in lines for word in line.partition(":")[0].split(",")}
    assert {parameter.name for parameter in get_parameters(function)} <= documented


def build_operands(value_kind):
    """CPU operands for every function. The matrix is square and unsorted, with a duplicate entry and an empty row."""
    index = tensor([[2, 0, 0, 2, 3, 0], [1, 3, 0, 1, 3, 2]])
    value = torch.arange(1.0, 7.0).div(8).requires_grad_(value_kind == "learned")
    adj = SparseTensor.from_edge_index(index, None if value_kind == "none" else value, (4, 4))
    return SimpleNamespace(
        adj=adj,
        index=index,
        value=value,
        x=torch.arange(8.0).view(4, 2),
        nodes=tensor([3, 0, 2]),
        mask=tensor([True, False, True, True]),
        rowptr=tensor([0, 3, 3, 5, 6]),
        items=torch.arange(12.0).view(6, 2).requires_grad_(value_kind == "learned"),
        torch_matrices=[
            adj.to_dense().detach().to_sparse(layout=item) for item in (torch.sparse_coo, torch.sparse_csc)
        ],
        scipy_matrix=scipy.sparse.csr_array(np.eye(4)),
        column=torch.ones(4, 1),
    )


def get_argument(name, parameter, operands):
    """A valid argument for a required ``parameter`` of the function ``name``."""
    function = name.partition(".")[2]
    if name.startswith("scatter."):
        is_gather = function.startswith("gather")
        index = operands.index[0] if function.endswith("coo") else operands.index[0, :, None]
        return {"src": operands.x if is_gather else operands.items, "index": index, "indptr": operands.rowptr}[
            parameter
        ]
    if parameter == "other":
        return (
            operands.value.detach()
            if "nnz" in function
            else operands.x
            if "mm" in function or "mat" in function
            else operands.column
        )
    if parameter in ("mat", "A"):
        return (
            operands.scipy_matrix
            if "scipy" in function
            else operands.x
            if "dense" in function
            else operands.torch_matrices[0]
        )
    if function == "__narrow_diag__" and parameter != "src":
        return (1, 1)
    by_function = {
        ("select", "idx"): 1,
        ("random_walk", "start"): operands.nodes,
        ("masked_select_nnz", "mask"): operands.value > 0.3,
    }
    arguments = {
        "src": operands.adj,
        "adj": operands.adj,
        "tensors": [operands.adj] * 10,
        "storage": operands.adj.storage,
        "mask": operands.mask,
    }
    arguments |= dict.fromkeys(["edge_index", "index", "indexA", "indexB"], operands.index)
    arguments |= dict.fromkeys(["value", "valueA", "valueB"], operands.value)
    arguments |= dict.fromkeys(["idx", "perm", "subset", "node_idx"], operands.nodes)
    arguments |= dict.fromkeys(["tensor", "left", "right", "matrix"], operands.x)
    arguments |= dict.fromkeys(["dim", "start", "bandwidth"], 1) | dict.fromkeys(["m", "k", "n", "M"], 4)
    arguments |= dict.fromkeys(["length", "blocksize", "num_rows", "num_neighbors", "walk_length", "fill_value"], 2)
    arguments |= {"num_cols": 8, "sparse_sizes": (5, 6), "dtype": torch.float64, "device": "cpu"}
    return by_function.get((function, parameter), arguments[parameter])


def bind_call(name, operands):
    owner, _, function_name = name.partition(".")
    instance = {"SparseTensor": operands.adj, "SparseStorage": operands.adj.storage}.get(owner)
    function = PUBLIC_FUNCTIONS[name] if instance is None else getattr(instance, function_name)
    if function_name == "to":
        return lambda: function(torch.float64)
    required = [item.name for item in get_parameters(function) if item.default is item.empty]
    arguments = [get_argument(name, parameter, operands) for parameter in required]
    return lambda: function(*arguments, **({"device": "cpu"} if function_name == "eye" else {}))


EXPRESSIONS = {
    "list": lambda operands: operands.adj[[1, 2]],
    "lists": lambda operands: operands.adj[[True, False, True, True], (0, 3)],
    "empty list, range": lambda operands: operands.adj[[], range(2)],
    "array, step": lambda operands: operands.adj[np.array([2, 0]), ::-2],
    "slice, integer": lambda operands: operands.adj[1:, 1],
    "constructors": lambda operands: [
        SparseTensor(rowptr=operands.rowptr, col=operands.index[1]),
        SparseStorage(operands.index[0], None, operands.index[1]),
    ],
    "sparse arithmetic": lambda operands: (operands.adj + operands.adj.t()) * operands.adj - 2 * operands.adj / 3,
    "sparse products": lambda operands: [
        operands.adj @ operands.adj,
        operands.adj.matmul(operands.adj, mask=operands.adj),
        operands.x.t() @ operands.adj,
    ],
    "reductions": lambda operands: [
        getattr(operands.adj, item)(dim) for item in ("sum", "mean", "min", "max") for dim in (0, 1)
    ],
    "repeated products": lambda operands: [
        operands.adj.matmul(operands.x, item) for item in ("sum", "mean", "min", "max") * 4
    ],
    "torch operands": lambda operands: [gnnsparse.matmul(matrix, operands.x) for matrix in operands.torch_matrices],
    "cat": lambda operands: [gnnsparse.cat([operands.adj] * count, dim) for count in (2, 10) for dim in (0, (0, 1))],
    "csc layout": lambda operands: (
        operands.adj.set_value(operands.value, "csc")
        .mul_nnz(operands.value, "csc")
        .index_select_nnz(operands.nodes, "csc")
    ),
    "scipy layouts": lambda operands: [operands.adj.to_scipy(layout) for layout in ("csr", "csc", "bsr")],
    "scatter": lambda operands: [
        scatter.scatter(operands.value, operands.index[0], reduce=item) for item in ("sum", "mean", "max", "mul")
    ],
    "copies": lambda operands: [
        copy.deepcopy(operands.adj),
        pickle.loads(pickle.dumps(operands.adj)),
        pytree.tree_map(torch.clone, operands.adj),
    ],
    "module": lambda operands: SparseModule(operands.adj.detach()).double()(),
    "text, equality": lambda operands: [repr(operands.adj), operands.adj == operands.adj.t()],
}
# These need a GPU, return uninitialized memory, or have no operand and so use the default device.
EXCLUDED = ("cuda", "pin_memory", "empty_like", "empty")
CALL_NAMES = [name for name in PUBLIC_FUNCTIONS if name.partition(".")[2] not in (*EXCLUDED, "imag")]


def list_tensors(result):
    """``result`` with every kind of matrix replaced by dense tensors."""
    if isinstance(result, SparseStorage):
        result = SparseTensor.from_storage(result)
    if isinstance(result, SparseTensor):
        return [part for part in result.coo() if part is not None]
    if isinstance(result, tuple | list):
        return [part for item in result for part in list_tensors(item)]
    if isinstance(result, torch.Tensor):
        return [result.to_dense()]
    return (
        [torch.from_numpy(result.toarray())] if scipy.sparse.issparse(result) else [tensor(list(repr(result).encode()))]
    )


@pytest.mark.parametrize("default_device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", [*CALL_NAMES, *EXPRESSIONS])
def test_cpu_operands_ignore_default_device(name, default_device):
    def run(device, value_kind):
        operands = build_operands(value_kind)
        call = bind_call(name, operands) if name in PUBLIC_FUNCTIONS else lambda: EXPRESSIONS[name](operands)
        torch.manual_seed(0)
        with torch.device(device), torch.set_grad_enabled(not name.endswith("_")):
            result = call()
        tensors = list_tensors(result)
        outputs = [item.sum() for item in tensors if item.requires_grad]
        with torch.device(device):
            inputs = [item for item in (operands.value, operands.items) if item.requires_grad]
            gradients = torch.autograd.grad(outputs, inputs, allow_unused=True) if outputs and inputs else ()
        return [*tensors, *(item for item in gradients if item is not None)]

    for value_kind in ("none", "fixed", "learned"):
        assert_close(run(default_device, value_kind), run("cpu", value_kind), rtol=0, atol=0, equal_nan=True)
