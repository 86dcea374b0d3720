"""Conversions to and from SciPy, which is imported only when one is called. No memory is shared."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnsparse.kernels.capacity import check_rows_fit
from gnnsparse.kernels.scalars import HALF_TYPES
from gnnsparse.pattern import Pattern, narrow_index_dtype
from gnnsparse.structure.arguments import check_sizes, get_values_or_ones, is_csc_layout
from gnnsparse.structure.blocks import Blocksize, validate_blocksize


def to_scipy(
    pattern: Pattern,
    value: Tensor | None,
    layout: str | None,
    dtype: torch.dtype | None,
    blocksize: Blocksize | None = None,
) -> Any:
    import scipy.sparse

    if layout == "bsr":
        block = validate_blocksize(1 if blocksize is None else blocksize, pattern)
        return to_scipy(pattern, value, "csr", dtype).tobsr(block)
    if layout not in (None, "coo", "csr", "csc"):
        raise ValueError(f"layout must be 'coo', 'csr', 'csc' or 'bsr'; got {layout!r}")
    if blocksize is not None:
        raise ValueError(f"only the layout 'bsr' has a blocksize; got layout {layout!r}")
    shape, value = (pattern.row_count, pattern.column_count), get_values_or_ones(pattern, value, dtype)
    if is_csc_layout(layout):
        value, pattern = value.index_select(0, pattern.get_csc_order()), pattern.transposed()
    data, col = values_to_numpy(value), _to_numpy(pattern.col)
    if layout in (None, "coo"):
        return scipy.sparse.coo_matrix((data, (pattern.row().cpu().numpy(), col)), shape)
    compressed = scipy.sparse.csr_matrix if layout == "csr" else scipy.sparse.csc_matrix
    return compressed((data, col, _to_numpy(narrow_index_dtype(pattern.rowptr, pattern.nnz))), shape)


def values_to_numpy(value: Tensor) -> np.ndarray:
    if value.dim() != 1:
        raise ValueError(f"SciPy takes one value for each entry; got values of shape {tuple(value.shape)}")
    return _to_numpy(value.float() if value.dtype in HALF_TYPES else value)  # scipy.sparse has no half types


def validate_scipy(mat: Any) -> Any:
    import scipy.sparse

    if not scipy.sparse.issparse(mat) or mat.ndim != 2:
        actual = f"shape {mat.shape}" if scipy.sparse.issparse(mat) else type(mat).__name__
        raise TypeError(f"expected a SciPy sparse matrix or array with two dimensions; got {actual}")
    try:
        _check_indices(mat)
    except ValueError as error:
        raise ValueError(f"this SciPy matrix is damaged: {error}") from None
    return mat


def convert_to_csr(mat: Any) -> Any:
    row_count, column_count = validate_scipy(mat).shape
    check_sizes(row_count, column_count)
    check_rows_fit(torch.device("cpu"), row_count)
    return mat.tocsr()


def _check_indices(mat: Any) -> None:
    """SciPy's conversions do not validate indices, and neither do ``load_npz`` and in-place changes."""
    if mat.format == "coo":
        type(mat)((mat.data, (mat.row, mat.col)), mat.shape)
    elif mat.format in ("csr", "csc", "bsr"):
        if (mat.indptr[1:] < mat.indptr[:-1]).any():  # SciPy skips this if the last pointer is 0
            raise ValueError("indptr must be non-decreasing")
        copy.copy(mat).check_format(full_check=True)  # it may replace the arrays


def from_numpy(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.copy())


def _to_numpy(tensor: Tensor) -> np.ndarray:
    array = tensor.numpy(force=True)
    return array.copy() if tensor.is_cpu else array
