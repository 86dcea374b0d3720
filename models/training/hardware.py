"""Select the device and the precision that the user asked for, or raise; and check memory requirements."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from pytorch_lightning.plugins.precision import HalfPrecision, MixedPrecision, Precision

from gnnsparse.datasets.dataset import Sizes
from gnnsparse.kernels.capacity import get_total_memory
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.hyperparameters import Hyperparameters
from gnnsparse.models.training.context import SINGLE_PROCESS, DistributedContext
from gnnsparse.sampling.layerwise import get_memory_limit

ACCELERATORS = ("auto", "cpu", "gpu", "cuda")
PRECISIONS = ("32", "bf16", "fp16", "bf16-true")
PEAK_BYTES_PER_ENTRY = 40  # while GCN adds its self-loops
PARAMETER_COPIES = 5  # the weights, their gradients, Adam's two moments, and the best weights


def select_device(accelerator: str, index: int = 0) -> torch.device:
    """Return the device for one of `ACCELERATORS`. Lightning's "auto" could select one that has no kernels here."""
    if accelerator == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", index)
    if accelerator == "auto":
        return torch.device("cpu")
    raise TrainingError(f"accelerator {accelerator} needs a CUDA GPU, and torch {torch.__version__} finds none")


def get_feature_dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16-true" else torch.float32


class UnscalingMixedPrecision(MixedPrecision):
    """fp16 autocast whose gradients are unscaled before `on_before_optimizer_step`.

    Lightning leaves the unscaling to a fused optimizer, so that hook would read and clip scaled gradients.
    """

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **options: Any) -> Any:  # type: ignore[override]
        def run_closure_and_unscale() -> Any:
            loss = closure()
            assert self.scaler is not None
            self.scaler.unscale_(optimizer)
            return loss

        return super().optimizer_step(optimizer, model, run_closure_and_unscale, **options)


def create_precision_plugin(precision: str, device: torch.device) -> Precision:
    """Return the plugin for one of `PRECISIONS`. Given only a name, Lightning would replace fp16 by bf16 on a CPU."""
    is_cuda_bf16 = precision in ("bf16", "bf16-true") and device.type == "cuda"
    if is_cuda_bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise TrainingError(f"{torch.cuda.get_device_name(device)} cannot compute in bf16; use precision fp16 or 32")
    match precision:
        case "32":
            return Precision()
        case "bf16":
            return MixedPrecision("bf16-mixed", device.type)
        case "fp16":
            return UnscalingMixedPrecision("16-mixed", device.type)
        case "bf16-true":
            return HalfPrecision("bf16-true")
    raise TrainingError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")


def get_synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def can_keep_on_device(
    sizes: Sizes, settings: Hyperparameters, device: torch.device, context: DistributedContext = SINGLE_PROCESS
) -> bool:
    """Return whether an upper bound for the graph, its features and one evaluation fits in half of the memory."""
    if device.type == "cpu" and context.is_distributed:  # every rank would repeat the evaluation on the same cores
        return False
    floats_per_node = sizes.feature_count * sizes.has_dense_features + 4 * max(settings.hidden, sizes.class_count)
    required_bytes = PEAK_BYTES_PER_ENTRY * sizes.nnz + 4 * floats_per_node * sizes.node_count
    return 2 * required_bytes <= (get_memory_limit() if device.type == "cpu" else get_total_memory(device))


def require_memory(
    sizes: Sizes,
    settings: Hyperparameters,
    precision: str,
    device: torch.device,
    context: DistributedContext = SINGLE_PROCESS,
) -> None:
    """Raise TrainingError if a lower bound for a built-in network's memory exceeds that of the device."""
    stored_bytes, activation_bytes = get_feature_dtype(precision).itemsize, 4 if precision == "32" else 2
    widths = [settings.hidden] * (settings.layers - (settings.head == "conv"))
    graph = 4 * sizes.nnz + sizes.node_count * sizes.feature_count * stored_bytes * sizes.has_dense_features
    # Each layer's input is saved for the backward pass, in addition to the widest output and its gradient.
    activations = sizes.node_count * activation_bytes * (sum(widths) + 2 * max([*widths, sizes.class_count]))
    parameter_count = sum(
        fan_in * fan_out for fan_in, fan_out in pairwise([sizes.feature_count, *widths, sizes.class_count])
    )
    weights, available = PARAMETER_COPIES * parameter_count * stored_bytes, get_total_memory(device)
    if weights > available:
        raise TrainingError(
            f"a network from {sizes.feature_count:,} features through layers of {settings.hidden:,} needs at least "
            f"{weights / 1e9:,.1f} GB for its weights, but the {device.type} device has {available / 1e9:,.1f} GB"
        )
    if not settings.fanout and (required := (graph + activations) // context.world_size + weights) > available:
        raise TrainingError(
            f"full-batch training on {sizes.node_count:,} nodes with {sizes.feature_count:,} features needs at least "
            f"{required / 1e9:,.1f} GB with these settings, but the {device.type} device has "
            f"{available / 1e9:,.1f} GB; sample with --fanout, or use more --devices"
        )
