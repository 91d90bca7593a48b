"""Finding the rows of an array whose leading axes have any strides."""

from __future__ import annotations

from . import simd
from .simd import Pointer, Table, routine

# A `Rows` table, as `Operand.rows` builds it: the array's address, the stride of its outermost axis, the number of
# other leading axes, and the size and stride of each, innermost first. Axes that can merge have merged.
Rows = Table


@routine
def _address(rows: Rows, index: int) -> int:
    address = rows[0]
    for axis in range(rows[2]):
        outer = index // rows[3 + 2 * axis]
        address += (index - outer * rows[3 + 2 * axis]) * rows[4 + 2 * axis]
        index = outer
    return address + index * rows[1]


@simd.staged
def row_address(rows: Rows, index: int) -> int:
    return _address(rows, index)


@simd.staged
def row_at(rows: Rows, index: int, dtype: str) -> Pointer:
    """The start of a row, counting rows in C order."""
    return simd.pointer(_address(rows, index), dtype)
