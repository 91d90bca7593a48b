"""The table of planned calls, which `kernels/njit_calls.py` reads without a lock, and the callers' seats."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.compiled import Compiled
from ..dispatch.machine import system
from ..dispatch.runtime import pool
from ..dispatch.runtime.code_cache import immortal
from ..kernels import njit_calls as native
from ..kernels import runtime
from ..kernels.lang import words_of

MAX_ENTRIES = 2048  # as many as eager calls have plans


def _zeros(count: int) -> np.ndarray:
    words = pool.aligned_empty(8 * count, 128).view(np.int64)
    words[:] = 0
    return immortal(words)


_buckets, _owners = _zeros(native.BUCKETS), _zeros(1 + native.MAX_SEATS)
_seats = _zeros(native.MAX_SEATS * native.SEAT).reshape(-1, native.SEAT)
SHARED = native.Shared(*(a.ctypes.data for a in (_buckets, _seats, _owners, pool.state, _zeros(runtime.SEATS))))
_lock = threading.RLock()  # for changes


class Entry:
    """It keeps alive what its words point to, and the objects whose ids are in its key. But it keeps no weight."""

    def __init__(
        self,
        key: np.ndarray,
        compiled: Compiled,
        sources: Sequence[int],
        packs: list[np.ndarray],
        weights: Sequence[Any],
        options: Any,
    ) -> None:
        self.key, self.compiled, self.packs, self._options = key, compiled, packs, options
        shape, dtype = compiled.results[0] if compiled.results else ((), None)
        self._shape = np.array(shape, np.int64)
        self._arguments = np.array([len(sources), *sources], np.int64)
        record = native.Entry(
            next=0,
            size=len(key),
            key=key.ctypes.data,
            program=compiled.program.table.ctypes.data,
            workspace_bytes=compiled.program.workspace_bytes,
            threads=compiled.program.threads,
            verbose=compiled.verbose,
            result_bytes=-1 if dtype is None else int(self._shape.prod()) * dtype.itemsize,
            shape=self._shape.ctypes.data,
            sources=self._arguments.ctypes.data,
        )
        self.words = words = np.array(words_of(native.Entry, [record]), np.int64)
        self.address = words.ctypes.data

        def expire(weight: Any) -> None:
            """Another object may now get the weight's id."""
            words[native.ENTRY_SIZE] = -1
            packs.clear()

        self._watchers = [weakref.ref(weight, expire) for weight in weights]


_by_key: dict[bytes, Entry] = {}
_listed: list[Entry] = immortal([])  # a daemon thread may be in a call while the interpreter ends
_dropped: list[tuple[list[Entry], np.ndarray]] = immortal([])  # with the seats' tickets at that time
by_address: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()


def _fence() -> None:
    """Other cores see the writes before it ahead of the reads and writes after it."""
    with threading.Lock():
        pass


def add(entry: Entry, bucket: int) -> Entry:
    """Returns the one that another thread has just added for this key, if any."""
    with _lock:
        known = _by_key.get(entry.key.tobytes())
        if known and known.words[native.ENTRY_SIZE] >= 0:
            return known
        _add(entry, bucket)
        return entry


def _add(entry: Entry, bucket: int) -> None:
    tickets = _seats[:, native.TICKET]
    _dropped[:] = [(entries, then) for entries, then in _dropped if ((then == tickets) & (then % 2 == 1)).any()]
    if len(_listed) >= MAX_ENTRIES:
        _clear()
    _listed.append(entry)
    _by_key[entry.key.tobytes()] = by_address[entry.address] = entry
    entry.words[native.ENTRY_NEXT] = _buckets[bucket]
    _fence()
    _buckets[bucket] = entry.address


def _clear() -> None:
    """The entries live on until every call that is now under way has ended."""
    _buckets[:] = 0
    _fence()
    _dropped.append((_listed.copy(), _seats[:, native.TICKET].copy()))
    _by_key.clear()
    _listed.clear()


def furnish(seat: int) -> None:
    with _lock:
        _seats[seat, native.ARENA] = immortal(pool.new_arena()[0]).ctypes.data
        _owners[0] = max(_owners[0], seat + 1)


def arena_of(seat: int) -> int:
    return int(_seats[seat, native.ARENA])


def _after_fork() -> None:
    """The other threads are gone, and planning again is what starts the child's own workers."""
    global _lock
    _lock = threading.RLock()
    _seats[:, native.TICKET] += _seats[:, native.TICKET] % 2
    _clear()


system.at_fork(after_in_child=_after_fork)
