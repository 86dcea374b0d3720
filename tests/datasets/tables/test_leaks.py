import json

import numpy as np
import pandas as pd
import pytest

from gnnsparse.datasets.errors import DatasetError

pytestmark = pytest.mark.filterwarnings("error")


ROW_COUNT = 300
RNG = np.random.default_rng(0)
Y = np.repeat([0, 1, 2], ROW_COUNT // 3)
SORTED = pd.DataFrame(
    {"id": [f"n{node}" for node in RNG.permutation(ROW_COUNT)], "x": RNG.random(ROW_COUNT), "kind": Y}
)
LEAKS = {
    "code": np.array([7, -2, 0.5])[Y],
    "class_name": np.array(["cat", "dog", "eel"])[Y],
    "mixed_case_name": np.array([["cat", "Cat"], ["dog", "DOG"], ["eel", "eel"]])[Y, np.arange(ROW_COUNT) % 2],
    "is_dog": Y == 1,
    "partly_filled": np.where(RNG.random(ROW_COUNT) < 0.5, Y, np.nan),
    "filled_for_one_class": np.where(Y == 2, RNG.random(ROW_COUNT), np.nan),
    "No.": np.arange(ROW_COUNT) + 1,
    "row": np.arange(ROW_COUNT)[::-1],
    "level_0": np.sort(RNG.permutation(400)[:ROW_COUNT]),
    "X": 10 * np.arange(ROW_COUNT),
}


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("name", LEAKS)
def test_leak_stops_the_run_without_keep_or_ignore(load, name, is_shuffled):
    nodes = SORTED.assign(**{name: LEAKS[name]})
    inputs = nodes.sample(frac=1, random_state=0) if is_shuffled else nodes, "source,target\nn0,n1\n"

    with pytest.raises(DatasetError, match=rf"nodes.csv: '{name}' .* --ignore.* --keep"):
        load(*inputs)
    assert load(*inputs, ignore=[name]).data.num_features == 1
    assert load(*inputs, keep=[name]).data.num_features > 1


@pytest.mark.parametrize(
    ("features", "name"),
    [(SORTED[["id"]].assign(code=Y), "code"), (np.stack([RNG.random(ROW_COUNT), Y], axis=1), "column 2")],
)
def test_leak_in_a_feature_file_stops_the_run(load, features, name):
    inputs = SORTED, "source,target\nn0,n1\n", features

    with pytest.raises(DatasetError, match=rf"f\.(csv|npy): '{name}' has one value for each class"):
        load(*inputs)
    assert f"features: {name}" in load(*inputs, keep=[name]).encoding.columns


def test_feature_id_that_recodes_the_label_stops_the_run(load):
    lists = {node: ["all", row % 7, *["dog"] * int(Y[row] == 1)] for row, node in enumerate(SORTED["id"])}
    inputs = SORTED, "source,target\nn0,n1\n", json.dumps(lists)

    with pytest.raises(DatasetError, match=r"f.json: 'feature dog' has one value for each class, so [^(]*--keep"):
        load(*inputs)
    assert load(*inputs, ignore=["feature dog"]).encoding.tokens == [*"0123456", "all"]
    assert "dog" in load(*inputs, keep=["feature dog"]).encoding.tokens


@pytest.mark.parametrize(
    "values",
    [1_600_000_000 + 86_400 * np.arange(ROW_COUNT), np.sort(np.random.default_rng(1).permutation(900)[:ROW_COUNT])],
    ids=["daily timestamps", "distinct sizes"],
)
def test_table_sorted_by_a_measurement_is_not_a_leak(load, values):
    nodes = SORTED.sample(frac=1, random_state=0).assign(feature=values)

    assert load(nodes, "n0,n1\n").encoding.columns == ["feature", "x"]


def test_recoding_of_one_of_several_labels_stops_the_run(load):
    with pytest.raises(DatasetError, match="'copy' has one value for each class"):
        load(SORTED.drop(columns="kind").assign(a=Y == 0, b=Y == 1, copy=5 * (Y == 1)), "n0,n1\n", label=["a", "b"])


@pytest.mark.parametrize(
    "values",
    [
        np.where(np.arange(ROW_COUNT) % 25 == 0, (Y + 1) % 3, Y),
        10 * Y + RNG.random(ROW_COUNT),
        10 * Y + RNG.integers(5, size=ROW_COUNT),
        10**6 * Y + RNG.permutation(10**6)[:ROW_COUNT],
        RNG.permutation(ROW_COUNT),
        np.arange(ROW_COUNT) == 0,
    ],
    ids=["96% correct", "separable", "separable integers", "distinct integers", "rank", "rare word"],
)
def test_strong_or_distinct_feature_is_not_a_leak(load, values):
    assert load(SORTED.assign(feature=values), "n0,n1\n").encoding.columns == ["feature", "x"]
