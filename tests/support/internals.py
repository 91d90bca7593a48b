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
from zenjit.dispatch.machine import isa
from zenjit.dispatch.program.plans import Plan
from zenjit.dispatch.runtime import pool
from zenjit.kernels import runtime
from zenjit.kernels.simd import CACHE_LINE, TIERS, round_up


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


def _bytes_spanned(array):
    if not array.size:
        return np.zeros(0, np.uint8)
    low, high = np.lib.array_utils.byte_bounds(array)
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@contextmanager
def fenced(at):
    """Inputs, packs, results and each temporary touch such a page at their "start" or "end", and scratch at both.

    Only the calling thread's scratch is fenced, so calls have one thread.
    """
    zj.cast(np.zeros(1, np.float32), "bfloat16")  # the first launch replaces `pool.launch`
    declare, launch = Plan.temporary, pool.launch

    def temporary(plan, shape, dtype):
        operand = declare(plan, shape, dtype)
        memory = guarded(np.full(round_up(operand.nbytes, CACHE_LINE), _POISON, np.uint8), at)
        vars(plan).setdefault("fenced", []).append(memory)
        return replace(operand, offset=memory.ctypes.data - _arena.ctypes.data)

    def launch_copies(state, program, arena, workspace, *arrays):
        spans, moved = {}, []
        for array in arrays:
            if array is not None:
                span = _bytes_spanned(array)
                _, copy = spans.setdefault((span.ctypes.data, span.size), (span, guarded(span, at)))
                offset = array.ctypes.data - span.ctypes.data if array.size else 0
                array = np.ndarray(array.shape, array.dtype, copy, offset, array.strides)
            moved.append(array)
        _arena[runtime.FRAGMENT_BYTES :] = _POISON
        stopped = launch(state, program, _arena, _arena, *moved)
        arena[: 8 * runtime.HEADER] = _arena[: 8 * runtime.HEADER]
        for span, copy in spans.values():
            if not np.array_equal(span, copy):
                span[...] = copy
        return stopped

    with (
        zj.options(threads=1, weight_cache_bytes=2**40 + next(_turns)),  # options of its own share no plans with others
        mock.patch.object(_call, "_plans", {}),
        mock.patch.object(Plan, "temporary", temporary),
        mock.patch.object(pool, "launch", launch_copies),
    ):
        yield
