"""Reads the memory limits and the usage of this process's Linux control groups, in versions 1 and 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_POINT = Path("/sys/fs/cgroup")
UNLIMITED_BYTES = 1 << 62  # version 1 reports "no limit" as a number close to 2^63


class _FileNames(NamedTuple):
    limit: str
    usage: str
    # Keys in memory.stat that cover the subtree. They exclude tmpfs and shared memory, which cannot be dropped.
    page_cache_keys: tuple[str, str]


_VERSION_1 = _FileNames("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_VERSION_2 = _FileNames("memory.max", "memory.current", ("active_file", "inactive_file"))


class MemoryCgroup(NamedTuple):
    """A control group that has a memory limit."""

    directory: Path
    file_names: _FileNames
    limit_bytes: int

    def read_free_bytes(self) -> int:
        """The limit minus the usage of all its processes. Page cache counts as free, since the kernel reclaims it."""
        usage_bytes = page_cache_bytes = 0
        with suppress(OSError, ValueError):  # some sandboxes expose only the limit, or no statistics
            usage_bytes = int((self.directory / self.file_names.usage).read_text())
            statistics = dict(map(str.split, (self.directory / "memory.stat").read_text().splitlines()))
            page_cache_bytes = sum(int(statistics.get(key, 0)) for key in self.file_names.page_cache_keys)
        return self.limit_bytes - max(usage_bytes - page_cache_bytes, 0)


def find_memory_cgroups() -> Iterator[MemoryCgroup]:
    """This process's control group and its ancestors, if they have a limit.

    A container has its limit on the top visible group, whatever path the membership file names. A batch scheduler
    sets limits on nested groups, such as a job and its steps.
    """
    try:
        memberships = MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):  # version 2 names no controller
            continue
        file_names, group = _VERSION_1 if controllers else _VERSION_2, Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = MOUNT_POINT / controllers / ancestor
            try:
                limit_bytes = int((directory / file_names.limit).read_text())
            except (OSError, ValueError):  # the group is not visible here, or its limit is "max"
                continue
            if limit_bytes < UNLIMITED_BYTES:
                yield MemoryCgroup(directory, file_names, limit_bytes)
