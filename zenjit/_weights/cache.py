"""The packs of plain arrays passed with `const_weights=True`, shared by all calls and threads."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from .._arrays import is_tensor, view_of
from ..dispatch import settings, tracing
from .packed import PackedWeight

_SAMPLES = 8  # of non-zero words, and as many at even steps: enough to notice an update of the whole array


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    nbytes: int
    max_bytes: int


class _Entry(NamedTuple):
    packed: PackedWeight
    owner: weakref.ref[Any]
    bounds: tuple[int, int]
    places: tuple[np.ndarray, ...]
    sample: bytes


def _owner(weight: Any, array: np.ndarray) -> Any:
    """The deepest object that can be watched, among those that keep the array's memory alive."""
    owner: Any = array
    item: Any = weight if hasattr(weight, "__dlpack__") else array
    while item is not None:
        if is_tensor(item):
            return item.untyped_storage()  # torch keeps this object for as long as the memory
        if type(item).__weakrefoffset__ and not isinstance(item, memoryview):
            owner = item
        item = item.obj if isinstance(item, memoryview) else getattr(item, "base", None)
    return owner


def _sample_places(array: np.ndarray) -> tuple[np.ndarray, ...]:
    def spread(places: Any, count: int) -> np.ndarray:
        return np.array(
            [places[i] for i in np.linspace(0, len(places) - 1, min(count, len(places))).astype(int)], np.intp
        )

    probes = spread(range(array.size), 16 * _SAMPLES)
    nonzero = probes[array.flat[probes] != 0]
    if len(nonzero) < _SAMPLES:
        nonzero = np.flatnonzero(array)
    return np.unravel_index(np.concatenate([spread(nonzero, _SAMPLES), spread(probes, _SAMPLES)]), array.shape)


class WeightCache:
    """An entry dies with the owner of its memory, and the least recently used go past `weight_cache_bytes`."""

    def __init__(self) -> None:
        self._entries: dict[Any, _Entry] = {}  # least recently used first
        self._hits = self._misses = 0
        self._trimmed_for = 0
        self._lock = threading.RLock()

    def _packed(self, weight: Any, array: np.ndarray, op: str, groups: int) -> PackedWeight | None:
        """The pack of `array`, the view of the caller's `weight`; None if the cache cannot hold it."""
        key, limit = (
            (array.ctypes.data, array.shape, array.strides, array.dtype, op, groups),
            settings.current().weight_cache_bytes,
        )
        with self._lock:
            if limit != self._trimmed_for:
                self._trim()
            entry = self._entries.get(key)
            if entry and entry.owner() is not None and array[entry.places].tobytes() == entry.sample:
                self._hits += 1
                self._entries[key] = self._entries.pop(key, entry)
                return entry.packed
            self._misses += 1
            self._entries.pop(key, None)
            if array.nbytes > limit:
                return None
            with tracing.packing():
                places = _sample_places(array)
                packed = PackedWeight(array.astype(array.dtype.newbyteorder("="), copy=False), op, groups)
                owner = weakref.ref(_owner(weight, array), lambda dead: self._forget(key, dead))
            self._entries[key] = _Entry(
                packed, owner, np.lib.array_utils.byte_bounds(array), places, array[places].tobytes()
            )
            self._trim()
            return packed

    def _forget(self, key: Any, owner: weakref.ref[Any]) -> None:
        # The collector calls this on any thread at any time, so it must not wait for the lock.
        entry = self._entries.get(key)
        if entry and entry.owner is owner:
            self._entries.pop(key, None)

    def _trim(self) -> int:
        """Drop the least recently used entries that pass the limit. Returns the bytes left."""
        with self._lock:
            self._trimmed_for = settings.current().weight_cache_bytes
            sizes = [(key, entry.packed.nbytes) for key, entry in list(self._entries.items())]
            total = sum(size for _, size in sizes)
            for key, size in sizes:
                if total <= self._trimmed_for:
                    break
                self._entries.pop(key, None)
                total -= size
            return total

    def info(self) -> CacheInfo:
        """Hits and misses since the last `clear`, and what the cache holds now."""
        with self._lock:
            nbytes = self._trim()
            return CacheInfo(self._hits, self._misses, len(self._entries), nbytes, self._trimmed_for)

    def clear(self) -> None:
        """Drop every entry, and reset the counts."""
        with self._lock:
            self._entries.clear()
            self._hits = self._misses = 0

    def invalidate(self, weight: Any) -> None:
        """Drop the packs of every view of this array's memory, after changing it in place."""
        low, high = np.lib.array_utils.byte_bounds(view_of(weight, "weight"))
        with self._lock:
            for key, entry in list(self._entries.items()):
                if entry.bounds[0] < high and low < entry.bounds[1]:
                    self._entries.pop(key, None)

    def __repr__(self) -> str:
        return f"weight_cache({self.info()})"


weight_cache = WeightCache()

if hasattr(os, "register_at_fork"):  # the thread that held the lock does not exist in the child
    os.register_at_fork(after_in_child=lambda: setattr(weight_cache, "_lock", threading.RLock()))
