"""Depthwise convolutions and narrow groups: a vector holds neighbouring output channels, whatever their groups."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..legacy import Closure, Kernel, Table, call, generator, kernel
from ..simd import Pointer, Target, Value
from .windows import ACROSS, BEFORE, BYTES, DILATION, DOWN, FIRST, IMAGE_BYTES, OUT, SIZE, STRIDE, TAPS, ZEROS

# Outputs along a line that are summed at once. Their sums, a line of five weights and an input fit 16 registers,
# and 7 divides every image side of a network made for 224 pixels.
PIXELS = 7
CHANNELS = 1024  # summed before the epilogue runs; seven pixels of them fit L1
TABLE_BYTES = 1 << 20


class DepthwiseSpec(NamedTuple):
    source: str
    real: str
    panel: int  # columns of the packed filter
    # How an input channel reaches the lanes of its group's outputs: "shuffle", for groups of this compile-time shape;
    # "broadcast", where a vector lies within one group; or "gather".
    spread: str
    group: tuple[int, int] = (1, 1)  # inputs, outputs
    # `span` taps along a line are unrolled, so that one load serves each output that needs it.
    span: int = 1
    stride: int = 1

    def __repr__(self) -> str:
        spread = f"{self.spread} {self.group[0]}:{self.group[1]}" if self.spread == "shuffle" else self.spread
        return f"{self.source} -> {self.real} x {self.panel}, {spread}, {self.span} taps by {self.stride}"


@generator
def depthwise(target: Target, spec: DepthwiseSpec) -> Kernel:
    """A task that computes `height` lines of outputs, `length` pixels at a time.

    Its table has `pitch` addresses for each turn of the loop over taps. With a span, `images` has one tap along a
    line and a stride of one, so the table lists input pixels. The hardware cannot follow so many streams, so each
    vector prefetches `pace` bytes of the input lines that the next line of outputs adds.
    """
    real, span, stride, panel = spec.real, spec.span, spec.stride, spec.panel
    lanes, words, reach = target.lanes(real), target.lanes("int64"), (PIXELS - 1) * stride + span

    def addresses(table: Table, start: int, x: int, step: int, spacing: int, limit: int, zeros: int, n: int) -> None:
        def body(i: Value, xs: Value, places: Value) -> list[Value]:
            simd.store(table + i, simd.where((xs >= 0) & (xs < limit), places, zeros))
            return [xs + words * step, places + words * step * spacing]

        xs = simd.constant(range(words), "int64") * step + x
        simd.fold(0, n, words, body, [xs, xs * spacing + start])

    def add_channel(sums: list[Value], pixels: Any, weights: Pointer, inputs: Any, read: Any) -> list[Value]:
        """One input channel of each group, for the taps of a span."""
        sums, line = list(sums), [simd.load(weights + tap * panel * inputs, lanes) for tap in range(span)]
        for column, pixel in enumerate(pixels):
            value = read(pixel)
            for tap, weight in enumerate(line):
                output, between = divmod(column - tap, stride)
                if not between and 0 <= output < PIXELS:
                    sums[output] = simd.fma(value, weight, sums[output])
        return sums

    def vector(
        table: Table,
        pitch: int,
        turns: int,
        weights: Pointer,
        channel: int,
        count: int | None,
        inputs: Any,
        outputs: Any,
        block: Pointer,
        width: int,
    ) -> None:
        """The sums of `count` channels from `channel` on, for PIXELS outputs."""
        if spec.spread == "shuffle":
            inputs, outputs = spec.group
        first = channel // outputs * inputs
        weights += (channel // panel * turns * span * inputs) * panel + channel % panel
        if spec.spread == "gather":
            seen = simd.at_most(outputs, lanes)  # a wider group's count might not fit in int32
            place = simd.at_least(seen - outputs + channel % outputs, 0)
            index = (simd.constant(range(lanes), "int32") + place) // seen * inputs

        def reader(k: Any) -> Any:
            if spec.spread == "broadcast":
                return lambda pixel: simd.splat(pixel[k], real, lanes)
            if spec.spread == "gather":
                return lambda pixel: simd.gather(pixel + k, index, count).to(real)
            picks = [lane // outputs * inputs + k for lane in range(lanes)]
            valid = None if count is None else count // outputs * inputs
            return lambda pixel: simd.load_as(real, pixel, lanes // outputs * inputs, valid)[picks]

        def turn(t: Value, *sums: Value) -> Any:
            pixels = [simd.pointer(table[t * pitch + column], spec.source) + first for column in range(reach)]
            line = weights + t * span * inputs * panel

            def step(k: Any, *sums: Value) -> Any:
                return add_channel(list(sums), pixels, line + k * panel, inputs, reader(k))

            if spec.spread != "shuffle":
                return simd.fold(0, inputs, 1, step, sums)
            for k in range(inputs):
                # Pinning makes LLVM load each pixel again, rather than keep them all and spill the sums.
                sums = tuple(simd.pinned(s) if k else s for s in sums)
                sums = step(k, *sums)
            return sums

        for i, total in enumerate(simd.fold(0, turns, 1, turn, [simd.zeros(real, lanes)] * PIXELS)):
            simd.store(block + i * width, total)

    @kernel(weights=real)
    def task(
        index: int,
        scratch: Pointer,
        *,
        images: Table,
        weights: Pointer,
        finish: Closure,
        lines: int,
        height: int,
        length: int,
        pitch: int,
        channels: int,
        inputs: int,
        outputs: int,
        pace: int,
    ) -> None:
        down, across = images + DOWN, images + ACROSS
        table, sums = simd.pointer(scratch, "int64"), simd.pointer(scratch + TABLE_BYTES, real)
        turns, width = down[TAPS] * across[TAPS], (min(channels, CHANNELS) + lanes - 1) // lanes * lanes + lanes
        for line in range(index * height, min(index * height + height, lines)):
            image, top = line // down[OUT], line % down[OUT] * down[STRIDE] - down[BEFORE]
            below = top + (down[TAPS] - 1) * down[DILATION] + 1
            ahead = simd.pointer(images[FIRST] + image * images[IMAGE_BYTES] + below * down[BYTES], "uint8")
            for left in range(0, across[OUT], length):
                for i in range(down[TAPS]):
                    y = top + i * down[DILATION]
                    start = images[FIRST] + image * images[IMAGE_BYTES] + y * down[BYTES]
                    limit = across[SIZE] if 0 <= y < down[SIZE] else 0
                    for j in range(across[TAPS]):
                        x = left * stride * across[STRIDE] - across[BEFORE] + j * across[DILATION]
                        row = table + (i * across[TAPS] + j) * pitch
                        addresses(row, start, x, across[STRIDE], across[BYTES], limit, images[ZEROS], pitch)
                for x in range(left, min(left + length, across[OUT]), PIXELS):
                    row = table + (x - left) * stride
                    for first in range(0, channels, CHANNELS):
                        c, end = first, min(first + CHANNELS, channels)
                        while c + lanes <= end:
                            vector(row, pitch, turns, weights, c, None, inputs, outputs, sums + c - first, width)
                            for j in range(0, pace, simd.CACHE_LINE):
                                simd.prefetch(ahead + j, 2)
                            c, ahead = c + lanes, ahead + pace
                        if c < end:
                            vector(row, pitch, turns, weights, c, end - c, inputs, outputs, sums + c - first, width)
                        count = min(PIXELS, across[OUT] - x)
                        call(finish, sums, width, line * across[OUT] + x, count, first, end - first)

    return task
