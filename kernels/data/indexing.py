"""Reading and writing by arrays of indices. `locate` turns them into offsets, which `gather` and `scatter` follow."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Rows
from ..formulas.operations import apply
from ..grids import Grid
from ..lang import Bytes, Record, Task, kernel
from ..runtime import Fault
from ..simd import Pointer, Value

_ROWS_AHEAD = 8  # a row is picked at random, so only a prefetch can hide its first miss


class Line(Record):
    """Elements that are `step` apart."""

    start: Pointer
    step: int

    def at(self, j: int) -> Pointer:
        return self.start + j * self.step

    def places(self, lanes: int) -> Value:
        return simd.constant(range(lanes), "int64") * self.step

    def load(self, j: int, lanes: int, count: int) -> Value:
        return simd.branch(
            self.step == 1,
            lambda: simd.load(self.start + j, lanes, count),
            lambda: simd.gather(self.at(j), self.places(lanes), count),
        )


class Lines(Record):
    """An array as its rows, and the step along each."""

    rows: Rows
    step: int

    def __getitem__(self, row: int) -> Line:
        return Line(self.rows[row], self.step)


def _position(ids: Value, size: int, mode: str) -> Value:
    if mode == "raise":
        return simd.where(ids < 0, ids + size, ids)
    return ids % size if mode == "wrap" else simd.clamp(ids, 0, size - 1) if mode == "clip" else ids


@kernel(Task)
def locate(
    index: int,
    scratch: Bytes,
    /,
    ids: Lines,
    offsets: Pointer,
    grid: Grid,
    size: int,
    step: int,
    adding: bool,
    fault: Fault,
    *,
    mode: str,
) -> None:
    """Set, or add to, each offset the distance to its index along an axis of this size and step."""
    lanes = simd.lanes("int64")
    rows, part = grid[index]
    for row in range(rows.start, rows.stop):
        line, out = ids[row], offsets + row * grid.columns
        for j in range(part.start, part.stop, lanes):
            given = line.load(j, lanes, part.stop - j).to("int64")
            found = _position(given, size, mode)
            bad = ((found < 0) | (found >= size)) & simd.first_lanes(part.stop - j, lanes)
            if simd.any_lane(bad):
                fault.report(simd.smallest(simd.where(bad, given, 2**63 - 1)))
            found *= step
            if adding:
                found += simd.load(out + j, lanes, part.stop - j)
            simd.store(out + j, found, part.stop - j)


@kernel(Task)
def gather(index: int, scratch: Bytes, /, x: Lines, offsets: Lines, out: Pointer, grid: Grid, *, whole: bool) -> None:
    """With `whole`, a row has one offset and is contiguous."""
    lanes = simd.lanes(out.dtype) if whole else 8
    rows, part = grid[index]
    for row in range(rows.start, rows.stop):
        source, own, result = x[row], offsets[row], out + row * grid.columns
        if whole:
            later = min(row + _ROWS_AHEAD, rows.stop - 1)
            simd.prefetch(x[later].start + offsets[later].start[0] + part.start)
            start = source.start + own.start[0]
            for j in range(part.start, part.stop, lanes):
                simd.store(result + j, simd.load(start + j, lanes, part.stop - j), part.stop - j)
        else:
            for j in range(part.start, part.stop, lanes):
                places = own.load(j, lanes, part.stop - j) + source.places(lanes)
                simd.store(result + j, simd.gather(source.at(j), places, part.stop - j), part.stop - j)


def _put(into: Pointer, value: Value, count: Any, op: str) -> None:
    if op:
        value = apply(op, value.dtype, simd.load_as(value.dtype, into, value.lanes, count), value)
    simd.store(into, value, count)


@kernel(Task)
def scatter(
    index: int,
    scratch: Bytes,
    /,
    x: Lines,
    offsets: Lines,
    values: Lines,
    grid: Grid,
    turns: int,
    *,
    op: str,
    whole: bool,
) -> None:
    """Each of the grid's rows stands for `turns` rows that may meet, and so go in order. `op` combines old and new."""
    lanes = min(simd.lanes(values.rows.dtype), 16)
    groups, part = grid[index]
    for row in range(groups.start * turns, groups.stop * turns):
        into, own, source = x[row], offsets[row], values[row]
        if whole:
            start = into.start + own.start[0]
            for j in range(part.start, part.stop, lanes):
                _put(start + j, source.load(j, lanes, part.stop - j), part.stop - j, op)
        else:
            for j in range(part.start, part.stop):  # two lanes might be one element
                _put(into.at(j) + own.at(j)[0], simd.load(source.at(j), 1), None, op)
