"""The base class of all layers, with the interface of PyG's."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gnnsparse.nn.block_forward import add_block_support
from gnnsparse.nn.edges import Edges, Signature, describe_parameter
from gnnsparse.nn.graph import Graph, Size, prepare_graph
from gnnsparse.nn.hooks import HookRegistry, define_register_method, run_with_hooks
from gnnsparse.nn.pyg_base import inherit_from_pyg
from gnnsparse.ops.spmm import REDUCTIONS
from gnnsparse.scatter.by_index import scatter_mul
from gnnsparse.scatter.reductions import reduce_groups
from gnnsparse.scatter.scatter_index import ScatterIndex, build_groups, get_scatter_index
from gnnsparse.structure.convert import validate_flow
from gnnsparse.tensor import SparseTensor

AGGREGATIONS = {**REDUCTIONS, "mul": "mul"}
# The number of leading arguments that each method receives by position.
_POSITIONAL_COUNTS = {
    "message": 0,
    "explain_message": 1,
    "aggregate": 1,
    "message_and_aggregate": 1,
    "update": 1,
    "edge_update": 0,
}
_INSPECTED_METHODS = frozenset(_POSITIONAL_COUNTS)
_INSPECTION_RESULTS = ("_inspected_methods", "_signatures")
# A fused path computes the result of these methods without calling them.
_FUSED_METHODS = _INSPECTED_METHODS - {"explain_message"} | {"propagate", "edge_updater"}


class MessagePassing(nn.Module):
    """Computes ``update(aggregate(message(...)))``, with sums in a fixed order in both passes.

    Each of those methods names the keywords of ``propagate`` that it needs. ``x_j`` is ``x`` at each edge's source
    and ``x_i`` at its target; ``x`` may be a pair for a bipartite graph. A subclass also accepts a ``Block``.

    Args:
        aggr: ``"sum"``, ``"mean"``, ``"min"``, ``"max"`` or ``"mul"``; a list of them, whose results are
            concatenated; or a module such as PyG's aggregations.
        flow: ``"source_to_target"`` or ``"target_to_source"``: the direction of messages along an ``edge_index``.
        node_dim: The node dimension of the features.

    Example:
        >>> class MaxDistance(MessagePassing):
        ...     def forward(self, x, edge_index):
        ...         return self.propagate(edge_index, x=x)
        ...     def message(self, x_i, x_j):
        ...         return (x_j - x_i).abs()
        >>> MaxDistance(aggr="max")(torch.tensor([[1.0], [2.0], [7.0]]), torch.tensor([[0, 2], [1, 1]])).tolist()
        [[0.0], [5.0], [0.0]]
    """

    _builtin_methods: ClassVar[tuple[Any, ...]] = ()

    def __init_subclass__(cls, has_fused_path: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.forward is not nn.Module.forward and (forward := add_block_support(cls.forward)) is not cls.forward:
            cls.forward = forward
        if has_fused_path:
            cls._builtin_methods = _get_fused_methods(cls)

    def __init__(
        self,
        aggr: str | Sequence[str] | nn.Module | None = "sum",
        *,
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        inherit_from_pyg(MessagePassing)
        super().__init__()
        self.flow, self.node_dim = validate_flow(flow), node_dim
        self.aggr_module = aggr if isinstance(aggr, nn.Module) else None
        self.aggr: Any = str(aggr) if isinstance(aggr, nn.Module) else aggr
        if aggr is not None and self.aggr_module is None:
            _parse_reductions(aggr)
        is_fusable = aggr is None or (isinstance(aggr, str) and aggr in REDUCTIONS)
        self.fuse = bool(self._builtin_methods) or (is_fusable and _find_definition(self, "message_and_aggregate") > 0)
        self._stage_hooks: HookRegistry = OrderedDict()
        # PyG's explainers set these four attributes.
        self.explain: bool | None = None
        self._edge_mask: Tensor | None = None
        self._loop_mask: Tensor | None = None
        self._apply_sigmoid = True
        self._inspect_methods()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _INSPECTION_RESULTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Layers pickled by version 0.1.0 lack some attributes, which take the constructor's defaults.
        MessagePassing.__init__(self, node_dim=getattr(self, "node_dim", -2))
        super().__setstate__({name: value for name, value in state.items() if name not in _INSPECTION_RESULTS})
        for name in (*state["_parameters"], *state["_buffers"], *state["_modules"]):
            vars(self).pop(name, None)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # PyG may have been imported after the layer was created. Its searches for layers all pass through here.
        if not is_dynamo_compiling():
            inherit_from_pyg(MessagePassing)
        return super().named_modules(*args, **kwargs)

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        if reset := getattr(self.aggr_module, "reset_parameters", None):
            reset()

    def propagate(self, edge_index: Graph, size: Size = None, **kwargs: Any) -> Any:
        """Pass messages along the edges.

        Args:
            edge_index: A ``(2, edges)`` tensor, a sparse matrix whose rows are targets, or a ``Block``.
            size: ``(sources, targets)``. It is needed only if no gathered features determine these counts.
            **kwargs: The arguments of the other methods. ``message_weight``, of shape ``(edges,)``, multiplies
                the messages before they are aggregated, unless ``message`` or ``aggregate`` takes it.

        Returns:
            The result of ``update``, by default of shape ``(targets, ...)``.
        """
        if not self._stage_hooks:
            return self._run_propagate(edge_index, size, kwargs)
        return run_with_hooks(self, "propagate", self._run_propagate, (edge_index, size, kwargs))

    def edge_updater(self, edge_index: Graph, size: Size = None, **kwargs: Any) -> Any:
        """Call ``edge_update`` for all edges.

        Args:
            edge_index: The graph, as in ``propagate``.
            size: ``(sources, targets)``, as in ``propagate``.
            **kwargs: The arguments of ``edge_update``.

        Returns:
            Its result, of shape ``(edges, ...)``, in the order of ``edge_index`` or of a matrix's values.
        """
        return run_with_hooks(self, "edge_update", self._run_edge_update, (edge_index, size, kwargs))

    def message(self, x_j: Tensor) -> Tensor:
        """Compute a message for each edge. By default it is the source's features ``x_j``."""
        return x_j

    def explain_message(self, inputs: Tensor, dim_size: int | None) -> Tensor:
        """Multiply the messages ``inputs`` by the edge mask that an explainer has set."""
        if self._edge_mask is None:
            raise ValueError(f"{type(self).__name__} has explain=True, but no edge mask is set")
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        message_count = inputs.size(self.node_dim)
        if self._has_replaced_loops(message_count, mask.size(0), dim_size):  # They are last, and are not masked.
            mask = mask[self._loop_mask]
            mask = torch.cat([mask, mask.new_ones(max(message_count - mask.size(0), 0))])
        return self.scale_messages(inputs, mask)

    def aggregate(
        self, inputs: Tensor, index: Tensor, ptr: Tensor | None = None, dim_size: int | None = None
    ) -> Tensor:
        """Reduce the messages ``inputs`` by their target ``index`` to ``dim_size`` rows, as ``aggr`` specifies."""
        if self.aggr_module is None:
            return self._reduce_messages(get_scatter_index("index", index, dim_size), inputs)
        out: Tensor = self.aggr_module(inputs, index, ptr=ptr, dim_size=dim_size, dim=self.node_dim)
        return out

    def message_and_aggregate(self, adj_t: SparseTensor) -> Tensor:
        """If a layer defines this, it replaces ``message`` and ``aggregate`` for a sparse matrix ``adj_t``."""
        raise NotImplementedError(f"{type(self).__name__} has no message_and_aggregate")

    def update(self, inputs: Tensor) -> Tensor:
        """Compute the result from the aggregated messages ``inputs``. By default they are the result."""
        return inputs

    def edge_update(self) -> Tensor:
        """Compute a value for each edge, when ``edge_updater`` is called."""
        raise NotImplementedError(f"edge_updater needs {type(self).__name__} to have an edge_update")

    register_propagate_forward_pre_hook = define_register_method("propagate", True)
    register_propagate_forward_hook = define_register_method("propagate", False)
    register_message_forward_pre_hook = define_register_method("message", True)
    register_message_forward_hook = define_register_method("message", False)
    register_aggregate_forward_pre_hook = define_register_method("aggregate", True)
    register_aggregate_forward_hook = define_register_method("aggregate", False)
    register_message_and_aggregate_forward_pre_hook = define_register_method("message_and_aggregate", True)
    register_message_and_aggregate_forward_hook = define_register_method("message_and_aggregate", False)
    register_edge_update_forward_pre_hook = define_register_method("edge_update", True)
    register_edge_update_forward_hook = define_register_method("edge_update", False)

    def scale_messages(self, messages: Tensor, weight: Tensor) -> Tensor:
        """Multiply each edge's message by its ``weight``, of shape ``(edges,)``."""
        if weight.size(0) != messages.size(self.node_dim):
            raise ValueError(f"expected a weight for each of {messages.size(self.node_dim)} edges; got {len(weight)}")
        shape = [1] * messages.dim()
        shape[self.node_dim] = weight.size(0)
        return messages * weight.reshape(shape)

    def uses_fused_path(self) -> bool:
        """Report whether a built-in layer runs on its fused kernels.

        Returns:
            False if the layer has an overridden method, a message passing hook, an edge mask or ``fuse=False``.
            It then runs through ``propagate``, which may allocate ``edges x features`` memory.
        """
        if not self.fuse or self._stage_hooks or self.explain or self.aggr_module is not None:
            return False
        return _get_fused_methods(type(self)) == self._builtin_methods and not self._has_instance_override()

    def _has_replaced_loops(self, message_count: int, edge_count: int, target_count: int | None) -> bool:
        """PyG's rule for whether the layer has replaced the self-loops of the graph that an edge mask refers to."""
        return message_count != edge_count

    def _order_sides(self, source_rows: Tensor | None, target_rows: Tensor | None) -> tuple[Tensor | None, ...]:
        """A pair follows the rows of the edge_index, whichever direction the messages take."""
        return (source_rows, target_rows) if self.flow == "source_to_target" else (target_rows, source_rows)

    def _has_instance_override(self, names: frozenset[str] = _FUSED_METHODS) -> bool:
        if is_dynamo_compiling():
            return any(name in self.__dict__ for name in sorted(names))
        return not self.__dict__.keys().isdisjoint(names)

    def _inspect_methods(self) -> None:
        self._inspected_methods = _get_fused_methods(type(self))
        self._signatures = {name: _inspect_signature(getattr(self, name), name) for name in _POSITIONAL_COUNTS}
        self._defines_message = _find_definition(self, "message") > 0
        # An inherited message_and_aggregate does not compute what a subclass's message or aggregate does.
        depths = [_find_definition(self, name) for name in ("message_and_aggregate", "message", "aggregate")]
        self._has_current_message_and_aggregate = depths[0] == max(depths) > 0

    def _create_edges(self, graph: Graph, size: Size, keywords: dict[str, Any]) -> Edges:
        if not is_dynamo_compiling() and self._inspected_methods != _get_fused_methods(type(self)):
            self._inspect_methods()  # A method of the class has been replaced.
        signatures = self._signatures
        if self._has_instance_override(_INSPECTED_METHODS):
            names = [name for name in _POSITIONAL_COUNTS if name in self.__dict__]
            signatures = signatures | {name: _inspect_signature(self.__dict__[name], name) for name in names}
        return Edges(prepare_graph(graph), size, self.flow, self.node_dim, keywords, signatures)

    def _can_use_message_and_aggregate(self) -> bool:
        stages = [stage for stage, _, _ in self._stage_hooks.values()]
        bypasses_hook = self._defines_message and ("message" in stages or "aggregate" in stages)
        if bypasses_hook or self.explain or self.aggr_module is not None:
            return False
        if "message_and_aggregate" in self.__dict__:
            return True
        is_replaced = "message" in self.__dict__ or "aggregate" in self.__dict__
        return self._has_current_message_and_aggregate and not is_replaced

    def _run_propagate(self, graph: Graph, size: Size, keywords: dict[str, Any]) -> Any:
        edges = self._create_edges(graph, size, keywords)
        if edges.block is not None:
            edges.block.record_hop(*keywords.values())
        if self.fuse and edges.adj is not None and self._can_use_message_and_aggregate():
            out = self._run_message_and_aggregate(edges)
        else:
            out = self._run_message_then_aggregate(edges)
        return self.update(out, **edges.collect_arguments("update"))

    def _run_message_and_aggregate(self, edges: Edges) -> Any:
        has_weight = edges.keywords.get("message_weight") is not None
        if has_weight and not edges.is_requested("message_weight", "message", "message_and_aggregate"):
            raise TypeError(
                f"{type(self).__name__}.message_and_aggregate must take message_weight, which holds the edge weights "
                "of a weighted layer and the sampling factors of a sampled sum"
            )
        edges.infer_sizes("message_and_aggregate", "update")
        arguments = edges.collect_arguments("message_and_aggregate")
        if edges.block is not None:
            edges.exchange_sources(arguments)
        if not self._stage_hooks:
            return self.message_and_aggregate(edges.adj, **arguments)  # type: ignore[arg-type]
        return run_with_hooks(
            self,
            "message_and_aggregate",
            lambda adj_t, keywords: self.message_and_aggregate(adj_t, **keywords),
            (edges.adj, arguments),
        )

    def _run_message_then_aggregate(self, edges: Edges) -> Any:
        edges.infer_sizes("message", "aggregate", "update")
        messages = self._run_stage("message", edges)
        if self.explain:
            messages = self.explain_message(messages, **edges.collect_arguments("explain_message"))
        weight = edges.keywords.get("message_weight")
        if weight is not None and not edges.is_requested("message_weight", "message", "aggregate"):
            messages = self.scale_messages(messages, weight)
        is_default = type(self).aggregate is _DEFAULT_AGGREGATE and "aggregate" not in self.__dict__
        if is_default and self.aggr_module is None and not self._stage_hooks:
            return self._reduce_messages(edges.get_scatter_index(edges.i), messages)  # Reuses the validated index.
        return self._run_stage("aggregate", edges, messages)

    def _run_stage(self, name: str, edges: Edges, *args: Any) -> Any:
        method, arguments = getattr(self, name), edges.collect_arguments(name)
        if not self._stage_hooks:
            return method(*args, **arguments)
        return run_with_hooks(self, name, lambda keywords: method(*args, **keywords), (arguments,))

    def _run_edge_update(self, graph: Graph, size: Size, keywords: dict[str, Any]) -> Any:
        edges = self._create_edges(graph, size, keywords)
        edges.infer_sizes("edge_update")
        return self.edge_update(**edges.collect_arguments("edge_update"))

    def _reduce_messages(self, index: ScatterIndex, messages: Tensor) -> Tensor:
        groups = build_groups(index, messages, self.node_dim, "the messages")
        if isinstance(self.aggr, str) and self.aggr in REDUCTIONS:
            return reduce_groups(groups, messages, REDUCTIONS[self.aggr], None)
        results = [
            scatter_mul(messages, index.index, self.node_dim, dim_size=index.size)  # This one cannot be traced.
            if reduce == "mul"
            else reduce_groups(groups, messages, reduce, None)
            for reduce in _parse_reductions(self.aggr)
        ]
        return results[0] if len(results) == 1 else torch.cat(results, dim=-1)


_DEFAULT_AGGREGATE = MessagePassing.aggregate


def _get_fused_methods(cls: type[MessagePassing]) -> tuple[Any, ...]:
    stages = cls.message, cls.aggregate, cls.message_and_aggregate, cls.update, cls.edge_update
    return cls.propagate, cls.edge_updater, *stages


def _find_definition(layer: MessagePassing, name: str) -> int:
    """Return how far below ``MessagePassing`` the method is defined in the layer's MRO: 0 if it is not overridden."""
    mro = type(layer).__mro__
    return mro.index(MessagePassing) - next(index for index, cls in enumerate(mro) if name in vars(cls))


def _parse_reductions(aggr: Any) -> list[str]:
    names = aggr if isinstance(aggr, list | tuple) and aggr else [aggr]
    if not all(isinstance(name, str) and name in AGGREGATIONS for name in names):
        raise ValueError(f"aggr must be one of {', '.join(AGGREGATIONS)}, a list of them or a module; got {aggr!r}")
    return [AGGREGATIONS[name] for name in names]


def _inspect_signature(method: Callable[..., Any], name: str) -> Signature:
    parameters = list(inspect.signature(method).parameters.values())[_POSITIONAL_COUNTS[name] :]
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [
        describe_parameter(parameter.name, parameter.default is parameter.empty)
        for parameter in parameters
        if parameter.kind not in variadic_kinds
    ]
