"""The graph convolutional network of Kipf and Welling (2017)."""

from gnnsparse.models.networks.stack import ConvStack
from gnnsparse.nn import GCNConv


class GCN(ConvStack):
    """A `ConvStack` of `GCNConv`, which normalises the edge weights if the adjacency has any."""

    conv = GCNConv
    is_capturable = True
