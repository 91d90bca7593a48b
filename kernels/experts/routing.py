"""Choosing each token's experts from the router's logits."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..lang import Bytes, Record, Task, kernel, nth_span, routine, spans
from ..simd import Pointer, Value

_RUN = 16  # vectors of powers that are added in the compute type; a longer sum goes on in float64


class Rank(Record):
    """A higher key ranks first, and among equal keys a lower index."""

    key: Value
    index: Value

    def is_after(self, other: Rank) -> Value:
        return (self.key < other.key) | ((self.key == other.key) & (self.index > other.index))


class Logits(Record):
    """One token's."""

    start: Pointer
    count: int
    compute: str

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
        """Integers in the floats' order, with NaN highest."""
        bits = simd.bits(x + 0.0)  # the two zeros tie
        return simd.where(x != x, self.highest, bits ^ ((bits >> self.highest.bit_length()) & self.highest))

    def rank(self, expert: int) -> Rank:
        return Rank(
            self._keys(simd.splat(self.start[expert], self.start.dtype, self.lanes).to(self.compute))[0], expert
        )

    def ranks(self, j: int) -> Rank:
        """From expert j on. Lanes past the last have the lowest key, which no logit has."""
        keys = self._keys(self.load(j, self.count - j))
        keys = simd.where(simd.first_lanes(self.count - j, self.lanes), keys, -self.highest - 1)
        return Rank(keys, simd.constant(range(self.lanes), self.word) + j)


@routine
def _by_passes(x: Logits, chosen: Pointer, top_k: int) -> None:
    """Each pass finds the best of those that rank after the last one chosen."""
    last = Rank(simd.constant(x.highest, x.word), simd.constant(-1, x.word))
    for slot in range(top_k):
        keys, experts = simd.splat(-x.highest - 1, x.word, x.lanes), simd.zeros(x.word, x.lanes)  # each lane's best
        for j in range(0, x.count, x.lanes):
            found = x.ranks(j)
            wins = found.is_after(last) & (found.key > keys)
            keys, experts = simd.where(wins, found.key, keys), simd.where(wins, found.index, experts)
        last = _winner(x, keys, experts)
        chosen[slot] = last.index


def _winner(x: Logits, keys: Value, experts: Value) -> Rank:
    key = simd.largest(keys)
    return Rank(key, simd.smallest(simd.where(keys == key, experts, x.highest)))


@routine
def _sink(x: Logits, heap: Pointer, size: int, place: int, expert: int) -> None:
    """Put the expert at `place` or below, in a heap that has its worst at the top."""
    while 2 * place + 1 < size:
        left = 2 * place + 1
        right = min(left + 1, size - 1)
        child = simd.where(x.rank(heap[right]).is_after(x.rank(heap[left])), right, left)
        if not x.rank(heap[child]).is_after(x.rank(expert)):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = expert


@routine
def _by_heap(x: Logits, chosen: Pointer, top_k: int) -> None:
    for place in range(top_k - 1, -1, -1):
        _sink(x, chosen, top_k, place, place)
    worst = x.rank(chosen[0]).key
    for part in spans(top_k, x.count, x.lanes):
        if simd.any_lane(x.ranks(part.start).key > worst):
            for expert in range(part.start, part.stop):
                if x.rank(expert).key > worst:
                    _sink(x, chosen, top_k, 0, expert)
                    worst = x.rank(chosen[0]).key
    for size in range(top_k - 1, 0, -1):
        expert, chosen[size] = chosen[size], chosen[0]
        _sink(x, chosen, size, 0, expert)


def _powers(logits: Value, largest: Value, count: int) -> Value:
    return simd.where(simd.first_lanes(count, logits.lanes), simd.exp(logits - largest), 0)


@kernel(Task)
def top_experts(
    index: int,
    scratch: Bytes,
    /,
    logits: Rows,
    ids: Pointer,
    weights: Pointer,
    rows: int,
    experts: int,
    top_k: int,
    renormalize: bool,
    height: int,
    *,
    compute: str,
    heap: bool,
) -> None:
    """Find the `top_k` largest logits of `height` rows, and their softmax weights. NaN ranks first.

    It makes one pass over a row for each of them, or with `heap` one in all. Both give the same bits.
    """
    lanes, own, choose = simd.lanes(compute), nth_span(index, height, rows), _by_heap if heap else _by_passes
    for row in range(own.start, own.stop):
        x, chosen = Logits(logits[row], experts, compute), ids + row * top_k
        choose(x, chosen, top_k)
        largest, total = simd.convert(x.start[chosen[0]], compute), 0.0
        for run in spans(0, top_k if renormalize else experts, _RUN * lanes):
            sums = simd.zeros(compute, lanes)
            for j in range(run.start, run.stop, lanes):
                terms = x.gather(chosen + j, run.stop - j) if renormalize else x.load(j, run.stop - j)
                sums += _powers(terms, largest, run.stop - j)
            total += simd.total(sums)
        for j in range(0, top_k, lanes):
            shares = _powers(x.gather(chosen + j, top_k - j), largest, top_k - j) / total
            simd.store(weights + row * top_k + j, shares, top_k - j)
