"""Circular functions and their inverses on float32 and float64 vectors, to a few units in the last place."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

import numpy as np
from llvmlite import ir

from .arithmetic import at_least, at_most, bits, clamp, copysign, fma, sqrt, where
from .control import local, loop
from .elementary import fit, polynomial
from .floats import form_of, isfinite, nearest_integer, rounder, signbit
from .lanewise import any_lane
from .targets import builder
from .values import I64, Pointer, Value, branch, constant

_HUGE = 2.0**20  # below it, the count of quarter turns times 33 digits of pi / 2 is exact
_PLACES = 1168  # the binary places of 2 / pi that the largest float64 needs
_WINDOW = 192  # those that one angle needs: its own 53, 62 that may cancel, 53 for the result, and some to spare
# Each is the least number of terms whose truncation error is below the last place.
_SINE_TERMS = {"float32": 4, "float64": 8}
_ARCTAN_TERMS = {"float32": 5, "float64": 11}


@cache
def _half_pi() -> Fraction:
    """By Machin's formula."""
    one = 1 << (_PLACES + 64)

    def arccot(x: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * x ** (2 * k + 1))) for k in range(_PLACES // 4))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _half_pi_in_parts(count: int) -> list[float]:
    """All but the last have 33 digits."""
    parts, rest = [], _half_pi()
    for n in range(1, count):
        unit = Fraction(2, 2 ** (33 * n))
        parts.append(float(rest // unit * unit))
        rest %= unit
    return [*parts, float(rest)]


def _reduced_exactly(x: Value, table: Pointer) -> tuple[Value, Value]:
    """`_reduced` for one huge float64. Payne and Hanek's method: only a window of the digits of 2 / pi matters."""
    exponent = clamp((bits(x) >> 52) - 1075, -32, 971)  # keeps the other lanes' reads inside the table
    start = _PLACES - (_WINDOW - 2) - exponent
    digits = ((bits(x) & (2**52 - 1)) | 2**52) << (-start & 7)
    emit, wide = builder(), ir.IntType(_WINDOW)
    window = emit.load((table + ((start + 7) >> 3)).typed(wide), align=1)
    turns = emit.mul(window, emit.zext(digits.ir, wide))  # its top two bits count quarter turns

    def from_bit(place: int) -> Value:
        return Value(emit.trunc(emit.lshr(turns, wide(place)), I64), "int64")

    high, middle, low = (
        from_bit(_WINDOW - 66),
        from_bit(_WINDOW - 98) & 0xFFFFFFFF,
        from_bit(_WINDOW - 130) & 0xFFFFFFFF,
    )
    fraction = (high & -0x800).to("float64") + ((high & 0x7FF) << 32 | middle).to("float64") * 2.0**-32
    fraction += low.to("float64") * 2.0**-64
    return from_bit(_WINDOW - 2) + (high < 0), fraction * (math.pi / 2 * 2.0**-64)


def _reduced(x: Value) -> tuple[Value, Value]:
    """An integer n, right in its last two bits, and the r within pi / 4 of 0 for which |x| = n pi / 2 + r."""
    size = abs(x).to("float64")
    whole, n = nearest_integer(fma(size, 2 / math.pi, rounder(size)))
    parts = _half_pi_in_parts(2 if x.dtype == "float32" else 4)
    first = fma(whole, -parts[0], size)
    r = fma(whole, -parts[1], first)
    if x.dtype == "float64":
        r = fma(whole, -parts[2], r) + fma(whole, -parts[3], fma(whole, -parts[1], first - r))
    huge = (abs(x) >= _HUGE) & isfinite(x)

    def lane_by_lane() -> list[Value]:
        digits = int(2**_PLACES / _half_pi())
        words = [(digits >> place) % 2**64 for place in range(0, _PLACES + 128, 64)]
        table, counts, angles = local("uint64", len(words)), local("int64", x.lanes), local("float64", x.lanes)
        table.write(constant(words, "uint64"))
        angles.write(size)
        for lane in loop(0, x.lanes):
            counts[lane], angles[lane] = _reduced_exactly(angles[lane], table.view("uint8"))
        return [where(huge, counts.read(x.lanes), n), where(huge, angles.read(x.lanes), r)]

    count, angle = branch(any_lane(huge), lane_by_lane, lambda: [n, r], likely=False)
    return count.to(bits(x).dtype), angle.to(x.dtype)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    terms, square = _SINE_TERMS[r.dtype], r * r
    sine = polynomial(square, [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(terms)])
    cosine = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 2)])
    return fma(r * square, sine, r), cosine


def _sine(n: Value, r: Value) -> Value:
    """sin(n pi / 2 + r)."""
    size = where(n & 1 == 0, *_sine_and_cosine(r))
    return where(n & 2 == 0, size, -size)


def sin(x: Value) -> Value:
    of_size = _sine(*_reduced(x))
    return where(signbit(x), -of_size, of_size)


def cos(x: Value) -> Value:
    n, r = _reduced(x)
    return _sine(n + 1, r)


def tan(x: Value) -> Value:
    n, r = _reduced(x)
    sine, cosine = _sine_and_cosine(r)
    of_size = where(n & 1 == 0, sine, -cosine) / where(n & 1 == 0, cosine, sine)
    return where(signbit(x), -of_size, of_size)


@cache
def _arctan_series(terms: int) -> list[float]:
    """(arctan(t) - t) / t^3 as a polynomial in t^2, for |t| <= tan(pi / 8)."""
    return fit(np.polynomial.Polynomial([(-1) ** (k + 1) / (2 * k + 3) for k in range(30)]), 0, 0.172, terms)


def arctan2(y: Value, x: Value) -> Value:
    one = constant(1, x.dtype, x.lanes)
    low, high = at_most(abs(y), abs(x)), at_least(abs(y), abs(x))
    # The sum must not overflow, nor the comparison round among subnormals.
    scale = where(high > 2.0 ** (form_of(x).bias - 2), 0.25, where(high < 1, 2.0**60, one))
    a, b = low * scale, high * scale
    diagonal = (a > b * math.tan(math.pi / 8)) | (low == math.inf)
    t = where(low == high, 0.0, where(diagonal, a - b, a) / where(diagonal, a + b, b))
    rest = fma(t * t * t, polynomial(t * t, _arctan_series(_ARCTAN_TERMS[x.dtype])), t)
    eighths = where(diagonal, one, 0.0)  # of a turn; the angle is these and the rest
    for mirrored, mirror in (abs(y) > abs(x), 2), (signbit(x), 4):
        eighths, rest = where(mirrored, mirror - eighths, eighths), where(mirrored, -rest, rest)
    eighth = float(np.array(math.pi / 4, x.dtype))
    angle = fma(eighths, eighth, fma(eighths, float(_half_pi() / 2 - Fraction(eighth)), rest))
    return where((x != x) | (y != y), math.nan, copysign(angle, y))


def arctan(x: Value) -> Value:
    return arctan2(x, constant(1, x.dtype, x.lanes))


def arcsin(x: Value) -> Value:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


def arccos(x: Value) -> Value:
    return arctan2(sqrt((1 - x) * (1 + x)), x)
