"""Features in a separate file: a .npy matrix, a table, or JSON lists of feature ids."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec.utils import infer_compression

from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.errors import DatasetError, translate_read_errors
from gnnsparse.datasets.tables.columns import find_columns, infer_column_type, match_names
from gnnsparse.datasets.tables.features import (
    FEATURE_FILE_PREFIX,
    TOKEN_PREFIX,
    ColumnRoles,
    RawFeatures,
    Tokens,
    read_features,
)
from gnnsparse.datasets.tables.node_table import (
    ID_NAMES,
    ROW_INDEX_NAME,
    find_named_id_column,
    measure_id_matches,
    open_node_table,
    read_ids,
)
from gnnsparse.datasets.tables.options import Tables
from gnnsparse.datasets.tables.split_columns import find_split_columns
from gnnsparse.io.cells import UNKNOWN, format_list, locate_ids, normalize_text, parse_ids
from gnnsparse.io.files import FormatError, convert_to_utf8, read_bytes
from gnnsparse.io.table import Column, Table, is_position


def has_column(table: Table, column: Column) -> bool:
    return is_position(column) or table.find_column(str(column)) is not None


def read_feature_file(
    tables: Tables, nodes: Table, ids: pa.Array, excluded_names: Sequence[str], encoding: Encoding | None
) -> RawFeatures:
    """Read `tables.features`, with a row for each row of the node table.

    Args:
        tables: The options. Column options that the node table does not satisfy must name columns of this file.
        nodes: The node table.
        ids: The id in each of its rows, as strings.
        excluded_names: The name of its id column, then those of its other columns that are not features.
        encoding: A checkpoint's encoding, which selects the columns.
    """
    assert tables.features is not None
    ignore, keep, categorical = (
        [str(column) for column in columns if not has_column(nodes, column)]
        for columns in (tables.ignore, tables.keep, tables.categorical)
    )
    if not isinstance(tables.features, pd.DataFrame):
        path = Path(tables.features)
        suffix = (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()
        if suffix == ".npy" and not categorical:
            features = _read_matrix(path, ignore, keep, encoding)
            return features.select_rows(_order_rows_without_ids(path, len(features.matrix), ids, tables.feature_order))
        if suffix in (".npy", ".json"):
            if categorical:
                raise DatasetError(f"{nodes.path}: has no column {categorical[0]!r}")
            return _select_tokens(path, _read_lists(path, ids), ignore, keep)

    id_names = [name for name in (excluded_names[0], *ID_NAMES) if name]
    table = open_node_table(tables.features, id_names)
    id_column = _find_id_column(table, id_names, ids, tables.feature_order, encoding)
    if id_column is None:
        rows = _order_rows_without_ids(table.path, len(table.row_numbers), ids, tables.feature_order)
        if tables.feature_order is None and infer_column_type(table, 0) != "numeric":
            raise table.create_error(
                f"{table.names[0]!r} does not hold the node ids; name their column {id_names[0]!r}"
            )
    else:
        read_ids(table, id_column)
        rows = _order_rows_by_id(table.path, table.get_text(id_column).combine_chunks(), table.row_numbers, ids)

    # A feature table that repeats the label or the split must not pass them on to the network.
    excluded = {*find_columns(table, excluded_names if nodes.has_header else ()), *map(table.resolve_column, ignore)}
    excluded |= set() if id_column is None else {id_column}
    keep_indices, categorical_indices = (
        {*map(table.resolve_column, names), *find_columns(table, [str(c) for c in columns if not is_position(c)])}
        for names, columns in ((keep, tables.keep), (categorical, tables.categorical))
    )
    if encoding is None:
        for indices in filter(None, find_split_columns(table, excluded | keep_indices)):
            names = format_list([table.names[index] for index in indices])
            raise table.create_error(f"{names} may hold a split; move it to the node table, or use --ignore or --keep")
    roles = ColumnRoles(excluded, keep_indices, categorical_indices)
    features = read_features(table, roles, encoding, tables.decimal, FEATURE_FILE_PREFIX)
    if encoding is None and not features.names and not features.categoricals:
        raise table.create_error("has no feature column")
    return features.select_rows(rows)


def _find_id_column(
    table: Table, id_names: Sequence[str], ids: pa.Array, order: str | None, encoding: Encoding | None
) -> int | None:
    if (named := find_named_id_column(table, id_names)) is not None or order is not None:
        return named
    # A checkpoint of version 1 took a file's default index for the ids.
    start = table.width if encoding and encoding.version == 1 else 0
    default_indices = [index for index in range(start, len(table.names)) if _is_default_index(table, index)]
    fractions = measure_id_matches(table, ids, default_indices)
    matches = [index for index, fraction in fractions.items() if fraction == 1 or (fraction > 0.5 and index == 0)]
    preferred = [index for index in matches if not ROW_INDEX_NAME.fullmatch(table.names[index])] or matches
    if preferred[:1] == [0] or all(table.get_text(index).equals(table.get_text(matches[0])) for index in matches):
        return next(iter(preferred), None)
    names = format_list([repr(table.names[index]) for index in matches])
    raise table.create_error(f"{names} all match the node ids; name their column {id_names[0]!r}")


def _is_default_index(table: Table, index: int) -> bool:
    """Return whether the column is the unnamed row counter of pandas or R, which says nothing about the nodes."""
    if not re.fullmatch(r"|Unnamed: \d+", table.names[index]):
        return False
    numbers = parse_ids(table.get_text(index).combine_chunks())
    return isinstance(numbers, np.ndarray) and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _read_matrix(path: Path, ignore: list[str], keep: list[str], encoding: Encoding | None) -> RawFeatures:
    """The columns are named "column 1", "column 2" and so on."""
    with translate_read_errors(path):
        matrix: np.ndarray = np.lib.format.open_memmap(path, mode="r")  # checks the declared shape against the size
    if matrix.ndim not in (1, 2) or matrix.dtype.kind not in "biuf" or matrix.size == 0:
        raise FormatError(path, f"needs real numbers of shape (nodes, features); got {matrix.dtype} {matrix.shape}")
    matrix = matrix.reshape(len(matrix), -1)
    names = [f"column {index + 1}" for index in range(matrix.shape[1])]
    matches = match_names([*ignore, *keep], names)
    if absent := [name for name in (*ignore, *keep) if name not in matches]:
        raise FormatError(path, f"has no column {absent[0]!r}; its columns are named {names[0]!r} to {names[-1]!r}")
    ignored = {matches[name][0] for name in ignore}
    used = [index for index in range(len(names)) if index not in ignored]
    matrix = matrix[:, used] if ignored else matrix
    if encoding and len(used) != (count := sum(name.startswith(FEATURE_FILE_PREFIX) for name in encoding.columns)):
        raise FormatError(
            path, f"has {len(used):,} columns, but the checkpoint was trained on {count:,} from --features"
        )
    if (is_infinite := np.isinf(matrix)).any():
        row, column = np.unravel_index(is_infinite.argmax(), matrix.shape)
        raise FormatError(path, f"the feature [{row}, {used[column]}] is {matrix[row, column]}", int(row) + 1)
    return RawFeatures(
        matrix,
        [FEATURE_FILE_PREFIX + names[index] for index in used],
        exempt_names=frozenset(FEATURE_FILE_PREFIX + names[matches[name][0]] for name in keep),
        notes=[f"Features from {path.name}: {len(used):,} columns"],
    )


def _order_rows_without_ids(path: Path, row_count: int, ids: pa.Array, order: str | None) -> np.ndarray:
    """Return the file's row for each of `ids`. `order` is the value of --feature-order."""
    if row_count != len(ids):
        raise FormatError(path, f"has {row_count:,} rows and no ids, but there are {len(ids):,} nodes")
    rows, numbers = np.arange(row_count), parse_ids(ids)
    if isinstance(numbers, np.ndarray) and numbers.min() in (0, 1) and numbers.max() - numbers.min() == row_count - 1:
        rows_by_id = numbers - numbers.min()
        if order is None and (rows_by_id != rows).any():
            raise FormatError(
                path,
                "its rows may follow the node table's rows or the node ids, which are in another order; "
                "say which with --feature-order rows or --feature-order ids",
            )
        return rows_by_id if order == "ids" else rows
    if order == "ids":
        raise FormatError(path, "--feature-order ids needs node ids that count from 0 or 1 without a gap")
    return rows


def _order_rows_by_id(path: Path, file_ids: pa.Array, row_numbers: pd.Index | None, ids: pa.Array) -> np.ndarray:
    """Return the index in `file_ids` of each of `ids`."""
    nodes = locate_ids(file_ids, ids)
    if (is_invalid := (nodes == UNKNOWN) | pd.Index(nodes).duplicated()).any():
        index = int(is_invalid.argmax())
        reason = "is not a known node" if nodes[index] == UNKNOWN else "is repeated"
        row = None if row_numbers is None else int(row_numbers[index])
        raise FormatError(path, f"the id {file_ids[index].as_py()!r} {reason}", row)
    if len(absent := np.setdiff1d(np.arange(len(ids)), nodes)):
        raise FormatError(
            path, f"has no features for the node {ids[absent[0]].as_py()!r} ({len(absent):,} nodes have none)"
        )
    return nodes.argsort()


def _select_tokens(path: Path, tokens: Tokens, ignore: list[str], keep: list[str]) -> RawFeatures:
    """--ignore and --keep name a feature id as "feature 17", since a number alone is a column's position."""
    names = [TOKEN_PREFIX + name for name in tokens.names]
    if absent := sorted({*ignore, *keep}.difference(names)):
        raise FormatError(path, f"has no feature id {absent[0]!r}, and the node table has no column of that name")
    used = [index for index, name in enumerate(names) if name not in ignore]
    return RawFeatures(
        np.empty((tokens.matrix.shape[0], 0)),
        [],
        tokens=Tokens(tokens.matrix[:, used], [tokens.names[index] for index in used]) if ignore else tokens,
        exempt_names=frozenset(FEATURE_FILE_PREFIX + name for name in keep),
        notes=[f"Features from {path.name}: {len(used):,} feature ids"],
    )


def _read_lists(path: Path, ids: pa.Array) -> Tokens:
    try:
        # Read as pairs, since a dict would hide a repeated id.
        pairs = json.loads(convert_to_utf8(path, read_bytes(path)), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise FormatError(path, f"not JSON: {error.msg} (column {error.colno})", error.lineno) from None
    if not isinstance(pairs, tuple):
        raise FormatError(path, 'needs an object with a list of feature ids per node, as in {"ann": [3, 17]}')
    for node, items in pairs:
        if not isinstance(items, list) or any(type(item) not in (int, str) for item in items):
            message = f"the node {node!r} needs a list of feature ids, integers or strings; values go in a table"
            raise FormatError(path, message)
    file_ids = pa.array([normalize_text(node) for node, _ in pairs], pa.string())
    lists = [pairs[index][1] for index in _order_rows_by_id(path, file_ids, None, ids)]
    repeating_count = sum(len(set(items)) < len(items) for items in lists)
    if len({len(items) for items in lists}) == 1 and 2 * repeating_count > len(lists):
        raise FormatError(
            path, "its lists are equally long and repeat numbers, so they hold values and not feature ids"
        )
    return Tokens.from_lists(lists)
