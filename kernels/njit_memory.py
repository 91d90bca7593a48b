"""Memory that Numba owns, for the results of calls from `@njit` code.

As in `dispatch/runtime/results.py`, a large result reuses the pages of one that has died.
"""

from __future__ import annotations

from . import simd
from .lang import Closure, Record, Table, kernel, list_at, routine
from .simd import CACHE_LINE

OWNER, DATA, NDIM, SHAPE = range(4)  # the words of a result. The owner is Numba's record of its memory.
IDLE_BLOCKS = 4
_ALLOCATE, _MANAGE, RELEASE, _GET_DATA = 0, 2, 4, 5  # in Numba's table of memory functions
_HUGE_BYTES, _PAGE = 1 << 22, 4096  # from this size on NumPy asks for huge pages, which are far quicker to fault in


class Destructor(Closure):
    def __call__(self) -> None: ...


class Heap(Record):
    """C functions, and their constants. Only Linux has `advise`."""

    allocate: int
    free: int
    advise: int
    huge_pages: int
    may_take_back: int
    retire: int
    large_bytes: int  # from here on, blocks are reused
    idle: Table


class Block(Record):
    """A large block starts with the closure that retires it."""

    start: int
    nbytes: int
    heap: Heap


def _block(start: int) -> Block:
    return list_at(simd.pointer(start, "int64") + 1, Block)[0]


@kernel(Destructor)
def retire(block: Block) -> None:
    heap, start = block.heap, block.start
    simd.call_c(heap.advise, simd.round_up(start + _PAGE, _PAGE), block.nbytes, heap.may_take_back)
    for i in range(IDLE_BLOCKS):  # the oldest drops off the end
        if start:
            start = simd.atomic_swap(heap.idle + i, start)
    simd.call_c(heap.free, start)


@routine
def _large_block(heap: Heap, nbytes: int) -> int:
    for i in range(IDLE_BLOCKS):
        start = simd.atomic_swap(heap.idle + i, 0)
        if start:
            if _block(start).nbytes == nbytes:
                return start
            simd.call_c(heap.free, simd.atomic_swap(heap.idle + i, start))
    start = simd.call_c(heap.allocate, nbytes + 3 * _PAGE)  # for the closure, and whole pages after it
    if start:
        closure = simd.pointer(start, "int64")
        closure[0], list_at(closure + 1, Block)[0] = heap.retire, Block(start, nbytes, heap)
    return start


@routine
def allocate(heap: Heap, numba: Table, nbytes: int, made: Table) -> bool:
    if nbytes >= heap.large_bytes:
        start = _large_block(heap, nbytes)
        made[OWNER] = simd.call_c(numba[_MANAGE], start, heap.retire) if start else 0
        made[DATA] = simd.round_up(start + _PAGE, _PAGE)
    else:
        made[OWNER] = simd.call_c(numba[_ALLOCATE], nbytes + CACHE_LINE)
        if made[OWNER]:
            made[DATA] = simd.round_up(simd.call_c(numba[_GET_DATA], made[OWNER]), CACHE_LINE)
    if made[OWNER] and nbytes >= _HUGE_BYTES and heap.advise:
        simd.call_c(heap.advise, simd.round_up(made[DATA], _PAGE), nbytes - _PAGE, heap.huge_pages)
    return made[OWNER] != 0
