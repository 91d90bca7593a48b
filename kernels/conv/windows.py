"""Windows that slide over NHWC images: the addresses of their taps, and the passes that get an image ready."""

from __future__ import annotations

from .. import simd
from ..gemm.signatures import PRODUCT_SCRATCH
from ..legacy import Closure, Kernel, Rows, Table, call, generator, kernel, routine, row_at
from ..runtime import SCRATCH_BYTES
from ..simd import Pointer, Target, Value

# An images table: the first pixel's address, the bytes from one image to the next, the address of a pixel of zeros
# that stands for padding, and then the words of each of the two axes.
FIRST, IMAGE_BYTES, ZEROS, DOWN, ACROSS = 0, 1, 2, 3, 11
SIZE, OUT, TAPS, STRIDE, DILATION, BEFORE, AFTER, BYTES = range(8)

TABLE_BYTES = SCRATCH_BYTES - PRODUCT_SCRATCH  # the start of a task's scratch
_SMALLEST_NORMAL = 2.0**-126


@routine
def _fill(table: Table, images: Table, offset: int, line: int, first: int, count: int) -> None:
    """The address of each tap of `count` outputs of one line, output after output. Lines count through all images."""
    down, across, zeros = images + DOWN, images + ACROSS, images[ZEROS]
    taps, size, stride, spacing = down[TAPS] * across[TAPS], across[SIZE], across[STRIDE], across[BYTES]
    image = line // down[OUT]
    for i in range(down[TAPS]):
        y = (line - image * down[OUT]) * down[STRIDE] - down[BEFORE] + i * down[DILATION]
        start = images[FIRST] + offset + image * images[IMAGE_BYTES] + y * down[BYTES]
        limit = size if 0 <= y < down[SIZE] else 0
        for j in range(across[TAPS]):
            x, place = first * stride - across[BEFORE] + j * across[DILATION], table + i * across[TAPS] + j
            for n in range(count):
                place[n * taps] = simd.where((x >= 0) & (x < limit), start + x * spacing, zeros)
                x += stride


@generator
def shifted(target: Target) -> Kernel:
    """`finish` for a group, whose columns start at `first` in the result."""

    @kernel()
    def group_finish(
        block: Pointer, stride: int, row: int, rows: int, column: int, columns: int, *, finish: Closure, first: int
    ) -> None:
        call(finish, block, stride, row, rows, first + column, columns)

    return group_finish


@generator
def widen(target: Target, source: str) -> Kernel:
    """Copy the table's rows as float32, `pitch` apart after the table, and point the table at the copies."""
    lanes = 2 * target.lanes()

    @kernel()
    def rows(table: Table, count: int, *, length: int, pitch: int) -> None:
        out = simd.pointer(table + (count + 7) // 8 * 8, "float32")
        for i in range(count):
            row = simd.pointer(table[i], source)
            for j in range(0, length, lanes):
                simd.store(out + i * pitch + j, simd.load(row + j, lanes, length - j))
            table[i] = simd.address(out + i * pitch)

    return rows


@generator
def over_taps(target: Target) -> Kernel:
    """A task that computes `height` pixels by `width` channels of `together` groups, each a product summed over taps.

    `shift` is a `shifted` epilogue, and `prepare` is `widen` or nothing. `ahead` is 0, or `group_bytes` to prefetch.
    """
    words = target.lanes("int64")

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        images: Table,
        group_bytes: int,
        matrices: Pointer,
        matrix_bytes: int,
        prepare: Closure,
        product: Closure,
        shift: Closure,
        groups: int,
        together: int,
        ahead: int,
        pixels: int,
        columns: int,
        height: int,
        width: int,
        by_columns: int,
    ) -> None:
        down, across = (pixels + height - 1) // height, (columns + width - 1) // width
        parts = (groups + together - 1) // together * across
        first, part = (
            (index % down if by_columns else index // parts) * height,
            index // down if by_columns else index % parts,
        )
        start, column, count = part // across * together, part % across * width, min(height, pixels - first)
        table, length = simd.pointer(scratch, "int64"), images[ACROSS + OUT]
        taps, done = images[DOWN + TAPS] * images[ACROSS + TAPS], 0
        while done < count:
            line, x = (first + done) // length, (first + done) % length
            run = min(count - done, length - x)
            _fill(table + done * taps, images, start * group_bytes, line, x, run)
            done += run
        if simd.address(prepare):
            call(prepare, table, count)
        own = simd.local("int64", 3)  # a copy of the closure, since other tasks are at other groups
        own[0], own[1] = shift[0], shift[1]
        for group in range(start, min(start + together, groups)):
            for i in range(0, count * taps if group > start else 0, words):
                simd.store(table + i, simd.load(table + i, words) + group_bytes)
            for i in range(count * taps if ahead else 0):  # the hardware cannot guess lines a whole pixel apart
                for j in range(0, group_bytes, simd.CACHE_LINE):
                    simd.prefetch(simd.pointer(table[i] + ahead + j, "uint8"), 2)
            own[2] = group * columns
            finish, matrix = simd.address(own) if group else shift[1], matrices + group * matrix_bytes
            call(
                product,
                table,
                count,
                matrix,
                column,
                min(width, columns - column),
                0,
                finish,
                first,
                0,
                0,
                scratch + TABLE_BYTES,
            )

    return task


@generator
def pad(target: Target, source: str, real: str) -> Kernel:
    """A task that converts `height` lines of `width` pixels, with `before` and `after` zeros around each."""
    lanes = 2 * target.lanes(real)

    @kernel(out=real)
    def task(
        index: int,
        scratch: Pointer,
        *,
        x: Rows,
        pixel_step: int,
        channel_step: int,
        out: Pointer,
        lines: int,
        height: int,
        width: int,
        channels: int,
        before: int,
        after: int,
    ) -> None:
        length = width * channels
        for line in range(index * height, min(index * height + height, lines)):
            pixels, place = row_at(x, line, source), out + line * (before + length + after) + before
            for j in range(-before, 0, lanes):
                simd.store(place + j, simd.zeros(real, lanes), -j)
            if pixel_step == channels and channel_step == 1:
                for j in range(0, length, lanes):
                    simd.store(place + j, simd.load(pixels + j, lanes, length - j), length - j)
            else:  # such as the planes of an NCHW image
                for c in range(channels):
                    for j in range(width):
                        simd.store(place + j * channels + c, simd.load(pixels + j * pixel_step + c * channel_step, 1))
            for j in range(0, after, lanes):
                simd.store(place + length + j, simd.zeros(real, lanes), after - j)

    return task


@generator
def largest_magnitudes(target: Target, source: str) -> Kernel:
    """A task that measures one of the `parts` of an image. With `scaling`, it stores the int8 scale instead.

    The scale is NaN for an image that is not finite.
    """
    lanes = 4 * target.lanes()

    def larger(top: Value, values: Pointer, count: int) -> Value:
        """As integers, NaN and infinity order above every number."""
        return simd.at_least(top, simd.bits(abs(simd.load_as("float32", values, lanes, count))))

    def result(top: Value, scaling: int) -> Value:
        largest = simd.largest(top).view("float32")
        scale = simd.where(largest == 0, 1, simd.at_least(largest / 127, _SMALLEST_NORMAL)) + (largest - largest)
        return simd.where(scaling != 0, scale, largest)

    @kernel(x=source, out="float32")
    def task(index: int, scratch: Pointer, *, x: Pointer, out: Pointer, size: int, parts: int, scaling: int) -> None:
        image, top = x + index // parts * size, simd.zeros("int32", lanes)
        start, end = index % parts * size // parts, (index % parts + 1) * size // parts
        for j in range(start, end, lanes):
            top = larger(top, image + j, end - j)
        out[index] = result(top, scaling)

    return task
