"""What each term of a formula computes, on vectors of any number of lanes, with NumPy's special values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .. import post_ops, simd
from ..simd import Value, floats, integers, powers, trigonometry


class _Operation(NamedTuple):
    cost: int
    floats: Callable[..., Value] | None
    integers: Callable[..., Value] | None = None
    booleans: Callable[..., Value] | None = None  # by default, as integers


def cast(value: Value, dtype: str) -> Value:
    """NumPy's `astype`. A float that no integer of 32 or 64 bits holds gives the least one, as on x86, which wraps."""
    if not simd.is_float(value.dtype) or "int" not in dtype:
        return value.to(dtype)
    value = _widened(value)
    width = 64 if dtype in ("uint32", "int64", "uint64") else 32
    limit = 2.0 ** (width - 1)
    if dtype == "uint64":
        high = value >= limit
        return (cast(simd.where(high, value - limit, value), "int64") ^ (high.to("int64") << 63)).to(dtype)
    return simd.where(abs(value) < limit, value, -limit).to(f"int{width}").to(dtype)


def _widened(value: Value) -> Value:
    return value.to("float32") if simd.is_float(value.dtype) and simd.itemsize(value.dtype) < 4 else value


def _any_type(cost: int, function: Callable[..., Value]) -> _Operation:
    return _Operation(cost, function, function)


def _logic(function: Callable[..., Value]) -> _Operation:
    def of_truths(*values: Value) -> Value:
        return function(*(value.to("bool") for value in values))

    return _Operation(1, of_truths, of_truths, function)


def _comparison(compare: Callable[..., Value]) -> _Operation:
    def of_integers(a: Value, b: Value) -> Value:
        if a.dtype == b.dtype:
            return compare(a, b)
        # One is int64 and the other uint64. A negative number is less, whatever its bits.
        negative = (a < 0) | (b < 0)
        return simd.where(negative, compare(b < 0, a < 0), compare(a.to("uint64"), b.to("uint64")))

    return _Operation(1, compare, of_integers, compare)


def _maximum(a: Value, b: Value) -> Value:
    """Of two zeros, the second, as NumPy gives on x86."""
    return simd.where(a != a, a, simd.at_least(b, a))


def _minimum(a: Value, b: Value) -> Value:
    return simd.where(a != a, a, simd.at_most(b, a))


def _sign(x: Value) -> Value:
    return simd.where(x > 0, 1, simd.where(x < 0, -1, abs(x)))


def _spacing(x: Value) -> Value:
    """The step away from zero. NumPy's float16 alone steps up."""
    up = simd.splat(math.inf, x.dtype, x.lanes)
    toward = up if x.dtype == "float16" else simd.where(x < 0, -up, up)
    return simd.where(floats.isfinite(x), floats.nextafter(x, toward) - x, math.nan)


def _pi(like: Value) -> Value:
    return simd.splat(math.pi, like.dtype, like.lanes)


def _both_results(names: tuple[str, str], cost: int, *functions: Callable[..., Any]) -> dict[str, _Operation]:
    """LLVM drops the work for the result that is not used."""

    def one(function: Callable[..., Any], which: int) -> Callable[..., Value]:
        return lambda *values: function(*values)[which]

    return {name: _Operation(cost, *(one(f, which) for f in functions)) for which, name in enumerate(names)}


def _of_floats(module: ModuleType, **costs: int) -> dict[str, _Operation]:
    return {name: _Operation(cost, getattr(module, name)) for name, cost in costs.items()}


_COMPARISONS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq"}
_CHEAP_POST_OPS = ("relu", "relu6", "hardswish", "leaky_relu", "mul", "add_quantized", "mul_quantized")

_OPERATIONS: dict[str, _Operation] = {
    **{name: _Operation(3 if name in _CHEAP_POST_OPS else 25, step) for name, step in post_ops.FORMULAS.items()},
    **{name: _comparison(getattr(operator, short)) for name, short in _COMPARISONS.items()},
    "not_equal": _comparison(operator.ne),
    "add": _Operation(1, operator.add, operator.add, operator.or_),
    "subtract": _any_type(1, operator.sub),
    "multiply": _Operation(1, operator.mul, operator.mul, operator.and_),
    "divide": _Operation(5, operator.truediv),
    "negative": _any_type(1, operator.neg),
    "positive": _any_type(0, operator.pos),
    "conjugate": _any_type(0, operator.pos),
    "absolute": _any_type(1, abs),
    "fabs": _Operation(1, abs),
    "square": _any_type(1, lambda x: x * x),
    "maximum": _Operation(2, _maximum, simd.at_least, operator.or_),
    "minimum": _Operation(2, _minimum, simd.at_most, operator.and_),
    "clip": _any_type(4, lambda x, low, high: simd.minimum(simd.maximum(x, low), high)),
    "logical_and": _logic(operator.and_),
    "logical_or": _logic(operator.or_),
    "logical_xor": _logic(operator.xor),
    "logical_not": _logic(operator.invert),
    "bitwise_and": _Operation(1, None, operator.and_, operator.and_),
    "bitwise_or": _Operation(1, None, operator.or_, operator.or_),
    "bitwise_xor": _Operation(1, None, operator.xor, operator.xor),
    "invert": _Operation(1, None, operator.invert, operator.invert),
    "left_shift": _Operation(3, None, integers.left_shift),
    "right_shift": _Operation(3, None, integers.right_shift),
    "bitwise_count": _Operation(8, None, integers.bit_count),
    "gcd": _Operation(300, None, integers.gcd),
    "lcm": _Operation(320, None, integers.lcm),
    "fma": _Operation(1, simd.fma),
    "fmax": _Operation(2, lambda a, b: simd.where(b != b, a, simd.at_least(b, a)), simd.at_least, operator.or_),
    "fmin": _Operation(2, lambda a, b: simd.where(b != b, a, simd.at_most(b, a)), simd.at_most, operator.and_),
    "sign": _any_type(4, _sign),
    "signbit": _Operation(1, floats.signbit),
    "copysign": _Operation(2, simd.copysign),
    "heaviside": _Operation(5, lambda x, at_zero: simd.where(x == 0, at_zero, simd.at_least(_sign(x), 0))),
    "isnan": _any_type(1, lambda x: x != x),
    "isinf": _Operation(2, lambda x: abs(x) == math.inf, lambda x: x != x),
    "isfinite": _Operation(2, floats.isfinite, lambda x: x == x),
    "floor": _Operation(1, floats.floor, operator.pos),
    "ceil": _Operation(1, floats.ceil, operator.pos),
    "trunc": _Operation(2, floats.trunc, operator.pos),
    "rint": _Operation(1, simd.rint, operator.pos),
    "reciprocal": _Operation(5, lambda x: 1 / x, lambda x: cast(1 / x.to("float32"), x.dtype)),
    "fmod": _Operation(25, floats.fmod, integers.fmod),
    **_both_results(("divmod_0", "divmod_1"), 40, floats.floor_divmod, integers.floor_divmod),
    **_both_results(("floor_divide", "remainder"), 40, floats.floor_divmod, integers.floor_divmod),
    **_both_results(("modf_0", "modf_1"), 5, floats.modf),
    **_both_results(("frexp_0", "frexp_1"), 12, floats.frexp),
    "ldexp": _Operation(25, floats.ldexp),
    "nextafter": _Operation(12, floats.nextafter),
    "spacing": _Operation(12, _spacing),
    "power": _Operation(120, powers.power, integers.power),
    "float_power": _Operation(120, powers.power),
    **dict.fromkeys(("deg2rad", "radians"), _Operation(1, lambda x: x * (_pi(x) / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), _Operation(1, lambda x: x * (180 / _pi(x)))),
    "sqrt": _Operation(6, simd.sqrt),
    **_of_floats(simd, exp=18, expm1=22, log=28, log1p=38, erf=45),
    **_of_floats(powers, exp2=16, log2=28, log10=70, cbrt=110, hypot=25, logaddexp=60, logaddexp2=60),
    **_of_floats(powers, sinh=35, cosh=25, arcsinh=55, arccosh=50, arctanh=45),
    **_of_floats(trigonometry, sin=35, cos=35, tan=40, arcsin=50, arccos=50, arctan=35, arctan2=45),
}
_ON_OWN_BITS = ("nextafter", "spacing")  # a narrow float's neighbours are not those of its float32

# Roughly, the instructions that a vector of float32 takes.
COSTS = {"cast": 1, "where": 1, **{name: operation.cost for name, operation in _OPERATIONS.items()}}
SUPPORTED = frozenset(COSTS)


def apply(op: str, dtype: str, *values: Value) -> Value:
    """The term's value, of type `dtype`. Narrow floats compute in float32, and round once."""
    if op == "cast":
        return cast(values[0], dtype)
    if op == "where":
        return simd.where(values[0].to("bool"), *(cast(value, dtype) for value in values[1:]))
    operation, kind = _OPERATIONS[op], values[0].dtype
    if kind == "bool" and operation.booleans:
        return operation.booleans(*values).to(dtype)
    function = operation.floats if simd.is_float(kind) else operation.integers
    if function is None:
        raise TypeError(f"{op} does not apply to {kind} values")
    if op not in _ON_OWN_BITS:
        values = tuple(value.to("uint8") if kind == "bool" else _widened(value) for value in values)
    return function(*values).to(dtype)
