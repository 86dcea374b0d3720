"""Reads an edge list, a node table and optionally a feature file into a `Dataset`."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from gnnsparse.datasets.dataset import Dataset, Encoding
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.options import ReadMode, select_read_mode
from gnnsparse.datasets.splits import Split, complete_split
from gnnsparse.datasets.tables import node_table
from gnnsparse.datasets.tables.columns import find_columns
from gnnsparse.datasets.tables.encoding import encode_features, fit_encoding
from gnnsparse.datasets.tables.feature_files import has_column, read_feature_file
from gnnsparse.datasets.tables.features import ColumnRoles, RawFeatures, Tokens, read_features
from gnnsparse.datasets.tables.graph import build_graph, describe_titles, list_edge_columns, open_edge_table
from gnnsparse.datasets.tables.label_columns import read_labels
from gnnsparse.datasets.tables.leaks import check_leaks
from gnnsparse.datasets.tables.options import Tables
from gnnsparse.datasets.tables.split_columns import find_split_columns, read_split_column, select_split
from gnnsparse.io.cells import format_list
from gnnsparse.io.files import FormatError
from gnnsparse.io.table import Column, Table, is_position


def load_tables(tables: Tables, encoding: Encoding | None = None, *, resume: bool = False) -> Dataset:
    """Read a graph from tables. Nodes are numbered in the order of their ids, so the order of rows changes no result.

    Args:
        tables: The files or DataFrames, and the options.
        encoding: A checkpoint's encoding, to read the files for prediction, without labels and split.
        resume: With `encoding`, read the files to continue that checkpoint's training.

    Returns:
        The data set, whose `data` is what `fit` takes. Damaged or ambiguous files raise `DatasetError`.
    """
    try:
        return _read_dataset(tables, select_read_mode(tables, encoding, resume))
    except FormatError as error:
        raise DatasetError(str(error)) from error
    except OSError as error:
        raise DatasetError(f"cannot read {error.filename}: {error.strerror}") from error


def _read_dataset(tables: Tables, mode: ReadMode) -> Dataset:
    if mode.with_labels and not tables.label:
        raise DatasetError("training needs the label column; pass label= or --label")
    nodes = node_table.open_node_table(tables.nodes, _get_expected_names(tables, mode.encoding))
    label_columns = [nodes.resolve_column(column) for column in tables.label]
    split_columns = [] if tables.split is None else [nodes.resolve_column(tables.split)]
    roles = ColumnRoles(
        *(_resolve_columns(tables, nodes, option) for option in (tables.ignore, tables.keep, tables.categorical))
    )
    edges = open_edge_table(tables, mode)
    ends = edges.ends.cast(pa.string())
    id_column = _select_id_column(tables, nodes, ends, mode.encoding, [*label_columns, *split_columns])
    reserved = [id_column, *label_columns, *split_columns]
    if len(set(reserved)) < len(reserved):
        names = format_list([nodes.names[index] for index in reserved])
        raise nodes.create_error(f"the ids, the labels and the split need different columns, but got {names}; see --id")
    if conflicts := [nodes.names[index] for index in roles.keep if index in (*reserved, *roles.excluded)]:
        raise nodes.create_error(f"--keep names {conflicts[0]!r}, which is the id, a label, the split or ignored")

    ids = node_table.read_ids(nodes, id_column)
    node_table.check_isolated_rows(nodes, id_column, ends)
    order = np.argsort(ids, kind="stable")  # the row of each node
    row_order, id_texts = np.argsort(order), node_table.format_ids(ids)
    adj, weight_mode, edge_notes = build_graph(edges, tables, mode, nodes, id_column, id_texts.take(order))
    notes = [f"Nodes: {len(ids):,}, with ids from {nodes.names[id_column]!r}", *describe_titles(nodes), *edge_notes]

    excluded = [*reserved, *roles.excluded]
    part_masks: dict[int, np.ndarray] = {}
    if mode.with_labels:
        # The features of a resumed checkpoint stay features, even if they look like a mask.
        features = [*roles.keep, *find_columns(nodes, mode.encoding.columns if mode.encoding else ())]
        named, masks = find_split_columns(nodes, excluded + features, mode.version)
        excluded += named + masks
        if split_columns:
            part_masks = read_split_column(nodes, split_columns[0])
        else:
            split_columns, part_masks = select_split(nodes, named, masks)
    raw = read_features(nodes, roles._replace(excluded=set(excluded)), mode.encoding, tables.decimal)
    if tables.features is not None:
        excluded_names = [nodes.names[index] for index in excluded]
        raw = raw.concatenate(read_feature_file(tables, nodes, id_texts, excluded_names, mode.encoding))
    raw, encoding = raw.select_rows(order), mode.encoding
    notes += raw.notes

    classes: list[str] = []
    if mode.with_labels:
        node_table.check_first_node(nodes, label_columns[0])
        y, classes, label_notes = read_labels(nodes, label_columns, tables.negative_labels, mode.version)
        y = y[torch.from_numpy(order)]
        split, split_notes = _complete_split(nodes, split_columns, part_masks, order, y, tables.split_seed)
        if encoding is None:
            initial = Encoding(mode.directed, nodes.names[id_column], version=mode.version, weights=weight_mode)
            initial = replace(initial, edge_columns=list_edge_columns(edges, len(tables.edge_columns or ())))
            encoding, encoding_notes = fit_encoding(raw, split.train.numpy(), initial)
            feature_source = "DataFrame" if isinstance(tables.features, pd.DataFrame) else tables.features
            check_leaks(raw, encoding, y.numpy(), split.train.numpy(), row_order, [nodes.path, feature_source])
            notes += encoding_notes
        notes += label_notes + split_notes
    assert encoding is not None
    if not (encoding.columns or encoding.categories or raw.tokens) and (tables.features is None or not mode.encoding):
        raw, encoding = _use_ids_as_features(raw, ids[order], encoding)
        notes.append("With no features, each node's id is its feature, so the network learns from the edges alone")
    x, feature_notes = encode_features(raw, encoding)
    data = NodeData(adj, x, y, len(classes), split) if mode.with_labels else NodeData.unlabelled(adj, x)
    return Dataset(
        nodes.path.stem,
        data,
        ids[order],
        row_order,
        classes,
        encoding=encoding,
        notes=notes + feature_notes,
        written_ids=node_table.get_written_ids(nodes, id_column, ids)[order],
    )


def _get_expected_names(tables: Tables, encoding: Encoding | None) -> list[str]:
    """Return the names by which the node table's header is recognised."""
    names = [str(column) for column in (*tables.label, tables.id) if column is not None and not is_position(column)]
    trained_names = [encoding.id_column, *encoding.columns, *encoding.categories] if encoding else []
    return [*(names or node_table.ID_NAMES), *filter(None, trained_names)]


def _resolve_columns(tables: Tables, nodes: Table, columns: Sequence[Column]) -> list[int]:
    """With a feature file, a name that the node table lacks is left for that file."""
    return [nodes.resolve_column(column) for column in columns if tables.features is None or has_column(nodes, column)]


def _select_id_column(
    tables: Tables, nodes: Table, ends: pa.Array, encoding: Encoding | None, excluded: Collection[int]
) -> int:
    if tables.id is not None:
        return nodes.resolve_column(tables.id)
    # An unnamed column is an id only if nothing else is, which has to be checked again for each file.
    name = encoding.id_column if encoding and (encoding.id_column or encoding.version == 1) else None
    if name is not None and (index := nodes.find_column(name)) is not None:
        return index
    return node_table.infer_id_column(nodes, ends, excluded)


def _complete_split(
    nodes: Table, columns: list[int], masks: dict[int, np.ndarray], order: np.ndarray, y: torch.Tensor, seed: int
) -> tuple[Split, list[str]]:
    names = format_list([nodes.names[index] for index in columns])
    partial = {part: torch.from_numpy(np.flatnonzero(mask[order])) for part, mask in masks.items()}
    try:
        split, note = complete_split(y, partial, seed)
    except DatasetError as error:
        raise nodes.create_error(f"{error} (the split is given by {names})" if columns else str(error)) from error
    return split, [f"Split from {nodes.path.name}: {names}", note] if columns else [note]


def _use_ids_as_features(raw: RawFeatures, ids: np.ndarray, encoding: Encoding) -> tuple[RawFeatures, Encoding]:
    tokens = Tokens.from_lists([[f"node {node_id}"] for node_id in ids])
    return replace(raw, tokens=tokens), replace(encoding, tokens=encoding.tokens or tokens.names)
