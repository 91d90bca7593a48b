"""Softmax along contiguous rows, and down the columns of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..runtime import SCRATCH_BYTES
from ..simd import Pointer, Target, Value
from .sweeps import Formula, Read, Sweep


class SoftmaxSpec(NamedTuple):
    x: str
    out: str
    compute: str
    log: bool


def store_shares(
    sweep: Sweep,
    out: Pointer,
    size: Value,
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


@generator
def row_softmax(target: Target, spec: SoftmaxSpec) -> Kernel:
    """A task for `height` rows."""
    x_type, out_type = spec.x, spec.out
    comparing = Sweep.over(target, spec.compute, 4, x_type)
    sweep = Sweep(spec.compute, 4 * target.lanes(spec.compute))

    def one_row(x: Pointer, out: Pointer, size: Value, kept: Pointer) -> None:
        peak = comparing.largest(size, lambda read: read(x))
        if spec.log:
            (rest,) = sweep.sums(size, lambda read: _unless_peak(read(x) - peak), 1)
            (peaks,) = sweep.sums(size, lambda read: _one_at_peak(read(x) - peak), 1)
            logarithm = simd.log1p((peaks - 1 + rest).to(spec.compute))
            sweep.fill(out, size, lambda read: read(x) - peak - logarithm)
        else:
            store_shares(sweep, out, size, kept, lambda read: simd.exp_normal(read(x) - peak))

    @kernel(scratch=spec.compute)
    def task(index: int, scratch: Pointer, *, x: Rows, out: Rows, rows: int, size: int, height: int) -> None:
        for i in range(index * height, min(index * height + height, rows)):
            one_row(row_at(x, i, x_type), row_at(out, i, out_type), size, scratch)

    return task


def strip_width(target: Target, compute: str) -> int:
    """At least a cache line of float32, so that a walk down a strip uses each line that it fetches."""
    return max(target.lanes(compute), simd.CACHE_LINE // simd.itemsize(compute))


@generator
def column_softmax(target: Target, spec: SoftmaxSpec) -> Kernel:
    """A task for `height` of the `rows` strips of columns in a stack of `size` x `columns` matrices."""
    x_type, out_type, width = spec.x, spec.out, strip_width(target, spec.compute)

    def one_strip(
        x: Pointer, down: Value, out: Pointer, out_down: Value, size: Value, count: Value, kept: Pointer
    ) -> None:
        fits = size <= SCRATCH_BYTES // (width * simd.itemsize(spec.compute))

        def read(i: Value) -> Value:
            return simd.load_as(spec.compute, x + i * down, width, count)

        def add(i: Value, total: Value) -> list[Value]:
            term = simd.exp_normal(read(i) - peak)
            simd.store(kept + simd.where(fits, i * width, 0), term)
            return [total + term.to("float64")]

        def add_apart(i: Value, rest: Value, peaks: Value) -> list[Value]:
            gap = read(i) - peak
            return [rest + _unless_peak(gap).to("float64"), peaks + _one_at_peak(gap).to("float64")]

        def result(i: Value) -> Any:
            if spec.log:
                return read(i) - peak - logarithm
            term = simd.branch(
                fits, lambda: simd.load(kept + i * width, width), lambda: simd.exp_normal(read(i) - peak)
            )
            return term * share

        lowest = simd.splat(-math.inf, spec.compute, width)
        (peak,) = simd.fold(0, size, 1, lambda i, peak: [simd.at_least(peak, read(i))], [lowest])
        zeros = simd.zeros("float64", width)
        if spec.log:
            rest, peaks = simd.fold(0, size, 1, add_apart, [zeros, zeros])
            logarithm = simd.log1p((peaks - 1 + rest).to(spec.compute))
        else:
            share = 1 / simd.fold(0, size, 1, add, [zeros])[0].to(spec.compute)
        simd.fold(0, size, 1, lambda i: simd.store(out + i * out_down, result(i), count))

    @kernel(scratch=spec.compute)
    def task(
        index: int,
        scratch: Pointer,
        *,
        x: Rows,
        down: int,
        out: Rows,
        out_down: int,
        size: int,
        columns: int,
        rows: int,
        height: int,
    ) -> None:
        across = (columns + width - 1) // width
        for strip in range(index * height, min(index * height + height, rows)):
            matrix, column = strip // across, strip % across * width
            source, destination = row_at(x, matrix, x_type) + column, row_at(out, matrix, out_type) + column
            one_strip(source, down, destination, out_down, size, columns - column, scratch)

    return task
