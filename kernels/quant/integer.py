"""Addition, LayerNorm and softmax from codes to codes. Scales and zero points come at run time, as float64."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel
from ..rows.softmax import store_shares
from ..rows.sweeps import Read, Sweep
from ..runtime import SCRATCH_BYTES
from ..simd import Pointer, Value
from .codes import LIMITS

# Terms up to this many codes leave float32, after a few roundings, well within half a code. Larger ones take float64.
FLOAT32_REACH = 2.0**19
_TABLE = 256  # entries: one for each value of a byte


def _code(value: Value, code: str) -> Value:
    return simd.rint(simd.clamp(value, *LIMITS[code]))


def fits_float32(numbers: Any, itemsizes: tuple[int, int]) -> Any:
    """For the two factors and the constant of a `WeightedSum`."""
    return (
        abs(numbers[0]) * 256 ** itemsizes[0] + abs(numbers[1]) * 256 ** itemsizes[1] + abs(numbers[2]) < FLOAT32_REACH
    )


@dataclass(frozen=True)
class WeightedSum:
    """A step of an epilogue's chain, whose result is a code."""

    code: str
    itemsizes: tuple[int, int] | None = None  # of the codes; with them, float64 gives way to float32 where that fits

    def __call__(self, a: Value, b: Value, *numbers: Value) -> Value:
        def total(dtype: str) -> Value:
            x, y, x_factor, y_factor, constant = (value.to(dtype) for value in (a, b, *numbers))
            return simd.fma(x, x_factor, simd.fma(y, y_factor, constant)).to(a.dtype)

        if not self.itemsizes:
            return _code(total(a.dtype), self.code)
        return _code(simd.where(fits_float32(numbers, self.itemsizes), total("float32"), total("float64")), self.code)


class LayerNorm(Record):
    weight: Pointer | None
    bias: Pointer | None
    numbers: Pointer  # the scale of x, and the result's scale and zero point
    size: int
    eps: float
    code: str  # may be narrower than the result's elements

    def fits_float32(self) -> Any:
        """A term can be far outside the codes and still count, but only if the bias or zero point brings it back."""
        bias, scale = self.bias, abs(self.numbers[1])
        largest = 0.0 if bias is None else Sweep.over("float32", 4).largest(self.size, lambda read: abs(read(bias)))
        return (largest / scale + abs(self.numbers[2]) < FLOAT32_REACH) & (scale > 2.0**-100) & (scale < 2.0**100)

    def one_row(self, x: Pointer, out: Pointer, fits: Value) -> None:
        size, x_scale, inverse, zero_point = self.size, self.numbers[0], 1 / self.numbers[1], self.numbers[2]
        summing = Sweep.over("int32" if simd.itemsize(x.dtype) == 1 else "int64", 4)
        total, squares = summing.sums(size, lambda read: read(x), 1, 2)
        # Moving the sums to the code nearest the mean is exact, and leaves nothing large to cancel.
        share = 1 / simd.convert(size, "float64")
        pivot = simd.rint(total * share).to("int64")
        mean = (total - size * pivot) * share
        variance = (squares - pivot * (2 * total - size * pivot)) * share - mean * mean
        factor = x_scale / simd.sqrt(variance * x_scale * x_scale + self.eps)

        def formula(read: Read) -> Value:
            y = simd.fma(read(x) - pivot, factor, -mean * factor)
            y = y if self.weight is None else y * read(self.weight)
            y = y if self.bias is None else y + read(self.bias)
            return _code(simd.fma(simd.where(y != y, 0.0, y), inverse, zero_point), self.code)

        simd.branch(
            fits & (abs(factor) < 2.0**100),
            lambda: Sweep.over("float32", 4).fill(out, size, formula),  # four registers fill one with bytes
            lambda: Sweep.over("float64", 2).fill(out, size, formula),
        )


@kernel(Task)
def integer_layer_norm(index: int, scratch: Bytes, /, x: Rows, out: Rows, norm: LayerNorm, rows: Batches) -> None:
    fits = norm.fits_float32()
    for i in rows[index]:
        norm.one_row(x[i], out[i], fits)


def _tabulate(tables: Pointer, count: int, scale: Value) -> None:
    for j in simd.loop(0, _TABLE, simd.lanes()):
        distance = (simd.constant(range(simd.lanes()), "int32") + j).to("float32")
        for byte in range(count):
            simd.store(tables + byte * _TABLE + j, simd.exp_normal(distance * _TABLE**byte * -abs(scale)))


def _softmax_row(x: Pointer, out: Pointer, size: int, scale: Value, tables: Pointer, kept: Pointer) -> None:
    flip = -(scale < 0).to("int32")  # under a negative scale the lowest code is the best
    best = Sweep.over("int32", 4).largest(size, lambda read: read(x) ^ flip, -(2**31))

    def term(read: Read) -> Value:
        distance = best - (read._replace(sweep=Sweep("int32", read.width))(x) ^ flip)
        places = range(simd.itemsize(x.dtype))
        low, *high = (simd.gather(tables + byte * _TABLE, (distance >> 8 * byte) & 255) for byte in places)
        return low * high[0] if high else low

    steps = LIMITS[out.dtype][1] + 1
    store_shares(Sweep.over("float32", 2), out, size, kept, term, lambda p: _code(p * steps, out.dtype))


@kernel(Task)
def integer_softmax(
    index: int, scratch: Bytes, /, x: Rows, scale: Pointer, out: Rows, size: int, rows: Batches
) -> None:
    """The result counts in steps of one over the number of codes from 0 up.

    A term is `exp(-|scale| * d)` for the distance `d` from the row's best code: the product of one entry of a table
    for each byte of `d`.
    """
    nbytes, kept = simd.itemsize(x.dtype), scratch.view("float32")
    tables = (scratch + SCRATCH_BYTES).view("float32") - nbytes * _TABLE  # past what `store_shares` keeps
    _tabulate(tables, nbytes, scale[0])
    for i in rows[index]:
        _softmax_row(x[i], out[i], size, scale[0], tables, kept)


class Surrogate(Record):
    """For each row, an int64 of each. A code scores `least + slope * its excess` over the best code less `limit`."""

    least: Rows
    slope: Rows
    limit: Rows


def _surrogate_row(x: Pointer, out: Pointer, size: int, least: Value, slope: Value, limit: Value) -> None:
    """The sum is exact, and no term is negative, so float32 loses nothing by cancelling."""
    whole = Sweep.over("int32", 4)
    threshold = whole.largest(size, lambda read: read(x), -(2**31)) - limit.to("int32")

    def excess(read: Read) -> Value:
        return simd.at_least(read._replace(sweep=Sweep("int32", read.width))(x) - threshold, 0)

    least, slope = least.to("float64"), slope.to("float64")
    unit = (LIMITS[out.dtype][1] + 1) / (least * size + slope * whole.sums(size, excess, 1)[0])
    base, step = (least * unit).to("float32"), (slope * unit).to("float32")
    Sweep.over("float32", 4).fill(
        out, size, lambda read: _code(simd.fma(excess(read).to("float32"), step, base), out.dtype)
    )


@kernel(Task)
def surrogate_softmax(
    index: int, scratch: Bytes, /, x: Rows, scores: Surrogate, out: Rows, size: int, rows: Batches
) -> None:
    for i in rows[index]:
        _surrogate_row(x[i], out[i], size, scores.least[i][0], scores.slope[i][0], scores.limit[i][0])
