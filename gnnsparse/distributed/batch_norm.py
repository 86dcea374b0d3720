"""Batch normalisation over the rows of all ranks. torch's SyncBatchNorm rejects CPU tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gnnsparse.distributed.collectives import Group, sum_over_ranks
from gnnsparse.kernels.scalars import get_accumulator_dtype


class SyncBatchNorm(nn.BatchNorm1d):
    """``BatchNorm1d`` of ``(rows, channels)``, as if the rows of all ranks in ``group`` were one batch.

    A rank may have no rows. The gradients to the weight and the bias cover this rank's rows, as other parameters'
    gradients do.

    Args:
        *arguments: The arguments of ``BatchNorm1d``.
        group: The process group; by default the global one.
        **options: The keyword arguments of ``BatchNorm1d``.
    """

    def __init__(self, *arguments: Any, group: Group = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.group = group

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 2 or input.size(1) != self.num_features:
            raise ValueError(f"expected shape (rows, {self.num_features}); got {tuple(input.shape)}")
        if not self.training and self.track_running_stats:
            return super().forward(input)
        count, mean, variance = _compute_moments(input.detach(), self.group)
        if self.training and self.track_running_stats:
            self._update_running_stats(mean, variance * count / (count - 1).clamp(min=1))
        dtype = get_accumulator_dtype(input.dtype)
        moments = count.to(dtype), mean.to(dtype), (variance + self.eps).rsqrt().to(dtype)
        out: Tensor = _Normalize.apply(input, self.weight, self.bias, *moments, self.group)
        return out

    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        factor = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            running.copy_(running.double().lerp(latest, factor))


def sync_batch_norm[Module: nn.Module](module: Module, group: Group = None) -> Module:
    """Replace each ``BatchNorm1d`` inside ``module`` by a ``SyncBatchNorm`` that shares its parameters.

    Args:
        module: The module to modify in place.
        group: The process group; by default the global one.

    Returns:
        ``module``, or its replacement if it is a ``BatchNorm1d``.
    """
    if isinstance(module, nn.BatchNorm1d):
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        synced: Any = SyncBatchNorm(module.num_features, *options, group=group).train(module.training)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(synced, name, getattr(module, name))
        return synced
    for name, child in module.named_children():
        setattr(module, name, sync_batch_norm(child, group))
    return module


def _compute_moments(x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row count, the mean and the biased variance of each channel, in float64."""
    sums = x.new_zeros((3, x.size(1)), dtype=torch.float64)
    if x.size(0):
        variance, mean = (
            moment.double() for moment in torch.var_mean(x.to(get_accumulator_dtype(x.dtype)), 0, correction=0)
        )
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * x.size(0)
    count, total, squares = sum_over_ranks(sums, group)
    count = count.clamp(min=1)
    mean = total / count
    return count, mean, (squares / count - mean.square()).clamp(min=0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        group: Group,
    ) -> Tensor:
        gain = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(x, count, mean, inverse_std, gain)
        ctx.group = group
        out = (x - mean).mul_(gain)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, count, mean, inverse_std, gain = ctx.saved_tensors
        normalized = (x - mean).mul_(inverse_std)
        local_sums = torch.stack([(grad * normalized).sum(0), grad.sum(0, dtype=mean.dtype)])
        mean_projection, mean_grad = sum_over_ranks(local_sums, ctx.group) / count
        grad_x = normalized.mul_(-mean_projection).add_(grad).sub_(mean_grad).mul_(gain).to(x.dtype)
        grad_weight, grad_bias = (local_sums[index] if ctx.needs_input_grad[1 + index] else None for index in range(2))
        return grad_x, grad_weight, grad_bias, None, None, None, None
