"""The checks between a user's `@njit` function and the vocabulary. They run while Numba compiles it."""

from __future__ import annotations

from typing import Any

from ..kernels import simd
from ..kernels.lang import foreign
from ..kernels.lang.kinds import Array
from ..kernels.simd import Pointer, Value, bounded, targets, values


def _described(value: Any) -> str:
    if isinstance(value, Value):
        return f"a vector of {value.dtype}" if value.lanes else value.dtype
    return str(value.kind) if isinstance(value, Array) else type(value).__name__


def lanes(dtype: str) -> int:
    if dtype not in foreign.FLOATS:
        raise TypeError(f"a vector holds float32 or float64, got {dtype}")
    return targets.default.lanes(dtype)


def numbers(*operands: Any, beside: Any = None) -> list[Value]:
    """Operands in one type. With a vector among them, or a comparison of vectors `beside` them, it is that one's."""
    for operand in operands:
        if not isinstance(operand, Value | int | float):
            raise TypeError(f"expected a vector or a number, got {_described(operand)}; simd.load reads an array")
    vectors = [v for v in (*operands, beside) if isinstance(v, Value) and v.lanes]
    if len({v.lanes for v in vectors}) > 1:
        raise TypeError("vectors of float32 and of float64 do not mix")
    if not vectors:
        return values.unify(*operands)
    dtype = "float32" if vectors[0].lanes == lanes("float32") else "float64"
    return [simd.splat(operand, dtype, vectors[0].lanes) for operand in operands]


def floats(*operands: Any) -> list[Value]:
    return [v if simd.is_float(v.dtype) else v.to("float64") for v in numbers(*operands)]


def _place(array: Any, index: Any) -> tuple[Pointer, Value, Value]:
    if not isinstance(array, Array) or array.kind.dtype.name not in foreign.FLOATS:
        raise TypeError(f"array must be an array of float32 or float64, got {_described(array)}")
    if array.kind.layout != "C":
        raise TypeError(f"array must be C-contiguous, got {array.kind}; np.ascontiguousarray makes such a copy")
    if type(index) is not int and (not isinstance(index, Value) or index.lanes or "int" not in index.dtype):
        raise TypeError(f"index must be an integer, got {_described(index)}")
    largest = 2**63 - 1  # beyond it, an index would turn negative
    if isinstance(index, int):
        index = min(index, largest)
    elif index.dtype == "uint64":
        index = simd.at_most(index, largest)
    return *foreign.elements(array), simd.convert(index, "int64")


def load(array: Any, index: Any, fill: Any) -> Value:
    start, size, index = _place(array, index)
    return bounded.load_within(start, size, index, numbers(fill, beside=simd.zeros(start.dtype, lanes(start.dtype)))[0])


def store(array: Any, index: Any, value: Any) -> None:
    start, size, index = _place(array, index)
    if not array.kind.mutable:
        raise TypeError("array is read-only; simd.store needs a writable one")
    (value,) = numbers(value)
    bounded.store_within(start, size, index, simd.splat(value, start.dtype, value.lanes or lanes(start.dtype)))
