"""Recognises the parts of a split by the names of columns, arrays and files, and reads a split from arrays."""

import re
from collections.abc import Callable, Collection

import numpy as np
import torch

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.splits import TEST, TRAIN, VALID, PartialSplit, check_disjoint
from gnnsparse.io.cells import format_list, split_name

PART_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALID),
    **dict.fromkeys(("test", "testing", "tst"), TEST),
}
# These name the test set, or the validation set if there already is a test set.
HELD_OUT_WORDS = ("holdout", "heldout", "evaluation", "eval")
_QUALIFIER = r"(?:is|in|for|used?|masks?\d*|set|split|part|idx|index|indices|ids?|nodes?|samples?|rows?|flag|data)*"
_PART_NAME = re.compile(rf"{_QUALIFIER}({'|'.join([*PART_WORDS, *HELD_OUT_WORDS])}){_QUALIFIER}")


def find_part_word(name: str) -> str | None:
    """Return "val" for val, val_mask, is_val, idx_val, "Val set" and the like."""
    match = _PART_NAME.fullmatch("".join(split_name(name)))
    return match[1] if match else None


def assign_parts(words: Collection[str]) -> dict[str, int]:
    """Map part words to TRAIN, VALID and TEST. A held-out word for which no part is left is omitted."""
    parts = {word: PART_WORDS[word] for word in words if word in PART_WORDS}
    free_parts = [part for part in (TEST, VALID) if part not in parts.values()]
    return parts | dict(zip((word for word in HELD_OUT_WORDS if word in words), free_parts, strict=False))


def read_array_splits(
    names: Collection[str], read_array: Callable[[str], np.ndarray], node_count: int, source: object
) -> list[PartialSplit]:
    """Return the splits in those of the arrays `names` that are named after a part; one empty split if none is.

    An array holds a mask or node indices. A matrix holds a row for each split. Without any, an array named "split"
    holds each node's part.
    """
    words = {name: word for name in sorted(names) if (word := find_part_word(name))}
    if not words and "split" in names:
        return [_read_part_names(read_array("split"), node_count, source)]
    parts = assign_parts(list(words.values()))
    if len({parts.get(word) for word in words.values()} - {None}) < len(words):
        raise DatasetError(f"{source}: {format_list(words)} give a part of the split twice; remove the unused ones")
    nodes = {parts[word]: _read_part(name, read_array(name), node_count, source) for name, word in words.items()}
    if len({len(rows) for rows in nodes.values()}) > 1:
        raise DatasetError(f"{source}: {format_list(words)} must hold equally many splits")
    splits = [dict(zip(nodes, rows, strict=True)) for rows in zip(*nodes.values(), strict=True)]
    for split in splits:
        check_disjoint(tuple(split.values()), node_count, source)
    return [*splits] or [{}]


def _read_part_names(array: np.ndarray, node_count: int, source: object) -> PartialSplit:
    texts, codes = np.unique(array.astype(str), return_inverse=True)
    words = [find_part_word(text) or text for text in texts.tolist()]
    parts = assign_parts(words)
    if array.shape != (node_count,) or set(words) - {"", *parts}:
        raise DatasetError(
            f"{source}: split must hold train, valid, test or an empty string for each of the {node_count:,} nodes; "
            f"got {format_list(words)} in shape {array.shape}. Masks named train, valid and test also give a split"
        )
    node_parts = torch.tensor([parts.get(word, -1) for word in words])[torch.from_numpy(codes)]
    return {part: (node_parts == part).nonzero()[:, 0] for part in parts.values()}


def _read_part(name: str, array: np.ndarray, node_count: int, source: object) -> list[torch.Tensor]:
    # PyG stores several masks as columns, and a column vector is one split.
    is_transposed = (
        array.ndim == 2 and array.shape[1] != node_count and (len(array) == node_count or array.shape[1] == 1)
    )
    rows = np.atleast_2d(array.T if is_transposed else array)
    if rows.ndim == 2 and len(rows) and rows.shape[1] == node_count and np.isin(rows, (0, 1)).all():
        return [torch.from_numpy(np.flatnonzero(row)) for row in rows]
    if rows.ndim == 2 and len(rows) and (rows.dtype.kind in "iu" or rows.size == 0) and "mask" not in name.lower():
        return list(torch.from_numpy(np.array(rows, dtype=np.int64)))
    raise DatasetError(
        f"{source}: {name} must be a mask of shape ({node_count},) or (splits, {node_count}), or integer node indices; "
        f"got {array.dtype} of shape {array.shape}"
    )
