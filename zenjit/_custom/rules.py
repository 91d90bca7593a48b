"""The types and lane counts of a user's kernel. Its compiled and its simulated form both follow these."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._tensors.arrays import dtype_name
from ..kernels.formulas.operations import SUPPORTED
from ..kernels.simd import FLOAT8, FLOATS, INTEGERS, Target, is_float, itemsize

ELEMENTS = (*FLOATS, *FLOAT8, *INTEGERS)
MOST_LANES = 256  # four of the widest registers of bytes; LLVM's time grows with them
MOST_TURNS = 256  # of an `unroll`
TABLE_ENTRIES = 16  # of `lookup`
_ON_TRUTHS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "not_equal", "minimum", "maximum")
_ALSO_ON_INTEGERS = ("floor", "ceil", "trunc", "rint", "fma")


def element(dtype: Any) -> str:
    name = dtype_name(dtype)
    if name not in ELEMENTS:
        raise TypeError(f"a kernel's arrays and vectors hold floats, or integers of 8 to 64 bits; got {name}")
    return name


def widened(dtype: str) -> str:
    """The type that arithmetic on this one is done in."""
    return "float32" if is_float(dtype) and itemsize(dtype) < 4 else dtype


def constant(value: Any, name: str, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a constant integer: a literal, a global, a keyword-only parameter, or a variable that is"
            " assigned once from those"
        ) from None
    if not least <= number <= most:
        raise TypeError(f"{name} must be from {least} to {most}, got {number}")
    return number


def constant_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    constant(len(sizes), "the number of axes", 1, 8)
    return tuple(constant(size, "each size", 1, 2**31) for size in sizes)


def lane_count(lanes: Any, dtype: str, tier: Target) -> int:
    """By default, those of one register."""
    count = tier.lanes(dtype) if lanes is None else constant(lanes, "lanes", 1, MOST_LANES)
    if count & (count - 1):
        raise TypeError(f"a vector's lanes must number a power of two, got {count}")
    return count


def lanes_of(operand: Any) -> int:
    return getattr(operand, "lanes", 0)


def type_of(operand: Any) -> str:
    return str(getattr(operand, "dtype", None) or {bool: "bool", int: "int64", float: "float64"}[type(operand)])


def shared_lanes(operands: Sequence[Any]) -> int:
    counts = sorted(set(map(lanes_of, operands)) - {0})
    if len(counts) > 1:
        raise TypeError(f"vectors of {counts[0]} and of {counts[1]} lanes do not mix; load them with the same lanes=")
    return max(counts, default=0)


def common_type(operands: Sequence[Any], lanes: int, tier: Target) -> str:
    """A float wins, and then the widest. Numbers take a vector's type, and Python's floats take a number's."""
    types = [type_of(each) for each in operands]
    strong = [type_of(each) for each in operands if (lanes_of(each) if lanes else hasattr(each, "dtype"))]
    strong = [widened(name) for name in strong if name != "bool"]
    if floats := [name for name in strong if is_float(name)]:
        return max(floats, key=itemsize)
    if any(map(is_float, types)):  # among comparisons alone, their lanes tell what was compared
        return "float64" if not lanes or (not strong and lanes == tier.lanes("float64")) else "float32"
    if set(types) == {"bool"}:
        return "bool"
    return "int64" if not lanes else np.result_type(*strong or ["int32"]).name


def ufunc_types(name: str, operands: Sequence[Any], tier: Target) -> tuple[str, str, int]:
    """The operands' type, the result's, and the lanes."""
    ufunc = getattr(np, name, None)
    if name not in SUPPORTED or name == "ldexp":
        raise TypeError(f"{name} does not take a kernel's vectors or numbers")
    loops, lanes = getattr(ufunc, "types", ()), shared_lanes(operands)
    dtype = common_type(operands, lanes, tier)
    if dtype == "bool" and name not in _ON_TRUTHS:
        dtype = "int32" if lanes else "int64"
    takes_integers = name in _ALSO_ON_INTEGERS or any(loop.startswith(("q->", "qq->")) for loop in loops)
    if not is_float(dtype) and (name == "divide" or not takes_integers):
        dtype = "float32" if lanes else "float64"
    if is_float(dtype) and loops and not any(loop[0] == "d" for loop in loops):
        raise TypeError(f"{name} takes integers or comparisons, each in parentheses; got {dtype}")
    return dtype, "bool" if {"f->?", "ff->?"} & set(loops) else dtype, lanes


def table_of(table: Any) -> np.ndarray:
    """The entries of `lookup`. Python's floats become float32, and its integers int32."""
    entries = np.asarray(table)
    if entries.shape != (TABLE_ENTRIES,) or entries.dtype == object:
        raise TypeError(f"table must be {TABLE_ENTRIES} constants, such as a global tuple; simd.take reads an array")
    if not isinstance(table, np.ndarray):
        return entries.astype("float32" if entries.dtype.kind == "f" else "int32")
    return entries.astype(widened(element(entries.dtype)))


def dot_type(a: Any, b: Any, tier: Target) -> tuple[str, int]:
    """The type and lanes of a dot step's sums."""
    pair = type_of(a), type_of(b)
    if pair != ("int16", "int16") and pair != ("bfloat16", "bfloat16") and not set(pair) <= {"int8", "uint8"}:
        raise TypeError(f"simd.dot takes two vectors of bytes, of int16 or of bfloat16; got {' and '.join(pair)}")
    nbytes = shared_lanes([a, b]) * itemsize(pair[0])
    if not lanes_of(a) or not lanes_of(b) or nbytes % tier.vector_bytes:
        raise TypeError("simd.dot takes vectors that fill whole registers")
    return "float32" if is_float(pair[0]) else "int32", nbytes // 4
