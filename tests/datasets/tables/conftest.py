import numpy as np
import pandas as pd
import pytest

from example_tables import EDGES, NODES_CSV
from gnnsparse.datasets.tables import Tables, load_tables


@pytest.fixture
def load(tmp_path):
    """Write the given contents to files, and load them."""

    def write(name, content):
        if isinstance(content, np.ndarray):
            np.save(tmp_path / name, content)
        else:
            text = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    def load(nodes=NODES_CSV, edges=EDGES, features=None, encoding=None, resume=False, label=("kind",), **options):
        if features is not None:
            is_json = isinstance(features, str) and features[0] in "{["
            name = "f.npy" if isinstance(features, np.ndarray) else "f.json" if is_json else "f.csv"
            features = write(name, features)
        tables = Tables(write("edges.csv", edges), write("nodes.csv", nodes), label, features=features, **options)
        return load_tables(tables, encoding, resume=resume)

    return load
