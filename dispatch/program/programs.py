"""A `Program` is the only thing that runs: one operator or many, in one launch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...kernels import runtime
from ...kernels.lang import width_of
from ..runtime import code_cache, pool
from ..runtime.compilers import crew
from . import memory
from .fragments import FIRST_SLOT
from .memory import Lifetime
from .plans import Plan

_ARENA, _WORKSPACE, _FIRST_ARRAY = 2, 3, 4  # among the arguments of `runtime.launch`


@dataclass(eq=False)
class Buffer:
    """Memory that steps share: an argument of the program, a constant, or else a temporary."""

    nbytes: int = 0
    argument: int | None = None
    array: np.ndarray | None = None


class Step(NamedTuple):
    plan: Plan
    places: Sequence[tuple[Buffer, int] | None]  # the buffer and offset of each of its arrays, and then of its results
    origin: Any = None  # what it was made from; its errors carry it


def _compile(plans: Collection[Plan]) -> None:
    """Fetch the plans' kernels together. Those that hold inner loops take longest."""
    slow = {plan.main.variant.kernel for plan in plans if plan.main}
    kernels = [(variant, plan.target) for plan in plans for variant in plan.kernels()]
    kernels.sort(key=lambda kernel: kernel[0].kernel not in slow)
    code_cache.compile_together(kernels, max((plan.settings.threads for plan in plans), default=1))


class Program:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.threads = max((step.plan.threads for step in steps), default=1)
        if len(steps) > 1 or crew.processes:  # one operator's kernels are done before another process could start
            _compile(dict.fromkeys(step.plan for step in steps))
        rooms = [self._rooms(step.plan) for step in steps]
        lifetimes: dict[Any, Lifetime] = {}
        for n, step in enumerate(steps):
            for buffer in (*rooms[n], *(place[0] for place in step.places if place)):
                if buffer.argument is None and buffer.array is None and buffer.nbytes:
                    lifetimes[buffer] = Lifetime(
                        lifetimes[buffer].first if buffer in lifetimes else n, n, buffer.nbytes
                    )
        self._offsets, self.workspace_bytes = memory.place(lifetimes)
        self.unshared_bytes = sum(lifetime.nbytes for lifetime in lifetimes.values())
        bases: list[int] = []
        streams: list[int] = []
        starts = []
        for step, (fragment, workspace) in zip(steps, rooms, strict=True):
            starts.append((step.plan.fragment.ctypes.data, 8 * len(bases), 8 * len(streams)))
            bases += self._base(fragment, 0) if fragment.nbytes else (_ARENA, 0)
            for place in ((workspace, 0), *step.places):
                bases += self._base(*place) if place else (0, 0)
            streams += self._streams(step, workspace)
        self._lists = np.array(bases + streams + [0] * width_of(runtime.PlacedStream), np.int64)
        first, second = self._lists.ctypes.data, self._lists.ctypes.data + 8 * len(bases)
        words = (word for fragment, base, stream in starts for word in (fragment, first + base, second + stream))
        self.table = np.array([len(steps), *words], np.int64)
        pool.hire(self.threads)

    @classmethod
    def of_one(cls, plan: Plan) -> Program:
        """An eager call's: its arguments are the plan's arrays and results."""
        return cls([Step(plan, [(Buffer(argument=i), 0) for i in range(len(plan.operands) + len(plan.results))])])

    @staticmethod
    def _rooms(plan: Plan) -> tuple[Buffer, Buffer]:
        """For a fragment that is too long for the arena, and for the plan's own temporaries."""
        nbytes = 8 * int(plan.fragment[runtime.WORDS])
        return Buffer(nbytes if nbytes > runtime.FRAGMENT_BYTES else 0), Buffer(plan.workspace_bytes)

    def _base(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        if buffer.argument is not None:
            return _FIRST_ARRAY + buffer.argument, offset
        if buffer.array is not None:
            return 0, buffer.array.ctypes.data + offset
        return _WORKSPACE, self._offsets.get(buffer, 0) + offset

    def _streams(self, step: Step, workspace: Buffer) -> Iterator[int]:
        """The words of a `runtime.PlacedStream` for each phase that has one."""
        for phase in step.plan.phases:
            if phase.stream:
                weight, task_bytes = phase.stream
                place = step.places[weight.slot - FIRST_SLOT] if weight.slot >= FIRST_SLOT else (workspace, 0)
                assert place
                yield from (*self._base(place[0], place[1] + weight.offset), task_bytes, phase.expected, phase.threads)

    def run(self, *arrays: np.ndarray | None) -> None:
        if stop := pool.run(self.table, self.workspace_bytes, *arrays):
            raise self.error(stop)

    def error(self, stop: pool.Stop) -> Exception:
        step = self.steps[stop.step]
        error = step.plan.errors[stop.code - 1](stop.value)
        if step.origin:
            error.origin = step.origin  # type: ignore[attr-defined]
        return error

    def offset_of(self, buffer: Buffer) -> int:
        """Of a temporary, in the workspace."""
        return self._offsets[buffer]

    def part(self, start: int, end: int) -> np.ndarray:
        """The table of these steps alone."""
        words = width_of(runtime.Step)
        return np.array([end - start, *self.table[1 + start * words : 1 + end * words]], np.int64)

    def run_part(self, start: int, table: np.ndarray, workspace: np.ndarray, *arrays: np.ndarray | None) -> None:
        """The parts of a run share a `pool.large_workspace`."""
        if stop := pool.run(table, 0, *arrays, workspace=workspace):
            raise self.error(stop._replace(step=start + stop.step))

    def run_step(self, n: int, workspace: np.ndarray, *arrays: np.ndarray | None) -> None:
        """One step alone, to time it."""
        self.run_part(n, self.part(n, n + 1), workspace, *arrays)
