"""Text tables: the layout is inferred from the first rows, and Arrow's CSV reader parses the data."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from gnnsparse.io import cells as patterns
from gnnsparse.io.cells import is_mostly_numeric, is_number, match_cells, normalize_cells, normalize_text
from gnnsparse.io.files import FormatError

SEPARATORS = ("\t", ";", "|", ",")  # on a tie the earlier wins: it is less likely to occur inside a cell
SAMPLE_ROW_COUNT, MAX_TITLE_COUNT = 200, 20
_SPACED_COMMENT = re.compile(r"[ \t]*[#%]+(?:[ \t]|$)")
# A row as a spreadsheet counts them: a line break inside quotes does not end it.
_ROW = re.compile(rb'(?m)^(?:[ \t]*[#%].*|(?:[^"\n]++|(?<![^\n \t,;|])"[^"]*+(?:""[^"]*+)*+"|")*+)')
MAX_ROW_BYTES, _CHUNK_BYTES = 1 << 26, 1 << 18
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
_TOO_WIDE = "has more cells than the table's {} columns; name every column, and quote a cell that holds {!r}"
_TRAILING_COMMENT = rf"({patterns.NUMBER.pattern})[ \t]+# .*"
type HeaderPredicate = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    number: int  # from 1
    span: tuple[int, int]  # byte offsets in the file
    text: str
    cells: Sequence[str] = ()  # without trailing empty cells


class Layout(NamedTuple):
    separator: str  # " " means any run of spaces and tabs
    titles: list[Row]
    header: Row | None
    sample: list[Row]  # the first data rows
    starts_with_numbers: bool
    width: int


def infer_layout(content: bytes, is_header: HeaderPredicate, has_header: bool | None, separator: str = "") -> Layout:
    """A header is a row that ``is_header`` accepts, or else a row of words above numbers."""
    lines = list(islice((row for row in _find_rows(content) if not _SPACED_COMMENT.match(row.text)), SAMPLE_ROW_COUNT))
    uncommented = [row for row in lines if not _is_commented(row.text)] or lines
    separator = separator or (_infer_separator(uncommented) if lines else ",")
    rows = _split_rows(uncommented, separator)
    width, is_numeric = _get_modal_width(rows), all(is_number(row.cells[0]) for row in rows[len(rows) // 2 :])
    # Ids may be hashtags, so "#text" is a comment only if it cannot be a data row.
    rows = _split_rows(lines, separator)
    if not (rows := [row for row in rows if not (_is_commented(row.text) and (is_numeric or len(row.cells) != width))]):
        raise ValueError("has no rows of data")
    header = None if has_header is False else _find_named_header(content, rows, separator, is_header)
    is_short = [len(row.cells) != width if separator == " " else len(row.cells) == 1 < width for row in rows]
    start = next((index for index, row in enumerate(rows) if not (is_short[index] and _has_words(row))), 0)
    if not header and not (has_header or (has_header is None and _has_words_above_numbers(rows[start:]))):
        return Layout(separator, rows[:start], None, rows[start:], is_numeric, max(len(r.cells) for r in rows[start:]))
    header = header or rows[start]
    titles, sample = [row for row in rows if row < header], [row for row in rows if row.number > header.number]
    return Layout(separator, titles, header, sample, is_numeric, len(header.cells))


def _split_row(text: str, separator: str) -> list[str]:
    """Return the cells of one row, without trailing empty cells."""
    text = " ".join(text.split()) if separator == " " else text
    # A wide row that lacks this separator would exceed the csv module's cell size limit.
    lines = (text if separator in text else text[: csv.field_size_limit()]).splitlines(keepends=True)
    cells = [normalize_text(cell) for cell in next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _is_commented(text: str) -> bool:
    return text.lstrip(" ").startswith(("#", "%")) and not patterns.SPREADSHEET_ERROR.match(text.lstrip(" "))


def _find_rows(content: bytes) -> Iterator[Row]:
    for number, match in enumerate(_ROW.finditer(content), start=1):
        if not re.fullmatch(r'[\s,;|"]*', text := match[0].decode()):
            yield Row(number, match.span(), re.sub(r"^([-+\d.eE \t,;|]*\d)[ \t]+# .*", r"\1", text))  # 1 2 # comment


def _split_rows(rows: Sequence[Row], separator: str) -> list[Row]:
    return [row._replace(cells=cells) for row in rows if (cells := _split_row(row.text.replace("\n", " "), separator))]


def _get_modal_width(rows: Sequence[Row]) -> int:
    """Return the most frequent cell count above 1. On a tie the later row wins."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    return max(widths, key=widths.__getitem__, default=1)


def _infer_separator(rows: Sequence[Row]) -> str:
    splits = {mark: _split_rows(rows, mark) for mark in (*SEPARATORS, " ")}
    widths = {mark: _get_modal_width(split) for mark, split in splits.items()}
    regular = {mark: [row for row in split if len(row.cells) == widths[mark] > 1] for mark, split in splits.items()}
    # Titles come first and may hold anything, so a separator has to occur in the later rows.
    later = rows[len(rows) // 2 :]
    marks = [mark for mark in SEPARATORS if 2 * sum(mark in row.text for row in later) >= len(later)]
    marks = marks or [mark for mark in SEPARATORS if mark in rows[0].text and not regular[" "][1:]]
    for mark in {*marks, " "} - {","}:  # under another separator, all commas may be decimal marks
        cells = [cell for row in regular[mark] for cell in row.cells if "," in cell]
        if 2 * len(regular[mark]) > len(rows) and cells and all(map(is_number, cells)):
            marks = [other for other in marks if other != ","]
    best = max(marks, key=lambda mark: (sum(mark in row.text for row in splits[mark]), len(regular[mark])), default=" ")
    if best == "\t" and len(regular[" "]) == len(rows):  # tabs that only align the columns count as spaces
        return best if len(regular[best]) == len(rows) and all(all(row.cells) for row in splits[best]) else " "
    return best


def _has_words(row: Row) -> bool:
    return any(word and not is_number(word) for word in re.split(r'[\s,;|"]+', row.text))


def _find_named_header(content: bytes, rows: Sequence[Row], separator: str, is_header: HeaderPredicate) -> Row | None:
    """Return the first row that ``is_header`` accepts if only words are above it, or else the last comment."""
    width = _get_modal_width(rows)
    for index, row in enumerate(rows[:MAX_TITLE_COUNT]):
        if len(row.cells) >= max(width - 1, 2) and is_header(row.cells):
            # A title or a row of group names may hold one of the names too.
            headers = [other for other in rows[index : index + 4] if is_header(other.cells)]
            return max(headers, key=lambda header: sum(map(bool, header.cells)))
        if not _has_words(row) or is_number(row.cells[0]):
            break
    for comment in list(_find_rows(content[: rows[0].span[0]]))[-1:]:
        names = _split_row(comment.text, separator)
        names = names if names[0] == "#" and separator != " " else _split_row(comment.text.lstrip("#% \t"), separator)
        if len(names) == width and is_header(names):
            return comment._replace(cells=names)
    return None


def _has_words_above_numbers(rows: Sequence[Row]) -> bool:
    """Return whether the first row has a word above each numeric column, or lacks a name only for pandas' index."""
    first, *others = (row.cells for row in rows)
    columns = [[cells[index] for cells in others if index < len(cells) and cells[index]] for index in range(len(first))]
    if not first[0] and len(first) > 1 and all(first[1:]) and len(set(columns[0])) == len(others) > 0:
        return True
    names = [name for name, cells in zip(first, columns, strict=True) if is_mostly_numeric(cells)]
    has_value = any(is_number(name) or patterns.MISSING_VALUE.fullmatch(name) for name in names)
    return bool(names) and not has_value and not len(first) == 1 < _get_modal_width(rows)


def parse_rows(path: Path, content: bytes, layout: Layout) -> tuple[list[pa.ChunkedArray], pd.Index]:
    """Return the columns as strings or integers, without blank rows and comments, and each row's number in the file."""
    header, separator, width = layout.header, layout.separator, layout.width
    start = min(header.span[1] + 1, len(content)) if header else layout.sample[0].span[0]
    symbols = {symbol for symbol in '#%" \t' if content.find(symbol.encode(), start) >= 0}
    if separator == " " and ("\t" in symbols or any(row.text != " ".join(row.text.split()) for row in layout.sample)):
        content, start = re.sub(rb'("[^"\n]*")|(?m:^ +| +$)|( ) +', rb"\1\2", content[start:].replace(b"\t", b" ")), 0
    elif separator != " " and {'"', " "} <= symbols:  # Arrow accepts a quote only directly after the separator
        content, start = re.sub(rb'(%s) +"(?!")' % re.escape(separator.encode()), rb'\1"', content[start:]), 0
    if (end := len(content) - len(re.findall(rb"\n*\Z", content[-99:])[0])) <= start:
        raise FormatError(path, "has no rows of data")
    table, row_numbers = _read_csv(path, pa.py_buffer(content)[start:end], layout, symbols)
    columns, is_ascii = table.columns, content.isascii()
    if not is_ascii or symbols & {" ", "\t"} - {separator}:
        columns = [normalize_cells(column, is_ascii) if column.type == pa.string() else column for column in columns]
    if '"' in symbols and content.count(b'"', start) % 2 and re.search(rb'(?<![^\n,;|\t])"[^"]*\Z', content):
        raise FormatError(path, "a quotation mark is never closed", row_numbers[-1])
    if '"' in symbols and separator != " ":
        _check_quotes(path, table.columns[:width], row_numbers, separator)
    is_skipped = np.full(len(table), all(column.type == pa.string() for column in columns))  # blank rows
    for column in columns:
        is_skipped &= is_skipped.any() and pc.equal(column, "").to_numpy()
    if symbols & {"#", "%"}:
        is_skipped[_find_comments(content, columns, layout)] = True
        # "1200 # 5" may be an id, so a trailing comment needs numbers before it, and words or a row without one.
        is_id = match_cells(last := columns[width - 1], _TRAILING_COMMENT) & ~match_cells(last, ".*[a-zA-Z]{2}.*")
        if (layout.starts_with_numbers or width > 2) and not is_id.all():
            columns[width - 1] = pc.replace_substring_regex(last, f"^{_TRAILING_COMMENT}$", r"\1")
    for column in columns[width:]:
        if (is_filled := pc.not_equal(column, "").to_numpy() & ~is_skipped).any():
            raise FormatError(path, _TOO_WIDE.format(width, separator), row_numbers[is_filled.argmax()])
    if is_skipped.any():
        columns, row_numbers = [column.filter(~is_skipped) for column in columns], row_numbers[~is_skipped]
    return columns[:width], row_numbers


def _has_leading_zeros(body: pa.Buffer, separator: str) -> bool:
    """Return whether a cell may begin like 007 or 0x7, both of which Arrow would read as the integer 7."""
    for start in range(0, body.size, _CHUNK_BYTES):
        text = np.frombuffer(body, np.uint8)[max(start - 2, 0) : start + _CHUNK_BYTES]
        is_boundary = (text <= ord(" ")) | (text == ord(separator))
        if (is_boundary[:-2] & (text[1:-1] == ord("0")) & (text[2:] >= ord("0")) & ~is_boundary[2:]).any():
            return True
    return False


def _read_csv(path: Path, body: pa.Buffer, layout: Layout, symbols: set[str]) -> tuple[pa.Table, pd.Index]:
    separator, width, sample = layout.separator, layout.width, [row.cells for row in layout.sample]
    # Spreadsheets end every row with a separator for each empty column.
    counts = [len(row.cells) + len(row.text) - len(row.text.rstrip(separator.strip(" "))) for row in layout.sample]
    names = [str(index) for index in range(max(width, min(counts, default=0)))]
    first_row = layout.header.number + 1 if layout.header else layout.sample[0].number
    ragged_rows: dict[int, str] = {}

    def read(types: dict[str, pa.DataType], **options: object) -> pa.Table:
        reading = pa_csv.ReadOptions(column_names=names, **options)
        converting = pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()) | types, null_values=[])
        return pa_csv.read_csv(body, reading, parsing, converting)

    parsing = pa_csv.ParseOptions(delimiter=separator, newlines_in_values='"' in symbols, ignore_empty_lines=False)
    columns = zip(names, zip_longest(*sample, fillvalue=""), strict=False)
    integers = [name for name, cells in columns if all(map(_INTEGER.fullmatch, cells)) and not symbols & set('#%"')]
    integers = [] if integers and _has_leading_zeros(body, separator) else integers
    for integer_type in (pa.int32(), pa.int64()) if integers else (None,):  # int32 halves the memory
        with suppress(pa.ArrowInvalid):
            table = read(dict.fromkeys(integers, integer_type))
            break
    else:  # a row is unlike the sample, and Arrow reports row numbers only on one thread
        parsing.invalid_row_handler = lambda row: ragged_rows.update({row.number - 1: row.text}) or "skip"
        table = read({}, use_threads=False, block_size=MAX_ROW_BYTES)
    if not ragged_rows:
        return table, pd.RangeIndex(first_row, first_row + len(table))
    rows = {}
    for index, text in ragged_rows.items():
        cells = _split_row(text, separator)
        if "\n" in text and (_is_commented(text) or text.count('"') % 2):
            raise FormatError(path, "the row spans lines, so a quotation mark may be unmatched", first_row + index)
        if _is_commented(text) and (separator == " " or len(cells) != width):
            continue
        if re.fullmatch(_TRAILING_COMMENT, tail := separator.join(cells[width - 1 :])):
            cells[width - 1 :] = [tail]
        if len(cells) > width:
            raise FormatError(path, _TOO_WIDE.format(width, separator), first_row + index)
        rows[index] = dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=True))
    indices = np.r_[np.delete(np.arange(len(table) + len(ragged_rows)), list(ragged_rows)), np.fromiter(rows, int)]
    table = pa.concat_tables([table, pa.Table.from_pylist(list(rows.values()), table.schema)])
    return table.take(indices.argsort(kind="stable")) if rows else table, pd.Index(first_row + np.sort(indices))


def _check_quotes(path: Path, columns: list[pa.ChunkedArray], rows: pd.Index, separator: str) -> None:
    """Reject multi-line cells whose lines have the shape of rows: unmatched quotes would merge those rows."""
    for index, column in enumerate(columns):
        multiline = np.flatnonzero(pc.match_substring(column, "\n").to_numpy())
        counts = [[line.count(separator) for line in cell.split("\n")] for cell in column.take(multiline).to_pylist()]
        is_merged = [count[-1] == index and sum(count) == (len(count) - 1) * (len(columns) - 1) for count in counts]
        if 2 * sum(is_merged) > len(is_merged):
            row = rows[multiline[is_merged.index(True)]]
            raise FormatError(path, "a cell spans several rows, so a quotation mark may be unmatched", row)


def _find_comments(content: bytes, columns: list[pa.ChunkedArray], layout: Layout) -> np.ndarray:
    """Return the indices of the comments among the full-width rows that begin with # or %. The others are data."""
    indices = np.flatnonzero(match_cells(columns[0], "[#%].*"))
    first, last = columns[0].take(indices), columns[layout.width - 1].take(indices)
    quoted = {cell.decode() for cell in re.findall(rb'(?m)^"([#%][^"]*)"', content)}
    is_candidate = np.array([_is_commented(cell) and cell not in quoted for cell in first.to_pylist()], dtype=bool)
    if layout.starts_with_numbers or not is_candidate.any():
        return indices[is_candidate]
    # "# ann" disables a row if ann is an id, and ", " indicates prose if no data row has it.
    names = pa.array(layout.header.cells if layout.header else [], pa.string())
    ids = pa.chunked_array([names, *(chunk for column in columns[:2] for chunk in column.chunks)])
    is_comment = pc.is_in(pc.utf8_ltrim(first, "#% "), ids).to_numpy() & match_cells(first, "[#%]+ .*")
    is_comment |= match_cells(first, "[#%]+") | (match_cells(first, "[#%]+ .*") & match_cells(last, ""))
    if not any(", " in row.text for row in layout.sample):
        prose = [cell.decode().strip() for cell in re.findall(rb"(?m)^([#%]+ [^,\n]*), ", content)]
        is_comment |= pc.is_in(first, pa.array(prose, pa.string())).to_numpy()
    return indices[is_candidate & is_comment]
