"""One trace of a function, from its arguments' layouts to a program, and running that."""

from __future__ import annotations

import itertools
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._call import report
from .._tensors.packed import PackedWeight
from ..dispatch.program.operands import name_of
from ..dispatch.program.programs import Program, Step
from ..dispatch.runtime import pool, results, tracing
from . import passes
from .constants import Constants
from .errors import Line, Untraceable, is_users, written_constant
from .formulas import copied
from .nodes import Graph, Node
from .packs import Requests, answers
from .pauses import Paused
from .structures import LEAF, flatten, unflatten
from .traced import Traced, lifted
from .views import Buffer, View


class Alias(NamedTuple):
    """An argument that shares memory with an earlier one, where one of them is written."""

    argument: int
    offset: int


def _arguments(graph: Graph, arrays: Sequence[Any], aliases: Sequence[Alias | None]) -> list[Traced]:
    views: list[View] = []
    for i, (given, alias) in enumerate(zip(arrays, aliases, strict=True)):
        array = np.asarray(given)
        buffer, offset = (views[alias.argument].buffer, alias.offset) if alias else (Buffer(argument=i), 0)
        views.append(View(buffer, name_of(array.dtype), array.shape, array.strides, offset, array.flags.writeable))
    return [Traced(graph, view, isinstance(array, np.generic)) for view, array in zip(views, arrays, strict=True)]


def _as_result(graph: Graph, value: Any) -> Traced:
    """A new C-ordered array with a buffer of its own."""
    x = lifted(graph, value)
    if not (x._view.buffer.is_temporary and x._view.is_whole and x._view.is_contiguous()):
        x = Traced(graph, copied(x)._view, x._is_scalar)
    x._view.buffer.is_result = True
    return x


def _traced_call(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except ValueError as error:
        lines = [Line(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__) if is_users(f)]
        if "read-only" not in str(error):  # NumPy's words, about a `Frozen` array
            raise
        raise written_constant(lines[-1] if lines else None) from None


class Compiled:
    """Its program's arguments are the function's arrays, its results, and then the packs that it asks for."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Any,
        arrays: Sequence[Any],
        aliases: Sequence[Alias | None],
        constants: Constants,
        tensors: Sequence[Any] = (),
    ) -> None:
        graph, leaves, returned_tensors = Graph(constants), list[Any](), list[Any]()
        requests, places = Requests(graph, tensors), itertools.count()
        inputs = _arguments(graph, arrays, aliases)
        try:
            given = unflatten(structure, iter(inputs), lambda traced: requests.stand_in(next(places), traced))
            self.structure = flatten(_traced_call(function, *given), leaves, returned_tensors)
            if any(isinstance(tensor, PackedWeight) for tensor in returned_tensors):
                raise Untraceable("a PackedWeight as a result", "Call prepack outside the function.")
            returned = [_as_result(graph, leaf) for leaf in leaves]
            passes.optimize(graph)
        finally:
            graph.is_open, self.constants, requests.examples = False, constants.end_trace(), ()
        for i, buffer in enumerate([*(x._view.buffer for x in returned), *requests.buffers], len(inputs)):
            buffer.argument = i
        self.finders, self.forms = requests.finders, answers(requests.finders, tensors)[0]
        self.nodes = list(graph)
        self.program = Program([_step(node) for node in self.nodes])
        self._runner = Paused(self.program, self.nodes) if graph.turn else self.program
        self.written = [i for i, x in enumerate(inputs) if x._view.buffer.writers]
        self.results = [(x.shape, x.dtype) for x in returned]
        self.scalars = [i for i, x in enumerate(returned) if x._is_scalar]
        self.empty: Callable[..., Any] = results.empty if any(results.is_large(*r) for r in self.results) else np.empty
        self.verbose = any(node.settings.verbose for node in self.nodes)

    def __call__(self, arrays: Sequence[Any], packs: Sequence[Any] = ()) -> Any:
        made = [self.empty(shape, dtype) for shape, dtype in self.results]
        if (tracing.listeners or self.verbose) and not tracing.pending.packing:
            self._run_watched(*arrays, *made, *packs)
        else:
            self._runner.run(*arrays, *made, *packs)
        for i in self.scalars:
            made[i] = made[i][()]
        return made[0] if self.structure is LEAF else unflatten(self.structure, iter(made), lambda q: q)

    def _run_watched(self, *arrays: Any) -> None:
        if tracing.pending.explaining:
            tracing.pending.explaining(self)
        workspace = pool.large_workspace(self.program.workspace_bytes)
        for n, step in enumerate(self.program.steps):
            start = time.perf_counter()
            self._runner.run_step(n, workspace, *arrays)
            report(step.plan, (), time.perf_counter() - start)


def _step(node: Node) -> Step:
    for view in node.reads:
        if view.buffer.constant:
            view.buffer.array = view.buffer.constant.frozen()
    places = [(view.buffer, view.offset) if view else None for view in (*node.inputs, *node.results)]
    return Step(node.plan(), places, node.origin)
