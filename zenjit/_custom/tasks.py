"""The plan of a user's kernel, and the task that calls it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType
from typing import Any

from .._call import Operator
from ..dispatch.program.operands import Operand, name_of
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import code_cache
from ..kernels import simd
from ..kernels.lang import Bytes, Kernel, Task, checked, staging
from ..kernels.runtime import Fault
from ..kernels.simd import Pointer
from . import faults, rules
from .captures import Captures
from .guard import Guard
from .indexing import Array

# How an argument comes: as an array, as one with no axes, as nothing, or in the table of numbers by its `struct` code.
ARRAY, SCALAR, NONE = "a", "s", "n"
NUMBERS = {"q": "int64", "d": "float64", "?": "bool"}
_BATCHES_PER_THREAD = 32  # of tasks, whose cost is unknown: enough to even out the threads, and too few to cost much
_MEANINGS = "compiled faults guard indexing operands rules tasks vectors"  # the modules that the code follows from


class Refusal(TypeError):
    """A kernel cannot compile."""


class Edition:
    """A kernel's function with all that it captures, as they are now."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.captures = function, Captures(function)
        self.plans: dict[Any, Plan] = {}
        self.task = Kernel(_run_tasks, Task)
        self.task.routine = _run_tasks  # staged, so that a mistake comes straight out
        self.task.levels = 2, 3  # the second moves checks out of loops, once the first has written out each `unroll`
        self._bodies: dict[Any, Body] = {}

    def body(self, forms: str, constants: dict[str, Any], key: Any) -> Body:
        """A constant may be a function, with captures of its own."""
        body = self._bodies.get((forms, key))
        if not body or body.captures.have_changed():
            captures = Captures(*constants.values())
            meanings = [sys.modules[f"{__package__}.{name}"] for name in _MEANINGS.split()]
            sources = [(each.functions, each.values) for each in (self.captures, captures)], meanings
            body = self._bodies[forms, key] = Body(forms, constants, sources, self, captures, Guard())
        return body


@dataclass(eq=False)
class Body:
    """An edition with its constants. The fields that compare go into the digest."""

    forms: str
    constants: dict[str, Any]
    sources: Any
    edition: Edition = field(compare=False)
    captures: Captures = field(compare=False)  # of the constants
    guard: Guard = field(compare=False)
    writes: dict[Any, set[int] | None] = field(default_factory=dict, compare=False)  # see `written`

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in self.constants.items())
        return f"{self.edition.function.__name__}({settings})"

    def arguments(self, arrays: Iterator[Array], numbers: Pointer) -> Iterator[Any]:
        for form in self.forms:
            if form in NUMBERS:
                yield numbers[0] != 0 if form == "?" else numbers.view(NUMBERS[form])[0]
                numbers += 1
            else:
                yield None if form == NONE else next(arrays) if form == ARRAY else _only_element(next(arrays).start)


def _only_element(start: Pointer) -> Any:
    return start.view("uint8")[0] != 0 if start.dtype == "bool" else start[0]


def _run_tasks(
    index: int,
    scratch: Bytes,
    /,
    arrays: tuple[Array, ...],
    numbers: Bytes,
    tasks: int,
    each: int,
    fault: Fault,
    *,
    body: Body,
) -> None:
    function, frame = body.edition.function, simd.local("int64", checked.FRAME_WORDS)
    # Checks fold into a loop's own test once LLVM knows that no size is negative.
    arrays = tuple(x.replace(shape=[size & (2**63 - 1) for size in x.shape]) for x in arrays)
    arguments = list(body.arguments(iter(arrays), numbers.view("int64")))
    frame[checked.SCRATCH] = simd.address(scratch)
    for task in simd.loop(index * each, index * each + simd.at_most(each, tasks - index * each)):
        try:
            _, result, left = checked.call(body.guard, function, frame, task, *arguments, **body.constants)
            if result is not None:
                raise checked.Mistake("a kernel returns nothing; write its results to an array")
        except checked.Mistake as mistake:
            place = mistake.file or function.__code__.co_filename, mistake.line or function.__code__.co_firstlineno
            message = faults.at_line(f"kernel {function.__name__} cannot compile: {mistake.problem}", *place)
            break
        simd.branch(left, lambda: fault.report(frame[checked.FAULT]), likely=False)
    else:
        return
    raise Refusal(message)


@dataclass(eq=False)
class _Witness:
    """Stands for an array's being writable, and notes that a store has asked."""

    place: int
    note: Callable[[int], None]

    def __bool__(self) -> bool:
        self.note(self.place)
        return True


def _probed(body: Body, kinds: tuple[tuple[str, int], ...], tier: simd.Target) -> set[int] | None:
    found: set[int] = set()

    def call() -> None:
        frame, zero = checked.frame(), simd.constant(0, "int64")
        arrays: Any = (
            Array(frame.view(dtype), [zero] * ndim, [zero] * (ndim - 1), _Witness(place, found.add))
            for place, (dtype, ndim) in enumerate(kinds)
        )
        checked.call(Guard(), body.edition.function, frame, zero, *body.arguments(arrays, frame), **body.constants)

    with contextlib.suppress(checked.Mistake), simd.targets.emitting(None, tier):
        staging.rehearse(call, [])
        return found
    return None


def written(body: Body, arrays: Sequence[Any], tier: simd.Target) -> set[int] | None:
    """The places of the arrays that the code stores to. None if one variable may be either of two, or on a mistake.

    This types the kernel once more, so only `jit` and tensors ask.
    """
    key = tuple((name_of(x.dtype), x.ndim) for x in arrays), tier
    if key not in body.writes:
        known = all(dtype in simd.ELEMENTS for dtype, _ in key[0])
        body.writes[key] = code_cache.compiling(partial(_probed, body, *key)) if known else None
    return body.writes[key]


def check_array(name: str, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if dtype not in rules.ELEMENTS and (shape or dtype != "bool"):
        raise TypeError(f"{name} has dtype {dtype}; a kernel's arrays hold floats, or integers of 8 to 64 bits")
    if shape and shape[-1] > 1 and 0 not in shape and strides[-1] != simd.itemsize(dtype):
        raise ValueError(f"{name} has strides {strides}, but its last axis must be contiguous; pass a C-ordered copy")


def _plan(updates: tuple[int, ...], plan: Plan, body: Body, tasks: int, *operands: Operand) -> None:
    *operands, numbers = operands  # type: ignore[assignment]
    function = body.edition.function
    plan.op = function.__name__
    names = [
        name
        for name, form in zip(function.__code__.co_varnames[1:], body.forms, strict=False)
        if form in (ARRAY, SCALAR)
    ]
    arrays: list[Any] = []
    for place, (name, x) in enumerate(zip(names, operands, strict=True)):
        check_array(name, x.dtype, x.shape, x.strides)
        start: Any = x
        arrays.append(Array(start, x.shape, x.strides[:-1], x.writeable and place in updates))
    threads = plan.settings.threads
    each = max(1, simd.ceil_div(tasks, threads * _BATCHES_PER_THREAD))
    fault = plan.fault(partial(faults.error_of, [function, *body.edition.captures.functions, *body.captures.functions]))
    task = body.edition.task.bind(arrays=arrays, numbers=numbers, tasks=tasks, each=each, fault=fault, body=body)
    plan.phase(task, simd.ceil_div(tasks, each), threads)
    plan.phases = [phase._replace(expected=tasks) for phase in plan.phases]
    plan.describe(task, "it is your own kernel", name=str(body))
    plan.shown, plan.dims = plan.shown[:-1] or plan.shown, {"tasks": tasks}


@cache
def operator_for(name: str, updates: tuple[int, ...]) -> Operator:
    """It takes the kernel's arrays and then the table of its numbers. It may write those in `updates`."""
    # `jit` knows operators by name, and must not take a kernel called `add` or `softmax` for zenjit's.
    return Operator(f"kernel {name}", "array", partial(_plan, updates), updates)
