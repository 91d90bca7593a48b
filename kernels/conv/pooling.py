"""The largest value, or the mean, of each window of an NHWC image."""

from __future__ import annotations

import math
import operator
from typing import Any

from .. import simd
from ..lang import Bytes, Loop, Task, kernel, nth_span, routine
from ..quant.codes import LIMITS
from ..simd import Pointer, Value
from .images import ImageAxis, Images

REGISTERS = 4  # of channels at a time: enough to hide the latency of a sum

_STARTS = {"max": -math.inf, "mean": 0.0}
_MERGES = {"max": simd.maximum, "mean": operator.add}


class Inside(Loop):
    """The places of a window's taps along an axis, without those in the padding."""

    start: int
    stop: int
    step: int
    padded: int  # how far the window reaches in the padded image

    def first(self) -> int:
        return self.start

    def holds(self, item: Any) -> Any:
        return item < self.stop

    def after(self, item: Any) -> Any:
        return item + self.step


@routine
def _inside(axis: ImageAxis, output: int) -> Inside:
    start, end = axis.place(output), axis.end(output)
    padded = min(end, axis.size + axis.after) - start
    while start < 0:
        start += axis.dilation
    return Inside(start, min(end, axis.size), axis.dilation, padded)


def _mean(total: Value, count: int, divisor: int, zero: Pointer | None) -> Value:
    if zero is None:
        return total / divisor
    whole = simd.rint(zero[0])  # ties round as `quantize` rounds them: before the zero point is added
    return simd.rint((total + (zero[0] * (divisor - count) - whole * divisor)) / divisor) + whole


def _oriented(value: Value, kind: str, zero: Pointer | None) -> Value:
    return value if kind == "mean" or zero is None else value * zero[0]


def _within_limits(value: Value, dtype: str) -> Value:
    return value if simd.is_float(dtype) else simd.clamp(value, *LIMITS[dtype])


@kernel(Task)
def pool(
    index: int,
    scratch: Bytes,
    /,
    images: Images,
    out: Pointer,
    zero: Pointer | None,
    height: int,
    channels: int,
    counting_padding: bool,
    *,
    kind: str,
    source: str,
    compute: str,
) -> None:
    """Pool `height` lines of outputs. For codes, `zero` holds the code of real 0, or for "max" the scale's sign."""
    lanes, merge, own = REGISTERS * simd.lanes(compute), _MERGES[kind], nth_span(index, height, images.lines)
    for line in range(own.start, own.stop):
        image, row = divmod(line, images.down.out)
        ys = _inside(images.down, row)
        for column in range(images.across.out):
            xs, place = _inside(images.across, column), out + (line * images.across.out + column) * channels
            for c in range(0, channels, lanes):
                total = simd.splat(_STARTS[kind], compute, lanes)
                for y in ys:  # a line at a time, which keeps a large window's sum accurate
                    part = simd.splat(_STARTS[kind], compute, lanes)
                    for x in xs:
                        pixel = images.pixel(image, y, x).view(source)
                        part = merge(part, _oriented(simd.load_as(compute, pixel + c, lanes, channels - c), kind, zero))
                    total = merge(total, part)
                if kind == "mean":
                    count = (ys.stop - ys.start) * (xs.stop - xs.start)
                    total = _mean(total, count, ys.padded * xs.padded if counting_padding else count, zero)
                simd.store(place + c, _within_limits(_oriented(total, kind, zero), out.dtype), channels - c)
