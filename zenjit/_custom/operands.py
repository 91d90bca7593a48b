"""Numbers and vectors in a user's kernel while it compiles. Each operation here is defined for all operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..kernels import simd
from ..kernels.formulas import operations
from ..kernels.lang import Record
from ..kernels.simd import Value, target
from . import rules


def described(value: Any) -> str:
    if isinstance(value, Value):
        return f"a vector of {value.dtype}" if value.lanes else f"a number ({value.dtype})"
    if isinstance(value, Record):
        return getattr(type(value), "noun", "a range")
    name = "tuple" if type(value) is list else type(value).__name__
    return "None" if value is None else f"an {name}" if name[0] in "aeiou" else f"a {name}"


def operand(value: Any) -> Any:
    """A `Value`, or one of Python's numbers."""
    if isinstance(value, np.generic) and rules.widened(value.dtype.name) in ("float32", "float64"):
        return simd.constant(float(value), rules.widened(value.dtype.name))
    if isinstance(value, np.integer | np.bool_):
        value = value.item()
    if isinstance(value, int):
        return value if type(value) is bool else int(value)
    if not isinstance(value, Value | float):
        hint = "; simd.load reads a vector of it" if described(value) == "an array" else ""
        raise TypeError(f"expected a vector or a number, got {described(value)}{hint}")
    return value


def converted(value: Any, dtype: str, lanes: int = 0) -> Value:
    """As `astype`. A number goes into every lane."""
    value = operand(value)
    if isinstance(value, int) and "int" in dtype and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise TypeError(f"{value} does not fit in {dtype}")
    if not isinstance(value, Value):
        if simd.is_float(dtype) or (isinstance(value, int) and dtype != "bool"):
            return simd.splat(value, dtype, lanes)
        value = simd.constant(value, "float64")
    if value.lanes and value.lanes != lanes:
        wanted = f"{lanes} lanes" if lanes else "one number"
        raise TypeError(
            f"expected {wanted}, got a vector of {value.lanes}; simd.store writes one, and simd.sum adds it up"
        )
    return simd.splat(operations.cast(value, dtype), dtype, lanes)


def integer(value: Any, name: str = "an index") -> Value:
    if isinstance(value, Value | int | np.integer):
        value = operand(value)
        if not rules.lanes_of(value) and "int" in rules.type_of(value):
            return converted(value, "int64")
    raise TypeError(f"{name} must be an integer, got {described(value)}")


def vector(value: Any, name: str) -> Value:
    if not rules.lanes_of(value):
        raise TypeError(f"{name} must be a vector, got {described(value)}")
    return value


def ufunc(name: str, *arguments: Any) -> Value:
    """One of NumPy's, or `fma` or `erf`."""
    operands = [operand(each) for each in arguments]
    dtype, result, lanes = rules.ufunc_types(name, operands, target())
    if name == "fma" and not simd.is_float(dtype):
        return ufunc("add", ufunc("multiply", *operands[:2]), operands[2])
    if name == "power" and type(operands[1]) is int and (operands[1] >= 0 or simd.is_float(dtype)):
        return converted(operands[0], dtype, lanes) ** rules.constant(operands[1], "an exponent", -(2**63), 2**63 - 1)
    divides = name in ("floor_divide", "remainder") and not simd.is_float(dtype)
    if lanes or divides or operations.COSTS[name] < 10:
        return operations.apply(name, result, *(converted(each, dtype, lanes) for each in operands))
    # The long formulas test their lanes, so they need some.
    return operations.apply(name, result, *(converted(each, dtype, 2) for each in operands))[0]


def truth(value: Any) -> Value:
    if not isinstance(value, Value) or value.lanes:
        raise TypeError(
            f"{described(value)} has no single truth value, which if, while, and, or and not need;"
            " use simd.where, simd.any, simd.all, & and |"
        )
    return value.to("bool")
