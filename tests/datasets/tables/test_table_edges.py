import pytest
import torch

from example_tables import format_edges, get_content
from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.errors import DatasetError

pytestmark = pytest.mark.filterwarnings("error")


def test_edges_are_mirrored_unless_directed(load):
    one_way = load(directed=True).data.adj.to_dense()

    assert one_way.nonzero().tolist() == [[1, 0], [2, 2], [3, 5]]
    assert torch.equal(load().data.adj.to_dense(), (one_way + one_way.T).clamp(max=1))


def get_entries(dataset):
    """Return {(source, target): weight}."""
    target, source, weight = dataset.data.adj.coo()
    weights = [None] * len(source) if weight is None else weight.tolist()
    return dict(zip(zip(source.tolist(), target.tolist(), strict=True), weights, strict=True))


ROWS = (0, 1, 2), (0, 1, 0.5), (1, 0, 1), (2, 2, 3), (4, 5, 0)
WEIGHTED = format_edges("from,to,weight", *ROWS)


@pytest.mark.parametrize("header", ["from,to,weight", "from,to,count", "a,b,Weight (kg)", ""])
def test_repeats_are_summed_and_mirrored_edges_take_the_maximum(load, header):
    dataset = load(edges=format_edges(header, *ROWS))

    assert dataset.data.adj.dtype() == torch.float32
    assert get_entries(dataset) == {(0, 1): 2.5, (1, 0): 2.5, (2, 2): 3}
    assert get_entries(load(edges=format_edges(header, *ROWS), directed=True)) == {(0, 1): 2.5, (1, 0): 1, (2, 2): 3}


def test_edges_of_weight_0_change_nothing(load):
    dataset = load(edges=format_edges("from,to,weight", (0, 1, 1), (0, 1, 1), (2, 2, 1), (5, 3, 1), (7, 8, 0)))

    assert not dataset.data.is_weighted
    assert get_content(dataset) == get_content(load())


def test_unweighted_option_ignores_the_weight_column(load):
    dataset = load(edges=format_edges("from,to,weight", (0, 1, -2), (2, 3, 0)), directed=True, unweighted=True)

    assert get_entries(dataset) == {(0, 1): None, (2, 3): None}
    assert "Left out of edges.csv: weight" in dataset.notes


@pytest.mark.parametrize("weight", [-1, "nan", "inf", "", 1e39])
def test_invalid_weight_error_names_row_and_column(load, weight):
    with pytest.raises(DatasetError, match=r"edges.csv, row 3: 'weight' holds .* finite"):
        load(edges=format_edges("from,to,weight", (0, 1, 2), (2, 3, weight)))


@pytest.mark.parametrize("header", ["from,to,distance", ""])
def test_column_that_may_not_be_a_weight_requires_an_option(load, header):
    edges = format_edges(header, (0, 1, 1_700_000_000), (2, 3, 1_800_000_000))

    with pytest.raises(DatasetError, match=r"may hold .*edge weights.*--unweighted"):
        load(edges=edges)
    assert load(edges=edges, edge_columns=["1", "2", "3"]).data.is_weighted
    assert not load(edges=edges, edge_columns=["1", "2"]).data.is_weighted


def test_prediction_has_weights_if_and_only_if_training_had(load):
    weighted, unweighted = load(edges=WEIGHTED), load()

    assert get_entries(load(edges=WEIGHTED, encoding=weighted.encoding)) == get_entries(weighted)
    assert get_entries(load(edges=WEIGHTED, encoding=unweighted.encoding)) == dict.fromkeys(get_entries(weighted))
    assert load(edges=format_edges("from,to,weight", (0, 1, 1)), encoding=weighted.encoding).data.is_weighted
    with pytest.raises(DatasetError, match=r"edges.csv: has no edge weights, but the checkpoint was trained with them"):
        load(encoding=weighted.encoding)


@pytest.mark.parametrize(("header", "expected"), [("to_account,from_account", (0, 1)), ("target,source", (1, 0))])
def test_version_1_encoding_keeps_its_direction_and_ignores_weights(load, header, expected):
    encoding = Encoding(True, "id", ["age"], [0.0], [1.0])

    assert get_entries(load(edges=format_edges(f"{header},weight", (0, 1, 0)), encoding=encoding)) == {expected: None}


@pytest.mark.parametrize(("header", "columns"), [("a,b,score,count", ["b", "a", "score"]), ("", [2, 1, 3])])
def test_prediction_uses_the_edge_columns_from_training(load, header, columns):
    edges = format_edges(header, (0, 1, 0.5, 7), (2, 3, 2, 8))
    trained = load(edges=edges, edge_columns=columns, directed=True)

    assert get_entries(load(edges=edges, encoding=trained.encoding)) == {(1, 0): 0.5, (3, 2): 2}
    assert get_entries(load(edges=format_edges("from,to,weight", (0, 1, 3)), encoding=trained.encoding)) == {(0, 1): 3}
