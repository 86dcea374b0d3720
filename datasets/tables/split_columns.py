"""The split from the columns of a node table: one column of part names, or a mask column for each part."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from gnnsparse.datasets.split_names import HELD_OUT_WORDS, PART_WORDS, assign_parts, find_part_word
from gnnsparse.datasets.splits import TRAIN
from gnnsparse.datasets.tables.columns import factorize_column, infer_column_type, parse_boolean, read_booleans
from gnnsparse.io.cells import MISSING_VALUE, format_list, normalize_name, split_name
from gnnsparse.io.table import Table

NO_PART_WORDS = ("predict", "unlabelled", "unlabeled", "unused")
MAX_SPLIT_VALUE_COUNT = 30  # a column with more distinct values is not a split
# These two match a name's words, joined by spaces. The first needs a part name among the values, and the second none.
_POSSIBLE_SPLIT_NAME = re.compile(r"(.*split|(.* )?(set|subset|dataset|partition|fold|mask|usage|part))( \d+)?")
_SPLIT_NAME = re.compile(
    r"((data|dataset|cv|k|node|random|train|val|valid|test) ?)*(split|partition|fold)( (id|idx|index|code|name|\d+))?"
    r"|train( val| valid)? test|((un)?label+ed |predict |pred )?mask"
)
_OTHER_PART_WORDS = ("fit", "learn", "learning", "tune", "tuning", "calibration")  # beside "test", they imply a split
_FEATURE_LIKE_NAME = re.compile(r"(is)?(valid|dev)")  # without a training mask, these are ordinary features
_ADVICE = "if a column is not a split, pass it to --keep or --ignore"


def find_split_columns(table: Table, excluded: Collection[int], version: int = 2) -> tuple[list[int], list[int]]:
    """Return the columns outside `excluded` that name each node's part, and those that are masks of one part."""
    named, masks = [], []
    for index in (index for index in range(len(table.names)) if index not in excluded):
        name = table.names[index]
        if normalize_name(name) == "split" or _has_part_names(table, index, version):
            named.append(index)
        elif version == 1 and infer_column_type(table, index) == "text":  # it omitted every other text column
            continue
        elif find_part_word(name) and ("mask" in name.lower() or _is_binary(table, index)):
            masks.append(index)
        elif version > 1 and _is_named_as_split(table, index):
            named.append(index)
    if not any(PART_WORDS.get(find_part_word(table.names[index]) or "") == TRAIN for index in masks):
        are_features = all(_FEATURE_LIKE_NAME.fullmatch(normalize_name(table.names[index])) for index in masks)
        masks = [] if are_features else masks
    return named, masks


def select_split(table: Table, named: Sequence[int], masks: Sequence[int]) -> tuple[list[int], dict[int, np.ndarray]]:
    """Return the columns that give the split, and a mask over the table's rows for each part that they give."""
    preferred = [index for index in named if normalize_name(table.names[index]) == "split"] or list(named)
    if len(preferred) > 1:
        names = format_list([table.names[index] for index in preferred])
        raise table.create_error(f"{names} each hold a split; choose one with --split")
    if not preferred:
        return list(masks), read_masks(table, masks)
    parts = read_part_names(table, preferred[0])
    for part, mask in read_masks(table, masks).items():
        if not np.array_equal(mask, parts.get(part, np.zeros_like(mask))):
            names = format_list([table.names[index] for index in masks])
            raise table.create_error(
                f"{table.names[preferred[0]]!r} and {names} give different splits; choose one with --split, or pass "
                "the other to --keep or --ignore"
            )
    return preferred, parts


def read_split_column(table: Table, index: int) -> dict[int, np.ndarray]:
    """Read the column that --split names, which is a mask or holds part names."""
    is_mask = find_part_word(table.names[index]) and _is_binary(table, index)
    return read_masks(table, [index]) if is_mask else read_part_names(table, index)


def read_part_names(table: Table, index: int) -> dict[int, np.ndarray]:
    texts, codes = factorize_column(table, index)
    words = [find_part_word(text) or "" for text in texts]
    parts = assign_parts(words)
    is_invalid = np.array(
        [word not in parts and not _is_in_no_part(text) for word, text in zip(words, texts, strict=True)]
    )
    if is_invalid.any():
        raise table.create_cell_error(
            index, is_invalid[codes], f"but a split has train, valid, test or nothing; {_ADVICE}"
        )
    row_parts = np.array([parts.get(word, -1) for word in words])[codes]
    return {part: row_parts == part for part in parts.values()}


def read_masks(table: Table, indices: Sequence[int]) -> dict[int, np.ndarray]:
    words = [find_part_word(table.names[index]) or "" for index in indices]
    parts, names = assign_parts(words), format_list([table.names[index] for index in indices])
    if len({parts.get(word) for word in words} - {None}) < len(words):
        raise table.create_error(f"{names} give a part of the split twice; pass the unused ones to --ignore or --keep")
    masks = {
        parts[word]: read_booleans(table, index, advice=f"; {_ADVICE}") == 1
        for index, word in zip(indices, words, strict=True)
    }
    if masks and (is_repeated := np.sum(list(masks.values()), axis=0) > 1).any():
        message = f"the node is in two parts of the split given by {names}; {_ADVICE}"
        raise table.create_error(message, is_repeated.argmax())
    return masks


def _is_in_no_part(text: str) -> bool:
    return text.casefold() in NO_PART_WORDS or MISSING_VALUE.fullmatch(text) is not None


def _is_binary(table: Table, index: int) -> bool:
    texts = [text for text in factorize_column(table, index)[0] if not MISSING_VALUE.fullmatch(text)]
    return bool(texts) and all(parse_boolean(text) in (0, 1) for text in texts)


def _is_named_as_split(table: Table, index: int) -> bool:
    """Return whether the column is a split in codes, such as split_id with 0, 1 and 2, whose meaning is unknown."""
    is_named = _SPLIT_NAME.fullmatch(" ".join(split_name(table.names[index]))) is not None
    return is_named and 1 < len(table.columns[index].unique()) <= MAX_SPLIT_VALUE_COUNT


def _has_part_names(table: Table, index: int, version: int) -> bool:
    column = table.columns[index]
    if column.type != pa.string() or len(column[:1000].unique()) > MAX_SPLIT_VALUE_COUNT:
        return False
    texts = [
        text for text in column.unique()[: 2 * MAX_SPLIT_VALUE_COUNT].to_pylist() if not MISSING_VALUE.fullmatch(text)
    ]
    words = {word for text in texts if (word := find_part_word(text))}
    parts = {PART_WORDS.get(word) for word in words}
    if version == 1:
        is_exact = all(text.casefold() in (*PART_WORDS, *NO_PART_WORDS[:3]) for text in texts)
        return is_exact and TRAIN in parts and len({PART_WORDS.get(text.casefold()) for text in texts}) > 1
    # "valid" beside "invalid", or "train" beside "bus", is a category.
    is_exact = all(find_part_word(text) or _is_in_no_part(text) for text in texts)
    is_named_as_split = _POSSIBLE_SPLIT_NAME.fullmatch(" ".join(split_name(table.names[index]))) is not None
    has_clear_word = bool(words - {"valid", "dev", "train", "training", *HELD_OUT_WORDS[2:]})
    values = {text.casefold() for text in texts}
    if {"tr", "te"} <= values <= {"tr", "va", "val", "te"} or ("test" in words and values & {*_OTHER_PART_WORDS}):
        return True
    if TRAIN in parts and len(parts) > 1 and words != {"dev", "training"}:  # those two are also departments
        return True
    return bool(words) and (is_named_as_split or (is_exact and (has_clear_word or len(texts) > 1)))
