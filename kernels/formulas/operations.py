"""What each term of a formula computes, on vectors of any number of lanes, with NumPy's special values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from .. import post_ops, simd
from ..simd import Value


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
    "sqrt": _Operation(6, simd.sqrt),
    "exp": _Operation(18, simd.exp),
    "log": _Operation(28, simd.log),
    "erf": _Operation(45, simd.erf),
}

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
    return function(*(value.to("uint8") if kind == "bool" else _widened(value) for value in values)).to(dtype)
