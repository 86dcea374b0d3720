from importlib.machinery import PathFinder

import pytest

from gnnsparse import dropin
from gnnsparse.dropin.patches import Patches


@pytest.fixture(autouse=True)
def skip_beside_real_packages():
    if PathFinder.find_spec("torch_sparse") or PathFinder.find_spec("torch_scatter"):
        pytest.skip("the real torch_sparse or torch_scatter is installed, and its operators cannot be unloaded")


@pytest.fixture
def installed():
    """``dropin.install()`` for one test."""
    with Patches() as patches:
        dropin.apply_patches(patches)
        yield
