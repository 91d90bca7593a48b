"""Memory for results. A large one reuses the pages of one that has died, since fresh pages must first be zeroed."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import weakref
from collections import deque
from functools import cache
from pathlib import Path

import numpy as np

if sys.platform != "win32":
    import resource

LARGE_BYTES = 1 << 25  # from here on, glibc's malloc maps fresh pages for each array
HUGE_PAGE = 1 << 21
MADV_FREE, MADV_HUGEPAGE = 8, 14  # Linux's; a Python built on old headers, as conda's is, lacks the names
# A layer's worth of dead results. The system may take their pages back whenever it is short.
_idle: deque[mmap.mmap] = deque(maxlen=4)


def can_map(nbytes: int) -> bool:
    """Whether the system would grant this much more memory. None of it is touched."""
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True


def is_rationed() -> bool:
    """Whether idle pages count against a limit, so that keeping them could fail anyone's next allocation."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return _never_overcommits() or any(limit != resource.RLIM_INFINITY for limit in limits)


@cache
def _never_overcommits() -> bool:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/vm/overcommit_memory").read_bytes().strip() == b"2"
    return False


def _retire(pages: mmap.mmap) -> None:
    if is_rationed():
        return
    with contextlib.suppress(OSError):
        pages.madvise(MADV_FREE)
        _idle.append(pages)


def _pages(nbytes: int) -> mmap.mmap:
    if is_rationed():
        _idle.clear()
    for pages in list(_idle):
        if len(pages) == nbytes:
            with contextlib.suppress(ValueError, IndexError):  # another thread was first
                _idle.remove(pages)
                return pages
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(MADV_HUGEPAGE)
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
    if sys.platform == "linux" and is_large(shape, dtype):
        with contextlib.suppress(OSError, OverflowError):  # NumPy says better that memory has run out
            nbytes = math.prod(shape) * dtype.itemsize
            return np.ndarray(shape, dtype, np.asarray(_Lease(_pages(nbytes + -nbytes % HUGE_PAGE))))
    return np.empty(shape, dtype)
