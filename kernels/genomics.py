"""What surrounds the integer product in CCC: counting bits before it, and forming tallies and metrics after it."""

from __future__ import annotations

from . import simd
from .addresses import Rows
from .lang import Bytes, Constant, Record, Task, kernel
from .simd import Pointer, Value

ZEROS, ONES, BAD = range(3)  # a vector's totals: its counted 0 bits and 1 bits, and whether a code was outside 0..3
TOTALS = 3
MAX_CHUNK = 1 << 13  # fields in one call; each int16 lane then sums far less than it can hold


def rows_per_vector(missing: bool) -> int:
    """Each field has two bits, so unless some are missing, the counts of 0 bits follow from those of 1 bits."""
    return 2 if missing else 1


class Counts(Record):
    """Of each field's bits."""

    zeros: Value
    ones: Value
    bad: Value


def _count(source: Pointer, k: int, left: int, packed: bool, missing: bool) -> Counts:
    lanes = simd.lanes("int8")
    if packed:
        codes = simd.load(source + k // 4, lanes // 4, (left + 3) // 4)[[i // 4 for i in range(lanes)]]
        masks = (simd.constant([bit << 2 * (i % 4) for i in range(lanes)], source.dtype) for bit in (1, 2))
        (low, high), bad = (codes & mask != 0 for mask in masks), simd.zeros("int16", lanes)
    else:
        codes = simd.load(source + k, lanes, left)
        low, high, bad = codes & 1 != 0, codes & 2 != 0, (codes >> 2 != 0).to("int16")
    ones = low.to("int8") + high.to("int8")
    zeros, ones = (simd.where(high & ~low, 0, count) if missing else count for count in (2 - ones, ones))
    return Counts(zeros, ones, bad)


@kernel(Task)
def count_bits(
    index: int, scratch: Bytes, /, codes: Rows, out: Bytes, totals: Pointer, fields: int, *, packed: bool, missing: bool
) -> None:
    """Write one vector's count of 1 bits in each field; with `missing`, a row of 0 counts before it."""
    lanes, source = simd.lanes("int8"), codes[index]
    zeros_row = out.view("int8") + index * rows_per_vector(missing) * fields
    ones_row = zeros_row + fields if missing else zeros_row
    all_zeros = all_ones = bad = simd.zeros("int16", lanes)
    for k in range(0, fields, lanes):
        counts = _count(source, k, fields - k, packed, missing)
        zeros, ones = counts.zeros, counts.ones
        if fields - k < lanes:
            inside = simd.first_lanes(fields - k, lanes)
            zeros, ones = simd.where(inside, zeros, 0), simd.where(inside, ones, 0)
        if missing:
            simd.store(zeros_row + k, zeros, fields - k)
        simd.store(ones_row + k, ones, fields - k)
        all_zeros, all_ones, bad = all_zeros + zeros.to("int16"), all_ones + ones.to("int16"), bad | counts.bad
    own = totals + index * TOTALS
    own[ZEROS] += simd.total(all_zeros.to("int32"))
    own[ONES] += simd.total(all_ones.to("int32"))
    own[BAD] += simd.total(bad.to("int32"))


class Pairs(Record):
    """The products of the counts of each left vector with those of `columns` right ones, and both sides' totals."""

    products: Pointer
    left: Pointer
    right: Pointer
    columns: int
    mirrored: bool  # only products on and above the diagonal exist
    missing: Constant[bool]

    def _product(self, i: int, others: Value, a: int, b: int) -> Value:
        size = rows_per_vector(self.missing)
        row, column, stride = simd.splat(size * i + a, "int64", others.lanes), size * others + b, size * self.columns
        turned = (column < row) & self.mirrored
        return simd.gather(self.products, simd.where(turned, column * stride + row, row * stride + column))

    def results(self, i: int, j: int, metric: bool) -> Value:
        """The four tallies or metrics of left vector i with each right one from j on."""
        lanes = simd.lanes("float64")
        others = simd.at_most(simd.constant(range(lanes), "int64") + j, self.columns - 1)
        mine = [simd.splat(self.left[i * TOTALS + bit], "int32", lanes) for bit in (ZEROS, ONES)]
        theirs = [simd.gather(self.right, others * TOTALS + bit) for bit in (ZEROS, ONES)]
        if self.missing:
            tallies = [self._product(i, others, a, b) for a in (ZEROS, ONES) for b in (ZEROS, ONES)]
        else:
            both = self._product(i, others, 0, 0)
            only_theirs = 2 * theirs[ONES] - both
            tallies = [2 * mine[ZEROS] - only_theirs, only_theirs, 2 * mine[ONES] - both, both]
        return simd.interleave(_metrics(tallies, mine, theirs) if metric else tallies)


def _share(totals: list[Value], bit: int) -> Value:
    counted = (totals[ZEROS] + totals[ONES]).to("float64")
    return 1 - 2 / 3 * (totals[bit].to("float64") / simd.at_least(counted, 1))


def _metrics(tallies: list[Value], mine: list[Value], theirs: list[Value]) -> list[Value]:
    total = simd.at_least(sum(tallies[1:], tallies[0]).to("float64"), 1)  # where it is 0, so is each tally
    shares = [_share(mine, a) * _share(theirs, b) for a in (ZEROS, ONES) for b in (ZEROS, ONES)]
    return [4.5 * tally.to("float64") / total * share for tally, share in zip(tallies, shares, strict=True)]


@kernel(Task)
def finish_pairs(index: int, scratch: Bytes, /, pairs: Pairs, out: Pointer, *, metric: bool) -> None:
    """Turn one left vector's products into its tallies with each right vector, or their metrics."""
    for j in range(0, pairs.columns, simd.lanes("float64")):
        simd.store(out + 4 * (index * pairs.columns + j), pairs.results(index, j, metric), 4 * (pairs.columns - j))
