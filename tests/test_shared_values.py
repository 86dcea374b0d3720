"""A matrix shares its values with the tensor that it was built from, whatever the order of its entries."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from gnnsparse import SparseModule, SparseTensor, indexed_values, value_mirror
from gnnsparse.nn import GATConv, GCNConv

# Value k of the source tensor belongs at (ROWS[k], COLUMNS[k]) for the sorted builder. Each builder returns a matrix
# with the same pattern, and the position in the source tensor of each of its values in CSR order.
ROWS, COLUMNS, SHUFFLE, CSC_POSITIONS = [0, 0, 1, 2], [1, 2, 0, 1], [2, 0, 3, 1], [1, 3, 0, 2]


def build_matrix(value, rows=ROWS, columns=COLUMNS, permutation=(0, 1, 2, 3)):
    row, col = tensor([rows, columns], device=value.device)[:, list(permutation)]
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=(3, 3))


def build_unsorted(value):
    return build_matrix(value, permutation=SHUFFLE)


def round_trip_pytree(matrix):
    return pytree.tree_unflatten(*pytree.tree_flatten(matrix)), matrix


UNSORTED_POSITIONS = [1, 3, 0, 2]
BUILDERS = {
    "sorted": (build_matrix, [0, 1, 2, 3]),
    "unsorted": (build_unsorted, UNSORTED_POSITIONS),
    "transposed": (lambda value: build_matrix(value, COLUMNS, ROWS, [2, 0, 3, 1]).t(), [1, 3, 0, 2]),
    "unsorted and transposed": (lambda value: build_matrix(value, COLUMNS, ROWS).t(), [0, 1, 2, 3]),
    "transposed twice": (lambda value: build_unsorted(value).t().t(), UNSORTED_POSITIONS),
    "csc": (lambda value: build_matrix(value).set_value(value, layout="csc"), CSC_POSITIONS),
    "to": (lambda value: build_unsorted(value).to(value.device, value.dtype), UNSORTED_POSITIONS),
    "row range": (lambda value: build_unsorted(value).sparse_resize((5, 3))[:3], UNSORTED_POSITIONS),
    "coalesced": (lambda value: build_unsorted(value).coalesce()[:], UNSORTED_POSITIONS),
    "pytree": (lambda value: round_trip_pytree(build_unsorted(value))[0], UNSORTED_POSITIONS),
    "own value": (lambda value: (adj := build_unsorted(value)).set_value(adj.storage.value()), UNSORTED_POSITIONS),
}

# A transpose shares only learned values.
FIXED_BUILDERS = [name for name in BUILDERS if "transposed" not in name]


class Case:
    def __init__(self, builder_name, device, is_learned):
        build, self.positions = BUILDERS[builder_name]
        weight = tensor([-1.0, 2.0, -3.0, 4.0], device=device)
        self.weight = nn.Parameter(weight) if is_learned else weight
        self.adj, self.x = build(self.weight), tensor([1.0, 10.0, 100.0], device=device)

    def multiply_dense(self, weight):
        index = tuple(tensor([ROWS, COLUMNS], device=weight.device))
        return weight.new_zeros(3, 3).index_put(index, weight[self.positions]) @ self.x

    def assert_weight(self, expected):
        """Checks the product first, and then that the source tensor has received the write."""
        expected = tensor(expected, dtype=self.x.dtype, device=self.x.device)
        assert_close(self.adj @ self.x, self.multiply_dense(expected))
        assert_close(self.weight.detach(), expected)
        assert_close(self.adj.storage.value().detach(), expected[self.positions])


@pytest.fixture(params=[False, True], ids=["fixed", "learned"])
def is_learned(request):
    return request.param


@pytest.fixture(params=[(name, False) for name in FIXED_BUILDERS] + [(name, True) for name in BUILDERS], ids=str)
def case(request, device):
    builder_name, is_learned = request.param
    return Case(builder_name, device, is_learned)


@pytest.fixture(params=BUILDERS)
def learned_case(request, device):
    return Case(request.param, device, is_learned=True)


def test_write_to_source_tensor_changes_matrix(case):
    case.assert_weight([-1, 2, -3, 4])
    with torch.no_grad():
        case.weight.mul_(10)
    case.assert_weight([-10, 20, -30, 40])
    case.weight.data.neg_()
    case.assert_weight([10, -20, 30, -40])
    case.weight.data = case.weight.data / 10
    case.assert_weight([1, -2, 3, -4])


def test_write_to_returned_values_changes_matrix_and_source_tensor(case):
    case.adj.storage.value().data.clamp_(min=0)
    case.assert_weight([0, 2, 0, 4])
    with torch.no_grad():
        case.adj.coo()[2].add_(1)
        case.adj.csr()[2][:] *= 2
    case.assert_weight([2, 6, 2, 10])
    value = case.adj.storage.value()
    value.data = value.data / 2
    case.assert_weight([1, 3, 1, 5])
    with torch.no_grad():
        case.adj.mul_(3)
    assert_close(value.detach(), case.weight.detach()[case.positions])
    case.assert_weight([3, 9, 3, 15])


def test_write_through_retained_alias_changes_matrix(case):
    alias = case.adj.storage.value().detach()
    alias = alias.numpy() if alias.is_cpu else alias[:]
    for factor in (2, 4, 8):
        alias *= 2
        case.assert_weight([-factor, 2 * factor, -3 * factor, 4 * factor])


@pytest.mark.parametrize("fetch_first", [True, False])
def test_returned_values_receive_gradient(learned_case, fetch_first):
    adj, x = learned_case.adj, learned_case.x
    for multiply in (lambda: adj @ x, lambda: x @ adj.t(), lambda: adj[[0, 1, 2]] @ x, lambda: adj.double() @ x):
        value = adj.storage.value() if fetch_first else None
        out = multiply().sum()
        assert torch.autograd.grad(out, value if fetch_first else adj.coo()[2])[0].tolist() == [10, 100, 1, 10]
    adj.storage.value().retain_grad()
    (adj @ x).sum().backward()
    assert adj.storage.value().grad.tolist() == learned_case.weight.grad[learned_case.positions].tolist()
    assert adj.storage.value().grad.tolist() == [10, 100, 1, 10]


@pytest.mark.parametrize("keeps_value", [False, True], ids=["fetched each step", "fetched once"])
@pytest.mark.parametrize("writes_before_step", [False, True])
def test_projected_gradient_descent_matches_dense(learned_case, keeps_value, writes_before_step):
    case, expected = learned_case, nn.Parameter(learned_case.weight.detach().clone())
    value = case.adj.storage.value()

    def train(parameter, multiply, get_value):
        optimizer = torch.optim.SGD([parameter], lr=1e-4, momentum=0.5)
        for _ in range(4):
            optimizer.zero_grad()
            (multiply() + 50).square().sum().div(4).backward()
            if writes_before_step:
                get_value().data.mul_(0.9)
            optimizer.step()
            get_value().data.clamp_(min=0)

    train(case.weight, lambda: case.adj @ case.x, lambda: value if keeps_value else case.adj.storage.value())
    train(expected, lambda: case.multiply_dense(expected), lambda: expected)

    case.assert_weight(expected.tolist())


@pytest.mark.parametrize("builder_name", FIXED_BUILDERS)
@pytest.mark.parametrize("select", [lambda adj: adj, lambda adj: adj.storage.value()], ids=["matrix", "value"])
def test_requires_grad_makes_returned_values_a_trainable_leaf(device, builder_name, select):
    case = Case(builder_name, device, is_learned=False)
    select(case.adj).requires_grad_()
    assert case.adj.requires_grad() and case.adj.t().requires_grad()
    optimizer = torch.optim.SGD([case.adj.storage.value()], lr=1)
    for multiply in (lambda: case.adj @ case.x, lambda: case.x @ case.adj.optimize().t()):
        optimizer.zero_grad()
        multiply().sum().backward()
        optimizer.step()

    expected = tensor([-1.0, 2.0, -3.0, 4.0])
    expected[case.positions] -= 2 * tensor([10, 100, 1, 10])
    case.assert_weight(expected.tolist())
    assert pickle.loads(pickle.dumps(case.adj)).requires_grad()
    assert not case.adj.requires_grad_(False).requires_grad()


def test_second_order_and_forward_mode_gradients(device):
    weight, x = torch.rand(2, 4, dtype=torch.float64, device=device)

    def multiply(weight):
        adj = build_unsorted(weight).t()
        return (adj @ x[:3]).square() + adj.storage.value()[:3]

    assert torch.autograd.gradcheck(multiply, weight.clone().requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(multiply, weight.clone().requires_grad_())


def test_update_between_forward_and_backward_is_detected(learned_case):
    out = learned_case.adj @ learned_case.x.requires_grad_()
    with torch.no_grad():
        learned_case.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("build", [build_matrix, build_unsorted])
def test_transpose_of_fixed_values_is_independent(device, build):
    weight = torch.ones(4, device=device)
    transposed = build(weight).t().mul_(2)
    weight.mul_(10)
    transposed.storage.value().add_(1)
    assert (weight.tolist(), transposed.sum().item()) == ([10] * 4, 12)


@pytest.mark.parametrize("build", [build_matrix, build_unsorted])
def test_learned_matrix_and_transpose_share_writes(device, build):
    adj = build(torch.ones(4, device=device, requires_grad=True))
    transposed, detached, x = adj.t(), adj.detach(), torch.ones(3, device=device)
    transposed.storage.value().data[0] = 5
    assert (adj @ x).tolist() == (detached @ x).tolist() == [2, 5, 1]
    adj.storage.value().data[0] = 3
    assert (transposed @ x).tolist() == [5, 4, 1]
    transposed.storage.value().data.zero_()
    del transposed
    assert adj.sum() == 0


def test_row_range_shares_only_its_values(device):
    weight = tensor([1.0, 2.0, 3.0, 4.0], device=device)
    last_rows = build_unsorted(weight)[1:]
    last_rows.mul_(10)
    assert weight.tolist() == [10, 2, 30, 4]
    weight.add_(1)
    assert pickle.loads(pickle.dumps(last_rows)).to_dense().tolist() == [[11, 0, 0], [0, 31, 0]]
    assert (last_rows.numel(), "value=[11, 31]" in repr(last_rows)) == (2, True)


def test_results_do_not_share_values(case):
    adj = case.adj
    results = [adj.clone(), adj.double(), adj[[0, 1, 2]], adj * 1, *([] if adj.requires_grad() else [adj.optimize()])]
    with torch.no_grad():
        for result in results:
            result.mul_(0)
    case.assert_weight([-1, 2, -3, 4])


@pytest.mark.parametrize("build", [build_matrix, build_unsorted, BUILDERS["csc"][0]])
def test_deep_copy_shares_copied_source_tensor(device, build, is_learned):
    weight = torch.ones(4, device=device, requires_grad=is_learned)
    adj = build(weight)
    adj.storage.value().data.mul_(2)
    adj_copy, weight_copy = copy.deepcopy((adj, weight))
    weight_copy.data.mul_(10)
    assert (adj.sum().item(), adj_copy.sum().item()) == (8, 80)


def test_pytree_leaves_of_fixed_values_do_not_depend_on_order(device):
    weight = torch.ones(4, device=device)
    assert pytree.tree_structure(build_unsorted(weight)) == pytree.tree_structure(build_matrix(weight))


def test_module_forwards_writes_to_its_parameter(device):
    module = SparseModule(build_unsorted(nn.Parameter(tensor([-1.0, 2.0, -3.0, 4.0], device=device))))
    module().storage.value().data.clamp_(min=0)
    assert module.state_dict()["value"].tolist() == [0, 2, 0, 4]
    module().storage.value().data.add_(1)
    assert copy.deepcopy(module)().sum() == module.double()().sum() == 10
    assert torch.autograd.grad(module().sum(), module().storage.value())[0].tolist() == [1] * 4


def test_module_compiles_after_eager_write(device):
    torch.compiler.reset()
    module = SparseModule(build_unsorted(nn.Parameter(tensor([-1.0, 2.0, -3.0, 4.0], device=device))))
    compiled = torch.compile(lambda x: module().matmul(x).sum(), fullgraph=True, backend="aot_eager")
    optimizer, x = torch.optim.SGD(module.parameters(), lr=1), torch.ones(3, device=device)
    totals = []
    for _ in range(3):
        optimizer.zero_grad()
        totals.append(compiled(x))
        totals[-1].backward()
        optimizer.step()
        module().storage.value().data.clamp_(min=0)
    assert [total.item() for total in totals] == [2, 4, 2]


def test_parameter_made_from_returned_values_trains(device):
    adj = build_unsorted(tensor([1.0, 2.0, 3.0, 4.0], device=device))
    parameter = nn.Parameter(adj.storage.value())
    learned, optimizer = adj.set_value(parameter), torch.optim.SGD([parameter], lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        learned.sum().backward()
        optimizer.step()
        assert adj == learned
    assert parameter.tolist() == [0, 2, -1, 1]


def test_multidimensional_values_are_shared(device):
    weight = torch.arange(8.0, device=device).view(2, 4).t().requires_grad_()
    adj = build_unsorted(weight)
    adj.storage.value().data[0, 1] = -1
    assert adj[:1].to_dense()[0, 1].tolist() == weight[1].tolist() == [1, -1]
    assert torch.autograd.grad(adj[:, :, 1:].sum(), adj.storage.value())[0].tolist() == [[0, 1]] * 4


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_gradient_to_source_tensor(learned_case, use_reentrant):
    case = learned_case
    for step in (1, 2):
        checkpoint(case.adj.matmul, case.x.requires_grad_(), use_reentrant=use_reentrant).sum().backward()
        assert case.weight.grad[case.positions].tolist() == [10 * step, 100 * step, step, 10 * step]


def test_threads_share_a_reordered_matrix(is_learned):
    case = Case("unsorted and transposed" if is_learned else "unsorted", "cpu", is_learned)
    case.adj.storage.value().data.mul_(2)

    def multiply(_):
        return (case.adj @ case.x).tolist(), case.adj.storage.value().tolist()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(multiply, range(400)))
    expected = [([380, -6, 80], [-2, 4, -6, 8])] if is_learned else [([840, -2, -60], [4, 8, -2, -6])]
    assert results == expected * 400


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_takes_sorted_and_reordered_values(device, strict):
    class Product(nn.Module):
        def forward(self, adj, x):
            return adj.matmul(x)

    cases = [Case(name, device, is_learned=False) for name in ("unsorted", "sorted", "csc")]
    program = torch.export.export(Product(), (cases[0].adj, cases[0].x), strict=strict).module()
    for case in cases:
        case.weight.mul_(2)
        assert_close(program(case.adj, case.x), case.multiply_dense(case.weight))


def test_source_tensor_may_change_dtype(device):
    module = nn.Linear(1, 4).to(device)
    adj = build_unsorted(module.bias)
    adj.storage.value().data.fill_(2)
    module.double()
    assert (adj.storage.value().dtype, adj.storage.value().tolist()) == (torch.float64, [2] * 4)
    adj.sum().backward()
    assert module.bias.grad.tolist() == [1] * 4


def test_writes_in_unknown_order_raise(device):
    weight = torch.ones(4, device=device)
    adj = build_unsorted(weight)
    adj.storage.value().mul_(2)
    weight.add_(10)
    with pytest.raises(RuntimeError, match="order of the two writes is unknown"):
        adj.sum()
    assert adj.sum() == 44


def test_nan_is_not_mistaken_for_a_write(device):
    weight = torch.full((4,), torch.nan, device=device)
    adj = build_unsorted(weight)
    value = adj.storage.value()
    weight.fill_(1)
    assert adj.sum() == value.sum() == 4


def test_matrix_first_used_in_inference_mode_trains(case):
    with torch.inference_mode():
        case.adj @ case.x
        case.adj.storage.value()
    case.adj.storage.value().data.mul_(2)
    assert torch.autograd.grad((case.adj @ case.x.requires_grad_()).sum(), case.x)[0].abs().sum() > 0
    case.assert_weight([-2, 4, -6, 8])


def test_inference_tensor_receives_writes(device):
    with torch.inference_mode():
        weight = torch.ones(4, device=device)
        adj = build_unsorted(weight)
        adj.storage.value().mul_(2)
    assert adj.sum() == weight.sum() == 8


def test_compiled_product_sees_writes_and_gives_gradient(device, is_learned):
    torch.compiler.reset()
    case = Case("unsorted and transposed" if is_learned else "unsorted", device, is_learned)
    compiled = torch.compile(lambda adj, x: adj.matmul(x), fullgraph=True, backend="aot_eager")
    case.weight.data.mul_(2)
    assert_close(compiled(case.adj, case.x), case.multiply_dense(case.weight))
    value, expected = case.adj.storage.value(), case.multiply_dense(case.weight.detach().clamp(min=0))
    value.data.clamp_(min=0)
    out = compiled(case.adj, case.x)
    assert_close(out, expected)
    if is_learned:
        assert [grad.tolist() for grad in torch.autograd.grad(out.sum(), (value, case.weight))] == [
            [10, 100, 1, 10]
        ] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_large_values_are_gathered_again_only_after_a_change(dtype):
    count = indexed_values.MIN_CACHED_BYTES + 1
    weight = torch.ones(count, dtype=dtype)
    weight[5] = torch.nan
    storage = SparseTensor(row=torch.arange(count).flip(0), col=torch.arange(count), value=weight).storage
    storage.weights()
    assert storage.weights() is storage.weights()
    for position in (0, count - 1):
        weight.data[position] = 3
        assert storage.weights()[-1 - position] == 3
    storage.matrix()[1].zero_()
    storage.value()[1] = 7
    assert storage.weights()[:3].tolist() == [3, 7, 1] and weight[-2] == 7


def test_write_detection_ends_with_the_last_reference(device):
    weight, x = torch.ones(4, device=device), torch.ones(3, 2, device=device)
    adj = build_unsorted(weight)
    value = adj.storage.value()
    adj @ x
    assert weight.data_ptr() in value_mirror.exposed_mirrors
    del value
    adj @ x
    assert weight.data_ptr() not in value_mirror.exposed_mirrors


def test_layers_do_not_start_write_detection(device):
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(3, 2, device=device)
    adj = build_unsorted(weight)
    GCNConv(2, 2).to(device)(x, adj) + GATConv(2, 2, edge_dim=1).to(device)(x, adj)
    assert weight.data_ptr() not in value_mirror.exposed_mirrors


def test_values_are_freed_without_garbage_collection():
    gc.disable()
    try:
        weight = torch.ones(4, requires_grad=True)
        adj = build_unsorted(weight)
        first = weakref.ref(adj.storage.value())
        for _ in range(2 * indexed_values.MAX_DEPTH):
            adj = adj.t()
            adj.storage.value().sum().backward()
        assert first() is None
        source = weakref.ref(weight)
        del adj, weight
        assert source() is None
    finally:
        gc.enable()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("builder_name", "is_learned"), [("unsorted", False), ("unsorted", True), ("unsorted and transposed", True)]
)
@pytest.mark.parametrize("writes_value", [False, True])
def test_cuda_graph_reads_current_values(builder_name, writes_value, is_learned):
    case, stream = Case(builder_name, "cuda", is_learned), torch.cuda.Stream()
    value = case.adj.storage.value().detach() if writes_value else None

    def run_step():
        out = case.adj @ case.x
        return out.detach(), torch.autograd.grad(out.sum(), case.weight)[0] if is_learned else None

    run_step()  # on the default stream, whose autograd nodes the capture must not use
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(4):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, grad = run_step()
    expected = case.weight.detach().clone()
    for target in (case.weight.data, value if writes_value else case.weight.data, case.weight.data):
        target.mul_(2)
        graph.replay()
        assert_close(out, case.multiply_dense(expected.mul_(2)))
    assert not is_learned or grad[case.positions].tolist() == [10, 100, 1, 10]
