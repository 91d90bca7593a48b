"""Buffers, and the strided views of them that are a graph's values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..dispatch.program import programs
from ..dispatch.program.operands import Operand, c_strides

Sizes = tuple[int, ...]

_ORIGIN = 1 << 46  # of phantoms; any address with room on both sides
_MAX_OVERLAP_WORK = 1000  # telling exactly whether two views overlap can take exponential time


@dataclass(eq=False)
class Buffer(programs.Buffer):
    constant: Any = None  # a `constants.Constant`
    is_result: bool = False
    # Of nodes, in no order.
    readers: dict[Any, None] = field(default_factory=dict, repr=False)
    writers: dict[Any, None] = field(default_factory=dict, repr=False)

    @property
    def is_temporary(self) -> bool:
        """Whether nothing outside the graph can see it."""
        return self.argument is None and self.constant is None and not self.is_result


@dataclass(frozen=True)
class View(Operand):
    slot: Any  # its buffer

    @property
    def buffer(self) -> Buffer:
        return self.slot

    @property
    def layout(self) -> tuple[Any, ...]:
        """All that a plan depends on."""
        return self.dtype, self.shape, self.strides, self.writeable

    @property
    def order(self) -> list[int]:
        """Its axes, from the one with the longest stride."""
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether it is a transposition of a contiguous array."""
        return _is_dense(self.dtype, self.shape, self.strides)

    @property
    def is_whole(self) -> bool:
        """Whether it is each element of its buffer once."""
        return self.nbytes == self.buffer.nbytes and not self.offset and self.is_dense

    def strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        return View(self.slot, self.dtype, shape, strides, self.offset, self.writeable)

    def phantom(self) -> np.ndarray:
        """An array laid out like it, on which NumPy can work out views. Its elements take no bytes, so none is read."""
        return self._without_memory("|V0", not self.writeable)

    def _without_memory(self, element: str, read_only: bool) -> np.ndarray:
        interface = {"data": (_ORIGIN + self.offset, read_only), "shape": self.shape, "strides": self.strides}
        kind = {"typestr": element, "descr": [("", element)], "version": 3}  # NumPy 2.1.0 crashes without `descr`
        return np.asarray(SimpleNamespace(__array_interface__=interface | kind))

    def like_phantom(self, phantom: np.ndarray) -> View:
        offset = phantom.ctypes.data - _ORIGIN if phantom.size else 0
        return View(self.buffer, self.dtype, phantom.shape, phantom.strides, offset, phantom.flags.writeable)

    def same_elements(self, other: View) -> bool:
        if self.slot is not other.slot or self.offset != other.offset or self.shape != other.shape:
            return False
        if self.dtype != other.dtype and self.itemsize != other.itemsize:
            return False
        return self.strides == other.strides or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def overlaps(self, other: View) -> bool:
        """False only if they surely share no byte."""
        if self.buffer is not other.buffer or not self.size or not other.size:
            return False
        if self.same_elements(other):
            return True
        try:
            return bool(np.shares_memory(self._bytes(), other._bytes(), _MAX_OVERLAP_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _bytes(self) -> np.ndarray:
        return self._without_memory(f"|V{self.itemsize}", True)


@lru_cache(maxsize=1024)
def _is_dense(dtype: str, shape: Sizes, strides: Sizes) -> bool:
    view = View(None, dtype, shape, strides)
    return view.transpose(*view.order).is_contiguous()


@lru_cache(maxsize=1024)
def _dense(shape: tuple[int, ...], dtype: str, order: tuple[int, ...] | None) -> tuple[int, tuple[int, ...]]:
    axes, itemsize = order or range(len(shape)), np.dtype(dtype).itemsize
    strides = dict(zip(axes, c_strides([shape[axis] for axis in axes], itemsize), strict=True))
    return math.prod(shape) * itemsize, tuple(strides[axis] for axis in range(len(shape)))


def fresh(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> View:
    """The whole of a new temporary, whose axes lie in this order, by default C's."""
    nbytes, strides = _dense(tuple(shape), dtype, tuple(order) if order else None)
    return View(Buffer(nbytes), dtype, tuple(shape), strides)


def rebased(view: View, dense: View, other: View) -> View | None:
    """`view` picks elements of `dense`. This picks the same ones of `other`, which has that shape, if strides can.

    The result has the type of `other`, unless `view` reads the bytes as another type.
    """
    if view.dtype != dense.dtype and view.itemsize != dense.itemsize:
        return None
    found = _rebased(view.shape, view.strides, view.offset - dense.offset, dense.shape, dense.strides, other.strides)
    dtype = other.dtype if view.dtype == dense.dtype else view.dtype
    return found and View(other.slot, dtype, view.shape, found[0], other.offset + found[1], other.writeable)


@lru_cache(maxsize=4096)  # a model's layers ask alike
def _rebased(
    shape: Sizes, strides: Sizes, rest: int, whole: Sizes, olds: Sizes, news: Sizes
) -> tuple[Sizes, int] | None:
    """The new strides and offset."""
    if 0 in shape or 0 in whole:
        return None
    axes: list[list[int]] = []  # size, old stride, new stride; merged where both allow it
    for size, old, new in sorted(zip(whole, olds, news, strict=True), key=lambda axis: -abs(axis[1])):
        if size > 1 and old <= 0:
            return None
        if axes and axes[-1][1:] == [size * old, size * new]:
            axes[-1] = [axes[-1][0] * size, old, new]
        elif size > 1:
            axes.append([size, old, new])
    start = []
    for _, old, _ in axes:
        index, rest = divmod(rest, old)
        start.append(index)
    low, high, moved = list(start), list(start), []
    for size, stride in zip(shape, strides, strict=True):
        n = next((n for n, (_, old, _) in enumerate(axes) if old <= abs(stride)), None)
        if size == 1 or not stride:
            moved.append(0)
            continue
        if n is None or stride % axes[n][1]:
            return None
        step = stride // axes[n][1]
        (high if step > 0 else low)[n] += step * (size - 1)
        moved.append(step * axes[n][2])
    if rest or any(a < 0 or b >= size for a, b, (size, _, _) in zip(low, high, axes, strict=True)):
        return None
    return tuple(moved), sum(index * new for index, (_, _, new) in zip(start, axes, strict=True))
