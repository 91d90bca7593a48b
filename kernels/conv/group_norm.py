"""GroupNorm's statistics, in float64, where no square of a float32 overflows. An epilogue then applies them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel, nth_span, registers
from ..simd import Pointer, Value, ceil_div

_TOGETHER = 8  # rows to each pass over the sums, which lie in memory so that the input is read in order


class Moments(Record):
    """[images, parts, 2, repeats * channels]: each column's mean over a part, and its squared deviations from that."""

    table: Pointer
    rows: int  # of an image; a row is `repeats` pixels
    part_rows: int
    repeats: int
    channels: int

    @property
    def parts(self) -> int:
        return ceil_div(self.rows, self.part_rows)

    @property
    def width(self) -> int:
        return self.repeats * self.channels

    def means(self, image: Any, part: Any) -> Pointer:
        return self.table + (image * self.parts + part) * 2 * self.width


def _each_vector(size: int, body: Callable[[int, Callable[[Pointer], Value], Any], None]) -> None:
    """`body(column, read, count)`, where `count` is None for a whole vector."""
    lanes = 2 * simd.lanes("float64")
    whole = size & -lanes

    def turn(j: int, count: Any) -> None:
        body(j, lambda row: simd.load_as("float64", row + j, lanes, count), count)

    for j in simd.loop(0, whole, lanes):
        turn(j, None)
    simd.branch(whole < size, lambda: turn(whole, size - whole))


def _measure(x: Rows, first: int, count: int, sums: Pointer, width: int) -> None:
    """The sums are of differences from the first row, so that a large mean costs no digits."""
    pivots, squares = x[first], sums + width

    def clear(j: int, read: Any, valid: Any) -> None:
        for place in (sums, squares):
            simd.store(place + j, simd.zeros("float64", 2 * simd.lanes("float64")), valid)

    def add(j: int, read: Any, valid: Any) -> None:
        pivot, total, square = read(pivots), read(sums), read(squares)
        for row in rows:
            difference = read(row) - pivot
            total, square = total + difference, simd.fma(difference, difference, square)
        simd.store(sums + j, total, valid)
        simd.store(squares + j, square, valid)

    def center(j: int, read: Any, valid: Any) -> None:
        total = read(sums)
        shift = total / count.to("float64")  # type: ignore[attr-defined]
        simd.store(sums + j, read(pivots) + shift, valid)
        simd.store(squares + j, simd.at_least(read(squares) - total * shift, 0), valid)

    _each_vector(width, clear)
    for i in simd.loop(0, count, _TOGETHER):
        # Past the last row, the pivots add nothing.
        rows = [x[first + simd.where(i + n < count, i + n, 0)] for n in range(_TOGETHER)]
        _each_vector(width, add)
    _each_vector(width, center)


@kernel(Task)
def column_moments(index: int, scratch: Bytes, /, x: Rows, moments: Moments, rows: Batches) -> None:
    """`rows` are the parts of all images."""
    for i in rows[index]:
        image, part = divmod(i, moments.parts)
        own = nth_span(part, moments.part_rows, moments.rows)
        _measure(x, image * moments.rows + own.start, own.size, moments.means(image, part), moments.width)


def _average(moments: Moments, image: int, first: int, size: int, term: Callable[..., Value]) -> Value:
    """Over the elements of a group, given `term(means, squares, rows)`, their sum in each column of a part."""
    lanes = simd.lanes("float64")
    total = registers(simd.zeros("float64", lanes), 1)
    for part in simd.loop(0, moments.parts):
        rows = simd.convert(nth_span(part, moments.part_rows, moments.rows).size, "float64")
        for pixel in simd.loop(0, moments.width, moments.channels):
            means = moments.means(image, part) + pixel + first
            for j in simd.loop(0, size, lanes):
                found = (simd.load(plane + j, lanes, size - j) for plane in (means, means + moments.width))
                total[0] += simd.where(simd.first_lanes(size - j, lanes), term(*found, rows), 0.0)
    return simd.total(total[0]) / simd.convert(moments.rows * moments.repeats * size, "float64")


def _statistics(moments: Moments, image: int, first: int, size: int) -> tuple[Value, Value]:
    """The mean and the variance of the group of these channels."""
    pivot = moments.means(image, 0)[first]
    mean = pivot + _average(moments, image, first, size, lambda means, _, rows: (means - pivot) * rows)

    def deviations(means: Value, squares: Value, rows: Value) -> Value:
        return simd.fma((means - mean) * rows, means - mean, squares)

    return mean, _average(moments, image, first, size, deviations)


def _write(
    moments: Moments, image: int, first: int, size: int, eps: float, weight: Any, bias: Any, out: Pointer
) -> None:
    mean, variance = _statistics(moments, image, first, size)
    rounded, scale = mean.to(out.dtype), 1 / simd.sqrt(variance + eps)

    def write(j: int, read: Any, valid: Any) -> None:
        ones = simd.splat(1, "float64", 2 * simd.lanes("float64"))
        factor = (ones if weight is None else read(weight + first)) * scale
        # The bias makes up for the rounding of the mean.
        addend = (rounded.to("float64") - mean) * factor + (0 if bias is None else read(bias + first))
        for pixel in simd.loop(0, moments.width, moments.channels):
            for plane, value in enumerate((ones * rounded.to("float64"), factor, addend)):
                simd.store(out + (3 * image + plane) * moments.width + pixel + first + j, value, valid)

    _each_vector(size, write)


@kernel(Task)
def group_parameters(
    index: int,
    scratch: Bytes,
    /,
    moments: Moments,
    groups: int,
    eps: float,
    weight: Pointer | None,
    bias: Pointer | None,
    out: Pointer,
    rows: Batches,
) -> None:
    """Fill `out[images, 3, repeats * channels]` with means, factors and addends. `rows` are all images' groups."""
    size = moments.channels // groups
    for i in rows[index]:
        image, group = divmod(i, groups)
        _write(moments, image, group * size, size, eps, weight, bias, out)
