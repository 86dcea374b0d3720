"""Write the predicted classes and their probabilities as predictions.csv."""

import codecs
import csv
import re
from collections.abc import Iterable
from typing import IO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.splits import Split
from gnnsparse.io.cells import POINT_NUMBER
from gnnsparse.models.checkpoint import ModelInfo
from gnnsparse.models.training.inference import ROWS_PER_CHUNK

MAX_CLASS_COLUMNS = 10  # with more classes, only the predicted one's probability is written
DECIMALS = 6
_FORMULA = re.compile(r"['\s]*[=+\-@]|[\t\r]")


def write_class_table(file: IO[bytes], logits: Tensor, info: ModelInfo, dataset: Dataset, split: Split | None) -> None:
    """Write a row for each node, in the order of the user's file. A `split` adds the label and split columns."""
    nodes = np.arange(len(logits)) if dataset.row_order is None else dataset.row_order
    ids = next(ids for ids in (dataset.written_ids, dataset.ids, np.arange(len(logits))) if ids is not None)
    if ids.dtype == object:
        ids = _escape_formulas(ids)
    if not all(str(text).isascii() for text in (*info.classes, *(ids if ids.dtype == object else ()))):
        file.write(codecs.BOM_UTF8)  # otherwise Excel decodes the file with the system's code page
    split_names = np.full(len(logits), "", dtype=object)
    for name, split_nodes in zip(Split._fields, split or (), strict=False):
        split_names[split_nodes.cpu().numpy()] = name

    for start in range(0, len(nodes), ROWS_PER_CHUNK):
        rows = nodes[start : start + ROWS_PER_CHUNK]
        index = torch.from_numpy(rows).to(logits.device)
        columns = {"id": ids[rows], **_build_prediction_columns(logits[index].cpu().double(), info)}
        if split:
            columns |= {"label": _format_classes(dataset.data.y[index].cpu(), info.classes), "split": split_names[rows]}
        text = pd.DataFrame(columns).to_csv(index=False, header=start == 0, quoting=csv.QUOTE_NONNUMERIC)
        file.write(text.encode())


def _build_prediction_columns(logits: Tensor, info: ModelInfo) -> dict[str, np.ndarray]:
    probability = (logits.sigmoid() if info.is_multilabel else logits.softmax(dim=1)).numpy().round(DECIMALS)
    columns = {"prediction": _format_classes(logits > 0 if info.is_multilabel else logits.argmax(dim=1), info.classes)}
    if not info.is_multilabel:
        columns["probability"] = probability.max(axis=1)
    if info.is_multilabel or len(info.classes) <= MAX_CLASS_COLUMNS:
        columns |= {f"p_{name}": probability[:, column] for column, name in enumerate(info.classes)}
    return columns


def _format_classes(y: Tensor, classes: list[str]) -> np.ndarray:
    """Return each row's class name, or its label names joined by "|". A row without any gets ""."""
    if y.dim() == 1:
        return _escape_formulas([*classes, ""])[y.numpy()]
    names = np.array(classes, dtype=object)
    return _escape_formulas("|".join(names[row]) for row in (y == 1).numpy())


def _escape_formulas(values: Iterable[object]) -> np.ndarray:
    """Prefix an apostrophe to each value that a spreadsheet would evaluate as a formula."""
    texts = map(str, values)
    escaped = [f"'{text}" if _FORMULA.match(text) and not POINT_NUMBER.fullmatch(text) else text for text in texts]
    return np.array(escaped, dtype=object)
