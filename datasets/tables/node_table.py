"""Tables with a row for each node: their header, their id column and their ids."""

import re
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from gnnsparse.io.cells import (
    INVALID_ID,
    NUMBER,
    UNKNOWN,
    format_list,
    is_number,
    locate_ids,
    match_cells,
    normalize_name,
    parse_ids,
    split_name,
)
from gnnsparse.io.files import FormatError
from gnnsparse.io.table import Table, TableSource

ID_NAMES = ("id", "node_id", "node", "vertex")
IDENTIFIER_NAME = re.compile(r"|(?i:unnamed: \d+|index|idx|(.*[\s_.:-])?id)|.*[a-z]I[dD]")
ROW_INDEX_NAME = re.compile(
    r"(?i)|unnamed: \d+|index|idx|level_0|(row|line|record|serial).?(names?|number|no\.?|id)?|x|no\.?|nr\.?|#"
)
MIN_MATCH_FRACTION = 0.9  # a column that holds this fraction of the edges' ends may be the ids, with a faulty edge
MAX_EXACT_DIGITS = 15  # a spreadsheet rounds longer numbers


def open_node_table(source: TableSource, expected_names: Collection[str]) -> Table:
    """Read a table whose header, if it has one, holds one of `expected_names`."""
    keys = set(map(normalize_name, expected_names))
    table = Table(source, lambda cells: not keys.isdisjoint(map(normalize_name, cells)))
    # A complete row of a wide table may be a node. Without a header, so may a short one.
    for title in table.layout.titles if table.layout else ():
        if not table.has_header or 2 < table.width == len(title.cells) == sum(map(bool, title.cells)):
            message = f"{format_list(title.cells)} may be a title or a node; begin a title with '# '"
            raise FormatError(table.path, message, title.number)
    return table


def find_named_id_column(table: Table, names: Sequence[str] = ID_NAMES) -> int | None:
    return next((index for name in names if (index := table.find_column(name)) is not None), None)


def measure_id_matches(table: Table, ids: pa.Array, excluded: Collection[int]) -> dict[int, float]:
    """Return the fraction of the distinct `ids` in each column that has enough distinct values to hold node ids."""
    fractions, row_count = {}, len(table.row_numbers)
    for index in (index for index in range(len(table.names)) if index not in excluded):
        sample = table.get_text(index, 100)
        has_fractions = match_cells(sample, r"-?[0-9]+[.,][0-9]*[1-9][0-9]*").any()
        if 2 * len(sample.unique()) <= len(sample) or (has_fractions and not match_cells(ids, ".*[.,].*").any()):
            continue
        if 2 * len(values := table.get_text(index).unique()) > row_count:
            fractions[index] = float((locate_ids(ids, values) != UNKNOWN).mean())
    return fractions


def infer_id_column(table: Table, ends: pa.Array, excluded: Collection[int]) -> int:
    """Return the column whose values match the edges' `ends`. If several do, their names have to decide."""
    named = find_named_id_column(table)
    is_named_as_id = [split_name(name)[-1:] == ["id"] for name in table.names]
    if named is not None and (locate_ids(ends, table.get_text(named).unique()) != UNKNOWN).mean() >= MIN_MATCH_FRACTION:
        # "id" may only number the rows, beside a column such as paper_id that the edges refer to.
        skipped = {named, *excluded, *(index for index, is_id in enumerate(is_named_as_id) if not is_id)}
        rivals = [index for index, fraction in measure_id_matches(table, ends, skipped).items() if fraction == 1]
        return _require_equal_columns(table, [named, *filter(partial(_is_distinct, table), rivals)])
    fractions = measure_id_matches(table, ends, excluded)
    is_row_index = [ROW_INDEX_NAME.fullmatch(name) is not None for name in table.names]
    first = next((index for index, is_index in enumerate(is_row_index) if not is_index), 0)
    # A row index can cover the ends by accident, so it must not displace a likelier column that nearly does.
    candidates = [
        index
        for index, fraction in fractions.items()
        if fraction == 1 or (fraction >= MIN_MATCH_FRACTION and (index == first or is_named_as_id[index]))
    ]
    if not candidates:
        best = max(fractions, key=fractions.__getitem__, default=first)
        return named if named is not None else best if fractions.get(best) else first
    others = [index for index in candidates if not is_row_index[index]]
    if len([index for index in others if is_named_as_id[index]]) == 1 and is_named_as_id[others[0]]:
        return others[0]
    return _require_equal_columns(table, sorted(candidates, key=is_row_index.__getitem__))


def _is_distinct(table: Table, index: int) -> bool:
    return len(table.columns[index].unique()) == len(table.row_numbers)


def _require_equal_columns(table: Table, candidates: list[int]) -> int:
    """Return the first of the `candidates` for the id column, or raise if they hold different ids."""
    if all(table.get_text(index).equals(table.get_text(candidates[0])) for index in candidates[1:]):
        return candidates[0]
    names = format_list(
        [repr(table.names[index]) if table.names[index] else "the unnamed column" for index in sorted(candidates)]
    )
    raise table.create_error(f"{names} each match the ids in the edge list; choose one with --id")


def read_ids(table: Table, index: int) -> np.ndarray:
    """Return each row's id, as integers if all are. A missing or repeated id is an error."""
    texts = table.get_text(index).combine_chunks()
    if (is_invalid := match_cells(texts, INVALID_ID)).any():
        raise table.create_cell_error(index, is_invalid, "but needs the node's id")
    ids = np.array(parse_ids(texts))
    if (is_repeat := pd.Index(ids).duplicated()).any():
        repeat = is_repeat.argmax()
        first_row = table.row_numbers[(ids == ids[repeat]).argmax()]
        message = f"the id {texts[repeat].as_py()!r} in {table.names[index]!r} is already in row {first_row}"
        raise table.create_error(message, repeat)
    return ids


def format_ids(ids: np.ndarray) -> pa.Array:
    return pa.array(map(str, ids), pa.string()) if ids.dtype == object else pa.array(ids).cast(pa.string())


def get_written_ids(table: Table, index: int, ids: np.ndarray) -> np.ndarray:
    """Return `ids`, or the column's text if a spreadsheet would show numbers differently: "+39", "7.0", 16 digits."""
    texts = table.get_text(index).combine_chunks()
    is_exact = format_ids(ids).equals(texts) and match_cells(texts, f".{{1,{MAX_EXACT_DIGITS}}}").all()
    return ids if is_exact else np.array(texts)


def check_first_node(table: Table, label_column: int) -> None:
    """With no numbers to tell them apart, a header would become a node with a class of its own."""
    if not table.layout or table.has_header or any(map(is_number, cells := table.get_first_row())):
        return
    if table.get_text(label_column).to_pylist().count(cells[label_column]) == 1:
        message = f"{format_list(cells)} may be a header or a node; if it is a header, give --label by its name"
        raise table.create_error(message, 0)


def check_isolated_rows(table: Table, index: int, ends: pa.Array) -> None:
    """Reject a row that no edge names if it resembles a comment, a total or a footer. It would become a node."""
    if not table.layout:
        return
    texts = table.get_text(index).combine_chunks()
    is_word = ~match_cells(texts, NUMBER.pattern)
    is_suspect = match_cells(texts, "[#%]+ .*") & (index == 0)
    if is_word[-1]:
        other_cells = (table.get_text(other)[-1].as_py() for other in range(table.width) if other != index)
        is_suspect[-1] |= not is_word[:-1].any() or (table.width > 2 and not any(other_cells))
    if is_suspect.any() and (locate_ids(texts.filter(is_suspect), ends) == UNKNOWN).all():
        reason = "which no edge names, so the row may be a comment, a total or a footer; if so, remove it"
        raise table.create_cell_error(index, is_suspect, reason)
