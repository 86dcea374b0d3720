"""The selection of an algorithm for a reduction by an index."""

import pytest
import torch

from gnnsparse.kernels.scatter import can_scatter
from gnnsparse.scatter.algorithms import Algorithm, select_algorithm
from gnnsparse.scatter.axes import Axes
from gnnsparse.scatter.groups import IndexGroups
from gnnsparse.scatter.indices import ScatterIndex, SingleUseIndex

SMALL, MEDIUM, LARGE = 50, 20_000, 140_000


@pytest.mark.parametrize(
    ("index_class", "is_sorted", "length", "width", "reduce", "expected"),
    [
        (SingleUseIndex, False, LARGE, 1, "sum", Algorithm.SCALAR_SCATTER),
        (SingleUseIndex, False, SMALL, 2, "sum", Algorithm.SCATTER_KERNEL),
        (SingleUseIndex, False, SMALL, 2, "max", Algorithm.SCATTER_KERNEL),
        (SingleUseIndex, False, SMALL, 2, "min", Algorithm.PRODUCT),
        (SingleUseIndex, False, LARGE, 2, "sum", Algorithm.TRANSPOSED_PRODUCT),
        (SingleUseIndex, False, LARGE, 2, "mean", Algorithm.PRODUCT),
        (ScatterIndex, False, SMALL, 2, "mean", Algorithm.INDEX_ADD),
        (ScatterIndex, True, MEDIUM, 2, "sum", Algorithm.PRODUCT),
        (ScatterIndex, False, MEDIUM, 2, "mean", Algorithm.SCATTER_KERNEL),
        (ScatterIndex, False, LARGE, 2, "sum", Algorithm.TRANSPOSED_PRODUCT),
    ],
)
def test_selected_cpu_algorithm_matches_torch(index_class, is_sorted, length, width, reduce, expected):
    positions, items = torch.randint(30, (length,)), torch.randn(length, width, dtype=torch.float64)
    positions = positions.sort().values if is_sorted else positions
    index = index_class(positions, 31)
    assert can_scatter(items, length, 31) == (length != LARGE)

    assert select_algorithm(index, items, reduce) is expected
    torch_reduce = {"min": "amin", "max": "amax"}.get(reduce, reduce)
    reference = items.new_zeros(31, width).scatter_reduce(
        0, positions[:, None].expand_as(items), items, torch_reduce, include_self=False
    )
    torch.testing.assert_close(IndexGroups(Axes(items, None, 0), index, 31, length).reduce(items, reduce), reference)
