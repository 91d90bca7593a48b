"""Addition, LayerNorm and softmax from codes to codes. Scales and zero points come at run time, as float64."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .. import simd
from ..legacy import Kernel, Rows, generator, kernel, row_at
from ..rows.softmax import store_shares
from ..rows.sweeps import Read, Sweep
from ..runtime import SCRATCH_BYTES
from ..simd import Pointer, Target, Value
from .codes import LIMITS

# Terms up to this many codes leave float32, after a few roundings, well within half a code. Larger ones take float64.
FLOAT32_REACH = 2.0**19
_TABLE = 256  # entries: one for each value of a byte


def _code(value: Value, code: str) -> Value:
    return simd.rint(simd.clamp(value, *LIMITS[code]))


@dataclass(frozen=True)
class WeightedSum:
    """A step of an epilogue's chain, whose result is a code."""

    code: str

    def __call__(self, a: Value, b: Value, a_factor: Value, b_factor: Value, constant: Value) -> Value:
        return _code(simd.fma(a, a_factor, simd.fma(b, b_factor, constant)), self.code)


class LayerNormSpec(NamedTuple):
    x: str
    weight: str | None
    bias: str | None
    out: str
    code: str  # may be narrower than `out`


@generator
def integer_layer_norm(target: Target, spec: LayerNormSpec) -> Kernel:
    """A task for `height` rows. `numbers` holds the scale of `x`, and the result's scale and zero point."""
    x_type, out_type, lanes = spec.x, spec.out, target.lanes()
    summing = Sweep("int32", 4 * lanes) if simd.itemsize(x_type) == 1 else Sweep("int64", 2 * lanes)
    narrow, wide = Sweep("float32", 4 * lanes), Sweep("float64", lanes)  # four registers fill one with bytes

    def fits_float32(bias: Pointer, size: Value, numbers: Pointer) -> Value:
        """A term can be far outside the codes and still count, but only if the bias or zero point brings it back."""
        largest = narrow.largest(size, lambda read: abs(read(bias))) if spec.bias else 0.0
        scale = abs(numbers[1])
        return (largest / scale + abs(numbers[2]) < FLOAT32_REACH) & (scale > 2.0**-100) & (scale < 2.0**100)

    def one_row(arrays: list[Pointer], size: Value, numbers: Pointer, eps: Value, fits: Value) -> None:
        x, weight, bias, out = arrays
        x_scale, inverse, zero_point = numbers[0], 1 / numbers[1], numbers[2]
        total, squares = summing.sums(size, lambda read: read(x), 1, 2)
        # Moving the sums to the code nearest the mean is exact, and leaves nothing large to cancel.
        share = 1 / size.to("float64")
        pivot = simd.rint(total * share).to("int64")
        mean = (total - size * pivot) * share
        variance = (squares - pivot * (2 * total - size * pivot)) * share - mean * mean
        factor = x_scale / simd.sqrt(variance * x_scale * x_scale + eps)

        def formula(read: Read) -> Value:
            y = simd.fma(read(x) - pivot, factor, -mean * factor)
            y = y * read(weight) if spec.weight else y
            y = y + read(bias) if spec.bias else y
            return _code(simd.fma(simd.where(y != y, 0.0, y), inverse, zero_point), spec.code)

        simd.branch(
            fits & (abs(factor) < 2.0**100),
            lambda: narrow.fill(out, size, formula),
            lambda: wide.fill(out, size, formula),
        )

    @kernel(weight=spec.weight or "float32", bias=spec.bias or "float32", numbers="float64")
    def task(
        index: int,
        scratch: Pointer,
        *,
        x: Rows,
        weight: Pointer,
        bias: Pointer,
        numbers: Pointer,
        out: Rows,
        size: int,
        eps: float,
        rows: int,
        height: int,
    ) -> None:
        fits = fits_float32(bias, size, numbers)
        for i in range(index * height, min(index * height + height, rows)):
            one_row((row_at(x, i, x_type), weight, bias, row_at(out, i, out_type)), size, numbers, eps, fits)

    return task


@generator
def integer_softmax(target: Target, x_type: str, out_type: str) -> Kernel:
    """A task for `height` rows, whose result counts in steps of one over the number of codes from 0 up.

    A term is `exp(-|scale| * d)` for the distance `d` from the row's best code: the product of one entry of a table
    for each byte of `d`.
    """
    nbytes, lanes = simd.itemsize(x_type), target.lanes()
    comparing, sweep = Sweep("int32", 4 * lanes), Sweep("float32", 2 * lanes)
    tables_at = SCRATCH_BYTES // 4 - nbytes * _TABLE  # past what `store_shares` keeps

    def tabulate(tables: Pointer, scale: Value) -> None:
        def entries(j: Value) -> None:
            distance = (simd.constant(range(lanes), "int32") + j).to("float32")
            for byte in range(nbytes):
                simd.store(tables + byte * _TABLE + j, simd.exp_normal(distance * _TABLE**byte * -abs(scale)))

        simd.fold(0, _TABLE, lanes, entries)

    def one_row(x: Pointer, out: Pointer, size: Value, scratch: Pointer, scale: Value) -> None:
        flip = -(scale < 0).to("int32")  # under a negative scale the lowest code is the best
        best = comparing.largest(size, lambda read: read(x) ^ flip, -(2**31))

        def term(read: Read) -> Value:
            distance = best - (read._replace(sweep=Sweep("int32", sweep.width))(x) ^ flip)
            low, *high = (
                simd.gather(scratch + tables_at + byte * _TABLE, (distance >> 8 * byte) & 255) for byte in range(nbytes)
            )
            return low * high[0] if high else low

        store_shares(sweep, out, size, scratch, term, lambda p: _code(p * (LIMITS[out_type][1] + 1), out_type))

    @kernel(scratch="float32", numbers="float64")
    def task(
        index: int, scratch: Pointer, *, x: Rows, numbers: Pointer, out: Rows, size: int, rows: int, height: int
    ) -> None:
        tabulate(scratch + tables_at, numbers[0])
        for i in range(index * height, min(index * height + height, rows)):
            one_row(row_at(x, i, x_type), row_at(out, i, out_type), size, scratch, numbers[0])

    return task
