"""Finding the rows of an array whose leading axes have any strides."""

from __future__ import annotations

from . import simd
from .lang import Bytes, List, Record, routine
from .simd import Pointer


class Axis(Record):
    size: int
    stride: int


class Addresses(Record):
    """Where each row starts, counting rows in C order. `Operand.rows` builds one, with its axes merged."""

    first: Bytes
    stride: int  # of the outermost axis, in bytes
    inner_count: int
    inner: List[Axis]  # innermost first

    def __getitem__(self, index: int) -> Pointer:
        return self.first + _offset(self.stride, self.inner_count, self.inner, index)


class Rows(Addresses):
    """The same with their element type, for which the kernel is then compiled."""

    dtype: str

    def __getitem__(self, index: int) -> Pointer:
        return simd.pointer(super().__getitem__(index), self.dtype)


@routine
def _offset(stride: int, inner_count: int, inner: List[Axis], index: int) -> int:
    offset = 0
    for n in range(inner_count):
        axis = inner[n]
        outer = index // axis.size
        offset += (index - outer * axis.size) * axis.stride
        index = outer
    return offset + index * stride
