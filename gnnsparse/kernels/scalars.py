"""The scalar types that the kernels are compiled for."""

import torch

# Their names in csrc/common/scalar.h, in the order of ScalarType in csrc/cpu/kernels.h.
SCALAR_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "i64",
    torch.complex64: "Complex64",
    torch.complex128: "Complex128",
}
HALF_TYPES = frozenset({torch.float16, torch.bfloat16})


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of ``dtype`` are accumulated."""
    if dtype in HALF_TYPES:
        return torch.float32
    return dtype if dtype in SCALAR_TYPES else torch.int64


def get_type_name(dtype: torch.dtype | None) -> str:
    """The C++ name of ``dtype``. None, for an operand of implicit ones, is ``void``."""
    return "void" if dtype is None else SCALAR_TYPES[dtype]
