"""Making panels: from a plain matrix, or from the panels of a narrower format."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..addresses import Addresses
from ..formats import Format, Scaling
from ..lang import Bytes, Record, Task, kernel, nth_span, spans, unroll
from ..quant.signatures import DecodeRow
from ..simd import Pointer, Value, ceil_div
from .signatures import Fetch, Part

_ROWS_AHEAD = 8  # each row starts a new page, where the hardware prefetcher starts over


class Conversion(NamedTuple):
    source: str
    format: Format
    rounded: str = ""  # a narrower type to pass through on the way
    raised: int = 0  # added to integers

    def __str__(self) -> str:
        return f"{self.source} to {self.rounded + ' in ' if self.rounded else ''}{self.format}"

    def lanes(self, elements: Value) -> Value:
        return self.format.encode(elements.to(self.rounded or self.source), self.raised)

    @property
    def word(self) -> str:
        """The lanes of a tile that turns in registers."""
        return "int64" if self.format.lane == "int64" else "int32"

    def row(self, panel: Pointer, k: Any, segment: Any) -> Pointer:
        """The panel's row that starts at element `k`."""
        end = panel + self.format.bytes_for(k + self.format.unit, segment)
        return (end - self.format.row_bytes).view(self.format.lane)


class Plain(Record):
    """A matrix of `length` elements to a tap. Strides count elements."""

    length: int
    tap_stride: int
    spacing: int  # along the axis that is not contiguous


def _turned(how: Conversion, source: Pointer, spacing: int, left: int, columns: int) -> list[Value]:
    """The next rows of a square tile of lanes. `left` elements and `columns` columns remain."""
    side = simd.lanes(how.word)
    elements = side * how.format.unit

    def lines(count: Any) -> list[Any]:
        starts = (source + simd.at_most(n, columns - 1) * spacing for n in range(side))
        return [how.lanes(simd.load(start, elements, count)).to(how.word) for start in starts]

    for n in range(side):  # the next tile across; rows this short end before the hardware prefetcher starts
        simd.prefetch(source + (side + n) * spacing, 2)
    return simd.transpose(simd.branch(left >= elements, lambda: lines(None), lambda: lines(left)))


def _put_rows(how: Conversion, rows: list[Value], panel: Pointer, lane: int, k: int, depth: int, segment: int) -> None:
    unit = how.format.unit
    for i in reversed(range(len(rows))):  # rows past the end land on the last, which is stored after them
        simd.store(how.row(panel, simd.at_most(k + i * unit, depth - unit), segment) + lane, rows[i])


@kernel(Fetch)
def pack_rows(
    matrix: Bytes,
    part: Part,
    panels: Bytes,
    stride: int,
    spare: Bytes,
    /,
    plain: Plain,
    segment: int,
    *,
    how: Conversion,
) -> None:
    """From a matrix that is contiguous along K."""
    side, nr = simd.lanes(how.word), how.format.columns
    source = matrix.view(how.source) + part.tap * plain.tap_stride + part.column * plain.spacing + part.k
    for j in range(0, part.columns, side):
        for k in range(0, part.depth, side * how.format.unit):
            corner, left = source + j * plain.spacing + k, plain.length - part.k - k
            rows = _turned(how, corner, plain.spacing, left, part.columns - j)
            _put_rows(how, rows, panels + j // nr * stride, j % nr, k, part.depth, segment)


def _woven(how: Conversion, source: Pointer, spacing: int, left: int, columns: int) -> Value:
    counts = (simd.where(i < left, columns, 0) for i in range(how.format.unit))
    lines = [simd.load(source + i * spacing, how.format.columns, count) for i, count in enumerate(counts)]
    return how.lanes(simd.interleave(lines))


@kernel(Fetch)
def pack_columns(
    matrix: Bytes,
    part: Part,
    panels: Bytes,
    stride: int,
    spare: Bytes,
    /,
    plain: Plain,
    segment: int,
    *,
    how: Conversion,
) -> None:
    """From a matrix that is contiguous along N."""
    source = matrix.view(how.source) + part.tap * plain.tap_stride + part.k * plain.spacing + part.column
    for k in range(0, part.depth, how.format.unit):
        line, row = source + k * plain.spacing, how.row(panels, k, segment)
        for j in range(0, part.columns, how.format.columns):
            simd.prefetch(line + _ROWS_AHEAD * how.format.unit * plain.spacing + j, 1, how.format.columns)
            simd.store(row, _woven(how, line + j, plain.spacing, plain.length - part.k - k, part.columns - j))
            row = simd.advance(row, stride)


class Packed(Record):
    """A packed matrix."""

    panel_bytes: int
    tap_bytes: int
    segment: int


def _widen_rows(source: Format, wide: Format, first: Pointer, scaling: Scaling, out: Pointer) -> None:
    """As many elements as fill whole rows of both formats."""
    depth = max(source.unit, wide.unit)
    rows = [source.load(first + n * source.row_bytes) for n in range(depth // source.unit)]
    for n in range(depth // wide.unit):
        if simd.is_float(wide.code):
            values = [source.values(rows[0], n * wide.unit + k, "float32", scaling) for k in range(wide.unit)]
            lanes = wide.encode(simd.interleave(values), 0)
        elif wide.code == "int16":
            lanes = (source.words(rows[0], n).view("int16") - (source.zero - wide.zero)).view("int32")
        else:
            steps = (divmod(k // 4, source.steps) for k in range(n * wide.unit, (n + 1) * wide.unit, 4))
            lanes = simd.interleave([source.codes(rows[row], step) for row, step in steps]).view(wide.lane)
        simd.store((out + n * wide.row_bytes).view(wide.lane), lanes)


def _widen_header(source: Format, wide: Format, header: Pointer, scaling: Scaling, out: Pointer) -> None:
    if not source.multipliers:
        for at in range(0, wide.header_bytes, wide.columns):
            simd.store(out + at, simd.load(header + at, wide.columns))
        return
    for name, values in (("scales", scaling.scale), ("offsets", scaling.offset)):
        if getattr(wide, name):
            simd.store(wide.parameter(out, name), values)  # type: ignore[arg-type]


@kernel(Fetch)
def unpack(
    matrix: Bytes,
    part: Part,
    panels: Bytes,
    stride: int,
    spare: Bytes,
    /,
    packed: Packed,
    *,
    source: Format,
    wide: Format,
) -> None:
    """Decode packed panels once for all the rows that will use them: to floats, or to integers with headers."""
    start = matrix + part.tap * packed.tap_bytes + source.bytes_for(part.k, packed.segment)
    depth = max(source.unit, wide.unit)
    for p in range(ceil_div(part.columns, source.columns)):
        row, out = start + (part.column // source.columns + p) * packed.panel_bytes, panels + p * stride
        for segment in spans(0, part.depth, packed.segment):
            header, row = row, row + source.header_bytes
            for n in range(source.parts):
                scaling = source.scaling(header, "float32", n)
                _widen_header(source, wide, header, scaling, out)
                out += wide.header_bytes
                for _ in range(segment.size // source.parts // depth):
                    _widen_rows(source, wide, row, scaling, out)
                    row, out = row + depth // source.unit * source.row_bytes, out + depth // wide.unit * wide.row_bytes


@kernel(Task)
def pack_all(
    index: int,
    scratch: Bytes,
    /,
    matrices: Addresses,
    out: Bytes,
    fetch: Fetch,
    packed: Packed,
    taps: int,
    depth: int,
    columns: int,
    width: int,
    nr: int,
) -> None:
    """Pack `width` columns of one matrix of a stack, for good."""
    across = ceil_div(columns, width)
    matrix, own = index // across, nth_span(index % across, width, columns)
    panels = out + (matrix * ceil_div(columns, nr) + own.start // nr) * packed.panel_bytes
    for tap in range(taps):
        part = Part(tap, 0, depth, own.start, own.size)
        fetch(matrices[matrix], part, panels + tap * packed.tap_bytes, packed.panel_bytes, scratch)


@kernel(DecodeRow)
def packed_column(
    column: int,
    out: Bytes,
    /,
    matrix: Bytes,
    packed: Packed,
    depth: int,
    length: int,
    order: Bytes,
    *,
    source: Format,
    floats: str,
) -> None:
    """Decode one column of a packed matrix. `order`, if given, holds the int32 place of each stored element, or -1."""
    compute = "float64" if floats == "float64" or source.code == "float64" else "float32"
    row, lane = matrix + column // source.columns * packed.panel_bytes, column % source.columns
    lanes = simd.local(compute, source.columns)
    for segment in spans(0, depth, packed.segment):
        header, row = row, row + source.header_bytes
        for start in range(segment.start, segment.stop, source.unit):
            scaling = source.scaling(header, compute, (start - segment.start) * source.parts // packed.segment)
            stored = source.load(row)
            for k in unroll(source.unit):
                simd.store(lanes, source.values(stored, k, compute, scaling))
                place = simd.convert(order.view("int32")[start + k], "int64") if order else start + k
                if place >= 0 and place < length:
                    out.view(floats)[place] = lanes[lane]
            row += source.row_bytes


@kernel(Task)
def take_columns(index: int, scratch: Bytes, /, decode: DecodeRow, out: Addresses) -> None:
    decode(index, out[index])
