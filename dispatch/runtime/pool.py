"""The thread pool and each thread's memory. The protocol between threads is in `kernels/runtime.py`."""

from __future__ import annotations

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...kernels import runtime
from ...kernels.lang import Kernel
from ...kernels.simd import CACHE_LINE, TIERS
from ..machine import system
from ..machine.settings import MAX_THREADS
from . import code_cache, interrupts, results
from .code_cache import immortal

WORKSPACE_BYTES = 1 << 22  # comes with each arena; a call that needs more allocates its own
_STACK_BYTES = 1 << 19  # of a worker: kernels need little, but libraries' thread-local data and signals also go there
_HEADROOM = 8  # workers take at most one part in this many of the memory that the process may still map


class Stop(NamedTuple):
    """A fault that a kernel reported."""

    step: int
    code: int
    value: int


def _aligned(raw: np.ndarray, nbytes: int, alignment: int) -> np.ndarray:
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


def aligned_empty(nbytes: int, alignment: int = CACHE_LINE) -> np.ndarray:
    """Uninitialized bytes. NumPy asks for huge pages from 4 MiB on."""
    return _aligned(np.empty(nbytes + alignment, np.uint8), nbytes, alignment)


def new_arena() -> tuple[np.ndarray, np.ndarray]:
    """The `arena` and `workspace` of `launch`. On huge pages a block in scratch spreads evenly over the sets of L2."""
    arena_bytes = runtime.FRAGMENT_BYTES + runtime.SCRATCH_BYTES
    arena = aligned_empty(arena_bytes + WORKSPACE_BYTES, results.HUGE_PAGE)
    return arena, arena[arena_bytes:]


# A call borrows one and gives it back, so a thread between calls holds none. The latest is the warmest.
arenas: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=4 + (os.cpu_count() or 1))


def run(program: np.ndarray, workspace_bytes: int, *arrays: np.ndarray | None, workspace: Any = None) -> Stop | None:
    """`launch`, with the memory that the program needs."""
    try:
        arena, own = borrowed = arenas.pop()
    except IndexError:
        arena, own = borrowed = new_arena()
    if workspace is None:
        workspace = large_workspace(workspace_bytes) if workspace_bytes > WORKSPACE_BYTES else own
    stopped = launch(state, program, arena, workspace, *arrays)
    stop = stop_in(arena, stopped) if stopped else None
    arenas.append(borrowed)
    return stop


def large_workspace(nbytes: int) -> np.ndarray:
    return _aligned(results.empty((nbytes + CACHE_LINE,), np.dtype(np.uint8)), nbytes, CACHE_LINE)


def stop_in(arena: np.ndarray, stopped: int) -> Stop:
    """What a launch that returned `stopped` left in its arena."""
    header = arena[: 8 * runtime.HEADER].view(np.int64)
    return Stop(stopped - 1, int(header[runtime.FAULT]), int(header[runtime.VALUE]))


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _new_state() -> np.ndarray:
    words = aligned_empty(8 * (runtime.SEATS + runtime.SEAT * MAX_THREADS), 128).view(np.int64)
    words[:] = 0
    words[runtime.NDARRAY], words[runtime.NONE] = id(np.ndarray), id(None)
    api = ctypes.pythonapi
    for word, function in {
        runtime.NEW_BYTES: api.PyBytes_FromStringAndSize,
        runtime.NEW_INT: api.PyLong_FromLong,
        runtime.RELEASE_GIL: api.PyEval_SaveThread,
        runtime.TAKE_GIL: api.PyEval_RestoreThread,
        runtime.SLEEP: api.PyThread_acquire_lock,
        runtime.WAKE: api.PyThread_release_lock,
        runtime.YIELD: system.give_way,
    }.items():
        words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return immortal(words)


state = _new_state()
_hiring = threading.Lock()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _builtin(kernel: Kernel) -> Callable[..., Any]:
    fastcall = 0x80
    definition = immortal(
        _MethodDefinition(b"zenjit_kernel", code_cache.address(kernel.bind().variant, TIERS["generic"]), fastcall, None)
    )
    new = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return new(ctypes.addressof(definition), None, None)


def signature(*arguments: Any) -> Any:
    """See `runtime.signature`. Like `launch`, it replaces itself with the native function when first called."""
    globals()["signature"] = native = _builtin(runtime.signature)
    return native(*arguments)


def meeting(*arguments: Any) -> Any:
    globals()["meeting"] = native = _builtin(runtime.meeting)
    return native(*arguments)


def launch(*arguments: Any) -> Any:
    globals()["launch"] = native = _builtin(runtime.launch)
    return native(*arguments)


def _affordable(team: int) -> int:
    """The largest team up to this size that leaves the process most of its memory, as under `ulimit -v`."""
    while team > state[runtime.WORKERS] + 1 and not results.can_map(
        _HEADROOM * (team - 1) * (runtime.SCRATCH_BYTES + _STACK_BYTES)
    ):
        team //= 2
    return team


def hire(team: int) -> None:
    """Start workers until a call can have this many threads. If the system is short, calls do with fewer."""
    if state[runtime.WORKERS] + 1 >= team:
        return
    code = code_cache.address(runtime.worker.bind(pool=0, me=0, scratch=0).variant, TIERS["generic"])
    with _hiring:
        seats = range(int(state[runtime.WORKERS]) + 1, _affordable(team))
        if not seats:
            return
        scratches = aligned_empty(len(seats) * runtime.SCRATCH_BYTES, results.HUGE_PAGE).reshape(len(seats), -1)
        with system.unbound():  # a new thread inherits the affinity of this one
            for me, scratch in zip(seats, scratches, strict=True):
                if not _start_worker(code, me, scratch):
                    return


def _start_worker(code: int, me: int, scratch: np.ndarray) -> bool:
    """A bare thread: it never takes the GIL and never delays an exit."""
    lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    state[runtime.SEATS + runtime.SEAT * me + runtime.LOCK] = lock
    bound = runtime.worker.bind(pool=state.ctypes.data, me=me, scratch=scratch.ctypes.data)
    closure = np.array([code, *bound.words], np.int64)
    with interrupts.deferred():
        if not system.start_thread(code, closure.ctypes.data, _STACK_BYTES):
            _python("PyThread_free_lock", None, ctypes.c_void_p)(lock)
            return False
        immortal((closure, scratch))
        state[runtime.WORKERS] = me
    return True


def _forget_workers() -> None:
    global _hiring
    state[runtime.WORKERS :] = 0
    _hiring = threading.Lock()


system.at_fork(after_in_child=_forget_workers)
