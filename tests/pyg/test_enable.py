"""enable() changes a process permanently and must precede PyG's import, so these tests start their own processes."""

import subprocess
import sys
from pathlib import Path

import pytest

import gnnsparse
from pyg_reference import torch_geometric

FAILED_ENABLE = """
import sys, torch, torch._dynamo, gnnsparse
from unittest.mock import patch
from gnnsparse.pyg import layers

def get_state():
    modules = {name for name in sys.modules if name.startswith(("torch_geometric", "torch_sparse", "torch_scatter"))}
    owners = gnnsparse.SparseTensor, gnnsparse.SparseStorage, torch.jit, torch.ops.torch_sparse, torch.ops.torch_scatter
    return modules, [dict(vars(owner)) for owner in owners], set(torch.serialization.get_safe_globals())

before = get_state()
with patch.object(layers, "install", side_effect=KeyboardInterrupt):
    try:
        gnnsparse.pyg.enable()
    except KeyboardInterrupt:
        assert get_state() == before
    else:
        sys.exit("enable() did not raise")

had_script = hasattr(torch.jit, "script")
gnnsparse.dropin.install()
gnnsparse.pyg.enable()
gnnsparse.pyg.enable()
assert hasattr(torch.jit, "script") == had_script

import torch_scatter
from torch_geometric import nn, typing
assert typing.torch_scatter is not torch_scatter and torch_scatter.scatter is gnnsparse.scatter.scatter
adj = gnnsparse.SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 3.0]]))
model = nn.Sequential("x, adj", [(nn.SimpleConv(), "x, adj -> x")])
assert model(torch.ones(2, 1), adj).tolist() == [[3.0], [3.0]]
"""


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_pyg_runs_on_gnnsparse(device):
    cases = Path(__file__).with_name("enabled_cases.py")
    marker = "cuda" if device == "cuda" else "not cuda"
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marker, str(cases))


def test_failed_call_changes_nothing_and_can_be_repeated():
    run_python("-c", FAILED_ENABLE)


def test_call_after_importing_pyg_raises_and_changes_nothing():
    with pytest.raises(RuntimeError, match="too late: torch_geometric is already imported"):
        gnnsparse.pyg.enable()
    assert torch_geometric.typing.SparseTensor is not gnnsparse.SparseTensor
    assert getattr(sys.modules.get("torch_sparse"), "SparseTensor", None) is not gnnsparse.SparseTensor
