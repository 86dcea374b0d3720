"""Compares each layer with its equation, on a random graph as a matrix or an edge_index. A case draws both."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from comparisons import create_tolerance_check
from gnnsparse import nn
from reference import REDUCTIONS, densify
from strategies import SIZES, draw_cpu_configuration, draw_normal, one_of, patterns, tensors

CHANNELS = one_of(1, 2, 5, 16, 33)


def compute_dense_gcn_norm(adj):
    dense = densify(adj)
    dense = dense + (dense.diagonal() == 0).diag()
    scale = dense.sum(1).rsqrt()
    return scale[:, None] * dense * scale


def draw_gcn(draw, in_channels):
    return nn.GCNConv(
        in_channels, draw(CHANNELS)
    ), lambda layer, x, adj: compute_dense_gcn_norm(adj) @ layer.lin(x) + layer.bias


def draw_sage(draw, in_channels):
    def equation(layer, x, adj):
        return layer.lin_l(reference.spmm(adj, None, x, layer.aggr)) + layer.lin_r(x)

    return nn.SAGEConv(in_channels, draw(CHANNELS), draw(one_of(*REDUCTIONS))), equation


def draw_gin(draw, in_channels):
    layer = nn.GINConv(torch.nn.Linear(in_channels, draw(CHANNELS)), draw(one_of(0.0, 0.5)), draw(st.booleans()))
    return layer, lambda layer, x, adj: layer.nn((1 + layer.eps) * x + densify(adj) @ x)


def draw_appnp(draw, in_channels):
    def equation(layer, x, adj):
        out = x
        for _ in range(layer.K):
            out = (1 - layer.alpha) * compute_dense_gcn_norm(adj) @ out + layer.alpha * x
        return out

    return nn.APPNP(draw(st.integers(0, 3)), draw(one_of(0.0, 0.25, 1.0))), equation


def draw_attention(draw, in_channels):
    def equation(layer, x, adj):
        if isinstance(layer, nn.GATConv):
            parts = [layer.lin, layer.lin], layer.att_src[0], layer.att_dst[0]
        else:
            parts = [layer.lin_l, layer.lin_r], layer.att[0], None
        features = [linear(x).unflatten(1, (layer.heads, -1)) for linear in parts[0]]
        out = reference.attention(adj.set_diag() if layer.add_self_loops else adj, *features, *parts[1:], 0.2)
        return (out.flatten(1) if layer.concat else out.mean(1)) + layer.bias

    layer_class, heads = draw(one_of(nn.GATConv, nn.GATv2Conv)), draw(st.integers(1, 3))
    return layer_class(
        in_channels, draw(CHANNELS), heads, draw(st.booleans()), add_self_loops=draw(st.booleans())
    ), equation


class Products(nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return x_i * x_j + x_j


def draw_message_passing(draw, in_channels):
    def equation(layer, x, adj):
        (rowptr, col, _), row = adj.csr(), adj.storage.row()
        edges = type(adj)(rowptr=rowptr, col=torch.arange(len(col)), sparse_sizes=(len(x), len(col)))
        return reference.spmm(edges, None, layer.message(x[row], x[col]), layer.aggr)

    return Products(draw(one_of(*REDUCTIONS))), equation


@pytest.mark.parametrize("case", [draw_gcn, draw_sage, draw_gin, draw_appnp, draw_attention, draw_message_passing])
@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_layer_output_and_gradients_match_its_equation(case, data):
    with draw_cpu_configuration(data) as draw:
        node_count, in_channels = draw(SIZES), draw(CHANNELS)
        adj, (layer, equation) = draw(patterns(node_count, node_count)), case(draw, in_channels)
        # In fp32, rounding could change a score's sign, and with it the activation's slope, or an argmax.
        dtype = (
            torch.float64
            if case in (draw_attention, draw_message_passing)
            else draw(one_of(torch.float32, torch.float64))
        )
        graph = draw(one_of(adj, torch.stack(adj.coo()[1::-1])[:, torch.randperm(adj.nnz())]))
        x, double_layer = draw(tensors((node_count, in_channels), dtype, draw_normal)), copy.deepcopy(layer).double()
        wide_x, results = x.detach().double().requires_grad_(), []
        weights = torch.randn(equation(double_layer, wide_x, adj).shape)
        for out, module, leaf in (
            (layer.to(dtype)(x, graph), layer, x),
            (equation(double_layer, wide_x, adj), double_layer, wide_x),
        ):
            grads = torch.autograd.grad(out, [leaf, *module.parameters()], weights.to(out.dtype))
            results.append(torch.cat([part.detach().flatten() for part in (out, *grads)]))
        create_tolerance_check(1000 + 40 * adj.nnz() * (dtype is torch.float64))(*results)
