"""Telling listeners about each call. With none, a call pays one test of a list."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Record(NamedTuple):
    """One call. `seconds` leaves out the compiling and the packing that it caused."""

    op: str
    shapes: tuple[tuple[int, ...], ...]  # of the operands, then the result
    dtypes: tuple[str, ...]
    kernel: str
    isa: str
    threads: int
    cache_hit: bool  # nothing had to be compiled, loaded or packed
    seconds: float
    compile_seconds: float
    pack_seconds: float
    flops: int
    dims: dict[str, int]  # for a product: batch, m, n, k


class _Pending(threading.local):
    """What this thread has spent on behalf of the call that it is about to make."""

    compile_seconds = 0.0
    pack_seconds = 0.0
    packing = False
    explaining: Callable[[Any], None] | None = None


pending = _Pending()
listeners: list[Callable[[Record], None]] = []
verbose_listener: Callable[[Record], None] = lambda record: None  # noqa: E731 - the layer above replaces it


@contextmanager
def listening(listener: Callable[[Record], None]) -> Iterator[None]:
    """Hear the calls of every thread."""
    pending.compile_seconds = pending.pack_seconds = 0.0
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


@contextmanager
def packing() -> Iterator[None]:
    """Calls in here prepare a weight: they are not reported, and their time goes to the call that follows."""
    nested, start, compiled = pending.packing, time.perf_counter(), pending.compile_seconds
    pending.packing = True
    try:
        yield
    finally:
        pending.packing = nested
        if not nested:
            pending.pack_seconds += time.perf_counter() - start - (pending.compile_seconds - compiled)
