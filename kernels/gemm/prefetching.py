"""What each strip of a blocked product prefetches. It changes no result.

The last few strips fetch the next block of B between them, and each earlier one the next strip of A. A lone strip
uses nothing twice, so it asks for what lies a little further along its own panels.
"""

from __future__ import annotations

from .. import simd
from ..lang import Bytes, Record, Span, routine
from ..simd import CACHE_LINE, ceil_div
from .operands import Prefetch, Strip


class Stretch(Record):
    """A block's place in the first of its panels, and that of the block after it."""

    start: Bytes
    nbytes: int
    next_start: Bytes
    next_nbytes: int
    stride: int  # to the next panel
    depth: int
    columns: int


class Upcoming(Record):
    block: Prefetch
    first_sharer: int  # from this strip on, each takes `share` bytes of every panel
    share: int
    height: int  # of a strip that takes a whole share; a shorter one has less time, and takes less
    rows_to_a_panel: int  # of A, for the strips before


class Prefetcher(Record):
    mr: int
    nr: int
    turn_depth: int
    a_pace: int  # bytes of a row of A in a turn
    sharers: int
    lone_distance: int

    def next_block(self, block: Stretch, rows: int, lone: bool) -> Upcoming:
        first_sharer, height = simd.at_least(ceil_div(rows, self.mr) - self.sharers, 0), simd.at_most(rows, self.mr)
        start = simd.where(lone, block.start + self.lone_distance, block.next_start)
        share = simd.where(lone, block.nbytes, block.next_nbytes * height // (rows - first_sharer * self.mr))
        pace = ceil_div(share * self.turn_depth, block.depth)
        wanted = Prefetch(start, block.stride, CACHE_LINE, pace)
        return Upcoming(wanted, first_sharer, share, height, ceil_div(self.mr * self.nr, block.columns))

    @routine
    def for_strip(self, upcoming: Upcoming, a: Strip, rows: Span) -> Prefetch:
        block = upcoming.block
        if rows.index >= upcoming.first_sharer:
            start = block.start + (rows.index - upcoming.first_sharer) * upcoming.share
            return block.replace(start=start, pace=ceil_div(block.pace * rows.size, upcoming.height))
        following = a.table + self.mr  # where strips do not all share, a row has one tap
        gap = following[1] - following[0]
        if gap == 0 or following[self.mr - 1] - following[0] != (self.mr - 1) * gap:  # the rows lie unevenly
            return block
        return Prefetch(
            simd.pointer(following[0] + a.offset, "uint8"), upcoming.rows_to_a_panel * gap, gap, self.a_pace
        )
