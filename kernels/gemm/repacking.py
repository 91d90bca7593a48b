"""Making panels of narrow codes: bit planes from bytes, and any format from GGUF's blocks."""

from __future__ import annotations

from .. import simd
from ..addresses import Addresses
from ..formats import Format, Planes
from ..formats.gguf import KINDS, STEP
from ..lang import Bytes, Task, kernel, spans
from ..simd import Pointer, ceil_div
from .packing import Plain
from .signatures import Fetch, Part

PIECE = 512  # codes of each column that wait in scratch; a panel's stay within L1


@kernel(Fetch)
def pack_planes(
    matrix: Bytes,
    part: Part,
    panels: Bytes,
    stride: int,
    spare: Bytes,
    /,
    plain: Plain,
    segment: int,
    raised: int,
    *,
    form: Planes,
) -> None:
    """From a matrix of byte codes that is contiguous along K."""
    source = matrix + part.tap * plain.tap_stride + part.column * plain.spacing + part.k
    lines = simd.local("uint8", form.columns * form.unit)
    for j in spans(0, part.columns, form.columns):
        for k in range(0, part.depth, form.unit):
            for n in range(form.columns):
                line = source + (j.start + min(n, j.size - 1)) * plain.spacing + k
                simd.store(lines + n * form.unit, simd.load(line, form.unit, plain.length - part.k - k) + raised)
            row = panels + j.index * stride + form.bytes_for(k + form.unit, segment) - form.row_bytes
            form.store(row, simd.load(lines, form.columns * form.unit))


def _take_block(name: str, form: Format, row: Pointer, start: int, codes: Pointer, panel: Pointer, lane: int) -> None:
    """Of the block at element `start`: its codes go to `codes`, and its parameters to their header."""
    kind = KINDS[name]
    block, header = row + start // kind.size * kind.nbytes, panel + form.bytes_for(start, kind.size)
    for k in range(0, kind.size, STEP):
        simd.store(codes.view("int8") + k, kind.stored(block, k))
    form.parameter(header, "scales")[lane] = kind.scale(block)
    if form.offsets:
        form.parameter(header, "offsets")[lane] = kind.offset(block)
    if form.multipliers:
        low, *high = (m.to(form.multipliers) for m in kind.multiplier_vectors(block))
        both = low | (high[0] << 4 * simd.itemsize(form.multipliers)) if high else low
        for group in range(kind.groups):
            form.parameter(header, "multipliers")[group * form.columns + lane] = both[group]


@kernel(Task)
def repack_blocks(
    index: int,
    scratch: Bytes,
    /,
    rows: Addresses,
    out: Bytes,
    pack: Fetch,
    columns: int,
    depth: int,
    panel_bytes: int,
    size: int,
    *,
    kind: str,
    form: Format,
) -> None:
    """Make one panel of one matrix of a stack. A block of `size` elements becomes a segment."""
    across, panel = ceil_div(columns, form.columns), out + index * panel_bytes
    top, left = index // across * columns, index % across * form.columns
    for piece in spans(0, depth, PIECE):
        for lane in range(form.columns):
            row = rows[top + min(left + lane, columns - 1)]
            for k in range(0, piece.size, size):
                _take_block(kind, form, row, piece.start + k, scratch + lane * PIECE + k, panel, lane)
        pack(scratch, Part(0, 0, piece.size, 0, form.columns), panel + form.bytes_for(piece.start, size), 0, scratch)
