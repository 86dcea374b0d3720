"""A table from a text file, a Parquet file, a workbook or a DataFrame, and the conversion of its columns to numbers."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gnnsparse.io import cells as patterns
from gnnsparse.io.cells import format_list, is_number, match_cells, normalize_cells, normalize_name, normalize_text
from gnnsparse.io.delimited import MAX_TITLE_COUNT, HeaderPredicate, Layout, infer_layout, parse_rows
from gnnsparse.io.files import FilePath, FormatError, convert_to_utf8, read_bytes

type TableSource = FilePath | pd.DataFrame
type Column = str | int  # a name, or a position: 1 is the first and -1 the last

_NETWORKX_EDGE = re.compile(rb"(?:#.*\n)*+[^{\n]+[ \t,;|]\{(?:['\"].*)?\}(?:\n|$)")
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1.5 or 1500
_AMBIGUITY = "which may have decimals or thousands; name the decimal mark with decimal= or --decimal (point or comma)"


class Table:
    """Column indices count from 0. A column holds strings, with "" for an empty cell, or a typed source's numbers."""

    layout: Layout | None = None  # None for a typed source
    is_konect = False

    def __init__(self, source: TableSource, is_header: HeaderPredicate, has_header: bool | None = None) -> None:
        self.path = Path("DataFrame" if isinstance(source, pd.DataFrame) else source)
        try:
            if isinstance(source, pd.DataFrame):
                self._convert_frame(source)
            elif (content := read_bytes(self.path))[:4] == content[-4:] == b"PAR1":
                self._convert_frame(pd.read_parquet(pa.BufferReader(content)))
            elif content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # xlsx or ods, and xls
                self._parse_text(_convert_workbook(content, is_header), is_header, has_header, separator=",")
            else:
                self._parse_text(convert_to_utf8(self.path, content), is_header, has_header)
        except (ValueError, csv.Error, pa.ArrowException) as error:
            message = " ".join(str(error).split())
            raise error if isinstance(error, FormatError | MemoryError) else self.create_error(message) from None
        if len(self.row_numbers) == 0:
            raise self.create_error("has no rows of data")

    def _parse_text(self, content: bytes, is_header: HeaderPredicate, header: bool | None, separator: str = "") -> None:
        self.is_konect = re.match(rb"% ?(a?sym|bip) ", content) is not None
        if content[:14].lower() == b"%%matrixmarket":
            raise self.create_error("is a Matrix Market file, not a table; use read_matrix_market")
        if _NETWORKX_EDGE.match(content):  # of its attributes only the weight is read, which defaults to 1
            key = b"weight" if b"weight" in content else b"(?:value|count|strength|frequency|rating)"
            content, count = re.subn(rb"\{.*['\"]%s['\"]: (?:np\.\w+\()?([^,)}]+).*\}" % key, rb"\1", content)
            content = re.sub(rb"\{.*\}", b"1" if count else b"", content)
        self.layout = layout = infer_layout(content, is_header, header, separator)
        if rows := [title.number for title in layout.titles if "\n" in title.text]:
            raise FormatError(self.path, "a title spans lines, so a quotation mark may be unmatched", rows[0])
        self.columns, self.row_numbers = parse_rows(self.path, content, layout)
        self.has_header, self.width = layout.header is not None, layout.width
        self.names = list(layout.header.cells) if layout.header else [f"column {i + 1}" for i in range(self.width)]

    def _convert_frame(self, frame: pd.DataFrame) -> None:
        """The levels of the index follow the ``width`` columns that positions refer to."""
        frame = frame.reset_index() if frame.index.nlevels > 1 and all(frame.index.names) else frame  # as from groupby
        self.has_header, self.width = list(frame.columns) != list(range(frame.shape[1])), frame.shape[1]
        self.names = [normalize_text(str(name)) if self.has_header else f"column {name + 1}" for name in frame.columns]
        levels = {i: name for i, name in enumerate(frame.index.names) if name is None or name not in frame.columns}
        self.names += ["" if name is None else str(name) for name in levels.values()]
        self.columns, self.row_numbers = [], pd.RangeIndex(1, len(frame) + 1)
        for series in [*(series for _, series in frame.items()), *map(frame.index.get_level_values, levels)]:
            is_numeric = series.dtype.kind in "iuf"
            cells = pa.table({"": pa.array(series if is_numeric else series.astype("string"), from_pandas=True)})[0]
            self.columns.append(cells if is_numeric else normalize_cells(cells.cast(pa.string()).fill_null("")))

    def create_error(self, message: str, row_index: int | np.integer | None = None) -> FormatError:
        return FormatError(self.path, message, None if row_index is None else int(self.row_numbers[row_index]))

    def create_cell_error(self, index: int, mask: np.ndarray, reason: str) -> FormatError:
        """Return the error for the first cell of column ``index`` that ``mask`` selects."""
        text = self.get_text(index)[int(mask.argmax())].as_py()
        return self.create_error(f"{self.names[index]!r} holds {text[:40]!r}, {reason}", mask.argmax())

    def get_text(self, index: int, limit: int | None = None) -> pa.ChunkedArray:
        """Return the first ``limit`` cells of a column as strings."""
        column = self.columns[index][:limit]
        if pa.types.is_floating(column.type):
            column = column.cast(pa.float64())
            if pc.all(pc.and_(pc.equal(pc.trunc(column), column), pc.less(pc.abs(column), 2**53))).as_py():
                column = column.cast(pa.int64())  # Arrow would format 10.0**12 as 1e+12
        return column if column.type == pa.string() else column.cast(pa.string()).fill_null("")

    def get_first_row(self) -> list[str]:
        return [self.get_text(index, 1)[0].as_py() for index in range(self.width)]

    def find_column(self, name: str) -> int | None:
        """Return the index of the column with this name, ignoring case and punctuation if no name is equal."""
        for key in (normalize_text, lambda text: normalize_text(text).casefold(), normalize_name):
            if len(indices := [index for index, other in enumerate(self.names) if key(other) == key(name)]) > 1:
                raise self.create_error(f"{len(indices)} columns are named {name!r}; rename all but one")
            if indices:
                return indices[0]
        return None

    def resolve_column(self, column: Column) -> int:
        """Return the index of a column given by name or position, or raise ``FormatError``."""
        if isinstance(column, str) and (index := self.find_column(column)) is not None:
            return index
        if is_position(column) and 0 < abs(position := int(column)) <= self.width:
            return position - 1 if position > 0 else self.width + position
        names = format_list(self.names if self.has_header else self.get_first_row())
        reason = f"its columns are {names}" if self.has_header else f"its first row ({names}) is data; give a position"
        raise self.create_error(f"has no column {column!r}; {reason}")


def is_position(column: Column) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", str(column)) is not None


def _convert_workbook(content: bytes, is_header: HeaderPredicate) -> bytes:
    """Return as CSV the only sheet with data, or else the only one with a recognised header."""
    import python_calamine  # needed only for workbooks

    try:
        workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names}
        cells = {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
    except python_calamine.CalamineError as error:
        raise ValueError(f"is not a readable workbook: {error}") from None
    names = [name for name, rows in cells.items() if rows and len(rows[0]) > 1] or list(cells)[:1]
    headed = [name for name in names if any(is_header(list(map(str, row))) for row in cells[name][:MAX_TITLE_COUNT])]
    if len(names := headed or names) != 1:
        raise ValueError(f"has {len(names)} sheets with a table ({format_list(names)}); save one as a file of its own")
    rows = ([int(x) if type(x) is float and x.is_integer() else x for x in row] for row in cells[names[0]])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def parse_numbers(table: Table, indices: Sequence[int], decimal: str | None = None) -> np.ndarray:
    """Return the columns as a float64 matrix, with NaN for a missing value. Other non-numbers raise ``FormatError``."""
    if decimal not in (None, *patterns.UNGROUPED_NUMBERS):
        raise ValueError(f"decimal must be point or comma; got {decimal!r}")
    mark = decimal or _infer_decimal_mark(table, [i for i in indices if table.columns[i].type == pa.string()])
    matrix = np.empty((len(table.row_numbers), len(indices)), order="F")
    for position, index in enumerate(indices):
        matrix[:, position] = values = _parse_column(table, index, mark, is_mark_certain=decimal is not None)
        if (is_infinite := np.isinf(values)).any():
            raise table.create_cell_error(index, is_infinite, "which is not a finite number")
    return matrix


def _infer_decimal_mark(table: Table, indices: Sequence[int]) -> str:
    for limit in (1000, None):  # the first rows nearly always decide
        cells = pa.chunked_array([chunk for i in indices for chunk in table.columns[i][:limit].chunks], pa.string())
        cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
        for mark in ("comma", "point"):
            is_valid = match_cells(cells, f"{patterns.UNGROUPED_NUMBERS[mark]}|{patterns.GROUPED_NUMBERS[mark]}")
            if (is_valid & ~match_cells(cells, _AMBIGUOUS)).any():
                return mark
    separator = table.layout.separator if table.layout else ","
    for index in indices if len(cells) and separator != "," else ():
        # Semicolons suggest a decimal-comma locale, and no number format writes both 1.500 and 800.
        is_ambiguous = match_cells(column := table.columns[index], _AMBIGUOUS)
        is_mixed = match_cells(column, r".*\...0").any() and match_cells(column, "[+-]?[0-9]+").any()
        if is_ambiguous.any() and (separator == ";" or is_mixed):
            raise table.create_cell_error(index, is_ambiguous, _AMBIGUITY)
    return "point"


def _parse_column(table: Table, index: int, mark: str, is_mark_certain: bool) -> np.ndarray:
    column = table.columns[index]
    if mark == "point" or column.type != pa.string():
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64(), safe=False).to_numpy()
    column = pc.replace_substring(column, "\u2212", "-")
    is_grouped = match_cells(column, patterns.GROUPED_NUMBERS[mark])
    if is_grouped.any() and not is_mark_certain and match_cells(column.filter(is_grouped), _AMBIGUOUS).all():
        raise table.create_cell_error(index, is_grouped, _AMBIGUITY)
    is_valid = is_grouped | match_cells(column, patterns.UNGROUPED_NUMBERS[mark])
    digits = pc.replace_substring_regex(column, "[^-+0-9eE.]" if mark == "point" else "[^-+0-9eE,]", "")
    digits = pc.if_else(is_valid, pc.replace_substring(digits, ",", "."), None)
    words, numbers = map(pa.array, zip(*patterns.BOOLEANS.items(), strict=True))
    values = pc.coalesce(digits.cast(pa.float64()), numbers.take(pc.index_in(pc.utf8_lower(column), words)))
    if (is_invalid := values.is_null().to_numpy() & ~match_cells(column, patterns.MISSING_VALUE.pattern)).any():
        is_other_mark = is_number(column[int(is_invalid.argmax())].as_py())
        reason = f"but other numbers have a decimal {mark}" if is_other_mark else "which is not a finite number"
        raise table.create_cell_error(index, is_invalid, reason)
    return values.to_numpy()
