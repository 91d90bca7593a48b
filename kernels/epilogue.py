"""The epilogue that ends every product, and the task that runs it over a whole array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import simd
from .addresses import Addresses, Rows
from .grids import Grid
from .lang import Bytes, Closure, Constant, Record, Span, Task, kernel, spans
from .post_ops import Step
from .simd import Pointer, Value


class Place(Record):
    """A block of the result."""

    row: int
    rows: int
    column: int
    columns: int


class Finish(Closure):
    """Takes finished sums, whose rows are `stride` elements apart, to their place."""

    def __call__(self, sums: Bytes, stride: int, at: Place) -> None: ...


class Output(Record):
    """Where a product's sums go. Its row 0 and column 0 are these of the result."""

    finish: Finish
    row: int
    column: int = 0
    first: int = 0  # the product's columns before this one are dropped, since a product must start on a panel

    def put(self, sums: Pointer, itemsize: int, stride: int, rows: Span, columns: Span) -> None:
        skip = simd.at_least(self.first - columns.start, 0)
        at = Place(self.row + rows.start, rows.size, self.column + columns.start + skip, columns.size - skip)
        simd.branch(at.columns > 0, lambda: self.finish(sums.view("uint8") + skip * itemsize, stride, at))


class Addend(Record):
    """An operand of a step of the chain."""

    rows: Rows
    step: int  # bytes between the rows of a run
    varies: Constant[bool]  # along a row


def _starts(operands: Sequence[Addend], row: int, column: int) -> list[Pointer]:
    return [o.rows[row] + column if o.varies else o.rows[row] for o in operands]


def _locate(operands: Sequence[Addend], starts: list[Pointer], i: int, compute: str, width: int) -> list[Any]:
    """In row `i` of a run: a pointer to each operand that varies along it, and the value of each other one."""
    places = (simd.advance(start, i * o.step) for o, start in zip(operands, starts, strict=True))
    return [p if o.varies else simd.splat(p[0], compute, width) for o, p in zip(operands, places, strict=True)]


def _chain(steps: list[Step], x: Value, operands: list[Pointer | Value], j: Span) -> Value:
    values = (o if isinstance(o, Value) else simd.load_as(x.dtype, o + j.start, x.lanes, j.size) for o in operands)
    for step in steps:
        x = step(x, *(next(values) for _ in range(step.operands)))
    return x


@kernel(Finish)
def epilogue(
    sums: Bytes,
    stride: int,
    at: Place,
    /,
    out: Rows,
    step: int,
    run: int,
    operands: tuple[Addend, ...],
    *,
    source: str,
    compute: str,
    steps: Any,
) -> None:
    """Put sums of type `source` through the chain of steps, and store them.

    In every array, rows are evenly spaced within each `run` of them, or with 0 throughout. `step` is that of `out`.
    """
    width = 2 * simd.lanes(compute)  # two registers fill one with 16-bit results
    done = 0
    while done < at.rows:
        first = at.row + done
        count = min(at.rows - done, run - first % run) if run else at.rows
        top, starts = out[first] + at.column, _starts(operands, first, at.column)
        for i in range(count):
            row, destination = sums.view(source) + (done + i) * stride, simd.advance(top, i * step)
            found = _locate(operands, starts, i, compute, width)
            for j in range(0, at.columns, width):
                left = Span(j, at.columns - j)
                simd.prefetch(simd.advance(destination + j, at.rows * step), 2, width)  # for the next strip
                x = simd.load_as(compute, row + j, width, left.size)
                simd.store(destination + j, _chain(steps, x, found, left), left.size)
        done += count


@kernel(Task)
def each_block(index: int, scratch: Bytes, /, source: Addresses, itemsize: int, grid: Grid, finish: Finish) -> None:
    """Feed `finish` one block of an array."""
    rows, columns = grid[index]
    together = 1 if source.inner_count else rows.size  # evenly spaced rows go in one call
    for part in spans(rows.start, rows.stop, together):
        at = Place(part.start, part.size, columns.start, columns.size)
        finish(source[part.start] + columns.start * itemsize, source.stride // itemsize, at)
