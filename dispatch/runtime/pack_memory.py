"""Memory for packs. They lie one after another on huge pages, so that streaming a model's weights misses no TLB."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

from ...kernels.simd import round_up
from ..machine import system
from . import pool
from .results import HUGE_PAGE

_LEAST_BYTES = 16 * mmap.PAGESIZE  # a pack takes whole small pages, so that it can give them back
_REGION_BYTES = 1 << 26  # of addresses; only the pages that packs have reached take memory
_MOST_BYTES = _REGION_BYTES // 4  # a larger pack fills huge pages of its own, for which NumPy asks


class _Region:
    """No part is used twice. It is unmapped with the last of its packs."""

    def __init__(self) -> None:
        self.pages = mmap.mmap(-1, _REGION_BYTES, mmap.MAP_PRIVATE)
        self.pages.madvise(system.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(self.pages, np.uint8)
        self.used = -self.bytes.ctypes.data % HUGE_PAGE

    def give_back(self, start: int, nbytes: int) -> None:
        # Without the first, the system would fill the hole again.
        for advice in (system.MADV_NOHUGEPAGE, system.MADV_DONTNEED):
            with contextlib.suppress(OSError):
                self.pages.madvise(advice, start, nbytes)


class _Lease:
    """The base of one pack's array and of all its views."""

    def __init__(self, region: _Region, nbytes: int) -> None:
        start, whole = region.used, round_up(nbytes, mmap.PAGESIZE)
        region.used += whole
        self.region = region
        self.__array_interface__ = region.bytes[start : start + nbytes].__array_interface__
        weakref.finalize(self, region.give_back, start, whole).atexit = False


# A thread takes the region out while it cuts from it, which needs no lock that a fork or an interrupt could leave held.
_open: deque[_Region] = deque(maxlen=1)


def _region_with(nbytes: int) -> _Region:
    with contextlib.suppress(IndexError):
        region = _open.pop()
        if region.used + nbytes <= _REGION_BYTES:
            return region
    return _Region()


def empty(nbytes: int) -> np.ndarray:
    """As `pool.aligned_empty`."""
    if system.madvise and _LEAST_BYTES <= nbytes <= _MOST_BYTES and not system.is_rationed():
        with contextlib.suppress(OSError):  # the system has no huge pages, or no memory
            region = _region_with(nbytes)
            lease = _Lease(region, nbytes)
            _open.append(region)
            return np.asarray(lease)
    return pool.aligned_empty(nbytes)
