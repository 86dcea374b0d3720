"""Makes a sum over sampled neighbours an unbiased estimate of the sum over all neighbours."""

from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.pattern import Pattern
from gnnsparse.tensor import SparseTensor


def get_sampling_factors(pattern: Pattern, entry_count: Tensor) -> Tensor:
    """Return d / k for each row that holds k of its node's ``entry_count`` d."""
    return entry_count / pattern.rowcount().clamp_(min=1)


def rescale_unweighted_sample(block: Block) -> SparseTensor:
    """A block transform that replaces the values by the sampling factors."""
    pattern = block.adj.storage.pattern
    entry_count = block.targets(block.gather_degrees(_count_entries)).squeeze(1)
    return SparseTensor._of(pattern, get_sampling_factors(pattern, entry_count).index_select(0, pattern.row()))


def rescale_weighted_sample(block: Block) -> SparseTensor:
    """A block transform that multiplies the values by the sampling factors."""
    pattern, factors = rescale_unweighted_sample(block).storage.matrix()
    assert factors is not None
    value = block.adj.storage.read_value()
    return SparseTensor._of(pattern, factors if value is None else factors * value)


def _count_entries(statistics: Tensor, first_row: int) -> Tensor:
    return statistics[:, 1:2].detach().float()
