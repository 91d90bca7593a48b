"""Winograd's F(m x m, 3 x 3): a tile of m x m outputs from (m + 2)^2 products for each pair of channels, not 9 m^2.

Filter and input are evaluated at a few points, multiplied there, and interpolated back. Summed over the input
channels, the work at each point is an ordinary product of [tiles, C] by [C, C_out].
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import simd
from ..epilogue import Finish, Output, Place
from ..gemm.signatures import Product
from ..lang import Bytes, Closure, Record, Span, Table, Task, kernel, nth_span, routine, spans
from ..simd import Pointer, Value, ceil_div, round_up
from .images import Images
from .taps import TABLE_BYTES

CHUNK = 64  # output channels whose matrices lie together, so that a task reads the filter front to back
# The points of m = 4 are 0, +-A, +-B and infinity. These quarter the largest rounding error of the usual 1 and 2,
# and every constant that they give the kernels is exact in float32. The points of m = 2 are 0, +-1 and infinity.
_A, _B = 11 / 16, 3 / 2

Line = Sequence[Value]


def _filter_line(m: int, g: Line) -> Line:
    """The filter's value at each point, with the divisor that interpolation needs."""
    pairs = [(1.0, 2.0)] if m == 2 else [(p, 2 * p * p * (p * p - q * q)) for p, q in ((_A, _B), (_B, _A))]
    inner = [(g[0] + g[1] * (sign * p) + g[2] * (p * p)) * (1 / d) for p, d in pairs for sign in (1, -1)]
    return [g[0] if m == 2 else g[0] * (_A * _B) ** -2, *inner, g[2]]


def _input_line(m: int, d: Line) -> Line:
    if m == 2:
        return [d[0] - d[2], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    first, last = (simd.fma(d[i], (_A * _B) ** 2, simd.fma(d[i + 2], -(_A**2 + _B**2), d[i + 4])) for i in (0, 1))
    inner = []
    for p, q in ((_A, _B), (_B, _A)):
        even, odd = simd.fma(d[2], -q * q, d[4]), simd.fma(d[1], -q * q, d[3])
        inner += [simd.fma(odd, p, even), simd.fma(odd, -p, even)]
    return [first, *inner, last]


def _output_line(m: int, s: Line) -> Line:
    if m == 2:
        return [s[0] + (s[1] + s[2]), (s[1] - s[2]) + s[3]]
    even_a, odd_a, even_b, odd_b = s[1] + s[2], s[1] - s[2], s[3] + s[4], s[3] - s[4]
    return [
        s[0] + even_a + even_b,
        simd.fma(odd_a, _A, odd_b * _B),
        simd.fma(even_a, _A**2, even_b * _B**2),
        simd.fma(odd_a, _A**3, simd.fma(odd_b, _B**3, s[5])),
    ]


def _both_ways(m: int, transform: Callable[[int, Line], Line], square: Iterable[Line], out: Pointer, step: Any) -> None:
    """Transform a square along its rows and then along its columns, and store its elements `step` apart."""
    rows = [transform(m, row) for row in square]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(m, column)):
            simd.store(out + (len(rows[0]) * i + j) * step, value)


def _square(side: int, read: Callable[[int], Value]) -> Iterable[Line]:
    """Each row is read only when its turn comes, which spares registers."""
    return ([read(side * i + j) for j in range(side)] for i in range(side))


def _filter_points(m: int, taps: Pointer, tap_step: int, count: int, out: Pointer, step: int) -> None:
    square = _square(3, lambda n: simd.load_as("float64", taps + n * tap_step, simd.lanes("float64"), count))
    _both_ways(m, _filter_line, square, out, step)


def _input_points(m: int, pixels: Table, source: str, channel: int, out: Pointer, step: int) -> None:
    square = _square(m + 2, lambda n: simd.load_as("float32", simd.pointer(pixels[n], source) + channel, simd.lanes()))
    _both_ways(m, _input_line, square, out + channel, step)


def _interpolate(m: int, sums: Pointer, step: int, out: Pointer) -> None:
    _both_ways(m, _output_line, _square(m + 2, lambda n: simd.load(sums + n * step, simd.lanes())), out, CHUNK)


@kernel(Task)
def transform_filter(
    index: int, scratch: Bytes, /, weight: Pointer, out: Pointer, channels: int, columns: int, width: int, *, m: int
) -> None:
    """Take one input channel of [3, 3, C, C_out] to [chunks, points, C, `width`], in float64."""
    for j in range(0, round_up(columns, width), simd.lanes("float64")):
        place = out + (j // width * (m + 2) ** 2 * channels + index) * width + j % width
        _filter_points(m, weight + index * columns + j, channels * columns, columns - j, place, channels * width)


class Corner(Record):
    """A tile's first output."""

    image: int
    top: int
    left: int


class TransformInput(Closure):
    """Takes a tile to a row of float32 channels at each point, `step` elements apart."""

    def __call__(self, tile: Corner, out: Bytes, step: int) -> None: ...


@kernel(TransformInput)
def transform_input(
    tile: Corner, out: Bytes, step: int, /, images: Images, channels: int, *, m: int, source: str
) -> None:
    lanes, side = simd.lanes(), m + 2
    pixels, short = simd.local("int64", side * side), simd.local(source, side * side * lanes)
    for i in range(side):
        line = images.line(tile.image, tile.top - images.down.before + i)
        for j in range(side):
            pixels[side * i + j] = line.address(tile.left - images.across.before + j)
    # Masked loads would double the code. Instead the last vector overlaps, or short pixels are copied.
    if channels < lanes:
        for i in range(side * side):
            simd.store(short + i * lanes, simd.load(simd.pointer(pixels[i], source), lanes, channels))
            pixels[i] = simd.address(short + i * lanes)
    for channel in range(0, channels, lanes):
        _input_points(m, pixels, source, max(min(channel, channels - lanes), 0), out.view("float32"), step)


@kernel(Finish)
def keep_sums(sums: Bytes, stride: int, at: Place, /, memory: Pointer) -> None:
    """The end of the product at a point: its sums go to rows of the workspace."""
    lanes, out = 2 * simd.lanes(), memory + at.row * CHUNK + at.column
    for i in range(at.rows):
        for j in range(0, at.columns, lanes):
            simd.store(out + i * CHUNK + j, simd.load(sums.view("float32") + i * stride + j, lanes))


class Jobs(Record):
    """Each is one of `blocks` of tiles by `width` output channels. Blocks are even runs of whole `unit`s of tiles."""

    taken: Table
    tiles: int
    blocks: int
    unit: int
    columns: int
    width: int

    @property
    def count(self) -> int:
        return self.blocks * ceil_div(self.columns, self.width)

    def __getitem__(self, job: Any) -> tuple[Span, Span]:
        """Its tiles and its channels."""
        block, part = divmod(job, ceil_div(self.columns, self.width))
        start, stop = (n * ceil_div(self.tiles, self.unit) // self.blocks * self.unit for n in (block, block + 1))
        return Span(start, simd.at_most(stop, self.tiles) - start), nth_span(part, self.width, self.columns)


class Workspace(Record):
    """A job outgrows a task's scratch. Here each task has sums, [points, height, CHUNK], and then its inputs."""

    memory: Pointer  # in rows of CHUNK floats
    task_rows: int
    height: int
    pitch: int  # of the inputs, which are [points, height, pitch]
    keep: Finish  # `keep_sums`


def _corner(images: Images, m: int, tile: int) -> Corner:
    across = ceil_div(images.across.out, m)
    image, place = divmod(tile, ceil_div(images.down.out, m) * across)
    return Corner(image, place // across * m, place % across * m)


@routine
def _finish_tile(
    images: Images, tile: Corner, sums: Pointer, step: int, columns: Span, finish: Finish, *, m: int
) -> None:
    block, lines, length = simd.local("float32", m * m * CHUNK), images.down.out, images.across.out
    for j in range(0, columns.size, simd.lanes()):
        _interpolate(m, sums + j, step, block + j)
    for i in range(min(m, lines - tile.top)):
        pixel = (tile.image * lines + tile.top + i) * length + tile.left
        finish(block + i * m * CHUNK, CHUNK, Place(pixel, min(m, length - tile.left), columns.start, columns.size))


@kernel(Task)
def winograd(
    index: int,
    scratch: Bytes,
    /,
    jobs: Jobs,
    work: Workspace,
    images: Images,
    transform: TransformInput,
    matrices: Bytes,
    matrix_bytes: int,
    product: Product,
    finish: Finish,
    *,
    m: int,
) -> None:
    """Take jobs until none is left."""
    points, first_row, table = (m + 2) ** 2, index * work.task_rows, scratch.view("int64")
    sums = work.memory + first_row * CHUNK
    inputs, transformed = sums + points * work.height * CHUNK, -1
    job = simd.atomic_add(jobs.taken, 1)
    while job < jobs.count:
        tiles, columns = jobs[job]
        if tiles.start != transformed:
            for t in range(tiles.size):
                transform(_corner(images, m, tiles.start + t), inputs + t * work.pitch, work.height * work.pitch)
            transformed = tiles.start
        for chunk in spans(columns.start, columns.stop, CHUNK):
            for point in range(points):
                for t in range(tiles.size):
                    table[t] = simd.address(inputs + (point * work.height + t) * work.pitch)
                matrix = matrices + (chunk.start // CHUNK * points + point) * matrix_bytes
                out = Output(work.keep, first_row + point * work.height)
                product(table, tiles.size, matrix, Span(0, chunk.size), out, scratch + TABLE_BYTES)
            for t in range(tiles.size):
                tile = _corner(images, m, tiles.start + t)
                _finish_tile(images, tile, sums + t * CHUNK, work.height * CHUNK, chunk, finish, m=m)
        job = simd.atomic_add(jobs.taken, 1)
