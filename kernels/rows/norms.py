"""LayerNorm and RMSNorm with their fused additions, and the parameters of BatchNorm."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel, routine
from ..simd import Pointer, Value
from .sweeps import Read, Sweep

_PIVOTS = 4  # each is the last one's mean; a constant row needs the most, three after rescaling
_HALF_FACTORS = 2.0**-9, 2.0**15  # between these, two float16 numbers hold a factor to 16 bits


class Norm(NamedTuple):
    centered: bool  # LayerNorm, which adds its residual last. RMSNorm adds it first, and stores that sum.
    compute: str
    half: bool = False  # scale in float16 arithmetic

    @property
    def smallest(self) -> float:
        return float(np.finfo(self.compute).smallest_normal)

    def shifted(self, x: Value, prescale: Any, pivot: Any) -> Value:
        return simd.fma(x, prescale, -pivot) if self.centered else x * prescale

    def sums(self, row: Pointer, size: int, prescale: Any = None, pivot: Any = None) -> list[Value]:
        """The sum, which is 0 unless the norm is centered, and the sum of squares."""

        def term(read: Read) -> Value:
            return read(row) if prescale is None else self.shifted(read(row), prescale, pivot)

        sweep = Sweep.over(self.compute, 4, row)  # four sums in flight cover the latency of an FMA
        if self.centered:
            return sweep.sums(size, term, 1, 2)
        return [simd.constant(0, "float64"), *sweep.sums(size, term, 2)]

    def prescale_for(self, row: Pointer, size: int, eps: float) -> Any:
        """The power of two that brings the largest magnitude near 1."""
        peak = Sweep.over(self.compute, 4, row).largest(size, lambda read: abs(read(row)))
        peak = simd.clamp(simd.at_least(simd.sqrt(eps), peak), self.smallest, 1 / self.smallest)
        return ((2 * 1023 - (simd.bits(peak) >> 52)) << 52).view("float64")


class _Statistics(Record):
    """A row's standard form is `(x * prescale - pivot - mean) * factor`."""

    prescale: float
    pivot: float
    mean: float
    factor: float


@routine
def _statistics(row: Pointer, size: int, eps: float, *, norm: Norm) -> _Statistics:
    """One pass sums a row and its squares. Where those sums cannot be trusted, they are taken again.

    A power of two then keeps the squares in range, and a pivot near the mean keeps them small.
    """
    share = 1 / size
    total, squares = norm.sums(row, size)
    prescale, pivot, mean = 1.0, 0.0, total * share
    variance = squares * share - mean * mean
    # The variance can be 2^-48 / size of the mean square, and must still be a normal number.
    in_range = (squares * share + eps > norm.smallest * 2.0**80) & (squares < 1 / norm.smallest)
    if not in_range or mean * mean > variance:
        if not in_range:
            prescale, mean = norm.prescale_for(row, size, eps), 0.0
        for _ in range(_PIVOTS):
            pivot = float(simd.convert(pivot + mean, norm.compute))
            total, squares = norm.sums(row, size, prescale, pivot)
            mean = total * share
            variance = squares * share - mean * mean
            if not mean * mean > variance:
                break
    # Rescaling may take eps below the smallest number, and a constant row must still give zeros.
    factor = 1 / simd.sqrt(variance + max(eps * prescale * prescale, min(eps, norm.smallest)))
    return _Statistics(prescale, pivot, mean, factor)


class _Inputs(Record):
    """One row of each."""

    x: Pointer
    residual: Pointer | None


def _inputs(x: Rows, residual: Rows | None, i: int) -> _Inputs:
    return _Inputs(x[i], None if residual is None else residual[i])


def _add_first(own: _Inputs, size: int, norm: Norm) -> _Inputs:
    """The row to normalize, and what is still to be added after that."""
    x, residual = own.x, own.residual
    if residual is None or norm.centered:
        return own
    narrow = all(simd.is_float(row.dtype) and row.dtype != "float64" for row in (x, residual))
    sweep = Sweep.over("float32" if narrow else "float64", 2, x, residual)
    sweep.fill(residual, size, lambda read: read(x) + read(residual))
    return _Inputs(residual, None)


class Scaling(Record):
    """The pass that writes a row."""

    weight: Pointer | None
    bias: Pointer | None
    size: int
    streaming: bool  # past the caches
    norm: Norm

    def _affine(self, y: Value, read: Read, residual: Pointer | None) -> Value:
        if self.weight is not None and self.bias is not None:
            y = simd.fma(y, read(self.weight), read(self.bias))
        elif self.weight is not None:
            y = y * read(self.weight)
        elif self.bias is not None:
            y = y + read(self.bias)
        return y if residual is None else y + read(residual)

    def _standard(self, x: Value, found: _Statistics) -> Value:
        if x.dtype != "float16":
            return simd.fma(x, found.factor, -found.mean * found.factor) if self.norm.centered else x * found.factor
        if self.norm.centered:  # float16 would lose the values near the mean
            return self._standard(x.to(self.norm.compute), found).to("float16")
        whole = simd.splat(found.factor, self.norm.compute, x.lanes)
        high = whole.to("float16")
        return simd.fma(x, high, x * (whole - high.to(whole.dtype)).to("float16"))

    def write(self, out: Pointer, own: _Inputs, found: _Statistics, upcoming: _Inputs) -> None:
        norm, size, ahead = self.norm, self.size, [row for row in (upcoming.x, upcoming.residual) if row is not None]
        # Two registers fill one with 16-bit results.
        full = Sweep.over(norm.compute, 2, own.x, own.residual, self.weight, self.bias, out)
        quick = Sweep("float16", full.width) if norm.half else full

        def usual(read: Read) -> Value:
            return self._affine(self._standard(read(own.x), found), read, own.residual)

        def rescaled(read: Read) -> Value:
            x = norm.shifted(read(own.x), found.prescale, found.pivot)
            return self._affine(self._standard(x, found), read, own.residual)

        def write_usual() -> None:
            cached = ~(quick.is_whole_lines(out, size) & self.streaming)
            simd.branch(
                cached, lambda: quick.fill(out, size, usual, ahead), lambda: quick.stream(out, size, usual, ahead)
            )

        plain = (found.prescale == 1) & (found.pivot == 0)
        if norm.half and not norm.centered:
            plain &= (found.factor >= _HALF_FACTORS[0]) & (found.factor <= _HALF_FACTORS[1])
        simd.branch(plain, write_usual, lambda: full.fill(out, size, rescaled, ahead))


@kernel(Task)
def row_norm(
    index: int,
    scratch: Bytes,
    /,
    x: Rows,
    residual: Rows | None,
    out: Rows,
    eps: float,
    scaling: Scaling,
    rows: Batches,
) -> None:
    upcoming = _inputs(x, residual, rows[index].start)
    for i in rows[index]:
        own = _add_first(upcoming, scaling.size, scaling.norm)
        upcoming = _inputs(x, residual, min(i + 1, rows.count - 1))
        scaling.write(out[i], own, _statistics(own.x, scaling.size, eps, norm=scaling.norm), upcoming)
    if scaling.streaming:
        simd.fence()


class Channels(Record):
    """BatchNorm's vectors."""

    mean: Pointer
    var: Pointer
    weight: Pointer | None
    bias: Pointer | None
    count: int
    eps: float

    def write(self, out: Pointer, plane: int) -> None:
        def factor(read: Read) -> Value:
            return (1 if self.weight is None else read(self.weight)) / simd.sqrt(read(self.var) + self.eps)

        sweep, bias = Sweep.over(out.dtype, 1), self.bias
        sweep.fill(out, self.count, lambda read: read(self.mean))
        sweep.fill(out + plane, self.count, factor)
        if bias is not None:
            sweep.fill(out + 2 * plane, self.count, lambda read: read(bias))


@kernel(Task)
def channel_parameters(index: int, scratch: Bytes, /, channels: Channels, out: Pointer, repeats: int) -> None:
    """Fill `out[3, repeats, channels]` with the means, `weight / sqrt(var + eps)`, and the biases."""
    for i in range(repeats):
        channels.write(out + i * channels.count, repeats * channels.count)
