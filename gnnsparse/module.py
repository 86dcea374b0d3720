"""A sparse matrix as part of a model."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gnnsparse._torch_compat import ModuleWithStateHooks
from gnnsparse.index_cache import assert_unchanged, is_unchanged
from gnnsparse.kernels.memory import is_capturing
from gnnsparse.kernels.tracing import requires_dispatcher
from gnnsparse.serialization import FIELDS, validate_parts
from gnnsparse.storage import SparseStorage
from gnnsparse.tensor import SparseTensor, validate_sparse
from gnnsparse.value_mirror import flush_writes


class SparseModule(ModuleWithStateHooks):
    """Stores a matrix in buffers, so that ``.to()``, ``state_dict`` and DDP apply to it. A call returns the matrix.

    Args:
        matrix: Values that are an ``nn.Parameter`` become this module's parameter ``value``. Other values are copied.
        persistent: Whether the buffers are part of the ``state_dict``.

    >>> adj = SparseModule(SparseTensor.eye(2)).double()
    >>> adj() @ torch.ones(2, dtype=torch.float64)
    tensor([1., 1.], dtype=torch.float64)
    >>> list(adj.state_dict())
    ['sparse_sizes', 'rowptr', 'col', 'value']
    """

    sparse_sizes: Tensor
    rowptr: Tensor
    col: Tensor
    value: Tensor | None
    order: Tensor | None  # the values in CSR order are value[order]
    # The result of the last call if `order` is set. It keeps the tensor that `storage.value()` returned connected.
    _matrix: SparseTensor | None = None

    def __init__(self, matrix: SparseTensor, persistent: bool = True) -> None:
        super().__init__()
        state = validate_sparse("matrix", matrix).__getstate__()
        value = state["value"]
        if value is not None and not isinstance(value, nn.Parameter):
            if value.requires_grad:
                raise ValueError(
                    "the values of matrix require grad but are no nn.Parameter, so a module cannot train them; "
                    "give the matrix a parameter with set_value, or detach it"
                )
            state.update(value=matrix.clone().storage.read_value(), order=None)
        state["sparse_sizes"] = torch.tensor(state["sparse_sizes"], device=matrix.device())
        for name in FIELDS:
            if isinstance(state[name], nn.Parameter):
                self.register_parameter(name, state[name])
            else:
                self.register_buffer(name, state[name], persistent)
        self._validate_buffers()

    def forward(self) -> SparseTensor:
        """Returns the matrix, which shares its values with this module."""
        # Any code, DDP included, may write to a buffer, so the kernels read a validated copy.
        if torch.compiler.is_compiling() or is_capturing(self.col.device):
            for buffer, copy in self._get_buffer_copy_pairs():
                assert_unchanged(buffer, copy, "a SparseModule's indices changed: call it eagerly once")
        elif not self._are_buffers_unchanged():
            self._validate_buffers()
        pattern, value, matrix = self._structure.storage.pattern, self.value, self._matrix
        if matrix is not None and matrix.storage._source is value:
            return matrix.copy()
        matrix = SparseTensor._wrap_storage(SparseStorage.from_shared_values(pattern, value, self._order))
        if self._order is not None and not requires_dispatcher():
            self._matrix = matrix.copy()
        return matrix

    def extra_repr(self) -> str:
        return f"sparse_sizes={self._structure.sparse_sizes()}, nnz={self._structure.nnz()}"

    def __getstate__(self) -> dict[str, Any]:
        self.prepare_state_access()
        return {name: attribute for name, attribute in super().__getstate__().items() if name != "_matrix"}

    def prepare_state_access(self) -> None:
        if self.value is not None:
            flush_writes(self.value)

    def finish_conversion(self) -> None:
        if self._matrix is not None and self._matrix.storage._source is not self.value:
            self._matrix = None
        # A compiled call cannot validate the buffers, so a move does.
        if self.col.device != self._structure.device() and not self.col.is_meta:
            with suppress(ValueError):  # after `to_empty` the buffers are uninitialized, and a call raises
                self._validate_buffers()

    def prepare_load(self, tensors: dict[str, Any], prefix: str, errors: list[str]) -> bool:
        """Accepts a valid matrix of any size. An invalid one changes nothing."""
        current = {name: getattr(self, name) for name in FIELDS}
        try:
            if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
                raise TypeError("each of its parts must be a tensor")
            device = next(iter(tensors.values())).device
            sizes, *parts = (None if part is None else part.to(device) for part in (current | tensors).values())
            validate_parts(sizes.tolist(), *parts)  # type: ignore[arg-type, union-attr]
        except (TypeError, ValueError) as error:
            errors.append(f"the sparse matrix {prefix.rstrip('.')!r} is damaged: {error}")
            return False
        for name, tensor in tensors.items():
            if current[name].shape != tensor.shape:
                current[name].data, current[name].grad = current[name].new_empty(tensor.shape), None
        return True

    def finish_load(self) -> None:
        if not self.col.is_meta and not self._are_buffers_unchanged():
            self._validate_buffers()

    def _validate_buffers(self) -> None:
        pattern, _, self._order = validate_parts(self.sparse_sizes.tolist(), self.rowptr, self.col, None, self.order)
        self._structure, self._sizes = SparseTensor._of(pattern, None), self.sparse_sizes.clone()
        self._matrix = None

    def _get_buffer_copy_pairs(self) -> list[tuple[Tensor, Tensor]]:
        pattern = self._structure.storage.pattern
        pairs = [(self.sparse_sizes, self._sizes), (self.rowptr, pattern.rowptr), (self.col, pattern.col)]
        return pairs if self.order is None or self._order is None else [*pairs, (self.order, self._order)]

    def _are_buffers_unchanged(self) -> bool:
        if (self.order is None) != (self._order is None):
            return False
        return all(is_unchanged(*pair) for pair in self._get_buffer_copy_pairs())
