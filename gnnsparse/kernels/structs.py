"""The kernels' argument structs, with the names and field order of their C++ definitions, which document the fields.

tests/kernels/test_structs.py has a C++ compiler check every field's name, offset and kind.
"""

from gnnsparse.kernels.arguments import NULL, FloatBits, Pointer, Struct, define_struct

# csrc/common/plan.h


@define_struct
class Plan(Struct):
    rowptr: Pointer
    col: Pointer
    row_count: int
    nnz: int
    split_length: int
    tasks: Pointer
    task_count: int
    long_rows: Pointer
    long_row_count: int
    col_offsets: Pointer
    tiles: Pointer


@define_struct
class PlanArgs(Struct):
    plan: Plan
    counts: Pointer


@define_struct
class GatherColumnsArgs(Struct):
    plan: Plan
    source_col: Pointer


# csrc/cuda/plan.cu


@define_struct
class ExplicitPlanArgs(Struct):
    plan: Plan
    tasks: Pointer
    tiles: Pointer
    tile_start_count: int


# csrc/common/indices.h


@define_struct
class Indices(Struct):
    data: Pointer
    is_int64: bool


@define_struct
class IndicesArgs(Struct):
    row: Indices
    rowptr: Indices
    col: Indices
    row_count: int
    nnz: int
    rowptr_copy: Pointer
    col_copy: Pointer
    stats: Pointer


# csrc/common/spmm.h


@define_struct
class SpmmArgs(Struct):
    plan: Plan
    reduce: int
    value_is_half: bool
    x_row_count: int
    stride: int
    width: int
    value: Pointer = NULL
    x: Pointer = NULL
    out: Pointer = NULL
    partial: Pointer = NULL
    arrival_counters: Pointer = NULL
    partial_arg_indices: Pointer = NULL
    arg_indices: Pointer = NULL
    entry_ids: Pointer = NULL
    bias: Pointer = NULL
    bias_stride: int = 0
    alpha: FloatBits
    beta: FloatBits


# csrc/common/sddmm.h


@define_struct
class SddmmArgs(Struct):
    plan: Plan
    left_row_count: int
    right_row_count: int
    width: int
    out_is_half: bool
    left: Pointer = NULL
    right: Pointer = NULL
    arg_indices: Pointer = NULL
    out: Pointer = NULL


# csrc/cuda/sddmm.cu


@define_struct
class CudaSddmmArgs(Struct):
    common: SddmmArgs
    partial: Pointer = NULL
    first_slice: int = 0
    end_slice: int = 0


# csrc/cuda/pad.cu


@define_struct
class PadArgs(Struct):
    x: Pointer
    out: Pointer
    row_count: int
    width: int
    stride: int


# csrc/common/dropout.h


@define_struct
class DropoutParams(Struct):
    seed: Pointer
    threshold: int
    scale: FloatBits


@define_struct
class DropoutArgs(Struct):
    x: Pointer
    out: Pointer
    count: int
    mask: Pointer
    reuse_mask: bool
    dropout: DropoutParams


# csrc/common/attention.h


@define_struct
class AttentionArgs(Struct):
    plan: Plan
    pass_id: int
    is_v2: bool
    head_count: int
    width: int
    source_count: int
    target_count: int
    partial_stride: int
    slope: FloatBits
    sources: Pointer
    targets: Pointer
    source_weights: Pointer
    target_weights: Pointer
    log_sums: Pointer
    dropout: DropoutParams
    bias: Pointer
    bias_stride: int
    grad: Pointer
    target_stats: Pointer
    entry_ids: Pointer
    entry_ids_are_int64: bool
    targets_are_sources: bool
    out: Pointer
    score_grads: Pointer
    weight_grad_terms: Pointer
    partial: Pointer
    arrival_counters: Pointer
    edge_values: Pointer
    edge_weights: Pointer
    edge_grad_terms: Pointer


# csrc/common/sample.h


@define_struct
class SampleArgs(Struct):
    graph_rowptr: Indices
    graph_col: Indices
    graph_row_count: int
    graph_column_count: int
    graph_nnz: int
    visited: Pointer
    visited_count: int
    first_target: int
    fanout: int
    replace: bool
    seed: int
    error: Pointer
    rowptr: Pointer = NULL
    marks: Pointer = NULL
    ranks: Pointer = NULL
    first_positions: Pointer = NULL
    entry_ids: Pointer = NULL
    col: Pointer = NULL
    nodes: Pointer = NULL
    step: int = 0
    count: int = 0


# csrc/common/spspmm.h


@define_struct
class Csr(Struct):
    rowptr: Pointer
    col: Pointer
    value: Pointer
    row_count: int
    column_count: int


@define_struct
class Product(Struct):
    a: Csr
    b: Csr
    rowptr: Pointer
    col: Pointer = NULL
    value: Pointer = NULL
    max_nnz: int = 0


@define_struct
class MaskedProduct(Struct):
    left: Csr
    right: Csr
    right_is_transposed: bool
    out: Pointer


# csrc/cpu/spspmm.h


@define_struct
class ProductScratch(Struct):
    per_thread: Pointer
    thread_count: int
    scalar_bytes: int
    row_bitmaps: Pointer


@define_struct
class CountArgs(Struct):
    product: Product
    scratch: ProductScratch
    nnz: Pointer


@define_struct
class FillArgs(Struct):
    product: Product
    scratch: ProductScratch
    reuse_columns: bool


@define_struct
class MaskedArgs(Struct):
    product: MaskedProduct
    mask: Plan
    positions: Pointer
    thread_count: int
    column_count: int


# csrc/cuda/spspmm_pattern.cu


@define_struct
class PatternArgs(Struct):
    product: Product
    wide_rows: Pointer
    counters: Pointer


# csrc/cuda/spspmm.cu


@define_struct
class ValueArgs(Struct):
    product: Product
    nnz: int
    split_length: int


# csrc/cuda/masked_spspmm.cu


@define_struct
class Directory(Struct):
    offsets: Pointer
    column_scale: int


@define_struct
class DirectoryArgs(Struct):
    plan: Plan
    offsets: Pointer
    column_scale: int


@define_struct
class CudaMaskedArgs(Struct):
    product: MaskedProduct
    left: Directory
    right: Directory
    mask_row: Pointer
    mask_col: Pointer
    nnz: int


# csrc/cpu/scatter.h


@define_struct
class ScatterArgs(Struct):
    index: Indices
    item_count: int
    group_count: int
    width: int
    max_group_size: int
    is_max: bool
    x: Pointer
    out: Pointer
    group_too_large: Pointer


# csrc/cuda/scatter.cu


@define_struct
class CudaScatterArgs(Struct):
    index: Indices
    x: Pointer
    out: Pointer
    max_keys: Pointer
    totals: Pointer
    width: int
    step: int = 0
    count: int = 0


# csrc/cpu/sort.h


@define_struct
class SortArgs(Struct):
    keys: Indices
    nnz: int
    bucket_count: int
    others: Indices
    group_starts: Pointer
    group_count: int
    is_int64: bool
    entry_ids: Pointer
    part_count: int
    cursors: Pointer
    starts: Pointer
    sorted_others: Pointer
    permutation: Pointer


# csrc/cpu/expand_rows.h


@define_struct
class ExpandRowsArgs(Struct):
    rowptr: Pointer
    row_count: int
    nnz: int
    row_bytes: int
    x: Pointer
    out: Pointer


# csrc/cpu/transpose.h


@define_struct
class TransposeArgs(Struct):
    row_count: int
    column_count: int
    item_bytes: int
    x: Pointer
    out: Pointer
