"""Edge lists: tables with a row for each edge, and the roles of their columns."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gnnsparse.io import cells
from gnnsparse.io.cells import format_list, is_mostly_numeric, is_number, match_cells, normalize_name, split_name
from gnnsparse.io.files import FormatError
from gnnsparse.io.table import Column, Table, TableSource, is_position, parse_numbers
from gnnsparse.tensor import SparseTensor

SOURCE_WORDS = {"source", "src", "from", "start", "origin", "sender", "citing", "follower", "payer", "caller"}
TARGET_WORDS = {"target", "tgt", "dst", "dest", "destination", "to", "end", "receiver", "recipient", "cited"}
TARGET_WORDS |= {"followee", "followed", "payee", "callee"}
NODE_WORDS = re.compile("node|vertex|user|index|idx|id|name|label")
# In order of precedence. Other numeric columns, such as a distance, are ambiguous.
_WEIGHT_NAMES = ("(edge ?)?(weight|value)s?|w", r".*weight.*|wt|wgt", r"(.* )?(count|strength|freq|frequency|rating)s?")
_TIME_NAME = "time|timestamp|ts|date|datetime|year|month|day|at"
_PERIOD = re.compile(f"start|end|(start|end|from|to) ?({_TIME_NAME})")
_METADATA = rf"(.* )?({_TIME_NAME}|type|kind|label|relation|key)"
_NON_WEIGHT = rf"|{_METADATA}|unnamed \d+|start|end|since|(.* )?(id|idx|index)|(source|src|from|target|dst|to) .*"
_TIME = re.compile(r"(\w+[- /])?(1[89]|20)\d\d([-/]\w.*)?|\d\d?(:|[-/.]\d\d?[-/.])\d+.*|[1-9]\d{8,12}(\.\d+)?")
SAMPLE_SIZE = 10_000
_NUMERIC = r"[-+]?\d+(\W|$)"  # the start of a number, an address or a date, but not of a column name
ADVICE = "name the source, target and optional weight columns with columns= or --edge-columns"
type Columns = Sequence[Column] | None


def read_edge_list(
    path: TableSource,
    *,
    ids: Iterable[object] | None = None,
    header: bool | None = None,
    columns: Columns = None,
    text_ids: bool = False,
    decimal: str | None = None,
) -> tuple[SparseTensor, np.ndarray]:
    """Read a table with a row for each edge. Repeated edges and self-loops are kept, and nothing is mirrored.

    Args:
        path: A text file (which may be compressed), a Parquet file, a workbook or a DataFrame.
        ids: The N nodes, in order; an edge to any other id is an error. By default the table's ids, sorted.
        header: Whether the first row names the columns. Inferred by default.
        columns: Source, target and optionally weight, by name or by position from 1. Inferred by default.
        text_ids: Read every id as a string. Without it, a word among integer ids is an error.
        decimal: "point" or "comma", for weights such as 1,500. Inferred by default.

    Returns:
        An ``(N, N)`` matrix with the entry ``[target, source]`` for each row and the weights, if any, as float64
        values; and the ``(N,)`` ids. A damaged or ambiguous table raises ``FormatError``.

    >>> adj, ids = read_edge_list(pd.DataFrame({"from": ["bob"], "to": ["ann"], "weight": [0.5]}))
    >>> ids.tolist(), adj.to_dense().tolist()
    (['ann', 'bob'], [[0.0, 0.5], [0.0, 0.0]])
    """
    edges = EdgeTable(path, header, columns, directed=True)
    weights = edges.read_weights(decimal) if columns is None or len(columns) == 3 else None
    edges.release_columns(range(edges.table.width))
    if ids is None:
        node_ids, node_indices = edges.sort_ids(text_ids)
    else:
        node_ids = pd.Index(ids.tolist() if isinstance(ids, torch.Tensor) else list(ids)).to_numpy()
        texts = cells.normalize_cells(pa.array(map(str, node_ids), pa.string()))
        if (is_repeated := pd.Index(texts).duplicated()).any():
            raise ValueError(f"ids must be distinct, but {texts[is_repeated.argmax()].as_py()!r} is repeated")
        node_indices = edges.locate_ends(texts)
    return edges.build_matrix(node_indices, len(node_ids), weights), node_ids


class EdgeTable:
    """An edge list whose ends are factorized: ``codes`` is ``(2, E)``, and indexes the distinct ids ``ends``."""

    def __init__(self, source: TableSource, header: bool | None, columns: Columns, directed: bool) -> None:
        names = {normalize_name(str(column)) for column in columns or () if not is_position(column)}

        def is_header(row: Sequence[str]) -> bool:
            is_typed = all(":" in cell and cells.NAME_ANNOTATION.search(cell) for cell in row)
            return names <= set(map(normalize_name, row)) if names else is_typed or bool(_find_named_ends(row))

        self.table = table = Table(source, is_header, header)
        self.is_header_inferred = header is None and table.layout is not None
        if self.is_header_inferred and not table.has_header and (pair := _find_numbered_ends(table.get_first_row())):
            first, *others = table.get_text(pair[0], 200).to_pylist() + table.get_text(pair[1], 200).to_pylist()[1:]
            if others and not any(cell.startswith(first[:-1]) for cell in others):  # user_1,user_2 above other names
                self.table = table = Table(source, is_header, has_header=True)
        indices = _select_columns(table, columns, directed)
        self.end_columns, self.weight_column = indices[:2], indices[2] if indices[2:] else None
        ends = [table.columns[index] for index in self.end_columns]
        is_integer = all(end.type in (pa.int64(), pa.int32()) and not end.null_count for end in ends)
        if not is_integer:
            ends = list(map(table.get_text, self.end_columns))
        elif ends[0].type != ends[1].type:
            ends = [end.cast(pa.int64()) for end in ends]
        self.ends, codes = cells.factorize(*ends)
        self.codes, ends = codes.reshape(2, -1), []
        self.release_columns(self.end_columns)
        if not is_integer:
            self._reject_ends(match_cells(self.ends, cells.INVALID_ID), "an edge needs two node ids, but one is {id}")

    def release_columns(self, indices: Collection[int]) -> None:
        """Free columns that have been converted: the cells take more memory than the matrix."""
        self.table.columns = [None if index in indices else data for index, data in enumerate(self.table.columns)]
        pa.default_memory_pool().release_unused()

    def read_weights(self, decimal: str | None, strict: bool = True) -> np.ndarray | None:
        """Return the ``(E,)`` weights, or None if the table has none."""
        if self.weight_column is None and self.table.has_header:
            self.weight_column = _find_weight_column(self.table, self.end_columns, strict)
        if (index := self.weight_column) is None:
            return None
        weights = parse_numbers(self.table, [index], decimal)[:, 0]
        if (is_missing := np.isnan(weights)).any():
            raise self.table.create_cell_error(index, is_missing, "which is not a finite number")
        return weights

    def sort_ids(self, text_ids: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's ids in sorted order, and the index of each of ``ends`` among them."""
        self._check_first_rows(None)
        ids = self.ends.cast(pa.string()) if text_ids else self.ends
        if not text_ids and ids.type == pa.string() and isinstance(ids := cells.parse_ids(ids), pa.Array):
            self._check_text_ids()
        if isinstance(ids, np.ndarray):  # "7" and "7.0" are one node
            return np.unique(ids, return_inverse=True)
        order, ranks = pc.sort_indices(ids).to_numpy(), np.empty(len(ids), dtype=np.int32)
        ranks[order] = np.arange(len(ids))
        return np.array(ids.take(order), dtype=object if ids.type == pa.string() else np.int64), ranks

    def locate_ends(self, ids: pa.Array) -> np.ndarray:
        """Return the index of each of ``ends`` among the strings ``ids``."""
        self._check_first_rows(ids)
        indices = cells.locate_ids(self.ends.cast(pa.string()), ids)
        self._reject_ends(indices == cells.UNKNOWN, "{id} is not a known node ({count} edges have such an end)")
        return indices

    def build_matrix(self, node_indices: np.ndarray, node_count: int, weights: np.ndarray | None) -> SparseTensor:
        is_identity = np.array_equal(node_indices, np.arange(node_count))
        source, target = torch.from_numpy(self.codes if is_identity else node_indices.astype(np.int32)[self.codes])
        value = None if weights is None else torch.from_numpy(weights)
        return SparseTensor(row=target, col=source, value=value, sparse_sizes=(node_count, node_count)).clone()

    def _reject_ends(self, mask: np.ndarray, template: str) -> None:
        """Raise for the first row that has one of the ``ends`` in ``mask``."""
        if mask.any():
            is_rejected = mask[self.codes].any(axis=0)
            code = next(code for code in self.codes[:, is_rejected.argmax()] if mask[code])
            text, count = repr(str(self.ends[code].as_py())), f"{is_rejected.sum():,} of {len(is_rejected):,}"
            raise self.table.create_error(template.format(id=text, count=count), is_rejected.argmax())

    def _check_first_rows(self, ids: pa.Array | None) -> None:
        """A title or a header must not name a node, and a first edge between words must name one."""
        if (layout := self.table.layout) is None:
            return

        def names_node(texts: Sequence[str]) -> bool:
            return pc.any(pc.is_in(self.ends.cast(pa.string()) if ids is None else ids, pa.array(texts))).as_py()

        for title in layout.titles:
            has_edge_shape = layout.width == len(title.cells) and all(title.cells) and not layout.starts_with_numbers
            if has_edge_shape or names_node([title.cells[0], re.split(r"[\s,;|]", title.cells[0])[0]]):
                message = f"{format_list(title.cells)} may be a title or an edge; begin a title with '# '"
                raise FormatError(self.table.path, message, title.number)
        row = layout.header or layout.sample[0]
        words = [cell for i, cell in enumerate(row.cells) if i in self.end_columns and not re.match(_NUMERIC, cell)]
        if not self.is_header_inferred or len(words) < (1 if layout.header else 2):
            return
        if layout.header or ids is not None:
            is_ambiguous = names_node(words) == bool(layout.header)
        else:
            is_ambiguous = not any((self.codes[:, 1:] == code).any() for code in self.codes[:, 0])
        if is_ambiguous:
            reason = "there is a node of that name" if layout.header else "neither name is a node elsewhere"
            message = f"{format_list(row.cells)} may be a header or an edge: {reason}; pass header= or --edges-header"
            raise FormatError(self.table.path, message, row.number)

    def _check_text_ids(self) -> None:
        """With no ids to compare with, a total, a second header or a commented-out edge would become nodes."""
        is_numeric, is_marked = match_cells(self.ends, cells.NUMBER.pattern), match_cells(self.ends, "[#%].*")
        advice = "if it is an id, pass text_ids=True"
        for codes in self.codes if is_numeric.any() else ():
            if is_numeric[codes].mean() >= 0.5:
                is_rejected = np.bincount(codes, minlength=len(self.ends)) > 0
                is_rejected[is_rejected] = [cells.parse_integer(str(x)) is None for x in self.ends.filter(is_rejected)]
                self._reject_ends(is_rejected, f"{{id}} is not an integer, as other ids are; {advice}")
        if is_marked.any() and self.end_columns[0] == 0 and not is_marked[self.codes[1]].any():
            if self.table.has_header:
                is_marked &= pc.is_in(pc.utf8_ltrim(self.ends, "#%"), self.ends).to_numpy(zero_copy_only=False)
            self._reject_ends(is_marked, f"{{id}} may begin a comment; {advice}")


def _find_named_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """Return the columns whose names differ only in a word for source and target, such as from_iban and to_iban."""
    keys = ["".join(split_name(name)) for name in names]
    roles = [(i, word, key) for i, key in enumerate(keys) for word in SOURCE_WORDS | TARGET_WORDS if word in key]
    stems = {(i, word): NODE_WORDS.sub("", key.replace(word, "", 1)) for i, word, key in roles}
    sources, targets = ([role for role in stems if role[1] in words] for words in (SOURCE_WORDS, TARGET_WORDS))
    pairs = {(s[0], t[0]): stems[s] for s, t in product(sources, targets) if stems[s] == stems[t] and s[0] != t[0]}
    # Beside other candidates, "start" and "end" or start_time and end_time are a period.
    best = [pair for pair in pairs if not any(_PERIOD.fullmatch(keys[index]) for index in pair)] or [*pairs]
    best = [pair for pair in best if not pairs[pair]] or best
    return best[0] if len(best) == 1 else None


def _find_numbered_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """Return the columns whose names differ only in a final 1 and 2, or a and b."""
    words = [split_name(name) for name in names]
    firsts = [name for name in words if name[-1:] in (["1"], ["a"]) and len("".join(name[:-1])) > 1]
    pairs = [(first, [*first[:-1], "2" if first[-1] == "1" else "b"]) for first in firsts]
    return next(((words.index(first), words.index(second)) for first, second in pairs if second in words), None)


def _select_columns(table: Table, columns: Columns, directed: bool) -> tuple[int, ...]:
    """Return source, target and any weight: ``columns``, or else inferred. A named weight is found later."""
    if columns is not None:
        if len(indices := tuple(map(table.resolve_column, columns))) not in (2, 3) or len(set(indices)) < len(indices):
            raise table.create_error(f"needs distinct source, target and weight columns; got {format_list(columns)}")
        return indices
    if table.width < 2:
        raise table.create_error("has one column, but an edge needs two, separated by one of , ; | a tab or spaces")
    sample = [table.get_text(index, SAMPLE_SIZE).to_pylist() for index in range(min(table.width, 100))]
    if selected := _select_by_name(table, sample, directed) if table.has_header else _select_by_position(table, sample):
        return selected
    first_row = format_list(table.names[: table.width] if table.has_header else table.get_first_row())
    raise table.create_error(f"cannot tell which of {table.width} columns ({first_row}) are the edges' ends; {ADVICE}")


def _find_weight_column(table: Table, ends: Collection[int], strict: bool) -> int | None:
    """Return the column that is named as a weight. If ``strict``, another column that may be one is an error."""
    names = {i: " ".join(split_name(name)) for i, name in enumerate(table.names[: table.width]) if i not in ends}
    samples = {index: table.get_text(index, SAMPLE_SIZE).to_pylist() for index in names}
    numeric = {index: name for index, name in names.items() if is_mostly_numeric(samples[index])}
    tiers = zip(_WEIGHT_NAMES, (names, numeric, numeric), strict=True)
    matches = next(filter(None, ([i for i in tier if re.fullmatch(name, names[i])] for name, tier in tiers)), [])
    # A column such as source_degree describes a node, and a constant column cannot weight anything.
    others = [i for i, name in numeric.items() if strict and not re.fullmatch(_NON_WEIGHT, name)]
    others = [i for i in others if len(samples[i]) == 1 or len(set(samples[i])) > 1]
    if len(matches) > 1 or (others and not matches):
        listing = format_list([repr(table.names[index]) for index in matches or others])
        raise table.create_error(f"{listing} may hold edge weights; {ADVICE}, or train with --unweighted")
    return next(iter(matches), None)


def are_times(texts: Sequence[str]) -> bool:
    """Return whether all ``texts`` are years, dates or Unix times."""
    return any(texts) and all(_TIME.fullmatch(text) for text in texts if text)


def _select_by_name(table: Table, sample: list[list[str]], directed: bool) -> tuple[int, ...] | None:
    names = [" ".join(split_name(name)) for name in table.names[: len(sample)]]
    others = [index for index, name in enumerate(names) if not re.fullmatch(rf"|unnamed \d+|{_WEIGHT_NAMES[0]}", name)]
    others = [i for i in others if len(others) < 3 or not re.fullmatch("|".join([*_WEIGHT_NAMES, _METADATA]), names[i])]
    numbered = _find_numbered_ends(table.names[: len(sample)])
    if ends := _find_named_ends(table.names[: len(sample)]):
        source, target = (set(sample[index]) for index in ends)
        rivals, name = {index: set(sample[index]) for index in others if index not in ends}, names[ends[0]]
        # "from" and "to" may be a period, and "source" may be the provenance of a row. Unix times resemble large ids.
        leading = [values for index, values in rivals.items() if index < max(ends)]
        is_time = are_times([*source]) and (len(leading) > 1 or not re.fullmatch(r"\d{9,}", max(source)))
        is_pair = name in ("from", "start") and len(leading) > 1 and len(leading[0] & leading[1]) > 2
        is_period = len(rivals) > 1 and (is_time or is_pair or (name != "start" and _PERIOD.fullmatch(name)))
        is_provenance = source.isdisjoint(target) and ends[1] != ends[0] + 1 and name in ("source", "origin")
        is_provenance = is_provenance and any(len(values) + (ends[0] > ends[1]) > len(source) for values in leading)
        return None if is_period or is_provenance or (numbered and numbered[0] < min(ends)) else ends
    if numbered or len(others) != 2:
        return numbered
    first, second = (set(names[index].split()) for index in others)
    is_reversed = bool(first & TARGET_WORDS), bool(second & SOURCE_WORDS)
    return (others[1], others[0]) if all(is_reversed) else None if any(is_reversed) and directed else tuple(others)


def _select_by_position(table: Table, sample: list[list[str]]) -> tuple[int, ...] | None:
    if table.width == 2:
        return 0, 1
    # KONECT and SNAP write source, target, weight and time.
    is_timed = table.width == 4 and (table.is_konect or are_times(sample[3]))
    if not (table.width == 3 or is_timed) or not any(map(is_number, sample[2])):
        return None
    (first, second, third), count = sample[:3], len(sample[0])
    # Three columns may also be a row index, source and target. A path's sources count the rows too.
    counter = [str(number) for number in range(count + 2)]
    shares_ids = 2 * len(set(second) & set(third)) > len({*second, *third})
    is_counter = first == counter[:count] or (first == counter[1:-1] and (count >= 10 or shares_ids))
    # After filtering or shuffling, an index is only distinct. Integer weights are rarely as varied as ids.
    is_distinct = len(set(first)) == count >= 20 and (shares_ids or 2 * len(set(third)) > max(len(set(second)), 20))
    is_index = (is_counter or is_distinct) and all(map(str.isdigit, third))
    is_path = second[:-1] == first[1:] or (set(second) <= set(counter) and not set(third) <= set(counter))
    return None if is_index and not is_path else (0, 1, 2)
