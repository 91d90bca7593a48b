"""Steps of a program that Python runs: for sizes that keep changing, and for what zenjit has no operator for.

A decoder's cache grows with each token, and tracing takes far longer than a token. So the importer keeps what grows
out of the trace, and does the work on it in pauses. Everything else is traced, fused and planned once, as one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._call import Operator
from ..dispatch.program.plans import Plan
from ..dispatch.program.programs import Program
from ..dispatch.runtime import pool
from .formulas import type_name
from .nodes import Graph, Node
from .traced import Traced, add_node, view_in
from .views import View, fresh

Item = TypeVar("Item", bound=Hashable)
Reader = Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]  # from a run's workspace and arguments

_state: ContextVar[Any] = ContextVar("state of pauses", default=None)


class Pause(NamedTuple):
    """`function(state, *arrays)` returns a sequence of arrays, which are copied into the program's memory.

    The arrays that it gets are views of that memory: it must not change them, and must copy what it keeps.
    """

    function: Callable[..., Sequence[Any]]
    name: str  # for the profiler and `explain`, as is `why`
    why: str


def _plan(plan: Plan, name: str, why: str, *operands: Any) -> None:
    plan.name, plan.why, plan.shown = name, why, plan.shown[1:] or plan.shown


PAUSE = Operator("python", "turn x", _plan, updates=(0,), takes_results=True)


def pause(graph: Graph, step: Pause, inputs: Sequence[Any], results: Sequence[tuple[Any, Any]]) -> list[Traced]:
    """Record a pause, whose results have these shapes and types. Pauses run in order, even with no results."""
    if graph.turn is None:  # all pauses write it, so no pass drops or swaps them
        graph.turn = fresh((), "uint8")
        graph.turn.buffer.is_result = True
    views = [graph.turn, *(view_in(graph, value) for value in inputs)]
    outer, graph.origin = graph.origin, step
    made = add_node(graph, PAUSE, step[1:], views, [fresh(shape, type_name(dtype)) for shape, dtype in results])
    graph.origin = outer
    return made


def with_state(state: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a `jit` function, whose pauses then get `state`. It holds the values that the trace knows nothing of."""
    token = _state.set(state)
    try:
        return function(*arguments)
    finally:
        _state.reset(token)


def current_state() -> Any:
    return _state.get()


def stages(
    items: Iterable[Item], needs: Callable[[Item], Iterable[Item]], is_paused: Callable[[Item], bool]
) -> list[list[Item]]:
    """Operations in an order that can run, as the fewest stages. Those at odd places are pauses."""
    places: dict[Item, int] = {}
    found: list[list[Item]] = [[]]
    for item in items:
        place = max((places.get(other, 0) for other in needs(item)), default=0)
        places[item] = place = place + (place + is_paused(item)) % 2
        found += [[] for _ in range(place + 1 - len(found))]
        found[place].append(item)
    return found


def reader_of(program: Program, view: View) -> Reader:
    """What gives the view as an array, between two steps of a run."""
    shape, strides, dtype, buffer = view.shape, view.strides, np.dtype(view.dtype), view.buffer
    if not view.size:
        return lambda workspace, arrays: np.empty(shape, dtype)
    if buffer.constant:
        values = buffer.constant.read(view)
        return lambda workspace, arrays: values
    if buffer.argument is None:
        offset = program.offset_of(buffer) + view.offset
        return lambda workspace, arrays: np.ndarray(shape, dtype, workspace, offset, strides)

    def of_argument(workspace: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
        owner = arrays[buffer.argument]  # type: ignore[index]
        data = owner.ctypes.data + view.offset, not owner.flags.writeable
        interface = {"data": data, "shape": shape, "strides": strides, "typestr": f"u{dtype.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)

    return of_argument


class Paused:
    """Runs a program that has pauses: the steps between two of them are one launch."""

    def __init__(self, program: Program, nodes: Sequence[Node]) -> None:
        self._program = program
        self._pauses: dict[int, tuple[Callable[..., Any], list[Reader], list[Reader]]] = {}
        for n, node in enumerate(nodes):
            if node.operator is PAUSE:
                inputs, results = ([reader_of(program, v) for v in views] for views in (node.reads[1:], node.results))
                self._pauses[n] = node.origin.function, inputs, results
        ends = [*self._pauses, len(nodes)]
        starts = [0, *(n + 1 for n in self._pauses)]
        self._launches = [(start, program.part(start, end), end) for start, end in zip(starts, ends, strict=True)]

    def run(self, *arrays: np.ndarray) -> None:
        workspace = pool.large_workspace(self._program.workspace_bytes)
        for start, table, end in self._launches:
            if start < end:
                self._program.run_part(start, table, workspace, *arrays)
            if end in self._pauses:
                self._call(end, workspace, arrays)

    def run_step(self, n: int, workspace: np.ndarray, *arrays: np.ndarray) -> None:
        if n in self._pauses:
            self._call(n, workspace, arrays)
        else:
            self._program.run_step(n, workspace, *arrays)

    def _call(self, n: int, workspace: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        function, inputs, results = self._pauses[n]
        values = function(_state.get(), *[read(workspace, arrays) for read in inputs])
        for place, value in zip(results, values, strict=True):
            place(workspace, arrays)[...] = value
