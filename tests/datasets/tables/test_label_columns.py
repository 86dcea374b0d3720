import pytest
import torch

from example_tables import NODES
from gnnsparse.datasets.dataset import Encoding
from gnnsparse.datasets.node_data import UNLABELLED

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("values", "classes", "missing"),
    [
        (["a", "b", "", "N/A"], ["a", "b"], 10),
        (["EU", "NA", "AS", ""], ["AS", "EU", "NA"], 5),
        (["mild", "None", "NA", "severe"], ["mild", "None", "severe"], 5),
        (["10", "2.0", "1", "nan"], ["1", "2", "10"], 5),
        (["AA", "Aa", "aa", ""], ["AA", "Aa", "aa"], 5),
        (["Co", "CO", "Na", "Fe"], ["CO", "Co", "Fe", "Na"], 0),
        (["AaBb", "AABB", "aabb", "NaN"], ["AABB", "AaBb", "aabb"], 5),
        (["No", "NO", "N2", "Nb"], ["N2", "Nb", "NO", "No"], 0),
        (["Yes", "yes", "No", "no"], ["No", "Yes"], 0),
    ],
)
def test_unlabelled_nodes_are_in_no_part_of_the_split(load, values, classes, missing):
    dataset = load(NODES.drop(columns=["city", "kind"]).assign(kind=values * 5))
    y = dataset.data.y

    assert dataset.classes == classes
    assert (y == UNLABELLED).sum() == missing
    assert torch.cat(dataset.data.split).sort().values.tolist() == (y != UNLABELLED).nonzero()[:, 0].tolist()


def test_several_label_columns(load):
    dataset = load(
        NODES.drop(columns=["city", "kind"]).assign(a=["yes", "no"] * 10, b=["1", "0", "", "1.0"] * 5), label=["a", "b"]
    )

    assert dataset.classes == ["a", "b"]
    assert dataset.data.y[:4].tolist() == [[1, 1], [0, 0], [1, UNLABELLED], [0, 1]]
    assert dataset.encoding.columns == ["age", "income"]


def test_version_1_encoding_resumes_with_its_classes(load):
    nodes = NODES.drop(columns=["city", "kind"]).assign(kind=["AA", "Aa", "-1", "0"] * 5)
    encoding = Encoding(False, "id", ["age"], [0.0], [1.0])

    assert load(nodes, encoding=encoding, resume=True).classes == ["-1", "0", "AA"]
