"""The numbers that fit the tile loop to each width of vector, with their reasons."""

from __future__ import annotations

from typing import NamedTuple

from ..kernels.simd import Target


class Tuning(NamedTuple):
    panel_vectors: int  # NR in vectors
    height: int  # MR
    decoding_height: int  # MR when decoding weights takes registers too
    widening_height: int  # MR for bfloat16 weights, whose decoding takes one register
    # KC. It fixes the order of the sums, so it must not depend on the rows, the threads or the caches found.
    block_depth: int
    unroll: int  # steps in a turn of the inner loop; a core shared with another thread has no slots for its overhead


# 12 sums, 2 vectors of B and a broadcast leave one of 16 registers spare. Six rows of 512 floats take 12 KiB of L1.
_NARROW = Tuning(panel_vectors=2, height=6, decoding_height=4, widening_height=4, block_depth=512, unroll=4)
# 24 sums and 4 vectors of B in 32 registers. Two panels 512 deep take a quarter of a 1 MiB L2.
_WIDE = Tuning(panel_vectors=4, height=6, decoding_height=4, widening_height=6, block_depth=512, unroll=2)
# For weights that would leave much of a wide panel empty. More than eight rows run out of address registers.
_SLIM = _WIDE._replace(panel_vectors=2, height=8, unroll=4)

SUMS_IN_FLIGHT = 8  # two FMA pipes with a latency of four; shorter tiles take more panels to have as many
SLIM_SHARE = 0.85  # of a wide tile's speed, as a slim one loads half as much again for each step
MAX_BLOCK_WIDTH = 256  # NC; wider gains nothing, as a strip of A is by then read once in 16 uses
L2_SHARE = 0.25  # for a block of B; the next one takes as much, and a sibling thread may have the other half
STREAM_AHEAD = 1024  # bytes that a lone strip prefetches in each panel; about what a core has in flight from memory
SHORT_GROUP = 48 << 10  # panels this small in all end before a stream gets going, so it prefetches the next tile's
PIECE_WIDTH = 64  # its stores fit the store buffer, and its prefetches the queue of misses
SHARERS = 16  # strips that take as long as a block of B does from memory
TASK_ROWS = 510  # MC; each task streams B again, which at this height is under 2% of its time
TASKS_PER_THREAD = 4  # so that a late or slow thread leaves work for the others to take
LEAST_TASK_NANOSECONDS = 4000  # against about 0.1 us to take a task and fill its table

# A plain weight is read in place up to these numbers of rows; beyond them packing repays itself.
ROWS_FOR_DOTS = 16
ROWS_FOR_SWEEPS = 16
DEPTH_FOR_A_DOT = 16  # each dot product ends in a sum across lanes, so a row needs this much of K to repay it
NARROW_COLUMNS_IF_TURNED = 64  # up to here a column-major input changes places with the weight; see `narrow.py`
# A narrow pack is decoded in registers up to this many rows, and beyond it once into scratch.
ROWS_FOR_DECODING = 8
ROWS_FOR_SCALED_SUMS = 16  # with AVX-512, whose decoding takes two instructions for int4
ROWS_FOR_NIBBLES = 32  # for integer steps, which need only a shift and a mask
ROWS_FOR_BFLOAT16 = 64  # its decoding is one instruction
COLUMNS_FOR_SPREADING = 2048  # from here on, copying A to spread its rows over L1 costs under 1% and gains 5%

# Rough speeds of one core, only to decide how many threads and tasks a product deserves.
BYTES_PER_NANOSECOND = 40
VECTOR_STEPS_PER_NANOSECOND = 6
NANOSECONDS_PER_MATRIX = 50


def tuning(target: Target, slim: bool = False) -> Tuning:
    return _NARROW if target.registers < 32 else _SLIM if slim else _WIDE


def narrow_columns(target: Target) -> int:
    """Up to this many columns, half of a slim panel, any input changes places with the weight; see `narrow.py`."""
    return max(target.lanes(), 8)


def even_part(depth: int, typical: int, unit: int) -> int:
    """The length, in whole units, of even parts of `depth` that are at most half as long again as `typical`.

    A short last block would cost a pass over the sums for little work.
    """
    units = max(-(-depth // unit), 1)
    parts = 1 if 2 * units * unit <= 3 * typical else -(-units // max(typical // unit, 1))
    return -(-units // parts) * unit


def tile_shapes(vectors: int, tallest: int, sums: int = SUMS_IN_FLIGHT) -> tuple[tuple[int, int], ...]:
    """(rows, panels) of the tiles for panels this many vectors wide. Odd heights above one run on the next tile."""
    heights = [height for height in (1, 2, 4) if height < tallest] + [tallest]
    return tuple((height, max(1, sums // (height * vectors))) for height in heights)
