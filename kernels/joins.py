"""Tasks that make one phase of several, so that the threads meet once."""

from __future__ import annotations

from .lang import Bytes, List, Table, Task, kernel


@kernel(Task)
def in_order(index: int, scratch: Bytes, /, first: Task, second: Task) -> None:
    """The second reads only what the first has written under the same index, while that is still in the cache."""
    first(index, scratch)
    second(index, scratch)


@kernel(Task)
def side_by_side(index: int, scratch: Bytes, /, tasks: List[Task], counts: Table, phases: int, slices: int) -> None:
    """Each of the independent phases is cut into `slices`, so that a run of indices has a like share of them all."""
    part, phase = index // phases, index % phases
    for own in range(part * counts[phase] // slices, (part + 1) * counts[phase] // slices):
        tasks[phase](own, scratch)
