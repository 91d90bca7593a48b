"""Integer operations that are defined for every operand: they wrap as NumPy's do, and never trap."""

from __future__ import annotations

from .arithmetic import where
from .control import fold_while
from .dtypes import integer_like, is_signed, itemsize
from .floats import floor
from .lanewise import any_lane
from .values import Value, constant, generic


def _unsigned(x: Value) -> Value:
    return x.to(integer_like(x.dtype, signed=False))


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """`divmod`. No CPU here divides vectors of integers, but a float of twice the width gives the exact quotient."""
    if itemsize(a.dtype) == 8:
        return divmod(a, b)
    real = "float64" if itemsize(a.dtype) == 4 else "float32"
    overflows = (b == 0) | (b == -1) if is_signed(a.dtype) else b == 0
    quotient = where(overflows, a * b, floor(a.to(real) / where(overflows, 1, b).to(real)).to(a.dtype))
    return quotient, where(overflows, 0, a - quotient * b)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    rest = floor_divmod(a, b)[1]
    return where((rest != 0) & ((a ^ b) < 0), rest - b, rest)


def power(base: Value, exponent: Value) -> Value:
    """A negative exponent gives the whole part of the true power, and 0 for a base of 0."""

    def by_one_bit(result: Value, square: Value, left: Value) -> list[Value]:
        return [where(left & 1 != 0, result * square, result), square * square, left >> 1]

    start = [constant(1, base.dtype, base.lanes), base, _unsigned(abs(exponent))]
    result = fold_while(lambda result, square, left: any_lane(left != 0), by_one_bit, start)[0]
    return where((exponent < 0) & (abs(base) != 1), 0, result)


def gcd(a: Value, b: Value) -> Value:
    def euclid(x: Value, y: Value) -> list[Value]:
        return [where(y == 0, x, y), floor_divmod(x, y)[1]]

    return fold_while(lambda x, y: any_lane(y != 0), euclid, [_unsigned(abs(a)), _unsigned(abs(b))])[0].to(a.dtype)


def lcm(a: Value, b: Value) -> Value:
    return floor_divmod(_unsigned(abs(a)), _unsigned(gcd(a, b)))[0].to(a.dtype) * abs(b)


def left_shift(x: Value, count: Value) -> Value:
    width = 8 * itemsize(x.dtype)
    return where(_unsigned(count) < width, x << (count & (width - 1)), 0)


def right_shift(x: Value, count: Value) -> Value:
    width = 8 * itemsize(x.dtype)
    return where(_unsigned(count) < width, x >> (count & (width - 1)), x >> (width - 1) >> 1)


def bit_count(x: Value) -> Value:
    """Of the magnitude."""
    return x.like(generic("ctpop")(abs(x).ir))
