"""Programs exported by released versions, with torch 2.11. The files are never regenerated."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gnnsparse  # noqa: F401  (registers the operators)

DIRECTORY = Path(__file__).with_name("export-1")


@pytest.mark.parametrize("name", ["layers", "products"])
def test_program_reproduces_output_and_gradient(name):
    expected = torch.load(DIRECTORY / "expected.pt", weights_only=True)[name]
    program = torch.export.load(DIRECTORY / f"{name}.pt2").module()
    x = expected["inputs"][0 if name == "layers" else 1].requires_grad_()

    output = program(*expected["inputs"])

    assert_close(output, expected["output"])
    assert_close(torch.autograd.grad(output.sum(), x)[0], expected["x_grad"])


@pytest.mark.parametrize("schema", (DIRECTORY / "schemas.txt").read_text().splitlines(), ids=lambda s: s.split("(")[0])
def test_operator_schema_is_unchanged(schema):
    operator = getattr(torch.ops.gnnsparse, schema.removeprefix("gnnsparse::").split("(")[0])

    assert str(operator.default._schema) == schema
