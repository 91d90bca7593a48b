"""The packs of plain arrays passed with `const_weights=True`, shared by all calls and threads."""

from __future__ import annotations

import threading
import weakref
from array import ArrayType
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..dispatch.machine import settings, system
from ..dispatch.runtime import tracing
from .arrays import is_tensor, view_of
from .packed import PackedWeight

_SAMPLES = 8  # of non-zero words, and as many at even steps: enough to notice an update of the whole array
_MAX_FLAT_AXES = 32  # NumPy's limit for `flat`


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
    version: int


def _owner(weight: Any, array: np.ndarray) -> Any:
    """The deepest object that can be watched, among those that keep the array's memory alive."""
    owner: Any = array
    item: Any = weight if hasattr(weight, "__dlpack__") else array
    while item is not None:
        if is_tensor(item):
            return item.untyped_storage()  # torch keeps this object for as long as the memory
        # An `array.array` may take new memory as soon as no view of it is left.
        if type(item).__weakrefoffset__ and not isinstance(item, (memoryview, ArrayType)):
            owner = item
        item = item.obj if isinstance(item, memoryview) else getattr(item, "base", None)
    return owner


def _version(weight: Any) -> int:
    """torch's count of the writes to a tensor."""
    return weight._version if type(weight) is not np.ndarray and is_tensor(weight) and not weight.is_inference() else 0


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
        self._entries: OrderedDict[Any, _Entry] = OrderedDict()  # least recently used first
        self._sizes: dict[Any, int] = {}  # what each entry adds to `_nbytes`
        self._forgotten: list[Any] = []  # keys whose entries have gone, but whose sizes still count
        self._hits = self._misses = self._nbytes = 0
        self._trimmed_for = 0
        self._lock = threading.RLock()

    def _packed(self, weight: Any, array: np.ndarray, op: str, groups: int) -> PackedWeight | None:
        """The pack of `array`, the view of the caller's `weight`; None if the cache cannot hold it."""
        # An address is not enough: an owner may live on without its memory, as a closed mmap does.
        owner, version, limit = _owner(weight, array), _version(weight), settings.current().weight_cache_bytes
        key = id(owner), array.ctypes.data, array.shape, array.strides, array.dtype, op, groups
        sampled = array if array.ndim <= _MAX_FLAT_AXES else np.atleast_1d(array.squeeze())
        with self._lock:
            if limit != self._trimmed_for:
                self._trim()
            entry = self._entries.get(key)
            if (
                entry
                and entry.owner() is owner
                and entry.version == version
                and sampled[entry.places].tobytes() == entry.sample
            ):
                self._hits += 1
                self._entries.move_to_end(key)
                return entry.packed
            self._misses += 1
            self._drop(key)
            if array.nbytes > limit:
                return None
            with tracing.packing():
                places = _sample_places(sampled)
                packed = PackedWeight(array.astype(array.dtype.newbyteorder("="), copy=False), op, groups)
            watch, bounds = weakref.ref(owner, lambda _: self._forget(key)), np.lib.array_utils.byte_bounds(array)
            packed._cache_key = key
            self._entries[key] = _Entry(packed, watch, bounds, places, sampled[places].tobytes(), version)
            self._recount(packed)
            return packed

    def _forget(self, key: Any) -> None:
        # The collector calls this on any thread at any time, so it must not wait for the lock.
        self._entries.pop(key, None)
        self._forgotten.append(key)

    def _drop(self, key: Any) -> None:
        self._entries.pop(key, None)
        self._nbytes -= self._sizes.pop(key, 0)

    def _recount(self, packed: PackedWeight) -> None:
        """Count a pack that is new or has grown."""
        with self._lock:
            key = packed._cache_key
            if (entry := self._entries.get(key)) and entry.packed is packed:
                size = packed.nbytes
                self._nbytes, self._sizes[key] = self._nbytes + size - self._sizes.get(key, 0), size
            self._trim()

    def _trim(self) -> int:
        """Drop the least recently used entries that pass the limit. Returns the bytes left."""
        with self._lock:
            self._trimmed_for = settings.current().weight_cache_bytes
            while self._forgotten:
                if (key := self._forgotten.pop()) not in self._entries:
                    self._drop(key)
            with suppress(KeyError):  # the collector took the last entry
                while self._nbytes > self._trimmed_for:
                    self._drop(self._entries.popitem(last=False)[0])
            return self._nbytes

    def info(self) -> CacheInfo:
        """A named tuple: `hits` and `misses` since the last `clear`, and `entries`, `nbytes` and `max_bytes` now."""
        with self._lock:
            nbytes = self._trim()
            return CacheInfo(self._hits, self._misses, len(self._entries), nbytes, self._trimmed_for)

    def clear(self) -> None:
        """Drop every entry, and reset the counts."""
        with self._lock:
            self._entries.clear()
            self._sizes.clear()
            self._hits = self._misses = self._nbytes = 0

    def invalidate(self, weight: Any) -> None:
        """Drop the packs of every view of the memory of `weight`, after changing it in place."""
        low, high = np.lib.array_utils.byte_bounds(view_of(weight, "weight"))
        with self._lock:
            for key, entry in list(self._entries.items()):
                if entry.bounds[0] < high and low < entry.bounds[1]:
                    self._drop(key)

    def __repr__(self) -> str:
        return f"weight_cache({self.info()})"


weight_cache = WeightCache()

# The thread that held the lock does not exist in the child.
system.at_fork(after_in_child=lambda: setattr(weight_cache, "_lock", threading.RLock()))
