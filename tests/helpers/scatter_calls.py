"""A module that calls every kind of scatter function, for the tests of tracing."""

import torch

from gnnsparse import scatter

GROUP_FUNCTIONS = ["sum", "mul", "logsumexp", "softmax"]


def create_scatter_operands(item_count, group_count, device="cpu"):
    """``(src, index, indptr, group_values)`` with ties, zeros, an empty group, and items outside all segments."""
    src = torch.randint(-2, 3, (item_count, 3), device=device).float()
    index = torch.randint(1, group_count, (item_count,), device=device)
    index[0] = group_count - 1
    indptr = torch.randint(1, item_count, (group_count + 1,), device=device).sort().values
    return src, index, indptr, torch.randn(group_count, 3, device=device)


class IndexCalls(torch.nn.Module):
    def forward(self, src, index, indptr, group_values):
        size = group_values.size(0)
        results = {name: getattr(scatter, f"scatter_{name}")(src, index, 0, dim_size=size) for name in GROUP_FUNCTIONS}
        batched_index = torch.stack([index, index.flip(0), index // 2])
        return results | {
            "inferred size": scatter.scatter(src, index.int(), 0, reduce="mean"),
            "batched": scatter.scatter_min(src.t(), batched_index, 1, out=group_values.t().clone()),
            "gather": scatter.gather_coo(group_values, index),
        }


class PointerCalls(torch.nn.Module):
    def forward(self, src, index, indptr, group_values):
        return {
            "max": scatter.segment_max_csr(src, indptr),
            "batched": scatter.segment_sum_csr(src.t(), torch.stack([indptr, indptr // 2, indptr])),
            "gather": scatter.gather_csr(group_values, indptr),
        }


DYNAMIC_SHAPES = ({0: torch.export.Dim.DYNAMIC},) * 4
