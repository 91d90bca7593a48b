"""Rotary position embedding."""

from __future__ import annotations

from typing import NamedTuple

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..simd import Pointer, Target, Value


class RopeSpec(NamedTuple):
    x: str
    cos: str
    sin: str
    out: str
    compute: str
    interleaved: bool  # a pair is two neighbours, rather than one element from each half of the row


@generator
def rope(target: Target, spec: RopeSpec) -> Kernel:
    """A task that turns the `pairs` pairs of each of `height` rows."""
    x_type, cos_type, sin_type, out_type, compute = spec[:5]
    lanes = target.lanes(compute)

    def turn(x: Pointer, cos: Pointer, sin: Pointer, out: Pointer, j: Value, pairs: Value) -> None:
        count = pairs - j
        c, s = (simd.load_as(compute, row + j, lanes, count) for row in (cos, sin))
        if spec.interleaved:
            both = simd.load_as(compute, x + 2 * j, 2 * lanes, 2 * count)
            a, b = both[::2], both[1::2]
        else:
            a, b = (simd.load_as(compute, half + j, lanes, count) for half in (x, x + pairs))
        turned = simd.fma(a, c, -(b * s)), simd.fma(b, c, a * s)
        if spec.interleaved:
            simd.store(out + 2 * j, simd.interleave(turned), 2 * count)
        else:
            for half, value in zip((out, out + pairs), turned, strict=True):
                simd.store(half + j, value, count)

    @kernel()
    def task(
        index: int, scratch: Pointer, *, x: Rows, cos: Rows, sin: Rows, out: Rows, pairs: int, rows: int, height: int
    ) -> None:
        for i in range(index * height, min(index * height + height, rows)):
            source, destination = row_at(x, i, x_type), row_at(out, i, out_type)
            cosines, sines = row_at(cos, i, cos_type), row_at(sin, i, sin_type)
            for j in range(0, pairs, lanes):
                turn(source, cosines, sines, destination, j, pairs)

    return task
