"""The cubin cache and the choice of NVRTC. No test here needs a GPU."""

import importlib.metadata
import os
import re
import sys

import pytest
import torch

from gnnsparse.kernels.cuda import bindings, compiler
from gnnsparse.kernels.plan import PLAN_VARIANT

pytestmark = pytest.mark.usefixtures("nvrtc")
ELF_MAGIC = b"\x7fELF"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPARSE_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_cache_key_covers_architecture_sources_and_nvrtc_patch_version(monkeypatch):
    cubin = compiler.get_cubin(PLAN_VARIANT, 90)
    monkeypatch.setattr(compiler, "_compile", lambda *_: b"recompiled")
    assert compiler.get_cubin(PLAN_VARIANT, 90) == cubin
    assert compiler.get_cubin(PLAN_VARIANT, 80) == b"recompiled"

    major, minor, patch = compiler.get_nvrtc_version().split(".")
    changes = {
        "read_sources": {**compiler.read_sources(), "common/plan.h": b"edited"},
        "get_nvrtc_version": f"{major}.{minor}.{int(patch) + 1}",
    }
    for name, value in changes.items():
        with monkeypatch.context() as patches:
            patches.setattr(compiler, name, lambda value=value: value)
            assert compiler.get_cubin(PLAN_VARIANT, 90) == b"recompiled"


def test_cache_evicts_its_oldest_entries_and_no_other_files(cache_directory, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED_CUBINS", 2)
    cache_directory.mkdir()
    names = ["notes.txt", f"spmm-{'1' * 32}", f"spmm-{'0' * 32}"]
    for timestamp, name in enumerate(names):
        (cache_directory / name).touch()
        os.utime(cache_directory / name, (timestamp, timestamp))
    compiler.get_cubin(PLAN_VARIANT, 90)

    assert [(cache_directory / name).exists() for name in names] == [True, False, True]
    assert len(list(cache_directory.iterdir())) == 3


def test_corrupt_cache_entry_is_recompiled(cache_directory):
    cubin = compiler.get_cubin(PLAN_VARIANT, 90)
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.get_cubin(PLAN_VARIANT, 90) == cubin
    assert path.read_bytes().endswith(cubin)


def test_compilation_succeeds_with_an_unwritable_cache(cache_directory):
    cache_directory.write_text("a file instead of the directory")
    assert compiler.get_cubin(PLAN_VARIANT, 90).startswith(ELF_MAGIC)


def test_error_for_an_old_gpu_names_its_compute_capability():
    with pytest.raises(RuntimeError, match=r"7\.5 or newer; this one has 7\.0"):
        compiler.get_cubin(PLAN_VARIANT, 70)


def test_gpu_newer_than_nvrtc_gets_a_cubin_for_a_lower_minor_version():
    assert compiler.get_cubin(PLAN_VARIANT, 99) == compiler.get_cubin(PLAN_VARIANT, 90)
    with pytest.raises(RuntimeError, match=r"none is compatible with this GPU's 99\.0"):
        compiler.get_cubin(PLAN_VARIANT, 990)


def test_nvrtc_is_the_version_that_torch_installed():
    if not torch.version.cuda or not list(importlib.metadata.distributions(name="nvidia-cuda-nvrtc")):
        pytest.skip("needs a torch wheel for CUDA 13 or newer")
    assert compiler.get_nvrtc_version() == importlib.metadata.version("nvidia-cuda-nvrtc")
    assert compiler.get_nvrtc_version().startswith(f"{torch.version.cuda}.")


def test_error_for_mismatched_bindings_has_the_pip_command(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr("cuda.bindings.__version__", "13.5.1")
    with pytest.raises(RuntimeError, match=r"CUDA 12\.6, .* 13\.5\.1; run: .* -m pip install 'cuda-bindings==12\.\*'$"):
        bindings.import_bindings.__wrapped__("driver")


def test_error_for_missing_bindings_has_the_pip_command(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match=re.escape(sys.executable) + r"'? -m pip install 'cuda-bindings==13\.\*'$"):
        bindings.import_bindings.__wrapped__("nvrtc")


def test_error_for_mismatched_nvrtc_has_the_pip_command(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    with pytest.raises(RuntimeError, match=r"but NVRTC is \d+\.\d+; run: .* 'nvidia-cuda-nvrtc==99\.1\.\*'$"):
        compiler._load_nvrtc.__wrapped__()
