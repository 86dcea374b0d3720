"""An operand of a sparse product (Csr in csrc/common/spspmm.h)."""

from typing import NamedTuple

from torch import Tensor

from gnnsparse.kernels import structs
from gnnsparse.kernels.memory import get_address
from gnnsparse.kernels.scalars import HALF_TYPES


class Csr(NamedTuple):
    """``col`` is sorted and distinct in each row. ``value`` is a result of ``make_contiguous``, or None."""

    rowptr: Tensor
    col: Tensor
    value: Tensor | None
    column_count: int

    @property
    def row_count(self) -> int:
        return self.rowptr.size(0) - 1

    def pack_args(self) -> structs.Csr:
        return structs.Csr(
            rowptr=self.rowptr.data_ptr(),
            col=self.col.data_ptr(),
            value=get_address(self.value),
            row_count=self.row_count,
            column_count=self.column_count,
        )

    def widen_values(self) -> "Csr":
        """This matrix with its values in the accumulator dtype."""
        if self.value is None or self.value.dtype not in HALF_TYPES:
            return self
        return self._replace(value=self.value.float())
