"""One step of the online softmax: from a patch's scores to its weights."""

from __future__ import annotations

import math
from typing import Any

from .. import simd
from ..addresses import Rows
from ..lang import Constant, Record, Span, kernel
from ..simd import Pointer, Value
from .signatures import MAX_STRIP, Patch, Sight, Weigh
from .states import States, weight


class Scoring(Record):
    """What turns the product of a query and a key into its score."""

    scale: float
    mask: Rows | None  # of floats, which are added, or of uint8, where 0 hides a key
    mask_varies: Constant[bool]  # from key to key
    cap: float | None = None

    def mask_row(self, row: Any) -> Pointer | None:
        return None if self.mask is None else self.mask[row]

    def score(self, product: Value, mask: Pointer | None, key: int, count: Any = None) -> Value:
        score = product * simd.convert(self.scale, product.dtype)
        if self.cap is not None:
            score = simd.tanh(score / self.cap) * self.cap
        if mask is None:
            return score
        lanes = score.lanes
        entry = simd.load(mask + key, lanes, count) if self.mask_varies else simd.splat(mask[0], mask.dtype, lanes)
        if mask.dtype == "uint8":
            return simd.where(entry.to("int32") == 0, -math.inf, score)
        return simd.where(entry.to(score.dtype) == -math.inf, -math.inf, score + entry.to(score.dtype))

    def score_within(self, seen: Span, product: Value, mask: Pointer | None, key: int) -> Value:
        """The same, with -inf for keys out of sight."""

        def at_edge() -> Value:
            inside = simd.first_lanes(seen.stop - key, product.lanes) & ~simd.first_lanes(
                seen.start - key, product.lanes
            )
            return simd.where(inside, self.score(product, mask, key, seen.stop - key), -math.inf)

        whole: Any = (key >= seen.start) & (key + product.lanes <= seen.stop)
        return simd.branch(whole, lambda: self.score(product, mask, key), at_edge)


@kernel(Weigh)
def weigh(patch: Patch, sight: Sight, /, scoring: Scoring, states: States) -> int:
    compute, lanes, keys = states.compute, states.lanes, patch.keys
    scores, weights = patch.scores.view(compute), patch.weights.view(compute)
    peaks, live = simd.local(compute, MAX_STRIP), 0
    for i in range(patch.rows.size):  # all peaks first, so that no exponential waits for a reduction
        row = patch.rows.start + i
        seen, mask = sight.cut(keys, Span(row, 1), 1), scoring.mask_row(patch.first_row + row)
        top = simd.splat(-math.inf, compute, lanes)
        for key in range(keys.start, keys.stop, lanes):
            place = scores + (i * patch.stride + key - keys.start)
            score = scoring.score_within(seen, simd.load(place, lanes), mask, key)
            simd.store(place, score)
            top = max(top, score)
        peaks[i] = simd.largest(top)
    for i in range(patch.rows.size):
        state, total = states.at(patch.states, i), simd.zeros(compute, lanes)
        earlier = state.peak[0]
        peak = max(earlier, peaks[i])
        for j in range(i * patch.stride, i * patch.stride + keys.size, lanes):
            found = weight(simd.load(scores + j, lanes), peak)
            simd.store(weights + j, found)
            total += found
        if earlier != -math.inf:
            fade = weight(earlier, peak)
            state.total[0] *= fade
            state.scale(fade)
        state.peak[0] = peak
        state.total[0] += simd.total(total)
        if peaks[i] != -math.inf:
            live = 1
    return live
