"""Launches sparse times sparse (csrc/common/spspmm.h)."""

from functools import cache

import torch
from torch import Tensor

from gnnsparse.kernels import _cpu, cpu, structs
from gnnsparse.kernels.capacity import allocate_entries, get_max_nnz
from gnnsparse.kernels.csr import Csr
from gnnsparse.kernels.cuda.compiler import Variant, create_variant
from gnnsparse.kernels.cuda.launch import BLOCK, WARP, get_device_properties, get_kernel
from gnnsparse.kernels.memory import Counters, get_address
from gnnsparse.kernels.plan import compute_split_length
from gnnsparse.kernels.scalars import get_accumulator_dtype, get_type_name
from gnnsparse.kernels.tracing import disable_dispatch

# A small result gets shorter splits, so that its most expensive rows do not finish long after the rest.
CUDA_SPLIT_LENGTH_RANGE, CUDA_TARGET_SPLIT_COUNT = (64, 512), 1 << 15
COUNTER_COUNT = 4  # members of Counter in csrc/cuda/spspmm_pattern.cu
WIDE_BLOCK = 256
WIDE_BLOCKS_PER_PROCESSOR = 4  # limited by an H100's shared memory
CPU_COLUMNS_PER_ENTRY = 2
CPU_SMALL_COLUMN_COUNT = 1 << 16
CPU_ENTRIES_PER_CHUNK = 1 << 22


@disable_dispatch
def spspmm(
    a: Csr, b: Csr, dtype: torch.dtype | None, cached_pattern: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The product's rowptr, col and values in ``dtype`` (None for no values).

    ``cached_pattern`` is the (rowptr, col) of a previous product of the same two patterns.
    """
    if a.col.size(0) == 0 or b.col.size(0) == 0:
        value = None if dtype is None else a.col.new_empty(0, dtype=dtype)
        return torch.zeros_like(a.rowptr), a.col.new_empty(0), value
    product = _CpuProduct(a, b, dtype) if a.col.is_cpu else _CudaProduct(a, b)
    value_dtypes = () if dtype is None else (dtype,)
    if cached_pattern is None:
        dtypes = (torch.int32, *value_dtypes)
        rowptr, nnz = product.count_entries(get_max_nnz(a.col.device, dtypes))
        col, *values = allocate_entries(rowptr, nnz, dtypes)
    else:
        rowptr, col = cached_pattern
        values = allocate_entries(rowptr, col.size(0), value_dtypes)
    value = values[0] if values else None
    product.fill_entries(rowptr, col, value, reuse_columns=cached_pattern is not None)
    return rowptr, col, value


def has_few_columns(column_count: int, nnz: int) -> bool:
    """Whether a dense array of ``column_count`` elements per CPU thread is small relative to the operands."""
    return column_count <= max(CPU_COLUMNS_PER_ENTRY * nnz, CPU_SMALL_COLUMN_COUNT)


def _pack_product(
    a: Csr, b: Csr, rowptr: Tensor, col: Tensor | None = None, value: Tensor | None = None, max_nnz: int = 0
) -> structs.Product:
    return structs.Product(
        a=a.pack_args(),
        b=b.pack_args(),
        rowptr=rowptr.data_ptr(),
        col=get_address(col),
        value=get_address(value),
        max_nnz=max_nnz,
    )


class _CpuProduct:
    def __init__(self, a: Csr, b: Csr, dtype: torch.dtype | None) -> None:
        self.dtype = dtype or torch.float32
        accumulator_dtype, b_nnz = get_accumulator_dtype(self.dtype), b.col.size(0)
        self.used_columns: Tensor | None = None
        if not has_few_columns(b.column_count, b_nnz):
            self.used_columns, renumbered = b.col.unique(return_inverse=True)
            b = b._replace(col=renumbered.int(), column_count=self.used_columns.size(0))
        if dtype is not None and b.value is None:  # removes a branch from the innermost loop
            b = b._replace(value=torch.ones_like(b.col, dtype=accumulator_dtype))
        self.a, self.b = a.widen_values(), b.widen_values()

        thread_count, scalar_bytes = torch.get_num_threads(), accumulator_dtype.itemsize
        thread_bytes, bitmap_word_count = _cpu.get_spspmm_scratch_sizes(b.column_count, b_nnz, scalar_bytes)
        self.memory = b.col.new_empty(thread_count * thread_bytes + 8 * bitmap_word_count, dtype=torch.uint8)
        address = self.memory.data_ptr()
        self.scratch = structs.ProductScratch(
            per_thread=address,
            thread_count=thread_count,
            scalar_bytes=scalar_bytes,
            row_bitmaps=address + thread_count * thread_bytes,
        )

    def count_entries(self, max_nnz: int) -> tuple[Tensor, int]:
        rowptr, nnz = torch.empty_like(self.a.rowptr), Counters(self.a.col, 1)
        product = _pack_product(self.a, self.b, rowptr, max_nnz=max_nnz)
        args = structs.CountArgs(product=product, scratch=self.scratch, nnz=nnz.address)
        cpu.run_kernel(_cpu.spspmm_count, self.dtype, args)
        return rowptr, nnz.read()[0]

    def fill_entries(self, rowptr: Tensor, col: Tensor, value: Tensor | None, reuse_columns: bool) -> None:
        if self.used_columns is not None and reuse_columns:
            col = torch.searchsorted(self.used_columns, col, out_int32=True)
        product = _pack_product(self.a, self.b, rowptr, col, value)
        args = structs.FillArgs(product=product, scratch=self.scratch, reuse_columns=reuse_columns)
        cpu.run_kernel(_cpu.spspmm_fill, self.dtype, args)
        if self.used_columns is not None and not reuse_columns:
            for chunk in col.split(CPU_ENTRIES_PER_CHUNK):  # in chunks, to avoid a second copy of col
                chunk.copy_(self.used_columns.index_select(0, chunk))


class _CudaProduct:
    def __init__(self, a: Csr, b: Csr) -> None:
        self.a, self.b, self.device = a, b, a.col.get_device()
        self.wide_row_count = a.row_count  # an upper bound until count_entries has run

    def count_entries(self, max_nnz: int) -> tuple[Tensor, int]:
        # One allocation for rowptr, the counters and wide_rows, since a small product is bound by the number of calls.
        row_count = self.a.row_count
        memory = self.a.rowptr.new_zeros(row_count + 1 + COUNTER_COUNT + (row_count + 1) // 2)
        rowptr = memory[: row_count + 1]
        self.counters_address = memory.data_ptr() + 8 * (row_count + 1)
        self._find_columns(_pack_product(self.a, self.b, rowptr, max_nnz=max_nnz), fill=False)
        rowptr.cumsum_(0)
        nnz, self.wide_row_count = memory[row_count : row_count + 2].tolist()
        return rowptr, nnz

    def fill_entries(self, rowptr: Tensor, col: Tensor, value: Tensor | None, reuse_columns: bool) -> None:
        product = _pack_product(self.a, self.b, rowptr, col, value)
        if not reuse_columns:
            self._find_columns(product, fill=True)
        if value is not None:
            nnz = col.size(0)
            split_length = compute_split_length(nnz, CUDA_TARGET_SPLIT_COUNT, *CUDA_SPLIT_LENGTH_RANGE)
            warp_count = -(-nnz // split_length) + self.a.row_count
            dtypes = (None if matrix.value is None else matrix.value.dtype for matrix in (self.a, self.b))
            args = structs.ValueArgs(product=product, nnz=nnz, split_length=split_length)
            get_kernel(get_value_variant(value.dtype, *dtypes), "spspmm", self.device).launch(warp_count * WARP, args)

    def _find_columns(self, product: structs.Product, fill: bool) -> None:
        variant, counters = get_pattern_variant(fill), self.counters_address
        args = structs.PatternArgs(product=product, wide_rows=counters + 8 * COUNTER_COUNT, counters=counters)
        get_kernel(variant, "sort_rows", self.device).launch(self.a.row_count * WARP, args)
        processor_count = get_device_properties(self.device).multi_processor_count
        block_count = min(self.wide_row_count, WIDE_BLOCKS_PER_PROCESSOR * processor_count)
        get_kernel(variant, "bitmap_rows", self.device).launch(block_count * WIDE_BLOCK, args, block_size=WIDE_BLOCK)


@cache
def get_pattern_variant(fill: bool) -> Variant:
    return create_variant("spspmm_pattern", FILL=int(fill), BLOCK=BLOCK, WIDE_BLOCK=WIDE_BLOCK)


@cache
def get_value_variant(dtype: torch.dtype, a_dtype: torch.dtype | None, b_dtype: torch.dtype | None) -> Variant:
    types = {"SCALAR": get_type_name(dtype), "A_VALUE": get_type_name(a_dtype), "B_VALUE": get_type_name(b_dtype)}
    return create_variant("spspmm", **types, MAX_SPLIT_LENGTH=CUDA_SPLIT_LENGTH_RANGE[1], BLOCK=BLOCK)
