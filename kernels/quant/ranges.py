"""Dynamic quantization's parameters: the range of each block's finite values, and the scale and zero point for it.

A set of ranges is `pitch` lows followed by `pitch` highs. `pitch` is a multiple of `NARROW`, so they need no masks.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import ml_dtypes

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..simd import Pointer, Target, Value
from .codes import LIMITS
from .quantization import NARROW, sweep

_MAX_ZERO_POINT = 2.0**22  # beyond it, float32 cannot place x / scale within a quarter of a code
_SOLVED = 4  # blocks at a time: one AVX2 register of float64


class Rule(NamedTuple):
    """How a range becomes parameters."""

    code: str
    symmetric: bool
    include_zero: bool
    scale: str


def range_type(source: str) -> str:
    """The narrowest float type that orders the source's values as float64 does."""
    return "float32" if source == "float32" or simd.itemsize(source) < 4 else "float64"


@generator
def measure(target: Target, source: str, each: bool) -> Kernel:
    """Widen the ranges by `count` values in blocks of `block`; with `each`, blocks of one. A count of 0 clears them."""
    compute = range_type(source)
    lanes = max(2 * target.lanes(compute), NARROW)  # two registers of each bound hide a comparison's latency

    def nothing(lanes: int) -> list[Value]:
        return [simd.splat(bound, compute, lanes) for bound in (math.inf, -math.inf)]

    def widened(low: Value, high: Value, values: Value) -> list[Value]:
        """Comparisons pass over NaN."""
        parts = simd.split(simd.join([values] * max(low.lanes // values.lanes, 1)), low.lanes)
        return [functools.reduce(simd.at_most, parts, low), functools.reduce(simd.at_least, parts, high)]

    def finite(values: Value) -> Value:
        return values - values + values  # an infinity becomes NaN

    def clear(lows: Pointer, highs: Pointer) -> None:
        for destination, bound in zip((lows, highs), nothing(NARROW), strict=True):
            simd.store(destination, bound)

    def widen_each(x: Pointer, count: Value, lows: Pointer, highs: Pointer) -> None:
        def step(j: Value, width: int, left: Any) -> None:
            values = finite(simd.load_as(compute, x + j, width, left, math.nan))
            simd.store(lows + j, simd.at_most(simd.load(lows + j, width), values))
            simd.store(highs + j, simd.at_least(simd.load(highs + j, width), values))

        sweep(simd.constant(0, "int64"), count, step)

    def bounds(x: Pointer, start: Value, end: Value) -> list[Value]:
        """The least and the greatest finite value. Only a block that proves to hold an infinity pays to screen them."""

        def step(j: Value, width: int, count: Any, low: Value, high: Value) -> list[Value]:
            return widened(low, high, simd.load_as(compute, x + j, width, count, math.nan))

        def screened(j: Value, low: Value, high: Value) -> list[Value]:
            return widened(low, high, finite(simd.load_as(compute, x + j, NARROW, end - j, math.nan)))

        def folded(low: Value, high: Value) -> list[Value]:
            return [simd.smallest(low), simd.largest(high)]

        low, high = folded(*sweep(start, end, step, nothing(lanes)))
        return simd.branch(
            high - low < math.inf,
            lambda: [low, high],
            lambda: folded(*simd.fold(start, end, NARROW, screened, nothing(NARROW))),
        )

    @kernel(x=source, ranges=compute)
    def widen(x: Pointer, count: int, ranges: Pointer, *, block: int, pitch: int) -> None:
        lows, highs = ranges, ranges + pitch
        if count == 0:
            for j in range(0, pitch, NARROW):
                clear(lows + j, highs + j)
        elif each:
            widen_each(x, count, lows, highs)
        else:
            group = 0
            while group * block < count:
                low, high = bounds(x, group * block, min((group + 1) * block, count))
                lows[group], highs[group] = min(lows[group], low), max(highs[group], high)
                group += 1

    return widen


def _stored_scale(span: Value, steps: int, dtype: str) -> Value:
    """`span / steps` as a normal number of the stored type, or 1 for no span. Given and returned in float64."""
    info = ml_dtypes.finfo(dtype)
    exact = simd.where(span == 0, 1, simd.clamp(span / steps, float(info.smallest_normal), float(info.max)))
    near = exact.to(dtype)
    if simd.itemsize(dtype) == 2:  # up, so that nothing clips
        near = (simd.bits(near) + (near.to("float64") < exact).to("int16")).view(dtype)
    return near.to("float64")


def _parameters(low: Value, high: Value, rule: Rule) -> list[Value]:
    """The scale, and the zero point if the rule has one."""
    lowest, highest = LIMITS[rule.code]
    below, above = simd.at_most(low, 0), simd.at_least(high, 0)  # both 0 for a block with no finite value
    if rule.symmetric:
        reach = simd.at_least(above, -below)
        if rule.code != "int4":
            return [_stored_scale(reach, highest, rule.scale)]
        scale = _stored_scale(reach, -lowest, rule.scale)
        return [simd.where(above > -below, -scale, scale)]

    def affine(low: Value, high: Value) -> list[Value]:
        scale = _stored_scale(high - low, highest - lowest, rule.scale)
        return [scale, simd.rint(-low / scale) + lowest]

    if rule.include_zero:
        scale, zero_point = affine(below, above)
    else:
        tight = affine(low, high)
        widen = ~((low < high) & (abs(tight[1]) <= _MAX_ZERO_POINT))
        scale, zero_point = simd.branch(
            simd.any_lane(widen),
            lambda: [simd.where(widen, a, b) for a, b in zip(affine(below, above), tight, strict=True)],
            lambda: tight,
            likely=False,
        )
    return [scale, simd.clamp(zero_point, -_MAX_ZERO_POINT, _MAX_ZERO_POINT)]  # reached only if the scale saturated


@generator
def solve(target: Target, compute: str, rule: Rule) -> Kernel:
    """Store the parameters of `count` blocks from `group` on, whose ranges were measured in `parts` sets."""

    def finish(low: Value, high: Value, tables: list[Rows], grid_row: int, group: int, count: int) -> None:
        found = _parameters(low.to("float64"), high.to("float64"), rule)
        for values, table, dtype in zip(found, tables, (rule.scale, "int32"), strict=False):
            simd.store(row_at(table, grid_row, dtype) + group, values, count)

    @kernel(ranges=compute)
    def parameters(
        ranges: Pointer, grid_row: int, group: int, count: int, *, parts: int, pitch: int, scale: Rows, zero_point: Rows
    ) -> None:
        for j in range(0, count, _SOLVED):
            low, high = simd.load(ranges + j, _SOLVED), simd.load(ranges + pitch + j, _SOLVED)
            for part in range(1, parts):
                low = min(low, simd.load(ranges + 2 * part * pitch + j, _SOLVED))
                high = max(high, simd.load(ranges + (2 * part + 1) * pitch + j, _SOLVED))
            finish(low, high, (scale, zero_point), grid_row, group + j, count - j)

    return parameters
