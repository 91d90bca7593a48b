"""exp, log, tanh and erf on float32 and float64 vectors, to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .arithmetic import at_most, bits, clamp, copysign, fma, where
from .floats import form_of, nearest_integer, rounder, scaled, two_to
from .values import Value


class _Precision(NamedTuple):
    # Each is the least number of terms whose truncation error is below the last place.
    exp_terms: int
    log_terms: int
    erf_terms: int
    erfc_terms: int
    erfc_end: float  # erfc is 0 from here on


_PRECISIONS = {
    "float32": _Precision(5, 5, 6, 10, 10.0),
    "float64": _Precision(12, 11, 12, 22, 27.0),
}
# ln 2 in two parts; the first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


def _precision(x: Value) -> _Precision:
    form_of(x)  # refuses other types
    return _PRECISIONS[x.dtype]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = fma(result, x, coefficient)
    return result


def fit(function: Callable[[float], float], low: float, high: float, terms: int) -> list[float]:
    """Coefficients, lowest first, of the polynomial that meets the function at Chebyshev's nodes."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), terms - 1, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


@cache
def _exp_series(terms: int) -> list[float]:
    taylor = [1 / math.factorial(n + 2) for n in range(12)]
    return taylor if terms == len(taylor) else fit(np.polynomial.Polynomial(taylor), -0.35, 0.35, terms)


def exp_excess(r: Value) -> Value:
    """(exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2."""
    return polynomial(r, _exp_series(_precision(r).exp_terms))


def exp_limit(like: Value) -> float:
    """Beyond it, on either side, exp is 0 or infinite."""
    return (sum(form_of(like)) + 2) * math.log(2)


def exp_parts(x: Value) -> tuple[Value, Value]:
    """The integer n and the small e for which exp(x) = 2^n (1 + e)."""
    whole, n = nearest_integer(fma(x, 1 / math.log(2), rounder(x)))
    r = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return n, fma(r * r, exp_excess(r), r)


def exp(x: Value) -> Value:
    n, e = exp_parts(clamp(x, -exp_limit(x), exp_limit(x)))
    return scaled(e + 1, n)


def exp_normal(x: Value) -> Value:
    """A cheaper `exp`: 0 where the result would be subnormal, and infinite within a factor 1.5 of overflow."""
    bias = form_of(x).bias
    n, e = exp_parts(clamp(x, -bias * math.log(2), (bias + 1) * math.log(2)))
    return (e + 1) * two_to(n, x)


def expm1_normal(x: Value) -> Value:
    """A cheaper `expm1`, for x whose exp is finite. A zero loses its sign."""
    n, e = exp_parts(clamp(x, -60.0, form_of(x).bias * math.log(2)))
    return fma(e, two_to(n, x), two_to(n, x) - 1)


def expm1(x: Value) -> Value:
    n, e = exp_parts(clamp(x, -60.0, exp_limit(x)))
    return copysign(where(x > 60, scaled(e + 1, n), fma(e, two_to(n, x), two_to(n, x) - 1)), x)


def tanh(x: Value) -> Value:
    e = expm1_normal(at_most(abs(x), 20.0) * 2)  # tanh(20) is 1 in float64
    return copysign(e / (e + 2), x)


def log_parts(x: Value) -> tuple[Value, Value]:
    """The whole number n and the m around 1 for which a positive finite x is m 2^n."""
    mantissa, bias = form_of(x)
    subnormal = x < 2.0 ** (1 - bias)
    word = bits(where(subnormal, x * 2.0**64, x))
    root_half = int(np.array(math.sqrt(0.5), x.dtype).view(word.dtype))
    n = (word - root_half) >> mantissa
    whole = n.to("int32").to(x.dtype)
    return where(subnormal, whole - 64, whole), (word - (n << mantissa)).view(x.dtype)


def log_near_one(m: Value) -> Value:
    s = (m - 1) / (m + 1)
    return s * polynomial(s * s, [2 / (2 * i + 1) for i in range(_precision(m).log_terms)])


def with_log_limits(x: Value, logarithm: Value) -> Value:
    """A logarithm of any x, from one that holds where x is positive and finite."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x == 0, -math.inf, x * math.nan))


def log(x: Value) -> Value:
    n, m = log_parts(x)
    return with_log_limits(x, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, log_near_one(m))))


def log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded  # by the sum
    return copysign(log(rounded) + where(lost != lost, 0.0, lost), x)


_ERFC_CENTRE = 2.5  # u = (x - c) / (x + c) maps the half line to (-1, 1), where few terms fit


@cache
def _erfc_series(precision: _Precision) -> list[float]:
    """erfc(x) exp(x^2) (x + c) as a polynomial in u."""

    def of_u(u: float) -> float:
        x = _ERFC_CENTRE * (1 + u) / (1 - u)
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (x + _ERFC_CENTRE)
        fraction = x  # the continued fraction avoids the rounding of x * x
        for n in range(200, 0, -1):
            fraction = x + n / 2 / fraction
        return (x + _ERFC_CENTRE) / fraction / math.sqrt(math.pi)

    end = (precision.erfc_end - _ERFC_CENTRE) / (precision.erfc_end + _ERFC_CENTRE)
    return fit(of_u, -1, end, precision.erfc_terms)


def erfc_of_magnitude(x: Value) -> Value:
    """1 - erf(|x|), accurate far into the tail."""
    x = at_most(abs(x), _precision(x).erfc_end)
    inverse = 1 / (x + _ERFC_CENTRE)
    return exp_normal(-x * x) * inverse * polynomial((x - _ERFC_CENTRE) * inverse, _erfc_series(_precision(x)))


def erf(x: Value) -> Value:
    terms = range(_precision(x).erf_terms)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return where(abs(x) < 0.5, x * polynomial(x * x, taylor), copysign(1 - erfc_of_magnitude(x), x))
