"""Finds features that reveal the label: recodings of it, and row numbers."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.splits import UNLABELLED
from gnnsparse.datasets.tables.features import FEATURE_FILE_PREFIX, TOKEN_PREFIX, RawFeatures
from gnnsparse.io.cells import MISSING_VALUE, format_list

MIN_TRAINING_NODES = 100  # with fewer, all labelled nodes are examined, since a few may agree by chance
MIN_EVIDENCE = 4  # nodes on either side of a recoding, beyond the first of each class
MIN_NUMBERED_ROWS = 8
MAX_ROW_NUMBER_STEP = 100  # a larger regular step, such as 86,400 seconds, is a measurement
SAMPLE_SIZE = 1000  # nearly every column is cleared by this many nodes


def check_leaks(
    raw: RawFeatures, encoding: Encoding, y: np.ndarray, train: np.ndarray, row_order: np.ndarray, sources: list[object]
) -> None:
    """Raise `DatasetError` for the features that only recode the label or number the rows, unless --keep names them.

    Args:
        raw: The features of the N nodes.
        encoding: Lists the categorical features in use.
        y: `(N,)` classes, or `(N, labels)`.
        train: The training nodes.
        row_order: `(N,)` the node in each row of the node table.
        sources: The node table and the feature file, for the message.
    """
    nodes = train if len(train) >= MIN_TRAINING_NODES else np.arange(len(y))
    nodes = np.random.default_rng(0).permutation(nodes)
    labels = y.reshape(len(y), -1).T
    groups = [(nodes[label[nodes] != UNLABELLED], label) for label in labels]
    reasons = {}
    for name, values, is_numeric in _iterate_features(raw, encoding, labels, nodes):
        if any(_is_recoding(values, label, labelled_nodes) for labelled_nodes, label in groups):
            reasons[name] = "has one value for each class, so it reveals the label"
        elif is_numeric and _is_row_number(values[row_order], labels[0][row_order]):
            reasons[name] = "only numbers the rows, which reveals the label if they were sorted by class"
    for name, reason in reasons.items():
        source = sources[name.startswith(FEATURE_FILE_PREFIX)]
        columns = [repr(other.removeprefix(FEATURE_FILE_PREFIX)) for other in reasons]
        others = f" (also suspect: {format_list(columns[1:])})" if columns[1:] else ""
        raise DatasetError(
            f"{source}: {columns[0]} {reason}{others}; leave it out with --ignore, or use it as a feature with --keep"
        )


def _iterate_features(
    raw: RawFeatures, encoding: Encoding, labels: np.ndarray, nodes: np.ndarray
) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Yield the name, the values with NaN for a missing one, and whether the values are numeric."""
    for index, name in enumerate(raw.names):
        if name not in raw.exempt_names:
            yield name, raw.matrix[:, index], True
    for name in (name for name in encoding.categories if name not in raw.exempt_names):
        texts, codes = raw.categoricals[name]
        is_missing = [MISSING_VALUE.fullmatch(text) is not None for text in texts]
        for keys in (texts, [text.casefold() for text in texts]):  # the label's reader may merge "Cat" and "cat"
            yield name, np.where(is_missing, np.nan, np.unique(keys, return_inverse=True)[1])[codes], False
    if raw.tokens:
        for index in _find_class_tokens(raw.tokens.matrix, labels, nodes):
            if (name := FEATURE_FILE_PREFIX + TOKEN_PREFIX + raw.tokens.names[index]) not in raw.exempt_names:
                yield name, raw.tokens.matrix[:, [index]].toarray()[:, 0], False


def _find_class_tokens(matrix: scipy.sparse.csr_array, labels: np.ndarray, nodes: np.ndarray) -> list[int]:
    """Return the columns that all `nodes` of some class have. Only those can recode one of the `labels`."""
    indices: set[int] = set()
    for label in labels:
        for value in np.setdiff1d(label[nodes], UNLABELLED):
            if len(members := nodes[label[nodes] == value]) > 1:
                indices.update(np.flatnonzero(matrix[members].sum(axis=0) == len(members)).tolist())
    return sorted(indices)


def _is_recoding(values: np.ndarray, label: np.ndarray, nodes: np.ndarray) -> bool:
    """Return whether the present values, or else their presence, are a non-constant function of the class."""

    def select_candidates(rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        is_present = ~np.isnan(values[rows])
        candidates = [(values[rows][is_present], label[rows][is_present]), (is_present, label[rows])]
        return [(feature, classes) for feature, classes in candidates if _is_constant_by_class(feature, classes)]

    sample = select_candidates(nodes[:SAMPLE_SIZE])
    if all(feature.dtype == bool and feature.all() for feature, _ in sample):
        return False
    for feature, classes in select_candidates(nodes):
        _, first_nodes, class_sizes = np.unique(classes, return_index=True, return_counts=True)
        evidence = np.bincount(np.unique(feature[first_nodes], return_inverse=True)[1], weights=class_sizes - 1)
        if evidence.sum() - evidence.max(initial=0) >= MIN_EVIDENCE:
            return True
    return False


def _is_constant_by_class(feature: np.ndarray, classes: np.ndarray) -> bool:
    class_values = np.zeros(classes.max(initial=0) + 1, dtype=feature.dtype)
    class_values[classes] = feature
    return np.array_equal(class_values[classes], feature)


def _is_row_number(values: np.ndarray, label: np.ndarray) -> bool:
    """Return whether distinct integers count the rows, in the file's order or in an earlier order sorted by class."""
    sample = values[:SAMPLE_SIZE]
    if len(values) < MIN_NUMBERED_ROWS or len(np.unique(sample)) < len(sample) or (values.astype(float) % 1 != 0).any():
        return False
    steps, order = np.diff(values.astype(float)), values.argsort()
    gaps = np.diff(values[order].astype(float))
    # Filtering a numbered table leaves gaps, but many neighbours still differ by the step.
    if gaps.min() == 0 or (gaps == gaps.min()).mean() < 0.25:
        return False
    classes = label[order][label[order] != UNLABELLED]
    is_sorted_by_class = np.count_nonzero(np.diff(classes)) < len(np.unique(classes))
    is_dense = (gaps == gaps.min()).mean() >= 0.5
    if not ((steps > 0).all() or (steps < 0).all()):
        return bool(is_sorted_by_class and is_dense)
    # A table may also be sorted by a measurement, which is harmless unless the classes are in long runs too.
    has_class_runs = is_sorted_by_class or 10 * np.count_nonzero(np.diff(classes)) < len(classes)
    return bool(has_class_runs or (is_dense and gaps.min() <= MAX_ROW_NUMBER_STEP))
