"""Softmax, log-sum-exp and standard deviation over groups. Half types are computed in fp32 and rounded once."""

import torch
from torch import Tensor

from gnnsparse.ops.operands import cast
from gnnsparse.ops.softmax import softmax_in_groups, subtract_group_maximum
from gnnsparse.scatter.by_index import build_output_groups
from gnnsparse.scatter.groups import Groups
from gnnsparse.scatter.reductions import upcast_half, write_output


def _get_float_items(groups: Groups, src: Tensor) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"src must hold floating-point numbers; got {src.dtype}")
    return upcast_half(groups.axes.flatten(src))


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """Computes the softmax over the items that share an index.

    Args:
        src, index, dim, dim_size: As for :func:`scatter`. ``src`` must be floating-point.

    Returns:
        A tensor with the shape of ``src``.

    >>> scatter_softmax(torch.tensor([3.0, 7.0, 3.0]), torch.tensor([0, 1, 0]))
    tensor([0.5000, 1.0000, 0.5000])
    """
    return compute_group_softmax(build_output_groups(src, index, dim, None, dim_size), src)


def compute_group_softmax(groups: Groups, src: Tensor) -> Tensor:
    weights = softmax_in_groups(_get_float_items(groups, src), groups.reduce, groups.gather)
    return groups.axes.unflatten(cast(weights, src.dtype), groups.length)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Computes the logarithm of :func:`scatter_softmax`.

    Args:
        src, index, dim, dim_size: As for :func:`scatter`. ``src`` must be floating-point.
        eps: Added to each group's sum before the logarithm.

    Returns:
        A tensor with the shape of ``src``.

    >>> scatter_log_softmax(torch.tensor([3.0, 7.0, 3.0]), torch.tensor([0, 1, 0]))
    tensor([-0.6931,  0.0000, -0.6931])
    """
    groups = build_output_groups(src, index, dim, None, dim_size)
    shifted = subtract_group_maximum(_get_float_items(groups, src), groups.reduce, groups.gather)
    totals = groups.reduce(shifted.exp(), "sum").masked_fill(groups.count_items() == 0, 1)
    return groups.axes.unflatten(cast(shifted - groups.gather((totals + eps).log()), src.dtype), groups.length)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Computes ``log(sum(exp(src)))`` over the items that share an index.

    Args:
        src, index, dim, out, dim_size: As for :func:`scatter`. ``src`` must be floating-point.
        eps: Added to each group's sum before the logarithm.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``. A group with no items, or only ``-inf``,
        gives 0.

    >>> scatter_logsumexp(torch.tensor([0.0, 7.0, 0.0]), torch.tensor([0, 1, 0]))
    tensor([0.6931, 7.0000])
    """
    groups = build_output_groups(src, index, dim, out, dim_size)
    items = _get_float_items(groups, src)
    maximum = groups.reduce(items.detach(), "max").masked_fill(groups.count_items() == 0, -torch.inf)
    initial = None if out is None else upcast_half(groups.axes.flatten(out))
    if initial is not None:
        maximum = maximum.maximum(initial.detach())
    shift = maximum.nan_to_num(0, 0, 0)
    totals = groups.reduce((items - groups.gather(shift)).exp_(), "sum")
    if initial is not None:
        totals = totals + (initial - shift).exp()
    is_empty = maximum == -torch.inf
    return write_output(
        groups, ((totals.masked_fill(is_empty, 1) + eps).log() + shift).masked_fill(is_empty, 0), src.dtype, out
    )


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Computes the standard deviation of the items that share an index.

    Args:
        src, index, dim, dim_size: As for :func:`scatter`. ``src`` must be floating-point.
        out: If given, it is added to the sum of squares and receives the result.
        unbiased: Whether to divide by the count minus 1.

    Returns:
        A tensor with the shape of ``src``, but ``dim_size`` along ``dim``.

    >>> scatter_std(torch.tensor([1.0, 7.0, 3.0]), torch.tensor([0, 1, 0]), unbiased=False)
    tensor([1., 0.])
    """
    groups = build_output_groups(src, index, dim, out, dim_size)
    items = _get_float_items(groups, src)
    squares = groups.reduce((items - groups.gather(groups.reduce(items, "mean"))).square(), "sum")
    if out is not None:
        squares = squares + groups.axes.flatten(out)
    variance = squares / (groups.count_items() - int(unbiased)).clamp_(min=1)
    is_zero = variance == 0  # where the square root's gradient would be infinite
    return write_output(groups, variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0), src.dtype, out)
