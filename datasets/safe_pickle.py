"""Unpickles arrays and containers through an allow-list, so that a file cannot execute code."""

import codecs
import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np


class PickledCsr:
    """Receives the fields of a SciPy CSR matrix, so that SciPy's C code never sees unvalidated indices."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    _shape: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape


def _create_dtype(name: str, align: int, copy: int) -> np.dtype:
    # Python 2 wrote the flags as 0 and 1, which NumPy 2.4 warns about.
    return np.dtype(name, align=bool(align), copy=bool(copy))


# Both functions are private, and their module was renamed in NumPy 2.
_reconstruct_array = np.empty(0).__reduce__()[0]
_array_from_buffer = np.empty(1).__reduce_ex__(5)[0]  # protocol 5, the default since Python 3.14

# Where two names map to one object, the first is the legacy name and the second the current one.
_ALLOWED_GLOBALS: dict[str, object] = {
    "__builtin__.list": list,
    "builtins.list": list,
    "_codecs.encode": codecs.encode,  # bytes, in protocol 2
    "collections.defaultdict": collections.defaultdict,
    "numpy.dtype": _create_dtype,
    "numpy.ndarray": np.ndarray,
    "numpy.core.multiarray._reconstruct": _reconstruct_array,
    "numpy._core.multiarray._reconstruct": _reconstruct_array,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "scipy.sparse._csr.csr_array": PickledCsr,
    "scipy.sparse.csr.csr_matrix": PickledCsr,
    "scipy.sparse._csr.csr_matrix": PickledCsr,
}


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{module}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{qualified_name!r} is not allowed: only arrays and containers are unpickled")
        return _ALLOWED_GLOBALS[qualified_name]


def load_pickle(path: str | Path) -> Any:
    """Load a Python 2 or 3 pickle that consists of NumPy arrays, CSR matrices and built-in containers."""
    with Path(path).open("rb") as file:
        return _AllowListUnpickler(file, encoding="latin1").load()
