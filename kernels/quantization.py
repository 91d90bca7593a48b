"""Turning floats into codes and back, a stretch of a row at a time.

No step is fused or approximated, so every ISA gives the same bits. The FP16 variants are the one exception.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from . import simd
from .codes import LIMITS, load_codes, storage_type, store_codes
from .rows import Rows, row_at
from .simd import Kernel, Pointer, Target, Value, generator, kernel, routine

WIDE = 32  # elements in a step: the commonest group, and one AVX2 register of byte codes
NARROW = 8  # for what is left of a block: one word of four-bit codes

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


def _sweep(step: Callable[..., None]) -> Callable[..., None]:
    """A routine that runs `step(state, column, lanes, count)` from one column to another."""

    @simd.staged
    def wide(state: Any, column: int) -> None:
        step(state, column, WIDE, None)

    @simd.staged
    def narrow(state: Any, column: int, count: int) -> None:
        step(state, column, NARROW, count)

    @routine
    def sweep(state: Any, column: int, end: int) -> None:
        while column + WIDE <= end:
            wide(state, column)
            column += WIDE
        while column < end:
            narrow(state, column, end - column)
            column += NARROW

    return sweep


@generator
def convert_row(target: Target, spec: RowSpec) -> Kernel:
    """Encode or decode the columns from `start` to `end` of a row. `group` is the block that holds `start`."""
    compute = "float64" if spec.floats == "float64" and not spec.encoding else "float32"
    in_runs = spec.lookup == "run"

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

    @_sweep
    def sweep(state: Any, column: Value, lanes: int, count: Any) -> None:
        floats, codes, index, block, parameters = state
        scale, zero_point, offset = (fetch(p, index, block, column, lanes, count) for p in parameters)
        if spec.encoding:
            x = simd.load_as(compute, floats + column, lanes, count)
            store_codes(codes, spec.code, column, encode(x, scale, zero_point, spec.code), count)
        else:
            code = load_codes(codes, spec.code, column, lanes, count).to(compute)
            simd.store(floats + column, decode(code, scale, zero_point, offset), count)

    @_sweep
    def sweep_half(state: Any, column: Value, lanes: int, count: Any) -> None:
        floats, codes, _, _, (scale, zero_point, _) = state
        source, destination = (floats, codes) if spec.encoding else (codes, floats)
        x = simd.load(source + column, lanes, count)
        y = _encode_half(x, scale, zero_point, spec.code) if spec.encoding else _decode_half(x, scale, zero_point)
        simd.store(destination + column, y, count)

    @simd.staged
    def locate(tables: list[Rows], grid_row: int) -> list[Pointer | None]:
        return [dtype and row_at(t, grid_row, dtype) for t, dtype in zip(tables, spec.parameters, strict=True)]

    @simd.staged
    def stretch(arrays: Any, parameters: Any, group: int, start: int, end: int) -> None:
        if in_runs:
            parameters = [p and p[group].to(compute) for p in parameters]
        state = [*arrays, parameters]
        simd.branch(
            spec.half and _fits_half(*parameters[:2]),
            lambda: sweep_half(state, start, end),
            lambda: sweep(state, start, end),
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
