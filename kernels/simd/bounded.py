"""Loads and stores at an index that nobody has checked: only the lanes that fall inside the array are touched."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .arithmetic import at_least, at_most, clamp, where, zeros
from .control import local, loop
from .dtypes import itemsize
from .lanewise import first_lanes
from .memory import store
from .targets import instruction, suffix, target
from .values import I32, Pointer, Value, branch, constant


def is_below(index: Value, size: Value) -> Value:
    """`0 <= index < size`, in one comparison."""
    return index.to("uint64") < size.to("uint64")


def _fits(size: Value, index: Value, lanes: int) -> Value:
    return is_below(index, at_least(size - (lanes - 1), 0))


def _overlap(size: Value, index: Value, lanes: int) -> tuple[Value, Value]:
    """Where the vector starts, and the mask of its lanes inside the array."""
    start = clamp(index, -lanes, size)  # any further out, the sums below could overflow
    return start, first_lanes(size - start, lanes) & ~first_lanes(clamp(-start, 0, lanes), lanes)


def _inside(size: Value, start: Value, lanes: int) -> Iterator[Value]:
    """A run-time loop over the lanes that lie inside the array."""
    return loop(at_least(-start, 0), at_most(size - start, lanes))


def _load_unmasked(array: Pointer, size: Value, start: Value, lanes: int) -> Value:
    """For a CPU with no mask for this type. The lanes outside the array are zero."""
    buffer = local(array.dtype, 3 * lanes)
    buffer.write(zeros("uint8", 3 * lanes * itemsize(array.dtype)))

    def from_nearest_vector() -> Value:
        nearest = clamp(start, 0, size - lanes)
        (buffer + lanes).write((array + nearest).read(lanes))
        return start - nearest + lanes

    def lane_by_lane() -> Value:
        for lane in _inside(size, start, lanes):
            (buffer + lane).write(array[start + lane])
        return constant(0, "int64")

    return (buffer + branch(size >= lanes, from_nearest_vector, lane_by_lane)).read(lanes)


def load_within(
    array: Pointer, size: Value, index: Value, fill: Value, convert: Callable[[Value, str], Value] = Value.to
) -> Value:
    """The vector at `index` of `size` elements, in the type of `fill`, from which the lanes outside them come."""
    lanes = fill.lanes

    def edge() -> Value:
        start, mask = _overlap(size, index, lanes)
        if target().native.masks_loads(array.dtype) or lanes <= 4:  # LLVM's stand-in has a branch for each lane
            zero = zeros("uint8", lanes * itemsize(array.dtype)).view(array.dtype)
            name = f"llvm.masked.load.{suffix(zero.ir.type)}.p0"
            found = zero.like(instruction(name, zero.ir.type, (array + start).ir, I32(1), mask.ir, zero.ir))
        else:
            found = _load_unmasked(array, size, start, lanes)
        return where(mask, convert(found, fill.dtype), fill)

    return branch(_fits(size, index, lanes), lambda: convert((array + index).read(lanes), fill.dtype), edge)


def store_within(array: Pointer, size: Value, index: Value, value: Value) -> None:
    """Store a vector at `index` of `size` elements. Lanes outside them are dropped."""
    value, lanes = value.to(array.dtype), value.lanes

    def before_the_start() -> None:
        start, buffer = at_least(index, -lanes), local(array.dtype, lanes)
        buffer.write(value)
        for lane in _inside(size, start, lanes):
            (array + (start + lane)).write(buffer[lane])

    def edge() -> None:
        left = clamp(size - index, 0, lanes - 1)
        branch(index >= 0, lambda: store(array + index, value, left), before_the_start)

    branch(_fits(size, index, lanes), lambda: store(array + index, value), edge)
