"""Turning floats into codes and back, a stretch of a row at a time.

Every ISA gives the bits of the plain formulas in `encode` and `decode`. The FP16 variants are the one exception.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..simd import Pointer, Target, Value, saturated_bytes, truncated
from .codes import FOUR_BIT, INTEGER_CODES, LIMITS, load_codes, storage_type, store_codes

WIDE = 32  # elements in a step: the commonest group, and one AVX2 register of byte codes
NARROW = 8  # for what is left of a block: one word of four-bit codes

_AHEAD = 1 << 14  # bytes: the next piece of a dynamic quantization arrives while this one is encoded

# An estimate of x / scale + zero_point has 16 bits of fraction. With a zero point within 256, and where the code does
# not saturate, it lies within 8 of their units of the float32 quotient: three roundings at 2^25, and a truncation.
_ONE, _DOUBT = 1 << 16, 16

# In float16, 1536 + n has the bits 0x6600 + n for any whole n within 512, so rounding and converting are one addition.
_HALF_CARRIER, _HALF_CARRIER_BITS = 1536.0, 0x6600


def encode(x: Value, scale: Any, zero_point: Any, code_type: str) -> Value:
    """The saturated code of each lane, in `x`'s float type, for `simd.store` to convert to the code's own.

    Float codes take no zero point, and are rounded by that conversion. NaN becomes the code for 0, or NaN in float8.
    """
    y = x / scale
    if code_type not in simd.FLOAT8:
        y = simd.where(y == y, y, 0)
    if not simd.is_float(code_type):
        y = simd.rint(y) if zero_point is None else simd.rint(y) + zero_point
    return simd.clamp(y, *LIMITS[code_type])


def decode(code: Value, scale: Any, zero_point: Any = None, offset: Any = None) -> Value:
    """The value of each code, given as a float. A parameter that is None is left out."""
    value = code if zero_point is None else code - zero_point
    value = value if scale is None else value * scale
    return value if offset is None else value + offset


def _estimator(scale: Value, zero_point: Value | None) -> list[Value]:
    """The factor and the addend of the estimate. Where its error has no bound, they make it NaN."""
    bounded = (abs(scale) > 2.0**-100) & (abs(scale) < 2.0**100)
    addend = simd.constant(_ONE // 2 + _DOUBT, "float32")
    if zero_point is not None:
        bounded, addend = bounded & (abs(zero_point) <= 256), zero_point * _ONE + addend
    return [simd.where(bounded, _ONE / scale, math.nan), addend]


def _encode_quickly(x: Value, estimator: list[Value], code_type: str, exactly: Callable[[], Value]) -> Value:
    """Byte codes by a multiplication, at a third of a division's cost, unless some lane is too near a tie to tell.

    NaN and huge values truncate to a number with no fraction, so they count as ties.
    """
    estimate = truncated(simd.fma(x, *estimator))
    least = functools.reduce(simd.at_most, simd.split(estimate.view("uint16"), 16))
    in_doubt = simd.any_lane(least.view("int32") & (_ONE - 2 * _DOUBT) == 0)
    codes = simd.branch(in_doubt, lambda: exactly().to("int32"), lambda: estimate >> 16, likely=False)
    return simd.clamp(saturated_bytes(codes, "uint8" if code_type.startswith("u") else "int8"), *LIMITS[code_type])


def _fits_half(scale: Value, zero_point: Value | None) -> Value:
    """Whether the scale and its inverse are normal in float16, no value overflows, and the error stays under a code."""
    fits = (abs(scale) >= 2.0**-14) & (abs(scale) <= 2.0**6)
    return fits if zero_point is None else fits & (abs(zero_point) <= 256)


def _carrier(zero_point: Value | None, lanes: int) -> Value:
    return simd.splat(_HALF_CARRIER if zero_point is None else zero_point + _HALF_CARRIER, "float16", lanes)


def _encode_half(x: Value, scale: Value, zero_point: Value | None, code_type: str) -> Value:
    carrier = _carrier(zero_point, x.lanes)
    word = simd.bits(simd.fma(x, simd.splat(1 / scale, "float16", x.lanes), carrier))
    word = simd.where(simd.bits(x) & 0x7FFF > 0x7C00, simd.bits(carrier), word)
    return simd.clamp(word, *(_HALF_CARRIER_BITS + limit for limit in LIMITS[code_type]))  # the low byte is the code


def _decode_half(code: Value, scale: Value, zero_point: Value | None) -> Value:
    carried = (code.to("int16") + _HALF_CARRIER_BITS).view("float16")
    return (carried - _carrier(zero_point, code.lanes)) * simd.splat(scale, "float16", code.lanes)


class RowSpec(NamedTuple):
    encoding: bool
    floats: str
    code: str
    parameters: tuple[str | None, ...]  # the types of the scale, the zero point and the offset
    # How a column finds its parameters. "run": a block shares one. "each": they lie side by side.
    # "divide" and "index": lane by lane, from the block's size or from the group index.
    lookup: str
    half: bool = False  # FP16 arithmetic, where the parameters fit


def sweep(start: Value, end: Value, step: Callable[..., Any], carried: Sequence[Value] = (), unit: int = 1) -> Any:
    """`carried = step(column, lanes, count, *carried)` over the columns. Steps start on multiples of `unit`.

    The last wide step goes over some columns again rather than need a mask, so `step` must not mind repeats.
    """
    last = (end - WIDE) & -unit
    rest = simd.where(start <= last, last + WIDE, start)
    carried = simd.fold(start, rest, WIDE, lambda j, *now: step(simd.at_most(j, last), WIDE, None, *now), carried)
    return simd.fold(rest, end, NARROW, lambda j, *now: step(j, NARROW, end - j, *now), carried)


@generator
def convert_row(target: Target, spec: RowSpec) -> Kernel:
    """Encode or decode the columns from `start` to `end` of a row. `group` is the block that holds `start`."""
    compute = "float64" if spec.floats == "float64" and not spec.encoding else "float32"
    in_runs = spec.lookup == "run"
    in_bytes = spec.code in INTEGER_CODES and simd.itemsize(spec.code) == 1
    estimating = spec.encoding and in_runs and in_bytes and target.native.truncates

    def fetch(parameter: Any, index: Pointer, block: Value, column: Value, lanes: int, count: Any) -> Value | None:
        if parameter is None or in_runs:
            return parameter
        if spec.lookup == "each":
            return simd.load_as(compute, parameter + column, lanes, count)
        if spec.lookup == "index":
            groups = simd.load(index + column, lanes, count)
        else:
            groups = (simd.constant(range(lanes), "int64") + column) // block
        return simd.gather(parameter, groups, count).to(compute)

    def exact(arrays: Any, parameters: Any, start: Value, end: Value) -> None:
        floats, codes, index, block = arrays
        estimator = _estimator(*parameters[:2]) if estimating else None

        def step(column: Value, lanes: int, count: Any) -> None:
            scale, zero_point, offset = (fetch(p, index, block, column, lanes, count) for p in parameters)
            if not spec.encoding:
                code = load_codes(codes, spec.code, column, lanes, count).to(compute)
                simd.store(floats + column, decode(code, scale, zero_point, offset), count)
                return
            x = simd.load_as(compute, floats + column, lanes, count)
            exactly = functools.partial(encode, x, scale, zero_point, spec.code)
            found = _encode_quickly(x, estimator, spec.code, exactly) if estimator and lanes == WIDE else exactly()
            store_codes(codes, spec.code, column, found, count)
            for line in range(0, lanes * simd.itemsize(spec.floats), simd.CACHE_LINE):
                simd.prefetch(simd.advance(floats + column, _AHEAD + line), 2)

        sweep(start, end, step, unit=2 if spec.code in FOUR_BIT else 1)

    def in_halves(arrays: Any, parameters: Any, start: Value, end: Value) -> None:
        (floats, codes, *_), (scale, zero_point, _) = arrays, parameters
        source, destination = (floats, codes) if spec.encoding else (codes, floats)

        def step(column: Value, lanes: int, count: Any) -> None:
            x = simd.load(source + column, lanes, count)
            y = _encode_half(x, scale, zero_point, spec.code) if spec.encoding else _decode_half(x, scale, zero_point)
            simd.store(destination + column, y, count)

        sweep(start, end, step)

    def locate(tables: list[Rows], grid_row: int) -> list[Pointer | None]:
        return [row_at(t, grid_row, dtype) if dtype else None for t, dtype in zip(tables, spec.parameters, strict=True)]

    def stretch(arrays: Any, parameters: Any, group: Value, start: Value, end: Value) -> None:
        if in_runs:
            parameters = [p and p[group].to(compute) for p in parameters]
        simd.branch(
            spec.half and _fits_half(*parameters[:2]),
            lambda: in_halves(arrays, parameters, start, end),
            lambda: exact(arrays, parameters, start, end),
        )

    stored = storage_type(spec.code)

    @kernel(floats=spec.floats, index="int32")
    def convert(
        floats: Pointer,
        row: int,
        grid_row: int,
        group: int,
        start: int,
        end: int,
        *,
        codes: Rows,
        scale: Rows,
        zero_point: Rows,
        offset: Rows,
        index: Pointer,
        block: int,
    ) -> None:
        arrays = floats, row_at(codes, row, stored), index, block
        parameters = locate((scale, zero_point, offset), grid_row)
        while start < end:
            stop = min((group + 1) * block, end) if in_runs else end
            stretch(arrays, parameters, group, start, stop)
            group, start = group + 1, stop

    return convert
