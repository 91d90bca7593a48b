"""The largest value, or the mean, of each window of an NHWC image."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .. import simd
from ..legacy import Kernel, Table, generator, kernel, routine
from ..quant.codes import LIMITS
from ..simd import Pointer, Target, Value
from .windows import ACROSS, AFTER, BEFORE, BYTES, DILATION, DOWN, FIRST, IMAGE_BYTES, OUT, SIZE, STRIDE, TAPS

REGISTERS = 4  # of channels at a time: enough to hide the latency of a sum


class PoolSpec(NamedTuple):
    kind: str  # "max", "mean", or "min" for codes whose scale is negative
    source: str
    compute: str
    out: str


@routine
def _inside(axis: Table, position: int) -> tuple[int, int, int]:
    """A window's first tap in the image, the end of those that are, and how far it reaches in the padded image."""
    first = position * axis[STRIDE] - axis[BEFORE]
    end = first + (axis[TAPS] - 1) * axis[DILATION] + 1
    padded = min(end, axis[SIZE] + axis[AFTER]) - first
    while first < 0:
        first += axis[DILATION]
    return first, min(end, axis[SIZE]), padded


@generator
def pool(target: Target, spec: PoolSpec) -> Kernel:
    """A task that pools `height` lines of outputs. For integer codes, `zero` points to the code of real 0."""
    lanes, source, compute = REGISTERS * target.lanes(spec.compute), spec.source, spec.compute
    initial, combine = {
        "max": (-math.inf, simd.maximum),
        "min": (math.inf, simd.minimum),
        "mean": (0.0, lambda a, b: a + b),
    }[spec.kind]

    def start() -> Value:
        return simd.splat(initial, compute, lanes)

    def merge(a: Value, b: Value) -> Value:
        return combine(a, b)

    def result(value: Any, count: int, divisor: int, zero: Pointer) -> Value:
        if simd.is_float(spec.out):
            return value / divisor if spec.kind == "mean" else value
        if spec.kind == "mean":  # ties round as `quantize` rounds them: before the zero point is added
            whole = simd.rint(zero[0])
            value = simd.rint((value + (zero[0] * (divisor - count) - whole * divisor)) / divisor) + whole
        return simd.clamp(value, *LIMITS[spec.out])

    @kernel(out=spec.out, zero="float64")
    def task(
        index: int,
        scratch: Pointer,
        *,
        images: Table,
        out: Pointer,
        zero: Pointer,
        lines: int,
        height: int,
        channels: int,
        counting_padding: int,
    ) -> None:
        down, across = images + DOWN, images + ACROSS
        for line in range(index * height, min(index * height + height, lines)):
            image = simd.pointer(images[FIRST] + line // down[OUT] * images[IMAGE_BYTES], source)
            top, bottom, tall = _inside(down, line % down[OUT])
            for position in range(across[OUT]):
                left, right, wide = _inside(across, position)
                count, place = (bottom - top) * (right - left), out + (line * across[OUT] + position) * channels
                for c in range(0, channels, lanes):
                    total, y = start(), top
                    while y < bottom:
                        part, x = start(), left  # a line at a time, which keeps a large window's sum accurate
                        while x < right:
                            pixel = simd.advance(image + c, y * down[BYTES] + x * across[BYTES])
                            part = merge(part, simd.load_as(compute, pixel, lanes, channels - c))
                            x += across[DILATION]
                        total, y = merge(total, part), y + down[DILATION]
                    simd.store(
                        place + c, result(total, count, tall * wide if counting_padding else count, zero), channels - c
                    )

    return task
