"""Dynamic quantization's parameters: the range of each block's finite values, and the scale and zero point for it.

A set of ranges is `pitch` lows followed by `pitch` highs. `pitch` is a multiple of `NARROW`, so they need no masks.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import ml_dtypes

from .. import simd
from ..addresses import Rows
from ..lang import Bytes, Span, kernel, spans
from ..rows.sweeps import NARROW, Read, Sweep
from ..simd import Pointer, Value
from .codes import limits
from .quantization import WIDE
from .signatures import Measure, Solve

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


def _no_bounds(dtype: str, lanes: int) -> list[Value]:
    return [simd.splat(bound, dtype, lanes) for bound in (math.inf, -math.inf)]


def _widened(low: Value, high: Value, values: Value) -> list[Value]:
    """Comparisons pass over NaN."""
    parts = simd.split(simd.join([values] * max(low.lanes // values.lanes, 1)), low.lanes)
    return [functools.reduce(simd.at_most, parts, low), functools.reduce(simd.at_least, parts, high)]


def _finite(values: Value) -> Value:
    return values - values + values  # an infinity becomes NaN


def _widen_each(x: Pointer, count: int, lows: Pointer, highs: Pointer) -> None:
    def step(read: Read) -> None:
        values, low, high = _finite(read(x, math.nan)), lows + read.offset, highs + read.offset
        simd.store(low, simd.at_most(simd.load(low, read.width), values))
        simd.store(high, simd.at_least(simd.load(high, read.width), values))

    Sweep(lows.dtype, WIDE).cover(simd.constant(0, "int64"), count, step)


def _bounds(x: Pointer, block: Span, compute: str) -> list[Value]:
    """The least and the greatest finite value. Only a block that proves to hold an infinity pays to screen them."""

    def step(read: Read, low: Value, high: Value) -> list[Value]:
        return _widened(low, high, read(x, math.nan))

    def screened(j: Value, low: Value, high: Value) -> list[Value]:
        return _widened(low, high, _finite(simd.load_as(compute, x + j, NARROW, block.stop - j, math.nan)))

    def folded(low: Value, high: Value) -> list[Value]:
        return [simd.smallest(low), simd.largest(high)]

    lanes = max(2 * simd.lanes(compute), NARROW)  # two registers of each bound hide a comparison's latency
    low, high = folded(*Sweep(compute, WIDE).cover(block.start, block.stop, step, _no_bounds(compute, lanes)))
    return simd.branch(
        high - low < math.inf,
        lambda: [low, high],
        lambda: folded(*simd.fold(block.start, block.stop, NARROW, screened, _no_bounds(compute, NARROW))),
    )


@kernel(Measure)
def measure(values: Bytes, count: int, ranges: Bytes, /, block: int, pitch: int, *, source: str, each: bool) -> None:
    """`each` is for blocks of one value."""
    compute = range_type(source)
    x, lows, highs = values.view(source), ranges.view(compute), ranges.view(compute) + pitch
    if count == 0:
        for j in range(0, pitch, NARROW):
            simd.store(lows + j, simd.splat(math.inf, compute, NARROW))
            simd.store(highs + j, simd.splat(-math.inf, compute, NARROW))
    elif each:
        _widen_each(x, count, lows, highs)
    else:
        for group in spans(0, count, block):
            low, high = _bounds(x, group, compute)
            lows[group.index], highs[group.index] = min(lows[group.index], low), max(highs[group.index], high)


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
    lowest, highest = limits(rule.code)
    below, above = simd.at_most(low, 0), simd.at_least(high, 0)  # both 0 for a block with no finite value
    if rule.symmetric:
        reach = simd.at_least(above, -below)
        if rule.code not in ("int4", "int5", "int6"):  # with so few codes, the lowest is worth using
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


@kernel(Solve)
def solve(
    ranges: Bytes,
    grid_row: int,
    group: int,
    count: int,
    /,
    parts: int,
    pitch: int,
    scale: Rows,
    zero_point: Rows | None,
    *,
    compute: str,
    rule: Rule,
) -> None:
    """The ranges were measured in `parts` sets."""
    for j in range(0, count, _SOLVED):
        first = ranges.view(compute) + j
        low, high = simd.load(first, _SOLVED), simd.load(first + pitch, _SOLVED)
        for part in range(1, parts):
            low = min(low, simd.load(first + 2 * part * pitch, _SOLVED))
            high = max(high, simd.load(first + (2 * part + 1) * pitch, _SOLVED))
        found = _parameters(low.to("float64"), high.to("float64"), rule)
        simd.store(scale[grid_row] + group + j, found[0], count - j)
        if zero_point is not None:
            simd.store(zero_point[grid_row] + group + j, found[1], count - j)
