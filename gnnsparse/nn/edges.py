"""The edges of one ``propagate`` call, and the arguments that a MessagePassing method may request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.kernels.tracing import is_traced
from gnnsparse.nn.graph import Graph, Size, get_pattern
from gnnsparse.scatter.scatter_index import ScatterIndex, gather, get_scatter_index
from gnnsparse.structure.build import check_edge_index
from gnnsparse.tensor import SparseTensor

# These arguments are derived from the graph, regardless of the caller's keywords.
_INDEX_ARGUMENTS = ("edge_index", "adj_t", "edge_index_i", "edge_index_j", "index", "ptr")
_SIZE_ARGUMENTS = ("size", "size_i", "size_j", "dim_size")
_GRAPH_ARGUMENTS = _INDEX_ARGUMENTS + _SIZE_ARGUMENTS
# These default to the values of a matrix.
_VALUE_ARGUMENTS = ("edge_weight", "edge_attr", "edge_type")


class Parameter(NamedTuple):
    """A parameter of a MessagePassing method."""

    name: str
    is_required: bool
    node_keyword: str | None  # "x" for x_i and x_j


Signature = Sequence[Parameter]


def describe_parameter(name: str, is_required: bool) -> Parameter:
    is_gathered = name.endswith(("_i", "_j")) and name not in _GRAPH_ARGUMENTS
    return Parameter(name, is_required, name[:-2] if is_gathered else None)


class Edges:
    """An edge has two sides, numbered like the rows of an edge_index. Messages go from side ``j`` to side ``i``."""

    def __init__(
        self,
        graph: Graph,
        size: Size,
        flow: str,
        node_dim: int,
        keywords: dict[str, Any],
        signatures: dict[str, Signature],
    ) -> None:
        if size is not None and (not isinstance(size, Sequence) or len(size) != 2):
            raise ValueError(f"size must be a pair of node counts; got {size!r}")
        self.block = graph if isinstance(graph, Block) else None
        self.graph = graph.adj if isinstance(graph, Block) else graph
        self.adj = self.graph if isinstance(self.graph, SparseTensor) else None
        self.node_dim, self.keywords, self._signatures = node_dim, keywords, signatures
        self.i, self.j = (1, 0) if flow == "source_to_target" else (0, 1)
        self.sizes: list[int | None] = [None, None] if size is None or self.block is not None else list(size)
        if isinstance(self.graph, SparseTensor):
            pattern, _ = get_pattern(self.graph, (self.sizes[1], self.sizes[0]), flow)
            self.sizes = [pattern.column_count, pattern.row_count]
        else:
            check_edge_index(self.graph)
        self._scatter_indices: list[ScatterIndex | None] = [None, None]
        self._arguments: dict[str, Any] = {}

    def is_requested(self, name: str, *methods: str) -> bool:
        """Whether one of ``methods`` has the parameter ``name``."""
        return any(parameter.name == name for method in methods for parameter in self._signatures[method])

    def infer_sizes(self, *methods: str) -> None:
        """Infer or validate the node counts, from every tensor that ``methods`` gather."""
        for method in methods:
            for name, _, keyword in self._signatures[method]:
                if keyword is None or keyword not in self.keywords:
                    continue
                value = self.keywords[keyword]
                if not isinstance(value, (tuple, list)):
                    self._infer_size(name, self.j if name[-1] == "j" else self.i, value)
                    continue
                if len(value) != 2:
                    raise ValueError(f"{keyword} must be a tensor or a pair of them; got {len(value)} items")
                self._infer_size(name, 0, value[0])
                self._infer_size(name, 1, value[1])

    def collect_arguments(self, method: str) -> dict[str, Any]:
        """Return the keyword arguments of ``method``. Each is computed once for all methods."""
        arguments, keywords = {}, self.keywords
        for name, is_required, keyword in self._signatures[method]:
            is_gathered = keyword is not None and keyword in keywords
            is_matrix_value = self.adj is not None and name in _VALUE_ARGUMENTS and keywords.get(name) is None
            if is_gathered or is_matrix_value or name in _GRAPH_ARGUMENTS:
                if name not in self._arguments:
                    self._arguments[name] = self._gather_argument(name) if is_gathered else self._derive_argument(name)
                arguments[name] = self._arguments[name]
            elif name in keywords:
                arguments[name] = keywords[name]
            elif is_required:
                raise TypeError(f"{method}() takes {name}, but was given no {keyword or name}=...")
        return arguments

    def exchange_sources(self, arguments: dict[str, Any]) -> None:
        """Give a block's source rows to those ``arguments`` that ``message`` reads with the suffix ``_j``."""
        for name, _, keyword in self._signatures["message"]:
            if keyword is None or keyword not in arguments or name[-1] != "j":
                continue
            value = arguments[keyword]
            if isinstance(value, (tuple, list)):
                arguments[keyword] = self._get_node_rows(value[0], self.j), self._get_node_rows(value[1], self.i)
            else:
                arguments[keyword] = self._get_node_rows(value, self.j)

    def get_scatter_index(self, side: int) -> ScatterIndex:
        """Return each edge's node on that side."""
        scatter_index = self._scatter_indices[side]
        if scatter_index is None:
            if isinstance(self.graph, SparseTensor) and not is_traced():
                pattern, size = self.graph.storage.pattern, self.graph.size(1 - side)
                scatter_index = pattern.get_cached(
                    ("scatter index", side), lambda: ScatterIndex(self._get_index(side), size)
                )
            else:
                scatter_index = get_scatter_index(f"edge_index[{side}]", self._get_index(side), self._get_size(side))
            self._scatter_indices[side] = scatter_index
        return scatter_index

    def _infer_size(self, parameter_name: str, side: int, x: Any) -> None:
        if isinstance(x, SparseTensor) or (isinstance(x, Tensor) and x.layout is not torch.strided):
            raise TypeError(f"{parameter_name} needs dense features; got a sparse matrix")
        if not isinstance(x, Tensor):
            return
        name, ndim = parameter_name[:-2], x.dim()
        if not -ndim <= self.node_dim < ndim:
            raise ValueError(f"{name} of shape {tuple(x.shape)} has no node_dim={self.node_dim}")
        if self.sizes[side] is None:
            self.sizes[side] = x.size(self.node_dim)
        elif self.block is None and self.sizes[side] != x.size(self.node_dim):  # A block validates its own inputs.
            raise ValueError(
                f"{name} must have {self.sizes[side]} nodes in dimension {self.node_dim}; got shape {tuple(x.shape)}"
            )

    def _get_size(self, side: int) -> int | None:
        return self.sizes[1 - side] if self.sizes[side] is None else self.sizes[side]

    def _get_index(self, side: int) -> Tensor:
        if not isinstance(self.graph, SparseTensor):
            return self.graph[side]
        storage = self.graph.storage
        if side == 0:
            return storage.col()
        return storage.pattern.row().long() if is_traced() else storage.row()

    def _get_node_rows(self, x: Any, side: int) -> Any:
        if self.block is None or not isinstance(x, Tensor):
            return x
        return self.block.gather_sources(x, self.node_dim) if side == self.j else self.block.targets(x, self.node_dim)

    def _gather_argument(self, name: str) -> Any:
        value, side = self.keywords[name[:-2]], self.j if name[-1] == "j" else self.i
        x = value[side] if isinstance(value, (tuple, list)) else value
        if not isinstance(x, Tensor):
            return x
        rows = x if self.block is None else self._get_node_rows(x, side)
        return gather(self.get_scatter_index(side), rows, self.node_dim)

    def _derive_argument(self, name: str) -> Any:
        adj, side = self.adj, self.j if name.endswith("_j") else self.i
        if name in _SIZE_ARGUMENTS:
            return self.sizes if name == "size" else self._get_size(side)
        if name in ("index", "edge_index_i", "edge_index_j"):
            return self._get_index(side)
        if name == "edge_index":
            return self.graph if adj is None else None
        if adj is None or name == "adj_t":
            return adj
        return adj.storage.rowptr() if name == "ptr" else adj.storage.matrix()[1]
