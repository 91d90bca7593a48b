"""exp, log, tanh and erf on float32 and float64 vectors, to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .arithmetic import at_most, bits, clamp, copysign, fma, where
from .values import Value


class _Precision(NamedTuple):
    mantissa: int
    bias: int
    # Each is the least number of terms whose truncation error is below the last place.
    exp_terms: int
    log_terms: int
    erf_terms: int
    erfc_terms: int
    erfc_end: float  # erfc is 0 from here on


_PRECISIONS = {
    "float32": _Precision(23, 127, 5, 5, 6, 10, 10.0),
    "float64": _Precision(52, 1023, 12, 11, 12, 22, 27.0),
}
# ln 2 in two parts; the first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


def _precision(x: Value) -> _Precision:
    if not isinstance(x, Value) or x.dtype not in _PRECISIONS:
        raise TypeError(f"expected a float32 or float64 vector, got {getattr(x, 'dtype', type(x).__name__)}")
    return _PRECISIONS[x.dtype]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = fma(result, x, coefficient)
    return result


def _fit(function: Callable[[float], float], low: float, high: float, terms: int) -> list[float]:
    """Coefficients, lowest first, of the polynomial that meets the function at Chebyshev's nodes."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), terms - 1, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


@cache
def _exp_series(terms: int) -> list[float]:
    """(exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2."""
    taylor = [1 / math.factorial(n + 2) for n in range(12)]
    return taylor if terms == len(taylor) else _fit(np.polynomial.Polynomial(taylor), -0.35, 0.35, terms)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The integer n and the small e for which exp(x) = 2^n (1 + e)."""
    precision = _precision(x)
    rounder = 1.5 * 2.0**precision.mantissa  # adding it leaves the nearest integer in the low bits
    shifted = fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    rounder_bits = ((precision.bias + precision.mantissa) * 2 + 1) << (precision.mantissa - 1)
    return bits(shifted) - rounder_bits, fma(r * r, _polynomial(r, _exp_series(precision.exp_terms)), r)


def _two_to(n: Value, like: Value) -> Value:
    precision = _precision(like)
    return ((n + precision.bias) << precision.mantissa).view(like.dtype)


def exp(x: Value) -> Value:
    limit = (_precision(x).bias + _precision(x).mantissa + 2) * math.log(2)
    n, e = _reduced(clamp(x, -limit, limit))
    return (e + 1) * _two_to(n >> 1, x) * _two_to(n - (n >> 1), x)  # in two steps, to reach subnormals and infinity


def exp_normal(x: Value) -> Value:
    """A cheaper `exp`: 0 where the result would be subnormal, and infinite within a factor 1.5 of overflow."""
    bias = _precision(x).bias
    n, e = _reduced(clamp(x, -bias * math.log(2), (bias + 1) * math.log(2)))
    return (e + 1) * _two_to(n, x)


def expm1(x: Value) -> Value:
    """exp(x) - 1, for x whose exp is finite."""
    bias = _precision(x).bias
    n, e = _reduced(clamp(x, -60.0, bias * math.log(2)))
    return fma(e, _two_to(n, x), _two_to(n, x) - 1)


def tanh(x: Value) -> Value:
    e = expm1(at_most(abs(x), 20.0) * 2)  # tanh(20) is 1 in float64
    return copysign(e / (e + 2), x)


def log(x: Value) -> Value:
    precision = _precision(x)
    subnormal = x < 2.0 ** (1 - precision.bias)
    word = bits(where(subnormal, x * 2.0**64, x))
    root_half = int(np.array(math.sqrt(0.5), x.dtype).view(word.dtype))
    n = (word - root_half) >> precision.mantissa
    m = (word - (n << precision.mantissa)).view(x.dtype)  # x = m 2^n with m around 1
    n = n.to("int32").to(x.dtype)
    n = where(subnormal, n - 64, n)
    s = (m - 1) / (m + 1)
    near = s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(precision.log_terms)])
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, near))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, x * math.nan))


def log1p(x: Value) -> Value:
    """log(1 + x), for a finite x above -1."""
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded  # the second term puts back what the sum lost


_ERFC_CENTRE = 2.5  # u = (x - c) / (x + c) maps the half line to (-1, 1), where few terms fit


@cache
def _erfc_series(precision: _Precision) -> list[float]:
    """erfc(x) exp(x^2) (x + c) as a polynomial in u."""

    def scaled(u: float) -> float:
        x = _ERFC_CENTRE * (1 + u) / (1 - u)
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (x + _ERFC_CENTRE)
        fraction = x  # the continued fraction avoids the rounding of x * x
        for n in range(200, 0, -1):
            fraction = x + n / 2 / fraction
        return (x + _ERFC_CENTRE) / fraction / math.sqrt(math.pi)

    end = (precision.erfc_end - _ERFC_CENTRE) / (precision.erfc_end + _ERFC_CENTRE)
    return _fit(scaled, -1, end, precision.erfc_terms)


def erfc_of_magnitude(x: Value) -> Value:
    """1 - erf(|x|), accurate far into the tail."""
    x = at_most(abs(x), _precision(x).erfc_end)
    inverse = 1 / (x + _ERFC_CENTRE)
    return exp_normal(-x * x) * inverse * _polynomial((x - _ERFC_CENTRE) * inverse, _erfc_series(_precision(x)))


def erf(x: Value) -> Value:
    terms = range(_precision(x).erf_terms)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return where(abs(x) < 0.5, x * _polynomial(x * x, taylor), copysign(1 - erfc_of_magnitude(x), x))
