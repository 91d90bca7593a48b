"""Operations across lanes: joining, splitting, reducing and transposing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from .arithmetic import at_least, at_most
from .dtypes import itemsize, llvm_type
from .targets import instruction
from .values import Scalar, Value, as_value, constant, shuffle


def join(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def split(value: Value, lanes: int) -> list[Value]:
    return [value[start : start + lanes] for start in range(0, value.lanes, lanes)]


def interleave(parts: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = parts[0].lanes
    return join(parts)[[part * lanes + lane for lane in range(lanes) for part in range(len(parts))]]


def first_lanes(count: Any, lanes: int) -> Value:
    """A mask of the lanes before `count`."""
    return constant(range(lanes), "int32") < as_value(at_most(count, lanes), "int32", lanes)


def reduce(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold a vector to a scalar, by halves."""
    while value.lanes > 1:
        value = combine(*split(value, value.lanes // 2))
    return value[0]


def total(value: Value) -> Scalar:
    return reduce(value, operator.add)


def largest(value: Value) -> Scalar:
    """The largest lane of a vector without NaN."""
    return reduce(value, at_least)


def smallest(value: Value) -> Scalar:
    """The smallest lane of a vector without NaN."""
    return reduce(value, at_most)


def any_lane(mask: Value) -> Scalar:
    return Value(instruction(f"llvm.vector.reduce.or.v{mask.lanes}i1", llvm_type("bool"), mask.ir), "bool")


def totals(rows: Sequence[Value]) -> Value:
    """The sum of each of a power of two of vectors, as one vector. Far cheaper than a `total` of each."""
    joined = join(rows)
    while joined.lanes > len(rows):
        width = joined.lanes // len(rows)
        halves = [[i for i in range(joined.lanes) if (i % width < width // 2) == low] for low in (True, False)]
        joined = joined[halves[0]] + joined[halves[1]]
    return joined


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square tile, in the order that x86 does cheaply: within 128-bit blocks first, then across them."""
    rows, size = list(rows), len(rows)
    block = min(size, max(16 // itemsize(rows[0].dtype), 1))

    def zipped(a: Value, b: Value, span: int, unit: int) -> tuple[Value, ...]:
        picks = [
            start + offset + source + i
            for half in (0, span // 2)
            for start in range(0, size, span)
            for offset in range(half, half + span // 2, unit)
            for source in (0, size)
            for i in range(unit)
        ]
        return shuffle(a, b, picks[:size]), shuffle(a, b, picks[size:])

    def rounds(group: list[Value], span: int, unit: int) -> list[Value]:
        half = len(group) // 2
        for _ in range(half.bit_length()):
            group = [row for i in range(half) for row in zipped(group[i], group[i + half], span, unit)]
        return group

    for start in range(0, size, block):
        rows[start : start + block] = rounds(rows[start : start + block], block, 1)
    for start in range(block):
        rows[start::block] = rounds(rows[start::block], size, block)
    return rows
