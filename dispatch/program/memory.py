"""The memory plan: an offset in the workspace for each buffer, so that those alive together never meet."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ...kernels.simd import CACHE_LINE, round_up


class Lifetime(NamedTuple):
    first: int  # step
    last: int
    nbytes: int


def place(lifetimes: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Each buffer's offset, and the bytes of all. The largest choose first, and take the lowest gap that fits."""
    offsets: dict[Hashable, int] = {}
    taken: dict[int, list[tuple[int, int]]] = {}  # in each step
    total = 0
    for buffer, (first, last, nbytes) in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        steps, start = [taken.setdefault(step, []) for step in range(first, last + 1)], 0
        for low, high in sorted({stretch for step in steps for stretch in step}):
            if start + nbytes <= low:
                break
            start = max(start, high)
        end = start + round_up(nbytes, CACHE_LINE)
        for step in steps:
            step.append((start, end))
        offsets[buffer], total = start, max(total, end)
    return offsets, total
