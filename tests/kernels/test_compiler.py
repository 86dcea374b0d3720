"""Compiles every CUDA kernel with NVRTC, which needs no GPU."""

import itertools

import pytest
import torch

from gnnsparse.kernels import attention, dropout, indices, masked_spspmm, plan, sample, scatter, sddmm, spmm, spspmm
from gnnsparse.kernels.cuda import compiler, rows
from gnnsparse.kernels.scalars import SCALAR_TYPES, get_accumulator_dtype

pytestmark = pytest.mark.usefixtures("nvrtc")
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPARSE_KERNEL_CACHE", str(tmp_path / "kernels"))


def generate_variants():
    """Every kernel with every dtype and reduction. The lane layouts are assigned round-robin."""
    yield from (plan.PLAN_VARIANT, indices.VARIANT, sample.VARIANT)
    yield from itertools.starmap(scatter.get_cuda_variant, itertools.product(scatter.CUDA_DTYPES, [False, True]))
    yield from map(spspmm.get_pattern_variant, [False, True])
    yield from (rows.get_pad_variant(size, items) for size, items in [(2, 8), (4, 4), (4, 2), (8, 2)])
    lane_counts, padding_flags = itertools.cycle([1, 2, 4, 8, 16, 32, 8]), itertools.cycle([False, True, False])
    block_sizes = itertools.cycle([128, 128, 128, rows.DENSE_BLOCK])
    head_widths = itertools.cycle([64, 8, 40, 1, 6])
    for dtype in SCALAR_TYPES:
        if dtype.is_floating_point:
            yield dropout.get_cuda_variant(dtype)
            for name, is_v2, has_edge_term in itertools.product(attention.PASSES, [False, True], [False, True]):
                width = next(head_widths)
                yield attention.get_cuda_variant(
                    dtype, name, is_v2, width <= 8, has_edge_term, attention.select_head_shape(dtype, width)
                )
        yield spspmm.get_value_variant(dtype, dtype, None)
        yield spspmm.get_value_variant(dtype, None, get_accumulator_dtype(dtype))
        yield from (
            masked_spspmm.get_cuda_variant(get_accumulator_dtype(dtype), transposed) for transposed in (False, True)
        )
        items = itertools.cycle([count for count in (8, 4, 2, 1) if count * dtype.itemsize <= 16])
        dtypes = dict.fromkeys([dtype, get_accumulator_dtype(dtype)])
        reductions = ["sum"] + ["min", "max"] * (not dtype.is_complex) + ["selected"] * dtype.is_floating_point
        for value_dtype, reduce in itertools.product([None, *dtypes], reductions):
            yield spmm.get_cuda_variant(
                dtype,
                value_dtype,
                reduce,
                rows.KernelShape(next(items), next(lane_counts), next(padding_flags), next(block_sizes)),
            )
        yield from (spmm.get_spmv_variant(dtype, value_dtype) for value_dtype in (None, get_accumulator_dtype(dtype)))
        for out_dtype, has_arg_indices in itertools.product(dtypes, {False, dtype.is_floating_point}):
            yield sddmm.get_cuda_variant(
                dtype,
                out_dtype,
                rows.KernelShape(next(items), next(lane_counts), False, next(block_sizes)),
                has_arg_indices,
            )


@pytest.mark.parametrize(("architecture", "step"), [(compiler.OLDEST_ARCHITECTURE, 5), (90, 1)])
def test_every_kernel_compiles(architecture, step):
    compiled, by_source = set(), itertools.groupby(sorted(generate_variants()), lambda variant: variant.source)
    for variant in [variant for _, source_variants in by_source for variant in list(source_variants)[::step]]:
        assert compiler.get_cubin(variant, architecture).startswith(ELF)
        compiled.add(f"cuda/{variant.source}.cu")
    assert compiled == {name for name in compiler.read_sources() if name.endswith(".cu")}


def test_compile_error_includes_the_nvrtc_log():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile cuda/spmm\.cu.*error"):
        compiler.get_cubin(spmm.get_cuda_variant(torch.float32, None, "median", rows.KernelShape(4, 8, False)), 90)
