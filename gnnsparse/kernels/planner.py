"""Selects a pattern's plan, and builds the more expensive plans only for a pattern that is reused."""

import torch
from torch import Tensor

from gnnsparse.kernels import host_memory, locality
from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.plan import Plan, build_explicit_plan, build_implicit_plan, group_tasks

# A pattern's forward and backward make two calls; a third shows that it is being reused.
CALLS_BEFORE_REUSE = 2


class Planner:
    """A pattern's plans, of which there are at most three. None is ever evicted, since a CUDA graph may read it."""

    __slots__ = ("_call_count", "_col", "_column_count", "_plans", "_pool", "_rowptr", "is_reused")

    def __init__(self, rowptr: Tensor, col: Tensor, column_count: int) -> None:
        self._rowptr, self._col, self._column_count = rowptr, col, column_count
        self._call_count = 0
        self._plans: dict[str, Plan] = {}
        self._pool: host_memory.Pool | None = None
        self.is_reused = False

    def get_plan(self, row_bytes: int = 0) -> Plan:
        """The plan for gathering rows of ``row_bytes``. With 0, the plan has no locality schedule."""
        device = self._col.device
        if not self.is_reused:
            self._call_count += 1
            if self._call_count > CALLS_BEFORE_REUSE:
                self.expect_reuse()
        plan = self._plans.get("explicit")
        if plan is None:
            if device.type == "cuda" and (not self.is_reused or is_capturing(device)):
                if "implicit" not in self._plans:
                    self._plans["implicit"] = build_implicit_plan(self._rowptr, self._col)
                return self._plans["implicit"]
            plan = self._cache_plan("explicit", build_explicit_plan(self._rowptr, self._col))
        if not (
            self.is_reused and row_bytes and locality.can_benefit_from_schedule(plan, self._column_count, row_bytes)
        ):
            return plan
        if "grouped" not in self._plans and not is_capturing(device):
            groups = locality.find_groups(plan)
            self._cache_plan("grouped", plan if groups is None else group_tasks(plan, groups))
        return self._plans.get("grouped", plan)

    def expect_reuse(self) -> None:
        self.is_reused = True
        if self._col.is_cpu:
            self._pool = host_memory.get_shared_pool()

    def _cache_plan(self, name: str, plan: Plan) -> Plan:
        if self._col.is_cuda:  # the plan's next use may be on another stream
            torch.cuda.current_stream(self._col.device).synchronize()
        return self._plans.setdefault(name, plan)
