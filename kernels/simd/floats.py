"""Exact operations on the digits and exponents of float32 and float64 vectors, with the special values of C."""

from __future__ import annotations

import math
from typing import NamedTuple

from .arithmetic import bits, clamp, copysign, rint, where
from .control import fold_while
from .lanewise import any_lane
from .targets import target
from .values import Value, arithmetic, generic


class Form(NamedTuple):
    mantissa: int
    bias: int


_FORMS = {"float32": Form(23, 127), "float64": Form(52, 1023)}


def form_of(x: Value) -> Form:
    if not isinstance(x, Value) or x.dtype not in _FORMS:
        raise TypeError(f"expected a float32 or float64 vector, got {getattr(x, 'dtype', type(x).__name__)}")
    return _FORMS[x.dtype]


def floor(x: Value) -> Value:
    if target().native.rounds:
        return arithmetic(generic("floor"), x)
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return copysign(floor(abs(x)), x)


def modf(x: Value) -> tuple[Value, Value]:
    """The fraction and the whole part."""
    whole = trunc(x)
    return copysign(where(whole == x, 0.0, x - whole), x), whole


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def signbit(x: Value) -> Value:
    return bits(x) < 0


def head(x: Value, digits: int) -> Value:
    """The leading binary digits alone. Short numbers have exact products, with or without a fused multiply-add."""
    return (bits(x) & -(1 << (form_of(x).mantissa + 1 - digits))).view(x.dtype)


def nearest_integer(shifted: Value) -> tuple[Value, Value]:
    """From a small number plus `rounder`: the whole number nearest to it, as a float and as an integer."""
    mantissa, bias = form_of(shifted)
    return shifted - rounder(shifted), bits(shifted) - (((bias + mantissa) * 2 + 1) << (mantissa - 1))


def rounder(like: Value) -> float:
    """Adding it leaves the nearest integer in the low bits."""
    return 1.5 * 2.0 ** form_of(like).mantissa


def two_to(n: Value, like: Value) -> Value:
    """For an exponent in the normal range."""
    mantissa, bias = form_of(like)
    return ((n + bias) << mantissa).view(like.dtype)


def scaled(x: Value, n: Value) -> Value:
    """x 2^n for x around 1. Two steps reach subnormals and infinity."""
    return x * two_to(n >> 1, x) * two_to(n - (n >> 1), x)


def frexp(x: Value) -> tuple[Value, Value]:
    """m and n with x = m 2^n and 0.5 <= |m| < 1; or x and 0. The integers are as wide as the floats."""
    mantissa, bias = form_of(x)
    subnormal = abs(x) < 2.0 ** (1 - bias)
    word = bits(where(subnormal, x * 2.0**64, x))
    n = ((word >> mantissa) & (2 * bias + 1)) - (bias - 1)
    ordinary = isfinite(x) & (x != 0)
    return where(ordinary, (word - (n << mantissa)).view(x.dtype), x), where(ordinary, where(subnormal, n - 64, n), 0)


def ldexp(x: Value, n: Value) -> Value:
    """x 2^n, rounded once, for any int32 or int64."""
    limit = sum(form_of(x)) + 3
    m, own = frexp(x)
    return scaled(m, clamp(own + clamp(n, -2 * limit, 2 * limit).to(own.dtype), -limit, limit))


def nextafter(x: Value, toward: Value) -> Value:
    """For 16-bit floats too."""
    word, sign = bits(x), bits(toward) & ~bits(abs(toward))
    stepped = where(x == 0, sign | 1, where((x < toward) == (x > 0), word + 1, word - 1)).view(x.dtype)
    return where((x < toward) | (x > toward), stepped, where(x != x, x, toward))


def fmod(a: Value, b: Value) -> Value:
    """The exact remainder, with the sign of `a`. It is long division, by half a float's digits at a time."""
    digits = (form_of(a).mantissa + 1) // 2
    defined = isfinite(a) & (abs(b) > 0)
    divisor = where(defined, abs(b), math.inf)

    def reduced(rest: Value, by: Value) -> Value:
        quotient, high = floor(rest / by), head(by, digits)
        left = rest - quotient * high - quotient * (by - high)
        return where(rest < by, rest, where(left < 0, left + by, left))  # the division may have rounded up

    def is_long(rest: Value) -> Value:
        return rest >= divisor * 2.0**digits

    def shortened(rest: Value) -> list[Value]:
        gap = frexp(rest)[1] - frexp(divisor)[1]
        return [where(is_long(rest), reduced(rest, ldexp(divisor, gap + 1 - digits)), rest)]

    (rest,) = fold_while(lambda rest: any_lane(is_long(rest)), shortened, [where(defined, abs(a), 0.0)])
    return where(defined, copysign(reduced(rest, divisor), a), math.nan)


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's `divmod`, rounded step by step as NumPy does it."""
    rest = fmod(a, b)
    crosses = (rest != 0) & ((b < 0) != (rest < 0))
    near = (a - rest) / b - crosses.to(a.dtype)
    whole = floor(near)
    quotient = where(near == 0, copysign(0.0, a / b), where(near - whole > 0.5, whole + 1, whole))
    return where(b == 0, a / b, quotient), where(rest == 0, copysign(0.0, b), where(crosses, rest + b, rest))
