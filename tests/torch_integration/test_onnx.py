"""torch.onnx.export gives standard operators with dynamic sizes, which onnxruntime runs on another graph."""

import pytest
import torch
from torch.testing import assert_close

from gnnsparse import SparseTensor, nn, scatter, sddmm
from gnnsparse.models.networks import NETWORKS
from scatter_calls import DYNAMIC_SHAPES, IndexCalls, PointerCalls, create_scatter_operands

onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime, which has no wheels for Python 3.15")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

NODES, EDGES = torch.export.Dim("nodes"), torch.export.Dim("edges")
GRAPH_SHAPES = ({0: NODES}, {1: EDGES}, {0: EDGES})


def create_graph(node_count, edge_count):
    """``(x, edge_index, weight)``: unsorted, with duplicate edges and self-loops, and an isolated last node."""
    edge_index = torch.randint(node_count - 1, (2, edge_count))
    edge_index[:, :4] = torch.tensor([[1, 2, 1, 2], [1, 0, 1, 0]])[:, :edge_count]
    return torch.randn(node_count, 4), edge_index, torch.rand(edge_count)


def export_session(module, arguments, dynamic_shapes=None):
    """Returns a function of the module's arguments that runs the exported model in onnxruntime."""
    model = torch.onnx.export(module.eval(), arguments, dynamic_shapes=dynamic_shapes, verbose=False).model_proto
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def run_session(*tensors):
        inputs = {argument.name: tensor.numpy() for argument, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, inputs)]

    return run_session


class Networks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.networks = torch.nn.ModuleList(
            NETWORKS[name](4, 3, hidden=4, layers=1) for name in ("gcn", "sage", "gin", "gat")
        )

    def forward(self, x, edge_index, weight):
        return [network(x, edge_index) for network in self.networks]


class WeightedLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn = nn.GCNConv(4, 3, improved=True)
        self.gat = nn.GATv2Conv(4, 3, heads=2, concat=False, edge_dim=1, flow="target_to_source")

    def forward(self, x, edge_index, weight):
        pooled = nn.global_mean_pool(x, torch.arange(x.size(0)) // 3)
        return [self.gcn(x, edge_index, weight), self.gat(x, edge_index, weight), pooled]


@pytest.mark.parametrize("module_class", [Networks, WeightedLayers])
def test_model_matches_eager_mode_on_other_graphs_and_rejects_invalid_indices(module_class):
    module = module_class()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    run_session = export_session(module, create_graph(9, 20), GRAPH_SHAPES)

    for graph in (create_graph(31, 150), create_graph(5, 1), create_graph(3, 0)):
        assert_close(run_session(*graph), module(*graph), rtol=1e-4, atol=1e-4)
    for side, invalid in [(0, -1), (1, -1), (0, 9), (1, 9)]:
        x, edge_index, weight = create_graph(9, 20)
        edge_index[side, 5] = invalid
        with pytest.raises(Exception, match=r"out of data bounds|[Oo]ut of range"):
            run_session(x, edge_index, weight)


@pytest.mark.parametrize("module", [IndexCalls(), PointerCalls()], ids=["index", "pointers"])
def test_scatter_functions_match_eager_mode_at_other_sizes(module):
    run_session = export_session(module, create_scatter_operands(12, 5), DYNAMIC_SHAPES)
    operands = create_scatter_operands(21, 8)
    results = [result if isinstance(result, tuple) else (result,) for result in module(*operands).values()]
    assert_close(run_session(*operands), [tensor for result in results for tensor in result])


def test_products_with_a_matrix_attribute_propagate_nan_and_infinity():
    class Products(torch.nn.Module):
        def __init__(self):
            super().__init__()
            _, edge_index, weight = create_graph(9, 20)
            self.adj = SparseTensor.from_edge_index(edge_index, weight, (9, 9))

        def forward(self, x):
            scores = sddmm(self.adj, x, x).storage.value()
            extrema = scatter.scatter_max(x, torch.arange(9) // 3, 0, dim_size=4)
            return [self.adj.matmul(x, "mean"), self.adj.matmul(x, "min"), x.t() @ self.adj, scores, *extrema]

    module, x = Products(), torch.randn(9, 4)
    run_session = export_session(module, (x,))
    x[1, 0], x[:3, 1] = torch.nan, -torch.inf
    assert_close(run_session(x), module(x), equal_nan=True)


def test_attention_dropout_is_rejected():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"call eval\(\)"):
        torch.onnx.export(nn.GATConv(4, 3, dropout=0.5), create_graph(9, 20)[:2], verbose=False)
