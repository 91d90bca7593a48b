"""Depthwise convolutions and narrow groups: a vector holds neighbouring output channels, whatever their groups."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..epilogue import Finish, Place
from ..grids import Grid
from ..lang import Bytes, Record, Registers, Span, Table, Task, kernel, registers, spans
from ..simd import CACHE_LINE, Pointer, Value, round_up
from .images import Images

# Outputs along a line that are summed at once. Their sums, a line of five weights and an input fit 16 registers,
# and 7 divides every image side of a network made for 224 pixels.
PIXELS = 7
CHANNELS = 1024  # summed before the epilogue runs; seven pixels of them fit L1
TABLE_BYTES = 1 << 20


class Tile(NamedTuple):
    """How one vector of channels is summed for PIXELS outputs."""

    source: str
    real: str
    panel: int  # columns of the packed filter
    # How an input channel reaches the lanes of its group's outputs: "shuffle", for groups of this compile-time shape;
    # "broadcast", where a vector lies within one group; or "gather".
    spread: str
    inputs: int = 1
    outputs: int = 1
    # `span` taps along a line are unrolled, so that one load serves each output that needs it.
    span: int = 1
    stride: int = 1

    def __str__(self) -> str:
        spread = f"{self.spread} {self.inputs}:{self.outputs}" if self.spread == "shuffle" else self.spread
        return f"{self.source} -> {self.real} x {self.panel}, {spread}, {self.span} taps by {self.stride}"

    def reach(self, outputs: int) -> int:
        """The input pixels that a span reads for this many outputs."""
        return (outputs - 1) * self.stride + self.span


class Groups(Record):
    weights: Bytes
    channels: int  # of the result
    inputs: int  # of one group
    outputs: int


class Taps(Record):
    """`pitch` addresses for each turn of the loop over taps."""

    table: Table
    pitch: int
    turns: int


def _spread(tile: Tile, pixel: Pointer, k: Any, offsets: Any, count: int | None) -> Value:
    """Input `k` of each lane's group. `pixel` points to the first lane's; a gather has the others' `offsets`."""
    lanes, inputs, outputs = simd.lanes(tile.real), tile.inputs, tile.outputs
    if tile.spread == "broadcast":
        return simd.splat(pixel[k], tile.real, lanes)
    if tile.spread == "shuffle":
        valid = None if count is None else count // outputs * inputs
        picks = [lane // outputs * inputs + k for lane in range(lanes)]
        return simd.load_as(tile.real, pixel, lanes // outputs * inputs, valid)[picks]
    return simd.gather(pixel + k, offsets, count).to(tile.real)


def _lane_groups(lanes: int, channel: int, outputs: int) -> Value:
    """Each lane's group, counted from the first lane's."""
    seen = simd.at_most(outputs, lanes)  # a wider group's count might not fit in int32
    return (simd.constant(range(lanes), "int32") + simd.at_least(seen - outputs + channel % outputs, 0)) // seen


def _add_pixel(tile: Tile, sums: Registers, column: int, value: Value, weights: list[Value]) -> None:
    """To each output that has it among the taps of a span."""
    for tap, weight in enumerate(weights):
        output, between = divmod(column - tap, tile.stride)
        if not between and 0 <= output < PIXELS:
            sums[output] = simd.fma(value, weight, sums[output])


def _sum_vector(tile: Tile, taps: Taps, groups: Groups, channel: int, count: Any, out: Pointer, width: int) -> None:
    """`count` channels from `channel` on, or with None a whole vector. The outputs go `width` apart."""
    lanes, unrolled = simd.lanes(tile.real), tile.spread == "shuffle"
    group = tile if unrolled else groups
    first, tap_step = channel // group.outputs * group.inputs, group.inputs * tile.panel
    panel = groups.weights.view(tile.real) + channel // tile.panel * taps.turns * tile.span * tap_step
    offsets = _lane_groups(lanes, channel, group.outputs) * group.inputs if tile.spread == "gather" else None
    sums = registers(simd.zeros(tile.real, lanes), PIXELS)
    for turn in simd.loop(0, taps.turns):
        line = panel + channel % tile.panel + turn * tile.span * tap_step
        for k in range(tile.inputs) if unrolled else simd.loop(0, groups.inputs):
            if unrolled and k:  # makes LLVM load each pixel again, rather than keep them all and spill the sums
                for i in range(PIXELS):
                    sums[i] = simd.pinned(sums[i])
            weights: list[Value] = []
            for column in range(tile.reach(PIXELS)):
                if column < tile.span:  # each at its first use, so that a wide filter needs no more registers
                    weights.append(simd.load(line + k * tile.panel + column * tap_step, lanes))
                pixel = simd.pointer(taps.table[turn * taps.pitch + column], tile.source)
                _add_pixel(tile, sums, column, _spread(tile, pixel + first, k, offsets, count), weights)
    for i in range(PIXELS):
        simd.store(out + i * width, sums[i])


@kernel(Task)
def depthwise(
    index: int,
    scratch: Bytes,
    /,
    images: Images,
    groups: Groups,
    finish: Finish,
    grid: Grid,
    length: int,
    pace: int,
    *,
    tile: Tile,
) -> None:
    """Compute a block of a grid of lines by pixels, with a table for `length` pixels at a time.

    With a span, `images` has one tap along a line and a stride of one, so the table lists input pixels. The hardware
    cannot follow so many streams, so each vector prefetches `pace` bytes of the input lines that the next line adds.
    """
    lanes, words = simd.lanes(tile.real), simd.lanes("int64")
    own, stretch = grid[index]
    table, pitch = scratch.view("int64"), round_up(tile.reach(length), words)
    sums, width = (scratch + TABLE_BYTES).view(tile.real), round_up(min(groups.channels, CHANNELS), lanes) + lanes
    for line in range(own.start, own.stop):
        ahead = images.pixel(line // images.down.out, images.down.end(line % images.down.out))
        for listed in spans(stretch.start, stretch.stop, length):
            images.list_taps(table, pitch, 1, line, Span(listed.start * tile.stride, pitch), lanes=words)
            for pixels in spans(listed.start, listed.stop, PIXELS):
                taps = Taps(table + (pixels.start - listed.start) * tile.stride, pitch, images.taps)
                for block in spans(0, groups.channels, CHANNELS):
                    whole = block.size - block.size % lanes
                    for c in range(0, whole, lanes):
                        _sum_vector(tile, taps, groups, block.start + c, None, sums + c, width)
                        for j in range(0, pace, CACHE_LINE):
                            simd.prefetch(ahead + j, 2)
                        ahead += pace
                    if whole < block.size:
                        _sum_vector(tile, taps, groups, block.start + whole, block.size - whole, sums + whole, width)
                    at = Place(line * images.across.out + pixels.start, pixels.size, block.start, block.size)
                    finish(sums, width, at)
