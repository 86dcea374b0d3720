"""Runs a ``forward`` method that was written for a full graph on a Block."""

import inspect
from collections.abc import Callable
from functools import wraps
from itertools import takewhile
from typing import Any

from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.nn.square_block import SquareBlock


def handles_blocks[Forward: Callable[..., Any]](forward: Forward) -> Forward:
    """Declare that a layer's ``forward`` returns only the targets' rows when its graph is a ``Block``.

    Without this decorator, ``forward`` runs on all sources of a block, and the targets' rows are selected afterwards.
    With it, ``propagate`` returns the targets' rows, and ``forward`` selects its other terms with ``get_target_rows``.

    Args:
        forward: The ``forward`` method of a ``MessagePassing`` subclass.

    Returns:
        The same function.
    """
    vars(forward)["handles_blocks"] = True
    return forward


def add_block_support(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``forward``, unless it handles blocks already."""
    if getattr(forward, "handles_blocks", False):
        return forward
    lacks_block_branch = _lacks_block_branch(forward)

    def run_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Block):
                if lacks_block_branch:
                    raise TypeError(
                        f"{type(self).__name__}.forward tests for a SparseTensor but not for a Block, so it would skip "
                        "that branch; test isinstance(graph, (SparseTensor, Block)), or use @handles_blocks"
                    )
                return _run_on_block(forward, self, argument, args, kwargs)
        return forward(self, *args, **kwargs)

    # torch.compile limits the recompilations of each code object, so every layer class needs its own.
    run_forward.__code__ = run_forward.__code__.replace(co_name=f"run_{getattr(forward, '__qualname__', 'forward')}")
    return handles_blocks(wraps(forward)(run_forward))


def _lacks_block_branch(forward: Callable[..., Any]) -> bool:
    """Detect PyG's idiom of adding self-loops or normalising in one branch for a Tensor and one for a SparseTensor.

    A Block would silently take neither. A test after ``propagate`` only selects the form of a returned value.
    """
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = () if code is None else (*code.co_freevars, *code.co_names)  # co_names is in order of first use.
    names_before_propagate = set(takewhile(lambda name: name != "propagate", names))
    return {"isinstance", "SparseTensor"} <= names_before_propagate and "Block" not in names


def _run_on_block(
    forward: Callable[..., Any], layer: Any, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if block.input_row_count == block.target_count or any(
        _is_bipartite_input(argument, layer, block) for argument in (*args, *kwargs.values())
    ):
        return forward(layer, *args, **kwargs)
    square = SquareBlock(block)
    args = tuple(square if argument is block else argument for argument in args)
    out = forward(layer, *args, **{name: square if value is block else value for name, value in kwargs.items()})
    square.stop_recording()
    rows = out[0] if isinstance(out, tuple) else out
    rows = block.targets(rows, _get_node_dim(layer, rows))
    return (rows, *out[1:]) if isinstance(out, tuple) else rows


def _is_bipartite_input(argument: object, layer: Any, block: Block) -> bool:
    """A layer that is given the pair ``(sources' rows, targets' rows)`` returns the targets' rows by itself."""
    if not (isinstance(argument, tuple) and len(argument) == 2 and isinstance(argument[1], Tensor)):
        return False
    return argument[1].dim() > 0 and argument[1].size(_get_node_dim(layer, argument[1])) == block.target_count


def _get_node_dim(layer: Any, x: Tensor) -> int:
    return layer.node_dim if -x.dim() <= layer.node_dim < x.dim() else 0
