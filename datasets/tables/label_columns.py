"""Labels from the columns of a node table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnsparse.datasets.labels import are_negatives_missing, encode_label_matrix
from gnnsparse.datasets.splits import UNLABELLED
from gnnsparse.datasets.tables.columns import factorize_column, find_missing_markers, read_booleans
from gnnsparse.io.cells import format_list, is_number, parse_integer
from gnnsparse.io.table import Table

MAX_UNCHECKED_CLASS_COUNT = 20  # up to this many, any values can be classes


class Labels(NamedTuple):
    y: Tensor
    classes: list[str]
    notes: list[str]


def read_labels(table: Table, indices: Sequence[int], negative_labels: str | None, version: int) -> Labels:
    """Read one column of classes, or several columns of binary labels, in the order of the table's rows."""
    if len(indices) > 1:
        matrix = np.stack([read_booleans(table, index, (-1, 0, 1)) for index in indices], axis=1)
        y, names = encode_label_matrix(matrix, negative_labels), [table.names[index] for index in indices]
        return Labels(y, names, [f"Labels: {format_list(names)}; {int((y == UNLABELLED).sum()):,} cells are empty"])

    name = table.names[indices[0]]
    texts, codes = factorize_column(table, indices[0])
    missing = find_missing_markers(texts, version)
    by_frequency = [text for _, text in sorted(zip(-np.bincount(codes), texts, strict=True)) if text not in missing]
    spellings = _group_spellings(by_frequency, version)
    keys = sorted(
        spellings,
        key=lambda key: (True, key.casefold() if len(key) > 1 else key, key) if isinstance(key, str) else (False, key),
    )
    integers = [key for key in keys if isinstance(key, int)]
    source = f"{table.path}: {name!r}"
    # Beside words, a negative number has no conventional meaning.
    if version > 1 and (negative_labels or integers == keys):
        _check_class_count(table, name, list(map(str, keys)), int(np.isin(texts, by_frequency)[codes].sum()))
        if are_negatives_missing(integers, bool(missing), negative_labels, source):
            missing |= {text for key in integers if key < 0 for text in spellings[key]}
            keys = [key for key in keys if isinstance(key, str) or key >= 0]
    classes = [str(key) if isinstance(key, int) and "." in spellings[key][0] else spellings[key][0] for key in keys]
    label_by_text = {text: label for label, key in enumerate(keys) for text in spellings[key]}
    y = torch.from_numpy(np.array([label_by_text.get(text, UNLABELLED) for text in texts])[codes])

    unlabelled_count = int((y == UNLABELLED).sum())
    _check_class_count(table, name, classes, len(y) - unlabelled_count)
    note = (
        f"Labels: {name}, with {len(classes):,} classes ({format_list(classes)}); {unlabelled_count:,} nodes have none"
    )
    if markers := sorted(missing - {""}):
        note += f", counting {format_list(markers)}"
    merged = [" = ".join(group) for group in spellings.values() if len(group) > 1]
    return Labels(y, classes, [note, *([f"Taken as one class: {format_list(merged)}"] if merged else [])])


def _check_class_count(table: Table, name: str, classes: list[str], labelled_count: int) -> None:
    if len(classes) < 2:
        raise table.create_error(f"{name!r} needs at least two classes, but has {format_list(classes) or 'no values'}")
    has_fractions = all(map(is_number, classes)) and None in map(parse_integer, classes)
    if len(classes) > MAX_UNCHECKED_CLASS_COUNT and (2 * len(classes) > labelled_count or has_fractions):
        raise table.create_error(
            f"{name!r} has {len(classes):,} different values on {labelled_count:,} nodes "
            f"({format_list(classes[:3])}, ...), so it holds measurements or names, and not classes"
        )


def _group_spellings(texts: Sequence[str], version: int) -> dict[int | str, list[str]]:
    """Group "1" with "1.0", and "Yes" with "yes". Codes keep their leading zeros, and their case: "Aa" is not "AA"."""

    def group(ignore_case: bool) -> dict[int | str, list[str]]:
        groups: dict[int | str, list[str]] = {}
        for text in texts:
            number = None if re.match(r"0[0-9]", text) else parse_integer(text)
            key = text.casefold() if ignore_case and len(text) > 1 else text
            groups.setdefault(key if number is None else number, []).append(text)
        return groups

    groups = group(ignore_case=True)
    variants = [
        text for key, spellings in groups.items() if isinstance(key, str) and spellings[1:] for text in spellings
    ]
    # Without "yes", "No" and "NO" are chemical symbols or country codes.
    are_words = all(_is_word(text) or (text.casefold() == "no" and "yes" in groups) for text in variants)
    return groups if version == 1 or (len(groups) > 1 and are_words) else group(ignore_case=False)


def _is_word(text: str) -> bool:
    """Return whether `text` reads as a word, whose case has no meaning, and not as a code such as Aa, AaBb or Sox2."""
    letters = text.casefold()
    has_regular_case = not re.search(r"[a-z][A-Z]", text) or len(text) > 6
    has_word_shape = re.search(r"[^\W\d_]{3}", text) and not re.fullmatch(r"(.)\1+|((.)\3)+|[a-z]{2,4}\d+", letters)
    return bool(has_regular_case and has_word_shape)
