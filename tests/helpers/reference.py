"""Reference implementations in double-precision PyTorch, and edge-case inputs for them."""

import torch

from gnnsparse import SparseTensor

FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
HALF_DTYPES = [torch.float16, torch.bfloat16]
COMPLEX_DTYPES = [torch.complex64, torch.complex128]
REDUCTIONS = ["sum", "mean", "min", "max"]


def get_test_id(argument):
    return str(argument).removeprefix("torch.")


def to_double(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def spmm(adj, value, x, reduce="sum"):
    """`value` (or None) is in the order of adj.coo(); `x` is (columns, features)."""
    row, col, _ = adj.coo()
    terms = to_double(x)[col] if value is None else to_double(value)[:, None] * to_double(x)[col]
    out = terms.new_zeros(adj.size(0), x.size(1))
    if reduce in ("sum", "mean"):
        out = out.index_add(0, row, terms)
        return out / row.bincount(minlength=adj.size(0)).clamp(min=1)[:, None] if reduce == "mean" else out
    rows = row[:, None].expand_as(terms)
    extrema = out.scatter_reduce(0, rows, terms.detach(), f"a{reduce}", include_self=False)
    entry = torch.arange(len(row), device=row.device)[:, None].where(terms == extrema[row], len(row))
    arg_indices = torch.full_like(out, len(row), dtype=torch.int64).scatter_reduce(0, rows, entry, "amin")
    return torch.cat([terms, terms.new_zeros(1, x.size(1))]).gather(0, arg_indices)


def sddmm(adj, left, right):
    row, col, _ = adj.coo()
    return (to_double(left)[row] * to_double(right)[col]).sum(1)


def spspmm(a, a_value, b, b_value):
    """The product's (row, col, value), sorted and distinct, from a list of all its terms."""
    (a_row, a_col, _), (b_rowptr, b_col, _) = a.coo(), b.csr()
    lengths = b_rowptr.diff()[a_col]
    a_entries = torch.repeat_interleave(lengths)
    b_entries = (
        b_rowptr[a_col][a_entries]
        + torch.arange(len(a_entries), device=a_entries.device)
        - (lengths.cumsum(0) - lengths)[a_entries]
    )
    keys, inverse = (a_row[a_entries] * b.size(1) + b_col[b_entries]).unique(return_inverse=True)
    terms = torch.ones_like(a_entries, dtype=torch.float64)
    for value, entry_ids in ((a_value, a_entries), (b_value, b_entries)):
        terms = terms if value is None else terms * to_double(value)[entry_ids]
    return keys // b.size(1), keys % b.size(1), terms.new_zeros(len(keys)).index_add(0, inverse, terms)


def create_edge_case_pattern(device, row_count=37, column_count=29, long_row_length=4200):
    """Rectangular and shuffled, with duplicates, empty rows and columns, a long row and a long column."""
    lengths = torch.randint(0, 12, (row_count,))
    lengths[[0, 5, row_count - 1]] = 0
    lengths[3], lengths[4] = long_row_length, min(long_row_length, 33)
    row = torch.arange(row_count).repeat_interleave(lengths)
    col = torch.randint(1, column_count, row.shape)
    col[torch.rand(row.shape) < 0.5] = column_count - 1
    shuffle = torch.randperm(len(row))
    return SparseTensor(row=row[shuffle], col=col[shuffle], sparse_sizes=(row_count, column_count)).to(device)


def create_long_row(nnz, device):
    """One row of unweighted entries."""
    return SparseTensor(rowptr=torch.tensor([0, nnz]), col=torch.arange(nnz)).to(device)


def create_small_matrix(device, dtype=torch.float32):
    return SparseTensor.from_dense(torch.tensor([[1, 2], [0, 3]], dtype=dtype, device=device))


def draw_exact(shape, dtype, device):
    """Small multiples of a quarter: sums of their products are exact in fp32, and ties are common."""
    if dtype.is_complex:
        return torch.complex(*(draw_exact(shape, dtype.to_real(), device) for _ in range(2)))
    integers = torch.randint(-8, 9, shape, device=device)
    return (integers / 4).to(dtype) if dtype.is_floating_point else integers.to(dtype)


def assert_rounded_once(actual, expected, magnitude=0):
    """`actual` is `expected` after one rounding, within the error of sums whose terms total `magnitude`."""
    assert actual.shape == expected.shape
    if not (actual.is_floating_point() or actual.is_complex()):
        assert torch.equal(to_double(actual), expected)
        return
    result, accumulator = torch.finfo(actual.dtype), torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    tolerance = result.eps / 2 * expected.abs() + 8 * accumulator.eps * magnitude + result.tiny * result.eps
    error = (to_double(actual) - expected).abs()
    assert bool((error <= tolerance).all()), f"largest error {error.max()}, {(error / tolerance).max()} times the limit"


def assert_valid_pattern(matrix):
    """The indices pass the constructor's validation, are sorted, and agree with the pattern's flags."""
    pattern, (row, col, _) = matrix.storage.pattern, matrix.coo()
    assert (pattern.rowptr.dtype, pattern.col.dtype) == (torch.int64, torch.int32)
    assert pattern.rowptr.is_contiguous() and pattern.col.is_contiguous()
    rebuilt = SparseTensor(rowptr=pattern.rowptr, col=col, sparse_sizes=matrix.sparse_sizes())
    assert torch.equal(rebuilt.storage.col(), col)
    keys = row * matrix.size(1) + col
    assert not pattern.is_distinct or len(keys.unique()) == len(keys)
    assert not pattern.is_symmetric or torch.equal((col * matrix.size(1) + row).sort().values, keys)


def densify(matrix):
    row, col, value = matrix.coo()
    value = torch.ones_like(row, dtype=torch.float64) if value is None else to_double(value)
    return value.new_zeros(matrix.sizes()).index_put((row, col), value, accumulate=True)


def assert_matches_dense(sparse_function, dense_function, *operands):
    """The same result, and the same gradients to all values, as on the dense form of each sparse operand."""
    actual = sparse_function(*operands)
    if isinstance(actual, SparseTensor):
        assert_valid_pattern(actual)
        actual = densify(actual)
    expected = dense_function(
        *(densify(operand) if isinstance(operand, SparseTensor) else operand for operand in operands)
    )
    torch.testing.assert_close(to_double(actual), expected)
    tensors = [operand.storage.value() if isinstance(operand, SparseTensor) else operand for operand in operands]
    if leaves := [operand for operand in tensors if operand is not None and operand.requires_grad]:
        weights = draw_exact(expected.shape, expected.dtype, expected.device)
        torch.testing.assert_close(
            *(torch.autograd.grad(out, leaves, weights) for out in (to_double(actual), expected))
        )


def softmax(adj, scores):
    """`scores` is (nnz, heads), in the order of adj.coo()."""
    row, scores = adj.storage.row(), to_double(scores)
    by_row = scores.new_zeros(adj.size(0), scores.size(1))
    row_maxima = by_row.scatter_reduce(0, row[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    weights = (scores - row_maxima[row]).exp()
    return weights / by_row.index_add(0, row, weights)[row]


def attention(adj, sources, targets, source_weights, target_weights, slope, factors=1):
    """GAT's attention or, without `target_weights`, GATv2's. `factors` multiply the attention weights."""
    (row, col, _), activation = adj.coo(), torch.nn.LeakyReLU(slope)
    sources, targets = to_double(sources)[col], to_double(targets)[row]
    if target_weights is None:
        scores = (activation(sources + targets) * source_weights).sum(-1)
    else:
        scores = activation((sources * source_weights + targets * target_weights).sum(-1))
    terms = (softmax(adj, scores) * factors)[..., None] * sources
    return terms.new_zeros(adj.size(0), *terms.shape[1:]).index_add(0, row, terms)
