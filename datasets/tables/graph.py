"""The adjacency matrix from an edge list and the node table's ids."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnsparse import SparseTensor
from gnnsparse.datasets.adjacency import WEIGHT_REQUIREMENT, find_invalid_weights, merge_edges
from gnnsparse.datasets.dataset import WeightMode
from gnnsparse.datasets.options import ReadMode
from gnnsparse.datasets.tables.node_table import measure_id_matches
from gnnsparse.datasets.tables.options import Tables
from gnnsparse.io.cells import format_list, normalize_name
from gnnsparse.io.edge_list import NODE_WORDS, SAMPLE_SIZE, EdgeTable, are_times
from gnnsparse.io.files import FormatError
from gnnsparse.io.table import Table

_VERSION_1_SOURCE_NAME = re.compile("source|src|from|start|origin|sender|citing|follower")


def open_edge_table(tables: Tables, mode: ReadMode) -> EdgeTable:
    if tables.edge_columns is None and mode.encoding and (columns := mode.encoding.edge_columns):
        with suppress(FormatError):  # a file that lacks the columns from training is read like any other
            edges = EdgeTable(tables.edges, tables.edges_header, columns, mode.directed)
            if list_edge_columns(edges, len(columns)) == columns:
                return edges
    edges = EdgeTable(tables.edges, tables.edges_header, tables.edge_columns, mode.directed and mode.version > 1)
    source, target = edges.end_columns
    source_key = NODE_WORDS.sub("", normalize_name(edges.table.names[source]))
    # A checkpoint of version 1 was trained on to_account -> from_account: it took such columns in file order.
    is_reordered = source > target and tables.edge_columns is None and not _VERSION_1_SOURCE_NAME.fullmatch(source_key)
    if mode.version == 1 and is_reordered:
        edges.end_columns, edges.codes = (target, source), edges.codes[::-1].copy()
    return edges


def list_edge_columns(edges: EdgeTable, count: int) -> list[str | int]:
    """Return the first `count` of source, target and weight, by name, or by position if the table has no header."""
    indices = [index for index in (*edges.end_columns, edges.weight_column)[:count] if index is not None]
    return [edges.table.names[index] if edges.table.has_header else index + 1 for index in indices]


def build_graph(
    edges: EdgeTable, tables: Tables, mode: ReadMode, nodes: Table, id_column: int, ids: pa.Array
) -> tuple[SparseTensor, WeightMode, list[str]]:
    """Return the adjacency over the nodes `ids` of the table `nodes`, its weight mode, and notes for the user."""
    try:
        node_indices = edges.locate_ends(ids)
    except FormatError as error:
        path, message, row = error.args
        advice = f"; {_suggest_id_column(nodes, id_column, edges)}" if "not a known node" in message else ""
        raise FormatError(path, message + advice, row) from None
    weights, table = _read_weights(edges, tables, mode), edges.table
    matrix = edges.build_matrix(node_indices, len(ids), weights)
    adj, weight_mode, note = merge_edges(matrix, mode.directed, mode.weights, table.path)

    (source, target), weight = edges.end_columns, edges.weight_column
    notes = [note, f"Ends from {table.path.name}: {table.names[source]!r} and {table.names[target]!r}"]
    if weights is not None and weight is not None:
        usage = "" if weight_mode == "values" else ", used only to drop edges of weight 0"
        notes.append(f"Weights from {table.path.name}: {table.names[weight]!r}{usage}")
    used = (source, target, None if weights is None else weight)
    if omitted := [name for index, name in enumerate(table.names) if name and index not in used]:
        notes.append(f"Left out of {table.path.name}: {format_list(omitted)}")
    return adj, weight_mode, notes + describe_titles(table)


def describe_titles(table: Table) -> list[str]:
    rows = [title.number for title in table.layout.titles] if table.layout else []
    return [f"Titles skipped in {table.path.name}: row {format_list(rows)}"] if rows else []


def _read_weights(edges: EdgeTable, tables: Tables, mode: ReadMode) -> np.ndarray | None:
    table, index = edges.table, edges.weight_column
    if index is not None and not table.has_header and tables.edge_columns is None:
        if (is_empty := pc.equal(table.get_text(index), "").to_numpy()).any():  # a row may list several neighbours
            raise table.create_cell_error(index, is_empty, "but other rows have a third cell")
        sample = table.get_text(index, SAMPLE_SIZE).to_pylist()
        if mode.weights is None and are_times(sample) and len(set(sample)) > 1:
            raise table.create_error(
                f"{table.names[index]!r} may hold times or edge weights; pass --unweighted or --edge-columns 1 2 3"
            )
    if mode.weights == "ignored":
        return None
    weights = edges.read_weights(tables.decimal, strict=tables.edge_columns is None and mode.weights != "binary")
    if weights is not None and (is_invalid := find_invalid_weights(weights)).any():
        assert edges.weight_column is not None
        raise table.create_cell_error(edges.weight_column, is_invalid, WEIGHT_REQUIREMENT)
    return weights


def _suggest_id_column(nodes: Table, id_column: int, edges: EdgeTable) -> str:
    for index, fraction in measure_id_matches(nodes, edges.ends.cast(pa.string()), [id_column]).items():
        if fraction == 1 and nodes.names[index]:
            return f"the column {nodes.names[index]!r} of {nodes.path.name} has them all, so choose it with --id"
    return f"the nodes are the column {nodes.names[id_column]!r} of {nodes.path.name} (see --id)"
