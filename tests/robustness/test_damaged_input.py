"""Input that would cause out-of-bounds accesses. scripts/sanitize runs these tests too, to detect silent ones."""

import io
import random
import shutil
import sys
import zipfile
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import gnnsparse
from gnnsparse import SparseTensor, linalg, nn, scatter
from gnnsparse.kernels import _cpu, extension
from gnnsparse.kernels.attention import AttentionOperands, AttentionSettings
from gnnsparse.nn import GCNConv, SAGEConv, gcn_norm, relu_dropout
from gnnsparse.ops.attention import attend
from gnnsparse.sampling import NeighborLoader
from reference import assert_valid_pattern

NODE_COUNT, WIDTH = 300, 8


def make_operands(device):
    """Each tensor is a view at an offset, so that freeing its storage leaves a non-null data pointer."""
    node_ids = torch.arange(NODE_COUNT, device=device)
    tensors = {
        "index": node_ids,
        "pointers": torch.arange(NODE_COUNT + 1, device=device),
        "edges": node_ids.repeat(2, 1),
    }
    tensors |= {"x": torch.ones(NODE_COUNT, WIDTH, device=device), "value": torch.ones(NODE_COUNT, device=device)}
    inputs = SimpleNamespace(**{name: torch.cat([tensor[:1], tensor])[1:] for name, tensor in tensors.items()})
    inputs.adj = SparseTensor(row=node_ids, col=node_ids.flip(0), value=inputs.value)
    inputs.unweighted, inputs.valid_x = inputs.adj.set_value(None), torch.ones(NODE_COUNT, WIDTH, device=device)
    inputs.loader = NeighborLoader((inputs.pointers, inputs.index, inputs.value), [1], features=inputs.x)
    return inputs


OPERATIONS = {
    "x": {
        "product": lambda inputs: inputs.adj @ inputs.x,
        "product that casts": lambda inputs: inputs.adj.to(torch.complex64) @ inputs.x,
        "from the left": lambda inputs: inputs.x.t() @ inputs.adj,
        "sddmm's left": lambda inputs: gnnsparse.sddmm(inputs.adj, inputs.x, inputs.valid_x),
        "sddmm's right": lambda inputs: gnnsparse.sddmm(inputs.adj, inputs.valid_x, inputs.x),
        "gradient": lambda inputs: (inputs.unweighted @ inputs.valid_x.requires_grad_()).backward(inputs.x),
        "values": lambda inputs: inputs.adj.set_value(inputs.x).t(),
        "from_dense": lambda inputs: SparseTensor.from_dense(inputs.x),
        "dropout": lambda inputs: relu_dropout(inputs.x),
        "gcn": lambda inputs: GCNConv(WIDTH, 2).to(inputs.x.device)(inputs.x, inputs.adj),
        "sage": lambda inputs: SAGEConv(WIDTH, 2).to(inputs.x.device)(inputs.x, inputs.adj),
        "gat": lambda inputs: nn.GATConv(WIDTH, 2).to(inputs.x.device)(inputs.x, inputs.adj),
        "appnp": lambda inputs: nn.APPNP(1, 0.1)(inputs.x, inputs.adj),
        "pool": lambda inputs: nn.global_add_pool(inputs.x, inputs.index),
        "messages": lambda inputs: nn.MessagePassing().propagate(inputs.edges, x=inputs.x),
        "gather_csr": lambda inputs: scatter.gather_csr(inputs.x, inputs.pointers),
        "bias": lambda inputs: linalg.addmm(inputs.x, inputs.adj, inputs.valid_x),
        "scaled bias": lambda inputs: linalg.addmm(inputs.x, inputs.adj.double(), inputs.valid_x.double(), beta=2),
        "sampled_addmm": lambda inputs: linalg.sampled_addmm(inputs.adj, inputs.x, inputs.valid_x.t()),
        "solve": lambda inputs: linalg.solve(inputs.adj, inputs.x),
        "loader": lambda inputs: next(iter(inputs.loader)),
        "scatter's out": lambda inputs: scatter.scatter(inputs.valid_x, inputs.index, 0, out=inputs.x),
    },
    "value": {
        "product": lambda inputs: inputs.adj @ inputs.valid_x,
        "sparse product": lambda inputs: inputs.adj @ inputs.adj,
        "sum": lambda inputs: inputs.adj.sum(),
        "transpose": lambda inputs: inputs.adj.t(),
        "clone": lambda inputs: inputs.adj.clone(),
        "cast": lambda inputs: inputs.adj.half(),
        "optimize": lambda inputs: inputs.adj.optimize(),
        "in place": lambda inputs: inputs.adj.mul_(2),
        "repr": lambda inputs: repr(inputs.adj),
        "sample": lambda inputs: inputs.adj.sample_adj(inputs.index, 1),
        "softmax": lambda inputs: gnnsparse.softmax(inputs.adj),
        "solve": lambda inputs: linalg.solve(inputs.adj, inputs.valid_x),
        "loader": lambda inputs: next(iter(inputs.loader)),
        "factor": lambda inputs: inputs.unweighted.mul_nnz(inputs.value),
        "diagonal": lambda inputs: inputs.unweighted.set_diag(inputs.value),
        "scatter": lambda inputs: scatter.scatter(inputs.value, inputs.index),
    },
    "index": {
        "row": lambda inputs: SparseTensor(row=inputs.index, col=inputs.pointers[:-1]),
        "col": lambda inputs: SparseTensor(rowptr=inputs.pointers, col=inputs.index),
        "selection": lambda inputs: inputs.adj[inputs.index],
        "pool": lambda inputs: nn.global_max_pool(inputs.valid_x, inputs.index),
        "loader": lambda inputs: next(iter(inputs.loader)),
        "seeds": lambda inputs: NeighborLoader(inputs.adj, [1], inputs.index),
        "walk": lambda inputs: inputs.adj.random_walk(inputs.index, 2),
        "scatter": lambda inputs: scatter.scatter(inputs.valid_x, inputs.index, 0),
    },
    "pointers": {"segments": lambda inputs: scatter.segment_csr(inputs.valid_x, inputs.pointers)},
    "edges": {
        "layer": lambda inputs: GCNConv(WIDTH, 2).to(inputs.x.device)(inputs.valid_x, inputs.edges),
        "gcn_norm": lambda inputs: gcn_norm(inputs.edges),
    },
}


@pytest.mark.parametrize(
    ("name", "operation"), [(name, operation) for name, operations in OPERATIONS.items() for operation in operations]
)
def test_tensor_with_freed_or_shrunk_storage_is_rejected(device, name, operation):
    for removed_bytes in (1, sys.maxsize):
        inputs = make_operands(device)
        for _ in range(
            0 if operation == "solve" else 4
        ):  # until the fast path is cached; NumPy would pin a solve's storage
            OPERATIONS[name][operation](inputs)
        storage = getattr(inputs, name).untyped_storage()
        storage.resize_(max(storage.nbytes() - removed_bytes, 0))
        with pytest.raises(RuntimeError, match=r"without memory|out of bounds for storage"):
            OPERATIONS[name][operation](inputs)


def run_attention(adj, x, value):
    """Passes the leaf tensors themselves, like a layer's parameter that needs no view."""
    x.data, value.data = x.data.unsqueeze(1), value.data[None, :WIDTH]
    return attend(adj.storage.pattern, False, AttentionOperands(x, None, value, None), AttentionSettings(0.2))


@pytest.mark.parametrize("change", [lambda tensor: tensor[..., :1].clone(), torch.Tensor.half], ids=["shrunk", "cast"])
@pytest.mark.parametrize("name", ["x", "value"])
@pytest.mark.parametrize(
    "product",
    [
        lambda inputs: inputs.adj @ inputs.x,
        lambda inputs: inputs.adj.matmul(inputs.x, "max"),
        lambda inputs: gnnsparse.sddmm(inputs.adj, inputs.x, inputs.x).sum() + (inputs.adj @ inputs.adj).sum(),
        lambda inputs: run_attention(inputs.adj, inputs.x, inputs.value),
    ],
    ids=["sum", "max", "sddmm and sparse", "attention"],
)
def test_operand_replaced_before_backward_is_rejected(device, product, name, change):
    inputs = make_operands(device)
    inputs.x.requires_grad_(), inputs.value.requires_grad_()
    out = product(inputs).sum()
    getattr(inputs, name).data = change(getattr(inputs, name).data)  # as Module.half does; the version counter stays
    with pytest.raises(RuntimeError, match="between the forward and the backward pass"):
        out.backward()


def test_tangent_may_have_another_dtype(device):
    inputs = make_operands(device)
    with forward_ad.dual_level():
        adj = inputs.adj.set_value(forward_ad.make_dual(inputs.value.clone(), inputs.value.half()))
        out = adj @ forward_ad.make_dual(inputs.valid_x, inputs.valid_x.double())
        assert torch.equal(forward_ad.unpack_dual(out).tangent, 2 * inputs.valid_x)


def test_sampling_rejects_a_shrunk_parameter(device):
    inputs = make_operands(device)
    inputs.value.requires_grad_().data = torch.ones(1, device=device)
    with pytest.raises(ValueError, match="one for each entry"):
        inputs.adj.sample_adj(inputs.index, 1)
    with pytest.raises(ValueError, match="one for each entry"):
        next(iter(inputs.loader))


def test_modified_pytree_leaves_do_not_affect_the_matrix(device):
    inputs = make_operands(device)
    adj = inputs.unweighted.set_value(inputs.value.requires_grad_()).t()
    leaves, tree = pytree.tree_flatten(adj)
    assert pytree.tree_unflatten(leaves, tree).storage.pattern is adj.storage.pattern
    rowptr, col, _, _, order = leaves
    order.fill_(2**30)
    with pytest.raises(ValueError, match="no permutation"):
        pytree.tree_unflatten(leaves, tree)
    rowptr.fill_(2**30), col.fill_(2**30)
    with pytest.raises(ValueError, match="holds the index 1073741824"):
        pytree.tree_unflatten(leaves, tree)
    for matrix in (adj, pytree.tree_map(lambda leaf: leaf, adj)):
        assert_valid_pattern(matrix)
        assert torch.equal(matrix @ inputs.valid_x, inputs.valid_x)


@pytest.mark.parametrize("convert", [SparseTensor.from_scipy, gnnsparse.from_scipy], ids=["matrix", "index"])
@pytest.mark.parametrize(
    ("layout", "array", "index", "value"),
    [
        *[(layout, "indices", 1, value) for layout in ("csr", "csc", "bsr") for value in (-(10**9), 10**9)],
        *[(layout, "indptr", index, 10**9) for layout in ("csr", "csc", "bsr") for index in (1, -1)],
        ("csc", "indptr", slice(1, None), [10**9, 0, 0, 0]),
        ("coo", "row", 1, 10**9),
    ],
)
def test_invalid_scipy_matrix_is_rejected_before_scipy_reads_it(convert, layout, array, index, value):
    matrix = scipy.sparse.coo_array(np.eye(4)).asformat(layout)
    getattr(matrix, array)[index] = value
    with pytest.raises(ValueError, match="SciPy matrix is damaged"):
        convert(matrix)


def test_saved_file_with_a_changed_byte_is_rejected_or_valid():
    row, col = torch.randint(6, (2, 20))
    torch.save(SparseTensor(row=row, col=col, value=torch.ones(20, requires_grad=True)), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        name = rng.choice([name for name in members if "/data" in name and members[name]])
        content = bytearray(members[name])
        content[rng.randrange(len(content))] = rng.choice([0, 1, 5, 21, 127, 255])
        with zipfile.ZipFile(tampered := io.BytesIO(), "w") as archive:
            for member, data in (members | {name: bytes(content)}).items():
                archive.writestr(member, data)
        loaded = None
        with suppress(Exception):  # a damaged archive can raise anything
            loaded = torch.load(io.BytesIO(tampered.getvalue()), weights_only=True)
        outcomes.add(type(loaded))
        if isinstance(loaded, SparseTensor):
            assert_valid_pattern(loaded)
            assert (loaded.t() @ torch.ones(loaded.size(0), 3)).shape == (loaded.size(1), 3)
    assert {SparseTensor, type(None)} <= outcomes


def _contract(form, layouts, matrices, output_index, dtype, lhs, rhs):
    indices = [index for matrix in matrices for index in matrix.csr()[:2]]
    sizes = [size for matrix in matrices for size in matrix.sparse_sizes()]
    return torch.ops.gnnsparse.contract(form, layouts, indices, sizes, output_index, dtype, lhs, rhs, None)


TALL = SparseTensor(row=torch.arange(NODE_COUNT), col=torch.ones(NODE_COUNT, dtype=torch.int64))
SQUARE, ONES, FEATURES = SparseTensor.eye(NODE_COUNT), torch.ones(NODE_COUNT), torch.ones(NODE_COUNT, WIDTH)


@pytest.mark.parametrize(
    "call",
    [
        lambda: _contract("sum", "csr", [SQUARE], 0, torch.float32, ONES.half(), FEATURES),
        lambda: _contract("sum", "csr", [SQUARE], 1, torch.float16, FEATURES, FEATURES),
        lambda: _contract("max", "csr", [SQUARE], 1, torch.float32, FEATURES, FEATURES),
        lambda: _contract("sum", "csr+loops", [TALL], 0, torch.float32, None, FEATURES[:2].clone()),
        lambda: _contract("sparse", "csr csr", [SQUARE, SparseTensor.eye(1)], 0, torch.float32, None, None),
        lambda: torch.ops.gnnsparse.gcn_weights("csr", TALL.t().csr()[:2], [2, NODE_COUNT], None, torch.float32),
    ],
    ids=["narrow values", "narrow result", "no arg indices", "loops", "sparse sizes", "gcn sizes"],
)
def test_operator_rejects_inconsistent_arguments(call):
    with pytest.raises(ValueError, match=r"cannot take the operands|square|cannot multiply"):
        call()


def test_stale_extension_requests_a_rebuild(tmp_path, monkeypatch, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "csrc", tmp_path / "csrc")
    monkeypatch.setattr(extension, "CHECKOUT", tmp_path)
    extension.check_extension()
    with (tmp_path / "csrc/common/spmm.h").open("a") as file:
        file.write("// another field\n")
    with pytest.raises(ImportError, match="rebuild it with: pip install"):
        extension.check_extension()
    monkeypatch.delattr(_cpu, "source_digest")  # an extension built before it had a digest
    with pytest.raises(ImportError, match="rebuild"):
        extension.check_extension()
