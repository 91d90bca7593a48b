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
_DOT_DEPTH = 4096  # elements summed in registers; longer sums lose more to rounding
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
                for start in range(0, max(depth, 1), _DOT_DEPTH):
                    sums, k, end = zeros(), start, min(start + _DOT_DEPTH, depth)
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


SWEEP_COLUMNS = 4096  # so that a row's sums stay in L1
_SWEEP_ROWS = 8  # of the weight at a time: each is a stream from memory, and they share one load and store of a sum


@generator
def sweeps(target: Target, spec: InPlaceSpec) -> Kernel:
    """For a weight that is contiguous along N: its rows, each times one element of A, add up in a row of sums."""
    compute, lanes = spec.compute, 2 * target.lanes(spec.compute)
    a_type, pitch = spec.a, SWEEP_COLUMNS + 16  # off a power of two, to spread the rows over the sets of L1

    @staged
    def factors(a: Pointer, count: int) -> list[Value]:
        return [simd.splat(a[u], compute, lanes // 2) for u in range(count)]

    @staged
    def add_rows(sums: Pointer, x: list[Value], b: Pointer, spacing: int, count: int) -> None:
        def total(tail: Any) -> Value:
            terms = []
            for u, factor in enumerate(x):
                simd.prefetch(b + (u + len(x)) * spacing, 2)
                terms.append((simd.join([factor, factor]), spec.weights(b + u * spacing, lanes, tail).to(compute)))
            partial = terms[0][0] * terms[0][1]
            for term in terms[1:]:
                partial = simd.fma(*term, partial)
            return partial

        simd.store(
            sums, simd.load(sums, lanes) + simd.branch(count >= lanes, lambda: total(None), lambda: total(count))
        )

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
        block, whole = simd.pointer(scratch, compute), depth - depth % _SWEEP_ROWS
        for start in range(column, column + columns, SWEEP_COLUMNS):
            width, b = min(SWEEP_COLUMNS, column + columns - start), matrix + start
            for i in range(rows):
                for j in range(0, width, lanes):
                    simd.store(block + i * pitch + j, simd.zeros(compute, lanes))
            for k in range(0, whole, _SWEEP_ROWS):
                for i in range(rows):
                    x = factors(simd.pointer(table[i], a_type) + k, _SWEEP_ROWS)
                    for j in range(0, width, lanes):
                        add_rows(block + i * pitch + j, x, b + k * spacing + j, spacing, width - j)
            for k in range(whole, depth):
                for i in range(rows):
                    last = factors(simd.pointer(table[i], a_type) + k, 1)
                    for j in range(0, width, lanes):
                        add_rows(block + i * pitch + j, last, b + k * spacing + j, spacing, width - j)
            simd.call(finish, block, pitch, first_row, rows, start, width)

    return product
