"""Choosing each token's experts from the router's logits."""

from __future__ import annotations

from typing import Any

from . import simd
from .rows import Rows, row_at
from .simd import Kernel, Pointer, Target, Value, generator, kernel, staged


@generator
def top_experts(target: Target, source: str, compute: str) -> Kernel:
    """A task that finds the `top_k` largest logits of `height` rows, and their softmax weights. NaN ranks first."""
    lanes, bits = target.lanes(compute), 8 * simd.itemsize(compute)
    word, highest = f"int{bits}", 2 ** (bits - 1) - 1
    lowest = -highest - 1

    @staged
    def start() -> list[Value]:
        return [simd.splat(lowest, word, lanes), simd.zeros(word, lanes)]

    @staged
    def better(best: list[Value], logits: Pointer, j: int, count: int, last: list[Value]) -> list[Value]:
        """Each lane's best (key, index) among those that rank after `last`. Keys are integers in the floats' order."""
        x = simd.load_as(compute, logits + j, lanes, count) + 0.0  # the two zeros tie
        key = simd.where(x != x, highest, simd.bits(x) ^ ((simd.bits(x) >> (bits - 1)) & highest))
        index = simd.constant(range(lanes), word) + j
        left = (key < last[0]) | ((key == last[0]) & (index > last[1]))
        wins = left & (key > best[0]) & simd.first_lanes(count, lanes)
        return [simd.where(wins, key, best[0]), simd.where(wins, index, best[1])]

    @staged
    def winner(best: list[Value]) -> list[Value]:
        key = simd.largest(best[0])
        return [key, simd.smallest(simd.where(best[0] == key, best[1], highest))]

    @staged
    def before_all() -> list[Value]:
        return [simd.constant(highest, word), simd.constant(-1, word)]

    @staged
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
            x, chosen, last = row_at(logits, row, source), ids + row * top_k, before_all()
            for slot in range(top_k):
                best = start()
                for j in range(0, experts, lanes):
                    best = better(best, x, j, experts - j, last)
                last = winner(best)
                chosen[slot] = last[1]
            sums = simd.zeros(compute, lanes)
            for j in range(0, top_k if renormalize else 0, lanes):
                sums += powers(x, chosen, j, top_k - j, True)
            for j in range(0, 0 if renormalize else experts, lanes):
                sums += powers(x, chosen, j, experts - j, False)
            for j in range(0, top_k, lanes):
                shares = powers(x, chosen, j, top_k - j, True) / simd.total(sums)
                simd.store(weights + row * top_k + j, shares, top_k - j)

    return task
