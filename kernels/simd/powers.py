"""Powers, roots, logarithms in other bases, and hyperbolic functions, on float32 and float64 vectors.

`power`, `cbrt` and `log10` carry extra digits, so that a result that a float can hold, such as log10(1000), is exact.
"""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction

from .arithmetic import at_least, at_most, clamp, copysign, fma, maximum, sqrt, where
from .elementary import (
    exp,
    exp_excess,
    exp_limit,
    exp_parts,
    log,
    log1p,
    log_near_one,
    log_parts,
    polynomial,
    with_log_limits,
)
from .floats import floor, form_of, head, isfinite, nearest_integer, rounder, scaled, two_to
from .lanewise import any_lane
from .values import Value, branch, constant

_Pair = tuple[Value, Value]  # a float64 of few digits, and a small correction to it


def _constant_pair(number: Fraction) -> tuple[float, float]:
    """For a number below 1."""
    high = round(number * 2**26) / 2**26
    return high, float(number - Fraction(high))


_LN2 = _constant_pair(Fraction(Context(prec=40).ln(2)))
_LOG10_E = _constant_pair(1 / Fraction(Context(prec=40).ln(10)))
_THIRD = _constant_pair(Fraction(1, 3))


def _precise_log(x: Value) -> _Pair:
    """log(x) to 64 bits, for a positive finite float64. It is 2 (atanh(s) + atanh(u)), with s short and u tiny."""
    n, m = log_parts(x)
    f = m - 1
    s, f_high = head(f / (m + 1), 17), head(f, 26)  # the cube of 17 digits is exact
    u = (f - 2 * s - s * f_high - s * (f - f_high)) / (m + 1 - s * f)
    cube = s * s * s
    third = head(cube * (1 / 3), 50)
    series = cube * (s * s) * polynomial(s * s, [1 / (2 * i + 5) for i in range(11)])
    half = s + third
    small = (s - half + third) + fma(u * u, u * (1 / 3), (cube - 3 * third) * (1 / 3)) + u + series
    high = n * _LN2[0] + 2 * half
    low = (n * _LN2[0] - high + 2 * half) + fma(n, _LN2[1], 2 * small)
    short = head(high + low, 26)
    return short, high - short + low


def _times(a: _Pair, b: _Pair | tuple[float, float]) -> _Pair:
    return a[0] * b[0], fma(a[0], b[1], a[1] * (b[0] + b[1]))


def _precise_exp(x: _Pair) -> Value:
    high = clamp(x[0], -exp_limit(x[0]), exp_limit(x[0]))
    whole, n = nearest_integer(fma(high, 1 / math.log(2), rounder(high)))
    r_high, r_low = fma(whole, -_LN2[0], high), fma(whole, -_LN2[1], where(high == x[0], x[1], 0.0))
    r = r_high + r_low
    first = 1 + r
    return scaled(first + fma(r * r, exp_excess(r), fma(r_high - r + r_low, first, 1 - first + r)), n)


def _positive_power(x: Value, y: Value) -> Value:
    """For a positive finite x."""
    y = clamp(y, -(2.0**70), 2.0**70)  # from there on, the power of any x but 1 is 0 or infinite
    if x.dtype == "float32":
        return exp(y.to("float64") * log(x.to("float64"))).to("float32")
    return _precise_exp(_times(_precise_log(x), (head(y, 26), y - head(y, 26))))


def power(x: Value, y: Value) -> Value:
    """With the special values of C's `pow`."""
    is_product = (y == 2) | (y == 3)  # the usual exponents, many times cheaper
    product = x * x * where(y == 3, x, 1.0)

    def general() -> Value:
        size, whole = abs(x), floor(y) == y
        limit = where((size == 0) == (y < 0), math.inf, 0.0).to(x.dtype)
        result = where((size == 0) | (size == math.inf), limit, _positive_power(size, y))
        result = where(whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
        undefined = (x != x) | (y != y) | ((x < 0) & isfinite(x) & ~whole)
        return where(is_product, product, where((x == 1) | (y == 0), 1.0, where(undefined, math.nan, result)))

    return branch(any_lane(~is_product), general, lambda: product, likely=None)


def cbrt(x: Value) -> Value:
    size = abs(x).to("float64")
    root = exp(log(size) * (1 / 3)) if x.dtype == "float32" else _precise_exp(_times(_precise_log(size), _THIRD))
    return where(isfinite(x) & (x != 0), copysign(root.to(x.dtype), x), x)


def hypot(x: Value, y: Value) -> Value:
    a, b = abs(x).to("float64"), abs(y).to("float64")
    if x.dtype == "float32":
        length = sqrt(fma(a, a, b * b))
    else:
        larger, one = at_least(a, b), constant(1, a.dtype, a.lanes)
        scale = where(larger > 2.0**400, 2.0**-600, where(larger < 2.0**-400, 2.0**600, one))  # keeps squares normal
        length = sqrt(fma(a * scale, a * scale, (b * scale) ** 2)) / scale
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, length.to(x.dtype))


def exp2(x: Value) -> Value:
    limit = sum(form_of(x)) + 2
    x = clamp(x, -limit, limit)
    whole, n = nearest_integer(x + rounder(x))
    r = (x - whole) * math.log(2)
    return scaled(fma(r * r, exp_excess(r), r) + 1, n)


def log2(x: Value) -> Value:
    n, m = log_parts(x)
    return with_log_limits(x, fma(log_near_one(m), 1 / math.log(2), n))


def log10(x: Value) -> Value:
    if x.dtype == "float32":
        return (log(x.to("float64")) * (1 / math.log(10))).to("float32")
    high, low = _times(_precise_log(x), _LOG10_E)
    return with_log_limits(x, high + low)


def logaddexp(x: Value, y: Value) -> Value:
    return maximum(x, y) + where(x == y, math.log(2), log1p(exp(-abs(x - y))))


def logaddexp2(x: Value, y: Value) -> Value:
    return maximum(x, y) + where(x == y, 1.0, log1p(exp2(-abs(x - y))) * (1 / math.log(2)))


def sinh(x: Value) -> Value:
    n, e = exp_parts(at_most(abs(x), exp_limit(x)))
    half = scaled(e + 1, n - 1)
    less_one = fma(e, two_to(n, x), two_to(n, x) - 1)  # near 0, the difference of two exps would cancel
    return copysign(where(abs(x) < 2, (less_one + less_one / (less_one + 1)) * 0.5, half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    n, e = exp_parts(at_most(abs(x), exp_limit(x)))
    half = scaled(e + 1, n - 1)
    return half + 0.25 / half


def _log1p_or_of_twice(x: Value, excess: Value) -> Value:
    """log1p(excess), which for a large x is log(2 x), and whose own formula would overflow there."""
    large = x > 2.0**60
    logarithm = log1p(where(large, x, excess))
    return where(large, logarithm + math.log(2), logarithm)


def arcsinh(x: Value) -> Value:
    return copysign(_log1p_or_of_twice(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def arccosh(x: Value) -> Value:
    return where(x < 1, math.nan, _log1p_or_of_twice(x, x - 1 + sqrt((x - 1) * (x + 1))))


def arctanh(x: Value) -> Value:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)
