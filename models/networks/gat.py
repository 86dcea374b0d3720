"""The graph attention networks of Veličković and others (2018) and of Brody, Alon and Yahav (2022)."""

from collections.abc import Callable
from typing import Any

from torch import nn

from gnnsparse.models.networks.stack import ConvStack
from gnnsparse.nn import GATConv, GATv2Conv


class GAT(ConvStack):
    """A `ConvStack` of `GATConv`, with ReLU instead of the paper's ELU. Edge weights are an edge feature.

    Args:
        in_channels: The width of the input features.
        out_channels: The width of the output.
        heads: The number of heads that a hidden layer concatenates to the width `hidden`. An output layer has one.
        attention_dropout: The dropout probability of the attention weights.
        **options: The arguments of `ConvStack`.
    """

    conv: Callable[..., nn.Module] = GATConv
    is_capturable = True

    def __init__(
        self, in_channels: int, out_channels: int, *, heads: int = 4, attention_dropout: float = 0.0, **options: Any
    ) -> None:
        self.heads, self.attention_dropout = heads, attention_dropout
        super().__init__(in_channels, out_channels, **options)

    def build_conv(self, in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
        if self.heads < 1 or self.hidden % self.heads:
            raise ValueError(f"hidden must be a multiple of heads, got {self.hidden} and {self.heads}")
        heads, edge_dim = self.heads if is_hidden else 1, 1 if self.weighted else None
        return self.conv(in_channels, out_channels // heads, heads, dropout=self.attention_dropout, edge_dim=edge_dim)


class GATv2(GAT):
    """`GAT` with `GATv2Conv`."""

    conv = GATv2Conv
    is_capturable = True
