"""The system's own threads, whose stacks do not depend on `threading.stack_size`."""

from __future__ import annotations

import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_void_p
from typing import Any, TypeVar

T = TypeVar("T")

_Attributes = ctypes.c_int64 * 32  # room for any system's pthread_attr_t
_SMALL_STACK = 1 << 20  # below this, LLVM's recursion may not fit
_ROOMY_STACK = 8 << 20  # Linux's default

if sys.platform == "win32":

    def start(code: int, argument: int, stack_bytes: int) -> bool:
        system, reserve = ctypes.WinDLL("kernel32"), 0x10000
        system.CreateThread.restype = c_void_p
        handle = system.CreateThread(None, c_size_t(stack_bytes), c_void_p(code), c_void_p(argument), reserve, None)
        return bool(handle and system.CloseHandle(c_void_p(handle)))

else:
    _libc = ctypes.CDLL(None)
    _libc.pthread_self.restype = c_void_p

    def start(code: int, argument: int, stack_bytes: int) -> bool:
        """Run the C function on a thread unknown to the interpreter. False if the system refuses one."""
        attributes, thread = _Attributes(), c_void_p()
        _libc.pthread_attr_init(attributes)
        _libc.pthread_attr_setstacksize(attributes, c_size_t(stack_bytes))
        error = _libc.pthread_create(byref(thread), attributes, c_void_p(code), c_void_p(argument))
        _libc.pthread_attr_destroy(attributes)
        if not error:
            _libc.pthread_detach(thread)
        return not error


def _stack_bytes() -> int:
    """Of this thread. Windows gives each at least the executable's own size."""
    size = c_size_t(_ROOMY_STACK)
    if sys.platform == "darwin":
        _libc.pthread_get_stacksize_np.restype = c_size_t
        return _libc.pthread_get_stacksize_np(c_void_p(_libc.pthread_self()))
    if sys.platform == "linux" and threading.current_thread() is not threading.main_thread():
        attributes = _Attributes()
        if not _libc.pthread_getattr_np(c_void_p(_libc.pthread_self()), attributes):
            _libc.pthread_attr_getstacksize(attributes, byref(size))
            _libc.pthread_attr_destroy(attributes)
    return size.value


_jobs: dict[int, tuple[Callable[[], Any], Future[Any]]] = {}


@ctypes.CFUNCTYPE(None, c_void_p)
def _do_job(key: int) -> None:
    work, outcome = _jobs.pop(key)
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def on_roomy_stack(work: Callable[[], T]) -> T:
    """Do the work on this thread, or wait for another to do it if this one's stack is small."""
    if _stack_bytes() >= _SMALL_STACK:
        return work()
    context = contextvars.copy_context()
    outcome: Future[T] = Future()
    _jobs[id(outcome)] = lambda: context.run(work), outcome
    if not start(ctypes.cast(_do_job, c_void_p).value or 0, id(outcome), _ROOMY_STACK):
        del _jobs[id(outcome)]
        raise MemoryError("this thread's stack is too small to compile a kernel, and no other thread could start")
    return outcome.result()
