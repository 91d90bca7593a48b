"""Refusing arrays whose values no later phase may use. Each check is one task, so the value it names never varies."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Table, Task, kernel
from ..runtime import Fault
from ..simd import Pointer

LARGEST_HALF = 2**31 - 1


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


@kernel(Task)
def adds_up(index: int, scratch: Bytes, /, first: Pointer, count: int, wanted: int, fault: Fault) -> None:
    lanes = simd.lanes("int64")
    sums = simd.zeros("int64", lanes)
    for i in range(0, count, lanes):
        sums += simd.load_as("int64", first + i, lanes, count - i)
    if simd.total(sums) != wanted:
        fault.report(simd.total(sums))


@kernel(Task)
def never_falls(index: int, scratch: Bytes, /, first: Pointer, count: int, fault: Fault) -> None:
    """For values that are not negative. It reports the first two that fall as halves of a word, clipped to fit."""
    lanes = simd.lanes(first.dtype)
    for i in range(0, count - 1, lanes):
        if simd.any_lane(simd.load(first + i + 1, lanes, count - 1 - i) < simd.load(first + i, lanes, count - 1 - i)):
            for j in range(i, min(i + lanes, count - 1)):
                if first[j + 1] < first[j]:
                    before, after = simd.convert(first[j], "int64"), simd.convert(first[j + 1], "int64")
                    fault.report(min(before, LARGEST_HALF) << 32 | min(after, LARGEST_HALF))
                    return


@kernel(Task)
def unmarked(index: int, scratch: Bytes, /, marks: Pointer, count: int, words: Table, fault: Fault) -> None:
    """Reports the word of the first mark that is not 0, or without `words` its place."""
    lanes = simd.lanes(marks.dtype)
    for i in range(0, count, lanes):
        if simd.any_lane(simd.load(marks + i, lanes, count - i) != 0):
            for j in range(i, min(i + lanes, count)):
                if marks[j] != 0:
                    fault.report(words[j] if words else j)
                    return
