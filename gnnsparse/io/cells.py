"""What cells and column names mean: numbers, missing values and node ids."""

import re
import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_EXPONENT = r"(?:[eE][+-]?[0-9]{1,4})?"
POINT_NUMBER = re.compile(rf"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}")
# By decimal mark. The patterns in this package are valid for both Python's re and Arrow's RE2.
_GROUPED = "[+-]?[1-9][0-9]{0,2}(?:[%s'\u2019 \u202f][0-9]{3})+(?:[%s][0-9]+)?"
GROUPED_NUMBERS = {"point": _GROUPED % (",", "."), "comma": _GROUPED % (".", ",")}
UNGROUPED_NUMBERS = {"point": POINT_NUMBER.pattern, "comma": rf"[+-]?(?:[0-9]*,)?[0-9]+{_EXPONENT}"}
NUMBER = re.compile("|".join([*UNGROUPED_NUMBERS.values(), *GROUPED_NUMBERS.values()]).replace("[+-]?", "[-+\u2212]?"))
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NV|NAME\?|(?:REF|VALUE|NUM|NULL|DIV/0|SPILL)!)")
MISSING_VALUE = re.compile(rf"(?i:|nan|na|n/a|<na>|null|none|\?|-)|{SPREADSHEET_ERROR.pattern}")
INVALID_ID = rf"|(?s:.*\n.*)|{SPREADSHEET_ERROR.pattern}"
UNKNOWN, _MAX_ID_DIGITS = -1, 40
BOOLEANS = {"false": 0, "no": 0, "true": 1, "yes": 1}
# A unit, or the type that Neo4j and RecBole append to a name.
NAME_ANNOTATION = re.compile(r"\s*[(\[].*[)\]]$|(?<=.):(?:token|string|int|long|float|double|boolean)$")


def is_number(text: str) -> bool:
    return NUMBER.fullmatch(text) is not None


def is_mostly_numeric(cells: Collection[str]) -> bool:
    return 2 * sum(map(is_number, cells)) >= sum(map(bool, cells)) > 0


def match_cells(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a boolean array: whether ``pattern`` matches the entire cell."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def normalize_text(text: str) -> str:
    """Strip whitespace, compose accents and replace no-break spaces, so that strings that look equal are equal."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.strip()).replace("\xa0", " ")


def normalize_cells(cells: pa.ChunkedArray, is_ascii: bool = False) -> pa.ChunkedArray:
    """Apply ``normalize_text`` to a column of strings."""
    cells = cells if is_ascii else pc.replace_substring(pc.utf8_normalize(cells, "NFC"), "\xa0", " ")
    return pc.utf8_trim_whitespace(cells)


def normalize_name(name: str) -> str:
    """Return a key that is equal for column names that differ only in case, spaces and punctuation."""
    return re.sub(r"[\s_.:-]+", "", normalize_text(name)).casefold() or name


def split_name(name: str) -> list[str]:
    """Return the lower-case words of a column name: ["edge", "weight"] for "edgeWeight (kg)"."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", NAME_ANNOTATION.sub("", name)).casefold())


def format_list(items: Collection[object], limit: int = 12) -> str:
    """Join the first ``limit`` items for a message, and count the rest."""
    shown = [" ".join(str(item).split())[:40] for item in list(items)[:limit]]
    return ", ".join(shown) + (f" and {len(items) - len(shown):,} more" if len(items) > len(shown) else "")


def parse_integer(text: str) -> int | None:
    """Return the integer in "12", "12.0" or "1.2e1". None for "1.2E+14", which has lost digits, and for "12.000"."""
    if len(text) > _MAX_ID_DIGITS or not POINT_NUMBER.fullmatch(text) or re.fullmatch(GROUPED_NUMBERS["comma"], text):
        return None
    number = Decimal(text)
    return int(number) if int(number.as_tuple().exponent) <= 0 and number == number.to_integral_value() else None


def parse_ids(texts: pa.Array) -> pa.Array | np.ndarray:
    """Return integers if all ``texts`` are integers without leading zeros, and else ``texts``."""
    if match_cells(texts[:100], POINT_NUMBER.pattern).all() and not match_cells(texts, "0[0-9].*").any():
        if match_cells(texts, "-?[0-9]{1,18}").all():
            return texts.cast(pa.int64()).to_numpy()
        if None not in (values := [parse_integer(text) for text in texts.to_pylist()]):
            return np.array(values, dtype=np.int64 if all(abs(value or 0) < 2**63 for value in values) else object)
    return texts


def locate_ids(texts: pa.Array, ids: pa.Array) -> np.ndarray:
    """Return the index of each string in ``ids``, or ``UNKNOWN``. Among integer ids, "7.0" and "007" also find "7"."""
    indices = np.array(pc.index_in(texts, ids).fill_null(UNKNOWN))
    unknown = np.flatnonzero(indices == UNKNOWN)
    unknown = unknown[match_cells(texts.take(unknown), POINT_NUMBER.pattern)]
    if len(unknown) and not all(match_cells(cells, "0|[1-9][0-9]*").all() for cells in (texts.take(unknown), ids)):
        index_by_value = {parse_integer(text): index for index, text in enumerate(ids.to_pylist())}
        if None not in index_by_value and len(index_by_value) == len(ids):
            indices[unknown] = [index_by_value.get(parse_integer(t), UNKNOWN) for t in texts.take(unknown).to_pylist()]
    return indices


def factorize(*columns: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values of the concatenated columns and, for each cell, its int32 index among them."""
    if (cells := pa.chunked_array([chunk for column in columns for chunk in column.chunks])).type != pa.string():
        low, high = (bound.as_py() for bound in pc.min_max(cells).values())
        if low >= 0 and high < min(2 * len(cells), 2**31):  # a lookup table is several times faster than hashing
            is_present, chunks = np.zeros(high + 1, dtype=bool), [chunk.to_numpy() for chunk in cells.chunks]
            for chunk in chunks:
                is_present[chunk] = True
            ranks = is_present.cumsum(dtype=np.int32) - 1
            codes = chunks if is_present.all() else [ranks.take(chunk) for chunk in chunks]
            return pa.array(np.flatnonzero(is_present)), np.concatenate(codes, dtype=np.int32)
    with ThreadPoolExecutor() as pool:  # Arrow hashes a column on one thread
        encoded = [column.chunks for column in pool.map(pc.dictionary_encode, columns)]
    pa.default_memory_pool().release_unused()  # the hash tables
    maps = pa.chunked_array([chunks[-1].dictionary for chunks in encoded]).dictionary_encode().chunks
    codes = [ids.indices.take(chunk.indices) for ids, chunks in zip(maps, encoded, strict=True) for chunk in chunks]
    return maps[-1].dictionary, np.concatenate(codes)
