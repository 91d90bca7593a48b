"""From the products of bit counts to each pair's tallies or metrics, or to the metrics that reach a threshold."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Constant, Record, Table, Task, kernel
from ..simd import Pointer, Value
from .codes import ONES, ZEROS


class Pairs(Record):
    """The products of the counts of each left vector with those of `columns` right ones, and both sides' totals."""

    products: Pointer
    left: Rows
    right: Rows
    columns: int
    # Whether 0 bits have rows of their own. A field has two bits, so only missing ones make that necessary.
    both: Constant[bool]
    mirrored: Constant[bool]  # those below the diagonal are read from their place above it

    def _product(self, i: int, j: int, a: int, b: int) -> Value:
        lanes, size = simd.lanes("float64"), 2 if self.both else 1
        row, stride = size * i + a, size * self.columns
        if not self.mirrored:
            return simd.load(self.products + row * stride + size * j, size * lanes, stride - size * j)[b::size]
        column = size * simd.at_most(simd.constant(range(lanes), "int64") + j, self.columns - 1) + b
        return simd.gather(self.products, simd.where(column < row, column * stride + row, column + row * stride))

    def results(self, i: int, j: int, metric: bool) -> list[Value]:
        """The four tallies or metrics of left vector i with each right one from j on."""
        lanes = simd.lanes("float64")
        mine = [simd.splat(self.left[bit][i], "int32", lanes) for bit in (ZEROS, ONES)]
        theirs = [simd.load(self.right[bit] + j, lanes, self.columns - j) for bit in (ZEROS, ONES)]
        if self.both:
            tallies = [self._product(i, j, a, b) for a in (ZEROS, ONES) for b in (ZEROS, ONES)]
        else:
            ones = self._product(i, j, 0, 0)
            only_theirs = 2 * theirs[ONES] - ones
            tallies = [2 * mine[ZEROS] - only_theirs, only_theirs, 2 * mine[ONES] - ones, ones]
        return _metrics(tallies, mine, theirs) if metric else tallies

    def reach(self, i: int, j: int, threshold: float) -> Value:
        """Whether any of those metrics does."""
        a, b, c, d = self.results(i, j, True)
        return simd.any_lane(simd.at_least(simd.at_least(a, b), simd.at_least(c, d)) >= threshold)


def _share(totals: list[Value], bit: int) -> Value:
    counted = (totals[ZEROS] + totals[ONES]).to("float64")
    return 1 - 2 / 3 * (totals[bit].to("float64") / simd.at_least(counted, 1))


def _metrics(tallies: list[Value], mine: list[Value], theirs: list[Value]) -> list[Value]:
    total = simd.at_least(sum(tallies[1:], tallies[0]).to("float64"), 1)  # where it is 0, so is each tally
    shares = [_share(mine, a) * _share(theirs, b) for a in (ZEROS, ONES) for b in (ZEROS, ONES)]
    return [4.5 * tally.to("float64") / total * share for tally, share in zip(tallies, shares, strict=True)]


def _put(out: Pointer, pairs: Pairs, i: int, j: int, metric: bool, count: int | None = None) -> None:
    simd.store(out, simd.interleave(pairs.results(i, j, metric)), count)


@kernel(Task)
def finish_pairs(index: int, scratch: Bytes, /, pairs: Pairs, out: Pointer, *, metric: bool) -> None:
    """Turn one left vector's products into its tallies with each right vector, or their metrics."""
    for j in range(0, pairs.columns, simd.lanes("float64")):
        _put(out + 4 * (index * pairs.columns + j), pairs, index, j, metric, 4 * (pairs.columns - j))


@kernel(Task)
def find_hits(
    index: int,
    scratch: Bytes,
    /,
    pairs: Pairs,
    threshold: float,
    upper: bool,
    counts: Table,
    ends: Table,
    places: Table,
    values: Bytes,
    rows: Batches,
) -> None:
    """Count each left vector's metrics that reach the threshold; with `upper`, only those right of the diagonal.

    Run again with `ends`, the running sum of the counts, it lists them: `4 * j + 2 * a + b`, and the metric.
    """
    lanes, found = simd.lanes("float64"), scratch.view("float64")
    for i in rows[index]:
        if ends and counts[i] == 0:
            continue
        n = ends[i] - counts[i] if ends else 0
        for j in range(i + 1 if upper else 0, pairs.columns, lanes):
            if pairs.reach(i, j, threshold):
                _put(found, pairs, i, j, True)
                for lane in range(4 * min(lanes, pairs.columns - j)):
                    if found[lane] >= threshold:
                        if ends:
                            places[n], values.view("float64")[n] = 4 * j + lane, found[lane]
                        n += 1
        if not ends:
            counts[i] = n
