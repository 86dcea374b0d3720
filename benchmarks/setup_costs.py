"""One-time costs: the first call on a new pattern, and building the locality schedule."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.report import Measurement, compare_with_best_peer
from benchmarks.timing import measure_seconds_per_call, time_implementations
from gnnsparse import SparseTensor
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.planner import Planner
from gnnsparse.kernels.spmm import spmm
from gnnsparse.pattern import Pattern

FIRST_CALL_WIDTHS = (32, 128)
AMORTISATION_WIDTH = 128


def measure_first_call(name: str, adj: SparseTensor, budget: float) -> Iterator[Measurement]:
    """From int64 CSR arrays, with all checks, to one fp32 product."""
    (rowptr, col, _), device = adj.csr(), adj.device()
    value = torch.rand(adj.nnz(), device=device)

    def run_gnnsparse(x: torch.Tensor) -> torch.Tensor:
        return SparseTensor(rowptr=rowptr, col=col, value=value, sparse_sizes=adj.shape) @ x

    def run_torch(x: torch.Tensor) -> torch.Tensor:
        return torch.sparse_csr_tensor(rowptr, col, value, adj.shape, check_invariants=True) @ x

    for width in FIRST_CALL_WIDTHS:
        x = torch.rand(adj.size(1), width, device=device)
        if not torch.allclose(run_gnnsparse(x), run_torch(x), rtol=1e-4):
            raise SystemExit(f"first call, {name}: gnnsparse and torch disagree")
        times = time_implementations(
            {"gnnsparse": partial(run_gnnsparse, x), "torch CSR": partial(run_torch, x)}, device.type, budget
        )
        yield from compare_with_best_peer("first call", name, f"fp32 {width}", times)


def _build_plans(pattern: Pattern, row_bytes: int) -> tuple[Plan, Plan, float]:
    """For a new planner: the plan without a schedule, the selected plan, and the seconds that the selection took."""
    planner = Planner(pattern.rowptr, pattern.col, pattern.column_count)
    planner.expect_reuse()
    unscheduled = planner.get_plan()
    seconds = measure_seconds_per_call(lambda: planner.get_plan(row_bytes), 1, pattern.device.type)
    return unscheduled, planner.get_plan(row_bytes), seconds


def measure_schedule(
    name: str, adj: SparseTensor, dtypes: dict[str, torch.dtype], widths: Sequence[int], budget: float
) -> Iterator[Measurement]:
    """Uses internal classes, since the public API cannot disable the schedule."""
    pattern, device = adj.storage.pattern, adj.device().type
    max_row_bytes = max(*widths, AMORTISATION_WIDTH) * max(dtype.itemsize for dtype in dtypes.values())
    if device == "cuda":
        _build_plans(pattern, max_row_bytes)  # loads torch's kernels
    unscheduled, scheduled, build_seconds = _build_plans(pattern, max_row_bytes)
    status = "not built" if scheduled is unscheduled else "built"
    print(f"{name}: the schedule is {status}, after {build_seconds * 1e3:.1f} ms")
    if scheduled is unscheduled:
        return
    for dtype_name, dtype in dtypes.items():
        value = torch.rand(adj.nnz(), device=device).to(dtype)
        for width in sorted({*widths, AMORTISATION_WIDTH}):
            x, case = torch.randn(adj.size(1), width, device=device).to(dtype), f"{dtype_name} {width}"
            pattern.planner.expect_reuse()
            if not pattern.get_plan(x).is_grouped:
                continue
            calls = {
                key: partial(spmm, plan, value, x, "sum") for key, plan in {"on": scheduled, "off": unscheduled}.items()
            }
            if not torch.equal(calls["on"](), calls["off"]()):
                raise SystemExit(f"schedule, {name}, {case}: the results are not bitwise equal")
            times = time_implementations(calls, device, budget)
            yield Measurement("schedule on", name, case, times["on"], "schedule off", times["off"])
            if width == AMORTISATION_WIDTH:
                saved_seconds = max(times["off"] - times["on"], 1e-9)
                yield Measurement(
                    "calls to amortise the schedule", name, case, saved_seconds, "the time a call saves", build_seconds
                )
