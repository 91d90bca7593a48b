"""Loads and stores at an index that nobody has checked: only the lanes that fall inside the array are touched."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from llvmlite import ir

from .arithmetic import at_least, at_most, clamp, where, zeros
from .control import local, loop
from .dtypes import integer_like, itemsize
from .lanewise import first_lanes
from .memory import store
from .targets import builder, instruction, suffix, target
from .values import I32, Pointer, Value, branch, constant


def is_below(index: Value, size: Value) -> Value:
    """`0 <= index < size`, in one comparison."""
    return index.to("uint64") < size.to("uint64")


def opaque(number: Value) -> Value:
    """For a rare path. LLVM would otherwise keep what it computes from a loop's index up to date in every turn."""
    return number.like(builder().asm(ir.FunctionType(number.ir.type, [number.ir.type]), "", "=r,0", [number.ir], False))


def _fits(size: Value, index: Value, lanes: int) -> Value:
    return is_below(index, at_least(size - (lanes - 1), 0))


def _overlap(size: Value, index: Value, lanes: int) -> tuple[Value, Value]:
    """Where the vector starts, and the mask of its lanes inside the array."""
    start = clamp(index, -lanes, size)  # any further out, the sums below could overflow
    return start, first_lanes(size - start, lanes) & ~first_lanes(clamp(-start, 0, lanes), lanes)


def _inside(size: Value, start: Value, lanes: int) -> Iterator[Value]:
    """A run-time loop over the lanes that lie inside the array."""
    return loop(at_least(-start, 0), at_most(size - start, lanes))


def _load_masked(source: Pointer, mask: Value) -> Value:
    zero = zeros("uint8", mask.lanes * itemsize(source.dtype)).view(source.dtype)
    name = f"llvm.masked.load.{suffix(zero.ir.type)}.p0"
    return zero.like(instruction(name, zero.ir.type, source.ir, I32(1), mask.ir, zero.ir))


def _load_unmasked(array: Pointer, size: Value, start: Value, lanes: int) -> Value:
    """For a CPU with no mask for this type. The lanes outside the array hold anything."""
    per_word = 4 // itemsize(array.dtype)

    def lane_by_lane() -> Value:
        buffer = local(array.dtype, lanes)
        buffer.write(zeros("uint8", lanes * itemsize(array.dtype)))
        for lane in _inside(size, start, lanes):
            (buffer + lane).write(array[start + lane])
        return buffer.read(lanes)

    def by_words() -> Value:
        """A mask for the whole words, and then each element that a last word may have."""
        count = size - start
        words = _load_masked((array + start).view("int32"), first_lanes(count // per_word, lanes // per_word))
        found, places = words.view(array.dtype), constant(range(lanes), integer_like(array.dtype, signed=False))
        for back in range(1, per_word):
            lane = at_least(count - back, 0)
            found = where(places == lane, (array + start)[lane], found)
        return found

    if not target().native.masks_loads("int32"):
        return lane_by_lane()
    return branch(is_below(start, size), by_words, lane_by_lane)


def load_within(
    array: Pointer, size: Value, index: Value, fill: Value, convert: Callable[[Value, str], Value] = Value.to
) -> Value:
    """The vector at `index` of `size` elements, in the type of `fill`, from which the lanes outside them come."""
    lanes = fill.lanes

    def edge() -> Value:
        start, mask = _overlap(size, opaque(index), lanes)
        if target().native.masks_loads(array.dtype) or lanes <= 4:  # LLVM's stand-in has a branch for each lane
            found = _load_masked(array + start, mask)
        else:
            found = _load_unmasked(array, size, start, lanes)
        return where(mask, convert(found, fill.dtype), fill)

    return branch(_fits(size, index, lanes), lambda: convert((array + index).read(lanes), fill.dtype), edge)


def store_within(array: Pointer, size: Value, index: Value, value: Value) -> None:
    """Store a vector at `index` of `size` elements. Lanes outside them are dropped."""
    value, lanes = value.to(array.dtype), value.lanes

    def before_the_start(start: Value) -> None:
        buffer = local(array.dtype, lanes)
        buffer.write(value)
        for lane in _inside(size, start, lanes):
            (array + (start + lane)).write(buffer[lane])

    def edge() -> None:
        start = clamp(opaque(index), -lanes, size)
        left = at_most(size - start, lanes - 1)
        branch(start >= 0, lambda: store(array + start, value, left), lambda: before_the_start(start))

    branch(_fits(size, index, lanes), lambda: store(array + index, value), edge)
