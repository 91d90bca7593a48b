"""Sharing out rows among tasks, for kernels that take each row whole."""

from __future__ import annotations

from typing import Any

from ...kernels.grids import Batches
from ...kernels.lang import Bound, Kernel
from ...kernels.simd import ceil_div, round_up
from ..program.plans import Plan, Rowwise

_TASK_NANOSECONDS = 4000  # long enough to hide the cost of taking a task
_TASKS_PER_THREAD = 16  # enough for the others to make up for a slow thread


def each_row(plan: Plan, kernel: Kernel, rows: int, nanoseconds: float, unit: int = 1, /, **arguments: Any) -> Bound:
    """Add a phase of a task whose `rows` are `Batches`. One row costs `nanoseconds`; a task has whole `unit`s."""
    threads = plan.threads_for(rows * nanoseconds)
    each = max(1, min(_TASKS_PER_THREAD, int(rows * nanoseconds / (threads * _TASK_NANOSECONDS))))
    height = round_up(max(1, ceil_div(rows, threads * each if threads > 1 else 1)), unit)
    return plan.phase_by_rows(Rowwise(rows, height, lambda n: kernel.bind(rows=Batches(rows, n), **arguments)), threads)
