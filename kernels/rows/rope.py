"""Rotary position embedding."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Task, kernel
from ..simd import Value


def _turned(a: Value, b: Value, cos: Value, sin: Value) -> list[Value]:
    return [simd.fma(a, cos, -(b * sin)), simd.fma(b, cos, a * sin)]


@kernel(Task)
def rope(
    index: int,
    scratch: Bytes,
    /,
    x: Rows,
    cos: Rows,
    sin: Rows,
    out: Rows,
    offsets: Rows | None,
    pairs: int,
    rows: Batches,
    *,
    compute: str,
    interleaved: bool,
) -> None:
    """Turn each row's pairs: two neighbours if `interleaved`, or else one element from each half of the row.

    `offsets` has a number of elements for each row, by which its place in `out` moves.
    """
    lanes = simd.lanes(compute)
    for i in rows[index]:
        source, cosines, sines = x[i], cos[i], sin[i]
        destination = out[i] if offsets is None else out[i] + offsets[i][0]
        for j in range(0, pairs, lanes):
            count = pairs - j
            c, s = simd.load_as(compute, cosines + j, lanes, count), simd.load_as(compute, sines + j, lanes, count)
            if interleaved:
                both = simd.load_as(compute, source + 2 * j, 2 * lanes, 2 * count)
                turned = _turned(both[::2], both[1::2], c, s)
                simd.store(destination + 2 * j, simd.interleave(turned), 2 * count)
            else:
                a = simd.load_as(compute, source + j, lanes, count)
                turned = _turned(a, simd.load_as(compute, source + pairs + j, lanes, count), c, s)
                simd.store(destination + j, turned[0], count)
                simd.store(destination + pairs + j, turned[1], count)
