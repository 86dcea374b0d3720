"""Finds a locality schedule: an order in which adjacent rows share sources, which are then still in the cache.

Random features, averaged over neighbours several times, converge within a community. Each row is then assigned to the
most similar of a sample of rows. Only the order of tasks changes, so results stay bitwise identical.
"""

import torch
from torch import Tensor

from gnnsparse.kernels.cuda.launch import get_device_properties
from gnnsparse.kernels.plan import Plan
from gnnsparse.kernels.spmm import spmm
from gnnsparse.kernels.tracing import disable_dispatch

# Measured on the reddit- and products-like graphs: within 5% of visiting their true communities in turn.
SKETCH_WIDTH = 32
SMOOTHING_ROUNDS = 6
GROUP_COUNT = 256
ROWS_PER_CHUNK = {"cpu": 1 << 13, "cuda": 1 << 20}

# With this many entries per column, even the per-core caches benefit from a schedule.
DENSE_DEGREE = 64
DENSE_FEATURE_BYTES = {"cpu": 24 << 20, "cuda": 8 << 20}
# Sparser patterns benefit only if the features far exceed the last-level cache, since a schedule scatters the writes.
MIN_ENTRIES_PER_ROW = 8
CPU_FEATURE_BYTES = 256 << 20
CUDA_SLICE_BYTES = 128  # the narrowest slice of a row that the GPU gathers at full speed

# An entry is local if its row and column are scheduled within one window of each other. A schedule must raise the
# fraction of local entries by MIN_LOCALITY_GAIN.
SAMPLED_ENTRIES = 1 << 16
WINDOW_FRACTION, MAX_WINDOW = 1 / 16, 1 << 15
MIN_LOCALITY_GAIN = 0.3


def can_benefit_from_schedule(plan: Plan, column_count: int, row_bytes: int) -> bool:
    """Whether gathering rows of ``row_bytes`` misses the caches often enough to justify a schedule."""
    device = plan.col.device
    if plan.row_count != column_count or plan.nnz < MIN_ENTRIES_PER_ROW * column_count:
        return False
    if plan.nnz >= DENSE_DEGREE * column_count and column_count * row_bytes >= DENSE_FEATURE_BYTES[device.type]:
        return True
    if device.type == "cpu":
        return column_count * row_bytes >= CPU_FEATURE_BYTES
    return bool(column_count * min(row_bytes, CUDA_SLICE_BYTES) >= get_device_properties(device.index).L2_cache_size)


@disable_dispatch
def find_groups(plan: Plan) -> Tensor | None:
    """A group per row, where similar groups have close indices. None if the gain is below ``MIN_LOCALITY_GAIN``."""
    rowptr, device, row_count = plan.rowptr, plan.col.device, plan.row_count
    generator = torch.Generator(device).manual_seed(0)  # leaves the global random state unchanged
    entry_ids = torch.randint(plan.nnz, (SAMPLED_ENTRIES,), generator=generator, device=device)
    row, col = torch.searchsorted(rowptr, entry_ids, right=True) - 1, plan.col[entry_ids].long()

    def compute_local_fraction(row_position: Tensor, col_position: Tensor) -> float:
        return float(
            ((row_position - col_position).abs() < min(row_count * WINDOW_FRACTION, MAX_WINDOW)).float().mean()
        )

    required_fraction = compute_local_fraction(row, col) + MIN_LOCALITY_GAIN
    if required_fraction > 1:
        return None
    with torch.autocast(device.type, enabled=False):
        groups = _assign_to_nearest_sample(_compute_smoothed_sketch(plan, generator), generator)
    sizes = groups.bincount(minlength=GROUP_COUNT)
    centers = sizes.cumsum(0) - sizes // 2
    # Two rows of a group that is larger than the window are not necessarily local, so sample a position in the group.
    jitter = torch.rand(SAMPLED_ENTRIES, generator=generator, device=device, dtype=torch.float32) - 0.5
    col_position = centers[groups[col]] + jitter * sizes[groups[col]]
    return groups if compute_local_fraction(centers[groups[row]], col_position) >= required_fraction else None


def _compute_smoothed_sketch(plan: Plan, generator: torch.Generator) -> Tensor:
    device = plan.col.device
    sketch = torch.empty(plan.row_count, SKETCH_WIDTH, dtype=torch.bfloat16, device=device).uniform_(
        -1, 1, generator=generator
    )
    for _ in range(SMOOTHING_ROUNDS):
        sketch = spmm(plan, None, sketch, "mean")
        sketch -= sketch[:: -(-plan.row_count // SAMPLED_ENTRIES)].mean(0)
        sketch /= torch.linalg.vector_norm(sketch, dim=1, keepdim=True).clamp_(min=1e-20)
    return sketch


def _assign_to_nearest_sample(sketch: Tensor, generator: torch.Generator) -> Tensor:
    device = sketch.device
    dtype = sketch.dtype if sketch.is_cuda else torch.float32  # many processors multiply bf16 slowly
    samples = sketch[torch.randint(sketch.size(0), (GROUP_COUNT,), generator=generator, device=device)].to(dtype)
    samples = samples[_order_by_similarity(samples.float().cpu())].t()
    return torch.cat(
        [(chunk.to(dtype) @ samples).max(1).indices for chunk in sketch.split(ROWS_PER_CHUNK[device.type])]
    )


def _order_by_similarity(samples: Tensor) -> list[int]:
    """Greedily appends the unused sample most similar to the recent ones, which keeps each community contiguous."""
    similarity = (samples @ samples.t()).nan_to_num_().numpy()
    order, recent = [0], similarity[0].copy()
    for _ in range(GROUP_COUNT - 1):
        recent[order[-1]] = -torch.inf
        order.append(int(recent.argmax()))
        recent = 0.7 * recent + similarity[order[-1]]
    return order
