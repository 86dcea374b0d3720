"""The files and options of a graph that is given as tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from gnnsparse.datasets.options import GraphOptions, declare_option, parse_path, parse_yes_or_no
from gnnsparse.io.table import Column, TableSource


@dataclass(frozen=True)
class Tables(GraphOptions):
    """The files of a graph, and train.py's options of the same names. `GraphOptions` adds keyword arguments.

    A table is a path or a pandas DataFrame. A column is a name, or a position such as 1 (the first) or -1 (the last).

    Args:
        edges: A table with a row for each edge.
        nodes: A table with a row for each node.
        label: One column of classes, or several columns of binary labels.
        id: The column of `nodes` that holds the ids used in `edges`.
        features: More features: a .npy matrix, a table, or JSON lists of feature ids.
        split: The column that assigns each node to train, valid or test.
        ignore: Columns that are not features.
        keep: Columns that are features although they look like a leak, a split, an identifier or free text.
        categorical: Columns of numbers that are categories.
        edges_header: Whether the first row of `edges` names the columns.
        edge_columns: The source, target and optionally weight columns of `edges`.
        feature_order: "rows" or "ids": the order of the rows of a `features` file without ids.
        decimal: "point" or "comma": the decimal mark, for numbers such as 1,500.
    """

    edges: TableSource = declare_option(
        "a row for each edge: source, target, optional weight", type=parse_path, metavar="FILE"
    )
    nodes: TableSource = declare_option("a row for each node: id, features, label", type=parse_path, metavar="FILE")
    label: Sequence[Column] = declare_option(
        "the class, empty where unknown; or several binary columns", (), nargs="+", metavar="COLUMN"
    )
    id: Column | None = declare_option(
        "the node ids (default: the column that matches the edges)", None, metavar="COLUMN"
    )
    features: TableSource | None = declare_option(
        "more features: .npy, a table, or JSON lists of feature ids", None, type=parse_path, metavar="FILE"
    )
    split: Column | None = declare_option(
        "train, valid or test for each node (default: detected by name or content)", None, metavar="COLUMN"
    )
    ignore: Sequence[Column] = declare_option("columns that are not features", (), nargs="+", metavar="COLUMN")
    keep: Sequence[Column] = declare_option(
        "features that look like a leak, a split or free text",
        (),
        nargs="+",
        metavar="COLUMN",
    )
    categorical: Sequence[Column] = declare_option(
        "numeric columns that are categories", (), nargs="+", metavar="COLUMN"
    )
    edges_header: bool | None = declare_option(
        "whether the edge list's first row names the columns", None, type=parse_yes_or_no, metavar="{yes,no}"
    )
    edge_columns: Sequence[Column] | None = declare_option(
        "source, target and optionally weight, if the file leaves them ambiguous", None, nargs="+", metavar="COLUMN"
    )
    feature_order: str | None = declare_option(
        "the order of the rows of a feature file without ids", None, choices=("rows", "ids")
    )
    decimal: str | None = declare_option(
        "the decimal mark, for numbers such as 1,500 or 1.500", None, choices=("point", "comma")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("label", "ignore", "keep", "categorical"):
            if isinstance(column := getattr(self, name), str | int):
                object.__setattr__(self, name, [column])
