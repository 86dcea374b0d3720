"""The graph isomorphism network of Xu, Hu, Leskovec and Jegelka (2019)."""

from torch import nn

from gnnsparse.models.networks.stack import ConvStack
from gnnsparse.nn import GINConv
from gnnsparse.nn.linear import make_linear


class GIN(ConvStack):
    """A `ConvStack` of `GINConv` with `eps=0`. The sum is weighted by the edge weights if `weighted` is true.

    Each perceptron contains a LayerNorm. Without it, activations would grow by the node degree in every layer.
    """

    conv = GINConv
    is_capturable = True

    def build_conv(self, in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
        first = make_linear(in_channels, self.hidden, bias=True)
        second = make_linear(self.hidden, out_channels, bias=True)
        return self.conv(nn.Sequential(first, nn.LayerNorm(self.hidden), nn.ReLU(), second), weighted=self.weighted)
