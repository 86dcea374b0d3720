import json

import numpy as np
import pandas as pd
import pytest
import torch

from example_tables import (
    CONSECUTIVE,
    IDS,
    NODE_COUNT,
    NODES,
    get_content,
    replace_cell,
)
from gnnsparse.datasets.errors import DatasetError

pytestmark = pytest.mark.filterwarnings("error")


def test_numeric_columns_are_standardised_on_training_nodes_and_reported(load):
    dataset = load(NODES.assign(member=[True, False, False, False] * 5, row_id=range(NODE_COUNT), blank=None))
    data, raw = dataset.data, NODES[["age", "income"]].to_numpy()
    training_values = raw[data.split.train]

    np.testing.assert_allclose(
        data.x[:, :2], (raw - training_values.mean(axis=0)) / training_values.std(axis=0), rtol=1e-6
    )
    assert data.x[:, 2].tolist() == [1, 0, 0, 0] * 5
    assert (dataset.ids.tolist(), dataset.classes, data.y.tolist()) == (IDS, ["cat", "dog"], [0, 1] * 10)
    assert "Features from nodes.csv: age, income, member" in dataset.notes
    assert "Left out of nodes.csv: row_id (an identifier), blank (empty)" in dataset.notes
    assert "Edges: 4, used in both directions; 1 repeats count once; 1 self-loops kept" in dataset.notes


@pytest.mark.parametrize(
    "features",
    [
        NODES[["age", "income"]].to_numpy(),
        NODES[["age", "income"]].to_csv(index=False, header=False),
        NODES[["id", "age", "income"]][::-1].to_csv(index=False, header=False, sep=" "),
        NODES.drop(columns="city").assign(kind=[0, 1] * 10)[::-1],
    ],
    ids=["npy", "table without ids", "table without header", "table that repeats the label"],
)
def test_feature_file_equals_node_table_columns(load, features):
    assert get_content(load(NODES[["id", "kind"]], features=features)) == get_content(load(ignore=["city"]))


def test_rows_without_ids_follow_feature_order(load):
    matrix = np.eye(NODE_COUNT)

    assert load(**CONSECUTIVE, features=matrix, feature_order="ids").data.x.to_dense()[:, 0].argmax() == 0
    assert load(**CONSECUTIVE, features=matrix, feature_order="rows").data.x.to_dense()[:, 0].argmax() == NODE_COUNT - 1


def test_integer_category_is_recognised_when_written_as_a_float(load):
    nodes = NODES.assign(zone=[1, 1, 2, 2] * 5)
    trained = load(nodes, categorical=["zone"])

    assert torch.equal(load(nodes.astype({"zone": float}), encoding=trained.encoding).data.x, trained.data.x)


@pytest.mark.parametrize("start", [0, 1], ids=["pandas", "R"])
def test_default_index_of_a_feature_file_is_not_the_node_id(load, start):
    features = NODES[["age"]].set_axis(range(start, start + NODE_COUNT)).to_csv()

    with pytest.raises(DatasetError, match="--feature-order rows or --feature-order ids"):
        load(**CONSECUTIVE, features=features)
    dataset = load(**CONSECUTIVE, features=features, feature_order="rows")
    assert dataset.encoding.columns == ["features: age"]
    assert (dataset.data.x[:, 0].diff() < 0).all()


def test_feature_ids_keep_their_columns_for_prediction(load):
    lists = {**{str(node): [] for node in IDS[::-1]}, str(IDS[0]): [5, 10**12, 5], str(IDS[1]): ["word", 5]}
    dataset = load(features=json.dumps(lists))
    later = load(features=json.dumps({**lists, str(IDS[0]): ["new", "word"]}), encoding=dataset.encoding)

    assert dataset.encoding.tokens == ["1000000000000", "5", "word"]
    assert dataset.data.x.to_dense()[:3, 4:].tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert later.data.x.to_dense()[:3, 4:].tolist() == [[0, 0, 1], [0, 1, 1], [0, 0, 0]]
    assert "Left out: 1 feature ids that the checkpoint was not trained on" in later.notes


def test_node_ids_are_the_features_when_there_are_no_others(load):
    assert torch.equal(load(ignore=["Age", "income", "city"]).data.x.to_dense(), torch.eye(NODE_COUNT))


def test_prediction_uses_the_training_statistics(load):
    trained = load()
    fewer = load(NODES[:6].drop(columns="kind").assign(extra=1.5), encoding=trained.encoding, label=())

    assert torch.equal(fewer.data.x, trained.data.x[:6])
    with pytest.raises(DatasetError, match="these files lack: income"):
        load(NODES.drop(columns="income"), encoding=trained.encoding)


@pytest.mark.parametrize(
    ("create_inputs", "message"),
    [
        (lambda x: {"features": x}, "has 5 columns, but the checkpoint was trained on 3"),
        (lambda x: {"features": pd.DataFrame(x).to_csv(index=False, header=False)}, "in 'column 4', 'column 5'"),
        (
            lambda x: {"nodes": NODES[["id", "kind"]].join(pd.DataFrame(x)).to_csv(index=False, header=False)},
            "in 'column 6', 'column 7'",
        ),
    ],
    ids=["npy", "feature table", "node table"],
)
def test_unnamed_features_must_be_as_many_as_in_training(load, create_inputs, message):
    x = np.random.default_rng(0).normal(size=(NODE_COUNT, 5))
    common = {"nodes": NODES[["id", "kind"]], "label": ["2"]}
    trained = load(**common | create_inputs(x[:, :3]))

    assert torch.equal(load(**common | create_inputs(x[:, :3]), encoding=trained.encoding).data.x, trained.data.x)
    with pytest.raises(DatasetError, match=message):
        load(**common | create_inputs(x), encoding=trained.encoding)


def test_names_that_differ_only_in_punctuation_are_different_columns(load):
    nodes = NODES.rename(columns={"age": "x11", "income": "x1_1"})
    trained = load(nodes)
    beside = load(nodes.drop(columns="x11"), features=nodes[["id", "x11", "x1_1"]], ignore=["x1_1"])

    assert get_content(trained) == get_content(load(nodes.iloc[:, ::-1])) == get_content(load())
    assert beside.encoding.columns == ["features: x11"]
    assert torch.equal(
        load(nodes.iloc[:, ::-1].rename(columns=str.upper), encoding=trained.encoding).data.x, trained.data.x
    )
    with pytest.raises(DatasetError, match="these files lack: x1_1"):
        load(nodes.drop(columns="x1_1"), encoding=trained.encoding)
    with pytest.raises(DatasetError, match="cannot tell which columns are the checkpoint's x11, x1_1"):
        load(nodes.drop(columns="x1_1").rename(columns={"x11": "x 11"}), encoding=trained.encoding)


def test_categorical_column_is_one_hot_and_an_unseen_category_is_zero(load):
    nodes = NODES[["id", "kind"]].assign(soil=["sand", "sand", "clay", "", "N/A"] * 4, name=[f"n{i}" for i in IDS])
    trained = load(nodes)
    predicted = load(nodes.replace("clay", "peat"), encoding=trained.encoding)

    assert trained.encoding.categories == {"soil": ["", "clay", "sand"]}
    assert trained.data.x[1:5].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 0, 0]]
    assert predicted.data.x[1:4].tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert "Left out: name (mostly distinct text)" in trained.notes
    assert "Values of soil that no training node has, encoded as zeros: 'peat'" in predicted.notes


def test_categorical_option_encodes_numbers_as_categories(load):
    encoding = load(NODES.assign(zone=[1, 1, 2, 30, "4+"] * 4), categorical=["zone"]).encoding

    assert encoding.categories["zone"] == ["1", "2", "30", "4+"]


@pytest.mark.parametrize("marker", [None, "NaN", "n/a", "#N/A"])
def test_missing_number_gets_the_training_mean_and_an_indicator(load, marker):
    row = int(load().data.split.train[0])
    dataset = load(replace_cell("age", row, marker), ignore=["city"])
    training_ages = NODES["age"][dataset.data.split.train[1:].tolist()]

    assert dataset.encoding.fill[0] == pytest.approx(training_ages.mean())
    assert dataset.encoding.scale[0] == pytest.approx(training_ages.std(ddof=0))
    assert dataset.data.x[row, 0] == 0
    assert dataset.data.x[:, 2].nonzero().tolist() == [[row]]


def test_number_that_is_missing_only_at_prediction_is_imputed(load):
    predicted = load(replace_cell("age", 3, None), encoding=load().encoding)

    assert (predicted.data.x[3, 0], predicted.data.num_features) == (0, load().data.num_features)
    assert "Imputed with the training mean: age" in predicted.notes


def test_encoding_does_not_depend_on_values_outside_the_training_nodes(load):
    nodes = NODES.assign(constant=5, flag=[0, 0, 1, 0] * 5)
    expected = load(nodes)
    changed = nodes.copy()
    changed.loc[expected.data.split.test.tolist(), ["age", "constant", "flag", "city"]] = [9, 1000, 7, "Oslo"]
    actual = load(changed)

    assert actual.encoding == expected.encoding
    assert actual.data.x[:, [1, 2]].abs().max() == 1


def test_decimal_option_resolves_ambiguous_numbers(load):
    nodes = NODES[["id", "kind"]].assign(size=["1.500", "1.500", "800", "800"] * 5).to_csv(index=False, sep=";")

    with pytest.raises(DatasetError, match=r"row 2: 'size' holds '1.500'.*--decimal"):
        load(nodes)
    assert 800 < load(nodes, decimal="comma").encoding.mean[0] < 1500
    assert 1.5 < load(nodes, decimal="point").encoding.mean[0] < 800
