"""Random inputs. Hypothesis draws their shapes and a seed, and torch generates the elements, which is much faster."""

from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import strategies as st

from gnnsparse import SparseTensor
from gnnsparse.kernels import cpu, plan
from reference import COMPLEX_DTYPES, FLOAT_DTYPES, draw_exact

DTYPES = [*FLOAT_DTYPES, *COMPLEX_DTYPES, torch.int64, torch.int32]
SIZES = st.integers(0, 9) | st.sampled_from([33, 64, 70])
WIDTHS = st.integers(0, 20) | st.sampled_from([31, 32, 33, 47, 64, 100, 104, 129, 208, 257])
NNZ_COUNTS = st.integers(0, 40) | st.sampled_from([300, 1500])
THREAD_COUNTS = st.integers(1, 3)


@contextmanager
def draw_cpu_configuration(data):
    """Applies a random instruction set, thread count, seed and row split length. A short length splits small rows."""
    thread_count = torch.get_num_threads()
    cpu.use_instruction_set(data.draw(st.sampled_from(cpu.INSTRUCTION_SETS[::-1])))
    torch.set_num_threads(data.draw(THREAD_COUNTS))
    torch.manual_seed(data.draw(st.integers(0, 2**32)))
    try:
        with mock.patch.object(plan, "CPU_SPLIT_LENGTH", data.draw(st.sampled_from([plan.CPU_SPLIT_LENGTH, 4, 32]))):
            yield data.draw
    finally:
        cpu.use_instruction_set(cpu.INSTRUCTION_SETS[-1])
        torch.set_num_threads(thread_count)


def one_of(*choices):
    return st.sampled_from(choices)


@st.composite
def index_tensors(draw, size, count):
    """`count` indices below `size`: uniform, or with half of them equal."""
    index = torch.randint(max(size, 1), (count,))
    return (
        index.masked_fill(torch.rand(count) < 0.5, draw(st.integers(0, size - 1)))
        if count and draw(st.booleans())
        else index
    )


@st.composite
def patterns(draw, row_count=None, column_count=None, nnz_counts=NNZ_COUNTS):
    row_count = draw(SIZES) if row_count is None else row_count
    column_count = (row_count if draw(st.booleans()) else draw(SIZES)) if column_count is None else column_count
    count = draw(nnz_counts) if row_count and column_count else 0
    adj = SparseTensor(
        row=draw(index_tensors(row_count, count)),
        col=draw(index_tensors(column_count, count)),
        sparse_sizes=(row_count, column_count),
    )
    structure = draw(one_of(*["symmetric"] * (row_count == column_count), "duplicates", "distinct"))
    return adj if structure == "duplicates" else adj.coalesce() if structure == "distinct" else adj.to_symmetric()


@st.composite
def tensors(draw, shape, dtype, generate=draw_exact):
    """A tensor with random strides, which requires grad if its dtype allows that."""
    layout = draw(one_of("contiguous", "offset", "reversed", "strided"))
    if layout == "offset":
        x = generate((torch.Size(shape).numel() + 1,), dtype, "cpu")[1:].view(shape)
    elif layout == "reversed":
        x = generate(shape[::-1], dtype, "cpu").permute(*reversed(range(len(shape))))
    else:
        x = generate(shape, dtype, "cpu") if layout == "contiguous" else generate((*shape, 2), dtype, "cpu")[..., 0]
    return x.requires_grad_(dtype.is_floating_point or dtype.is_complex)


@st.composite
def matrices(draw, dtype, row_count=None, column_count=None, nnz_counts=NNZ_COUNTS):
    """A dtype of None gives a matrix without values."""
    adj = draw(patterns(row_count, column_count, nnz_counts))
    return adj if dtype is None else adj.set_value(draw(tensors((adj.nnz(),), dtype)))


def draw_normal(shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)
