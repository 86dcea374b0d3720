"""A validated index that assigns each item to a group, with the patterns that are derived from it."""

from typing import Any

import torch
from torch import Tensor

from gnnsparse._torch_compat import is_exporting
from gnnsparse.index_cache import get_cached_conversion
from gnnsparse.kernels.cache import Cache
from gnnsparse.kernels.indices import copy_and_inspect_indices
from gnnsparse.kernels.tracing import disable_dispatch, disable_tracing, is_traced
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import build_gather_pattern, build_segment_pattern
from gnnsparse.ops.selection import Selection
from gnnsparse.pattern import Pattern, compress_rows
from gnnsparse.scatter.arguments import check_index_type, infer_group_count, trace_group_count
from gnnsparse.structure.arguments import validate_integer
from gnnsparse.structure.build import check_device
from gnnsparse.symbolic_pattern import AnyPattern, SymbolicPattern


class ScatterIndex:
    """An index that is used repeatedly, such as a row of an ``edge_index`` or a batch vector.

    ``index`` is validated, int64 and, except during tracing, private. It has ``length`` items in ``size`` groups.
    """

    is_reused = True

    def __init__(self, index: Tensor, size: int) -> None:
        self.index, self.size, self.length, self.device = index, size, index.size(0), index.device
        self._cache = None if is_traced() else Cache(index.device)
        self._is_sorted = None if self._cache is not None and index.is_cpu else False

    @property
    def nbytes(self) -> int:
        """The size of the two patterns, which are built on demand."""
        return 16 * self.length + 8 * self.size

    def is_sorted(self) -> bool:
        """Whether the index is known to be non-decreasing. Always False on a GPU, where the test would synchronize."""
        if self._is_sorted is None:
            self._is_sorted = copy_and_inspect_indices(None, None, self.index)[2].unsorted_count == 0
        return self._is_sorted

    def get_gather_pattern(self) -> AnyPattern:
        """The ``(items, groups)`` pattern."""
        if self._cache is not None:
            return self._cache.get("gather pattern", lambda: build_gather_pattern(self.index, self.size))
        if not is_traced():
            return self._validate().get_gather_pattern()
        pairs = torch.stack([self.index, torch.arange(self.length, device=self.index.device)])
        return SymbolicPattern("source_to_target", [pairs], self.length, self.size)

    def get_scatter_pattern(self) -> Any:
        """The ``(groups, items)`` pattern."""
        if self._cache is not None and self.is_sorted():
            return self._cache.get(
                "scatter pattern", lambda: build_segment_pattern(compress_rows(self.index, self.size), self.length)
            )
        pattern = self.get_gather_pattern()
        if isinstance(pattern, SymbolicPattern):
            return SymbolicPattern("target_to_source", pattern.indices, self.size, self.length)
        return pattern.transposed()

    def create_selection(self) -> Selection:
        validated = self._validate()
        return Selection(validated.index, validated.size, validated.get_gather_pattern)

    def _validate(self) -> "ScatterIndex":
        """An instance that was created in a trace is not validated, and runs eagerly after a graph break."""
        return self if self._cache is not None or is_traced() else _get_cached_index("index", self.index, self.size)


class SingleUseIndex:
    """A validated index for one call. The caller may still own ``index``, so a backward pass must not read it."""

    is_reused = False

    def __init__(self, index: Tensor, size: int) -> None:
        self.index, self.size, self.length, self.device = index, size, index.size(0), index.device
        self._gather_pattern: Pattern | None = None

    def is_sorted(self) -> bool:
        return False

    def get_gather_pattern(self) -> Pattern:
        """The ``(items, groups)`` pattern, on a private copy of the index."""
        if self._gather_pattern is None:
            self._gather_pattern = _copy_to_gather_pattern(self.index, self.size)
        return self._gather_pattern

    def get_scatter_pattern(self) -> Pattern:
        """The ``(groups, items)`` pattern."""
        return self.get_gather_pattern().transposed()

    def create_selection(self) -> Selection:
        pattern = self.get_gather_pattern()
        return Selection(pattern.col, self.size, lambda: pattern)


def get_scatter_index(name: str, index: Tensor, size: int | None) -> ScatterIndex:
    """From the index cache. ``name`` is used in errors, and ``size`` defaults to the highest index plus 1."""
    check_index_type(name, index)
    if index.dim() != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(index.shape)}")
    if size is None and is_exporting():
        size = trace_group_count(index)
    if size is not None and is_traced():
        return ScatterIndex(index.long(), size)
    return _get_cached_index(name, index, size)


@disable_dispatch
def _get_cached_index(name: str, index: Tensor, size: int | None) -> ScatterIndex:
    check_device(index.device)
    if size is not None and (size := validate_integer("the size", size)) < 0:
        raise ValueError(f"the size must not be negative; got {size}")

    def build(copy: Tensor) -> ScatterIndex:
        return ScatterIndex(cast(copy, torch.int64), infer_group_count(copy, size, name))

    return get_cached_conversion(("scatter", size), build, index)


@disable_tracing
def _copy_to_gather_pattern(index: Tensor, group_count: int) -> Pattern:
    return build_gather_pattern(index.to(torch.int32, copy=True), group_count)
