"""Short jobs of every size of team from two callers, with pauses in which the workers fall asleep.

    python -m tests.dispatch.joins SECONDS THREADS

It fails if a task runs twice, never, or after its phase has ended.
"""

import faulthandler
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from zenjit.dispatch.machine import settings
from zenjit.dispatch.program.plans import Plan, Stream
from zenjit.dispatch.program.programs import Program
from zenjit.dispatch.runtime import pool
from zenjit.kernels import runtime, simd
from zenjit.kernels.lang import Bytes, Table, Task, kernel

PHASES, TASKS = 40, 200


@kernel(Task)
def count(index: int, scratch: Bytes, /, counts: Table, earlier: Table, before: int, slow: int) -> None:
    """Adds 1 if all of the phase before has run once."""
    for _ in range(3000 if index == slow else 0):
        simd.pause()
    wrong = 0
    for i in range(before):
        wrong += int(earlier[i] != 1)
    simd.atomic_add(counts + index, 1 + wrong)


def call_for(seconds, threads, seed):
    rng, end, rounds = np.random.default_rng(seed), time.monotonic() + seconds, 0
    counts = np.zeros((PHASES, TASKS), np.int64)
    while not rounds or time.monotonic() < end:
        plan, sizes = Plan(settings.current(), [counts], None), rng.integers(1, rng.choice([9, TASKS]), PHASES).tolist()
        rows = [plan.operands[0].sliced(0, n, n + 1) for n in range(PHASES)]
        for n, size in enumerate(sizes):
            slow = int(rng.integers(4 * size))
            task = count.bind(counts=rows[n], earlier=rows[n - 1], before=sizes[n - 1] if n else 0, slow=slow)
            plan.phase(task, size, int(rng.integers(1, threads + 1)), stream=Stream(rows[n], 1 << n) if n % 3 else None)
        program = Program.of_one(plan)
        for _ in range(10):
            counts[:] = 0
            program.run(counts)
            assert (counts == (np.arange(TASKS) < np.c_[sizes])).all()
        time.sleep(rng.choice([0, 0, 0.001, 0.02]))
        rounds += 10 * PHASES
    return rounds


if __name__ == "__main__":
    duration, team = float(sys.argv[1]), int(sys.argv[2])
    faulthandler.dump_traceback_later(duration + 100, exit=True)
    pool.hire(team)
    phases = call_for(duration / 2, team, 0)
    with ThreadPoolExecutor(2) as callers:
        phases += sum(callers.map(call_for, [duration / 2] * 2, [team] * 2, [1, 2]))
    print(f"{phases} phases on {pool.state[runtime.WORKERS] + 1} threads")
