"""Decoders, whose past grows with each token. Tracing a whole model takes far longer than a token.

So the nodes that see the past's length run in pauses of one program. Each pause is a small program of its own, which
alike layers share. Two trial traces tell which nodes those are, and each run checks that what they found still holds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._graph.constants import Constants
from .._graph.jitted import Jitted
from .._graph.nodes import Graph
from .._graph.pauses import Pause, pause, with_state
from .._graph.traced import Traced
from .._tensors.packed import PackedWeight
from ..dispatch.runtime import tracing
from ._model import Node
from ._parts import Part, key_of, pass_on, static_reads
from ._table import LOWERINGS
from ._tracing import evaluate_if_taken, stand_in, trace
from ._values import plain

_MAX_PLANS = 16  # one for each batch size and number of new tokens
_SMALL = 64  # elements; each layer has its own copy of such constants


class _Changed(Exception):
    """Something that was the same in both trials is different now, as when a window has filled."""


def pasts_of(part: Part) -> dict[str, int]:
    """The inputs of open length that a node appends to, each with that axis."""
    found = {}
    for node in part.nodes:
        for name in map(node.input, LOWERINGS[node.op].pasts):
            axis, shape = node.attrs.get("axis", -2), part.model.shapes.get(name, ())
            if name in part.inputs and name in part.model.inputs and len(shape) > 2 and type(shape[axis]) is not int:
                found[name] = axis % len(shape)
    return found


def _trial(part: Part, values: dict[str, Any], longer: dict[str, int]) -> dict[str, Any]:
    """Every tensor, traced or constant, with one more element on these inputs' axes."""
    graph, given = Graph(Constants()), {name: values[name] for name in part.known}
    for name in part.inputs:
        if (x := values[name]) is not None:
            x = stand_in(graph, [size + (axis == longer.get(name)) for axis, size in enumerate(x.shape)], x.dtype)
        given[name] = x
    names = [*given, *(name for node in part.nodes for name in node.outputs if name)]
    with tracing.packing():
        return dict(zip(names, trace(part.model, part.nodes, given, names), strict=True))


def _structure(part: Part) -> Hashable:
    """Equal for parts that compute the same from their inputs."""
    places: dict[str, Any] = {name: place for place, name in enumerate(["", *part.inputs, *part.known])}
    for name in part.reads:
        if (x := part.model.constants.get(name)) is not None:
            places[name] = key_of(x) if isinstance(x, np.ndarray) and x.size <= _SMALL else name
    key = [
        (node.op, repr(node.attrs), [places.setdefault(name, len(places)) for name in (*node.reads, *node.outputs)])
        for node in part.nodes
    ]
    return repr((len(part.inputs), key, [places[name] for name in part.outputs]))


def _readers(nodes: Sequence[Node]) -> Counter[str]:
    return Counter(name for node in nodes for name in node.reads)


class _Pause(NamedTuple):
    sizing: list[Node]  # those that read only shapes and constants
    part: Part
    wanted: list[str]


class _Plan:
    """The program for one set of the shapes that stay."""

    def __init__(self, whole: Part, values: dict[str, Any], growing: dict[str, int]) -> None:
        now, then = _trial(whole, values, {}), _trial(whole, values, growing)
        self._model, self._outputs = whole.model, whole.outputs
        self._inputs = [name for name in whole.inputs if name not in growing]
        self._given = {name: values[name] for name in whole.known}
        self._data = {name for name, x in now.items() if isinstance(x, Traced)}
        self._loose = {name for name in self._data if now[name].shape != then[name].shape}
        self._derived: set[str] = set()  # no data, but computed from the shapes that grow
        for node in whole.nodes:
            if not self._data.intersection(node.outputs) and any(map(self._is_outside, node.inputs)):
                self._derived.update(name for name in node.outputs if name and now[name] is not None)
        self._frozen = {name: now[name] for name in self._derived if key_of(now[name]) == key_of(then[name])}
        self._loose |= {name for name in self._derived if now[name].shape != then[name].shape}
        self._forms = {name: (x.shape, x.dtype) for name, x in now.items() if x is not None}
        self._steps = self._schedule(whole)
        self._program = Jitted(self._trace)

    def _is_outside(self, name: str) -> bool:
        return name in self._loose or name in self._derived

    def _is_paused(self, node: Node) -> bool:
        moves = any(name in self._derived and name not in self._frozen for name in static_reads(node))
        return moves or any(map(self._is_outside, node.outputs)) or not self._loose.isdisjoint(node.inputs)

    def _pause_for(self, wanted: list[str], ready: set[str]) -> _Pause:
        """Arithmetic on the shapes at hand stays out of the part, since exporters word it anew in each layer."""
        sizing, nodes, inner = list[Node](), list[Node](), set[str]()
        for node in self._model.needed_for(wanted, ready):
            is_inner = not (self._data.isdisjoint(node.outputs) and inner.isdisjoint(node.reads))
            (nodes if is_inner else sizing).append(node)
            inner.update(filter(None, node.outputs) if is_inner else ())
        sizes = {name for node in sizing for name in node.outputs if name}
        return _Pause(
            sizing, Part(self._model, nodes, ready, [name for name in wanted if name in inner], sizes), wanted
        )

    def _schedule(self, whole: Part) -> list[Node | _Pause]:
        """A pause comes just before the first node that needs it."""
        model, steps, readers = self._model, list[Node | _Pause](), _readers(whole.nodes)
        ready, waiting = {*whole.inputs, *whole.known}, set[str]()

        def fetch(names: Sequence[str]) -> None:
            if wanted := [name for name in dict.fromkeys(names) if name in waiting]:
                # What other layers read too, such as the mask, gets a pause of its own.
                own = _readers(model.needed_for(wanted, ready))
                fetch([name for name in own if name in self._data and readers[name] > own[name] + 1])
            if wanted := [name for name in wanted if name in waiting]:
                steps.append(step := self._pause_for(wanted, ready))
                made = self._data.intersection(name for node in step.part.nodes for name in node.outputs)
                ready.update(made)
                waiting.difference_update(wanted, made)

        for node in whole.nodes:
            if self._is_paused(node):
                if any(isinstance(model.constants.get(name), PackedWeight) for name in node.inputs):
                    raise _Changed  # the weights' own work grows, so there is nothing to save
                waiting.update(filter(None, node.outputs))
            else:
                fetch(node.reads)
                steps.append(node)
                ready.update(self._data.intersection(node.outputs))
        fetch(whole.outputs)
        parts, shared = [step.part for step in steps if isinstance(step, _Pause)], dict[Hashable, Jitted]()
        others = [node for step in steps for node in (step.sizing if isinstance(step, _Pause) else [step])]
        pass_on(parts, self._data, [*whole.outputs, *_readers(others)])
        for part in parts:
            part.program = shared.setdefault(_structure(part), part.program)
        return steps

    def _run_pause(self, step: _Pause, given: list[str], made: list[str], values: Any, *arrays: Any) -> list[Any]:
        values.update(zip(given, arrays, strict=True))
        for node in step.sizing:
            if node.outputs[0] not in values:
                evaluate_if_taken(self._model, node, values)
        if step.part.outputs:
            values.update(zip(step.part.outputs, step.part(values), strict=True))
        differs = any(key_of(values[n]) != key_of(self._frozen[n]) for n in step.wanted if n in self._frozen)
        if differs or any(values[name].shape != self._forms[name][0] for name in made):
            raise _Changed
        return [values[name] for name in made]

    def _trace(self, *inputs: Any) -> list[Any]:
        model, graph = self._model, next(x._graph for x in inputs if x is not None)
        values = model.constants | dict(zip(self._inputs, inputs, strict=True)) | self._given | self._frozen
        with np.errstate(all="ignore"):
            for step in self._steps:
                if isinstance(step, Node):
                    graph.origin = step
                    evaluate_if_taken(model, step, values)
                    continue
                reads = dict.fromkeys([*step.part.inputs, *_readers(step.sizing)])
                given = [name for name in reads if name in self._data and name not in self._loose]
                outputs = dict.fromkeys([*step.wanted, *step.part.outputs])
                made = [name for name in outputs if name not in self._frozen and name not in self._loose]
                python = Pause(
                    partial(self._run_pause, step, given, made), "past", "its length changes with each token"
                )
                results = pause(graph, python, [plain(values[n]) for n in given], [self._forms[n] for n in made])
                values.update(zip(made, results, strict=True))
        return [None if name in self._loose else plain(values[name]) for name in self._outputs]

    def __call__(self, values: dict[str, Any]) -> list[Any]:
        values = self._model.constants | values
        with np.errstate(all="ignore"):
            results = with_state(values, self._program, *[values[name] for name in self._inputs])
        values |= {name: np.array(values[name], order="C") for name in self._derived & self._loose & {*self._outputs}}
        return [np.asarray(values[name] if x is None else x) for name, x in zip(self._outputs, results, strict=True)]


class Decoder:
    """Stands for a part that has pasts. Which way it runs follows from the inputs' shapes."""

    def __init__(self, whole: Part, pasts: dict[str, int]) -> None:
        self._whole, self._pasts, self._plans = whole, pasts, dict[Hashable, _Plan | None]()
        shapes, others = whole.model.shapes, [name for name in whole.inputs if name not in pasts]
        self._sequences = [name for name in others if name in whole.model.inputs and len(shapes.get(name, ())) > 1]
        self._masks = [name for name in self._sequences if type(shapes[name][-1]) is not int]
        # Results must be new arrays, each its own.
        self._suits = len({*whole.outputs} - {*whole.inputs}) == len(whole.outputs) and bool(others)

    def _growing(self, values: dict[str, Any]) -> dict[str, int]:
        """The pasts, and the masks that cover a past and the new tokens; nothing if the past is empty."""
        past = max(values[name].shape[axis] for name, axis in self._pasts.items())
        totals = {past + values[name].shape[1] for name in self._sequences}
        masks = {name: values[name].ndim - 1 for name in self._masks if values[name].shape[-1] in totals}
        return self._pasts | masks if past and self._suits else {}

    def __call__(self, values: dict[str, Any]) -> list[Any]:
        whole = self._whole
        if not (growing := self._growing(values)):
            return whole(values)
        shapes = [None if name in growing else np.shape(values[name]) for name in whole.inputs]
        key = *shapes, *(key_of(values[name]) for name in whole.known)
        if key not in self._plans:
            plan = None
            with suppress(_Changed, ValueError):
                plan = _Plan(whole, values, growing)
            if not plan:
                results = whole(values)  # if the inputs are at fault it says so, and good ones may yet get a plan
                self._remember(key, None)
                return results
            self._remember(key, plan)
        if plan := self._plans.get(key):
            with suppress(_Changed, ValueError):
                return plan(values)
        return whole(values)

    def _remember(self, key: Hashable, plan: _Plan | None) -> None:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[key] = plan
