"""Checks of an array's values. As an operator's first phases, they stop it before it writes anything."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...kernels.data import checks as kernels
from ...kernels.runtime import Fault
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import contiguous

Error = Callable[[int], Exception]


def _in_any_order(plan: Plan, x: Operand) -> Operand:
    """Its values side by side, without a broadcast's repeats."""
    axes = sorted(((stride, n) for stride, n in zip(x.strides, x.shape, strict=True) if stride and n > 1), reverse=True)
    return contiguous(plan, replace(x, shape=tuple(n for _, n in axes), strides=tuple(s for s, _ in axes)), 0)


def _fault(plan: Plan, x: Operand, error: Error) -> Fault:
    """For a value of `x`, which comes back as an int64."""
    return plan.fault((lambda value: error(value % 2**64)) if x.dtype == "uint64" else error)


def require_range(plan: Plan, ids: Operand, low: int, high: int, error: Error) -> None:
    """Refuse integers outside `range(low, high)`. `error` gets the least if that is too low, else the greatest."""
    limits = np.iinfo(ids.dtype)
    low, last = max(low, limits.min), min(high - 1, limits.max)
    if not ids.size or (low, last) == (limits.min, limits.max):
        return
    ids = _in_any_order(plan, ids)
    words = [(bound + 2**63) % 2**64 - 2**63 for bound in (min(low, limits.max), max(last, limits.min))]
    task = kernels.in_range.bind(
        first=ids, count=ids.size, low=words[0], high=words[1], none_fits=low > last, fault=_fault(plan, ids, error)
    )
    plan.phase(task, 1, 1)


def require_sum(plan: Plan, x: Operand, wanted: int, error: Error) -> None:
    """Refuse a vector of integers, whose sum cannot overflow, unless that is `wanted`."""
    task = kernels.adds_up.bind(first=contiguous(plan, x), count=x.size, wanted=wanted, fault=plan.fault(error))
    plan.phase(task, 1, 1)


def require_order(plan: Plan, x: Operand, error: Callable[[str], Exception]) -> None:
    """Refuse a vector of integers, none negative, that decreases. `error` gets words such as "from 3 to 2"."""

    def fall(word: int) -> Exception:
        before, after = divmod(word, 2**32)
        return error(f"from {before} to {after}" if before < kernels.LARGEST_HALF else "somewhere")

    plan.phase(kernels.never_falls.bind(first=contiguous(plan, x), count=x.size, fault=plan.fault(fall)), 1, 1)


def require_unmarked(plan: Plan, marks: Operand, error: Error, words: Operand | None = None) -> None:
    """Refuse marks that are not all 0. `error` gets the first one's place, or its element of the 8-byte `words`."""
    if marks.size:
        marks = contiguous(plan, replace(marks, dtype="uint8") if marks.dtype == "bool" else marks, 0)
        words = words and contiguous(plan, replace(words, dtype="int64"), 0)
        plan.phase(kernels.unmarked.bind(marks=marks, count=marks.size, words=words, fault=plan.fault(error)), 1, 1)
