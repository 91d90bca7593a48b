"""Making one phase of several. The tasks are the same, and so are the bits."""

from __future__ import annotations

from collections.abc import Sequence

from ...kernels import joins
from ..program.plans import Phase, Stream


def by_rows(first: Phase, second: Phase) -> Phase:
    """Both take rows whole, and each row of the second needs only that row of the first."""
    assert first.rows and second.rows and first.rows.total == second.rows.total
    task = joins.in_order.bind(first=first.rows.task(second.rows.height), second=second.task)
    return Phase(task, second.tasks, min(max(first.threads, second.threads), second.expected), second.expected)


def side_by_side(phases: Sequence[Phase]) -> Phase:
    """They are independent, and their numbers of tasks are known."""
    if len(phases) == 1:
        return phases[0]
    counts, first = [phase.expected for phase in phases], phases[0]
    tasks = len(phases) * max(counts)
    task = joins.side_by_side.bind(
        tasks=[phase.task for phase in phases], counts=counts, phases=len(phases), slices=max(counts)
    )
    stream = first.stream and Stream(first.stream.weight, first.stream.task_bytes * first.expected // tasks)
    return Phase(task, tasks, max(phase.threads for phase in phases), tasks, stream)
