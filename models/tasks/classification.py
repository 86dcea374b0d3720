"""Losses and metrics for class labels. None synchronises with the GPU, so all can be part of a CUDA graph.

Labels are `(rows,)` class indices, or `(rows, labels)` of 0, 1 and UNLABELLED.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnsparse.datasets.node_data import UNLABELLED
from gnnsparse.models.training.results import Metric

ACCURACY, ROC_AUC = Metric("accuracy", "accuracy"), Metric("rocauc", "ROC AUC")


def select_metric(y: Tensor, class_count: int) -> Metric:
    """Binary and multi-label targets get ROC AUC, because they are often too imbalanced for accuracy."""
    return ROC_AUC if y.dim() == 2 or class_count == 2 else ACCURACY


def sum_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return the fp32 sum of the cross-entropy over the known labels."""
    if y.dim() == 1:
        return F.cross_entropy(logits.float(), y, reduction="none").sum()  # reduction="sum" uses one CUDA block
    return F.binary_cross_entropy_with_logits(logits.float(), y.float(), (y != UNLABELLED).float(), reduction="sum")


def count_labels(y: Tensor) -> Tensor | int:
    """Return the number of terms in `sum_cross_entropy`."""
    return len(y) if y.dim() == 1 else (y != UNLABELLED).sum()


def compute_roc_auc(score: Tensor, y: Tensor) -> Tensor:
    """Return the fraction of positive-negative pairs that `score` orders correctly, counting a tie as half.

    Both arguments are `(rows, labels)`. As in OGB, the result is the mean over the labels that have both values.
    """
    score, is_positive, is_negative = score.t().contiguous(), y.t() == 1, y.t() == 0
    negatives = score.masked_fill(~is_negative, torch.inf).sort(dim=1).values
    doubled_ranks = torch.searchsorted(negatives, score) + torch.searchsorted(negatives, score, right=True)
    pair_counts = is_positive.sum(dim=1) * is_negative.sum(dim=1)
    return ((doubled_ranks * is_positive).sum(dim=1).double() / (2 * pair_counts)).nanmean()
