"""Loops that do nothing but arithmetic, or nothing but reading, to measure what the machine can do."""

from __future__ import annotations

from collections.abc import Callable

from . import simd
from .legacy import Kernel, generator, kernel
from .simd import Pointer, Target, Value

_SUMS = 12  # independent ones; more than any pipe's latency times its width
_STREAMS = 4  # one alone does not keep a core's memory requests busy


def _step(target: Target, dtype: str) -> tuple[Callable[..., Value], str, int]:
    """The step for this type, the type of its sums, and its multiplications to each 32 bits of them."""
    if dtype == "bfloat16" and target.bfloat16_dot:
        return simd.dot_bfloat16, "float32", 2
    if simd.is_float(dtype):
        return (lambda sums, a, b: simd.fma(a, b, sums)), "float64" if dtype == "float64" else "float32", 1
    if target.vnni:
        return simd.dot_bytes, "int32", 4
    return (simd.dot_small_bytes, "int16", 4) if "4" in dtype else (simd.dot_words, "int32", 2)


def operations_per_turn(target: Target, dtype: str) -> int:
    _, sums, products = _step(target, dtype)
    return 2 * _SUMS * products * target.lanes("float64" if sums == "float64" else "float32")


@generator
def register_loop(target: Target, dtype: str) -> Kernel:
    step, sums_type, _ = _step(target, dtype)
    lanes = target.lanes(sums_type)

    def start(scratch: Pointer) -> list[Value]:
        for i in range(_SUMS + 1):
            simd.store(scratch.view(sums_type) + i * lanes, simd.splat(i, sums_type, lanes))
        simd.fence()  # so that the compiler cannot know the values
        return [simd.load(scratch.view(sums_type) + i * lanes, lanes) for i in range(_SUMS + 1)]

    def turn(values: list[Value]) -> list[Value]:
        factor, sums = values[0], []
        for value in values[1:]:
            factor = simd.pinned(factor)  # so that it cannot share one product among the sums
            sums.append(step(value, factor, factor))
        return [factor, *sums]

    def keep(values: list[Value], scratch: Pointer) -> None:
        for i, value in enumerate(values):
            simd.store(scratch.view(sums_type) + i * lanes, value)

    @kernel()
    def task(index: int, scratch: Pointer, *, turns: int) -> None:
        values = start(scratch)
        for _ in range(turns):
            values = turn(values)
        keep(values, scratch)

    return task


@generator
def read_loop(target: Target) -> Kernel:
    lanes = simd.CACHE_LINE

    def read(seen: Value, place: Pointer, spacing: int) -> Value:
        for stream in range(_STREAMS):
            simd.prefetch(place + stream * spacing + 1024, 2)
            seen |= simd.load(place + stream * spacing, lanes)
        return seen

    @kernel()
    def task(index: int, scratch: Pointer, *, data: Pointer, share: int) -> None:
        seen = simd.zeros("uint8", lanes)
        for i in range(0, share // _STREAMS, lanes):
            seen = read(seen, data + index * share + i, share // _STREAMS)
        simd.store(scratch, seen)

    return task
