"""Lane-by-lane operations beyond Python's operators. They take scalars too."""

from __future__ import annotations

from typing import Any

from .dtypes import integer_like, itemsize
from .targets import builder, target
from .values import Pointer, Value, arithmetic, as_value, constant, generic, unify


def splat(value: Any, dtype: str, lanes: int) -> Value:
    """A vector with this number or scalar in every lane."""
    return as_value(value, dtype, lanes)


def zeros(dtype: str, lanes: int) -> Value:
    return constant(0, dtype, lanes)


def convert(value: Any, dtype: str) -> Any:
    """Floats round to nearest even. Float to integer truncates, and the caller keeps the value in range."""
    return as_value(value, dtype)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`."""
    if isinstance(condition, bool):
        return a if condition else b
    if not isinstance(condition, Value) or condition.dtype != "bool":
        raise TypeError("where takes a comparison first")
    if isinstance(a, Pointer):
        return a.like(builder().select(condition.ir, a.ir, b.ir))
    return condition.choose(a, b)


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once where the CPU can."""
    return arithmetic(generic("fmuladd"), *unify(a, b, c))


def sqrt(value: Any) -> Any:
    return arithmetic(generic("sqrt"), *unify(value))


def at_least(value: Any, bound: Any) -> Any:
    """The larger, in one instruction: NaN in `value` stays, and NaN in `bound` is ignored."""
    value, bound = unify(value, bound)
    return where(bound > value, bound, value)


def at_most(value: Any, bound: Any) -> Any:
    """The smaller, with NaN treated as in `at_least`."""
    value, bound = unify(value, bound)
    return where(bound < value, bound, value)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return at_most(at_least(value, low), high)


def maximum(a: Any, b: Any) -> Any:
    """The larger; NaN if either is."""
    a, b = unify(a, b)
    return where(b != b, b, at_least(a, b))


def minimum(a: Any, b: Any) -> Any:
    """The smaller; NaN if either is."""
    a, b = unify(a, b)
    return where(b != b, b, at_most(a, b))


def copysign(magnitude: Any, sign: Any) -> Value:
    return arithmetic(generic("copysign"), *unify(magnitude, sign))


def rint(value: Value) -> Value:
    """Round to a whole number, ties to even."""
    if target().native.rounds:
        return arithmetic(generic("roundeven"), value)
    if itemsize(value.dtype) < 4:
        return rint(value.to("float32")).to(value.dtype)
    # LLVM would call the C library. From this magnitude on, a float has no fraction.
    whole = 2.0 ** (23 if value.dtype == "float32" else 52)
    return where(abs(value) < whole, copysign(abs(value) + whole - whole, value), value)


def bits(value: Value) -> Value:
    """A float's bits as a signed integer."""
    return value.view(integer_like(value.dtype))


def ceil_div(size: Any, unit: Any) -> Any:
    """For plain integers too."""
    return (size + (unit - 1)) // unit


def round_up(size: Any, unit: Any) -> Any:
    return ceil_div(size, unit) * unit
