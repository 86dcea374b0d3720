from collections.abc import Callable, Iterable

# (instruction set, scalar type, thread count, the packed argument struct as a tuple or list)
type _Kernel = Callable[[int, int, int, Iterable[int]], None]

attention: _Kernel
dropout: _Kernel
gather_columns: _Kernel
indices: _Kernel
masked_spspmm: _Kernel
plan: _Kernel
sample: _Kernel
scatter: _Kernel
sddmm: _Kernel
sort: _Kernel
spmm: _Kernel
expand_rows: _Kernel
spspmm_count: _Kernel
spspmm_fill: _Kernel
transpose: _Kernel

source_digest: str

def get_instruction_sets() -> list[str]: ...
def release_threads() -> None: ...
def get_spspmm_scratch_sizes(column_count: int, nnz: int, scalar_bytes: int, /) -> list[int]: ...
