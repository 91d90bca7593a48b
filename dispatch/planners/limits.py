"""This machine's limits, measured now, under the options in force. The clock drifts, so nothing is remembered."""

from __future__ import annotations

import time

import numpy as np

from ...kernels import legacy
from ...kernels import limits as kernels
from ..machine import isa, settings
from ..program.plans import Plan
from ..runtime import pool

_ROUNDS = 5  # the best counts: a limit is what the machine does when nothing disturbs it
_TURNS = 200_000  # of the register-only loop in a task, about half a millisecond


def _best_seconds(plan: Plan, *arrays: np.ndarray) -> float:
    plan.assemble()
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        pool.run(plan.program, plan.workspace_bytes, *arrays)
        times.append(time.perf_counter() - start)
    return min(times)


def peak_gflops(dtype: str = "float32") -> float:
    """Operations per nanosecond of the dot step that exact products of this type use, with all data in registers."""
    plan = Plan(settings.current(), [], None)
    kernel, operations = kernels.register_loop(plan.target, dtype), kernels.operations_per_turn(plan.target, dtype)
    tasks = 8 * plan.settings.threads
    plan.phase(legacy.Bound(kernel, turns=_TURNS), tasks, plan.settings.threads)
    return tasks * _TURNS * operations / _best_seconds(plan) / 1e9


def read_bandwidth() -> float:
    """GB/s of reading from memory, over eight times the last cache."""
    threads = settings.current().threads
    data = pool.aligned_empty(8 * max(isa.cache_bytes().values()))
    data[::4096] = 1  # untouched pages would all be the one page of zeros
    plan, tasks = Plan(settings.current(), [data], None), 8 * threads
    share = data.nbytes // tasks // 4096 * 4096
    plan.phase(legacy.Bound(kernels.read_loop(plan.target), data=plan.operands[0], share=share), tasks, threads)
    return tasks * share / _best_seconds(plan, data) / 1e9
