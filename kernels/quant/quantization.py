"""Turning floats into codes and back, a stretch of a row at a time.

Every ISA gives the bits of the plain formulas in `encode` and `decode`. The FP16 variants are the one exception.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..addresses import Addresses, Rows
from ..lang import Bytes, Record, kernel
from ..rows.sweeps import Read, Sweep
from ..simd import Pointer, Value, saturated_bytes, truncated
from .codes import INTEGER_CODES, ODD_WIDTHS, limits, load_codes, per_element, storage_type, store_codes
from .signatures import Convert, Stretch

WIDE = 32  # elements in a step: the commonest group, and one AVX2 register of byte codes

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
    return simd.clamp(y, *limits(code_type))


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
    return simd.clamp(saturated_bytes(codes, "uint8" if code_type.startswith("u") else "int8"), *limits(code_type))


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
    return simd.clamp(word, *(_HALF_CARRIER_BITS + limit for limit in limits(code_type)))  # the low byte is the code


def _decode_half(code: Value, scale: Value, zero_point: Value | None) -> Value:
    carried = (code.to("int16") + _HALF_CARRIER_BITS).view("float16")
    return (carried - _carrier(zero_point, code.lanes)) * simd.splat(scale, "float16", code.lanes)


class Conversion(NamedTuple):
    encoding: bool
    floats: str
    code: str
    # How a column finds its parameters. "run": a block shares one. "each": they lie side by side.
    # "divide" and "index": lane by lane, from the block's size or from the group index.
    lookup: str
    half: bool = False  # FP16 arithmetic, where the parameters fit

    @property
    def compute(self) -> str:
        return "float64" if self.floats == "float64" and not self.encoding else "float32"


class Parameters(Record):
    """The scale, zero point and offset, by grid row. A kernel narrows them to one grid row's, then to their values."""

    scale: Rows | None
    zero_point: Rows | None
    offset: Rows | None

    def each(self, function: Callable[[Any], Any]) -> Any:
        return Parameters(*(p and function(p) for p in (self.scale, self.zero_point, self.offset)))

    def of_row(self, grid_row: int) -> Any:
        return self.each(lambda rows: rows[grid_row])

    def of_block(self, group: int, dtype: str) -> Any:
        return self.each(lambda row: row[group].to(dtype))


class _Row(Record):
    floats: Pointer
    codes: Pointer
    index: Any
    block: int
    how: Conversion

    def _lanewise(self, parameters: Parameters, read: Read) -> Any:
        """The parameters of each lane of a vector."""
        if self.how.lookup == "run":
            return parameters
        if self.how.lookup == "each":
            return parameters.each(lambda row: read(row))
        if self.how.lookup == "index":
            groups = simd.load(self.index + read.offset, read.width, read.available)
        else:
            groups = (simd.constant(range(read.width), "int64") + read.offset) // self.block
        return parameters.each(lambda row: simd.gather(row, groups, read.available).to(self.how.compute))

    def _encoder(self, parameters: Any) -> Callable[[Read], None]:
        code = self.how.code
        in_bytes = code in ODD_WIDTHS or (code in INTEGER_CODES and simd.itemsize(code) == 1)
        estimating = self.how.lookup == "run" and in_bytes and simd.target().native.truncates
        estimator = _estimator(parameters.scale, parameters.zero_point) if estimating else None

        def step(read: Read) -> None:
            own, x = self._lanewise(parameters, read), read(self.floats)
            exactly = functools.partial(encode, x, own.scale, own.zero_point, code)
            found = _encode_quickly(x, estimator, code, exactly) if estimator and read.width == WIDE else exactly()
            store_codes(self.codes, code, read.offset, found, read.available)
            simd.prefetch(simd.advance(self.floats + read.offset, _AHEAD), 2, read.width)

        return step

    def _decode(self, parameters: Parameters, read: Read) -> None:
        own = self._lanewise(parameters, read)
        code = load_codes(self.codes, self.how.code, read.offset, read.width, read.available).to(self.how.compute)
        simd.store(self.floats + read.offset, decode(code, own.scale, own.zero_point, own.offset), read.available)

    def convert(self, parameters: Parameters, start: Any, end: Any) -> None:
        step = self._encoder(parameters) if self.how.encoding else functools.partial(self._decode, parameters)
        Sweep(self.how.compute, WIDE).cover(start, end, step, unit=per_element(self.how.code))

    def convert_in_halves(self, own: Any, start: Any, end: Any) -> None:
        def step(read: Read) -> None:
            if self.how.encoding:
                codes = _encode_half(read(self.floats), own.scale, own.zero_point, self.how.code)
                simd.store(self.codes + read.offset, codes, read.available)
            else:
                codes = simd.load(self.codes + read.offset, read.width, read.available)
                simd.store(self.floats + read.offset, _decode_half(codes, own.scale, own.zero_point), read.available)

        Sweep("float16", WIDE).cover(start, end, step)


@kernel(Convert)
def convert_row(
    floats: Bytes,
    at: Stretch,
    /,
    codes: Addresses,
    parameters: Parameters,
    index: Pointer | None,
    block: int,
    *,
    how: Conversion,
) -> None:
    row = _Row(floats.view(how.floats), codes[at.row].view(storage_type(how.code)), index, block, how)
    found = parameters.of_row(at.grid_row)
    if how.lookup != "run":
        row.convert(found, at.start, at.end)
        return
    group, start = at.group, at.start
    while start < at.end:
        own, stop = found.of_block(group, how.compute), min((group + 1) * block, at.end)
        if how.half and _fits_half(own.scale, own.zero_point):
            row.convert_in_halves(own, start, stop)
        else:
            row.convert(own, start, stop)
        group, start = group + 1, stop
