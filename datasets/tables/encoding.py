"""Fits an `Encoding` to the training nodes' raw features, and applies it for training and for prediction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets.adjacency import FP32
from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.features import compact_features
from gnnsparse.datasets.tables.columns import find_missing_markers, match_names
from gnnsparse.datasets.tables.features import Categorical, RawFeatures, Tokens
from gnnsparse.io.cells import MISSING_VALUE, format_list, normalize_name, parse_integer

MISSING_CATEGORY = ""


def fit_encoding(raw: RawFeatures, train: np.ndarray, encoding: Encoding) -> tuple[Encoding, list[str]]:
    """Return `encoding` with the statistics of the nodes `train`, and notes for the user."""
    # Sorted by name, so that the order of a file's columns changes nothing.
    order = sorted(range(len(raw.names)), key=lambda index: (normalize_name(raw.names[index]), raw.names[index]))
    names = np.array(raw.names, dtype=object)[order]
    values = raw.matrix[train][:, order].astype(np.float64, copy=False)
    is_present = ~np.isnan(values)
    counts = np.maximum(is_present.sum(axis=0), 1)
    fill = values.sum(axis=0, where=is_present) / counts
    scale = np.sqrt(np.square(values - fill).sum(axis=0, where=is_present) / counts)
    # Columns of 0 and 1 are not standardised, or a rare word would dominate the other features.
    is_binary = ((values == 0) | (values == 1)).all(axis=0, where=is_present)
    # The training nodes give no scale for these two kinds, so clipping bounds the values of other nodes.
    is_clipped = is_binary | (np.fmin.reduce(values, axis=0) == np.fmax.reduce(values, axis=0))
    has_missing = np.isnan(raw.matrix).any(axis=0)[order]

    categories, omitted = {}, []
    for name in sorted(raw.categoricals, key=normalize_name):
        texts, text_count = _count_categories(raw.categoricals[name], train)
        if name not in raw.exempt_names and 2 * len(set(texts) - {MISSING_CATEGORY}) > max(text_count, 2):
            omitted.append(f"{name} (mostly distinct text)")
        elif name not in raw.exempt_names and len(texts) < 2:
            omitted.append(f"{name} (constant)")
        else:
            categories[name] = texts
    described = [f"{name} ({len(texts):,} values)" for name, texts in categories.items()]
    listings = {
        "Categorical features": described,
        "Imputed, with an indicator": names[has_missing].tolist(),
        "Left out": omitted,
    }
    fitted = replace(
        encoding,
        columns=names.tolist(),
        mean=np.where(is_binary, 0, fill).tolist(),
        scale=np.where(is_clipped, 1, scale).tolist(),
        fill=fill.tolist(),
        clipped=names[is_clipped].tolist(),
        indicators=names[has_missing].tolist(),
        categories=categories,
        tokens=raw.tokens.names if raw.tokens else [],
    )
    return fitted, [f"{title}: {', '.join(items)}" for title, items in listings.items() if items]


def encode_features(raw: RawFeatures, encoding: Encoding) -> tuple[Tensor | SparseTensor, list[str]]:
    """Return the network's (N, features) input, and notes for the user."""
    indices = _match_columns(encoding.columns, raw.names)
    x = np.empty((len(raw.matrix), len(encoding.columns) + len(encoding.indicators)), dtype=np.float32)
    clipped, fills, imputed = set(encoding.clipped), encoding.fill or encoding.mean, []
    for position, name in enumerate(encoding.columns):
        values = raw.matrix[:, indices[name]].astype(np.float64)
        if (is_missing := np.isnan(values)).any():
            values[is_missing] = fills[position]
            imputed += [] if name in encoding.indicators else [name]
        values = (values - encoding.mean[position]) / encoding.scale[position]
        if not (np.abs(values) <= FP32.max).all():
            raise DatasetError(f"the numbers in {name!r} are too far apart for single precision")
        x[:, position] = values.clip(-1, 1) if name in clipped else values
    x[:, len(encoding.columns) :] = np.isnan(raw.matrix[:, [indices[name] for name in encoding.indicators]])

    notes = [f"Imputed with the training mean: {format_list(imputed)}"] if imputed else []
    blocks, columns = [], list(raw.categoricals.values())
    for name, index in _match_columns(list(encoding.categories), list(raw.categoricals)).items():
        block, unseen = _encode_categories(columns[index], encoding.categories[name])
        blocks.append(block)
        notes += (
            [f"Values of {name} that no training node has, encoded as zeros: {format_list(unseen, 5)}"]
            if unseen
            else []
        )
    if encoding.tokens:
        block, unseen_count = _encode_tokens(raw.tokens, encoding.tokens)
        blocks.append(block)
        notes += (
            [f"Left out: {unseen_count:,} feature ids that the checkpoint was not trained on"] if unseen_count else []
        )
    return compact_features(
        scipy.sparse.hstack([scipy.sparse.csr_array(x), *blocks], format="csr") if blocks else x
    ), notes


def _count_categories(column: Categorical, rows: np.ndarray) -> tuple[list[str], int]:
    """Return the sorted categories in `rows`, and how many of those rows have a value."""
    codes, counts = np.unique(column.codes[rows], return_counts=True)
    texts = [column.values[code] for code in codes]
    markers = find_missing_markers(texts)
    categories = sorted({MISSING_CATEGORY if text in markers else text for text in texts})
    return categories, int(counts[[text not in markers for text in texts]].sum())


def _encode_categories(column: Categorical, categories: list[str]) -> tuple[scipy.sparse.csr_array, list[str]]:
    """Return the one-hot matrix, and the values outside `categories`, whose rows are zero."""
    index_by_text = {text: index for index, text in enumerate(categories)}
    # pandas writes 1 as 1.0 once a column has a missing value.
    index_by_integer = {parse_integer(text): index for text, index in index_by_text.items()}
    for text in column.values:
        if (integer := parse_integer(text)) is not None and integer in index_by_integer:
            index_by_text.setdefault(text, index_by_integer[integer])
    missing_index = index_by_text.get(MISSING_CATEGORY, -1)
    indices = [
        index_by_text.get(text, missing_index if MISSING_VALUE.fullmatch(text) else -1) for text in column.values
    ]
    unseen = sorted(repr(text) for text, index in zip(column.values, indices, strict=True) if index < 0)
    return _build_selection(np.array(indices)[column.codes], len(categories)), unseen


def _encode_tokens(tokens: Tokens | None, names: list[str]) -> tuple[scipy.sparse.csr_array, int]:
    """Return the matrix with the columns `names`, and the count of other feature ids."""
    if tokens is None:
        raise DatasetError("the checkpoint was trained on lists of feature ids; give them with --features")
    indices = pd.Index(names, dtype=object).get_indexer(tokens.names)
    if (indices < 0).all():
        raise DatasetError("the checkpoint was trained on none of these feature ids")
    return tokens.matrix @ _build_selection(indices, len(names)), int((indices < 0).sum())


def _build_selection(indices: np.ndarray, column_count: int) -> scipy.sparse.csr_array:
    """Return the matrix with a 1 at `[i, indices[i]]` for each non-negative index."""
    rows = np.flatnonzero(indices >= 0)
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, indices[rows])), shape=(len(indices), column_count))


def _match_columns(expected: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Map each of `expected`, in that order, to its own index in `names`."""
    matches = match_names(expected, names)
    if absent := [name for name in expected if name not in matches]:
        raise DatasetError(f"the checkpoint was trained on features that these files lack: {format_list(absent)}")
    use_counts = Counter(indices[0] for indices in matches.values())
    if ambiguous := [name for name, indices in matches.items() if len(indices) > 1 or use_counts[indices[0]] > 1]:
        raise DatasetError(
            f"cannot tell which columns are the checkpoint's {format_list(ambiguous)}; use these exact names"
        )
    return {name: matches[name][0] for name in expected}
