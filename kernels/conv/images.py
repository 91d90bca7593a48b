"""NHWC images under a sliding window, and the addresses of the window's taps."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Record, Span, Table, routine
from ..simd import Pointer, Value


class ImageAxis(Record):
    size: int
    out: int
    taps: int
    stride: int
    dilation: int
    before: int  # pixels of padding
    after: int
    spacing: int  # in bytes

    def place(self, output: Any, tap: Any = 0) -> int:
        """Where in the image a tap of an output lies; outside it for padding."""
        return output * self.stride - self.before + tap * self.dilation

    def end(self, output: Any) -> int:
        """Just past an output's last tap."""
        return self.place(output, self.taps - 1) + 1


class Line(Record):
    """Of an image. A line of padding has size 0."""

    start: int
    size: int
    spacing: int
    zeros: int

    def address(self, x: Any, beyond: Any = 0) -> Value:
        """Of pixel `x + beyond`. A vector `beyond` stands apart so that its product leaves the caller's loop."""
        inside = (beyond + x >= 0) & (beyond + x < self.size)
        return simd.where(inside, beyond * self.spacing + (self.start + x * self.spacing), self.zeros)


class Images(Record):
    first: Bytes
    batch: int
    spacing: int  # in bytes
    zeros: Bytes  # a pixel that stands for padding
    down: ImageAxis
    across: ImageAxis

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def lines(self) -> int:
        """Of outputs, which count through all images."""
        return self.batch * self.down.out

    def pixel(self, image: Any, y: Any, x: Any = 0) -> Pointer:
        return self.first + image * self.spacing + y * self.down.spacing + x * self.across.spacing

    def line(self, image: Any, y: Any) -> Line:
        size = simd.where((y >= 0) & (y < self.down.size), self.across.size, 0)
        return Line(simd.address(self.pixel(image, y)), size, self.across.spacing, simd.address(self.zeros))

    @routine
    def list_taps(self, table: Table, tap_step: int, output_step: int, line: int, outputs: Span, *, lanes: int) -> None:
        """Write the address of each tap of some outputs of a line. Several `lanes` need an `output_step` of 1."""
        image, row = divmod(line, self.down.out)
        beyond = _counting(lanes) * self.across.stride
        for i in range(self.down.taps):
            pixels = self.line(image, self.down.place(row, i))
            for j in range(self.across.taps):
                own = table + (i * self.across.taps + j) * tap_step
                for n in range(0, outputs.size, lanes):
                    simd.store(own + n * output_step, pixels.address(self.across.place(outputs.start + n, j), beyond))


def _counting(lanes: int) -> Value:
    return simd.constant(range(lanes), "int64")
