"""The numbers that fit the kernels to a machine, with their reasons.

A `Tiling` fixes the order of sums, and so the bits: it belongs to the ISA tier. A `Tuning` changes only speed, so each
family of CPUs may have its own.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ...kernels.simd import Target
from . import isa


class Tiling(NamedTuple):
    panel_vectors: int  # NR in vectors
    mr: int
    decoding_mr: int  # when decoding weights takes registers too
    widening_mr: int  # for bfloat16 weights, whose decoding takes one register
    unroll: int  # steps in a turn of the inner loop; a core shared with another thread has no slots for its overhead
    short_run_mr: int = 6  # when integer sums are scaled inside the inner loop
    kc: int = 512  # six rows of it take 12 KiB of L1, and two wide panels a quarter of a 1 MiB L2
    sums_in_flight: int = 8  # two FMA pipes with a latency of four; shorter tiles take more panels to have as many
    slim_share: float = 0.85  # of a wide tile's speed, as a slim one loads half as much again for each step
    # A plain weight is read in place up to this many rows; beyond them packing repays itself.
    rows_in_place: int = 16
    depth_for_a_dot: int = 16  # a dot product ends in a sum across lanes, so a row needs this much of K to repay it
    narrow_if_turned: int = 64  # up to this many columns, a column-major input changes places with the weight
    # A narrow pack is decoded in registers up to this many rows, and beyond it once into scratch.
    rows_for_decoding: int = 8
    rows_for_scaled_sums: int = 16  # with a lookup instruction, int4 takes two steps to decode
    rows_for_nibbles: int = 32  # for integer steps, which need only a shift and a mask
    rows_for_bfloat16: int = 64  # its decoding is one instruction


# 12 sums, 2 vectors of B and a broadcast leave one of 16 registers spare.
_NARROW = Tiling(panel_vectors=2, mr=6, decoding_mr=4, widening_mr=4, unroll=4, rows_for_decoding=4)
# 24 sums and 4 vectors of B in 32 registers.
_WIDE = Tiling(panel_vectors=4, mr=6, decoding_mr=4, widening_mr=6, unroll=2)
# For weights that would leave much of a wide panel empty. More than eight rows run out of address registers.
_SLIM = _WIDE._replace(panel_vectors=2, mr=8, unroll=4, short_run_mr=8)
# With vectors of 16 bytes, a row of a wide panel is one cache line. No step takes an operand from memory, so whatever
# else a loop needs takes registers from the sums.
_SHORT_VECTORS = _WIDE._replace(unroll=4, widening_mr=4, short_run_mr=5)


def tiling(target: Target, slim: bool = False) -> Tiling:
    if target.registers < 32:
        return _NARROW
    return _SLIM if slim else _SHORT_VECTORS if target.vector_bytes == 16 else _WIDE


class Tuning(NamedTuple):
    """The defaults suit Zen 3, Zen 5 and Ice Lake."""

    mc: int = 510  # rows of a task; each task streams B again, which at this height is under 2% of its time
    nc: int = 256  # wider gains nothing, as a strip of A is by then read once in 16 uses
    l2_share: float = 0.25  # for a block of B; the next one takes as much, and a sibling thread may have the rest
    stream_ahead: int = 1024  # bytes that a lone strip prefetches in each panel; about what a core has in flight
    streamed_ahead: int = 1024  # the same for `streamed`
    short_group: int = 48 << 10  # panels this small in all end before a stream gets going, so it asks for the next
    piece_width: int = 64  # its stores fit the store buffer, and its prefetches the queue of misses
    sharers: int = 16  # strips that take as long as a block of B does from memory
    columns_for_spreading: int = 2048  # from here on, copying A to spread its rows over L1 costs under 1% and gains 5%
    tasks_per_thread: int = 4  # so that a late or slow thread leaves work for the others to take
    least_task_nanoseconds: int = 4000  # against about 0.1 us to take a task and fill its table
    # Rough speeds of one core, only to decide how many threads and tasks a call deserves.
    bytes_per_nanosecond: float = 40
    fmas_per_nanosecond: float = 6
    nanoseconds_per_matrix: float = 50


# By the start of LLVM's name for the CPU; the first that fits counts. These are the families that have been measured.
FAMILIES = {
    # Decoding keeps its own prefetcher from running ahead: this distance reads up to half as much again as none.
    "znver5": Tuning(stream_ahead=2048, streamed_ahead=3072),
    # Zen 3 follows long streams by itself, and any request ahead of them slows it: 512 bytes ahead costs an eighth.
    # A single stream is another matter: it gains a twentieth from twice the usual distance.
    "znver": Tuning(stream_ahead=2048, streamed_ahead=0),
    "icelake": Tuning(),
}


@cache
def tuning() -> Tuning:
    name = isa.microarchitecture()
    return next((record for family, record in FAMILIES.items() if name.startswith(family)), Tuning())
