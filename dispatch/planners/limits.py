"""This machine's limits, measured now, under the options in force. The clock drifts, so nothing is remembered."""

from __future__ import annotations

import time

import numpy as np

from ...kernels import limits as kernels
from ...kernels.gemm.microkernels import Microkernel
from ...kernels.simd import Target, is_float
from ..machine import settings, system
from ..program.operands import Operand
from ..program.plans import Plan
from ..program.programs import Program
from ..runtime import pool
from .gemm import methods, packs

_ROUNDS = 5  # the best counts: a limit is what the machine does when nothing disturbs it
_TURNS = 200_000  # of the register-only loop in a task, about half a millisecond


def _best_seconds(plan: Plan, *arrays: np.ndarray) -> float:
    program = Program.of_one(plan)
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        program.run(*arrays)
        times.append(time.perf_counter() - start)
    return min(times)


def microkernel(target: Target, dtype: str) -> Microkernel:
    """That of a large, packed product of this type. Integers count as int8 unless they have four bits."""
    if is_float(dtype):
        a, sums = methods.Input(dtype), "float64" if dtype == "float64" else "float32"
    else:
        a, sums = methods.Input(dtype if dtype in ("int4", "uint4") else "int8", "exact"), "int32"
    geometry = packs.geometry(target, packs.format_for(target, a.dtype)[0], (1024, 1, 1024))
    weight, real = packs.Weight(Operand(0, "uint8", (), ()), geometry), "float64" if sums == "float64" else "float32"
    return methods.choose(methods.Problem(target, a, weight, sums, real, False)).main


def peak_gflops(dtype: str = "float32") -> float:
    """Operations per nanosecond of the dot step that exact products of this type use, with all data in registers."""
    plan = Plan(settings.current(), [], None)
    m, tasks = microkernel(plan.target, dtype), 8 * plan.settings.threads
    plan.phase(kernels.register_loop.bind(turns=_TURNS, m=m), tasks, plan.settings.threads)
    operations = 2 * kernels.SUMS * plan.target.lanes(m.real) * m.b.unit // m.steps  # in a turn
    return tasks * _TURNS * operations / _best_seconds(plan) / 1e9


def read_bandwidth() -> float:
    """GB/s of reading from memory, over eight times the last cache."""
    threads = settings.current().threads
    data = pool.aligned_empty(8 * max(system.cache_bytes().values()))
    data[::4096] = 1  # untouched pages would all be the one page of zeros
    plan, tasks = Plan(settings.current(), [data], None), 8 * threads
    share = data.nbytes // tasks // 4096 * 4096
    plan.phase(kernels.read_loop.bind(data=plan.operands[0], share=share), tasks, threads)
    return tasks * share / _best_seconds(plan, data) / 1e9
