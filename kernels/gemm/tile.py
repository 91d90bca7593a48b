"""The tile loop: a few rows of A times some panels of B, summed in registers. Every packed product runs through it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import simd
from ..formats import SHORT_RUN
from ..lang import Record, Registers, kernel, registers, registers_of, routine, spans, unroll
from ..simd import CACHE_LINE, Pointer, ceil_div
from .microkernels import Microkernel, Shape
from .operands import Block, Cursor, Lines, Multiply, Panels, Prefetch, Strip, cursor

_GAPS = 3  # an address holds a register times 0, 1 or 2; another register would spill, at a cost of 7%
_SHORT = 4  # rows; a taller tile shares its prefetching with other strips


class Tile(Record):
    """One of a microkernel's shapes. Its numbers are constants once inlined, so Numba types all shapes at once."""

    m: Microkernel
    rows: int
    panels: int
    lines: int  # prefetched in a turn for each panel
    spreads: bool  # whether they may lie `gap` apart

    @property
    def widest(self) -> int:
        return self.m.shapes[0].panels

    @property
    def most_lines(self) -> int:
        return prefetched_lines(self.m, 1)

    def zeros(self) -> Registers:
        return registers(self.m.zeros(), self.m.height, self.widest)

    def scalings(self, headers: Lines, part: Any = 0) -> Registers:
        return registers_of([self.m.scaling(headers[p], part) for p in range(self.widest)])

    def place(self, c: Block, r: int, p: int) -> Pointer:
        return c.start.view(self.m.sums) + r * c.stride + p * self.m.b.columns


class Stream(Record):
    """A tile's panels, and beside them the lines to prefetch."""

    panels: Cursor
    ahead: Cursor
    gap: int
    pace: int
    segment: int  # elements between headers
    run: int  # elements whose sums are scaled together

    def take(self, nbytes: Any) -> Lines:
        return self.panels.take(nbytes)


@routine
def float_tile(tile: Tile, a: Strip, b: Stream, c: Block) -> None:
    """The sums stay in registers for the whole block of K."""
    sums, unscaled = tile.zeros(), tile.scalings(b.take(0))
    for tap in range(a.taps):
        accumulate(tile, sums, a.cursor(tap, tile.m.height), b, unscaled, a.depth)
    put(tile, sums, c)


@routine
def decoding_tile(tile: Tile, a: Strip, b: Stream, c: Block) -> None:
    """The same, for weights that each segment's header scales on their way to the FMA."""
    sums = tile.zeros()
    for tap in range(a.taps):
        rows = a.cursor(tap, tile.m.height)
        for segment in spans(0, a.depth, b.segment):
            headers = b.take(tile.m.b.header_bytes)
            for part in range(tile.m.b.parts):
                accumulate(tile, sums, rows, b, tile.scalings(headers, part), segment.size // tile.m.b.parts)
    put(tile, sums, c)


@routine
def scaled_tile(tile: Tile, a: Strip, b: Stream, c: Block) -> None:
    """Sums of codes, which are scaled once for each run and added to the block."""
    m, sums = tile.m, tile.zeros()
    if not c.adding:
        put(tile, registers(simd.zeros(m.sums, m.b.columns), m.height, tile.widest), c)
    for tap in range(a.taps):
        rows = a.cursor(tap, m.height)
        for segment in spans(0, a.depth, b.segment):
            headers = b.take(m.b.header_bytes)
            scalings = tile.scalings(headers)
            for run in spans(segment.start, segment.stop, b.run):
                fields = rows.take(4 * len(m.fields))
                for r in unroll(tile.rows):
                    for p in unroll(tile.panels):
                        sums[r, p] = m.start(fields[r])
                accumulate(tile, sums, rows, b, scalings, run.size)
                for p in unroll(tile.panels):
                    header = m.b.scaling(headers[p], "float32", run.index)  # where there are parts, each is a run
                    for r in unroll(tile.rows):
                        m.add_run(tile.place(c, r, p), m.row(sums, r, p), fields[r], header)


@routine
def accumulate(tile: Tile, sums: Registers, a: Cursor, b: Stream, scalings: Registers, depth: int) -> None:
    """Add the products of the next `depth` elements of each side."""
    m, turn = tile.m, tile.m.unroll * tile.m.a_bytes
    # Counting bytes of A needs no register of its own. A single turn has constant bounds, so it is no loop at all.
    start, end = (0, turn) if m.single_turn else (a.position, a.position + depth * simd.itemsize(m.a))
    for _ in range(start, end - turn + 1, turn):
        ahead = b.ahead.take(b.pace)
        multiply_rows(tile, sums, a, b, scalings, ahead, m.unroll, tile.lines)
        if b.pace > tile.lines * CACHE_LINE:  # a tall tile that has no other strips to share with
            for p in unroll(tile.panels):
                for line in unroll(tile.lines, tile.most_lines):
                    simd.prefetch(ahead[p] + line * CACHE_LINE, 2)
    if m.unroll > 1 and not m.single_turn:
        for _ in range(a.position, end, m.a_bytes):
            multiply_rows(tile, sums, a, b, scalings, b.ahead.take(0), 1, 0)


@routine
def multiply_rows(
    tile: Tile, sums: Registers, a: Cursor, b: Stream, scalings: Registers, ahead: Lines, count: int, lines: int
) -> None:
    """Add the products with the next `count` rows of B. Between them, ask for `lines` of what lies `ahead`."""
    m = tile.m
    left, right = a.take(count * m.a_bytes), b.take(count * m.b.row_bytes)
    for p in unroll(tile.panels):
        for n in unroll(count):
            _prefetch_share(tile, ahead[p], b.gap, n, lines)
            row = m.b.load(right[p] + n * m.b.row_bytes)
            for step in unroll(m.steps):
                weights = m.right(row, step, scalings[p])
                for r in unroll(tile.rows // m.step_rows):
                    m.advance(sums, r, p, left.after(n * m.a_bytes), step, weights)


def _prefetch_share(tile: Tile, ahead: Pointer, gap: Any, n: Any, lines: Any) -> None:
    """The n-th row's share of a turn's lines. All at once, they would overrun the queue of misses."""
    first, stop = (ceil_div(row * lines, tile.m.unroll) for row in (n, n + 1))
    for line in (first + i for i in range(ceil_div(tile.most_lines, tile.m.unroll))):
        place = ahead + line * simd.where(tile.spreads & (line < _GAPS), gap, CACHE_LINE)
        simd.branch(line < stop, partial(simd.prefetch, place, 2))


@routine
def put(tile: Tile, sums: Registers, c: Block) -> None:
    for r in unroll(tile.rows):
        for p in unroll(tile.panels):
            place, value = tile.place(c, r, p), sums[r, p].to(tile.m.sums)
            if c.adding:
                value += simd.load(place, value.lanes)
            simd.store(place, value)


def prefetched_lines(m: Microkernel, rows: int) -> int:
    """In a turn, for each panel. A short tile asks for as much as it reads, headers included."""
    nbytes = m.unroll * m.b.row_bytes
    if rows * m.step_rows > _SHORT:
        return ceil_div(nbytes, 2 * CACHE_LINE)
    return ceil_div(nbytes + m.b.header_bytes // m.b.parts * min(m.turn_depth, SHORT_RUN) // SHORT_RUN, CACHE_LINE)


def prefetches_rows(m: Microkernel) -> bool:
    """Whether the tallest tile asks for so few lines that they can be of different rows."""
    return m.height > _SHORT and prefetched_lines(m, m.height) <= _GAPS + 1


def _stream(tile: Tile, b: Panels, first: int, ahead: Prefetch, segment: int, run: int) -> Stream:
    """From panel `first` on. Past the last panel it repeats that one, whose sums are never read."""
    start, columns = b.first + first * b.stride, b.columns - first * tile.m.b.columns
    others = [start + simd.where(p * tile.m.b.columns < columns, p * b.stride, 0) for p in range(1, tile.widest)]
    panels = cursor([start, *others])
    distance = simd.address(ahead.start + first * ahead.stride) - simd.address(start)
    return Stream(panels, panels.replace(offset=registers(distance, 1)), ahead.gap, ahead.pace, segment, run)


@routine
def _across(tile: Tile, a: Strip, b: Panels, c: Block, ahead: Prefetch, segment: int, run: int) -> None:
    m = tile.m
    for p in range(0, ceil_div(b.columns, m.b.columns), tile.panels):
        loop = scaled_tile if m.by_runs else decoding_tile if m.b.header_bytes else float_tile
        sums = c.replace(start=tile.place(c, 0, p).view("uint8"))
        loop(tile, a, _stream(tile, b, p, ahead, segment, run), sums)


def _on_fitting_tile(m: Microkernel, shapes: Sequence[Shape], a: Strip, *arguments: Any) -> None:
    """Run the shortest tile that covers the rows."""
    (rows, panels), *taller = shapes
    tile = Tile(m, rows, panels, prefetched_lines(m, rows), spreads=not taller and prefetches_rows(m))
    simd.branch(
        not taller or a.rows <= rows,
        lambda: _across(tile, a, *arguments),
        lambda: _on_fitting_tile(m, taller, a, *arguments),
        likely=None,
    )


@kernel(Multiply)
def strip(a: Strip, b: Panels, c: Block, ahead: Prefetch, /, segment: int, run: int, *, m: Microkernel) -> None:
    _on_fitting_tile(m, m.shapes, a, b, c, ahead, segment, run)
