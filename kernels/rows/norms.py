"""LayerNorm and RMSNorm with their fused additions, and the parameters of BatchNorm."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..simd import Pointer, Target, Value
from .sweeps import Read, Sweep

_PIVOTS = 4  # each is the last one's mean; a constant row needs the most, three after rescaling
_HALF_FACTORS = 2.0**-9, 2.0**15  # between these, two float16 numbers hold a factor to 16 bits


class NormSpec(NamedTuple):
    """Types by name, with None for an absent array."""

    centered: bool  # LayerNorm, which adds its residual last. RMSNorm adds it first, and stores that sum.
    x: str
    residual: str | None
    weight: str | None
    bias: str | None
    out: str
    compute: str
    half: bool = False  # scale in float16 arithmetic


@generator
def row_norm(target: Target, spec: NormSpec) -> Kernel:
    """A task that normalizes `height` rows.

    One pass sums a row and its squares, and one scales it. Where those sums cannot be trusted, they are taken again
    of `x * prescale - pivot`: a power of two keeps the squares in range, and a pivot near the mean keeps them small.
    """
    centered, compute = spec.centered, spec.compute
    adds_first, adds_last = bool(spec.residual) and not centered, bool(spec.residual) and centered
    x_type, residual_type, out_type = spec.x, spec.residual or spec.x, spec.out
    source = residual_type if adds_first else x_type
    smallest = float(np.finfo(compute).smallest_normal)
    # The variance can be 2^-48 / size of the mean square, and must still be a normal number.
    least_square, most_squares = smallest * 2.0**80, 1 / smallest

    # Four sums in flight cover the latency of an FMA; two registers fill one with 16-bit results.
    summing = Sweep.over(target, compute, 4, source)
    scaling = Sweep.over(target, compute, 2, source, spec.residual, spec.weight, spec.bias, out_type)
    halves = Sweep("float16", scaling.width)
    narrow = all(simd.is_float(dtype) and dtype != "float64" for dtype in (x_type, residual_type))
    adding = Sweep.over(target, "float32" if narrow else "float64", 2, x_type, residual_type)

    def accumulate(x: Pointer, residual: Pointer, size: Value) -> Pointer:
        """The row to normalize."""
        if adds_first:
            adding.fill(residual, size, lambda read: read(x) + read(residual))
        return residual if adds_first else x

    def shifted(x: Value, prescale: Value | None, pivot: Value | None) -> Value:
        return x if prescale is None or pivot is None else simd.fma(x, prescale, -pivot) if centered else x * prescale

    def sums(row: Pointer, size: Value, prescale: Value | None, pivot: Value | None) -> list[Value]:
        """The sum, which is 0 unless the norm is centered, and the sum of squares."""
        found = summing.sums(size, lambda read: shifted(read(row), prescale, pivot), *((1, 2) if centered else (2,)))
        return found if centered else [simd.constant(0, "float64"), *found]

    def prescale_for(row: Pointer, size: Value, eps: Value) -> Value:
        """The power of two that brings the largest magnitude near 1."""
        peak = summing.largest(size, lambda read: abs(read(row)))
        peak = simd.clamp(simd.at_least(simd.sqrt(eps), peak), smallest, 1 / smallest)
        return ((2 * 1023 - (simd.bits(peak) >> 52)) << 52).view("float64")

    def scale(
        out: Pointer, size: Value, arrays: list[Pointer], upcoming: list[Pointer], found: list[Value], streaming: Value
    ) -> None:
        row, weight, bias, residual = arrays
        prescale, pivot, mean, factor = found
        ahead = upcoming[: 1 + bool(spec.residual)]

        def affine(y: Value, read: Read) -> Value:
            if spec.weight and spec.bias:
                y = simd.fma(y, read(weight), read(bias))
            elif spec.weight or spec.bias:
                y = y * read(weight) if spec.weight else y + read(bias)
            return y + read(residual) if adds_last else y

        def standard(x: Value) -> Value:
            return simd.fma(x, factor, -mean * factor) if centered else x * factor

        def standard_half(x: Value) -> Value:
            if centered:  # float16 would lose the values near the mean
                return standard(x.to(compute)).to("float16")
            whole = simd.splat(factor, compute, x.lanes)
            high = whole.to("float16")
            return simd.fma(x, high, x * (whole - high.to(compute)).to("float16"))

        def usual() -> None:
            sweep, formula = (halves, standard_half) if spec.half else (scaling, standard)
            arguments = out, size, lambda read: affine(formula(read(row)), read), ahead
            cached = (streaming == 0) | ~sweep.is_whole_lines(out, size)
            simd.branch(cached, lambda: sweep.fill(*arguments), lambda: sweep.stream(*arguments))

        def any_row() -> None:
            scaling.fill(out, size, lambda read: affine(standard(shifted(read(row), prescale, pivot)), read), ahead)

        plain: Any = (prescale == 1) & (pivot == 0)
        if spec.half and not centered:
            plain &= (factor >= _HALF_FACTORS[0]) & (factor <= _HALF_FACTORS[1])
        simd.branch(plain, usual, any_row)

    @kernel(weight=spec.weight or compute, bias=spec.bias or compute)
    def task(
        index: int,
        scratch: Pointer,
        *,
        x: Rows,
        residual: Rows,
        weight: Pointer,
        bias: Pointer,
        out: Rows,
        rows: int,
        size: int,
        height: int,
        eps: float,
        streaming: int,
    ) -> None:
        i, share = index * height, 1 / size
        end = min(i + height, rows)
        upcoming = row_at(x, i, x_type), row_at(residual, i, residual_type)
        while i < end:
            x_row, residual_row = upcoming
            following = min(i + 1, rows - 1)
            upcoming = row_at(x, following, x_type), row_at(residual, following, residual_type)
            row = accumulate(x_row, residual_row, size)
            total, squares = sums(row, size, None, None)
            prescale, pivot, mean = 1.0, 0.0, total * share
            variance = squares * share - mean * mean
            in_range = (squares * share + eps > least_square) & (squares < most_squares)
            if not in_range or mean * mean > variance:
                if not in_range:
                    prescale, mean = prescale_for(row, size, eps), 0.0
                for _ in range(_PIVOTS):
                    pivot = simd.convert(simd.convert(pivot + mean, compute), "float64")
                    total, squares = sums(row, size, prescale, pivot)
                    mean = total * share
                    variance = squares * share - mean * mean
                    if not mean * mean > variance:
                        break
            # Rescaling may take eps below the smallest number, and a constant row must still give zeros.
            factor = 1 / simd.sqrt(variance + max(eps * prescale * prescale, min(eps, smallest)))
            arrays = row, weight, bias, residual_row
            scale(row_at(out, i, out_type), size, arrays, upcoming, (prescale, pivot, mean, factor), streaming)
            i += 1
        if streaming:
            simd.fence()

    return task


class ChannelSpec(NamedTuple):
    mean: str
    var: str
    weight: str | None
    bias: str | None
    compute: str


@generator
def channel_parameters(target: Target, spec: ChannelSpec) -> Kernel:
    """A task that fills `out[3, repeats, channels]` with the means, `weight / sqrt(var + eps)`, and the biases."""
    sweep = Sweep.over(target, spec.compute, 1)

    def write(out: Pointer, channels: Value, plane: Value, arrays: list[Pointer], eps: Value) -> None:
        mean, var, weight, bias = arrays
        sweep.fill(out, channels, lambda read: read(mean))
        sweep.fill(
            out + plane, channels, lambda read: (read(weight) if spec.weight else 1) / simd.sqrt(read(var) + eps)
        )
        if spec.bias:
            sweep.fill(out + 2 * plane, channels, lambda read: read(bias))

    @kernel(mean=spec.mean, var=spec.var, weight=spec.weight or spec.var, bias=spec.bias or spec.var, out=spec.compute)
    def task(
        index: int,
        scratch: Pointer,
        *,
        mean: Pointer,
        var: Pointer,
        weight: Pointer,
        bias: Pointer,
        out: Pointer,
        channels: int,
        repeats: int,
        eps: float,
    ) -> None:
        for i in range(repeats):
            write(out + i * channels, channels, repeats * channels, (mean, var, weight, bias), eps)

    return task
