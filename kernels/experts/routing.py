"""Choosing each token's experts from the router's logits."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, routine, row_at
from ..simd import Pointer, Target, Value

_RUN = 16  # vectors of powers that are added in the compute type; a longer sum goes on in float64


@generator
def top_experts(target: Target, source: str, compute: str, heap: bool) -> Kernel:
    """A task that finds the `top_k` largest logits of `height` rows, and their softmax weights. NaN ranks first.

    It makes one pass over a row for each of them, or with `heap` one in all. Both give the same bits.
    """
    lanes, bits = target.lanes(compute), 8 * simd.itemsize(compute)
    word, highest = f"int{bits}", 2 ** (bits - 1) - 1
    lowest = -highest - 1

    def start() -> list[Value]:
        return [simd.splat(lowest, word, lanes), simd.zeros(word, lanes)]

    def key_of(x: Value) -> Value:
        """An integer in the floats' order."""
        x = x.to(compute) + 0.0  # the two zeros tie
        return simd.where(x != x, highest, simd.bits(x) ^ ((simd.bits(x) >> (bits - 1)) & highest))

    def better(best: list[Value], logits: Pointer, j: int, count: int, last: list[Value]) -> list[Value]:
        """Each lane's best (key, index) among those that rank after `last`."""
        key = key_of(simd.load(logits + j, lanes, count))
        index = simd.constant(range(lanes), word) + j
        left = (key < last[0]) | ((key == last[0]) & (index > last[1]))
        wins = left & (key > best[0]) & simd.first_lanes(count, lanes)
        return [simd.where(wins, key, best[0]), simd.where(wins, index, best[1])]

    def winner(best: list[Value]) -> list[Value]:
        key = simd.largest(best[0])
        return [key, simd.smallest(simd.where(best[0] == key, best[1], highest))]

    def before_all() -> list[Value]:
        return [simd.constant(highest, word), simd.constant(-1, word)]

    @routine
    def by_passes(x: Pointer, experts: int, chosen: Pointer, top_k: int) -> None:
        last = before_all()
        for slot in range(top_k):
            best = start()
            for j in range(0, experts, lanes):
                best = better(best, x, j, experts - j, last)
            last = winner(best)
            chosen[slot] = last[1]

    def key_at(x: Pointer, expert: Value) -> Value:
        return key_of(simd.splat(x[expert], source, lanes))[0]

    def ranks_after(x: Pointer, a: Value, b: Value) -> Value:
        first, second = key_at(x, a), key_at(x, b)
        return (first < second) | ((first == second) & (a > b))

    @routine
    def sink(x: Pointer, chosen: Pointer, size: int, place: int, expert: int) -> None:
        """Put the expert at `place` or below, in a heap that has its worst at the top."""
        while 2 * place + 1 < size:
            left = 2 * place + 1
            right = min(left + 1, size - 1)
            child = simd.where(ranks_after(x, chosen[right], chosen[left]), right, left)
            if not ranks_after(x, chosen[child], expert):
                break
            chosen[place] = chosen[child]
            place = child
        chosen[place] = expert

    def any_above(x: Pointer, count: int, key: Value) -> Value:
        return simd.any_lane((key_of(simd.load(x, lanes, count)) > key) & simd.first_lanes(count, lanes))

    @routine
    def by_heap(x: Pointer, experts: int, chosen: Pointer, top_k: int) -> None:
        for done in range(top_k):
            place = top_k - 1 - done
            sink(x, chosen, top_k, place, place)
        worst = key_at(x, chosen[0])
        for j in range(top_k, experts, lanes):
            if any_above(x + j, experts - j, worst):
                for expert in range(j, min(j + lanes, experts)):
                    if key_at(x, expert) > worst:
                        sink(x, chosen, top_k, 0, expert)
                        worst = key_at(x, chosen[0])
        for done in range(1, top_k):
            size = top_k - done
            expert = chosen[size]
            chosen[size] = chosen[0]
            sink(x, chosen, size, 0, expert)

    choose = by_heap if heap else by_passes

    def powers(logits: Pointer, ids: Pointer, j: int, count: int, chosen: Any) -> Value:
        """exp(logit - largest), from place j of the chosen logits or of all. Lanes from `count` on are zero."""
        if chosen:
            x = simd.gather(logits, simd.load(ids + j, lanes, count)).to(compute)
        else:
            x = simd.load_as(compute, logits + j, lanes, count)
        return simd.where(simd.first_lanes(count, lanes), simd.exp(x - logits[ids[0]].to(compute)), 0)

    @kernel(ids="int32", weights="float32")
    def task(
        index: int,
        scratch: Pointer,
        *,
        logits: Rows,
        ids: Pointer,
        weights: Pointer,
        rows: int,
        experts: int,
        top_k: int,
        renormalize: int,
        height: int,
    ) -> None:
        for row in range(index * height, min(index * height + height, rows)):
            x, chosen = row_at(logits, row, source), ids + row * top_k
            choose(x, experts, chosen, top_k)
            terms, total = top_k if renormalize else experts, 0.0
            for first in range(0, terms, _RUN * lanes):
                sums, end = simd.zeros(compute, lanes), min(first + _RUN * lanes, terms)
                for j in range(first, end if renormalize else 0, lanes):
                    sums += powers(x, chosen, j, end - j, True)
                for j in range(first, 0 if renormalize else end, lanes):
                    sums += powers(x, chosen, j, end - j, False)
                total += simd.total(sums)
            for j in range(0, top_k, lanes):
                shares = powers(x, chosen, j, top_k - j, True) / total
                simd.store(weights + row * top_k + j, shares, top_k - j)

    return task
