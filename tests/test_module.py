import copy
import io
import os
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn, tensor

from gnnsparse import SparseModule, SparseTensor
from reference import create_small_matrix

DENSE = [[1, 2], [0, 3]]


class Model(nn.Module):
    def __init__(self, adj, **options):
        super().__init__()
        self.adj, self.scale = SparseModule(adj, **options), nn.Parameter(torch.ones(1, device=adj.device()))

    def forward(self, x):
        return self.adj().matmul(x) * self.scale


def build_learned_matrix(device="cpu"):
    """DENSE, from a parameter that is not in the entries' order."""
    row, col = tensor([[1, 0, 0], [1, 0, 1]], device=device)
    return SparseTensor(row=row, col=col, value=nn.Parameter(tensor([3.0, 1.0, 2.0], device=device)))


@pytest.mark.parametrize("build", [create_small_matrix, build_learned_matrix])
def test_to_converts_matrix_and_keeps_caches(device, build):
    model = Model(build("cpu")).to(device, torch.float64)
    adj = model.adj()
    assert (adj.device().type, adj.dtype(), adj.to_dense().tolist()) == (device, torch.float64, DENSE)
    assert model.bfloat16().adj().storage.pattern is adj.storage.pattern


def test_parameter_is_trained_and_other_values_are_copied(device):
    adj = build_learned_matrix(device)
    model = Model(adj)
    model(tensor([1.0, 10.0], device=device)).sum().backward()
    torch.optim.SGD(model.adj.parameters(), lr=1).step()
    assert model.adj().to_dense().tolist() == adj.to_dense().tolist() == [[0, -8], [0, -7]]
    fixed = create_small_matrix(device)
    module = SparseModule(fixed)
    fixed.mul_(0)
    assert module().to_dense().tolist() == DENSE and not list(module.parameters())
    with pytest.raises(ValueError, match=r"no nn\.Parameter"):
        SparseModule(adj * 2)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_accepts_other_size(device, assign):
    file = io.BytesIO()
    torch.save(Model(create_small_matrix(device)).state_dict(), file)
    model = Model(SparseTensor.eye(5, device=device))
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert model.adj().to_dense().tolist() == copy.deepcopy(model).adj().to_dense().tolist() == DENSE
    assert list(Model(create_small_matrix(device), persistent=False).state_dict()) == ["scale"]


def test_load_state_dict_after_to_empty(device):
    model = Model(build_learned_matrix()).to("meta").to_empty(device=device)
    model.load_state_dict(Model(build_learned_matrix()).state_dict())
    assert model.adj().to_dense().tolist() == DENSE


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("col", tensor([0, 1, 7]), "col holds the index 7"),
        ("col", tensor([0, 1, 2**32 + 1]), "col holds the index 4294967297"),
        ("col", tensor([1, 0, 1]), "out of order"),
        ("rowptr", tensor([0, 9, 3]), "rowptr must be non-decreasing"),
        ("sparse_sizes", tensor([2, 1]), "has 1 columns"),
        ("value", torch.ones(2), r"value must have shape \(3,\)"),
        ("order", tensor([0, 0, 9]), "no permutation"),
        ("col", [0, 1, 1], "must be a tensor"),
    ],
)
def test_damaged_state_is_rejected_and_changes_nothing(device, name, part, message):
    model = Model(build_learned_matrix(device))
    part = part.to(device) if torch.is_tensor(part) else part
    with pytest.raises(RuntimeError, match=f"'adj' is damaged: .*{message}"):
        model.load_state_dict({**model.state_dict(), f"adj.{name}": part})
    assert model.adj().to_dense().tolist() == DENSE


def test_buffer_write_is_detected_and_validated(device):
    module = SparseModule(create_small_matrix(device))
    before = module()
    module.col.data[2] = 0
    assert module().to_dense().tolist() == [[1, 2], [3, 0]]
    module.col.data[2] = 10**6
    for _ in range(2):
        with pytest.raises(ValueError, match="col holds the index 1000000"):
            module()
    assert before.to_dense().tolist() == DENSE


def test_fullgraph_compile_rejects_unvalidated_indices():
    model, x = Model(build_learned_matrix()), tensor([1.0, 10.0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled(x).tolist() == [21, 30]
    model.adj.col[2] = 0
    with pytest.raises(RuntimeError, match="indices changed"):
        compiled(x)
    assert model(x).tolist() == compiled(x).tolist() == [21, 3]


def train_with_ddp(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{directory}/store", timedelta(seconds=60), 2, rank)
    model = Model(build_learned_matrix())
    if rank == 1:  # DDP broadcasts the buffers of rank 0
        model.adj.col[2] = 0
        model.adj()
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.adj.parameters(), lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(tensor([1.0, 10.0]) * (1 + 2 * rank)).sum().backward()
        optimizer.step()
    torch.save(model.adj(), f"{directory}/{rank}.pt")
    distributed.destroy_process_group()


def test_ddp_broadcasts_indices_and_averages_gradients(tmp_path):
    torch.multiprocessing.spawn(train_with_ddp, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert torch.load(tmp_path / f"{rank}.pt", weights_only=True).to_dense().tolist() == [[-3, -38], [0, -37]]
