"""What tests of the public API need from inside zenjit: emulated tiers, and fences around a kernel's memory.

No other module of `tests.support` may know a private name, so only this one follows a change of design.
"""

import itertools
import mmap
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

import zenjit as zj
from tests.support import forbid, guarded
from zenjit import _call
from zenjit.dispatch.machine import isa, settings
from zenjit.dispatch.program import memory
from zenjit.dispatch.program.plans import Plan
from zenjit.dispatch.runtime import pool
from zenjit.kernels import runtime
from zenjit.kernels.simd import CACHE_LINE, TIERS, round_up


def publish_options():
    """For after a test that swapped the process's settings behind the id that @njit code reads."""
    settings.set_for_process({})


def tier(name):
    """The tier itself where this CPU has it, else its emulation."""
    return isa.available().get(name) or TIERS[name].emulated_on(isa.best())


ALL_TIERS = dict(isa.available())
if "avx512_fp16" not in ALL_TIERS:
    ALL_TIERS["emulated_avx512_fp16"] = tier("avx512_fp16")
SHAPED_TIERS = list(
    {t.vector_bytes: name for name, t in sorted(ALL_TIERS.items(), key=lambda i: not i[1].host)}.values()
)


_POISON = 0xFF  # NaN in every float type, so that a use of memory that was never written shows in the result
_turns = itertools.count()

# A program is copied to the start of an arena, and is far shorter than its room. Scratch follows that room.
_arena = guarded(np.zeros(runtime.FRAGMENT_BYTES + runtime.SCRATCH_BYTES, np.uint8))
forbid(_arena.ctypes.data + runtime.FRAGMENT_BYTES - mmap.PAGESIZE)


def _spans(arrays):
    """The stretches of memory that they lie in. Those that overlap share one."""
    bounds = []
    for low, high in sorted(np.lib.array_utils.byte_bounds(array) for array in arrays if array.size):
        if bounds and low < bounds[-1][1]:
            bounds[-1][1] = max(bounds[-1][1], high)
        else:
            bounds.append([low, high])
    interfaces = (
        {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3} for low, high in bounds
    )
    return [np.asarray(SimpleNamespace(__array_interface__=interface)) for interface in interfaces]


def _moved(array, copies, at):
    for span, copy in copies:
        if array.size and 0 <= (offset := array.ctypes.data - span.ctypes.data) < span.size:
            return np.ndarray(array.shape, array.dtype, copy, offset, array.strides)
    return np.ndarray(array.shape, array.dtype, guarded(np.zeros(0, np.uint8), at), 0, array.strides)


@contextmanager
def fenced(at):
    """Inputs, packs, results, and each temporary of a plan or a program, touch such a page at their "start" or "end".

    Scratch does at both. Only the calling thread's is fenced, so calls have one thread.
    """
    zj.cast(np.zeros(1, np.float32), "bfloat16")  # the first launch replaces `pool.launch`
    declare, launch = Plan.temporary, pool.launch

    def temporary(plan, shape, dtype):
        operand = declare(plan, shape, dtype)
        plan.workspace_bytes = 0  # so that its offset counts from the arena
        room = guarded(np.full(round_up(operand.nbytes, CACHE_LINE), _POISON, np.uint8), at)
        vars(plan).setdefault("fenced", []).append(room)
        return replace(operand, offset=room.ctypes.data - _arena.ctypes.data)

    def place(lifetimes):
        for buffer, lifetime in lifetimes.items():
            buffer.fenced = guarded(np.full(lifetime.nbytes, _POISON, np.uint8), at)
        return {buffer: buffer.fenced.ctypes.data - _arena.ctypes.data for buffer in lifetimes}, 0

    def launch_copies(state, program, arena, workspace, *arrays):
        copies = [(span, guarded(span, at)) for span in _spans(array for array in arrays if array is not None)]
        moved = [None if array is None else _moved(array, copies, at) for array in arrays]
        _arena[runtime.FRAGMENT_BYTES :] = _POISON
        stopped = launch(state, program, _arena, _arena, *moved)
        arena[: 8 * runtime.HEADER] = _arena[: 8 * runtime.HEADER]
        for span, copy in copies:
            if not np.array_equal(span, copy):
                span[...] = copy
        return stopped

    with (
        zj.options(threads=1, weight_cache_bytes=2**40 + next(_turns)),  # options of its own share no plans with others
        mock.patch.object(_call, "_plans", {}),
        mock.patch.object(Plan, "temporary", temporary),
        mock.patch.object(memory, "place", place),
        mock.patch.object(pool, "launch", launch_copies),
    ):
        yield
