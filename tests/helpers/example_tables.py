"""A node table and an edge list that the tests of load_tables vary."""

import numpy as np
import pandas as pd

NODE_COUNT = 20
NODES = pd.DataFrame(
    {
        "id": 10**12 + 7 * np.arange(NODE_COUNT),
        "age": 20 + np.arange(NODE_COUNT) ** 2,
        "income": 1000.25 * np.arange(NODE_COUNT),
        "city": (["Köln, Rhein"] * 2 + ['The "Hub"\n# not a comment'] * 2) * (NODE_COUNT // 4),
        "kind": ["cat", "dog"] * (NODE_COUNT // 2),
    }
)
IDS = NODES["id"].tolist()
NODES_CSV = NODES.to_csv(index=False)
# Ids that count from 0, listed in reverse.
CONSECUTIVE = {"nodes": NODES.assign(id=range(NODE_COUNT))[["id", "kind"]][::-1], "edges": "0,1\n"}


def format_edges(header, *rows):
    """Each row is the source's index in IDS, the target's index, and further cells."""
    lines = [",".join(map(str, (IDS[source], IDS[target], *cells))) for source, target, *cells in rows]
    return "".join(f"{line}\n" for line in (header, *lines) if line)


EDGES = format_edges("from,to", (0, 1), (0, 1), (2, 2), (5, 3))


def get_content(dataset):
    data = dataset.data
    tensors = (data.adj.to_dense(), data.x.to_dense(), data.y, *data.split)
    return dataset.ids.tolist(), dataset.classes, [tensor.tolist() for tensor in tensors]


def replace_cell(column, row, value):
    nodes = NODES.astype(object)
    nodes.loc[row, column] = value
    return nodes
