"""The loops around the tile, over blocks that fit the caches. The names are BLIS's; see docs/architecture.md."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..epilogue import Output
from ..lang import Bytes, Loop, Record, Span, Table, kernel, routine, spans
from ..simd import ceil_div
from .operands import Block, Multiply, Panels, Prefetch, Strip
from .prefetching import Prefetcher, Stretch
from .signatures import PRODUCT_SCRATCH, SPARE, Fetch, Part, Product


class Slice(Record):
    """A block of K: some taps, and a stretch of each."""

    taps: Span
    k: Span
    first: bool
    last: bool


class Depth(Loop):
    """K, which is `taps` times `length` elements, as a loop over `Slice`s. Even an empty K has one."""

    taps: int
    length: int
    block_taps: int
    kc: int
    a_bytes: int  # of a row of A, for each KC

    def _slice(self, tap: Any, block: Any) -> Slice:
        taps = Span(tap, simd.at_most(self.block_taps, self.taps - tap))
        k = Span(block * self.kc, simd.at_most(self.kc, self.length - block * self.kc), block)
        return Slice(taps, k, (tap == 0) & (block == 0), (taps.stop == self.taps) & (k.stop == self.length))

    def first(self) -> Slice:
        return self._slice(0, 0)

    def holds(self, item: Slice) -> Any:
        return item.taps.start < self.taps

    def after(self, item: Slice) -> Slice:
        ended = item.k.stop == self.length
        return self._slice(simd.where(ended, item.taps.stop, item.taps.start), simd.where(ended, 0, item.k.index + 1))

    def strip(self, table: Table, ic: Span, pc: Slice) -> Strip:
        own = table + ic.start * self.taps + pc.taps.start
        return Strip(own, self.taps, ic.size, pc.k.index * self.a_bytes, pc.taps.size, pc.k.size)


class Source(Record):
    """Where B's panels come from: the pack itself, or scratch, into which `fetch` packs or decodes each block."""

    fetch: Fetch | None
    nr: int
    # Of one panel of the pack; all 0 for a weight that has none.
    panel_bytes: int
    tap_bytes: int
    kc_bytes: int
    fetched_tap_bytes: int  # of one panel in scratch
    fetched_bytes: int

    def stored(self, matrix: Bytes, jc: Span, pc: Slice) -> Panels:
        start = matrix + jc.start // self.nr * self.panel_bytes + self.offset(pc)
        return Panels(start, self.panel_bytes, jc.size)

    def offset(self, pc: Slice) -> int:
        return pc.taps.start * self.tap_bytes + pc.k.index * self.kc_bytes

    @routine
    def panels(self, matrix: Bytes, jc: Span, pc: Slice, scratch: Bytes) -> Panels:
        if not self.fetch:
            return self.stored(matrix, jc, pc)
        spare = scratch + (PRODUCT_SCRATCH - SPARE)
        for tap in range(pc.taps.size):
            part = Part(pc.taps.start + tap, pc.k.start, pc.k.size, jc.start, jc.size)
            self.fetch(matrix, part, scratch + tap * self.fetched_tap_bytes, self.fetched_bytes, spare)
        return Panels(scratch, self.fetched_bytes, jc.size)


class Blocking(Record):
    mr: int
    nc: int
    lone_nc: int  # for a lone strip, which uses nothing twice and so only streams the pack
    piece_panels: int  # sums are finished this many panels at a time, so that their stores drain under the next tile
    itemsize: int  # of the sums


@kernel(Product)
def blocked(
    table: Table,
    rows: int,
    matrix: Bytes,
    columns: Span,
    out: Output,
    scratch: Bytes,
    /,
    multiply: Multiply,
    weight: Source,
    depth: Depth,
    size: Blocking,
    prefetcher: Prefetcher,
) -> None:
    """A KC x NC block of B stays in L2 while all rows pass by it, MR at a time."""
    strips = ceil_div(rows, size.mr)
    lone = strips == 1 and not weight.fetch
    nc = size.lone_nc if lone else size.nc
    sums = scratch + weight.fetched_bytes * (nc // weight.nr)
    # With one block of K a strip's sums are final at once, so all strips share one place in L1.
    row_bytes = 0 if depth.first().last else nc * size.itemsize
    for jc in spans(columns.start, columns.stop, nc):
        for pc in depth:
            panels = weight.panels(matrix, jc, pc, scratch)
            upcoming = prefetcher.next_block(_stretch(weight, matrix, jc, pc, nc, panels), rows, lone)
            for ic in spans(0, rows, size.mr):
                a, c = depth.strip(table, ic, pc), Block(sums + ic.start * row_bytes, nc, not pc.first)
                ahead = prefetcher.for_strip(upcoming, a, ic)
                # A shorter strip has a wider tile, which would write over the next piece's sums.
                in_pieces = pc.last and strips > 1 and ic.size == size.mr
                for piece in spans(0, jc.size, size.piece_panels * weight.nr if in_pieces else nc):
                    b, block, wanted = _piece(piece, size, panels, c, ahead)
                    multiply(a, b, block, wanted)
                    if pc.last:
                        out.put(block.start, size.itemsize, nc, ic, Span(jc.start + piece.start, piece.size))


def _piece(piece: Span, size: Blocking, b: Panels, c: Block, ahead: Prefetch) -> tuple[Panels, Block, Prefetch]:
    panel = piece.index * size.piece_panels
    return (
        Panels(b.first + panel * b.stride, b.stride, piece.size),
        c.replace(start=c.start + piece.start * size.itemsize),
        ahead.replace(start=ahead.start + panel * ahead.stride),
    )


def _stretch(weight: Source, matrix: Bytes, jc: Span, pc: Slice, nc: int, panels: Panels) -> Stretch:
    """With no pack there is nothing to ask for, and the requests go to the panels in hand."""
    stored = weight.stored(matrix, jc, pc)
    nbytes = pc.taps.size * weight.kc_bytes
    extent = simd.at_most(nbytes, weight.panel_bytes - weight.offset(pc))
    following = stored.first + simd.where(pc.last, nc // weight.nr * weight.panel_bytes - weight.offset(pc), extent)
    packed = weight.panel_bytes != 0
    return Stretch(
        stored.first,
        extent,
        simd.where(packed, following, panels.first),
        nbytes,
        simd.where(packed, stored.stride, panels.stride),
        pc.taps.size * pc.k.size,
        jc.size,
    )


@kernel(Product)
def either(
    table: Table,
    rows: int,
    matrix: Bytes,
    columns: Span,
    out: Output,
    scratch: Bytes,
    /,
    limit: int,
    few: Product,
    many: Product,
) -> None:
    """One of two products that give the same bits."""
    product = few if rows <= limit else many
    product(table, rows, matrix, columns, out, scratch)
