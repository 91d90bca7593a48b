"""What surrounds the integer product in CCC: counting bits before it, and forming tallies and metrics after it."""

from __future__ import annotations

from typing import Any

from . import simd
from .legacy import Kernel, Rows, generator, kernel, row_at
from .simd import Pointer, Target, Value

ZEROS, ONES, BAD = range(3)  # a vector's totals: its counted 0 bits and 1 bits, and whether a code was outside 0..3
TOTALS = 3
MAX_CHUNK = 1 << 13  # fields in one call; each int16 lane then sums far less than it can hold


@generator
def count_bits(target: Target, dtype: str, packed: bool, missing: bool) -> Kernel:
    """A task that writes one vector's count of 1 bits in each field; with `missing`, a row of 0 counts before it."""
    lanes = target.lanes("int8")

    def count(sums: list[Value], source: Pointer, k: int, left: int, out: Pointer, stride: int) -> list[Value]:
        if packed:
            codes = simd.load(source + k // 4, lanes // 4, (left + 3) // 4)[[i // 4 for i in range(lanes)]]
            low, high = (
                codes & simd.constant([bit << 2 * (i % 4) for i in range(lanes)], dtype) != 0 for bit in (1, 2)
            )
            bad = sums[BAD]
        else:
            codes = simd.load(source + k, lanes, left)
            low, high, bad = codes & 1 != 0, codes & 2 != 0, sums[BAD] | (codes >> 2 != 0).to("int16")
        ones = low.to("int8") + high.to("int8")
        counts: Any = [simd.where(high & ~low, 0, c) if missing else c for c in (2 - ones, ones)]
        whole = counts
        counts = simd.branch(
            left >= lanes, lambda: whole, lambda: [simd.where(simd.first_lanes(left, lanes), c, 0) for c in whole]
        )
        for row, values in enumerate(counts if missing else counts[1:]):
            simd.store(out + row * stride + k, values, left)
        return [sums[ZEROS] + counts[0].to("int16"), sums[ONES] + counts[1].to("int16"), bad]

    def add_up(sums: list[Value], totals: Pointer) -> None:
        for i, part in enumerate(sums):
            totals[i] += simd.total(part.to("int32"))

    @kernel(out="int8", totals="int32")
    def task(index: int, scratch: Pointer, *, codes: Rows, out: Pointer, totals: Pointer, fields: int) -> None:
        zero, source = simd.zeros("int16", lanes), row_at(codes, index, dtype)
        sums = zero, zero, zero
        for k in range(0, fields, lanes):
            sums = count(sums, source, k, fields - k, out + index * (1 + missing) * fields, fields)
        add_up(sums, totals + index * TOTALS)

    return task


@generator
def finish_pairs(target: Target, missing: bool, metric: bool) -> Kernel:
    """A task that turns one left vector's products into its four tallies with each right vector, or their metrics.

    With `mirrored`, only products on and above the diagonal exist.
    """
    lanes, size = target.lanes("float64"), 1 + missing

    def share(totals: list[Value], bit: int) -> Value:
        counted = (totals[ZEROS] + totals[ONES]).to("float64")
        return 1 - 2 / 3 * (totals[bit].to("float64") / simd.at_least(counted, 1))

    def pairs(
        products: Pointer, left: Pointer, right: Pointer, i: int, j: int, columns: int, mirrored: int, out: Pointer
    ) -> None:
        others = simd.at_most(simd.constant(range(lanes), "int64") + j, columns - 1)
        mine = [simd.splat(left[i * TOTALS + bit], "int32", lanes) for bit in (ZEROS, ONES)]
        theirs = [simd.gather(right, others * TOTALS + bit) for bit in (ZEROS, ONES)]

        def product(a: int, b: int) -> Value:
            row, column, stride = simd.splat(size * i + a, "int64", lanes), size * others + b, size * columns
            return simd.gather(
                products, simd.where((column < row) & (mirrored != 0), column * stride + row, row * stride + column)
            )

        if missing:
            tallies = [product(a, b) for a in (0, 1) for b in (0, 1)]
        else:  # each field has two bits, so the count of 0 bits is two less the count of 1 bits
            both = product(0, 0)
            only_theirs = 2 * theirs[ONES] - both
            tallies = [2 * mine[ZEROS] - only_theirs, only_theirs, 2 * mine[ONES] - both, both]
        if metric:
            total = simd.at_least(sum(tallies[1:], tallies[0]).to("float64"), 1)  # where it is 0, so is each tally
            tallies = [
                4.5 * t.to("float64") / total * (share(mine, n // 2) * share(theirs, n % 2))
                for n, t in enumerate(tallies)
            ]
        simd.store(out + 4 * (i * columns + j), simd.interleave(tallies), 4 * (columns - j))

    @kernel(products="int32", left="int32", right="int32", out="float64" if metric else "int32")
    def task(
        index: int,
        scratch: Pointer,
        *,
        products: Pointer,
        left: Pointer,
        right: Pointer,
        out: Pointer,
        columns: int,
        mirrored: int,
    ) -> None:
        for j in range(0, columns, lanes):
            pairs(products, left, right, index, j, columns, mirrored, out)

    return task
