"""Time and memory of calls."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
ROUND_SECONDS = 0.004  # short calls are repeated back to back for this long
MIN_ROUNDS, MAX_ROUNDS = 3, 9
TIMEOUT_SECONDS = 6


def measure_seconds_per_call(call: Call, repeats: int, device: str) -> float:
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_implementations(implementations: Mapping[str, Call], device: str, budget: float) -> dict[str, float]:
    """The median seconds per call of each implementation. They are interleaved, so that noise affects all equally.

    All must be warmed up. Rounds stop after ``budget`` seconds, but there are at least ``MIN_ROUNDS`` unless those
    exceed ``TIMEOUT_SECONDS``.
    """
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    start = time.perf_counter()
    for round_count in range(1, MAX_ROUNDS + 1):
        for name, call in implementations.items():
            estimate = min(samples[name], default=None) or measure_seconds_per_call(call, 1, device)
            is_sample = not samples[name] and estimate > ROUND_SECONDS
            repeats = math.ceil(ROUND_SECONDS / estimate)
            samples[name].append(estimate if is_sample else measure_seconds_per_call(call, repeats, device))
        if time.perf_counter() - start > (budget if round_count >= MIN_ROUNDS else TIMEOUT_SECONDS):
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_peak_bytes(call: Call) -> int:
    """The peak GPU memory of ``call``, above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - initial_bytes
