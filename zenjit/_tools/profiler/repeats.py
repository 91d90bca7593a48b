"""Finds the longest periodic stretch of a sequence, in linear time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

SMALLEST_SHARE = 8  # a run shorter than an eighth of the sequence may be missed
_SEARCHES_PER_BLOCK = 16  # each level of loops within loops takes two or three


class Run(NamedTuple):
    """`sequence[start:stop]` repeats every `period` items, at least twice."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def as_text(tokens: np.ndarray) -> str:
    """One character per token, since `str.find` is a linear-time search."""
    return (tokens % 0x110000).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def longest_runs(tokens: np.ndarray) -> list[Run]:
    """Long runs, the longest first. An outer loop covers more than the loops inside it."""
    found = set()
    for run in _runs(tokens):
        found.add(run)
        if run.length == len(tokens):
            break
    return sorted(found, key=lambda run: (-run.length, run.period, run.start))


def _runs(tokens: np.ndarray) -> Iterator[Run]:
    """Candidates, among them the longest run.

    Half of a run, or more, recurs one period later, so that half holds a whole block of the size below. The block's
    next occurrence gives a period to try. If it is only an inner loop's, the block is grown over the item that breaks
    that period, on either side, and looked up again.
    """
    text, n = as_text(tokens), len(tokens)
    block = max(1, n // (4 * SMALLEST_SHARE))
    for first in range(0, n - block, block):
        windows = [(first, first + block)]
        for done, (low, high) in enumerate(windows):
            if done == _SEARCHES_PER_BLOCK:
                break
            period = text.find(text[low:high], low + 1) - low
            if period <= 0:
                continue
            start = low - _agreeing(tokens[:low][::-1], tokens[period : low + period][::-1])
            end = high + _agreeing(tokens[high : n - period], tokens[high + period :])
            if end - start >= period:
                yield Run(start, end + period, period)
            grown = [(start - 1, high)] * (start > 0) + [(low, end + 1)] * (end + period < n)
            windows += [window for window in grown if window not in windows]


def _agreeing(a: np.ndarray, b: np.ndarray) -> int:
    """How many leading items are equal."""
    differs = a != b
    return int(differs.argmax()) if differs.any() else len(a)
