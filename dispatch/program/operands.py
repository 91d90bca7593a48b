"""An array as a plan sees it: a type and a layout, but no data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Self, TypeVar

import numpy as np

from ...kernels import simd
from ...kernels.addresses import Axis, Rows

_Record = TypeVar("_Record")


def replace(record: _Record, **changes: Any) -> _Record:
    """`dataclasses.replace` at a fifth of its cost, for classes whose fields are all their state."""
    made = object.__new__(type(record))
    made.__dict__.update(record.__dict__, **changes)
    return made


@lru_cache(maxsize=1024)
def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> bool:
    wanted = c_strides(shape, simd.itemsize(dtype))
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


@lru_cache(maxsize=256)
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, which takes NumPy microseconds."""
    return dtype.name


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """`np.broadcast_shapes`, which stops at 32 axes where an array may have 64."""
    axes = [set(sizes) - {1} or {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"shapes {shapes} do not broadcast")
    return tuple(sizes.pop() for sizes in reversed(axes))


@dataclass(frozen=True)
class Operand:
    """Bound to a kernel's parameter, it becomes the address of its first element."""

    slot: int  # which of the launch's arguments holds it
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    offset: int = 0  # bytes
    writeable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return simd.itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def step(self, axis: int) -> int:
        """An axis's stride in elements."""
        return self.strides[axis] // self.itemsize

    def is_contiguous(self, first_axis: int = 0) -> bool:
        """Whether the axes from this one on lie in C order with no gaps. By default, all do."""
        return _is_contiguous(self.shape[first_axis:], self.strides[first_axis:], self.dtype)

    def has_distinct_elements(self) -> bool:
        """False for layouts, such as a broadcast, in which two elements might share memory."""
        reach = self.itemsize
        for stride, size in sorted((abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1):
            if stride < reach:
                return False
            reach += stride * (size - 1)
        return True

    def runs(self, end: int | None = None) -> list[tuple[int, int]]:
        """(size, stride) of the axes before `end`, outermost first, merged where they are evenly spaced."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[:end], self.strides[:end], strict=True):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size != 1:
                merged.append((size, stride))
        return merged or [(1, 0)]

    def rows(self, end: int | None = -1) -> Rows:
        """For a kernel to count through the axes before `end`."""
        (_, outermost), *inner = self.runs(end)
        axes: Any = [Axis(*axis) for axis in reversed(inner)]
        return Rows(self, outermost, len(inner), axes, self.dtype)

    def reshape(self, shape: Sequence[int]) -> Self | None:
        """A view of this shape, or None where that would take a copy."""
        assert math.prod(shape) == self.size
        strides, runs = [], self.runs()
        left, stride = 1, self.itemsize
        for size in reversed(shape):
            if left == 1 and size > 1 and self.size:
                left, stride = runs.pop()
            if self.size and left % size:
                return None
            strides.append(stride)
            left, stride = left // (size or 1), stride * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def view(self, shape: Sequence[int]) -> Self:
        """`reshape`, where the layout is known to allow it."""
        reshaped = self.reshape(shape)
        assert reshaped is not None
        return reshaped

    def transpose(self, *axes: int) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    @property
    def mT(self) -> Self:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def sliced(self, axis: int, start: int, stop: int) -> Self:
        shape = list(self.shape)
        shape[axis] = stop - start
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[int], name: str) -> Self:
        extra = len(shape) - self.ndim
        if extra < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[extra:], strict=True)):
            raise ValueError(f"{name} has shape {self.shape}, which does not broadcast to {tuple(shape)}")
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(0,) * extra + tuple(strides))


def is_addressable(array: np.ndarray) -> bool:
    """Whether kernels can read the array where it lies: native bytes, and strides of whole elements."""
    steps = zip(array.shape, array.strides, strict=True)
    return array.dtype.isnative and all(size < 2 or stride % (array.itemsize or 1) == 0 for size, stride in steps)
