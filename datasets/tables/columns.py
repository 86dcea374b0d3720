"""Matches column names, and reads a column's distinct values, missing values and type."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnsparse.io.cells import (
    BOOLEANS,
    MISSING_VALUE,
    NUMBER,
    factorize,
    is_number,
    match_cells,
    normalize_name,
    normalize_text,
    parse_integer,
)
from gnnsparse.io.table import Table

# In a column that is known to be binary. Elsewhere a letter may be a category.
_MARKS = {**dict.fromkeys(("n", "f", "falsch", "faux"), 0), **dict.fromkeys(("y", "t", "x", "wahr", "vrai"), 1)}


def factorize_column(table: Table, index: int) -> tuple[list[str], np.ndarray]:
    """Return the column's distinct cells as strings, and each row's index among them."""
    texts, codes = factorize(table.get_text(index))
    return texts.to_pylist(), codes


def infer_column_type(table: Table, index: int) -> str:
    """Return "empty", "text" or "numeric". In a column that is at least half numbers, other text is a typo."""
    column = table.columns[index]
    if column.type != pa.string():
        return "numeric" if pc.any(pc.invert(pc.is_null(column, nan_is_null=True))).as_py() else "empty"
    try:
        if pc.any(pc.is_finite(column.cast(pa.float64()))).as_py():
            return "numeric"
    except pa.ArrowInvalid:
        pass
    texts, counts = pc.value_counts(column).flatten()
    present_count, number_count, boolean_count = (
        counts.to_numpy()[mask].sum()
        for mask in (
            ~match_cells(texts, MISSING_VALUE.pattern),
            match_cells(texts, NUMBER.pattern),
            match_cells(texts, f"(?i:{'|'.join(BOOLEANS)})"),
        )
    )
    if present_count == 0:
        return "empty"
    return "numeric" if 2 * number_count >= present_count or boolean_count == present_count else "text"


def find_missing_markers(texts: Sequence[str], version: int = 2) -> set[str]:
    """Return those of the distinct `texts` that mean "no value".

    Among words, "none", "-", "Na" and "Nan" are values, and so is "NA" or "na" among codes such as "EU" or "eu".
    """
    markers = set(filter(MISSING_VALUE.fullmatch, texts))
    others = [text for text in texts if text not in markers]
    if all(is_number(text) or text.casefold() in ("true", "false") for text in others):
        return markers
    values = {text for text in markers if text.casefold() in ("none", "-") or (version > 1 and text in ("Na", "Nan"))}
    code_patterns = {"NA": "[A-Z]{2,5}|[A-Z][a-z]?", "na": "[a-z]{2}"} if version > 1 else {"NA": "[A-Z]{2,5}"}
    for marker, pattern in code_patterns.items():
        if all(re.fullmatch(pattern, text) and text.casefold() != "yes" for text in others):
            values.add(marker)
    return markers - values


def parse_boolean(text: str) -> int | None:
    return (BOOLEANS | _MARKS).get(text.casefold(), parse_integer(text))


def read_booleans(table: Table, index: int, allowed: Sequence[int] = (0, 1), advice: str = "") -> np.ndarray:
    """Return each row's value as float32, with NaN for a missing one. A value outside `allowed` is an error."""
    texts, codes = factorize_column(table, index)
    is_missing = np.array([MISSING_VALUE.fullmatch(text) is not None for text in texts])
    values = np.array([value if (value := parse_boolean(text)) in allowed else np.nan for text in texts], np.float32)
    if (is_invalid := np.isnan(values) & ~is_missing).any():
        reason = f"but needs 0, 1, true, false, yes, no or nothing{advice}"
        raise table.create_cell_error(index, is_invalid[codes], reason)
    return values[codes]


def match_names(queries: Iterable[str], names: Sequence[str]) -> dict[str, list[int]]:
    """Map each query to its indices in `names`: exact matches, else ignoring case, else ignoring punctuation.

    A name that matches one query is not offered to the others, so "x11" cannot also match "x1_1".
    """
    queries, unmatched = list(queries), set(range(len(names)))
    matches: dict[str, list[int]] = {}
    for key in (normalize_text, lambda name: normalize_text(name).casefold(), normalize_name):
        indices: dict[str, list[int]] = {}
        for index in sorted(unmatched):
            indices.setdefault(key(names[index]), []).append(index)
        matches |= {query: indices[key(query)] for query in queries if query not in matches and key(query) in indices}
        unmatched.difference_update(*matches.values())
    return matches


def find_columns(table: Table, names: Iterable[str]) -> list[int]:
    """Return the indices of the columns that `match_names` finds for `names`."""
    return sorted({index for indices in match_names(names, table.names).values() for index in indices})
