"""The rules for numeric labels, which are the same for tables, .npz files and array directories."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.splits import UNLABELLED
from gnnsparse.io.cells import format_list


def are_negatives_missing(values: Sequence[int], has_empty: bool, option: str | None, source: object) -> bool:
    """Return whether the negative numbers among the sorted, distinct labels `values` mark unlabelled nodes.

    Args:
        values: The labels that occur.
        has_empty: Whether unlabelled nodes are also marked in another way, such as NaN or an empty cell.
        option: "class", "missing" or None: the value of --negative-labels.
        source: The file and column, for the error that an ambiguous case raises.
    """
    negatives, others = [value for value in values if value < 0], [value for value in values if value >= 0]
    if option or not negatives or len(others) < 2:
        return option == "missing"
    # -1, 0 and 1 are also a common scale of three classes.
    if len(negatives) == 1 and others == list(range(len(others))) and list(values) != [-1, 0, 1] and not has_empty:
        return True
    raise DatasetError(
        f"{source} holds {format_list(values)}, where {negatives[0]} may be a class or may mark unlabelled nodes; "
        "pass --negative-labels class or --negative-labels missing"
    )


def encode_label_matrix(labels: np.ndarray, option: str | None) -> Tensor:
    """Return (N, labels) int8 of 0, 1 and UNLABELLED. NaN and negatives are missing, but -1 beside only 1 means no."""
    if labels.dtype.kind not in "biuf" or (labels > 1).any():
        raise ValueError("a matrix of labels must hold 0 and 1")
    is_signed = option == "class" or (option is None and not ((labels == 0) | (labels < -1)).any())
    y = (labels == 1).astype(np.int8)
    y[~(labels >= (-1 if is_signed else 0))] = UNLABELLED
    return torch.from_numpy(y)
