"""Refusing arrays whose values no later phase may use. Each check is one task, so the value it names never varies."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Task, kernel
from ..runtime import Fault
from ..simd import Pointer


def _extremes(first: Pointer, count: int) -> tuple[Any, Any]:
    lanes = 2 * simd.lanes(first.dtype)
    start = simd.splat(first[0], first.dtype, lanes)

    def step(i: Any, least: Any, most: Any) -> tuple[Any, Any]:
        values = simd.load_as(first.dtype, first + i, lanes, count - i, start)
        return simd.at_most(least, values), simd.at_least(most, values)

    least, most = simd.fold(0, count, lanes, step, (start, start))
    return simd.smallest(least), simd.largest(most)


def _check_range(first: Pointer, count: int, low: int, high: int, none_fits: Any, fault: Fault) -> None:
    least, most = _extremes(first, count)
    below = least < simd.convert(low, first.dtype)
    wrong = below | (most > simd.convert(high, first.dtype)) | none_fits
    simd.branch(wrong, lambda: fault.report(simd.where(below, least, most)), likely=False)


@kernel(Task)
def in_range(
    index: int, scratch: Bytes, /, first: Pointer, count: int, low: int, high: int, none_fits: bool, fault: Fault
) -> None:
    """Both bounds are included, and are values of the elements' type."""
    _check_range(first, count, low, high, none_fits, fault)
