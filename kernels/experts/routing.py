"""Choosing each token's experts from the router's logits."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..data.selection import Candidates, by_heap, by_passes
from ..lang import Bytes, Task, kernel, nth_span, spans
from ..simd import Pointer, Value

_RUN = 16  # vectors of powers that are added in the compute type; a longer sum goes on in float64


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
    lanes, own, choose = simd.lanes(compute), nth_span(index, height, rows), by_heap if heap else by_passes
    for row in range(own.start, own.stop):
        x, chosen = Candidates(logits[row], experts, 0, compute), ids + row * top_k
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
