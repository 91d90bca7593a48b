"""The C functions and the objects of this process that a call from `@njit` code uses."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from ..dispatch.machine import settings, system
from ..dispatch.runtime import code_cache, results, tracing
from ..dispatch.runtime.code_cache import immortal
from ..kernels import njit_calls, njit_memory
from ..kernels.simd import TIERS

_api = ctypes.pythonapi
_idle = immortal(np.zeros(njit_memory.IDLE_BLOCKS, np.int64))


def address_of(function: Any) -> int:
    return ctypes.cast(immortal(function), ctypes.c_void_p).value or 0


def interpreter(ask: int) -> njit_calls.Interpreter:
    return njit_calls.Interpreter(
        ask=ask,
        thread_id=address_of(_api.PyThread_get_thread_ident),
        thread_state=address_of(_api.PyGILState_GetThisThreadState),
        take_gil=address_of(_api.PyGILState_Ensure),
        release_gil=address_of(_api.PyGILState_Release),
        read_variable=address_of(_api.PyContextVar_Get),
        read_integer=address_of(_api.PyLong_AsVoidPtr),
        release_object=address_of(_api.Py_DecRef),
        scope_variable=id(immortal(settings.scope_id)),
        options=immortal(settings.published).buffer_info()[0],
        listeners=id(immortal(tracing.listeners)) + object.__basicsize__,  # where a list has its length
    )


def heap() -> njit_memory.Heap:
    made = njit_memory.Heap(
        allocate=address_of(_api.PyMem_RawMalloc),
        free=address_of(_api.PyMem_RawFree),
        advise=address_of(system.madvise) if system.madvise else 0,
        huge_pages=system.MADV_HUGEPAGE,
        may_take_back=system.MADV_FREE,
        retire=0,
        large_bytes=results.LARGE_BYTES if system.madvise and not system.is_rationed() else sys.maxsize,
        idle=_idle.ctypes.data,
    )
    variant = njit_memory.retire.bind(block=njit_memory.Block(0, 0, made)).variant
    return made.replace(retire=code_cache.address(variant, TIERS["generic"]))
