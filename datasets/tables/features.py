"""Selects a table's feature columns and reads their raw values."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.tables.columns import factorize_column, infer_column_type, match_names
from gnnsparse.datasets.tables.node_table import IDENTIFIER_NAME
from gnnsparse.io.cells import format_list, match_cells, normalize_text
from gnnsparse.io.files import FormatError
from gnnsparse.io.table import Table, parse_numbers

FEATURE_FILE_PREFIX = "features: "  # keeps the names of a feature file's columns apart from the node table's
TOKEN_PREFIX = "feature "  # before a feature id, in options and messages
MAX_LISTED_NAMES = 100  # more columns than this are the elements of a vector


class Tokens(NamedTuple):
    """Features that a node has or lacks."""

    matrix: scipy.sparse.csr_array  # (nodes, names) of 0 and 1
    names: list[str]

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[object]]) -> "Tokens":
        """Only ids that occur get a column, so an id such as 10**12 costs no more than another."""
        texts = np.array([normalize_text(str(item)) for items in lists for item in items], dtype=object)
        col, names = pd.factorize(texts, sort=True)
        row = np.repeat(np.arange(len(lists)), [len(items) for items in lists])
        counts = scipy.sparse.csr_array((np.ones(len(col)), (row, col)), shape=(len(lists), len(names)))
        return cls(counts.sign(), names.tolist())


class Categorical(NamedTuple):
    values: list[str]
    codes: np.ndarray  # (nodes,) indices into values


@dataclass(frozen=True)
class RawFeatures:
    """Features before scaling and encoding."""

    matrix: np.ndarray  # (nodes, names), with NaN for a missing value
    names: list[str]
    categoricals: dict[str, Categorical] = field(default_factory=dict)
    tokens: Tokens | None = None
    exempt_names: frozenset[str] = frozenset()  # named by --keep, so they are used whatever they look like
    notes: Sequence[str] = ()

    def concatenate(self, other: "RawFeatures") -> "RawFeatures":
        return RawFeatures(
            np.concatenate([self.matrix, other.matrix], axis=1) if self.names else other.matrix,
            self.names + other.names,
            self.categoricals | other.categoricals,
            self.tokens or other.tokens,
            self.exempt_names | other.exempt_names,
            [*self.notes, *other.notes],
        )

    def select_rows(self, rows: np.ndarray) -> "RawFeatures":
        categoricals = {name: column._replace(codes=column.codes[rows]) for name, column in self.categoricals.items()}
        tokens = self.tokens and self.tokens._replace(matrix=self.tokens.matrix[rows])
        return replace(self, matrix=self.matrix[rows], categoricals=categoricals, tokens=tokens)


class ColumnRoles(NamedTuple):
    """Column indices whose role is fixed before the features are selected."""

    excluded: Collection[int]  # ids, labels, the split and --ignore
    keep: Collection[int]
    categorical: Collection[int]


def read_features(
    table: Table, roles: ColumnRoles, encoding: Encoding | None, decimal: str | None, prefix: str = ""
) -> RawFeatures:
    """Read the columns that can be features; or, given a checkpoint's `encoding`, those of its columns that exist."""
    if encoding is None:
        numeric, categorical, omitted = _select_columns(table, roles)
    else:
        matches = match_names([*encoding.columns, *encoding.categories], [prefix + name for name in table.names])
        numeric, categorical = (
            sorted({index for name in names for index in matches.get(name, ())})
            for names in (encoding.columns, encoding.categories)
        )
        used = {*numeric, *categorical, *roles.excluded}
        omitted = [f"{name} (not trained on)" for index, name in enumerate(table.names) if name and index not in used]
        # Without names, nothing tells whether an extra column has shifted the others.
        if not table.has_header and (extra := _select_columns(table, ColumnRoles(used, (), ()))[0]):
            raise table.create_error(
                f"has no header, and numbers that the checkpoint was not trained on in "
                f"{format_list([repr(table.names[index]) for index in extra])}; if the other columns have their "
                "positions from training, pass these to --ignore"
            )
    names = [table.names[index] for index in (*numeric, *categorical)]
    if (is_repeat := pd.Index(names).duplicated()).any():
        raise table.create_error(f"two columns are named {names[is_repeat.argmax()]!r}; rename or --ignore one")
    listing = format_list(names[: len(numeric)], MAX_LISTED_NAMES if len(numeric) <= MAX_LISTED_NAMES else 5)
    notes = [f"Features from {table.path.name}: {listing or 'none'}"]
    notes += [f"Left out of {table.path.name}: {', '.join(omitted)}"] if omitted else []
    try:
        matrix = parse_numbers(table, numeric, decimal)
    except FormatError as error:
        path, message, row = error.args
        advice = "" if encoding or "--decimal" in message else "; correct it, or use --categorical or --ignore"
        raise FormatError(path, message + advice, row) from None
    return RawFeatures(
        matrix,
        [prefix + name for name in names[: len(numeric)]],
        {prefix + table.names[index]: Categorical(*factorize_column(table, index)) for index in categorical},
        exempt_names=frozenset(prefix + table.names[index] for index in roles.keep),
        notes=notes,
    )


def _select_columns(table: Table, roles: ColumnRoles) -> tuple[list[int], list[int], list[str]]:
    """Return the numeric columns, the categorical columns, and the names of the others with the reason."""
    numeric, categorical, omitted = [], [], []
    for index, name in enumerate(table.names):
        if index in roles.excluded or (index >= table.width and not name):  # a DataFrame's unnamed index
            continue
        if (column_type := infer_column_type(table, index)) == "empty":
            omitted.append(f"{name} (empty)")
        elif column_type == "text" and index not in roles.keep and _holds_vectors(table, index):
            raise table.create_error(f"{name!r} holds vectors; give each element a column, or pass it to --ignore")
        elif column_type == "text" and not name:  # prediction finds a feature by its name
            omitted.append(f"column {index + 1} (text without a name)")
        elif column_type == "text" or index in roles.categorical:
            categorical.append(index)
        elif IDENTIFIER_NAME.fullmatch(name) and index not in roles.keep and _is_identifier(table, index):
            omitted.append(f"{name or 'the unnamed column'} (an identifier)")
        else:
            numeric.append(index)
    return numeric, categorical, omitted


def _holds_vectors(table: Table, index: int) -> bool:
    """Return whether a column of a DataFrame or Parquet file holds arrays of numbers, which `Table` made strings."""
    return table.layout is None and bool(match_cells(table.get_text(index, 100), r"(?s:\[ *-?[0-9].*\])").all())


def _is_identifier(table: Table, index: int) -> bool:
    values = table.get_text(index).unique()
    return len(values) > 0.9 * len(table.row_numbers) and not match_cells(values, r"-?[0-9]*\.[0-9]*[1-9][0-9]*").any()
