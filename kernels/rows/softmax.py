"""Softmax along contiguous rows, and down the columns of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel
from ..runtime import SCRATCH_BYTES
from ..simd import Pointer, Value, ceil_div
from .sweeps import Formula, Read, Sweep


def store_shares(
    sweep: Sweep,
    out: Pointer,
    size: Any,
    kept: Pointer,
    term: Formula,
    finish: Callable[[Value], Value] = lambda y: y,
) -> None:
    """Store each term of a row over their sum. Terms wait in `kept`, which is scratch, if half of that holds them."""
    fits = size <= SCRATCH_BYTES // 2 // simd.itemsize(kept.dtype)

    def keeping(read: Read) -> Value:
        value = term(read)
        simd.store(kept + simd.where(fits, read.offset, 0), value)
        return value

    share = 1 / sweep.sums(size, keeping, 1)[0]
    simd.branch(
        fits,
        lambda: sweep.fill(out, size, lambda read: finish(simd.load(kept + read.offset, sweep.width) * share)),
        lambda: sweep.fill(out, size, lambda read: finish(term(read) * share)),
    )


def _unless_peak(gap: Value) -> Value:
    """exp(gap), but 0 at a peak. Log-softmax counts the peaks apart, since a sum that holds a 1 loses small terms."""
    return simd.where(gap == 0, 0.0, simd.exp_normal(gap))


def _one_at_peak(gap: Value) -> Value:
    return simd.where(gap == 0, simd.splat(1.0, gap.dtype, gap.lanes), 0.0)


def _one_row(x: Pointer, out: Pointer, size: Any, kept: Pointer, log: bool) -> None:
    peak = Sweep.over(kept.dtype, 4, x).largest(size, lambda read: read(x))
    sweep = Sweep.over(kept.dtype, 4)
    if log:
        (rest,) = sweep.sums(size, lambda read: _unless_peak(read(x) - peak), 1)
        (peaks,) = sweep.sums(size, lambda read: _one_at_peak(read(x) - peak), 1)
        logarithm = simd.log1p((peaks - 1 + rest).to(sweep.dtype))
        sweep.fill(out, size, lambda read: read(x) - peak - logarithm)
    else:
        store_shares(sweep, out, size, kept, lambda read: simd.exp_normal(read(x) - peak))


@kernel(Task)
def row_softmax(
    index: int, scratch: Bytes, /, x: Rows, out: Rows, size: int, rows: Batches, *, compute: str, log: bool
) -> None:
    for i in rows[index]:
        _one_row(x[i], out[i], size, scratch.view(compute), log)


def strip_width(compute: str) -> int:
    """A cache line, so that a walk down a strip uses each line that it fetches. No register is wider."""
    return simd.CACHE_LINE // simd.itemsize(compute)


class Matrices(Record):
    starts: Rows
    down: int  # elements from a row to the next


class _Strip(Record):
    """`count` columns of a matrix, or as many as a vector holds."""

    top: Pointer
    down: int
    count: int
    compute: str

    def __getitem__(self, i: int) -> Value:
        return simd.load_as(self.compute, self.top + i * self.down, strip_width(self.compute), self.count)

    def __setitem__(self, i: int, value: Value) -> None:
        simd.store(self.top + i * self.down, value, self.count)


@kernel(Task)
def column_softmax(
    index: int,
    scratch: Bytes,
    /,
    x: Matrices,
    out: Matrices,
    size: int,
    columns: int,
    rows: Batches,
    *,
    compute: str,
    log: bool,
) -> None:
    """`rows` counts the strips of columns in a stack of `size` x `columns` matrices."""
    width, kept = strip_width(compute), scratch.view(compute)
    fits = size <= SCRATCH_BYTES // simd.CACHE_LINE
    for n in rows[index]:
        matrix, strip = divmod(n, ceil_div(columns, width))
        source = _Strip(x.starts[matrix] + strip * width, x.down, columns - strip * width, compute)
        result = _Strip(out.starts[matrix] + strip * width, out.down, source.count, compute)
        peak, total = simd.splat(-math.inf, compute, width), simd.zeros("float64", width)
        for i in range(size):
            peak = max(peak, source[i])
        if log:
            peaks = simd.zeros("float64", width)
            for i in range(size):
                gap = source[i] - peak
                total, peaks = total + _unless_peak(gap).to("float64"), peaks + _one_at_peak(gap).to("float64")
            logarithm = simd.log1p((peaks - 1 + total).to(compute))
            for i in range(size):
                result[i] = source[i] - peak - logarithm
        else:
            for i in range(size):
                term = simd.exp_normal(source[i] - peak)
                simd.store(kept + simd.where(fits, i * width, 0), term)
                total += term.to("float64")
            share = 1 / total.to(compute)
            for i in range(size):
                term = simd.load(kept + i * width, width) if fits else simd.exp_normal(source[i] - peak)
                result[i] = term * share
