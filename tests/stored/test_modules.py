"""Whole layers pickled by released versions with ``torch.save``. The file is never regenerated."""

from pathlib import Path

import torch
from torch.testing import assert_close


def test_pickled_layers_reproduce_their_outputs():
    stored = torch.load(Path(__file__).with_name("module-1") / "layers.pt", weights_only=False)

    assert_close([layer(stored["x"], stored["edge_index"]) for layer in stored["layers"]], stored["outputs"])
