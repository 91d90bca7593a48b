"""Products of a few rows with a plain matrix, read where it lies: packing it would cost more than the product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..epilogue import Output
from ..lang import Bytes, Registers, Span, Table, kernel, registers, registers_of, routine, spans, unroll
from ..simd import Pointer, Value
from .signatures import Product

_DOT_COLUMNS = 64  # between calls of the epilogue
_RUN = 4096  # elements summed apart from the rest; longer sums lose more to rounding
_AHEAD = 512  # bytes along each row of the weight
_SWEEP_SUMS = 4096  # of all rows together, so that they stay in L1
_SWEEP_AHEAD = 8  # rows of the weight; each starts a new page, where the hardware prefetcher starts over


class InPlace(NamedTuple):
    """The types of a product that reads B where it lies."""

    a: str
    b: str
    compute: str
    rounded: str = ""  # a narrower type that B passes through

    def __str__(self) -> str:
        return f"{self.a} x {self.b}{' as ' + self.rounded if self.rounded else ''} -> {self.compute}"

    def weights(self, source: Pointer, lanes: int, count: Any = None) -> Value:
        return simd.load_as(self.rounded or self.b, source, lanes, count)

    @property
    def step(self) -> int:
        """Elements along K in one `dot`."""
        return simd.lanes(self.a)

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_bfloat16(sums, a, b) if self.a == "bfloat16" else simd.fma(a, b, sums)


def spaced_rows(first: Pointer, spacing: Any, count: Any, most: int) -> list[Pointer]:
    """Past the last of `count` rows, that one repeats."""
    return [first + simd.at_most(n, count - 1) * spacing for n in range(most)]


def listed_rows(table: Table, dtype: str, count: Any, most: int) -> list[Pointer]:
    return [simd.pointer(table[simd.at_most(n, count - 1)], dtype) for n in range(most)]


def add_outer(types: InPlace, sums: Registers, left: Callable[[int], Value], right: Callable[[int], Value]) -> None:
    """`sums[r, c] += left(r) * right(c)`. The shorter side is held in registers while the other passes by."""
    height, width = sums.shape
    if height < width:
        held = [left(r) for r in range(height)]
        for c, y in enumerate(map(right, range(width))):
            for r in range(height):
                sums[r, c] = types.dot(sums[r, c], held[r], y)
    else:
        held = [right(c) for c in range(width)]
        for r, x in enumerate(map(left, range(height))):
            for c in range(width):
                sums[r, c] = types.dot(sums[r, c], x, held[c])


def dot_tile(types: InPlace, a: list[Pointer], b: list[Pointer], k: Span, ahead: Any) -> Registers:
    """For each row of A, a vector of its dot products with the rows of B. It prefetches `ahead` bytes past those."""
    sums = registers(simd.zeros(types.compute, simd.lanes(types.compute)), len(a), len(b))

    def add(at: Value, count: Any = None) -> None:
        add_outer(
            types,
            sums,
            lambda r: simd.load(a[r] + at, types.step, count),
            lambda c: types.weights(b[c] + at, types.step, count).to(types.a),
        )

    line = max(simd.CACHE_LINE // simd.itemsize(types.b), types.step)
    tail = k.stop - k.size % line
    for start in simd.loop(k.start, tail, line):
        for row in b:
            simd.prefetch(simd.advance(row + start, ahead))
        for step in range(0, line, types.step):
            add(start + step)
    for at in simd.loop(tail, k.stop, types.step):
        add(at, k.stop - at)
    flat = [sums[r, c] for r in range(len(a)) for c in range(len(b))]
    eights = [simd.totals(flat[n : n + 8]) for n in range(0, len(flat), 8)]  # `totals` takes a power of two
    return registers_of([row for eight in eights for row in simd.split(eight, len(b))])


@routine
def _dot_tiles(
    types: InPlace,
    table: Table,
    rows: int,
    b: Pointer,
    spacing: int,
    columns: int,
    depth: int,
    block: Pointer,
    *,
    shape: Any,
) -> None:
    height, width = shape
    # Where the weight's rows serve several turns, each asks for those that come next.
    ahead = width * spacing * simd.itemsize(types.b) if rows > height else _AHEAD
    for j in range(0, columns, width):
        for i in range(0, rows, height):
            left = listed_rows(table + i, types.a, rows - i, height)
            right = spaced_rows(b + j * spacing, spacing, columns - j, width)
            for start in range(0, max(depth, 1), _RUN):
                totals = dot_tile(types, left, right, Span(start, min(_RUN, depth - start)), ahead)
                for r in unroll(height):
                    place = block + (i + r) * _DOT_COLUMNS + j
                    simd.store(place, simd.where(start > 0, simd.load(place, width) + totals[r], totals[r]))


@kernel(Product)
def dots(
    table: Table,
    rows: int,
    matrix: Bytes,
    columns: Span,
    out: Output,
    scratch: Bytes,
    /,
    depth: int,
    spacing: int,
    *,
    types: InPlace,
) -> None:
    """For a weight that is contiguous along K: each output is a dot product of two rows."""
    block = scratch.view(types.compute)
    for jc in spans(columns.start, columns.stop, _DOT_COLUMNS):
        b = matrix.view(types.b) + jc.start * spacing
        # Four streams from memory keep it busy. Taller tiles have eight or sixteen sums, to hide the FMA's latency.
        if rows == 1:
            _dot_tiles(types, table, rows, b, spacing, jc.size, depth, block, shape=(1, 4))
        else:
            _dot_tiles(types, table, rows, b, spacing, jc.size, depth, block, shape=(4, simd.target().registers // 8))
        out.put(block, simd.itemsize(types.compute), _DOT_COLUMNS, Span(0, rows), jc)


def _weight_rows(types: InPlace, b: Pointer, spacing: int, lanes: int, count: int, deep: int) -> list[Value]:
    def read(tail: Any) -> list[Value]:
        return [types.weights(b + u * spacing, lanes, tail).to(types.compute) for u in range(deep)]

    for u in range(deep):
        simd.prefetch(b + (u + _SWEEP_AHEAD) * spacing, 2, lanes)
    return simd.branch(count >= lanes, lambda: read(None), lambda: read(count))


def _combined(weights: list[Value], a: Pointer) -> Value:
    partial = weights[0] * a[0].to(weights[0].dtype)
    for u, row in enumerate(weights[1:], 1):
        partial = simd.fma(row, a[u].to(row.dtype), partial)
    return partial


@routine
def _sweep(
    types: InPlace,
    table: Table,
    rows: int,
    b: Pointer,
    spacing: int,
    width: int,
    k: Span,
    sums: Pointer,
    pitch: int,
    *,
    deep: int,
) -> None:
    """Add rows of the weight to the sums, `deep` at a time."""
    lanes = 2 * simd.lanes(types.compute)
    for first in range(k.start, k.stop, deep):
        for j in range(0, width, lanes):
            weights = _weight_rows(types, b + first * spacing + j, spacing, lanes, width - j, deep)
            for i in range(rows):
                place = sums + i * pitch + j
                simd.store(place, simd.load(place, lanes) + _combined(weights, simd.pointer(table[i], types.a) + first))


@kernel(Product)
def sweeps(
    table: Table,
    rows: int,
    matrix: Bytes,
    columns: Span,
    out: Output,
    scratch: Bytes,
    /,
    depth: int,
    spacing: int,
    *,
    types: InPlace,
) -> None:
    """For a weight that is contiguous along N: its rows, each times one element of A, add up in a row of sums."""
    lanes, block = 2 * simd.lanes(types.compute), scratch.view(types.compute)
    deep = simd.target().registers // 4  # rows of the weight fill half the registers, and share a sum's load and store
    widest = simd.round_up(max(min(columns.size, _SWEEP_SUMS // max(rows, 1)), 1), lanes)
    pitch = widest | lanes  # an odd number of vectors spreads the rows over the sets of L1
    for jc in spans(columns.start, columns.stop, widest):
        b = matrix.view(types.b) + jc.start
        for start in range(0, max(depth, 1), _RUN):
            sums, length = block + (rows * pitch if start else 0), min(_RUN, depth - start)
            for j in range(0, rows * pitch, lanes):
                simd.store(sums + j, simd.zeros(types.compute, lanes))
            whole = Span(start, length - length % deep)
            _sweep(types, table, rows, b, spacing, jc.size, whole, sums, pitch, deep=deep)
            _sweep(types, table, rows, b, spacing, jc.size, Span(whole.stop, length % deep), sums, pitch, deep=1)
            if start:
                for j in range(0, rows * pitch, lanes):
                    simd.store(block + j, simd.load(block + j, lanes) + simd.load(sums + j, lanes))
        out.put(block, simd.itemsize(types.compute), pitch, Span(0, rows), jc)
