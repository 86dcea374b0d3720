"""The storage format of a feature matrix."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gnnsparse import SparseTensor

MIN_DENSE_FRACTION = 0.1  # with a smaller fraction of non-zeros, features are stored as a SparseTensor


def compact_features(x: np.ndarray | scipy.sparse.csr_array) -> Tensor | SparseTensor:
    """Return the (N, features) matrix in float32, sparse if that saves work."""
    min_dense_nnz = MIN_DENSE_FRACTION * x.shape[0] * x.shape[1]
    if not isinstance(x, np.ndarray) and x.nnz >= min_dense_nnz:
        x = x.toarray()
    if isinstance(x, np.ndarray) and np.count_nonzero(x) >= min_dense_nnz:
        return torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))
    return SparseTensor.from_scipy(scipy.sparse.csr_array(x.astype(np.float32)))
