"""The values of a matrix whose entries are in another order than the tensor that holds the values."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from gnnsparse._torch_compat import FakeTensor, get_forward_ad_level
from gnnsparse.kernels.copies import can_compare_bytes, have_same_bytes
from gnnsparse.kernels.memory import check_storage_size, is_capturing
from gnnsparse.kernels.tracing import requires_dispatcher, skip_dynamo
from gnnsparse.ops.segments import gather_rows
from gnnsparse.value_mirror import ValueMirror, exposed_mirrors, flush_writes, mirror_lock, refresh_mirrors

# From this size on, the CPU compares `source` with a copy faster than it gathers from it. Measured on 2 cores.
MIN_CACHED_BYTES = 1 << 11
# A gradient passes through the values of at most this many ancestors, so that `adj = adj.t()` in a loop stays bounded.
MAX_DEPTH = 4

_owners = WeakIdKeyDictionary()  # each tensor that `expose` returned -> a weak reference to its IndexedValues


class IndexedValues:
    """``source[index]``, evaluated at each use. ``index`` is private, in range and has no duplicates."""

    def __init__(self, source: Tensor, index: Tensor) -> None:
        self.source, self.index, self._source_length = source, index, source.size(0)
        # These values are also `_parent[_parent_index]`, so that gradients reach the tensor that the parent exposes.
        self._parent: IndexedValues | None = None
        self._parent_index, self._depth = index, 0
        self._mirror: ValueMirror | None = None
        self._was_gathered = False
        self._cached: tuple[Tensor, Tensor] | None = None  # a copy of `source`, and `source[index]`

    def select(self, index: Tensor) -> "IndexedValues":
        """``self[index]``, for an ``index`` without duplicates."""
        self.validate_source()
        with torch.inference_mode(False):
            selected = IndexedValues(self.source, self.index.index_select(0, index))
        if self._depth < MAX_DEPTH:
            selected._parent, selected._parent_index, selected._depth = self, index, self._depth + 1
        elif self._has_independent_gradient():
            return IndexedValues(self.expose(), index)
        return selected

    def detach(self) -> "IndexedValues":
        self.flush_writes()
        return IndexedValues(self.source.detach(), self.index)

    def update_(self, update: Callable[[Tensor], None]) -> None:
        """Applies the in-place function ``update`` to the values, and so to ``source``."""
        if self._has_independent_gradient():
            update(self.expose())
        else:
            self.flush_writes()
            values = self.source.index_select(0, self.index)
            update(values)
            self.source.index_put_((self.index,), values)
        refresh_mirrors(self.source)

    def requires_grad(self) -> bool:
        return self.source.requires_grad or self._has_independent_gradient()

    def is_permutation(self) -> bool:
        """Whether ``source`` and a permutation describe these values completely, their gradient included."""
        return self.index.size(0) == self._source_length and not self._has_independent_gradient()

    def validate_source(self) -> None:
        """The caller who owns ``source`` can resize, move or free it at any time."""
        source = self.source
        if source.dim() == 0 or source.size(0) != self._source_length or source.device != self.index.device:
            raise ValueError(
                f"value must have shape ({self._source_length}, ...), one for each entry, and stay on "
                f"{self.index.device}; got {tuple(source.shape)} on {source.device}"
            )
        check_storage_size(source)

    def flush_writes(self) -> None:
        """Validates ``source``, and copies into it what callers wrote to the tensors that ``expose`` returned."""
        self.validate_source()
        if is_dynamo_compiling() or not exposed_mirrors or self._is_transformed():
            return
        values: IndexedValues | None = self
        while values is not None:
            if values._mirror is not None:
                values._mirror.update_address()
            values = values._parent
        flush_writes(self.source)

    def read(self, copy: bool = False) -> Tensor:
        """The current values. Without ``copy``, the caller must not write to them or keep them in a matrix."""
        self.flush_writes()
        if self._is_transformed():
            return self._compute_without_side_effects()
        if not self._is_exposed():
            if not self.requires_grad():
                self._mirror = None
                return self._gather(copy)
            if not torch.is_grad_enabled():
                return self._gather(copy)
            if is_capturing(self.index.device):
                self._release_autograd_nodes()
                return self._compute_without_side_effects()
        # `autograd.grad(out, storage.value())` must find the tensor that `out` was computed from.
        values = self._update_mirror().tensor
        return values.clone() if copy else values

    def read_at(self, entry_ids: Tensor) -> Tensor:
        """``read()[entry_ids]``. Unless a gradient is needed, the other values are not read."""
        if self._is_transformed() or (torch.is_grad_enabled() and self.requires_grad()):
            return gather_rows(self.read(), entry_ids)
        self.flush_writes()
        return self.source.detach().index_select(0, self.index.index_select(0, entry_ids))

    def expose(self) -> Tensor:
        """The current values, in a tensor that receives their gradient and forwards writes to ``source``."""
        self.flush_writes()
        if self._is_transformed():
            return self._compute_without_side_effects()
        if is_capturing(self.index.device) and not self._is_exposed():
            return self.read(copy=True)  # a tensor that is allocated in a capture has no contents until the replay
        with mirror_lock:
            mirror = self._update_mirror()
            mirror.expose()
            _owners[mirror.tensor] = weakref.ref(self)
            return mirror.tensor

    def get_exposed_tensor(self) -> Tensor | None:
        """What ``expose`` last returned, without updating it."""
        mirror = self._mirror
        return None if mirror is None or mirror.snapshot is None else mirror.tensor

    def _is_exposed(self) -> bool:
        return self._mirror is not None and self._mirror.snapshot is not None

    def _has_independent_gradient(self) -> bool:
        if self._mirror is not None and self._mirror.has_independent_gradient():
            return True
        return self._parent is not None and self._parent._has_independent_gradient()

    def _is_transformed(self) -> bool:
        """Whether a tracer, a dispatch mode, ``torch.func`` or forward-mode autograd must see every operation."""
        source = self.source
        if requires_dispatcher() or isinstance(source, FakeTensor):
            return True
        return get_forward_ad_level() >= 0 and forward_ad.unpack_dual(source).tangent is not None

    def _release_autograd_nodes(self) -> None:
        if self._mirror is not None:
            self._mirror.disconnect_if_stream_changed()
        if self._parent is not None:
            self._parent._release_autograd_nodes()

    @skip_dynamo
    def _update_mirror(self, refresh: bool = True) -> ValueMirror:
        with mirror_lock:
            mirror = self._mirror
            if mirror is None or not mirror.matches_source():
                with torch.inference_mode(False):
                    mirror = self._mirror = ValueMirror(self.source, self.index, self._gather(copy=True))
            elif refresh:
                mirror.refresh(self._gather())
            self._release_autograd_nodes()
            parent = self._parent
            if parent is None or not parent.requires_grad():
                mirror.connect_gradient(self.source, self.index)
            else:
                mirror.connect_gradient(parent._update_mirror(refresh=False).tensor, self._parent_index)
            return mirror

    @skip_dynamo
    def _gather(self, copy: bool = False) -> Tensor:
        """``source[index]`` without a gradient. Without ``copy`` it may be the cached tensor."""
        source, cached = self.source, self._cached
        # A comparison would synchronize a GPU, and learned values change at each step.
        if source.requires_grad or not source.is_cpu or source.nbytes < MIN_CACHED_BYTES:
            self._cached = None
            return (source.detach() if source.requires_grad else source).index_select(0, self.index)
        if cached is None or not have_same_bytes(source, cached[0]):
            if not (self._was_gathered and self.is_permutation() and can_compare_bytes(source)):
                self._was_gathered, self._cached = True, None  # a single use does not repay the copy
                return source.index_select(0, self.index)
            with torch.inference_mode(False):
                cached = self._cached = source.clone(), source.index_select(0, self.index)
        return cached[1].clone() if copy else cached[1]

    def _compute_without_side_effects(self) -> Tensor:
        parent = self._parent
        if parent is not None and parent._is_any_ancestor_exposed():
            values = parent._compute_without_side_effects().index_select(0, self._parent_index)
        else:
            values = self.source.index_select(0, self.index)
        return values if self._mirror is None else self._mirror.merge_writes(values)

    def _is_any_ancestor_exposed(self) -> bool:
        return self._is_exposed() or (self._parent is not None and self._parent._is_any_ancestor_exposed())


def find_owner(tensor: Tensor) -> IndexedValues | None:
    """The live ``IndexedValues`` that exposes ``tensor``, if there is one."""
    if is_dynamo_compiling() or not _owners or (reference := _owners.get(tensor)) is None:
        return None
    owner: IndexedValues | None = reference()
    return owner if owner is not None and owner.get_exposed_tensor() is tensor else None
