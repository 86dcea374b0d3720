"""Runs the CPU kernels with the widest instruction set that the processor has."""

import os
from collections.abc import Callable, Iterable

import torch

from gnnsparse.kernels import _cpu
from gnnsparse.kernels.scalars import SCALAR_TYPES

INSTRUCTION_SETS = _cpu.get_instruction_sets()
_TYPE_INDICES = {dtype: index for index, dtype in enumerate(SCALAR_TYPES)}
_instruction_set = len(INSTRUCTION_SETS) - 1


def use_instruction_set(name: str) -> None:
    """Runs all subsequent CPU kernels with ``"portable"``, ``"avx2"`` or ``"avx512"``."""
    global _instruction_set
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"instruction set {name!r} is not available; this processor has {INSTRUCTION_SETS}")
    _instruction_set = INSTRUCTION_SETS.index(name)


def run_kernel(kernel: Callable[[int, int, int, Iterable[int]], None], dtype: torch.dtype, args: Iterable[int]) -> None:
    kernel(_instruction_set, _TYPE_INDICES[dtype], torch.get_num_threads(), args)


def _release_threads_before_fork() -> None:
    """A forked child would deadlock on OpenMP threads that it does not inherit, so both processes restart the pool."""
    if (
        torch.get_num_threads() > 1
    ):  # a DataLoader worker has one thread, and may have inherited a pool that it cannot stop
        _cpu.release_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_threads_before_fork)
if _requested := os.environ.get("GNNSPARSE_INSTRUCTION_SET"):
    use_instruction_set(_requested)
