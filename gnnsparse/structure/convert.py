"""Converts index tensors that a caller owns to patterns, through the index cache."""

from typing import NamedTuple

from torch import Tensor

from gnnsparse.index_cache import get_cached_conversion, get_source_tensor
from gnnsparse.kernels.tracing import disable_dispatch
from gnnsparse.pattern import Pattern, find_pattern_by_storage
from gnnsparse.structure.build import build_pattern, check_edge_index

FLOWS = ("source_to_target", "target_to_source")
type Shape = tuple[int | None, int | None]
type Conversion = tuple[Pattern, Tensor | None]


class CachedPattern(NamedTuple):
    pattern: Pattern
    order: Tensor | None  # each entry's position in the input, or None if the input was sorted

    @property
    def nbytes(self) -> int:
        return self.pattern.rowptr.nbytes + self.pattern.col.nbytes + (0 if self.order is None else self.order.nbytes)


def validate_flow(flow: str) -> str:
    if flow not in FLOWS:
        raise ValueError(f"flow must be one of {', '.join(FLOWS)}; got {flow!r}")
    return flow


@disable_dispatch
def convert_edge_index(edge_index: Tensor, shape: Shape, flow: str) -> Conversion:
    """The (targets, sources) pattern, and each entry's position in ``edge_index``."""
    check_edge_index(edge_index)

    def build(edges: Tensor) -> CachedPattern:
        source, target = edges if validate_flow(flow) == "source_to_target" else edges.flip(0)
        try:
            return CachedPattern(*build_pattern(target, None, source, shape))
        except (TypeError, ValueError) as error:
            raise type(error)(f"bad edge_index (rows are its targets, columns its sources): {error}") from None

    return get_cached_conversion((flow, shape), build, edge_index)


def convert_coo_indices(indices: Tensor, shape: Shape) -> Conversion:
    """The pattern of a torch COO tensor's ``(2, nnz)`` indices, and each entry's position in them."""
    return get_cached_conversion(
        ("coo", shape), lambda copy: CachedPattern(*build_pattern(copy[0], None, copy[1], shape)), indices
    )


def convert_compressed_indices(rowptr: Tensor, col: Tensor, shape: Shape) -> Conversion:
    """The pattern of CSR indices whose rows need not be sorted, and each entry's position in ``col``."""

    def build(rowptr_copy: Tensor, col_copy: Tensor) -> CachedPattern:
        return CachedPattern(*build_pattern(None, rowptr_copy, col_copy, shape))

    return get_cached_conversion(("csr", shape), build, rowptr, col)


@disable_dispatch
def convert_csr(rowptr: Tensor, col: Tensor, row_count: int, column_count: int) -> Pattern:
    """The pattern that owns these tensors or, if there is none, a validated copy of them."""
    pattern = find_pattern_by_storage(get_source_tensor(rowptr), get_source_tensor(col), column_count)
    if pattern is not None and pattern.row_count == row_count:
        return pattern
    pattern, order = convert_compressed_indices(rowptr, col, (row_count, column_count))
    if order is not None:
        raise ValueError("col must be sorted within each row, as in a SparseTensor")
    return pattern
