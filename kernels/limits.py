"""Loops that do nothing but arithmetic, or nothing but reading, to measure what the machine can do."""

from __future__ import annotations

from . import simd
from .gemm.microkernels import Microkernel
from .lang import Bytes, Task, kernel, registers, unroll

SUMS = 12  # independent registers; more than any pipe's latency times its width
_STREAMS = 4  # one alone does not keep a core's memory requests busy


@kernel(Task)
def register_loop(index: int, scratch: Bytes, /, turns: int, *, m: Microkernel) -> None:
    """Each turn is one of the microkernel's dot steps on each of the sums."""
    memory = scratch.view(m.zeros().dtype)
    lanes = simd.lanes(memory.dtype)
    for i in range(SUMS + 1):
        simd.store(memory + i * lanes, simd.splat(i, memory.dtype, lanes))
    simd.fence()  # so that the compiler cannot know the values
    factor, sums = simd.load(memory, lanes), registers(simd.zeros(memory.dtype, lanes), SUMS)
    for i in unroll(SUMS):
        sums[i] = simd.load(memory + (i + 1) * lanes, lanes)
    for _ in range(turns):
        for i in unroll(SUMS):
            factor = simd.pinned(factor)  # so that it cannot share one product among the sums
            sums[i] = m.dot(sums[i], factor, factor)
    for i in unroll(SUMS):
        simd.store(memory + i * lanes, sums[i])


@kernel(Task)
def read_loop(index: int, scratch: Bytes, /, data: Bytes, share: int) -> None:
    seen, length = simd.zeros("uint8", simd.CACHE_LINE), share // _STREAMS
    for i in range(0, length, simd.CACHE_LINE):
        for stream in unroll(_STREAMS):
            place = data + index * share + stream * length + i
            simd.prefetch(place + 1024, 2)
            seen |= simd.load(place, simd.CACHE_LINE)
    simd.store(scratch, seen)
