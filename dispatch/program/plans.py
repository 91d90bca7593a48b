"""A plan is everything about a call that follows from shapes, types and options: its kernels, tasks and memory."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...kernels import runtime, simd
from ...kernels.lang import Bound, Late, Variant, words_of
from ...kernels.simd import Target, round_up
from ..machine.settings import Settings
from ..machine.tuning import tuning
from ..runtime import code_cache, pool, results
from .operands import Operand, c_strides, is_addressable, name_of

# The arguments of `runtime.launch`. Results come after the operands.
_PROGRAM_SLOT, _WORKSPACE_SLOT, _FIRST_SLOT = 2, 3, 4

_SEQUENCES = (list, tuple)
_NANOSECONDS_PER_THREAD = 2000  # less work than this does not repay a fork and join of about 1 us


@dataclass(frozen=True)
class Length(Late):
    """Bound to a kernel's parameter, it becomes the length that an axis of one of the call's arrays has in each run."""

    slot: int
    axis: int


class Phase(NamedTuple):
    task: Bound  # called with (index, scratch)
    tasks: int | Operand  # or an int64 that an earlier phase computes
    threads: int
    expected: int  # the number of tasks, or an estimate of it

    @property
    def record(self) -> runtime.Phase:
        count: Any = [self.tasks] if isinstance(self.tasks, int) else self.tasks
        return runtime.Phase(self.task, count, self.threads)


class Plan:
    """A planning function fills one in. It may raise, but runs nothing and sees no data."""

    def __init__(self, settings: Settings, arrays: Sequence[np.ndarray | None], out: np.ndarray | None) -> None:
        self.settings, self.target = settings, settings.isa
        self.tuning = tuning()
        self.operands = [None if a is None else _operand(_FIRST_SLOT + i, a) for i, a in enumerate(arrays)]
        self.out = None if out is None else _operand(_FIRST_SLOT + len(arrays), out)
        self.writes_out = out is not None and is_addressable(out)  # else the result is copied into it
        self.in_place: set[int] = set()  # the arrays that `out` may be, element for element
        self.results: list[tuple[tuple[int, ...], np.dtype]] = []
        self.phases: list[Phase] = []
        self.workspace_bytes = 0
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
        fresh = Operand(_FIRST_SLOT + len(self.operands) + len(self.results), dtype, shape, ())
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
        self.in_place |= {operand.slot - _FIRST_SLOT for operand in operands if operand}

    def temporary(self, shape: Sequence[int], dtype: str) -> Operand:
        """An uninitialized array that lasts for the call, aligned to a cache line."""
        made = Operand(
            _WORKSPACE_SLOT, dtype, tuple(shape), c_strides(shape, simd.itemsize(dtype)), self.workspace_bytes
        )
        self.workspace_bytes += round_up(made.nbytes, simd.CACHE_LINE)
        return made

    def threads_for(self, nanoseconds: float) -> int:
        """How many threads work of this length on one core should get."""
        return max(1, min(self.settings.threads, math.floor(nanoseconds / _NANOSECONDS_PER_THREAD)))

    def phase(self, task: Bound, tasks: int | Operand, threads: int, expected: int = 0) -> None:
        """Run the task for each index below `tasks`, after all earlier phases. Threads start on even runs of them."""
        if tasks:
            threads, expected = (min(threads, tasks), tasks) if isinstance(tasks, int) else (threads, expected)
            self.phases.append(Phase(task, tasks, threads, expected))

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

    def assemble(self) -> None:
        """Fetch the kernels' code, and lay the phases out as the table that `runtime.launch` runs."""
        self.program = _Assembler(self.target).program(self.phases)
        large = any(results.is_large(*result) for result in self.results)
        self.empty: Callable[..., np.ndarray] = results.empty if large else np.empty
        unusual = large or self.wrap or self.workspace_bytes > pool.WORKSPACE_BYTES or self.settings.verbose
        self.in_place_bits = sum(1 << i for i in self.in_place)
        self.simple = len(self.results) == 1 and not unusual
        pool.hire(self.threads)


def _kernels(item: Any) -> Iterator[Variant]:
    if isinstance(item, Bound):
        yield item.variant
    for part in item.words if isinstance(item, Bound) else item if isinstance(item, list | tuple) else ():
        yield from _kernels(part)


def _operand(slot: int, array: np.ndarray) -> Operand:
    return Operand(slot, name_of(array.dtype), array.shape, array.strides, 0, array.flags.writeable)


class _Assembler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.words: list[int] = []
        self.relocations: list[int] = []  # pairs: a word, and the slot whose address is added to it; see `launch`

    def table(self, items: Sequence[Any]) -> int:
        """Append the items as words, with whatever they point to after them. Returns the byte offset."""
        start = len(self.words)
        self.words += [0] * len(items)
        for position, item in enumerate(items, start):
            if type(item) is int:  # most are, and a decoder plans its attention anew for each token
                self.words[position] = item
                continue
            if isinstance(item, Bound):
                item = [code_cache.address(item.variant, self.target), *item.words]
            if isinstance(item, _SEQUENCES):
                item = Operand(_PROGRAM_SLOT, "int64", (), (), self.table(item))
            if isinstance(item, Operand):
                self.relocations += [position, item.slot]
                item = item.offset
            elif isinstance(item, Length):
                self.relocations += [position, -item.slot]
                item = item.axis
            self.words[position] = (
                struct.unpack("q", struct.pack("d", item))[0] if isinstance(item, float) else item or 0
            )
        return 8 * start

    def program(self, phases: Sequence[Phase]) -> np.ndarray:
        self.words += [0] * runtime.HEADER
        self.table(words_of(runtime.Phase, [phase.record for phase in phases]))
        if 8 * len(self.words) > runtime.PROGRAM_BYTES:
            raise ValueError("the call has too many operands or post_ops for one kernel; split it")
        self.words[: runtime.HEADER] = len(self.words), len(phases), len(self.relocations) // 2
        return np.array(self.words + self.relocations, np.int64)
