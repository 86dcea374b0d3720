"""Reductions and gathers whose groups are given by an index for each item."""

from torch import Tensor

from gnnsparse.kernels.tracing import is_traced
from gnnsparse.ops.spmm import REDUCTIONS, validate_reduction
from gnnsparse.pattern import MAX_SIZE
from gnnsparse.scatter.arguments import broadcast_index, get_last_dim, infer_group_count, validate_count, validate_index
from gnnsparse.scatter.axes import Axes, offset_batches
from gnnsparse.scatter.groups import Groups, IndexGroups
from gnnsparse.scatter.indices import SingleUseIndex
from gnnsparse.scatter.reductions import find_extrema, get_output_size, reduce_groups
from gnnsparse.scatter.traced import trace_index_groups
from gnnsparse.structure.arguments import validate_dim, validate_integer


def build_index_groups(src: Tensor, index: Tensor, dim: int, size: int | None, length: int | None = None) -> Groups:
    """``length`` is the number of items. It defaults to ``src.size(dim)``, and is given if ``src`` has the groups."""
    index = validate_index("index", index, src)
    dim = validate_dim(dim, src.dim())
    length = src.size(dim) if length is None else length
    index = broadcast_index("index", index, src, dim, length)
    axes = Axes(src, index, dim)
    index = index if index.dim() == 1 else axes.flatten_index(index)
    if is_traced():
        return trace_index_groups(axes, index, size, length)
    if size is not None and not 0 <= (size := validate_integer("dim_size", size)) <= MAX_SIZE:
        raise ValueError(f"dim_size must be between 0 and {MAX_SIZE:,}; got {size}")
    size = infer_group_count(index, size)
    if index.dim() > 1:
        index = offset_batches(index, size)
    return IndexGroups(axes, SingleUseIndex(index, validate_count(size * axes.batch_count)), size, length)


def build_output_groups(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Groups:
    return build_index_groups(src, index, dim, get_output_size(src, dim, out, dim_size))


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the items that share an index.

    Args:
        src: The items, which lie along ``dim``.
        index: Each item's group: of shape ``(src.size(dim),)``, or broadcastable over the first dimensions of ``src``.
        dim: The dimension to reduce.
        out: If given, it is included in the reduction and receives the result.
        dim_size: The number of groups; by default the highest index plus 1.
        reduce: ``"sum"``, ``"mean"``, ``"min"``, ``"max"`` or ``"mul"``.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``. An empty group gives 0, or 1 for ``"mul"``.

    >>> scatter(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([2, 0, 2]), dim=0).tolist()
    [[2.0], [0.0], [5.0]]
    """
    if not isinstance(reduce, str) or (reduce != "mul" and reduce not in REDUCTIONS):
        raise ValueError(f"the reduction must be one of {', '.join(REDUCTIONS)}, mul; got {reduce!r}")
    return reduce_groups(build_output_groups(src, index, dim, out, dim_size), src, REDUCTIONS.get(reduce, reduce), out)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Computes the sum of the items that share an index.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``.
    """
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Computes the mean of the items that share an index.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``.
    """
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Computes the product of the items that share an index.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``.
    """
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the minimum of the items that share an index, and its position.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`.

    Returns:
        Two tensors shaped as for :func:`scatter`: each minimum, and its first position along ``dim``, which is
        ``src.size(dim)`` if the group is empty or ``out`` supplies the result.
    """
    return find_extrema(build_output_groups(src, index, dim, out, dim_size), src, "min", out)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the maximum of the items that share an index, and its position.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`.

    Returns:
        Two tensors shaped as for :func:`scatter`: each maximum, and its first position along ``dim``, which is
        ``src.size(dim)`` if the group is empty or ``out`` supplies the result.

    >>> scatter_max(torch.tensor([1.0, 5.0, 5.0]), torch.tensor([0, 2, 2]))
    (tensor([1., 0., 5.]), tensor([0, 3, 1]))
    """
    return find_extrema(build_output_groups(src, index, dim, out, dim_size), src, "max", out)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Computes :func:`scatter` along the last dimension of ``index``.

    Args:
        src: Shape ``(..., items, ...)``.
        index: Each item's segment, of shape ``(..., items)``. It need not be sorted.
        out, dim_size: As for :func:`scatter`.
        reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along the last dimension of ``index``.

    >>> segment_coo(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 1, 1]), reduce="mean")
    tensor([1., 3.])
    """
    groups = build_output_groups(src, index, get_last_dim("index", index, src), out, dim_size)
    return reduce_groups(groups, src, validate_reduction(reduce), out, "trunc")


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Computes the sum of each segment.

    Args:
        src, index, out, dim_size: As for :func:`segment_coo`.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along the last dimension of ``index``.
    """
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Computes the mean of each segment.

    Args:
        src, index, out, dim_size: As for :func:`segment_coo`.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along the last dimension of ``index``.
    """
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the minimum of each segment, and its position.

    Args:
        src, index, out, dim_size: As for :func:`segment_coo`.

    Returns:
        As for :func:`scatter_min`.
    """
    return scatter_min(src, index, get_last_dim("index", index, src), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the maximum of each segment, and its position.

    Args:
        src, index, out, dim_size: As for :func:`segment_coo`.

    Returns:
        As for :func:`scatter_max`.
    """
    return scatter_max(src, index, get_last_dim("index", index, src), out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each item the value of its segment: the adjoint of :func:`segment_sum_coo`.

    Args:
        src: Shape ``(..., segments, ...)``.
        index: Each item's segment, of shape ``(..., items)``.
        out: If given, it receives the result.

    Returns:
        ``src[..., index[..., i], ...]`` for each ``i``, of shape ``(..., items, ...)``.

    >>> gather_coo(torch.tensor([1.0, 3.0]), torch.tensor([0, 1, 1]))
    tensor([1., 3., 3.])
    """
    dim = get_last_dim("index", index, src)
    if get_output_size(src, dim, out, index.size(dim)) != index.size(dim):
        raise ValueError(f"out must have size {index.size(dim)} in dimension {dim}, as index has")
    groups = build_index_groups(src, index, dim, src.size(dim), index.size(dim))
    result = groups.axes.unflatten(groups.gather(groups.axes.flatten(src)), groups.length)
    return result if out is None else out.copy_(result)


scatter_add, segment_add_coo = scatter_sum, segment_sum_coo
