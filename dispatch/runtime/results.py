"""Memory for results. A large one reuses the pages of one that has died, since fresh pages must first be zeroed."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque

import numpy as np

from ..machine import system

LARGE_BYTES = 1 << 25  # from here on, glibc's malloc maps fresh pages for each array
HUGE_PAGE = 1 << 21
# A layer's worth of dead results. The system may take their pages back whenever it is short.
_idle: deque[mmap.mmap] = deque(maxlen=4)


def can_map(nbytes: int) -> bool:
    """Whether the system would grant this much more memory. None of it is touched."""
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True


def _retire(pages: mmap.mmap) -> None:
    if system.is_rationed():
        return
    with contextlib.suppress(OSError):
        pages.madvise(system.MADV_FREE)
        _idle.append(pages)


def _pages(nbytes: int) -> mmap.mmap:
    if system.is_rationed():
        _idle.clear()
    for pages in list(_idle):
        if len(pages) == nbytes:
            with contextlib.suppress(ValueError, IndexError):  # another thread was first
                _idle.remove(pages)
                return pages
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(system.MADV_HUGEPAGE)
    return pages


class _Lease:
    """The base of one result and of all its views. It dies with them, as the owner of any array's memory does."""

    def __init__(self, pages: mmap.mmap) -> None:
        self.__array_interface__ = np.frombuffer(pages, np.uint8).__array_interface__
        self.pages = pages
        weakref.finalize(self, _retire, pages).atexit = False


def is_large(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize >= LARGE_BYTES


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`."""
    if system.madvise and is_large(shape, dtype):
        with contextlib.suppress(OSError, OverflowError):  # NumPy says better that memory has run out
            nbytes = math.prod(shape) * dtype.itemsize
            return np.ndarray(shape, dtype, np.asarray(_Lease(_pages(nbytes + -nbytes % HUGE_PAGE))))
    return np.empty(shape, dtype)
