import json

import numpy as np
import pandas as pd
import pytest

from example_tables import (
    CONSECUTIVE,
    EDGES,
    IDS,
    NODE_COUNT,
    NODES,
    NODES_CSV,
    get_content,
    replace_cell,
)
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.tables import Tables, load_tables

pytestmark = pytest.mark.filterwarnings("error")


VARIANTS = {
    "shuffled rows": NODES.sample(frac=1, random_state=0),
    "reversed columns": NODES.iloc[:, ::-1],
    "header in capitals": NODES.rename(columns=lambda name: f"{name.upper()} "),
    "semicolons and decimal commas": NODES.to_csv(index=False, sep=";", decimal=","),
    "tabs": NODES.to_csv(index=False, sep="\t"),
    "spaces": NODES.to_csv(index=False, sep=" "),
    "pandas' index": NODES.to_csv(),
    "Excel": "\ufeff"
    + NODES_CSV.replace("cat\n", "cat,\n").replace("dog\n", "dog,\n").replace("\n", "\r\n")
    + ",,,,,\r\n",
    "no-break spaces": replace_cell("city", 0, "Köln,\xa0Rhein"),
    "UTF-16": NODES_CSV.encode("utf-16"),
    "Windows-1252": NODES_CSV.encode("cp1252"),
    "thousands separators": NODES.assign(income=NODES["income"].map("{:,}".format)),
    "titles": "Pets, by owner\nExported,2024-05-01,,,\n\n" + NODES_CSV,
    "group names": "Who,,,Where,kind\n" + NODES_CSV,
    "header as a comment": "# made by savetxt\n# " + NODES_CSV,
    "comments and blank rows": NODES_CSV.replace("dog\n", 'dog\n\n# one "more, \n'),
    "ids with a point": NODES.astype({"id": float}),
    "a label in capitals": replace_cell("kind", 1, " DOG"),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_resaved_node_table_gives_the_same_dataset(load, form):
    assert get_content(load(VARIANTS[form])) == get_content(load())


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv.zip", "csv.gz"])
def test_other_file_formats_and_str_paths_give_the_same_dataset(load, tmp_path, suffix):
    expected, paths = get_content(load()), [str(tmp_path / f"{name}.{suffix}") for name in ("e", "n")]
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
        pytest.importorskip("python_calamine")
    for frame, path in zip((pd.read_csv(tmp_path / "edges.csv"), NODES), paths, strict=True):
        getattr(frame, {"parquet": "to_parquet", "xlsx": "to_excel"}.get(suffix, "to_csv"))(path)

    assert get_content(load_tables(Tables(*paths, ["kind"]))) == expected


@pytest.mark.parametrize(
    "nodes",
    [
        NODES,
        NODES.set_index("id"),
        NODES.set_index("id").rename_axis(None),
        NODES.astype({"id": float, "kind": "category", "age": "Int64"})[::-1],
    ],
    ids=["column", "named index", "unnamed index", "other dtypes"],
)
def test_dataframes_give_the_same_dataset(load, tmp_path, nodes):
    expected = get_content(load())

    assert get_content(load_tables(Tables(pd.read_csv(tmp_path / "edges.csv"), nodes, "kind"))) == expected


def test_column_of_vectors_is_not_omitted_as_text():
    edges, nodes = pd.DataFrame({"source": IDS[:1], "target": IDS[1:2]}), NODES.assign(vector=[*np.eye(NODE_COUNT)])

    with pytest.raises(DatasetError, match=r"'vector' holds vectors.*--ignore"):
        load_tables(Tables(edges, nodes, ["kind"]))
    assert load_tables(Tables(edges, nodes, ["kind"], ignore=["vector"])).encoding.columns == ["age", "income"]


def test_nan_in_a_dataframe_is_a_missing_id():
    edges, nodes = pd.DataFrame({"source": IDS[:1], "target": IDS[1:2]}), NODES.assign(id=[*IDS[:-1], np.nan])

    with pytest.raises(DatasetError, match="DataFrame, row 20: 'id' holds ''"):
        load_tables(Tables(edges, nodes, ["kind"]))


@pytest.mark.parametrize("name", ["paper_id", "paperId", "paper:ID(Paper)"])
def test_id_column_is_not_pandas_index_when_both_match_the_edges(load, name):
    ids = np.random.default_rng(0).permutation(NODE_COUNT)
    dataset = load(NODES.assign(id=ids).rename(columns={"id": name}).to_csv(), "0,1\n5,19\n")

    assert dataset.encoding.id_column == name
    assert dataset.data.y[ids].tolist() == [0, 1] * 10


def test_id_column_is_the_one_that_matches_the_edges(load):
    nodes = NODES.rename(columns={"id": "account"}).assign(id=range(NODE_COUNT)).iloc[:, ::-1]

    assert get_content(load(nodes)) == get_content(load())


def test_two_matching_columns_without_a_deciding_name_require_the_id_option(load):
    nodes = NODES.assign(id=np.random.default_rng(0).permutation(NODE_COUNT)).rename(columns={"id": "paper"}).to_csv()

    with pytest.raises(DatasetError, match=r"nodes.csv: the unnamed column, 'paper' each match .* --id"):
        load(nodes, "0,1\n")
    assert load(nodes, "0,1\n", id="paper").encoding.columns == ["age", "income"]


@pytest.mark.parametrize(("counter", "name"), [("id", "paper_id"), ("id", "node_id"), ("record_id", "paper")])
def test_row_counter_named_as_id_does_not_replace_another_matching_column(load, counter, name):
    nodes = NODES.assign(id=np.random.default_rng(0).permutation(NODE_COUNT)).rename(columns={"id": name})
    nodes.insert(0, counter, range(NODE_COUNT))

    with pytest.raises(DatasetError, match=f"'{counter}', '{name}' each match .* --id"):
        load(nodes, "0,1\n5,19\n")
    assert load(nodes.assign(**{name: range(NODE_COUNT)}), "0,1\n").ids.tolist() == [*range(NODE_COUNT)]


def test_text_columns_without_names_are_omitted(load):
    nodes = pd.concat([NODES[["city", "city"]].set_axis(["", ""], axis=1), NODES], axis=1)

    assert get_content(load(nodes)) == get_content(load())


def test_pandas_index_does_not_replace_an_id_column_with_a_repeated_id(load):
    nodes = NODES.assign(id=[*range(NODE_COUNT - 1, 0, -1), 1]).rename(columns={"id": "paper_id"})

    with pytest.raises(DatasetError, match="the id '1' in 'paper_id' is already in row"):
        load(nodes.to_csv(), "".join(f"{node},{node + 1}\n" for node in range(NODE_COUNT - 1)))


def test_row_that_begins_with_a_comment_mark_is_a_node_only_if_an_edge_names_it(load):
    nodes = NODES.assign(id=["# 1 fan", *"abcdefghijklmnopqrs"])

    assert "# 1 fan" in load(nodes, "source,target\n# 1 fan,a\n").ids
    with pytest.raises(DatasetError, match="row 2: 'id' holds '# 1 fan', which no edge names"):
        load(nodes, "source,target\nb,a\n")


def test_table_without_header_takes_column_positions(load):
    assert get_content(load(NODES.to_csv(index=False, header=False), label=["-1"])) == get_content(load())


def test_text_ids_keep_their_spelling(load):
    ids = ["007", "7", "#tag", "NA", "Ann Lee", "é", *"abcdefghijklmn"]
    dataset = load(NODES.assign(id=ids), 'source,target\n007,NA\n#tag,"Ann Lee"\ne\u0301,7\n', directed=True)
    target, source, _ = dataset.data.adj.coo()

    assert dataset.ids[dataset.row_order].tolist() == ids
    assert set(zip(dataset.ids[source], dataset.ids[target], strict=True)) == {
        ("007", "NA"),
        ("#tag", "Ann Lee"),
        ("é", "7"),
    }


INVALID_INPUTS = {
    f"nodes.csv, row 7: the id '{IDS[1]}' in 'id' is already in row 3": {"nodes": replace_cell("id", 5, IDS[1])},
    "nodes.csv, row 21: 'id' holds ''": {"nodes": replace_cell("id", 19, None)},
    "row 4: 'income' holds 'inf'": {"nodes": replace_cell("income", 2, np.inf)},
    "row 4: 'age' holds 'about 30'.*--categorical or --ignore": {"nodes": replace_cell("age", 2, "about 30")},
    "row 22: 'id' holds 'Total', which no edge names": {"nodes": NODES_CSV + "Total,1,2,,\n"},
    "row 22: 'id' holds '```', which no edge names": {"nodes": NODES_CSV + "```\n"},
    "row 22: has more cells than the table's 5 columns": {"nodes": NODES_CSV + "1,2,3,5,Rome,cat\n"},
    "row 1: Pets may be a title or a node": {"nodes": "Pets\n1,2,a\n2,3,b\n", "label": ["3"]},
    "edges.csv, row 6: '99' is not a known node .* the column 'id' of nodes.csv": {"edges": f"{EDGES}{IDS[0]},99\n"},
    "has no column 'species'; its columns are id, age, income, city, kind": {"label": ["species"]},
    "2 columns are named 'kind'": {"nodes": NODES_CSV.replace("city", "kind")},
    "row 1: name, pet may be a header or a node": {"nodes": "name,pet\na,x\nb,y\n", "edges": "a,b", "label": ["2"]},
    "row 1: a, 1, FR may be a title or a node": {"nodes": "a,1,FR\nb,2,ID\nc,3,FR\n", "label": ["3"]},
    "need different columns": {"label": ["id"]},
    "needs at least two classes, but has cat": {"nodes": NODES.assign(kind="cat")},
    "measurements or names, and not classes": {"nodes": NODES_CSV + "1,2,3.5,Rome,cat\n", "label": ["income"]},
    "too few labelled nodes": {"nodes": NODES.assign(kind=["a", "b"] + [""] * 18)},
    "row 2: 'age' holds '20', but needs 0, 1": {"label": ["age", "income"]},
    "row 3: 'split' holds 'trian'": {"nodes": NODES.assign(split=["train", "trian"] * 10)},
    "row 2: 'split' holds '2', but a split has train": {"nodes": NODES.assign(split=[2, 1, 0, 0] * 5)},
    "row 3: 'split' holds '0.5', but a split has train": {"nodes": NODES.assign(split=[None, 0.5] * 10)},
    "row 2: .* two parts of the split given by is_train, is_dev": {"nodes": NODES.assign(is_train=1, is_dev=1)},
    r"\(the split is given by is_train\)": {"nodes": NODES.assign(is_train=0)},
    "each hold a split": {"nodes": NODES.assign(one=["train", "test"] * 10, other=["test", "train"] * 10)},
    "has no column 'agee'": {"ignore": ["agee"], "features": NODES},
    r"f.npy, row 4: the feature \[3, 0\] is inf": {"features": np.where(np.arange(NODE_COUNT) == 3, np.inf, 1)},
    "row 4: 'income' holds '2,500', which may have decimals or thousands.*--decimal": {
        "nodes": replace_cell("income", 2, "2,500")
    },
    "the column 'age' of nodes.csv has them all, so choose it with --id": {"edges": "20,21\n", "id": "id"},
    "--keep names 'kind'": {"keep": ["kind"]},
    "has 3 rows and no ids, but there are 20 nodes": {"features": np.ones((3, 2))},
    "cannot read .*f.npy": {"features": np.array([{}] * NODE_COUNT)},
    "say which with --feature-order": {**CONSECUTIVE, "features": np.ones((NODE_COUNT, 2))},
    "f.csv, row 3: the id '5' is not a known node": {"features": replace_cell("id", 1, 5)},
    "'name' does not hold the node ids": {"features": pd.DataFrame({"name": ["x"] * NODE_COUNT, "size": 1.5})},
    f"f.json: has no features for the node '{IDS[1]}'": {"features": json.dumps({IDS[0]: [1]})},
    "f.json: the id '0' is repeated": {**CONSECUTIVE, "features": '{"0": [1], "0": [2]}'},
    "needs a list of feature ids": {"features": json.dumps({node: [0.5] for node in IDS})},
    "hold values and not feature ids": {"features": json.dumps({node: [0, 1, 0] for node in IDS})},
    "f.json, row 2: not JSON": {"features": "{\n]"},
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_error_names_file_row_and_column(load, message):
    with pytest.raises(DatasetError, match=message):
        load(**INVALID_INPUTS[message])


def test_missing_file_error_names_the_file(tmp_path):
    with pytest.raises(DatasetError, match=r"cannot read .*nodes\.csv: No such file"):
        load_tables(Tables(tmp_path / "edges.csv", tmp_path / "nodes.csv", ["kind"]))


def test_real_tables_have_their_published_sizes(real_data):
    edges, nodes, features = (
        real_data / f"twitch_engb/ENGB_{name}" for name in ("edges.csv", "target.csv", "features.json")
    )
    dataset = load_tables(Tables(edges, nodes, ["mature"], features=features))
    table = pd.read_csv(nodes).sort_values("new_id")

    assert dataset.data.adj.nnz() == 2 * 35_324
    assert dataset.data.y.tolist() == table["mature"].tolist()
    assert dataset.encoding.columns == ["days", "partner", "views"]
