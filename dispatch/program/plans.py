"""A plan is everything about a call that follows from shapes, types and options: its kernels, tasks and memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...kernels import runtime, simd
from ...kernels.lang import Bound, Variant
from ...kernels.simd import ceil_div, round_up
from ...kernels.simd.lazy import lazy
from ..machine.settings import Settings
from ..machine.tuning import tuning
from .fragments import FIRST_SLOT, FRAGMENT_SLOT, WORKSPACE_SLOT, assemble
from .operands import Operand, c_strides, is_addressable, name_of

NANOSECONDS_PER_THREAD = 2000  # less work than this does not repay a fork and join of about 1 us


class Stream(NamedTuple):
    """A weight that a phase's tasks read from memory, each the next `task_bytes` of it."""

    weight: Operand
    task_bytes: int


class Rowwise(NamedTuple):
    """How a phase's tasks share out rows that they take whole."""

    total: int
    height: int  # rows to a task
    task: Callable[[int], Bound]  # for another height
    source: Operand | None = None  # if its rows are all that the tasks read of earlier results


class Phase(NamedTuple):
    task: Bound  # called with (index, scratch)
    tasks: int | Operand  # or an int64 that an earlier phase computes
    threads: int
    expected: int  # the number of tasks, or an estimate of it
    stream: Stream | None = None
    rows: Rowwise | None = None

    @property
    def record(self) -> runtime.Phase:
        count: Any = [self.tasks] if isinstance(self.tasks, int) else self.tasks
        return runtime.Phase(self.task, count, self.threads, self.stream is not None)


class Plan:
    """A planning function fills one in. It may raise, but runs nothing and sees no data."""

    # What an eager call needs; see `make_ready` in `zenjit/_call.py`.
    program: Any
    table: np.ndarray
    empty: Callable[..., np.ndarray]
    in_place_bits: int
    simple: bool

    def __init__(self, settings: Settings, arrays: Sequence[Any], out: Any) -> None:
        """The arrays, and `out`, are NumPy's, or operands, or None."""
        self.settings, self.target = settings, settings.isa
        self.tuning = tuning()
        self.operands = [None if a is None else _operand(FIRST_SLOT + i, a) for i, a in enumerate(arrays)]
        self.out = None if out is None else _operand(FIRST_SLOT + len(arrays), out)
        self.writes_out = isinstance(out, Operand) or (out is not None and is_addressable(out))  # else a copy does
        self.in_place: set[int] = set()  # the arrays that `out` may be, element for element
        self.results: list[tuple[tuple[int, ...], np.dtype]] = []
        self.phases: list[Phase] = []
        self.workspace_bytes = 0
        self.prepared: dict[Any, Operand] = {}  # forms of its arrays that several products may want
        self.errors: list[Callable[[int], Exception]] = []  # see `fault`
        self.wrap: Callable[[np.ndarray, Sequence[Any]], Any] | None = (
            None  # makes the return value of result and arrays
        )
        # For `explain` and the profiler.
        self.op, self.name, self.why = "", "", "there is nothing to compute"
        self.tile: tuple[int, ...] = ()
        self.main: Bound | None = None  # the kernel that holds the inner loop
        self.flops = 0
        self.count_flops: Callable[[Sequence[Any]], int] | None = None  # where the arrays' values decide the work
        self.dims: dict[str, int] = {}
        self.shown: list[tuple[tuple[int, ...], str]] = [(o.shape, o.dtype) for o in self.operands if o]

    def result(self, shape: Sequence[int], dtype: str, contiguous_from: int = -1) -> Operand:
        """Declare a result, contiguous from this axis on. The first is `out`, if the caller gave one."""
        shape, out = tuple(shape), None if self.results else self.out
        fresh = Operand(FIRST_SLOT + len(self.operands) + len(self.results), dtype, shape, ())
        self.results.append((shape, np.dtype(dtype)))
        if out:
            if out.shape != shape:
                raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
            if out.dtype != dtype:
                raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
            if not out.writeable:
                raise ValueError("out is read-only; it must be writable")
            self.writes_out = self.writes_out and out.is_contiguous(contiguous_from) and out.has_distinct_elements()
            if self.writes_out:
                return out
        return replace(fresh, strides=c_strides(shape, np.dtype(dtype).itemsize))

    def allow_in_place(self, *operands: Operand | None) -> None:
        """Promise that each element of these is read only before the same element of the result is written."""
        self.in_place |= {operand.slot - FIRST_SLOT for operand in operands if operand}

    def temporary(self, shape: Sequence[int], dtype: str) -> Operand:
        """An uninitialized array that lasts for the call, aligned to a cache line."""
        made = Operand(
            WORKSPACE_SLOT, dtype, tuple(shape), c_strides(shape, simd.itemsize(dtype)), self.workspace_bytes
        )
        self.workspace_bytes += round_up(made.nbytes, simd.CACHE_LINE)
        return made

    @contextmanager
    def part(self, op: str, operands: Sequence[Operand | None], out: Operand) -> Iterator[Plan]:
        """The plan of one operator among several, on this one's operands and memory. The caller takes its phases."""
        part = Plan(self.settings, operands, out)
        part.op, part.operands, part.out, part.workspace_bytes = op, list(operands), out, self.workspace_bytes
        part.errors, part.prepared = self.errors, self.prepared
        yield part
        assert part.writes_out
        self.workspace_bytes = part.workspace_bytes

    def phase_by_rows(self, rows: Rowwise, threads: int) -> Bound:
        task, tasks = rows.task(rows.height), ceil_div(rows.total, rows.height)
        if tasks:
            self.phases.append(Phase(task, tasks, min(threads, tasks), tasks, rows=rows))
        return task

    def threads_for(self, nanoseconds: float) -> int:
        """How many threads work of this length on one core should get."""
        return max(1, min(self.settings.threads, math.floor(nanoseconds / NANOSECONDS_PER_THREAD)))

    def phase(
        self, task: Bound, tasks: int | Operand, threads: int, expected: int = 0, stream: Stream | None = None
    ) -> None:
        """Run the task for each index below `tasks`, after all earlier phases. Threads start on even runs of them.

        Threads that wait, in this operator or the one before, fetch the start of their part of the `stream`.
        """
        if tasks:
            threads, expected = (min(threads, tasks), tasks) if isinstance(tasks, int) else (threads, expected)
            self.phases.append(Phase(task, tasks, threads, expected, stream if threads > 1 else None))

    def describe(self, main: Bound, why: str, tile: tuple[int, ...] = (), name: str = "") -> None:
        self.main, self.why, self.tile, self.name = main, why, tile, name or main.variant.name

    @property
    def threads(self) -> int:
        return max((phase.threads for phase in self.phases), default=1)

    @property
    def tasks(self) -> int:
        """Of the phase that runs the main kernel; an estimate if the data decide."""
        counts = [phase.expected for phase in self.phases if self.main and self.main.variant in _kernels(phase.task)]
        return counts[-1] if counts else 0

    def kernels(self) -> list[Variant]:
        """Every kernel that the call runs, the main one first."""
        return list(dict.fromkeys(_kernels([self.main, self.phases])))

    def fault(self, error: Callable[[int], Exception]) -> runtime.Fault:
        """For a kernel to stop the call. `error` makes what is then raised from the value that the kernel reports."""
        self.errors.append(error)
        return runtime.Fault(Operand(FRAGMENT_SLOT, "int64", (), ()), len(self.errors))

    @lazy
    def fragment(self) -> np.ndarray:
        """The phases as words, with their kernels' code fetched."""
        return assemble([phase.record for phase in self.phases], self.target)


def _kernels(item: Any) -> Iterator[Variant]:
    if isinstance(item, Bound):
        yield item.variant
    for part in item.words if isinstance(item, Bound) else item if isinstance(item, list | tuple) else ():
        yield from _kernels(part)


def _operand(slot: int, array: np.ndarray | Operand) -> Operand:
    if isinstance(array, Operand):
        return Operand(slot, array.dtype, array.shape, array.strides, 0, array.writeable)
    return Operand(slot, name_of(array.dtype), array.shape, array.strides, 0, array.flags.writeable)
