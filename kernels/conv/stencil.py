"""A convolution in which every output finds its inputs at the same offsets from its first one.

A task first copies its window of the image, with the padding written out. The tile then sums a whole filter in one flat
loop, with nothing to do between taps. That suits short filters, and integers, whose sums need scaling only once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..epilogue import Finish, Place
from ..formats import Format
from ..lang import Bytes, Closure, Record, Span, Table, Task, kernel, nth_span, registers, spans
from ..simd import Pointer, Value, ceil_div, round_up
from .images import Images

MOST_PIXELS = 4096  # of a task
WINDOW_BYTES = 1 << 20
_TABLE, _SUMS = WINDOW_BYTES + 4096, WINDOW_BYTES + (1 << 16)  # their places in scratch, past a window's loose end


class Tile(NamedTuple):
    """`rows` pixels by one panel. A step takes 32 bits of a pixel."""

    step: str  # "floats"; "words", of int16; "bytes"; or "pairs", bytes whose sums of two products fit int16
    b: Format
    rows: int
    unroll: int  # steps whose inputs lie side by side

    def __str__(self) -> str:
        return f"{self.step} x ({self.b}), {self.rows}x{self.b.columns}, unroll {self.unroll}"

    @property
    def sums(self) -> str:
        return "float32" if self.step == "floats" else "int32"

    def weights(self, row: Pointer, vector: int) -> Value:
        lanes = simd.lanes()
        start = row + vector * self.b.row_bytes * lanes // self.b.columns
        return type(self.b)(self.b.code, lanes).load(start)

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        if self.step == "pairs":
            pairs = simd.dot_small_bytes(simd.zeros("int16", 2 * sums.lanes), a, b)
            return simd.dot_words(sums, pairs, simd.splat(1, "int16", pairs.lanes))
        return simd.fma(a, b, sums) if self.step == "floats" else _DOTS[self.step](sums, a, b)


_DOTS = {"words": simd.dot_words, "bytes": simd.dot_bytes}


class Filter(Record):
    """Panels of all of K. Those of integers are led by each column's scale and the sum of its codes."""

    panels: Bytes
    panel_bytes: int
    offsets: Table  # in bytes from an output's first input, one for each turn of the tile
    turns: int


class Codes(Record):
    """What the input's codes stand for. Signed ones are `raised` to be unsigned."""

    scales: Pointer
    scale_step: int  # from one image to the next
    zero_point: Pointer | None
    raised: int

    @property
    def zero(self) -> Value:
        return simd.convert(self.raised + (0 if self.zero_point is None else self.zero_point[0].to("int64")), "int32")

    def scale(self, image: int) -> Value:
        return self.scales[image * self.scale_step].to("float32")


class Window(Record):
    """Where a task's inputs lie. The steps are in bytes."""

    first: Bytes
    line_step: int
    pixel_step: int


class Copy(Closure):
    """Writes these lines and pixels of an image to `out`, with `zero` for those in the padding."""

    def __call__(self, image: int, lines: Span, pixels: Span, zero: int, out: Window) -> None: ...


@kernel(Copy)
def copy_window(
    image: int,
    lines: Span,
    pixels: Span,
    zero: int,
    out: Window,
    /,
    images: Images,
    channels: int,
    planes: int,
    plane_spacing: int,
    plane_step: int,
    *,
    source: str,
    code: str,
) -> None:
    """A pixel has `channels` in each of the `planes`. Stores run past their ends, and the next one mends that."""
    lanes, size = 2 * simd.lanes(), images.across.size
    left = min(max(-pixels.start, 0), pixels.size)
    inside = max(min(pixels.stop, size) - max(pixels.start, 0), 0)
    together = max(inside, 1) if images.across.spacing == channels * simd.itemsize(source) else 1
    padding = simd.splat(zero, code, lanes)
    for plane in range(planes):
        for i in range(lines.size):
            place, y = (out.first + plane * plane_step + i * out.line_step).view(code), lines.start + i
            done = 0
            if y >= 0 and y < images.down.size:
                for j in range(0, left * channels, lanes):
                    simd.store(place + j, padding)
                for run in spans(left, left + inside, together):
                    start = (images.pixel(image, y, pixels.start + run.start) + plane * plane_spacing).view(source)
                    length = run.size * channels
                    for j in range(0, length, lanes):
                        simd.store(place + run.start * channels + j, _unsigned(simd.load(start + j, lanes, length - j)))
                done = left + inside
            for j in range(done * channels, pixels.size * channels, lanes):
                simd.store(place + j, padding)


def _unsigned(x: Value) -> Value:
    return x.view("uint8") ^ 128 if x.dtype == "int8" else x


class Blocks(Record):
    """A task has `lines` whole lines of outputs or `pixels` of one line, in `columns` of the `channels`."""

    lines: int
    pixels: int
    columns: int
    channels: int
    chunk: int  # columns whose panels stay at hand while all of a task's pixels pass
    batch: int  # pixels to a call of the epilogue


def _sum_tile(
    tile: Tile,
    pixels: Table,
    weights: Filter,
    panel: Pointer,
    ahead: Pointer,
    pace: int,
    codes: Codes | None,
    image: int,
    out: Pointer,
    width: int,
) -> None:
    """The rows of `out` are `width` apart. Integer sums start from what cancels the input's zero point."""
    lanes, vectors = simd.lanes(), range(tile.b.columns // simd.lanes())
    starts = [simd.pointer(pixels[r], "uint8") for r in range(tile.rows)]
    sums = registers(simd.zeros(tile.sums, lanes), tile.rows, len(vectors))
    for v in vectors if codes is not None else ():
        start = simd.load(panel.view("int32") + tile.b.columns + v * lanes, lanes) * -_zero(codes)
        for r in range(tile.rows):
            sums[r, v] = start
    for turn in simd.loop(0, weights.turns):
        offset, rows = weights.offsets[turn], panel + tile.b.header_bytes + turn * (tile.unroll * tile.b.row_bytes)
        simd.prefetch(ahead + turn * pace, 2)
        for n in range(tile.unroll):
            right = [tile.weights(rows + n * tile.b.row_bytes, v) for v in vectors]
            for r, start in enumerate(starts):
                left = simd.splat((start + offset).view(tile.sums)[n], tile.sums, lanes)
                for v in vectors:
                    sums[r, v] = tile.dot(sums[r, v], left, right[v])
    for v in vectors:
        results = [sums[r, v] for r in range(tile.rows)]
        if codes is not None:
            scale = simd.load(panel.view("float32") + v * lanes, lanes) * codes.scale(image)
            results = [result.to("float32") * scale for result in results]
        for r, result in enumerate(results):
            simd.store(out + r * width + v * lanes, result)


def _zero(codes: Codes | None) -> Any:
    return 0 if codes is None else codes.zero


def _list_pixels(table: Table, window: Window, images: Images, lines: int, pixels: int, spare: int) -> None:
    """The address of each output's first input. The `spare` ones that fill the last tile repeat the first."""
    lanes, step = simd.lanes("int64"), images.across.stride * window.pixel_step
    beyond, first = simd.constant(range(lanes), "int64") * step, simd.address(window.first)
    for i in simd.loop(0, lines):
        for j in simd.loop(0, pixels, lanes):
            simd.store(table + i * pixels + j, beyond + (first + i * images.down.stride * window.line_step + j * step))
    for j in range(spare):
        table[lines * pixels + j] = first


@kernel(Task)
def stencil(
    index: int,
    scratch: Bytes,
    /,
    images: Images,
    blocks: Blocks,
    copy: Copy | None,
    line_step: int,
    pixel_step: int,
    input_pace: int,
    weights: Filter,
    codes: Codes | None,
    finish: Finish,
    *,
    tile: Tile,
) -> None:
    """With no `copy`, the window is the image itself.

    Each turn of a tile asks for `input_pace` bytes of the next task's inputs, or with 0 for the next chunk's panels.
    """
    down, across, nr = images.down, images.across, tile.b.columns
    rest, part = divmod(index, ceil_div(blocks.channels, blocks.columns))
    rest, stretch = divmod(rest, ceil_div(across.out, blocks.pixels))
    image, band = divmod(rest, ceil_div(down.out, blocks.lines))
    ys, xs = nth_span(band, blocks.lines, down.out), nth_span(stretch, blocks.pixels, across.out)
    columns, top, left = nth_span(part, blocks.columns, blocks.channels), down.place(ys.start), across.place(xs.start)
    window = Window(scratch if copy else images.pixel(image, top, left), line_step, pixel_step)
    if copy:
        lines, pixels = Span(top, down.end(ys.stop - 1) - top), Span(left, across.end(xs.stop - 1) - left)
        copy(image, lines, pixels, _zero(codes), window)
    table, sums = (scratch + _TABLE).view("int64"), (scratch + _SUMS).view("float32")
    count, first = ys.size * xs.size, (image * down.out + ys.start) * across.out + xs.start
    _list_pixels(table, window, images, ys.size, xs.size, tile.rows)
    ahead = images.pixel(image, top, across.end(xs.stop - 1))
    if xs.size == across.out:
        ahead = images.pixel(image, down.end(ys.stop - 1))
    pace = (
        input_pace
        if input_pace
        else min(ceil_div(tile.unroll * tile.b.row_bytes, ceil_div(count, tile.rows)), simd.CACHE_LINE)
    )
    for chunk in spans(columns.start, columns.stop, blocks.chunk):
        width, panels = round_up(chunk.size, nr), weights.panels + chunk.start // nr * weights.panel_bytes
        if not input_pace:
            ahead = panels + width // nr * weights.panel_bytes
        for batch in spans(0, count, blocks.batch):
            for i in range(0, batch.size, tile.rows):
                panel = panels
                for j in range(0, width, nr):
                    own, out = table + batch.start + i, sums + i * width + j
                    _sum_tile(tile, own, weights, panel, ahead, pace, codes, image, out, width)
                    panel, ahead = panel + weights.panel_bytes, ahead + pace * weights.turns
            finish(sums, width, Place(first + batch.start, batch.size, chunk.start, chunk.size))
