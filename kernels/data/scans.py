"""Running sums and products. Each goes in order, and so has NumPy's bits; the other axes fill the lanes."""

from __future__ import annotations

from .. import simd
from ..formulas.operations import apply
from ..grids import Grid
from ..lang import Bytes, Task, kernel
from ..simd import Pointer, Value

CHAINS = 4  # rows that go together, which is enough to hide the latency of an addition


@kernel(Task)
def down_columns(index: int, scratch: Bytes, /, x: Pointer, out: Pointer, grid: Grid, length: int, *, op: str) -> None:
    """Along the middle axis of [grid.rows, length, grid.columns]."""
    lanes, stride = simd.lanes(x.dtype), grid.columns
    matrices, part = grid[index]
    for matrix in range(matrices.start, matrices.stop):
        for i in range(length):
            start = (matrix * length + i) * stride
            for j in range(part.start, part.stop, lanes):
                value = simd.load(x + start + j, lanes, part.stop - j)
                if i:
                    value = apply(op, x.dtype, simd.load(out + start + j - stride, lanes, part.stop - j), value)
                simd.store(out + start + j, value, part.stop - j)


def _chains(x: Pointer, out: Pointer, rows: int, length: int, op: str) -> None:
    starts = [simd.at_most(n, rows - 1) * length for n in range(CHAINS)]

    def column(j: int) -> Value:
        return simd.join([simd.load(x + start + j, 1) for start in starts])

    def put(j: int, totals: Value) -> list[Value]:
        for n, start in enumerate(starts):
            out[start + j] = totals[n]
        return [totals]

    simd.fold(1, length, 1, lambda j, totals: put(j, apply(op, x.dtype, totals, column(j))), put(0, column(0)))


@kernel(Task)
def along_rows(index: int, scratch: Bytes, /, x: Pointer, out: Pointer, grid: Grid, *, op: str) -> None:
    rows, _ = grid[index]
    for row in range(rows.start, rows.stop, CHAINS):
        _chains(x + row * grid.columns, out + row * grid.columns, rows.stop - row, grid.columns, op)
