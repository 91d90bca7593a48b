"""Dynamic quantization's parameters: the range of each block's finite values, and the scale and zero point for it.

A set of ranges is `pitch` lows followed by `pitch` highs. `pitch` is a multiple of `NARROW`, so they need no masks.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ml_dtypes

from . import simd
from .codes import LIMITS
from .quantization import NARROW, WIDE
from .rows import Rows, row_at
from .simd import Kernel, Pointer, Target, Value, generator, kernel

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
    """Widen the ranges by `count` values in blocks of `block`; with `each`, blocks of one. `fresh` starts them anew."""
    compute = range_type(source)
    # Two registers each of lows and highs hide the latency of a comparison.
    lanes = max(min(2 * target.lanes(compute), WIDE), NARROW)

    def finite(x: Pointer, lanes: int, count: Any) -> Value:
        values = simd.load_as(compute, x, lanes, count, math.nan)
        return values - values + values  # an infinity becomes NaN, which the comparisons pass over

    @simd.staged
    def nothing(lanes: int) -> list[Value]:
        return [simd.splat(bound, compute, lanes) for bound in (math.inf, -math.inf)]

    @simd.staged
    def widened(bounds: list[Value], x: Pointer, width: int, count: Any) -> list[Value]:
        low, high = bounds
        for part in simd.split(finite(x, width, count), low.lanes):
            low, high = simd.at_most(low, part), simd.at_least(high, part)
        return [low, high]

    @simd.staged
    def narrowed(bounds: list[Value]) -> list[Value]:
        low, high = bounds
        while low.lanes > NARROW:
            low, high = simd.at_most(*simd.split(low, low.lanes // 2)), simd.at_least(*simd.split(high, low.lanes // 2))
        return [low, high]

    @kernel(x=source, ranges=compute)
    def widen(x: Pointer, count: int, ranges: Pointer, fresh: int, *, block: int, pitch: int) -> None:
        lows, highs = ranges, ranges + pitch
        if fresh:
            for j in range(0, pitch, NARROW):
                low, high = nothing(NARROW)
                simd.store(lows + j, low)
                simd.store(highs + j, high)
        if each:
            for j in range(0, count, NARROW):
                known = simd.load(lows + j, NARROW), simd.load(highs + j, NARROW)
                low, high = widened(known, x + j, NARROW, count - j)
                simd.store(lows + j, low)
                simd.store(highs + j, high)
            return
        group, column = 0, 0
        while column < count:
            end, many = min(column + block, count), nothing(lanes)
            while column + WIDE <= end:
                many = widened(many, x + column, WIDE, None)
                column += WIDE
            few = narrowed(many)
            while column < end:
                few = widened(few, x + column, NARROW, end - column)
                column += NARROW
            lows[group] = min(lows[group], simd.smallest(few[0]))
            highs[group] = max(highs[group], simd.largest(few[1]))
            group, column = group + 1, end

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

    @simd.staged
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
