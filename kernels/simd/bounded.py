"""Loads and stores at an index that nobody has checked: only the lanes that fall inside the array are touched."""

from __future__ import annotations

from llvmlite import ir

from .arithmetic import clamp
from .lanewise import first_lanes
from .targets import instruction, suffix
from .values import I32, Pointer, Value, branch


def _fits(size: Value, index: Value, lanes: int) -> Value:
    return (index >= 0) & (index <= size - lanes)


def _overlap(array: Pointer, size: Value, index: Value, lanes: int) -> tuple[Pointer, Value]:
    """Where the vector starts, and the mask of its lanes inside the array."""
    start = clamp(index, -lanes, size)  # any further out, the sums below could overflow
    return array + start, first_lanes(size - start, lanes) & ~first_lanes(clamp(-start, 0, lanes), lanes)


def load_within(array: Pointer, size: Value, index: Value, fill: Value) -> Value:
    """The vector at `index` of `size` elements. Lanes outside them come from `fill`."""

    def edge() -> Value:
        start, mask = _overlap(array, size, index, fill.lanes)
        name = f"llvm.masked.load.{suffix(fill.ir.type)}.p0"
        return fill.like(instruction(name, fill.ir.type, start.ir, I32(1), mask.ir, fill.ir))

    return branch(_fits(size, index, fill.lanes), lambda: (array + index).read(fill.lanes), edge)


def store_within(array: Pointer, size: Value, index: Value, value: Value) -> None:
    """Store a vector at `index` of `size` elements. Lanes outside them are dropped."""
    value = value.to(array.dtype)

    def whole() -> None:
        (array + index).write(value)

    def edge() -> None:
        start, mask = _overlap(array, size, index, value.lanes)
        name = f"llvm.masked.store.{suffix(value.ir.type)}.p0"
        instruction(name, ir.VoidType(), value.ir, start.ir, I32(1), mask.ir)

    branch(_fits(size, index, value.lanes), whole, edge)
