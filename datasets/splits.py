"""Seeded splits of nodes into training, validation and test sets."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gnnsparse.datasets.errors import DatasetError

UNLABELLED = -1
HELD_OUT_FRACTION = 0.2  # of each class, for validation and again for the test
PART_NAMES = ("training", "validation", "test")
TRAIN, VALID, TEST = range(3)

type PartialSplit = Mapping[int, Tensor]  # the nodes of those of TRAIN, VALID and TEST that the source gives


class Split(NamedTuple):
    """Three disjoint sets of node indices, each a 1-D int64 tensor."""

    train: Tensor
    valid: Tensor
    test: Tensor


def draw_random_split(num_nodes: int, train: float, valid: float, seed: int) -> Split:
    """Assign the fractions `train` and `valid` of the nodes to those sets, and the rest to the test set."""
    order = _draw_permutation(num_nodes, seed)
    parts = order.tensor_split([round(train * num_nodes), round((train + valid) * num_nodes)])
    # Sorted indices make the gathers of every epoch access memory sequentially.
    return Split(*(nodes.sort().values for nodes in parts))


def draw_per_class_split(y: Tensor, train: int, valid: int, seed: int) -> Split:
    """From each class in the (N,) labels take `train` and `valid` nodes; the rest are the test set."""
    order = _draw_permutation(len(y), seed)
    classes = [order[y[order] == label].tensor_split([train, train + valid]) for label in y.unique()]
    return Split(*(torch.cat(parts).sort().values for parts in zip(*classes, strict=True)))


def is_labelled(y: Tensor) -> Tensor:
    has_label = y != UNLABELLED
    return has_label if y.dim() == 1 else has_label.any(dim=1)


def complete_split(y: Tensor, partial: PartialSplit, seed: int) -> tuple[Split, str]:
    """Return the split of the labelled nodes that honours `partial`, and a note for the user.

    If `partial` has no training set, that is all nodes outside its other parts. An empty validation or test set is
    drawn from the training nodes, class by class.
    """
    has_label, is_unassigned = is_labelled(y), torch.ones(len(y), dtype=torch.bool)
    for nodes in partial.values():
        is_unassigned[nodes] = False
    no_nodes = torch.empty(0, dtype=torch.int64)
    parts = [
        partial.get(TRAIN, is_unassigned.nonzero()[:, 0]),
        partial.get(VALID, no_nodes),
        partial.get(TEST, no_nodes),
    ]
    parts = [nodes[has_label[nodes]] for nodes in parts]
    if drawn_parts := [part for part in (VALID, TEST) if len(parts[part]) == 0]:
        nodes = parts[TRAIN][_draw_permutation(len(parts[TRAIN]), seed)]
        strata, order = _get_strata(y[nodes]).sort(stable=True)
        sizes = strata.bincount()
        rank = torch.arange(len(nodes)) - (sizes.cumsum(0) - sizes)[strata]
        held_out_count = (sizes * HELD_OUT_FRACTION).round().long()[strata]
        for index, part in enumerate(drawn_parts):
            parts[part] = nodes[order][(index * held_out_count <= rank) & (rank < (index + 1) * held_out_count)]
        parts[TRAIN] = nodes[order][rank >= len(drawn_parts) * held_out_count]

    split = Split(*(nodes.sort().values for nodes in parts))
    counts = ", ".join(f"{len(nodes):,} {name}" for name, nodes in zip(PART_NAMES, split, strict=True))
    if min(map(len, split)) == 0:
        raise DatasetError(f"too few labelled nodes for a split: {counts}")
    drawn_names = " and ".join(PART_NAMES[part] for part in drawn_parts)
    origin = f"{drawn_names} nodes drawn by class with seed {seed}" if drawn_parts else "as given"
    return split, f"Split: {counts} ({origin})"


def check_disjoint(parts: tuple[Tensor, ...], num_nodes: int, source: object) -> None:
    nodes = torch.cat(parts)
    if len(nodes) and not 0 <= nodes.min() <= nodes.max() < num_nodes:
        raise DatasetError(f"{source}: the split names a node outside 0 to {num_nodes - 1}")
    ordered = nodes.sort().values
    if len(repeated := ordered[1:][ordered.diff() == 0]):
        raise DatasetError(f"{source}: node {int(repeated[0])} is in the split more than once")


def _get_strata(y: Tensor) -> Tensor:
    """Return each node's class. With several labels, the rarest one that it has."""
    if y.dim() == 1:
        return y
    is_positive = y == 1
    rarest_first = is_positive[:, is_positive.sum(dim=0).argsort(stable=True)]
    return torch.where(is_positive.any(dim=1), rarest_first.byte().argmax(dim=1), y.size(1))


def _draw_permutation(num_nodes: int, seed: int) -> Tensor:
    return torch.randperm(num_nodes, generator=torch.Generator().manual_seed(seed))
