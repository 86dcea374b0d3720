"""A stack of graph convolutions, which all built-in networks extend."""

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from gnnsparse import Block, SparseTensor
from gnnsparse.nn import get_target_rows, relu_dropout
from gnnsparse.nn.linear import make_linear

type Features = Tensor | SparseTensor
type Graph = Tensor | SparseTensor | Block


class BatchNorm(nn.BatchNorm1d):
    """`BatchNorm1d` that accepts a single row in training, as the last mini-batch of an epoch can have."""

    def forward(self, input: Tensor) -> Tensor:
        if input.size(0) == 1:  # one row has no variance, so the running statistics are used
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


NORMS: dict[str, Callable[[int], nn.Module]] = {"none": nn.Identity, "batch": BatchNorm, "layer": nn.LayerNorm}
SKIPS = ("none", "identity", "linear")
HEADS = ("conv", "linear")


class ConvStack(nn.Module):
    """Graph convolutions, each hidden one computing `dropout(relu(norm(conv(x) + skip(x))))`.

    Args:
        in_channels: The width of the input features.
        out_channels: The width of the output.
        hidden: The width between convolutions.
        layers: The number of convolutions.
        dropout: The dropout probability after each hidden convolution.
        input_dropout: The dropout probability of the input features.
        norm: "none", "batch" or "layer".
        skip: "none"; "linear" for a learned map; or "identity", which applies where both widths are `hidden`.
        head: The output layer: "conv" for the last convolution, or "linear" for an additional linear layer.
        weighted: Whether the adjacency has edge weights. It is passed on to a `conv` that has this parameter.
        conv: The layer class, called as `conv(in_channels, out_channels)`. A subclass can set it as an attribute.

    >>> import torch
    >>> from gnnsparse.nn import SAGEConv
    >>> network = ConvStack(8, 3, conv=SAGEConv, hidden=16, layers=2)
    >>> network(torch.ones(5, 8), SparseTensor.eye(5)).shape
    torch.Size([5, 3])
    """

    conv: Callable[..., nn.Module]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hidden: int,
        layers: int,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        norm: str = "none",
        skip: str = "none",
        head: str = "conv",
        weighted: bool = False,
        conv: Callable[..., nn.Module] | None = None,
    ) -> None:
        super().__init__()
        if layers < 1:
            raise ValueError(f"layers must be at least 1, got {layers}")
        for name, value, choices in (("norm", norm, NORMS), ("skip", skip, SKIPS), ("head", head, HEADS)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if conv is not None:
            self.conv = conv
        self.hidden, self.skip, self.weighted = hidden, skip, weighted
        self.dropout, self.input_dropout = dropout, input_dropout

        hidden_count = layers if head == "linear" else layers - 1
        shapes = list(pairwise([in_channels, *[hidden] * hidden_count, out_channels]))[:layers]
        self.convs = nn.ModuleList(self.build_conv(*shape, index < hidden_count) for index, shape in enumerate(shapes))
        self.skips = nn.ModuleList(make_linear(*shape, bias=False) for shape in shapes if skip == "linear")
        self.norms = nn.ModuleList(NORMS[norm](hidden) for _ in range(hidden_count))
        self.head = make_linear(hidden, out_channels, bias=True) if head == "linear" else None

    @property
    def hops(self) -> int:
        """The number of message passing steps, each of which is one call of `forward_hop`."""
        return len(self.convs)

    def build_conv(self, in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
        """Return one convolution. `is_hidden` is false for one that computes the network's output."""
        takes_weighted = "weighted" in inspect.signature(self.conv).parameters
        return self.conv(in_channels, out_channels, **({"weighted": self.weighted} if takes_weighted else {}))

    def forward(self, x: Features, adj: Graph | Sequence[Block]) -> Tensor:
        """Run the network.

        Args:
            x: `(nodes, in_channels)` features, dense or sparse.
            adj: The unnormalised graph, or a list with one `Block` for each hop.

        Returns:
            `(nodes, out_channels)`. With blocks, the rows are the targets of the last block.
        """
        out: Any = self.drop_inputs(x)
        for index, graph in zip(range(self.hops), adj if isinstance(adj, Sequence) else [adj] * self.hops, strict=True):
            out = self.forward_hop(index, out, graph)
        return out

    def forward_hop(self, index: int, x: Features, graph: Graph) -> Tensor:
        """Return the targets' rows after hop `index`. Layer-wise inference calls this for each block of rows."""
        out = self.convs[index](x, graph)
        return self.finish_layer(index, out, x if self.skip == "none" else get_target_rows(x, graph))

    def finish_layer(self, index: int, out: Tensor, x: Features) -> Tensor:
        """Apply the skip connection from `x`, the norm, the activation and the head to a convolution's `out`."""
        if self.skip == "linear":
            out = out + self.skips[index](x)
        elif self.skip == "identity" and 0 < index < len(self.norms):
            assert isinstance(x, Tensor)  # only the input features can be sparse
            out = out + x
        if index < len(self.norms):
            out = relu_dropout(self.norms[index](out), self.dropout, self.training)
        if self.head is not None and index == len(self.convs) - 1:
            out = self.head(out)
        return out

    def drop_inputs(self, x: Features) -> Features:
        if not self.training or self.input_dropout == 0:
            return x
        if isinstance(x, Tensor):
            return F.dropout(x, self.input_dropout)
        # Dropping a zero has no effect, so only the stored entries draw random numbers.
        value = x.storage.read_value()
        if value is None:
            value = next(self.parameters()).new_ones(x.nnz())
        return x.set_value(F.dropout(value, self.input_dropout), layout="coo")
