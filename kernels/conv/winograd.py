"""Winograd's F(m x m, 3 x 3): a tile of m x m outputs from (m + 2)^2 products for each pair of channels, not 9 m^2.

Filter and input are evaluated at a few points, multiplied there, and interpolated back. Summed over the input
channels, the work at each point is an ordinary product of [tiles, C] by [C, C_out].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import simd
from ..legacy import Closure, Kernel, Table, call, generator, kernel
from ..simd import Pointer, Target, Value
from .windows import ACROSS, BEFORE, BYTES, DOWN, FIRST, IMAGE_BYTES, OUT, SIZE, TABLE_BYTES, ZEROS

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


def _both_ways(
    m: int,
    transform: Callable[[int, Line], Line],
    side: int,
    read: Callable[[int, int], Value],
    write: Callable[[int, int, Value], None],
) -> None:
    """Transform a square along its rows, and then along its columns."""
    rows = [transform(m, [read(i, j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(m, column)):
            write(i, j, value)


@generator
def transform_filter(target: Target, m: int) -> Kernel:
    """A task that takes one input channel of [3, 3, C, C_out] to [chunks, points, C, `width`], in float64."""
    lanes, side = target.lanes("float64"), m + 2

    def transform(source: Pointer, tap: int, count: int, out: Pointer, point: int) -> None:
        _both_ways(
            m,
            _filter_line,
            3,
            lambda i, j: simd.load_as("float64", source + (3 * i + j) * tap, lanes, count),
            lambda i, j, value: simd.store(out + (side * i + j) * point, value),
        )

    @kernel(weight="float32", out="float32")
    def task(
        index: int, scratch: Pointer, *, weight: Pointer, out: Pointer, channels: int, columns: int, width: int
    ) -> None:
        for j in range(0, (columns + width - 1) // width * width, lanes):
            place = out + (j // width * side * side * channels + index) * width + j % width
            transform(weight + index * columns + j, channels * columns, columns - j, place, channels * width)

    return task


@generator
def transform_input(target: Target, m: int, source: str) -> Kernel:
    """Take the tile whose first output is at (image, top, left) to a row of channels at each point, `point` apart."""
    lanes, side = target.lanes(), m + 2

    def transform(pixels: Table, channel: int, out: Pointer, point: int) -> None:
        _both_ways(
            m,
            _input_line,
            side,
            lambda i, j: simd.load_as("float32", simd.pointer(pixels[side * i + j], source) + channel, lanes),
            lambda i, j, value: simd.store(out + (side * i + j) * point + channel, value),
        )

    points, short_size = side * side, side * side * lanes

    @kernel(out="float32")
    def tile(image: int, top: int, left: int, out: Pointer, point: int, *, images: Table, channels: int) -> None:
        down, across, pixels = images + DOWN, images + ACROSS, simd.local("int64", points)
        for i in range(side):
            y = top + i - down[BEFORE]
            start = images[FIRST] + image * images[IMAGE_BYTES] + y * down[BYTES]
            limit = across[SIZE] if 0 <= y < down[SIZE] else 0
            for j in range(side):
                x = left + j - across[BEFORE]
                pixels[side * i + j] = simd.where((x >= 0) & (x < limit), start + x * across[BYTES], images[ZEROS])
        # Masked loads would double the code. Instead the last vector overlaps, or short pixels are copied.
        short = simd.local(source, short_size)
        for i in range(points if channels < lanes else 0):
            simd.store(short + i * lanes, simd.load(simd.pointer(pixels[i], source), lanes, channels))
            pixels[i] = simd.address(short + i * lanes)
        for channel in range(0, channels, lanes):
            transform(pixels, max(min(channel, channels - lanes), 0), out, point)

    return tile


@generator
def keep_sums(target: Target) -> Kernel:
    """The `finish` of the product at a point. Its `row` is the address of the first sum, in rows of CHUNK floats."""
    lanes = 2 * target.lanes()

    @kernel(block="float32")
    def finish(block: Pointer, stride: int, row: int, rows: int, column: int, columns: int) -> None:
        out = simd.pointer(row * (4 * CHUNK), "float32") + column
        for i in range(rows):
            for j in range(0, columns, lanes):
                simd.store(out + i * CHUNK + j, simd.load(block + i * stride + j, lanes))

    return finish


@generator
def winograd(target: Target, m: int) -> Kernel:
    """A task that takes jobs from `taken` until none is left: one of `blocks` of tiles by `width` output channels.

    Blocks are even runs of whole `unit`s of tiles, `height` tiles at most.
    A job's transformed input and its sums outgrow a task's scratch, so each task has `room` bytes of `memory`.
    """
    lanes, side = target.lanes(), m + 2
    points, tile_floats, row_bytes = side * side, m * m * CHUNK, 4 * CHUNK

    def interpolate(sums: Pointer, point: int, out: Pointer) -> None:
        _both_ways(
            m,
            _output_line,
            side,
            lambda i, j: simd.load(sums + (side * i + j) * point, lanes),
            lambda i, j, value: simd.store(out + (m * i + j) * CHUNK, value),
        )

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        taken: Table,
        memory: Pointer,
        room: int,
        images: Table,
        transform: Closure,
        matrices: Pointer,
        matrix_bytes: int,
        product: Closure,
        keep: Closure,
        finish: Closure,
        tiles: int,
        columns: int,
        blocks: int,
        unit: int,
        height: int,
        width: int,
        pitch: int,
    ) -> None:
        lines, length = images[DOWN + OUT], images[ACROSS + OUT]
        across, parts = (length + m - 1) // m, (columns + width - 1) // width
        per_image, units = (lines + m - 1) // m * across, (tiles + unit - 1) // unit
        # An odd number of rows to a point spreads a tile's points over the sets of L1.
        rows, first_row = height | 1, (simd.address(memory) + index * room + row_bytes - 1) // row_bytes
        sums = simd.pointer(first_row * row_bytes, "float32")
        inputs, block = sums + points * rows * CHUNK, simd.local("float32", tile_floats)
        table, ready = simd.pointer(scratch, "int64"), -1
        job = simd.atomic_add(taken, 1)
        while job < blocks * parts:
            first, start = job // parts * units // blocks * unit, job % parts * width
            count = min((job // parts + 1) * units // blocks * unit, tiles) - first
            for t in range(first, first + count if first != ready else first):
                top, left = t % per_image // across * m, t % across * m
                call(transform, t // per_image, top, left, inputs + (t - first) * pitch, rows * pitch)
            ready = first
            for column in range(start, min(start + width, columns), CHUNK):
                wide = min(CHUNK, columns - column)
                for point in range(points):
                    for i in range(count):
                        table[i] = simd.address(inputs + (point * rows + i) * pitch)
                    matrix = matrices + (column // CHUNK * points + point) * matrix_bytes
                    call(
                        product,
                        table,
                        count,
                        matrix,
                        0,
                        wide,
                        0,
                        keep,
                        first_row + point * rows,
                        0,
                        0,
                        scratch + TABLE_BYTES,
                    )
                for t in range(first, first + count):
                    for j in range(0, wide, lanes):
                        interpolate(sums + (t - first) * CHUNK + j, rows * CHUNK, block + j)
                    top, left = t % per_image // across * m, t % across * m
                    for i in range(min(m, lines - top)):
                        pixel = (t // per_image * lines + top + i) * length + left
                        call(finish, block + i * m * CHUNK, CHUNK, pixel, min(m, length - left), column, wide)
            job = simd.atomic_add(taken, 1)

    return task
