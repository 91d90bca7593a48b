"""The thread pool and each thread's memory. The protocol between threads is in `kernels/runtime.py`."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels import runtime
from ..kernels.simd import CACHE_LINE, TIERS, Kernel
from . import code_cache, results
from .code_cache import immortal
from .settings import MAX_THREADS

WORKSPACE_BYTES = 1 << 22  # kept by each calling thread; a call that needs more allocates its own
_HUGE_PAGE = 1 << 21


def aligned_empty(nbytes: int, alignment: int = CACHE_LINE) -> np.ndarray:
    """Uninitialized bytes. NumPy asks for huge pages from 4 MiB on."""
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


def large_workspace(nbytes: int) -> np.ndarray:
    """For a call that needs more than `WORKSPACE_BYTES`. The largest come on whole pages, which are used again."""
    request = (nbytes,), np.dtype(np.uint8)
    return results.empty(*request) if results.is_large(*request) else aligned_empty(nbytes)


class _Memory(threading.local):
    def __init__(self) -> None:
        # On huge pages a block in scratch spreads evenly over the sets of L2.
        arena_bytes = runtime.PROGRAM_BYTES + runtime.SCRATCH_BYTES
        arena = aligned_empty(arena_bytes + WORKSPACE_BYTES, _HUGE_PAGE)
        self.buffers = arena, arena[arena_bytes:]


memory = _Memory()


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _new_state() -> np.ndarray:
    words = aligned_empty(8 * (runtime.SEATS + runtime.SEAT * MAX_THREADS), 128).view(np.int64)
    words[:] = 0
    words[runtime.NDARRAY], words[runtime.NONE] = id(np.ndarray), id(None)
    api = ctypes.pythonapi
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    for word, function in {
        runtime.NEW_BYTES: api.PyBytes_FromStringAndSize,
        runtime.NEW_INT: api.PyLong_FromLong,
        runtime.RELEASE_GIL: api.PyEval_SaveThread,
        runtime.TAKE_GIL: api.PyEval_RestoreThread,
        runtime.SLEEP: api.PyThread_acquire_lock,
        runtime.WAKE: api.PyThread_release_lock,
        runtime.YIELD: give_way,
    }.items():
        words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return immortal(words)


state = _new_state()
_hiring = threading.Lock()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _builtin(kernel: Kernel) -> Callable[..., Any]:
    fastcall = 0x80
    definition = immortal(_MethodDefinition(b"zenjit_kernel", code_cache.address(kernel), fastcall, None))
    new = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return new(ctypes.addressof(definition), None, None)


def signature(*arguments: Any) -> Any:
    """See `runtime.signature`. Like `launch`, it replaces itself with the native function when first called."""
    globals()["signature"] = native = _builtin(runtime.signature(TIERS["generic"]))
    return native(*arguments)


def meeting(*arguments: Any) -> Any:
    globals()["meeting"] = native = _builtin(runtime.meeting(TIERS["generic"]))
    return native(*arguments)


def launch(*arguments: Any) -> Any:
    globals()["launch"] = native = _builtin(runtime.launch(TIERS["generic"]))
    return native(*arguments)


def hire(threads: int) -> None:
    """Start workers until a call can have this many threads. If the system refuses one, calls do with fewer."""
    if state[runtime.WORKERS] + 1 >= threads:
        return
    code = code_cache.address(runtime.worker(TIERS["generic"]))
    with _hiring:
        for me in range(int(state[runtime.WORKERS]) + 1, threads):
            lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
            _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
            state[runtime.SEATS + runtime.SEAT * me + runtime.LOCK] = lock
            scratch = immortal(aligned_empty(runtime.SCRATCH_BYTES, _HUGE_PAGE))
            closure = immortal(np.array([code, state.ctypes.data, me, scratch.ctypes.data], np.int64))
            # A bare thread, unknown to the interpreter: it never takes the GIL and never delays an exit.
            start = _python("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
            state[runtime.WORKERS] = me  # first, so that an interrupt cannot seat two threads together
            if start(code, closure.ctypes.data) == -1:
                state[runtime.WORKERS] = me - 1
                return


def _forget_workers() -> None:
    global _hiring
    state[runtime.WORKERS :] = 0
    _hiring = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
