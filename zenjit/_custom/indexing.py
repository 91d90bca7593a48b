"""All that a user's kernel can index: arrays, tiles, lanes and tuples. No index gets past here unchecked.

Sizes are run-time fields even where they are constant. A variable that no path has assigned is all zeros, and so empty.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from ..kernels import simd
from ..kernels.lang import Constant, Record, Registers
from ..kernels.lang.kinds import is_constant
from ..kernels.simd import Pointer, Value, target
from ..kernels.simd.bounded import is_below
from . import faults, rules
from .operands import converted, described, integer, operand


class Slice(Record):
    start: Any
    stop: Any
    step: Any
    noun = "a slice"

    def within(self, size: Value) -> tuple[Value, Value]:
        """Its start and length along an axis, as in NumPy."""
        if self.step is not None and not (type(self.step) is int and self.step == 1):
            raise TypeError("a slice of an array cannot have a step; loop with range(start, stop, step)")
        start = integer(0) if self.start is None else simd.clamp(_from_start(self.start, size), 0, size)
        stop = size if self.stop is None else simd.clamp(_from_start(self.stop, size), 0, size)
        return start, simd.at_least(stop - start, 0)


def _from_start(index: Any, size: Value) -> Value:
    index = integer(index)
    return simd.where(index < 0, index + size, index)


def inside(index: Any, size: Any) -> Value:
    """The place of an index, which counts from the end if it is negative. A bad one ends the task."""
    index, size = integer(index), integer(size)
    place = _from_start(index, size)
    faults.require(is_below(place, size), faults.INDEX, index)
    return place


def _as_list(index: Any) -> list[Any]:
    indices = index if isinstance(index, list | tuple) else [index]
    return [Slice(i.start, i.stop, i.step) if isinstance(i, slice) else i for i in indices]


class Array(Record):
    """Its last axis is contiguous."""

    start: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of the other axes
    writable: Constant[bool]
    noun = "an array"

    @property
    def size(self) -> Any:
        return functools.reduce(operator.mul, self.shape)

    def flat(self) -> tuple[Pointer, Value]:
        """Where its elements start, and their number."""
        shape, dense = self.shape, integer(simd.itemsize(self.start.dtype))
        for axis in reversed(range(len(shape) - 1)):
            dense *= shape[axis + 1]
            faults.require((self.strides[axis] == dense) | (shape[axis] == 1) | (self.size == 0), faults.STRIDED)
        return self.start, self.size

    def require_writable(self) -> None:
        if not self.writable:
            raise TypeError(
                "this array is read-only; a kernel writes only to writable ones that are not jit's constants"
            )

    def at(self, index: Any) -> Any:
        """A view, or the pointer to one element."""
        indices, shape, start = _as_list(index), list[Any](self.shape), self.start
        strides = [*self.strides, integer(simd.itemsize(start.dtype))]
        if len(indices) > len(shape):
            raise TypeError(f"too many indices: the array has {len(shape)} axes, and got {len(indices)}")
        for axis, each in enumerate(indices):
            first, shape[axis] = (
                each.within(shape[axis]) if isinstance(each, Slice) else (inside(each, shape[axis]), None)
            )
            start = simd.advance(start, first * strides[axis])
        if not (kept := [axis for axis, size in enumerate(shape) if size is not None]):
            return start
        if shape[-1] is None:
            raise TypeError("a column is not contiguous; index its elements one by one, as x[i, j]")
        return Array(start, [shape[axis] for axis in kept], [strides[axis] for axis in kept[:-1]], self.writable)


class Tile(Record):
    vectors: Registers
    shape: Any
    dtype: str
    lanes_each: Constant[int]
    noun = "a tile"

    def place(self, index: Any) -> list[Value]:
        indices = _as_list(index)
        if len(indices) != len(self.shape):
            raise TypeError(f"this tile takes {len(self.shape)} indices, got {len(indices)}")
        return [inside(each, size) for each, size in zip(indices, self.shape, strict=True)]


def _item(items: Any, index: Value) -> Value:
    """Of a tuple, or of a captured list or array, at a place that only the run knows."""
    if not isinstance(items, list | tuple | np.ndarray) or not 0 < len(items) <= rules.MOST_LANES or np.ndim(items[0]):
        raise TypeError(f"{described(items)} takes only a constant index here; pass an array as an argument")
    operands = [operand(each) for each in items]
    lanes = rules.shared_lanes(operands)
    dtype, place = rules.common_type(operands, lanes, target()), inside(index, len(operands))
    if is_constant(items) and dtype != "bool":
        entries = [int(each) if "int" in dtype else float(each) for each in items]
        return simd.constant(entries, dtype)[place]
    chosen = converted(operands[0], dtype, lanes)
    for i, each in enumerate(operands[1:], 1):
        chosen = simd.where(place == i, converted(each, dtype, lanes), chosen)
    return chosen


def _as_python(index: Any) -> Any:
    """With Python's own slices where it can."""
    if isinstance(index, list):
        return tuple(map(_as_python, index))
    if isinstance(index, Slice) and is_constant(parts := [index.start, index.stop, index.step]):
        return slice(*parts)
    return index


def get_item(container: Any, index: Any) -> Any:
    if isinstance(container, Array):
        found = container.at(index)
        return found if isinstance(found, Array) else found[0]
    if isinstance(container, Tile):
        return container.vectors[container.place(index)]
    index = _as_python(index)
    if isinstance(container, Value) and container.lanes:
        if not isinstance(index, slice):
            return container[inside(index, container.lanes)]
        rules.lane_count(len(range(container.lanes)[index]), container.dtype, target())
        return container[index]
    if isinstance(container, Value | Record | int | float | None):
        raise TypeError(f"{described(container)} cannot be indexed")
    return container[index] if is_constant(index) else _item(container, integer(index))


def set_item(container: Any, index: Any, value: Any) -> None:
    if isinstance(container, Tile):
        container.vectors[container.place(index)] = converted(value, container.dtype, container.lanes_each)
        return
    if not isinstance(container, Array):
        raise TypeError(f"{described(container)} cannot change; a kernel assigns to its arrays, scratch and tiles")
    container.require_writable()
    if isinstance(found := container.at(index), Array):
        raise TypeError("an assignment writes one element, so it needs an index for each axis; simd.store writes more")
    found.write(converted(value, found.dtype))
