"""The argument structs in Python against their C++ definitions, as a C++ compiler lays them out."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from gnnsparse.kernels import attention, indices, sample, scatter, spmm, structs
from gnnsparse.kernels.arguments import LAYOUTS, FloatBits, Pointer, get_field_index

CSRC = Path(__file__).parents[2] / "csrc"
CUDA_SOURCE = "\n".join(path.read_text() for path in sorted(CSRC.glob("cuda/*.cu")))
STRUCT_LAYOUTS = {struct.__name__: layout for struct, layout in LAYOUTS.items()}
PRELUDE = """
#include <cstddef>
#include <type_traits>
#include "cpu/kernels.h"
using T = float;
using A = float;
template <class F> constexpr bool is_pointer = std::is_pointer_v<F>;
template <class F> constexpr bool is_float = std::is_floating_point_v<F> || std::is_union_v<F>;
template <class F> constexpr bool is_integer = std::is_integral_v<F> || std::is_enum_v<F>;
"""
PREDICATES = {Pointer: "is_pointer", FloatBits: "is_float", int: "is_integer", bool: "is_integer"}


def compile_assertions(conditions):
    """Returns the compiler's errors for a `static_assert` of each condition, or an empty string."""
    # A host compiler cannot include a .cu file, so the definitions are copied out of them.
    names = "|".join(["ScatterStep", *STRUCT_LAYOUTS])
    definitions = re.findall(rf"^(?:struct|enum class) (?:{names}) [^;]*?\{{.*?\}};", CUDA_SOURCE, re.M | re.S)
    source = "\n".join([PRELUDE, *definitions, *(f'static_assert({text}, "{text}");' for text in conditions)])
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return result.stderr if result.returncode else ""


def generate_layout_conditions(name, layout):
    yield f"sizeof({name}) == {8 * len(layout)}"
    for index, (path, annotation) in enumerate(layout.items()):
        field = f"{name}{{}}.{path}"
        yield f"offsetof({name}, {path}) == {8 * index} && sizeof({field}) == 8"
        yield f"{PREDICATES[annotation]}<decltype({field})>"


def test_every_field_has_the_offset_and_kind_of_its_cpp_definition():
    conditions = [text for item in STRUCT_LAYOUTS.items() for text in generate_layout_conditions(*item)]
    assert compile_assertions(conditions) == ""


def test_swapped_fields_are_detected():
    layout = {"x": Pointer, "out": Pointer, "width": int, "row_count": int, "stride": int}
    assert "offsetof(PadArgs, width) == 16" in compile_assertions(generate_layout_conditions("PadArgs", layout))


def test_every_kernel_has_a_python_struct():
    cpu_structs = re.findall(r"launch<(\w+)>", (CSRC / "cpu" / "module.cpp").read_text())
    cuda_structs = re.findall(r"__global__[^{]*\(const (\w+) args\)", CUDA_SOURCE)
    assert len(cuda_structs) == CUDA_SOURCE.count("__global__")
    assert {*cpu_structs, *cuda_structs} == {name for name in STRUCT_LAYOUTS if name.endswith("Args")}


def test_enumerations_and_constants_match_their_cpp_definitions():
    conditions = [f"i64(Reduce::{name}) == {index}" for index, name in enumerate(spmm.REDUCTIONS)]
    conditions += [f"i64(Pass::{name}) == {index}" for index, name in enumerate(attention.PASSES)]
    for step in (*sample.SampleStep, *scatter.ScatterStep):
        conditions.append(f"i64({type(step).__name__}::{step.name.lower()}) == {step.value}")
    conditions += generate_layout_conditions("IndexStats", dict.fromkeys(indices.IndexStats._fields, int))
    conditions.append(f"kMaxSortedRowLength == {sample.MAX_SORTED_ROW_LENGTH}")
    conditions.append(f"sizeof(TargetStats<float>) == {4 * attention.TARGET_STATS_SCALARS}")
    assert compile_assertions(conditions) == ""


def test_constructor_flattens_nested_structs_and_applies_defaults():
    args = structs.CudaScatterArgs(
        width=7, totals=6, max_keys=5, out=4, x=3, index=structs.Indices(is_int64=True, data=2), count=9
    )
    assert args == (2, 1, 3, 4, 5, 6, 7, 0, 9)
    assert args[get_field_index(structs.CudaScatterArgs, "index.data")] == 2


def test_constructor_rejects_missing_unknown_and_positional_fields():
    with pytest.raises(TypeError, match=r"Indices.*missing.*is_int64"):
        structs.Indices(data=0)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'size'"):
        structs.Indices(data=0, is_int64=False, size=0)
    with pytest.raises(TypeError, match="positional"):
        structs.Indices(0, False)
