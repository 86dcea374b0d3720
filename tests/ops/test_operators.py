"""The registered operators pass torch's opcheck and validate their arguments."""

import pytest
import torch

from gnnsparse.ops.trilinear import LEFT, OUT, RIGHT
from reference import create_edge_case_pattern
from small_network import NODE_COUNT, create_adjacency, create_operands


def create_contract_arguments(device, op_name="sum", output_index=OUT):
    pattern = create_edge_case_pattern(device, long_row_length=20).storage.pattern
    shapes = [(pattern.row_count, 3), (pattern.nnz,), (pattern.column_count, 3)]
    operands = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in shapes[:output_index] + shapes[output_index + 1 :]
    ]
    indices = [pattern.rowptr.clone(), pattern.col.clone()]
    return [
        op_name,
        "csr",
        indices,
        [pattern.row_count, pattern.column_count],
        output_index,
        torch.float32,
        *operands,
        None,
    ]


@pytest.mark.parametrize(("op_name", "output_index"), [("sum", OUT), ("mean", LEFT), ("sum", RIGHT), ("max", OUT)])
def test_contract_operator_passes_opcheck(device, op_name, output_index):
    outcomes = torch.library.opcheck(
        torch.ops.gnnsparse.contract, create_contract_arguments(device, op_name, output_index)
    )
    assert set(outcomes.values()) == {"SUCCESS"}


def test_other_operators_pass_opcheck(device):
    operators, (index, value, _) = torch.ops.gnnsparse, create_operands(device)
    looped, pattern = ("source_to_target+loops", [index], [NODE_COUNT] * 2), create_adjacency(index).storage.pattern
    square = (
        "sparse",
        "csr csr",
        [pattern.rowptr, pattern.col] * 2,
        [NODE_COUNT] * 4,
        OUT,
        value.dtype,
        value,
        value,
        None,
    )
    for operator, arguments in [
        (operators.contract, square),
        (operators.edge_order, ("source_to_target", *looped[1:])),
        (operators.loop_sources, looped),
        (operators.gcn_weights, (*looped, 2.0, torch.float32)),
        (operators.isolated, (value.detach(),)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("position", "corrupt"),
    [
        (2, lambda indices: [indices[0], indices[1] + 100]),
        (2, lambda indices: [indices[0], indices[1].flip(0)]),
        (3, lambda sizes: [sizes[0] + 1, sizes[1]]),
        (6, lambda value: value[1:]),
        (6, lambda value: value.double()),
        (7, lambda x: x[1:]),
        (8, lambda _: torch.ones(2)),
    ],
)
def test_contract_operator_rejects_corrupt_arguments(device, position, corrupt):
    arguments = create_contract_arguments(device)
    arguments[position] = corrupt(arguments[position])
    with pytest.raises(ValueError, match=r"holds the index|sorted|rowptr must|cannot take the operands"):
        torch.ops.gnnsparse.contract(*arguments)
