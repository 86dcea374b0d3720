from pathlib import Path

import numpy as np
import pytest

from gnnsparse.datasets.arrays import load_arrays
from gnnsparse.datasets.errors import DatasetError
from training_runs import NODE_COUNT, write_arrays

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("in_empty_directory")]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("col", lambda col: col.astype(np.int64), "must hold int32"),
        ("col", lambda col: col + 1, "names a node outside 0 to 119"),
        ("col", lambda col: np.concatenate([col[1::-1], col[2:]]), "is not in row 1"),
        ("col", lambda col: col[:-1], "rowptr must be non-decreasing from 0"),
        ("rowptr", lambda rowptr: rowptr[:-1], "one more than the nodes"),
        (
            "rowptr",
            lambda rowptr: np.where(np.arange(NODE_COUNT + 1) == 5, 10**6, rowptr),
            "rowptr must be non-decreasing from 0",
        ),
        ("x", np.asfortranarray, "stored row by row"),
        ("x", lambda x: np.where(np.arange(NODE_COUNT)[:, None] == 7, np.nan, x), "row 8: nan is not a finite number"),
        ("y", lambda y: y[1:], "a row for each of the 120 nodes"),
        ("y", np.zeros_like, "two or more"),
        ("test", lambda _: np.arange(NODE_COUNT), "in the split more than once"),
    ],
)
def test_damaged_arrays_are_rejected(name, change, message):
    write_arrays("graph")
    np.save(f"graph/{name}.npy", change(np.load(f"graph/{name}.npy")))

    with pytest.raises(DatasetError, match=message):
        load_arrays(Path("graph"))
