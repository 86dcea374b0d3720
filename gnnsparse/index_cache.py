"""The cache of everything that is derived from an index tensor that a caller owns.

It serves ``edge_index``, scatter indices, segment pointers and the indices of torch's sparse tensors.

Validity: an entry holds a private copy of the indices, and is used only while the caller's tensor compares equal to
that copy. A version counter would miss writes through ``.data`` and NumPy. On a GPU the comparison synchronizes.

Size: an entry is removed when the memory of its index tensor is freed, and the least recently used entries are evicted
at the limits below.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from gnnsparse._torch_compat import assert_async
from gnnsparse.kernels.memory import check_storage_size, clone_as_tensor, is_capturing
from gnnsparse.kernels.tracing import disable_dispatch, disable_inference_mode, is_symbolic

# One index is converted for two flows, or for the two sizes of a bipartite graph.
MAX_CONVERSIONS_PER_INDEX = 4
MAX_ENTRY_COUNT = 512
# The byte limit is the larger of BASE_BYTE_LIMIT and a multiple of the largest entry, so that a model that alternates
# between several large graphs, such as the edge types of a heterogeneous graph, does not convert them at each step.
BASE_BYTE_LIMIT = 64 << 20
LARGEST_ENTRY_MULTIPLE = 16


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class _Entry:
    __slots__ = ("conversions", "copies", "nbytes", "owner")

    def __init__(self, owner: weakref.ref[Any], copies: list[Tensor]) -> None:
        self.owner, self.copies = owner, copies  # `owner` has the callback that removes this entry
        self.conversions: dict[Hashable, Any] = {}
        self.nbytes = 0


# Both levels list the least recently used item first. Threads need no lock: a race can only repeat a conversion.
_entries: dict[Hashable, _Entry] = {}


@disable_dispatch
def get_cached_conversion[Result: Sized](key: Hashable, build: Callable[..., Result], *indices: Tensor) -> Result:
    """``build(*copies)`` for private copies of ``indices``, computed once for each ``key`` while they are unchanged."""
    # Views such as `edge_index[0]` are new tensors at each call, so the key is the memory. A wrapper subclass has none.
    last = indices[-1]
    owner, layout = (last.untyped_storage(), _get_layout(last)) if type(last) is Tensor else (last, None)
    entry_key = (id(owner), layout, len(indices))
    entry = _entries.pop(entry_key, None)
    if entry is None or not all(map(is_unchanged, indices, entry.copies)):
        entry = _create_entry(entry_key, owner, indices)
    result: Result | None = entry.conversions.pop(key, None)
    is_new = result is None
    if result is None:
        result = _build_conversion(build, entry.copies)
    entry.conversions[key] = result
    _entries[entry_key] = entry
    if is_new:
        _enforce_limits(entry)
    return result


def is_unchanged(index: Tensor, copy: Tensor) -> bool:
    """The validity rule: whether ``index`` still equals the private ``copy`` that was taken from it."""
    check_storage_size(index)
    return index.device == copy.device and not index.is_floating_point() and torch.equal(index, copy)


def assert_unchanged(index: Tensor, copy: Tensor, message: str) -> None:
    """``is_unchanged`` for a compiled or captured graph, which cannot branch on it: a change fails on the device."""
    assert_async((index == copy).all(), message)


def get_cached_bytes() -> int:
    """The size of the cached indices and conversions, without what their patterns cache in turn."""
    return sum(entry.nbytes for entry in list(_entries.values()))


def _get_layout(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


@disable_inference_mode
def _create_entry(entry_key: Hashable, owner: object, indices: tuple[Tensor, ...]) -> _Entry:
    entries = _entries  # module globals may be cleared before the callback runs at exit
    return _Entry(weakref.ref(owner, lambda _: entries.pop(entry_key, None)), list(map(clone_as_tensor, indices)))


@disable_inference_mode
def _build_conversion[Result](build: Callable[..., Result], copies: list[Tensor]) -> Result:
    return build(*copies)


def _enforce_limits(new_entry: _Entry) -> None:
    for key in list(new_entry.conversions)[:-MAX_CONVERSIONS_PER_INDEX]:
        new_entry.conversions.pop(key, None)
    new_entry.nbytes = sum([item.nbytes for item in (*new_entry.copies, *new_entry.conversions.values())])
    sizes = [entry.nbytes for entry in list(_entries.values())]
    excess_count = len(sizes) - MAX_ENTRY_COUNT
    excess_bytes = sum(sizes) - max(BASE_BYTE_LIMIT, LARGEST_ENTRY_MULTIPLE * max(sizes or [0]))
    for key in list(_entries) if excess_count > 0 or excess_bytes > 0 else ():
        if (entry := _entries.pop(key, None)) is not None:
            excess_count, excess_bytes = excess_count - 1, excess_bytes - entry.nbytes
        if excess_count <= 0 and excess_bytes <= 0:
            break


# The reverse direction: code that may write to a tensor, such as a pytree's consumer, gets a copy of a private index.
# There is at most one copy for each private tensor, and it is freed with that tensor.

_public_copies = WeakIdKeyDictionary()
_sources_by_address: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def get_public_copy(private: Tensor) -> Tensor:
    """The same copy at each call until it is modified, because export identifies a tensor by its id."""
    if is_dynamo_compiling():
        return private
    return _public_copies.get(private, private) if is_symbolic(private) else _update_public_copy(private)


@disable_dispatch
def get_source_tensor(tensor: Tensor) -> Tensor:
    """The private tensor if ``tensor`` is its unchanged public copy, and otherwise ``tensor``."""
    private = _sources_by_address.get(tensor.data_ptr())
    if private is None or (tensor.shape, tensor.dtype, tensor.device) != (private.shape, private.dtype, private.device):
        return tensor
    return private if _is_public_copy_valid(tensor, private) else tensor


@disable_dispatch
@disable_inference_mode
def _update_public_copy(private: Tensor) -> Tensor:
    copy: Tensor | None = _public_copies.get(private)
    if copy is None or not _is_public_copy_valid(copy, private):
        if copy is not None:
            _sources_by_address.pop(copy.data_ptr(), None)
        copy = _public_copies[private] = private.clone()
    _sources_by_address[copy.data_ptr()] = private
    return copy


def _is_public_copy_valid(copy: Tensor, private: Tensor) -> bool:
    if not is_capturing(private.device):
        return is_unchanged(copy, private)
    assert_unchanged(copy, private, "the indices of a SparseTensor changed after the CUDA graph was captured")
    return True
