"""Copying a stack of matrices with any strides to C order."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Addresses
from ..grids import Grid
from ..lang import Bytes, Record, Task, kernel, spans
from ..simd import Pointer


class _Strided(Record):
    """The rest of a matrix, from one element on."""

    corner: Pointer
    down: int
    across: int
    rows: int
    columns: int

    def after(self, i: int, j: int) -> _Strided:
        corner = self.corner + i * self.down + j * self.across
        return _Strided(corner, self.down, self.across, self.rows - i, self.columns - j)


def _move_row(source: _Strided, out: Pointer, lanes: int) -> None:
    row = simd.branch(
        source.across == 1,
        lambda: simd.load(source.corner, lanes, source.columns),
        lambda: simd.gather(source.corner, simd.constant(range(lanes), "int64") * source.across, source.columns),
    )
    simd.store(out, row, source.columns)


def _turn_tile(source: _Strided, out: Pointer, stride: int, lanes: int, ahead: int) -> None:
    starts = (source.corner + simd.at_most(j, source.columns - 1) * source.across for j in range(lanes))
    tile = simd.transpose([simd.load(start, lanes, source.rows) for start in starts])

    def put(count: Any) -> None:
        for i in reversed(range(lanes)):  # the real last row is stored last
            simd.store(out + simd.at_most(i, source.rows - 1) * stride, tile[i], count)

    for j in range(lanes):
        simd.prefetch(source.corner + (ahead + j) * source.across, 2)
    simd.branch(source.columns >= lanes, lambda: put(None), lambda: put(source.columns))


@kernel(Task)
def copy(
    index: int,
    scratch: Bytes,
    /,
    source: Addresses,
    down: int,
    across: int,
    out: Bytes,
    grid: Grid,
    columns: int,
    padding: int,
    *,
    word: str,
    transposing: bool,
) -> None:
    """Copy a block of one matrix, and zero the `padding` after its rows. The grid has at least one column.

    `transposing` is for a source whose columns are contiguous: square tiles then turn in registers.
    """
    lanes = min(simd.lanes(word), 16)
    line = max(simd.CACHE_LINE // simd.itemsize(word), lanes)
    number, stride = index // grid.tasks, columns + padding
    rows, part = grid[index % grid.tasks]
    matrix = _Strided(source[number].view(word), down, across, rows.stop, columns)
    result = out.view(word) + number * grid.rows * stride
    # Turning goes a cache line at a time, so that lines on both sides are used whole before they are left.
    for reach in spans(part.start, min(part.stop, columns), line if transposing else part.size):
        for i in range(rows.start, rows.stop, lanes if transposing else 1):
            for j in range(reach.start, reach.stop, lanes):
                if transposing:
                    _turn_tile(matrix.after(i, j), result + i * stride + j, stride, lanes, line)
                else:
                    _move_row(matrix.after(i, j), result + i * stride + j, lanes)
    if part.index == 0:
        for i in range(rows.start, rows.stop):
            for j in range(columns, stride, lanes):
                simd.store(result + i * stride + j, simd.zeros(word, lanes), stride - j)
