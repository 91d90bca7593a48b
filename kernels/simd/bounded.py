"""Loads and stores at an index that nobody has checked: only the lanes that fall inside the array are touched."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from .arithmetic import at_least, at_most, clamp, where, zeros
from .control import local, loop
from .dtypes import itemsize
from .lanewise import first_lanes
from .targets import instruction, suffix, target
from .values import I32, Pointer, Value, branch


def is_below(index: Value, size: Value) -> Value:
    """`0 <= index < size`, in one comparison."""
    return index.to("uint64") < size.to("uint64")


def _fits(size: Value, index: Value, lanes: int) -> Value:
    return is_below(index, at_least(size - (lanes - 1), 0))


def _overlap(size: Value, index: Value, lanes: int) -> tuple[Value, Value]:
    """Where the vector starts, and the mask of its lanes inside the array."""
    start = clamp(index, -lanes, size)  # any further out, the sums below could overflow
    return start, first_lanes(size - start, lanes) & ~first_lanes(clamp(-start, 0, lanes), lanes)


def _is_masked(dtype: str, lanes: int) -> bool:
    """Where the CPU has no mask, LLVM writes a branch for each lane, which only a short vector can afford."""
    return target().native.masks_loads(dtype) or lanes <= 4


def load_within(
    array: Pointer, size: Value, index: Value, fill: Value, convert: Callable[[Value, str], Value] = Value.to
) -> Value:
    """The vector at `index` of `size` elements, in the type of `fill`, from which the lanes outside them come."""
    lanes = fill.lanes

    def edge() -> Value:
        start, mask = _overlap(size, index, lanes)
        found = zeros("uint8", lanes * itemsize(array.dtype)).view(array.dtype)
        if _is_masked(array.dtype, lanes):
            name = f"llvm.masked.load.{suffix(found.ir.type)}.p0"
            found = found.like(instruction(name, found.ir.type, (array + start).ir, I32(1), mask.ir, found.ir))
        else:
            buffer = local(array.dtype, lanes)
            buffer.write(found)
            for lane in loop(at_least(-start, 0), at_most(size - start, lanes)):
                (buffer + lane).write(array[start + lane])
            found = buffer.read(lanes)
        return where(mask, convert(found, fill.dtype), fill)

    return branch(_fits(size, index, lanes), lambda: convert((array + index).read(lanes), fill.dtype), edge)


def store_within(array: Pointer, size: Value, index: Value, value: Value) -> None:
    """Store a vector at `index` of `size` elements. Lanes outside them are dropped."""
    value, lanes = value.to(array.dtype), value.lanes

    def whole() -> None:
        (array + index).write(value)

    def edge() -> None:
        start, mask = _overlap(size, index, lanes)
        if _is_masked(array.dtype, lanes):
            name = f"llvm.masked.store.{suffix(value.ir.type)}.p0"
            instruction(name, ir.VoidType(), value.ir, (array + start).ir, I32(1), mask.ir)
        else:
            buffer = local(array.dtype, lanes)
            buffer.write(value)
            for lane in loop(at_least(-start, 0), at_most(size - start, lanes)):
                (array + (start + lane)).write(buffer[lane])

    branch(_fits(size, index, lanes), whole, edge)
