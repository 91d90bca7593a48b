"""The graph: operators in order, which read and write views of buffers.

Views make transposes and slices free, and give writes NumPy's meaning. A node's results overlap none of its inputs,
unless they are the very same elements and its operator allows that. So the tracer has each operator write a new
temporary, and an assignment is a copy from there, which the passes remove where they can.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from .._call import Operator
from .._keys import token
from ..dispatch.machine.settings import Settings
from ..dispatch.program.operands import Operand, name_of
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import code_cache
from .views import View

_MAX_PLANS = 4096  # as for eager calls, and as many again for the forms that operators have before they are fused


@cache
def _static_names(operator: Operator) -> list[str]:
    return list(inspect.signature(operator.planner).parameters)[1:]


@lru_cache(maxsize=_MAX_PLANS)
def _plan_for(operator: Operator, settings: Settings, key: Any, static: Any, layouts: Any, out: Any) -> Plan:
    *arrays, out = (each and Operand(0, each[0], each[1], each[2], 0, each[3]) for each in (*layouts, out))
    return code_cache.in_default_float_mode(operator.fill, settings, static, arrays, out)


def plan_for(
    operator: Operator, settings: Settings, static: Any, arrays: Sequence[View | None], out: View | None = None
) -> Plan:
    """It checks the arguments and declares the results, but compiles nothing. Alike nodes share one."""
    layouts = tuple(view and view.layout for view in arrays)
    return _plan_for(operator, settings, token(*static), static, layouts, out and out.layout)


@dataclass(eq=False)
class Node:
    """Change one only while it is out of its graph."""

    operator: Operator
    static: tuple[Any, ...]
    inputs: Sequence[View | None]
    results: Sequence[View]
    settings: Settings
    origin: Any = None  # what to name in an error: a user's line, or an imported node
    position: tuple[float, ...] = ()  # nodes run in its order

    def __getitem__(self, name: str) -> Any:
        """A static argument, by its name in the operator's planner."""
        return self.static[_static_names(self.operator).index(name)]

    def static_with(self, **changes: Any) -> tuple[Any, ...]:
        return tuple(
            changes.get(name, value) for name, value in zip(_static_names(self.operator), self.static, strict=False)
        )

    @property
    def reads(self) -> list[View]:
        return [view for view in self.inputs if view]

    @property
    def writes(self) -> list[View]:
        updates = self.operator.updates
        return [*self.results, *filter(None, (self.inputs[i] for i in updates))] if updates else [*self.results]

    def plan(self) -> Plan:
        if self.operator.takes_results:
            return plan_for(self.operator, self.settings, self.static, [*self.inputs, *self.results])
        out = self.results[0] if self.results else None
        if not out or out.is_contiguous():
            plan = plan_for(self.operator, self.settings, self.static, self.inputs)
            if (
                not out or name_of(plan.results[0][1]) == out.dtype
            ):  # else only `out` can give it its type, as in `rope`
                return plan
        return plan_for(self.operator, self.settings, self.static, self.inputs, out)


class Graph:
    def __init__(self, constants: Any) -> None:
        self.constants = constants  # a `constants.Constants`
        self.origin: Any = None  # of the nodes to come; by default the user's line
        self.is_open = True
        self.scalars: dict[Any, Any] = {}  # the Python numbers met so far, as traced constants
        self.mirrors: dict[Any, Any] = {}  # each `picks.Mirror` by its buffer, until the passes begin
        self.turn: View | None = None  # see `pauses.pause`
        self._nodes: dict[Node, None] = {}
        self._numbers = itertools.count()
        self._before: tuple[float, ...] = ()

    def __iter__(self) -> Iterator[Node]:
        """In order. Nodes that are removed meanwhile are left out, and so are new ones."""
        return (node for node in sorted(self._nodes, key=lambda node: node.position) if node in self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def add(self, node: Node) -> Node:
        """At its own position if it has one; else at the end, or where `inserting` says."""
        node.position = node.position or (*self._before, next(self._numbers), math.inf)
        self._nodes[node] = None
        for view in node.reads:
            view.buffer.readers[node] = None
        for view in node.writes:
            view.buffer.writers[node] = None
        return node

    def remove(self, node: Node) -> None:
        del self._nodes[node]
        for view in (*node.reads, *node.writes):
            view.buffer.readers.pop(node, None)
            view.buffer.writers.pop(node, None)

    @contextmanager
    def inserting(self, before: Node) -> Iterator[None]:
        outer = self._before, self.origin
        self._before, self.origin = before.position[:-1], before.origin
        try:
            yield
        finally:
            self._before, self.origin = outer


def producer(view: View) -> Node | None:
    """The node that computes the view's whole buffer, if nothing else writes there."""
    if len(view.buffer.writers) != 1 or view.buffer.argument is not None:
        return None
    (node,) = view.buffer.writers
    return node if any(result.buffer is view.buffer and result.is_whole for result in node.results) else None


def is_written(view: View, after: Node, before: Node) -> bool:
    """Whether a node between these two may change it."""
    for node in view.buffer.writers:
        if after.position < node.position < before.position and any(map(view.overlaps, node.writes)):
            return True
    return False


def is_read(view: View, after: Node, before: Node) -> bool:
    between = (node for node in view.buffer.readers if after.position < node.position < before.position)
    return any(view.overlaps(read) for node in between for read in node.reads)
