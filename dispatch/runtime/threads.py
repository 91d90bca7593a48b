"""Work that needs a large stack, whatever `threading.stack_size` says."""

from __future__ import annotations

import contextvars
import ctypes
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_void_p
from typing import Any, TypeVar

from ..machine import system

T = TypeVar("T")

_SMALL_STACK = 1 << 20  # below this, LLVM's recursion may not fit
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
    if system.stack_bytes() >= _SMALL_STACK:
        return work()
    context = contextvars.copy_context()
    outcome: Future[T] = Future()
    _jobs[id(outcome)] = lambda: context.run(work), outcome
    if not system.start_thread(ctypes.cast(_do_job, c_void_p).value or 0, id(outcome), system.ROOMY_STACK):
        del _jobs[id(outcome)]
        raise MemoryError("this thread's stack is too small to compile a kernel, and no other thread could start")
    return outcome.result()
