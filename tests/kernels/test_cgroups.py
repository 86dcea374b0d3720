import psutil
import pytest
import torch

from gnnsparse import SparseTensor
from gnnsparse.kernels import cgroups, host_memory

MIB = 1 << 20
pytestmark = pytest.mark.skipif(psutil.virtual_memory().available < 3 << 30, reason="needs 3 GiB of free memory")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def write_cgroup(request, tmp_path, monkeypatch):
    """Writes a group, with sizes in MiB, into a fake hierarchy in which the process belongs to job/step."""
    is_v1 = request.param == 1
    (tmp_path / "membership").write_text("4:memory:/job/step\n1:cpu,cpuacct:/\n0::/\n" if is_v1 else "0::/job/step\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_POINT", tmp_path)

    def write(group, limit, usage, page_cache=0, shared=0):
        usage, file_bytes, lru_bytes = usage * MIB, (page_cache + shared) * MIB, page_cache * MIB // 2
        if is_v1:
            files = {"limit_in_bytes": limit * MIB if limit else 2**63 - 4096, "usage_in_bytes": usage}
            files["stat"] = (
                f"active_file 0\ninactive_file 0\ntotal_cache {file_bytes}\n"
                f"total_active_file {lru_bytes}\ntotal_inactive_file {lru_bytes}"
            )
        else:
            files = {"max": limit * MIB if limit else "max", "current": usage}
            files["stat"] = f"file {file_bytes}\nactive_file {lru_bytes}\ninactive_file {lru_bytes}"
        directory = tmp_path / ("memory" if is_v1 else "") / group
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (directory / f"memory.{name}").write_text(f"{content}\n")
        return directory

    host_memory.get_total_bytes()  # caches the real value, so that no fake limit outlives the test
    return write


def test_total_memory_is_the_smallest_limit_of_the_group_and_its_ancestors(write_cgroup):
    write_cgroup("", None, 0)
    write_cgroup("job", 500, 0)
    write_cgroup("job/step", 700, 0)
    write_cgroup("other_job", 100, 0)

    assert [cgroup.limit_bytes for cgroup in cgroups.find_memory_cgroups()] == [700 * MIB, 500 * MIB]
    assert host_memory.get_total_bytes.__wrapped__() == 500 * MIB


@pytest.mark.parametrize("group", ["", "job", "job/step"], ids=["container", "ancestor", "leaf"])
def test_result_is_rejected_if_other_processes_use_the_limit(write_cgroup, group):
    write_cgroup(group, 2048, 1998)
    adj = SparseTensor(row=torch.tensor([0]), col=torch.tensor([0]), sparse_sizes=(2**14, 1))

    assert host_memory.get_free_bytes() == 50 * MIB
    with pytest.raises(host_memory.TooLargeError, match=r"need 1\.1 GB, but only 0\.1 GB"):
        adj @ torch.ones(1, 2**14)


def test_free_memory_is_the_minimum_over_groups(write_cgroup):
    write_cgroup("job", 4096, 4000)
    write_cgroup("job/step", 1024, 24)

    assert host_memory.get_free_bytes() == 96 * MIB


def test_page_cache_is_free_but_shared_memory_is_not(write_cgroup):
    write_cgroup("job", 2048, 2048, page_cache=600, shared=900)

    assert host_memory.get_free_bytes() == 600 * MIB


def test_usage_applies_without_statistics(write_cgroup):
    (write_cgroup("job", 2048, 2000) / "memory.stat").unlink()

    assert host_memory.get_free_bytes() == 48 * MIB
