"""Choosing the best k of a row, in order."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel, routine, spans
from ..simd import Pointer, Value
from .indexing import Lines


class Rank(Record):
    """A higher key ranks first, and among equal keys a lower index."""

    key: Value
    index: Value

    def is_after(self, other: Rank) -> Value:
        return (self.key < other.key) | ((self.key == other.key) & (self.index > other.index))


class Candidates(Record):
    """A row to choose from. `flip` is 0 for the largest to rank first, and -1 for the smallest."""

    start: Pointer
    count: int
    flip: int
    compute: str  # of 32 or 64 bits

    @property
    def lanes(self) -> int:
        return simd.lanes(self.compute)

    @property
    def word(self) -> str:
        return f"int{8 * simd.itemsize(self.compute)}"

    @property
    def highest(self) -> int:
        return 2 ** (8 * simd.itemsize(self.compute) - 1) - 1

    def load(self, j: int, count: int) -> Value:
        return simd.load_as(self.compute, self.start + j, self.lanes, count)

    def gather(self, ids: Pointer, count: int) -> Value:
        return simd.gather(self.start, simd.load(ids, self.lanes, count)).to(self.compute)

    def _keys(self, x: Value) -> Value:
        """Signed integers in the order of the ranks. NaN counts as the largest."""
        if not simd.is_float(self.compute):
            return x.view(self.word) ^ (0 if self.compute == self.word else -self.highest - 1) ^ self.flip
        bits = simd.bits(x + 0.0)  # the two zeros tie
        return simd.where(x != x, self.highest, bits ^ ((bits >> self.highest.bit_length()) & self.highest)) ^ self.flip

    def rank(self, item: int) -> Rank:
        return Rank(self._keys(simd.splat(self.start[item], self.start.dtype, self.lanes).to(self.compute))[0], item)

    def ranks(self, j: int) -> Rank:
        """From item j on. Lanes past the last have the lowest key, and so rank last."""
        keys = self._keys(self.load(j, self.count - j))
        keys = simd.where(simd.first_lanes(self.count - j, self.lanes), keys, -self.highest - 1)
        return Rank(keys, simd.constant(range(self.lanes), self.word) + j)


@routine
def by_passes(x: Candidates, chosen: Pointer, k: int) -> None:
    """Each pass finds the best of those that rank after the last one chosen."""
    last = Rank(simd.constant(x.highest, x.word), simd.constant(-1, x.word))
    for slot in range(k):
        keys, places = simd.splat(-x.highest - 1, x.word, x.lanes), simd.splat(x.highest, x.word, x.lanes)
        for j in range((x.count - 1) // x.lanes * x.lanes, -1, -x.lanes):  # backwards, so that a tie can win
            found = x.ranks(j)
            wins = found.is_after(last) & (found.key >= keys)
            keys, places = simd.where(wins, found.key, keys), simd.where(wins, found.index, places)
        last = _winner(x, keys, places)
        chosen[slot] = last.index


def _winner(x: Candidates, keys: Value, places: Value) -> Rank:
    key = simd.largest(keys)
    return Rank(key, simd.smallest(simd.where(keys == key, places, x.highest)))


@routine
def _sink(x: Candidates, heap: Pointer, size: int, place: int, item: int) -> None:
    """Put the item at `place` or below, in a heap that has its worst at the top."""
    while 2 * place + 1 < size:
        left = 2 * place + 1
        right = min(left + 1, size - 1)
        child = simd.where(x.rank(heap[right]).is_after(x.rank(heap[left])), right, left)
        if not x.rank(heap[child]).is_after(x.rank(item)):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = item


@routine
def by_heap(x: Candidates, chosen: Pointer, k: int) -> None:
    for place in range(k - 1, -1, -1):
        _sink(x, chosen, k, place, place)
    worst = x.rank(chosen[0]).key
    for part in spans(k, x.count, x.lanes):
        if simd.any_lane(x.ranks(part.start).key > worst):
            for item in range(part.start, part.stop):
                if x.rank(item).key > worst:
                    _sink(x, chosen, k, 0, item)
                    worst = x.rank(chosen[0]).key
    for size in range(k - 1, 0, -1):
        item, chosen[size] = chosen[size], chosen[0]
        _sink(x, chosen, size, 0, item)


@kernel(Task)
def top_k(
    index: int,
    scratch: Bytes,
    /,
    x: Rows,
    chosen: Pointer,
    values: Lines,
    indices: Lines,
    rows: Batches,
    size: int,
    k: int,
    flip: int,
    *,
    compute: str,
    heap: bool,
) -> None:
    """`chosen` has room for each row's indices, side by side."""
    choose = by_heap if heap else by_passes
    for row in rows[index]:
        start, own, best, places = x[row], chosen + row * k, values[row], indices[row]
        choose(Candidates(start, size, flip, compute), own, k)
        for j in range(k):
            simd.store(best.at(j), simd.load(start + own[j], 1))
            simd.store(places.at(j), simd.load(own + j, 1))
