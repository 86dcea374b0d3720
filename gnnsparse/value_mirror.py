"""A reordered copy of a value tensor that forwards writes and gradients to that tensor.

A permutation cannot be expressed by strides, so ``storage.value()`` of a matrix with the values ``source[index]``
cannot share memory with ``source``. It returns the tensor of a ``ValueMirror``. Writes to that tensor are detected by
comparison with a snapshot, since a version counter misses writes through ``.data`` and NumPy. They are copied to
``source`` ("flushed") before a matrix reads ``source``, before an optimizer updates it, and when the mirror is deleted.
"""

import sys
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gnnsparse.kernels.memory import check_storage_size, is_capturing
from gnnsparse.kernels.tracing import is_symbolic, requires_dispatcher, skip_dynamo

# Mirrors whose tensor a caller may hold, by the address of their source, which detached aliases of the source share.
exposed_mirrors: dict[int, weakref.WeakSet["ValueMirror"]] = {}
_learned_mirrors: weakref.WeakSet["ValueMirror"] = weakref.WeakSet()
mirror_lock = threading.RLock()


class ValueMirror:
    """Holds ``tensor``, a copy of ``source[index]`` whose identity and autograd node persist across training steps."""

    def __init__(self, source: Tensor, index: Tensor, values: Tensor) -> None:
        """``values`` is a new tensor equal to ``source[index]``."""
        self.snapshot: Tensor | None = None  # the contents of `tensor` at the last refresh; None unless exposed
        self.source, self.index, self._source_shape = source, index, source.shape
        self.tensor = _share_version_counter(values, source)
        self._address = -1  # the key in `exposed_mirrors`
        self._is_captured = False
        self._last_values: weakref.ref[Tensor] | None = None
        self._gradient_target: tuple[Tensor, object] | None = None  # a tensor and its grad_fn
        self._stream: torch.Stream | None = None

    @skip_dynamo
    def __del__(self) -> None:
        if sys.is_finalizing() or self.snapshot is None:
            return
        self._unregister()
        if self.matches_source() and not (requires_dispatcher() or is_capturing(self.index.device)):
            with suppress(ValueError, RuntimeError):  # a tensor was resized or freed, so there is nothing to copy
                self._write_back()

    def matches_source(self) -> bool:
        """Whether ``source`` still has the shape, dtype and device of the mirror. ``Module.to`` can change them."""
        source, tensor = self.source, self.tensor
        return (source.shape, source.dtype, source.device) == (self._source_shape, tensor.dtype, tensor.device)

    def has_independent_gradient(self) -> bool:
        """Whether a caller made ``tensor`` require grad, so that its gradient does not continue to ``source``."""
        return self._gradient_target is None and self.tensor.requires_grad

    def update_address(self) -> None:
        """Registers an exposed mirror under the address of ``source``, which ``source.data = ...`` changes."""
        if self.snapshot is not None and self._address != (address := self.source.data_ptr()):
            self._unregister()
            self._address = address
            exposed_mirrors.setdefault(address, weakref.WeakSet()).add(self)

    @skip_dynamo
    def expose(self) -> None:
        """Starts to detect writes. ``tensor`` must be up to date."""
        if self.snapshot is None:
            with torch.inference_mode(False):
                self.snapshot = self.tensor.detach().clone()
        self.update_address()
        if self.source.requires_grad:
            _register_optimizer_hooks()
            _learned_mirrors.add(self)

    @skip_dynamo
    def refresh(self, values: Tensor) -> None:
        """Overwrites ``tensor`` with ``values``, which equal ``source[index]``. Writes must have been flushed."""
        if self._last_values is not None and self._last_values() is values:
            return
        self.tensor.data.copy_(values)
        if self.snapshot is not None:
            self.snapshot.copy_(values)
        self._last_values = weakref.ref(values)

    @skip_dynamo
    def flush(self) -> None:
        """Copies the elements that were written in ``tensor`` to ``source``."""
        if self.snapshot is None:
            return
        if is_capturing(self.index.device):
            self._record_write_back(self.snapshot)
            return
        if self._write_back():
            raise RuntimeError(
                "an element was changed both in the tensor that storage.value(), coo() or csr() returned and in the "
                "tensor that the matrix was built from, with no use of the matrix in between, so the order of the two "
                "writes is unknown; the first tensor's write was discarded. Call storage.value() between such writes"
            )
        if not (self.tensor.requires_grad or self._is_captured):
            self._stop_detecting_if_unreferenced(self.snapshot)

    def merge_writes(self, values: Tensor) -> Tensor:
        """``values``, which equal ``source[index]``, with the unflushed writes applied. Modifies nothing."""
        if self.snapshot is None or not self.matches_source():
            return values
        merged = torch.where(_find_differences(self.tensor, self.snapshot), self.tensor.detach(), values.detach())
        if not (values.is_floating_point() or values.is_complex()):
            return merged
        target = self.tensor if self.tensor.requires_grad else values
        return merged + (target - target.detach()).nan_to_num()  # adds zeros that carry the gradient

    def connect_gradient(self, target: Tensor, index: Tensor) -> None:
        """Makes autograd treat ``tensor`` as ``target[index]``. An existing autograd node for ``target`` is kept."""
        current = self._gradient_target
        if not target.requires_grad:
            self.disconnect_gradient()
        elif current is None or current[0] is not target or current[1] is not target.grad_fn:
            with torch.inference_mode(False), torch.enable_grad():
                self.tensor = _GatherGradient.apply(target, index, self)
            self._gradient_target, self._stream = (target, target.grad_fn), _get_stream(target.device)

    def disconnect_gradient(self) -> None:
        if self._gradient_target is not None:
            with torch.inference_mode(False):
                self.tensor, self._gradient_target, self._stream = self.tensor.detach(), None, None

    def disconnect_if_stream_changed(self) -> None:
        """An autograd node runs on the stream that created it, which would invalidate a capture on another stream."""
        if self._stream is not None and self._stream != _get_stream(self.index.device):
            self.disconnect_gradient()

    def _write_back(self) -> bool:
        """Returns whether an element was also changed in ``source``; ``source`` keeps its value there."""
        tensor, snapshot, source = self.tensor.detach(), self.snapshot, self.source.data
        assert snapshot is not None
        if (tensor.shape, tensor.device) != (snapshot.shape, snapshot.device):
            raise ValueError(
                f"value must have shape {tuple(snapshot.shape)}, one for each entry, and stay on {snapshot.device}; "
                f"got {tuple(tensor.shape)} on {tensor.device}"
            )
        check_storage_size(tensor)
        if (source.shape, source.device) != (self._source_shape, tensor.device) or torch.equal(tensor, snapshot):
            return False
        check_storage_size(source)
        written, previous = tensor.to(source.dtype), snapshot.to(source.dtype)
        current, is_written = source.index_select(0, self.index), _find_differences(written, previous)
        if not is_written.any():  # `torch.equal` is false for NaN
            return False
        is_conflict = is_written & _find_differences(current, previous) & _find_differences(current, written)
        with torch.inference_mode(source.is_inference()):
            source.index_put_((self.index,), torch.where(is_written & ~is_conflict, written, current))
        snapshot.copy_(tensor)
        self._last_values = None
        return bool(is_conflict.any())

    def _record_write_back(self, snapshot: Tensor) -> None:
        """A CUDA graph cannot branch on a comparison. It keeps the addresses of ``tensor`` and ``snapshot``."""
        self._is_captured = True
        if self.matches_source():
            tensor, source = self.tensor.detach(), self.source.data
            merged = torch.where(_find_differences(tensor, snapshot), tensor, source.index_select(0, self.index))
            source.index_put_((self.index,), merged)
            snapshot.copy_(tensor)

    def _stop_detecting_if_unreferenced(self, snapshot: Tensor) -> None:
        """Saves later comparisons once no caller holds ``tensor`` or an alias of it."""
        tensor_reference, storage_reference = weakref.ref(self.tensor), weakref.ref(self.tensor.untyped_storage())
        layout = self.tensor.storage_offset(), self.tensor.shape, self.tensor.stride()
        dtype, self.tensor = self.tensor.dtype, snapshot
        if (tensor := tensor_reference()) is not None:
            self.tensor = tensor
        elif (storage := storage_reference()) is not None:
            with torch.inference_mode(False):
                self.tensor = _share_version_counter(
                    snapshot.new_empty(0, dtype=dtype).set_(storage, *layout), self.source
                )
        else:
            self.tensor, self.snapshot = _share_version_counter(snapshot, self.source), None
            self._unregister()

    def _unregister(self) -> None:
        if (mirrors := exposed_mirrors.get(self._address)) is not None:
            mirrors.discard(self)
            if not mirrors:
                exposed_mirrors.pop(self._address, None)
        self._address = -1


class _GatherGradient(torch.autograd.Function):
    """Gives a mirror's tensor the gradient of ``target[index]``. It saves no tensor, so backward can run repeatedly."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, index: Tensor, mirror: ValueMirror) -> Tensor:
        ctx.index, ctx.shape = index, target.shape
        return mirror.tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.new_zeros(ctx.shape).index_add(0, ctx.index, grad), None, None  # deterministic: no index repeats


def flush_writes(source: Tensor) -> None:
    """Copies the writes to every mirror of ``source`` into ``source``, unless torch is tracing or transforming."""
    if requires_dispatcher() or not exposed_mirrors or is_symbolic(source):
        return
    with mirror_lock:
        for mirror in list(exposed_mirrors.get(source.data_ptr(), ())):
            mirror.flush()


def refresh_mirrors(source: Tensor) -> None:
    """Updates the exposed mirrors of ``source`` after a write to it."""
    if requires_dispatcher() or not exposed_mirrors or is_symbolic(source):
        return
    with mirror_lock:
        flush_writes(source)
        for mirror in list(exposed_mirrors.get(source.data_ptr(), ())):
            if mirror.matches_source():
                mirror.refresh(mirror.source.detach().index_select(0, mirror.index))


@cache
def _register_optimizer_hooks() -> None:
    """Orders writes to a mirror relative to optimizer steps, as if the mirror shared memory with the parameter."""

    def flush_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for source in _find_mirrored_parameters(optimizer):
            flush_writes(source)

    def refresh_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for source in _find_mirrored_parameters(optimizer):
            refresh_mirrors(source)

    register_optimizer_step_pre_hook(flush_parameters)
    register_optimizer_step_post_hook(refresh_parameters)


def _find_mirrored_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    if requires_dispatcher() or not _learned_mirrors:
        return []
    source_ids = set()
    for mirror in list(_learned_mirrors):
        mirror.update_address()
        source_ids.add(id(mirror.source))
    return [tensor for group in optimizer.param_groups for tensor in group["params"] if id(tensor) in source_ids]


def _share_version_counter(values: Tensor, source: Tensor) -> Tensor:
    """An alias of ``values`` on which autograd detects an in-place update of ``source`` before backward."""
    if source.is_inference() or source.device != values.device:
        return values
    with torch.inference_mode(False):
        alias = source.detach()
        alias.data = values
    return alias


def _find_differences(first: Tensor, second: Tensor) -> Tensor:
    """Element-wise ``first != second``, with NaN equal to NaN."""
    return (first != second) & ~(first.isnan() & second.isnan())


def _get_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device.index) if device.type == "cuda" else None
