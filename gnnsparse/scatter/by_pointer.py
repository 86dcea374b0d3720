"""Reductions and gathers whose groups are segments of consecutive items, given by their start positions."""

import torch
from torch import Tensor

from gnnsparse.index_cache import get_cached_conversion
from gnnsparse.kernels.tracing import is_traced
from gnnsparse.ops.operands import cast
from gnnsparse.ops.segments import build_segment_pattern
from gnnsparse.ops.spmm import validate_reduction
from gnnsparse.pattern import Pattern
from gnnsparse.scatter.arguments import broadcast_index, validate_index, validate_pointers
from gnnsparse.scatter.axes import Axes
from gnnsparse.scatter.groups import Groups, SegmentGroups
from gnnsparse.scatter.reductions import find_extrema, get_output_size, reduce_groups
from gnnsparse.scatter.traced import trace_pointer_groups
from gnnsparse.structure.convert import CachedPattern


def build_pointer_groups(src: Tensor, indptr: Tensor, length: int | None) -> Groups:
    """``indptr`` has passed ``validate_index``. Without ``length``, the items end with the last group."""
    dim, pointer_count = indptr.dim() - 1, indptr.size(-1)
    indptr = broadcast_index("indptr", indptr, src, dim, pointer_count)
    if pointer_count == 0:
        indptr = indptr.new_zeros(*indptr.shape[:dim], 1, *indptr.shape[dim + 1 :])
    axes = Axes(src, indptr, dim)
    if is_traced():
        return trace_pointer_groups(axes, axes.flatten_index(indptr), length)
    if indptr.dim() == 1:
        pattern = _get_cached_segments(indptr, length)
        return SegmentGroups(axes, pattern, pattern.row_count, pattern.column_count)
    indptr = axes.flatten_index(indptr)
    _, _, length = validate_pointers(indptr, length, axes.batch_count)
    rowptr = torch.constant_pad_nd(indptr.diff().flatten().cumsum(0), (1, 0))
    positions = torch.arange(length, device=indptr.device)
    items = ((positions >= indptr[:, :1]) & (positions < indptr[:, -1:])).flatten().nonzero().squeeze(1).int()
    return SegmentGroups(
        axes, Pattern(rowptr, items, length * axes.batch_count, is_distinct=True), max(pointer_count - 1, 0), length
    )


def _get_cached_segments(indptr: Tensor, length: int | None) -> Pattern:
    def build(copy: Tensor) -> CachedPattern:
        first, last, item_count = validate_pointers(copy, length, 1)
        if (first, last) == (0, item_count):
            return CachedPattern(build_segment_pattern(cast(copy, torch.int64), item_count), None)
        items = torch.arange(first, last, dtype=torch.int32, device=copy.device)
        return CachedPattern(Pattern(cast(copy - first, torch.int64), items, item_count, is_distinct=True), None)

    return get_cached_conversion(("segments", length), build, indptr).pattern


def _build_output_groups(src: Tensor, indptr: Tensor, out: Tensor | None) -> Groups:
    indptr = validate_index("indptr", indptr, src)
    dim = indptr.dim() - 1
    groups = build_pointer_groups(src, indptr, src.size(dim))
    if (size := get_output_size(src, dim, out, groups.size)) != groups.size:
        raise ValueError(f"out must have size {groups.size} in dimension {dim}, one for each segment; got {size}")
    return groups


def _find_segment_extrema(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    result, arg = find_extrema(_build_output_groups(src, indptr, out), src, reduce, None)
    return result if out is None else out.copy_(result), arg


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces the items from ``indptr[..., i]`` up to ``indptr[..., i + 1]`` for each ``i``.

    Args:
        src: Shape ``(..., items, ...)``.
        indptr: Non-decreasing, of shape ``(..., segments + 1)``. Its leading dimensions broadcast over those of
            ``src``.
        out: If given, it is overwritten with the result.
        reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

    Returns:
        A tensor of shape ``(..., segments, ...)``. An empty segment gives 0.

    >>> segment_csr(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 1, 1, 3]))
    tensor([1., 0., 6.])
    """
    result = reduce_groups(_build_output_groups(src, indptr, out), src, validate_reduction(reduce), None, "trunc")
    return result if out is None else out.copy_(result)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Computes the sum of each segment.

    Args:
        src, indptr, out: As for :func:`segment_csr`.

    Returns:
        A tensor with the shape of ``src``, but one element for each segment along the last dimension of ``indptr``.
    """
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Computes the mean of each segment.

    Args:
        src, indptr, out: As for :func:`segment_csr`.

    Returns:
        A tensor with the shape of ``src``, but one element for each segment along the last dimension of ``indptr``.
    """
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Computes the minimum of each segment, and its position.

    Args:
        src, indptr, out: As for :func:`segment_csr`.

    Returns:
        Two tensors shaped as for :func:`segment_csr`: each minimum, and its first position, which is the number of
        items for an empty segment.
    """
    return _find_segment_extrema(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Computes the maximum of each segment, and its position.

    Args:
        src, indptr, out: As for :func:`segment_csr`.

    Returns:
        Two tensors shaped as for :func:`segment_csr`: each maximum, and its first position, which is the number of
        items for an empty segment.
    """
    return _find_segment_extrema(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each segment's value for its items: the adjoint of :func:`segment_sum_csr`.

    Args:
        src: Shape ``(..., segments, ...)``.
        indptr: Non-decreasing, of shape ``(..., segments + 1)``.
        out: If given, it receives the result. Without it, the items end at the last pointer.

    Returns:
        A tensor of shape ``(..., items, ...)``. Items outside all segments are 0, or keep their value in ``out``.

    >>> gather_csr(torch.tensor([1.0, 0.0, 6.0]), torch.tensor([0, 1, 1, 3]))
    tensor([1., 6., 6.])
    """
    indptr = validate_index("indptr", indptr, src)
    dim = indptr.dim() - 1
    groups = build_pointer_groups(src, indptr, get_output_size(src, dim, out, None))
    if src.size(dim) != groups.size:
        raise ValueError(
            f"src must have size {groups.size} in dimension {dim}, one for each segment; got {src.size(dim)}"
        )
    items = groups.gather(groups.axes.flatten(src))
    if out is None:
        return groups.axes.unflatten(items, groups.length)
    is_inside = groups.gather(src.new_ones((groups.size * groups.axes.batch_count, 1), dtype=torch.bool))
    return out.copy_(groups.axes.unflatten(items.where(is_inside, groups.axes.flatten(out)), groups.length))


segment_add_csr = segment_sum_csr
