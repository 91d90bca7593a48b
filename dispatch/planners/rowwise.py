"""Sharing out rows among tasks, for kernels that take each row whole."""

from __future__ import annotations

from typing import Any

from ...kernels.grids import Batches
from ...kernels.lang import Bound, Kernel
from ...kernels.simd import ceil_div
from ..program.plans import Plan

_TASK_NANOSECONDS = 4000  # long enough to hide the cost of taking a task
_TASKS_PER_THREAD = 16  # enough for the others to make up for a slow thread


def each_row(plan: Plan, kernel: Kernel, rows: int, nanoseconds: float, **arguments: Any) -> Bound:
    """Add a phase of a task whose `rows` are `Batches`. `nanoseconds` is the cost of one row."""
    threads = plan.threads_for(rows * nanoseconds)
    each = max(1, min(_TASKS_PER_THREAD, int(rows * nanoseconds / (threads * _TASK_NANOSECONDS))))
    batches = Batches(rows, max(1, ceil_div(rows, threads * each if threads > 1 else 1)))
    task = kernel.bind(rows=batches, **arguments)
    plan.phase(task, batches.tasks, threads)
    return task
