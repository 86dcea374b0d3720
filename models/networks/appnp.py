"""The APPNP network of Gasteiger, Bojchevski and Günnemann (2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gnnsparse import Block
from gnnsparse.models.networks.stack import ConvStack, Features, Graph
from gnnsparse.nn import APPNP, get_target_rows
from gnnsparse.nn.features import prepare_features
from gnnsparse.nn.linear import make_linear


class APPNPNetwork(ConvStack):
    """A perceptron of `layers` layers, followed by personalised PageRank, which normalises any edge weights.

    Args:
        in_channels: The width of the input features.
        out_channels: The width of the output.
        hops: The number of propagation steps.
        teleport: The weight of the perceptron's output in each step.
        **options: The arguments of `ConvStack`.
    """

    is_capturable = True

    def __init__(
        self, in_channels: int, out_channels: int, *, hops: int = 10, teleport: float = 0.1, **options: Any
    ) -> None:
        super().__init__(in_channels, out_channels, **options)
        if hops < 1:
            raise ValueError(f"hops must be at least 1, got {hops}")
        self.propagation = APPNP(hops, teleport)

    @property
    def hops(self) -> int:
        return self.propagation.K

    def build_conv(self, in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
        return make_linear(in_channels, out_channels, bias=True, glorot=True)

    def forward(self, x: Features, adj: Graph | Sequence[Block]) -> Tensor:
        return self.propagation(self._apply_perceptron(self.drop_inputs(x)), adj)

    def forward_hop(self, index: int, x: Any, graph: Any) -> Tensor:
        """Between two hops, a node's row is its current output concatenated with the perceptron's."""
        current, initial = [self._apply_perceptron(x)] * 2 if index == 0 else x.chunk(2, dim=1)
        initial = get_target_rows(initial, graph)
        out = self.propagation.step(current, initial, graph)
        return out if index == self.hops - 1 else torch.cat([out, initial], dim=1)

    def _apply_perceptron(self, x: Any) -> Tensor:
        for index, linear in enumerate(self.convs):
            x = prepare_features(x, -2)
            x = self.finish_layer(index, linear(x), x)
        return x
