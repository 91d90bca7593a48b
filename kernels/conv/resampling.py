"""Resizing an NHWC image: each output is a weighted sum of the pixels that two tables name."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Constant, Record, Table, Task, kernel, registers
from ..simd import Pointer, Value

MOST_UNROLLED = 4  # taps along an axis, as a cubic has


class Taps(Record):
    """For each output along an axis, `count` places in the input and their weights. A lone tap may have none."""

    indices: Table
    weights: Pointer | None
    outputs: int
    count: int
    unrolled: Constant[int]  # the count, or 0 for a loop
    size: int  # of the input
    spacing: int  # in bytes

    def _tap(self, output: int, tap: Any, compute: str) -> tuple[int, Any]:
        at = output * self.count + tap
        offset = simd.clamp(self.indices[at], 0, self.size - 1) * self.spacing
        return offset, None if self.weights is None else self.weights[at].to(compute)

    def of(self, output: int, compute: str) -> Any:
        """A function that sums `read(offset)` over an output's taps. Unrolled ones are looked up only once."""
        known = [self._tap(output, tap, compute) for tap in range(self.unrolled or 1)]

        def blend(read: Any) -> Value:
            (offset, weight), *others = known
            total = registers(read(offset) if weight is None else read(offset) * weight, 1)
            later = others if self.unrolled else (self._tap(output, tap, compute) for tap in simd.loop(1, self.count))
            for offset, weight in later:
                total[0] = simd.fma(read(offset), weight, total[0])
            return total[0]

        return blend


def _blend_line(
    image: Pointer, down: Taps, across: Taps, y: int, xs: Any, out: Pointer, channels: int, compute: str, lanes: int
) -> None:
    over_lines = down.of(y, compute)

    def pixel(x: int, place: Pointer) -> None:
        over_pixels = across.of(x, compute)

        def vector(c: int, count: Any) -> None:
            def read(offset: int) -> Value:
                return simd.load_as(compute, simd.advance(image + c, offset), lanes, count)

            simd.store(place + c, over_lines(lambda line: over_pixels(lambda offset: read(line + offset))), count)

        whole = channels & -lanes
        for c in simd.loop(0, whole, lanes):
            vector(c, None)
        simd.branch(whole < channels, lambda: vector(whole, channels - whole))

    for x in simd.loop(xs.start, xs.stop):
        pixel(x, out + x * channels)


@kernel(Task)
def resample(
    index: int,
    scratch: Bytes,
    /,
    images: Rows,
    down: Taps,
    across: Taps,
    out: Pointer,
    channels: int,
    rows: Batches,
    *,
    compute: str,
    lanes: int,
) -> None:
    """`rows` are the pixels of the result, so that a single long line is shared out too."""
    done, end = rows[index].start, rows[index].stop
    while done < end:
        line, x = divmod(done, across.outputs)
        image, y = divmod(line, down.outputs)
        xs = range(x, min(across.outputs, x + end - done))
        _blend_line(images[image], down, across, y, xs, out + (done - x) * channels, channels, compute, lanes)
        done += xs.stop - x
