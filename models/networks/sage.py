"""GraphSAGE (Hamilton, Ying and Leskovec, 2017)."""

from gnnsparse.models.networks.stack import ConvStack
from gnnsparse.nn import SAGEConv


class SAGE(ConvStack):
    """A `ConvStack` of `SAGEConv` with the mean, which is weighted by the edge weights if `weighted` is true."""

    conv = SAGEConv
    is_capturable = True
