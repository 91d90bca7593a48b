"""Products of a few rows with a plain weight, read where it lies: packing it would cost more than the product.

Both kernels are products in the sense of `blocks.py`, with one tap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..simd import Closure, Kernel, Pointer, Table, Target, Value, generator, kernel, routine, staged


class InPlaceSpec(NamedTuple):
    a: str
    b: str
    compute: str
    rounded: str = ""  # a narrower type that the weight passes through

    def weights(self, source: Pointer, lanes: int, count: Any) -> Value:
        return simd.load_as(self.rounded or self.b, source, lanes, count)


_DOT_COLUMNS = 64  # between calls of the epilogue
_RUN = 4096  # elements summed apart from the rest; longer sums lose more to rounding
_AHEAD = 512  # bytes along each row of the weight


def _dot_tile(target: Target, spec: InPlaceSpec, height: int, width: int) -> Callable[..., Any]:
    pairs = spec.a == "bfloat16"
    lanes = target.lanes(spec.compute)
    step = lanes * (2 if pairs else 1)
    line = max(simd.CACHE_LINE // simd.itemsize(spec.b), step)

    @staged
    def starts(table: Table, rows: int, first: Pointer, spacing: int, columns: int) -> Any:
        a = [simd.pointer(table[simd.at_most(r, rows - 1)], spec.a) for r in range(height)]
        return a, [first + simd.at_most(c, columns - 1) * spacing for c in range(width)]

    @staged
    def zeros() -> list[Value]:
        return [simd.zeros(spec.compute, lanes)] * (height * width)

    @staged
    def multiply(sums: list[Value], a: list[Pointer], b: list[Pointer], k: int, count: int | None) -> list[Value]:
        """A cache line of each of the weight's rows, or with `count` one vector."""
        for row in b:
            simd.prefetch(simd.advance(row + k, _AHEAD))
        for at in range(0, line if count is None else step, step):
            weights = [spec.weights(row + k + at, step, count).to(spec.a) for row in b]
            for r in range(height):
                x = simd.load(a[r] + k + at, step, count)
                for c, w in enumerate(weights, r * width):
                    sums[c] = simd.dot_bfloat16(sums[c], x, w) if pairs else simd.fma(x, w, sums[c])
        return sums

    @staged
    def put(sums: list[Value], block: Pointer, adding: Any) -> None:
        for r, part in enumerate(simd.split(simd.totals(sums), width)):
            place = block + r * _DOT_COLUMNS
            simd.store(place, simd.where(adding, simd.load(place, width) + part, part))

    @routine
    def tiles(table: Table, rows: int, first: Pointer, spacing: int, columns: int, depth: int, block: Pointer) -> None:
        for j in range(0, columns, width):
            for i in range(0, rows, height):
                a, b = starts(table + i, rows - i, first + j * spacing, spacing, columns - j)
                for start in range(0, max(depth, 1), _RUN):
                    sums, k, end = zeros(), start, min(start + _RUN, depth)
                    while k + line <= end:
                        sums = multiply(sums, a, b, k, None)
                        k += line
                    while k < end:
                        sums = multiply(sums, a, b, k, end - k)
                        k += step
                    put(sums, block + i * _DOT_COLUMNS + j, start > 0)

    return tiles


@generator
def dots(target: Target, spec: InPlaceSpec) -> Kernel:
    """For a weight that is contiguous along K: each output is a dot product of two rows."""
    # Four streams from memory keep it busy. Taller tiles have eight or sixteen sums, to hide the FMA's latency.
    single, several = _dot_tile(target, spec, 1, 4), _dot_tile(target, spec, 4, target.registers // 8)
    compute = spec.compute

    @kernel(matrix=spec.b)
    def product(
        table: Table,
        rows: int,
        matrix: Pointer,
        column: int,
        columns: int,
        finish: Closure,
        first_row: int,
        scratch: Pointer,
        *,
        depth: int,
        spacing: int,
    ) -> None:
        block = simd.pointer(scratch, compute)
        for j in range(column, column + columns, _DOT_COLUMNS):
            width = min(_DOT_COLUMNS, column + columns - j)
            if rows == 1:
                single(table, rows, matrix + j * spacing, spacing, width, depth, block)
            else:
                several(table, rows, matrix + j * spacing, spacing, width, depth, block)
            simd.call(finish, block, _DOT_COLUMNS, first_row, rows, j, width)

    return product


_SWEEP_SUMS = 4096  # of all rows together, so that they stay in L1
_SWEEP_AHEAD = 8  # rows of the weight; each starts a new page, where the hardware prefetcher starts over


@generator
def sweeps(target: Target, spec: InPlaceSpec) -> Kernel:
    """For a weight that is contiguous along N: its rows, each times one element of A, add up in a row of sums."""
    compute, lanes = spec.compute, 2 * target.lanes(spec.compute)
    together = target.registers // 4  # rows of the weight fill half the registers, and share a sum's load and store

    @staged
    def add_rows(
        sums: Pointer, pitch: int, table: Table, rows: int, k: int, b: Pointer, spacing: int, count: int, deep: int
    ) -> None:
        def read(tail: Any) -> list[Value]:
            return [spec.weights(b + u * spacing, lanes, tail).to(compute) for u in range(deep)]

        for u in range(deep):
            simd.prefetch(b + (u + _SWEEP_AHEAD) * spacing, 2)
        first, *others = simd.branch(count >= lanes, lambda: read(None), lambda: read(count))
        for i in simd.loop(0, rows):
            a, place = simd.pointer(table[i], spec.a) + k, sums + i * pitch
            partial = first * a[0].to(compute)
            for u, weights in enumerate(others, 1):
                partial = simd.fma(weights, a[u].to(compute), partial)
            simd.store(place, simd.load(place, lanes) + partial)

    @kernel(matrix=spec.b)
    def product(
        table: Table,
        rows: int,
        matrix: Pointer,
        column: int,
        columns: int,
        finish: Closure,
        first_row: int,
        scratch: Pointer,
        *,
        depth: int,
        spacing: int,
    ) -> None:
        block = simd.pointer(scratch, compute)
        widest = (max(min(columns, _SWEEP_SUMS // max(rows, 1)), 1) + lanes - 1) // lanes * lanes
        pitch = widest | lanes  # an odd number of vectors spreads the rows over the sets of L1
        for start in range(column, column + columns, widest):
            width, b = min(widest, column + columns - start), matrix + start
            for first in range(0, max(depth, 1), _RUN):
                sums, end = block + (rows * pitch if first else 0), min(first + _RUN, depth)
                for j in range(0, rows * pitch, lanes):
                    simd.store(sums + j, simd.zeros(compute, lanes))
                for k in range(first, end - together + 1, together):
                    for j in range(0, width, lanes):
                        add_rows(sums + j, pitch, table, rows, k, b + k * spacing + j, spacing, width - j, together)
                for k in range(end - end % together, end):
                    for j in range(0, width, lanes):
                        add_rows(sums + j, pitch, table, rows, k, b + k * spacing + j, spacing, width - j, 1)
                for j in range(0, rows * pitch if first else 0, lanes):
                    simd.store(block + j, simd.load(block + j, lanes) + simd.load(sums + j, lanes))
            simd.call(finish, block, pitch, first_row, rows, start, width)

    return product
