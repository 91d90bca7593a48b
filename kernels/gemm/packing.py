"""Making panels: from a plain matrix, or from the panels of a narrower type.

Both are `fetch(matrix, tap, k, depth, column, columns, panels, stride)`: write that block of the matrix at `panels`,
with `stride` bytes from one panel to the next. Columns past the matrix's last hold anything. A product also
passes some spare scratch, which only the `fetch` in `dequantizing.py` takes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..rows import Rows, row_address
from ..simd import Closure, Kernel, Pointer, Target, generator, kernel, staged
from .layout import Layout


class PackSpec(NamedTuple):
    source: str
    layout: Layout
    along_k: bool  # which way the source is contiguous
    rounded: str = ""  # a narrower type to pass through on the way
    raised: int = 0  # added to integers


@generator
def pack(target: Target, spec: PackSpec) -> Kernel:
    """`fetch` from a plain matrix with `length` elements to a tap. Strides count elements."""
    layout = spec.layout
    width, unit, row_bytes, parameter_bytes = layout.columns, layout.unit, layout.row_bytes, layout.parameter_offset()
    word = "int64" if layout.lane == "int64" else "int32"
    side = target.lanes(word)  # of the square tile that turns in registers
    along_k = spec.along_k

    def lanes_of(elements: Any) -> Any:
        return layout.encode(elements.to(spec.rounded or spec.source), spec.raised)

    @staged
    def row_of(panel: Pointer, row: int, segment_rows: int) -> Pointer:
        heads = (row // segment_rows + 1) * parameter_bytes if parameter_bytes else 0
        return (panel + row * row_bytes + heads).view(layout.lane)

    @staged
    def turn(
        source: Pointer,
        across: int,
        left: int,
        columns: int,
        panel: Pointer,
        j: int,
        row: int,
        rows: int,
        segment_rows: int,
    ) -> None:
        def lines(count: Any) -> list[Any]:
            starts = (source + simd.at_most(n, columns - 1) * across for n in range(side))
            return [lanes_of(simd.load(start, side * unit, count)).to(word) for start in starts]

        for n in range(side):  # the next tile across; rows this short end before the hardware prefetcher starts
            simd.prefetch(source + (side + n) * across, 2)
        tile = simd.transpose(simd.branch(left >= side * unit, lambda: lines(None), lambda: lines(left)))
        for i in reversed(range(side)):  # rows past the end land on the last, which is stored after them
            simd.store(row_of(panel, simd.at_most(row + i, rows - 1), segment_rows) + j, tile[i])

    @staged
    def weave(source: Pointer, down: int, left: int, columns: int, row: Pointer) -> None:
        lines = [simd.load(source + i * down, width, simd.where(i < left, columns, 0)) for i in range(unit)]
        simd.store(row, lanes_of(simd.interleave(lines)))

    @kernel(matrix=spec.source)
    def from_rows(
        matrix: Pointer,
        tap: int,
        k: int,
        depth: int,
        column: int,
        columns: int,
        panels: Pointer,
        stride: int,
        *,
        length: int,
        tap_stride: int,
        spacing: int,
        segment: int,
    ) -> None:
        source, rows = matrix + tap * tap_stride + column * spacing + k, depth // unit
        for j in range(0, columns, side):
            panel = panels + j // width * stride
            for row in range(0, rows, side):
                left = length - k - row * unit
                turn(
                    source + j * spacing + row * unit,
                    spacing,
                    left,
                    columns - j,
                    panel,
                    j % width,
                    row,
                    rows,
                    segment // unit,
                )

    @kernel(matrix=spec.source)
    def from_columns(
        matrix: Pointer,
        tap: int,
        k: int,
        depth: int,
        column: int,
        columns: int,
        panels: Pointer,
        stride: int,
        *,
        length: int,
        tap_stride: int,
        spacing: int,
        segment: int,
    ) -> None:
        source = matrix + tap * tap_stride + k * spacing + column
        for row in range(depth // unit):
            place = row_of(panels, row, segment // unit)
            for j in range(0, columns, width):
                simd.prefetch(source + (row + _ROWS_AHEAD) * unit * spacing + j)
                weave(source + row * unit * spacing + j, spacing, length - k - row * unit, columns - j, place)
                place = simd.advance(place, stride)

    return from_rows if along_k else from_columns


_ROWS_AHEAD = 8  # each row starts a new page, where the hardware prefetcher starts over


@generator
def unpack(target: Target, source: Layout, wide: Layout) -> Kernel:
    """`fetch` from packed panels, decoded to floats or to bytes once for all the rows that will use them."""
    unit, width, row_bytes, parameter_bytes = source.unit, source.columns, source.row_bytes, source.parameter_offset()
    wide_bytes, kept_bytes = unit * wide.row_bytes // wide.unit, wide.parameter_offset()

    @staged
    def parameters_at(segment: Pointer, out: Pointer) -> Any:
        """Floats take the parameters in; bytes keep a copy."""
        for at in range(0, kept_bytes, width):
            simd.store(out + at, simd.load(segment + at, width))
        return source.parameters(segment, "float32")

    @staged
    def decode(row: Pointer, parameters: Any, out: Pointer) -> None:
        values = source.values(row, "float32", parameters)
        rows = (
            wide.encode(simd.interleave([next(values) for _ in range(wide.unit)]), 0) for _ in range(unit // wide.unit)
        )
        for n, lanes in enumerate(rows if simd.is_float(wide.code) else source.codes(row)):
            simd.store((out + n * wide.row_bytes).view(wide.lane), lanes)

    @kernel()
    def fetch(
        matrix: Pointer,
        tap: int,
        k: int,
        depth: int,
        column: int,
        columns: int,
        panels: Pointer,
        stride: int,
        *,
        panel_bytes: int,
        tap_bytes: int,
        segment: int,
    ) -> None:
        start = tap * tap_bytes + k // unit * row_bytes + k // segment * parameter_bytes
        for p in range((columns + width - 1) // width):
            row, out = matrix + (column // width + p) * panel_bytes + start, panels + p * stride
            for done in range(0, depth, segment):
                parameters = parameters_at(row, out)
                row, out = row + parameter_bytes, out + kept_bytes
                for _ in range(min(segment, depth - done) // unit):
                    decode(row, parameters, out)
                    row, out = row + row_bytes, out + wide_bytes

    return fetch


@generator
def pack_all(target: Target) -> Kernel:
    """A task that packs `width` columns of one matrix of a stack, for good."""

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        matrices: Rows,
        out: Pointer,
        fetch: Closure,
        taps: int,
        depth: int,
        columns: int,
        width: int,
        panel_columns: int,
        tap_bytes: int,
        matrix_bytes: int,
    ) -> None:
        across = (columns + width - 1) // width
        matrix, column = index // across, index % across * width
        panels = out + matrix * matrix_bytes + column // panel_columns * taps * tap_bytes
        for tap in range(taps):
            source, count = row_address(matrices, matrix), min(width, columns - column)
            simd.call(fetch, source, tap, 0, depth, column, count, panels + tap * tap_bytes, taps * tap_bytes)

    return task


@generator
def take_columns(target: Target, source: Layout, dtype: str) -> Kernel:
    """A task that decodes the column `ids[index]` of a packed matrix."""
    compute = "float64" if "float64" in (dtype, source.code) else "float32"
    unit, width, row_bytes, parameter_bytes = source.unit, source.columns, source.row_bytes, source.parameter_offset()

    @staged
    def pick(segment: Pointer, row: Pointer, lane: int, out: Pointer) -> None:
        lanes = simd.local(dtype, width)
        for place, values in enumerate(source.values(row, compute, source.parameters(segment, compute))):
            simd.store(lanes, values)
            out[place] = lanes[lane]

    @kernel(ids="int64", out=dtype)
    def task(
        index: int,
        scratch: Pointer,
        *,
        matrix: Pointer,
        ids: Pointer,
        out: Pointer,
        depth: int,
        segment: int,
        panel_bytes: int,
    ) -> None:
        row, place = matrix + ids[index] // width * panel_bytes, out + index * depth
        for done in range(0, depth, segment):
            head, row = row, row + parameter_bytes
            for _ in range(min(segment, depth - done) // unit):
                pick(head, row, ids[index] % width, place)
                row, place = row + row_bytes, place + unit

    return task
