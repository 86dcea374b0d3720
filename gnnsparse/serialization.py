"""The stored form of a SparseTensor. Every later release must read each format that a release has written."""

import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import Tensor

from gnnsparse.kernels.memory import check_storage_size, clone_as_tensor
from gnnsparse.pattern import Pattern
from gnnsparse.structure.arguments import check_entry_values
from gnnsparse.structure.build import build_pattern

FORMAT = 1
FIELDS = ("sparse_sizes", "rowptr", "col", "value", "order")


def to_state(pattern: Pattern, value: Tensor | None, order: Tensor | None) -> dict[str, Any]:
    """Plain tensors and numbers, without caches. The values are ``value[order]``, or ``value`` if that is None."""
    state = {
        "format": FORMAT,
        "sparse_sizes": (pattern.row_count, pattern.column_count),
        "rowptr": pattern.rowptr.clone(),
        "col": pattern.col.clone(),
        "value": value,
        "order": None if order is None else order.clone(),
    }
    # A spawned worker inherits each tensor's shared memory only after the pickling, so these copies must outlive that.
    if (worker := get_spawning_popen()) is not None:
        weakref.finalize(worker, state.clear)
    return state


def from_state(state: dict[str, Any]) -> tuple[Pattern, Tensor | None, Tensor | None]:
    """``(pattern, value, order)``, validated like any other input."""
    if not isinstance(state, dict) or "format" not in state:
        raise ValueError("this saved SparseTensor has no format number: it is damaged, or gnnsparse did not write it")
    if type(state["format"]) is not int or state["format"] != FORMAT:
        raise ValueError(
            f"this SparseTensor was saved in format {state['format']!r}, but this gnnsparse reads format {FORMAT}"
        )
    if missing := [field for field in FIELDS if field not in state]:
        raise ValueError(f"this saved SparseTensor is damaged: it lacks {', '.join(missing)}")
    try:
        return validate_parts(*(state[field] for field in FIELDS))
    except (TypeError, ValueError) as error:
        raise ValueError(f"this saved SparseTensor is damaged: {error}") from None


def validate_parts(
    sizes: Any, rowptr: Tensor, col: Tensor, value: Tensor | None, order: Tensor | None
) -> tuple[Pattern, Tensor | None, Tensor | None]:
    """``(pattern, value, order)`` after validation. The pattern and the order are copies."""
    if not isinstance(sizes, tuple | list) or None in sizes:
        raise TypeError(f"sparse_sizes must be two integers, (rows, columns); got {sizes!r}")
    pattern, sort_order = build_pattern(None, rowptr, col, sizes)
    if sort_order is not None:
        raise ValueError("its entries are out of order")
    if value is not None:
        check_entry_values(value, pattern)
    if order is None:
        return pattern, value, None
    return pattern, value, validate_order(order, pattern)


def validate_order(order: Tensor, pattern: Pattern) -> Tensor:
    """A copy of ``order``, which must be a permutation of the entries."""
    if not _is_permutation(order, pattern):
        raise ValueError(f"the order of its values is no permutation of its {pattern.nnz} entries")
    with torch.inference_mode(False):
        return clone_as_tensor(order)


def _is_permutation(order: Tensor, pattern: Pattern) -> bool:
    if not isinstance(order, Tensor) or order.dtype not in (torch.int32, torch.int64):
        return False
    if (order.layout, order.device, order.shape) != (torch.strided, pattern.device, (pattern.nnz,)):
        return False
    check_storage_size(order)
    if pattern.nnz and (int(order.min()) < 0 or int(order.max()) >= pattern.nnz):
        return False
    return bool(order.new_zeros(order.shape, dtype=torch.bool).index_fill_(0, order.long(), True).all())
