import numpy as np
import pandas as pd
import pytest

from example_tables import NODE_COUNT, NODES, get_content
from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.errors import DatasetError

pytestmark = pytest.mark.filterwarnings("error")


def test_drawn_split_is_stratified_and_seeded(load):
    nodes = NODES.assign(kind=["rare"] * 5 + ["common"] * 15)
    data = load(nodes).data

    assert [data.y[part].bincount().tolist() for part in data.split] == [[9, 3], [3, 1], [3, 1]]
    assert get_content(load(nodes)) != get_content(load(nodes, split_seed=1))


PARTS = pd.Series(["Train"] * 10 + ["val"] * 4 + ["TEST"] * 4 + [""] * 2)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"Split": PARTS}, {}),
        ({"subset": PARTS}, {}),
        ({"phase": PARTS.replace({"Train": "trn", "TEST": "tst"})}, {}),
        ({"group": PARTS.replace({"val": "eval", "TEST": "holdout"})}, {}),
        ({"group": PARTS.replace({"val": "Hold-out"})}, {}),
        ({"subset": PARTS, "is_test": PARTS == "TEST"}, {}),
        ({"train": 1 * (PARTS == "Train"), "val": 1 * (PARTS == "val"), "test": 1 * (PARTS == "TEST")}, {}),
        ({"one": PARTS[::-1].to_numpy(), "other": PARTS}, {"split": "other"}),
        ({"train_mask": PARTS == "Train", "val_mask": PARTS == "val", "test_mask": 1 * (PARTS == "TEST")}, {}),
    ],
)
def test_split_columns_are_honoured_and_are_not_features(load, columns, options):
    dataset = load(NODES.assign(**columns)[::-1], **options)

    assert [part.tolist() for part in dataset.data.split] == [[*range(10)], [*range(10, 14)], [*range(14, 18)]]
    assert (dataset.encoding.columns, list(dataset.encoding.categories)) == (["age", "income"], ["city"])


def test_missing_validation_set_is_drawn_from_the_training_nodes(load):
    train, valid, test = load(NODES.assign(split=["train"] * 10 + ["test"] * 10)).data.split

    assert test.tolist() == [*range(10, 20)]
    assert (len(valid), sorted([*train, *valid])) == (2, [*range(10)])


IS_TEST = np.arange(NODE_COUNT) >= 14


@pytest.mark.parametrize(
    "columns",
    [
        {"is_test": IS_TEST},
        {"test": 1 * IS_TEST},
        {"inTestSet": np.where(IS_TEST, "yes", "")},
        {"train": 1 * ~IS_TEST, "test": 1 * IS_TEST},
        {"val_mask": np.arange(NODE_COUNT) < 4, "test_mask": IS_TEST},
        {"holdout": IS_TEST},
        {"is_test": np.where(IS_TEST, "Y", "N")},
        {"Test": np.where(IS_TEST, "x", "")},
        {"use_for_testing": np.where(IS_TEST, "T", "F")},
        {"group": np.where(IS_TEST, "test", "")},
        {"group": np.where(IS_TEST, "holdout", "train")},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_partial_split_keeps_its_test_nodes_out_of_training(load, columns):
    dataset = load(NODES.assign(**columns))
    train, valid, test = dataset.data.split

    assert test.tolist() == [*range(14, 20)]
    assert sorted([*train, *valid]) == [*range(14)]
    assert "val_mask" not in columns or valid.tolist() == [0, 1, 2, 3]
    assert dataset.data.num_features == load().data.num_features


@pytest.mark.parametrize(
    ("name", "values", "split", "options"),
    [
        ("is_valid", [0, 1, 1, 1], {}, {}),
        ("is_dev", [0, 1, 1, 1], {"subset": PARTS}, {}),
        ("vehicle", ["train", "train", "bus", "car"], {}, {}),
        ("asset", ["train", "train", "bus", "car"], {}, {}),
        ("department", ["dev", "dev", "training", "sales"], {}, {}),
        ("fold_change", [0.5, 1, 2, 3], {}, {}),
        ("fold", [0, 0, 1, 2], {}, {"keep": ["fold"]}),
        ("ticket", ["valid", "valid", "expired", "valid"], {}, {}),
        ("test", [0.5, 1, 2, 3], {}, {}),
        ("is_training", [0, 1, 1, 1], {"subset": PARTS}, {"keep": ["is_training"]}),
        ("is_test", [0, 1, 1, 1], {"train_mask": PARTS == "Train", "val_mask": PARTS == "val"}, {"keep": ["is_test"]}),
    ],
)
def test_feature_that_resembles_a_split_is_not_one(load, name, values, split, options):
    dataset = load(NODES.assign(**{name: values * 5}, **split), **options)

    assert name in [*dataset.encoding.columns, *dataset.encoding.categories]
    assert get_content(dataset)[2][3:] == get_content(load(NODES.assign(**split)))[2][3:]
    assert (f"Split from nodes.csv: {', '.join(split)}" in dataset.notes) == bool(split)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"nodes": NODES.assign(subset=PARTS, is_test=IS_TEST)}, "'subset' and is_test give different splits.*--split"),
        ({"nodes": NODES.assign(test_mask_0=IS_TEST, test_mask_1=~IS_TEST)}, "give a part of the split twice"),
        ({"nodes": NODES.assign(group=["train", "test", "other", "test"] * 5)}, "row 4: 'group' holds 'other'"),
        ({"nodes": NODES.assign(split_id=[0, 0, 1, 2] * 5)}, "row 2: 'split_id' holds '0'.*--keep"),
        ({"nodes": NODES.assign(mask=IS_TEST)}, "row 2: 'mask' holds 'False'.*--keep"),
        ({"nodes": NODES.assign(group=["tr", "tr", "va", "te"] * 5)}, "row 2: 'group' holds 'tr'"),
        ({"nodes": NODES.assign(role=["fit", "fit", "tune", "test"] * 5)}, "row 2: 'role' holds 'fit'"),
        ({"features": NODES[["id", "age"]].assign(test_mask=IS_TEST)}, "f.csv: test_mask may hold a split"),
    ],
)
def test_ambiguous_split_is_rejected(load, inputs, message):
    with pytest.raises(DatasetError, match=message):
        load(**inputs)


def test_version_1_encoding_resumes_with_its_drawn_split(load):
    nodes = NODES.assign(is_test=IS_TEST, group=np.where(IS_TEST, "holdout", "train"), val=np.where(IS_TEST, "Y", "N"))
    dataset = load(nodes, encoding=Encoding(False, "id", ["is_test"], [0.0], [1.0]), resume=True)

    assert get_content(dataset)[2][3:] == get_content(load())[2][3:]
    assert dataset.data.x[:, 0].tolist() == IS_TEST.tolist()
