"""The passes that get an image ready for a convolution."""

from __future__ import annotations

from .. import simd
from ..addresses import Rows
from ..lang import Bytes, Record, Task, kernel, nth_span
from ..quant.symmetric import int8_scale, larger_magnitudes
from ..simd import Pointer


class Pixels(Record):
    """Of a line. The steps are in elements."""

    count: int
    step: int
    channels: int
    channel_step: int


@kernel(Task)
def pad(
    index: int,
    scratch: Bytes,
    /,
    x: Rows,
    pixels: Pixels,
    out: Pointer,
    lines: int,
    height: int,
    before: int,
    after: int,
) -> None:
    """Convert `height` lines, and put `before` and `after` zeros around each."""
    lanes, length, own = 2 * simd.lanes(out.dtype), pixels.count * pixels.channels, nth_span(index, height, lines)
    for line in range(own.start, own.stop):
        source, place = x[line], out + line * (before + length + after) + before
        for j in range(-before, 0, lanes):
            simd.store(place + j, simd.zeros(out.dtype, lanes), -j)
        if pixels.step == pixels.channels and pixels.channel_step == 1:
            for j in range(0, length, lanes):
                simd.store(place + j, simd.load(source + j, lanes, length - j), length - j)
        else:  # such as the planes of an NCHW image
            for c in range(pixels.channels):
                for j in range(pixels.count):
                    value = simd.load(source + j * pixels.step + c * pixels.channel_step, 1)
                    simd.store(place + j * pixels.channels + c, value)
        for j in range(0, after, lanes):
            simd.store(place + length + j, simd.zeros(out.dtype, lanes), after - j)


@kernel(Task)
def largest_magnitudes(
    index: int, scratch: Bytes, /, x: Pointer, out: Pointer, size: int, parts: int, as_scale: bool
) -> None:
    """Measure one of the `parts` of an image of this size."""
    image, part = divmod(index, parts)
    lanes, end = 4 * simd.lanes(), (part + 1) * size // parts
    top = simd.zeros("int32", lanes)
    for j in range(part * size // parts, end, lanes):
        top = larger_magnitudes(top, x + image * size + j, end - j)
    out[index] = int8_scale(top) if as_scale else _largest(top)


def _largest(top: simd.Value) -> simd.Value:
    return simd.largest(top).view("float32")
