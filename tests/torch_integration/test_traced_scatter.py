"""gnnsparse.scatter under torch.compile and torch.export."""

import io

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import scatter
from gnnsparse._torch_compat import is_exporting
from scatter_calls import DYNAMIC_SHAPES, IndexCalls, PointerCalls, create_scatter_operands


def compute_results_and_gradients(function, operands):
    src, index, indptr, group_values = operands
    leaves = src.clone().requires_grad_(), group_values.clone().requires_grad_()
    results = function(leaves[0], index, indptr, leaves[1])
    outputs = [result[0] if isinstance(result, tuple) else result for result in results.values()]
    loss = sum(output.sin().sum() for output in outputs)
    return results, torch.autograd.grad(loss, leaves)


def assert_same_results(function, module, operands):
    assert_close(compute_results_and_gradients(function, operands), compute_results_and_gradients(module, operands))


@pytest.mark.parametrize("module", [IndexCalls(), PointerCalls()], ids=["index", "pointers"])
def test_functions_compile_to_one_graph(device, module):
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert_same_results(compiled, module, create_scatter_operands(12, 5, device))


@pytest.mark.parametrize("module", [IndexCalls(), PointerCalls()], ids=["index", "pointers"])
def test_exported_functions_accept_other_sizes(device, module):
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(module, create_scatter_operands(12, 5, device), dynamic_shapes=DYNAMIC_SHAPES), file
    )
    assert_same_results(torch.export.load(file).module(), module, create_scatter_operands(21, 8, device))


def test_tensor_as_size_compiles_with_a_graph_break(device):
    def sum_groups(src, index):
        return scatter.scatter(src, index, 0, dim_size=index.max() + 1)

    src, index, _, _ = create_scatter_operands(12, 5, device)
    assert_close(torch.compile(sum_groups, backend="eager")(src, index), sum_groups(src, index))


def test_compilation_is_not_taken_for_export():
    assert torch.compile(lambda x: x + is_exporting(), fullgraph=True, backend="eager")(torch.zeros(())) == 0


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, src, index):
        return self.function(src, index)


@pytest.mark.parametrize(
    ("function", "invalid", "error", "message"),
    [
        (lambda src, index: scatter.scatter(src, index, dim_size=3), [[0, 1, 3], [0, 1, 2]], IndexError, "got 3"),
        (scatter.gather_coo, [[0, 1, 2], [-1, 1, 2]], IndexError, "got -1"),
        (scatter.segment_csr, [[0, 2, 1], [0, 1, 2]], ValueError, "non-decreasing"),
        (scatter.segment_csr, [[0, 1, 4], [0, 1, 2]], IndexError, "between 0 and 3"),
    ],
)
def test_exported_program_rejects_invalid_indices(device, function, invalid, error, message):
    src, index = torch.ones(2, 3, device=device), torch.tensor([[0, 1, 2], [0, 1, 2]], device=device)
    program = torch.export.export(Call(function), (src, index)).module()
    with pytest.raises(error, match=message):
        program(src, torch.tensor(invalid, device=device))


@pytest.mark.parametrize("strict", [False, True])
def test_export_does_not_depend_on_the_strides_of_the_example_index(device, strict):
    src, index = torch.randn(2, 3, device=device), torch.tensor([[0, 1, 2], [2, 2, 0]], device=device)
    module = Call(lambda src, index: scatter.scatter(src, index, dim_size=3))
    program = torch.export.export(module, (src, index[0].expand(2, 3)), strict=strict).module()
    assert_close(program(src, index), module(src, index))
