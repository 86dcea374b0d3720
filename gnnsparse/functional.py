"""SparseTensor's operations, as functions."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, Concatenate, overload

import torch
from torch import Tensor

from gnnsparse.ops import sddmm as sddmm_op
from gnnsparse.ops.softmax import softmax_rows
from gnnsparse.ops.spmm import spmm_transposed
from gnnsparse.structure import cat as cat_op
from gnnsparse.structure.arguments import get_values_or_ones
from gnnsparse.structure.batches import Batch, is_batched
from gnnsparse.tensor import SparseTensor, as_sparse, is_sparse, validate_sparse


@overload
def matmul(src: SparseTensor, other: Tensor, reduce: str = "sum", *, per_head: bool = False) -> Tensor: ...
@overload
def matmul(
    src: SparseTensor, other: SparseTensor, reduce: str = "sum", *, mask: SparseTensor | None = None
) -> SparseTensor: ...
@overload
def matmul(
    src: Tensor,
    other: Tensor | SparseTensor,
    reduce: str = "sum",
    *,
    mask: SparseTensor | None = None,
    per_head: bool = False,
) -> Any: ...


def matmul(
    src: SparseTensor | Tensor,
    other: Tensor | SparseTensor,
    reduce: str = "sum",
    *,
    mask: SparseTensor | None = None,
    per_head: bool = False,
) -> Tensor | SparseTensor:
    """Computes ``src @ other``, where at least one operand is sparse.

    Args:
        src: Sparse of shape ``(M, N)``, or dense of shape ``(..., N)``. A sparse operand may be a torch sparse tensor;
            with a dense operand, a compressed one may have batch dimensions, which broadcast.
        other: Dense of shape ``(N,)`` or ``(..., N, F)``, or sparse of shape ``(N, K)``.
        reduce: How each row's terms are reduced: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``. Only sparse times dense
            accepts anything but a sum.
        mask: For two sparse operands, a matrix of shape ``(M, K)`` whose entries, and no others, are computed. Its
            values are ignored.
        per_head: If True, the values have shape ``(nnz, H)``, ``other`` has shape ``(N, H, F)``, and each head has its
            own product.

    Returns:
        For a dense ``other``, a tensor of shape ``(M,)`` or ``(..., M, F)``, in which an empty row gives 0. For two
        sparse operands, a sparse matrix of shape ``(M, K)``. For a dense ``src``, a tensor of shape ``(..., K)``.

    >>> adj = SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 3.0]]))
    >>> matmul(adj, torch.tensor([5.0, 1.0]), reduce="max")
    tensor([5., 3.])

    >>> matmul(adj, adj, mask=SparseTensor.from_dense(torch.eye(2))).to_dense()
    tensor([[1., 0.],
            [0., 9.]])

    >>> matmul(torch.eye(2).to_sparse().half(), torch.tensor([5.0, 1.0]).half())
    tensor([5., 1.], dtype=torch.float16)
    """
    if not isinstance(src, SparseTensor):
        if isinstance(src, Tensor) and src.layout is torch.strided and is_sparse(other):
            if reduce not in ("sum", "add") or mask is not None or per_head:
                raise ValueError("dense times sparse is a plain sum: it takes no other reduction, mask or per_head")
            if is_batched(other):
                return _multiply_dense_by_batch(src, Batch.from_tensor(other))
            return as_sparse("other", other).__rmatmul__(src)
        if is_batched(src) and not (is_sparse(other) or per_head or mask is not None):
            batch = Batch.from_tensor(src)
            return batch.apply(partial(SparseTensor._of(batch.pattern, batch.value).matmul, reduce=reduce), other)  # type: ignore[arg-type]
        src = as_sparse("src", src)
    return src.matmul(other, reduce, mask=mask, per_head=per_head)  # type: ignore[call-overload]


def _multiply_dense_by_batch(x: Tensor, batch: Batch) -> Tensor:
    product = partial(spmm_transposed, batch.pattern, batch.value)
    if x.dim() < 2:
        return batch.apply(product, x, transpose=True)
    return batch.apply(product, x.mT, transpose=True).mT.contiguous()


def sddmm(adj: SparseTensor, left: Tensor, right: Tensor) -> SparseTensor:
    """Computes ``left @ right.T`` at the entries of a sparse matrix.

    Args:
        adj: Shape ``(M, N)``. Its values are ignored.
        left: Shape ``(M, F)`` or ``(M, H, F)``.
        right: Shape ``(N, F)`` or ``(N, H, F)``.

    Returns:
        A matrix on the pattern of ``adj``, with values of shape ``(nnz,)`` or ``(nnz, H)``.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> sddmm(SparseTensor.from_dense(torch.tensor([[1, 1], [0, 1]])), x, x).to_dense()
    tensor([[ 5., 11.],
            [ 0., 25.]])
    """
    return validate_sparse("adj", adj).set_value(sddmm_op.sddmm(adj.storage.pattern, left, right))


def softmax(adj: SparseTensor) -> SparseTensor:
    """Computes the softmax over each row's stored entries. Duplicates count separately.

    Args:
        adj: With values of shape ``(nnz,)``, or ``(nnz, H)`` for one softmax per head. A matrix without values gives
            uniform weights.

    Returns:
        A matrix on the pattern of ``adj``, with values of the same shape.

    >>> softmax(SparseTensor.from_dense(torch.tensor([[3.0, 3.0], [0.0, 7.0]]))).to_dense()
    tensor([[0.5000, 0.5000],
            [0.0000, 1.0000]])
    """
    pattern, value = validate_sparse("adj", adj).storage.matrix()
    return adj.set_value(softmax_rows(pattern, get_values_or_ones(pattern, value)))


def cat(tensors: Sequence[SparseTensor], dim: int | Sequence[int]) -> SparseTensor:
    """Concatenates matrices.

    Args:
        tensors: The matrices. If any has values, one without them counts as ones.
        dim: 0 for rows, 1 for columns, ``(0, 1)`` for a block-diagonal matrix, or a dimension of the values.

    Returns:
        A matrix whose other sparse size is the largest among ``tensors``.

    >>> cat([SparseTensor.eye(1), 2 * SparseTensor.eye(1)], dim=(0, 1)).to_dense().tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    if isinstance(tensors, SparseTensor):
        raise TypeError("cat takes a list of matrices; got one SparseTensor")
    matrices = [validate_sparse("each matrix", tensor).storage.matrix() for tensor in tensors]
    return SparseTensor._of(*cat_op.cat(matrices, dim))


def empty_like(
    src: SparseTensor | Tensor, *, dtype: torch.dtype | None = None, requires_grad: bool = False
) -> SparseTensor:
    """Builds a matrix with uninitialized values.

    Args:
        src: A matrix, or a torch sparse tensor.
        dtype: By default that of ``src``.
        requires_grad: Whether the new values require grad.

    Returns:
        A matrix with the pattern, caches and value shape of ``src``.

    >>> empty_like(SparseTensor.eye(3), dtype=torch.int64).nnz()
    3
    """
    return _create_like(torch.empty_like, src, dtype, requires_grad)


def randn_like(
    src: SparseTensor | Tensor, *, dtype: torch.dtype | None = None, requires_grad: bool = False
) -> SparseTensor:
    """Builds a matrix with a standard normal value for each stored entry.

    Args:
        src, dtype, requires_grad: As for :func:`empty_like`.

    Returns:
        A matrix with the pattern, caches and value shape of ``src``.

    >>> randn_like(SparseTensor.eye(3, has_value=False)).storage.value().shape
    torch.Size([3])
    """
    return _create_like(torch.randn_like, src, dtype, requires_grad)


def _create_like(
    fill: Callable[..., Tensor], src: SparseTensor | Tensor, dtype: torch.dtype | None, requires_grad: bool
) -> SparseTensor:
    matrix = as_sparse("src", src)
    return matrix.set_value(
        fill(get_values_or_ones(*matrix.storage.matrix()), dtype=dtype, requires_grad=requires_grad)
    )


def _wrap_method[**Arguments, Result](
    method: Callable[Concatenate[SparseTensor, Arguments], Result],
) -> Callable[Concatenate[SparseTensor, Arguments], Result]:
    """The method as a function whose first argument, ``src``, is validated."""

    def function(src: SparseTensor, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return method(validate_sparse("src", src), *args, **kwargs)

    function.__qualname__ = method.__name__
    description, source_line = inspect.getdoc(method) or "", "Args:\n    src: The matrix.\n"
    has_arguments = "Args:\n" in description
    function.__doc__ = (
        description.replace("Args:\n", source_line) if has_arguments else f"{description}\n\n{source_line}"
    )
    signature = inspect.signature(method)
    first, *others = signature.parameters.values()
    function.__signature__ = signature.replace(parameters=[first.replace(name="src"), *others])  # type: ignore[attr-defined]
    return update_wrapper(function, method, assigned=("__name__",))


t = _wrap_method(SparseTensor.t)
narrow = _wrap_method(SparseTensor.narrow)
__narrow_diag__ = _wrap_method(SparseTensor.__narrow_diag__)
select = _wrap_method(SparseTensor.select)
index_select = _wrap_method(SparseTensor.index_select)
index_select_nnz = _wrap_method(SparseTensor.index_select_nnz)
masked_select = _wrap_method(SparseTensor.masked_select)
masked_select_nnz = _wrap_method(SparseTensor.masked_select_nnz)
permute = _wrap_method(SparseTensor.permute)
remove_diag = _wrap_method(SparseTensor.remove_diag)
set_diag = _wrap_method(SparseTensor.set_diag)
fill_diag = _wrap_method(SparseTensor.fill_diag)
get_diag = _wrap_method(SparseTensor.get_diag)
add = _wrap_method(SparseTensor.add)
add_ = _wrap_method(SparseTensor.add_)
add_nnz = _wrap_method(SparseTensor.add_nnz)
add_nnz_ = _wrap_method(SparseTensor.add_nnz_)
mul = _wrap_method(SparseTensor.mul)
mul_ = _wrap_method(SparseTensor.mul_)
mul_nnz = _wrap_method(SparseTensor.mul_nnz)
mul_nnz_ = _wrap_method(SparseTensor.mul_nnz_)
sum = _wrap_method(SparseTensor.sum)
mean = _wrap_method(SparseTensor.mean)
min = _wrap_method(SparseTensor.min)
max = _wrap_method(SparseTensor.max)
reverse_cuthill_mckee = _wrap_method(SparseTensor.reverse_cuthill_mckee)
random_walk = _wrap_method(SparseTensor.random_walk)
saint_subgraph = _wrap_method(SparseTensor.saint_subgraph)
sample = _wrap_method(SparseTensor.sample)
sample_adj = _wrap_method(SparseTensor.sample_adj)
