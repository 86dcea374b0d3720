"""Measurements and their formatting as tables."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

import pandas as pd


class Measurement(NamedTuple):
    operation: str
    graph: str
    case: str  # for example the dtype and width
    cost: float  # seconds, unless the operation names another unit
    peer_name: str
    peer_cost: float


def compare_with_best_peer(operation: str, graph: str, case: str, costs: dict[str, float]) -> list[Measurement]:
    """Pair the cost under the key "gnnsparse" with the lowest other cost. Empty if no peer supports the case."""
    peers = {name: cost for name, cost in costs.items() if name != "gnnsparse"}
    if not peers:
        return []
    best_peer = min(peers, key=peers.__getitem__)
    return [Measurement(operation, graph, case, costs["gnnsparse"], best_peer, peers[best_peer])]


def format_tables(measurements: Sequence[Measurement]) -> str:
    """One table for each operation, of the peer's cost divided by gnnsparse's."""
    frame = pd.DataFrame(measurements, columns=Measurement._fields)
    frame["ratio"] = frame["peer_cost"] / frame["cost"]
    sections = []
    for operation, rows in frame.groupby("operation", sort=False):
        table = rows.pivot_table("ratio", "graph", "case", sort=False).rename_axis(index=None, columns=None)
        table["mean"] = rows.groupby("graph").ratio.agg(geometric_mean)
        table.loc["mean"] = table.apply(lambda column: geometric_mean(column.dropna()))
        peers = ", ".join(rows.peer_name.value_counts().index)
        sections.append(
            f"{operation}, against {peers}: geometric mean {geometric_mean(rows.ratio):.2f}x, "
            f"lowest {rows.ratio.min():.2f}x\n{table.to_string(float_format='{:.2f}'.format, na_rep='-')}"
        )
    return "\n\n".join(sections)
