import pytest
import torch


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
