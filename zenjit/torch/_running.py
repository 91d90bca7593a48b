"""A graph as one program with pauses: tracing it for each module and shape, and running it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._graph.constants import Constants
from .._graph.jitted import Jitted
from .._graph.pauses import current_state, with_state
from .._graph.traced import Traced, lifted
from . import _placing
from ._model import Model, Op, Value
from ._parameters import Parameters, address_of
from ._pauses import Call, Stage
from ._simplifying import ATTENTION
from ._sizes import Size, order_of, symbols_in
from ._table import Options
from ._tracing import REFUSALS, Tracer

log = logging.getLogger("zenjit.torch")
_constants = Constants()  # all graphs share their packs, such as those for a prompt and for the tokens after it
_HANDLE = np.zeros(0, np.uint8)  # an argument through which a trace gets its graph, even if it has no other


def _needs(ops: list[Op]) -> list[Value]:
    own = set(ops)
    return list(dict.fromkeys(value for op in ops for value in op.reads if value.maker not in own))


def _structure(model: Model) -> Any:
    """Equal for the same work on other values, as in a decoder's layers."""
    values = [*model.inputs, *(value for op in model.ops for value in op.writes)]
    place = {value: f"value {n}" for n, value in enumerate(values)}.__getitem__
    ops = tuple((op.target, repr(op.given(place, lambda size: size)), *map(bool, op.results)) for op in model.ops)
    return ops, tuple(value.layout for value in values), tuple(map(place, model.outputs))


def _run_apart(call: Call, what: tuple[Runner, Model]) -> None:
    runner, own = what
    inner = Call(call.sizes, dict(zip(runner.model.inputs, map(call.array, own.inputs), strict=True)))
    runner.run(inner, ())
    call.values.update(zip(own.outputs, map(inner.array, runner.model.outputs), strict=True))


class Runner:
    """Computes a model's outputs, which are values that its operators make. `parameters` are among its inputs."""

    def __init__(self, model: Model, parameters: list[Value], growing: frozenset[Any], options: Options) -> None:
        self.model, self._parameters, self._options = model, parameters, options
        self._why = _placing.reasons(model, parameters, growing)
        self._in_place = _placing.scatters_in_place(model)
        inside = [op for op in model.ops if op not in self._why]
        self._traced_reads = {value for op in inside for value in op.reads}
        self._apart: dict[Any, Runner] = {}
        stages = _placing.in_stages(model, self._why)
        self._stages = [self._stage(ops, stages[n + 2 :: 2]) if n % 2 else ops for n, ops in enumerate(stages)]
        self._inputs = [x for x in model.inputs if type(x) is Value and x in self._traced_reads and x not in parameters]
        self._written = {op.reads[0] for op in inside if op.name == "copy_"}
        # The strides of a part of something that grows would call for a new trace each time.
        self._unsteady = {x for x in self._inputs if x.layout and symbols_in(x.layout.strides) & growing}
        self._results = [value for value in model.outputs if value.maker not in self._why]
        # A trace depends on these too, though no input's shape shows them.
        shown = {size.formula for x in self._inputs if x.layout for size in x.layout.shape if type(size) is Size}
        self._hidden = sorted(frozenset().union(*(op.symbols for op in inside)) - shown, key=str)
        self._modules: dict[tuple[int, ...], tuple[Parameters, Jitted]] = {}
        self._told: set[str] = set()

    def _stage(self, ops: list[Op], later: list[list[Op]]) -> Stage:
        made = [value for op in ops for value in op.writes]
        wanted = {*self.model.outputs, *(value for stage in later for op in stage for value in op.reads)}
        takes = [value for value in _needs(ops) if value.maker and value.maker not in self._why]
        stage = Stage(ops, takes, [v for v in made if v in self._traced_reads], wanted.intersection(made))
        apart = self._written_out_attention(ops)
        stage.steps = [
            (Call.on_arrays if self._is_for_arrays(op) else Call.in_pytorch, op) for op in ops if op not in apart
        ]
        if apart:
            seen = [value for op in apart for value in op.writes if value in stage.keeps or value in stage.gives]
            own = Model(_needs(apart), apart, seen, self.model.bound)
            if (key := _structure(own)) not in self._apart:
                self._apart[key] = Runner(_detached(own), [], frozenset(), self._options)
            stage.steps.append((_run_apart, (self._apart[key], own)))
        return stage

    def _written_out_attention(self, ops: list[Op]) -> list[Op]:
        """Products on a growing size, and what follows. All layers share their program for each length."""
        found: list[Op] = []
        for op in ops if any(op.name in _placing.PRODUCTS for op in ops) else ():
            if op.name in (*_placing.PRODUCTS, "cat") or any(value.maker in found for value in op.reads):
                found.append(op)
        return found if all(self._why[op] == _placing.GROWING for op in found) else []

    def _is_for_arrays(self, op: Op) -> bool:
        return self._why[op] == _placing.GROWING and (op.name == "cat" or (op.name == ATTENTION and not op.results[1]))

    def _trace(self, parameters: Parameters, handle: Traced, *given: Any) -> list[Any]:
        tracer = Tracer(handle._graph, current_state().sizes, self._options)
        tracer.values.update(zip(self._inputs, given, strict=False))
        for value, edition in zip(self._parameters, parameters.editions, strict=True):
            if value in self._traced_reads:
                tracer.values[value] = lifted(tracer.graph, edition.array())
        left = Counter((str(op), why) for op, why in self._why.items() if why != _placing.GROWING)
        for stage in self._stages:
            if isinstance(stage, Stage):
                stage.record(tracer, "; ".join(dict.fromkeys(self._why[op] for op in stage.ops)))
                continue
            for op in stage:
                try:
                    tracer.record(op, op in self._in_place)
                except REFUSALS as error:
                    left[str(op), str(error)] += 1
                    takes = [value for value in dict.fromkeys(op.reads) if value.maker]
                    Stage([op], takes, op.writes, set()).record(tracer, str(error))
        self._tell(left)
        return [tracer[value].transpose(order_of(tracer.sizes[value.layout][1])) for value in self._results]

    def _tell(self, left: Counter[tuple[str, str]]) -> None:
        text = "".join(f"\n  {count} x {name}: {why}" for (name, why), count in left.items())
        if text and text not in self._told:
            self._told.add(text)
            log.info("Of %d operators, these stay in PyTorch:%s", len(self.model.ops), text)

    def _argument(self, call: Call, value: Value) -> np.ndarray:
        array = call.array(value)
        if value not in self._written and (array.flags.c_contiguous or value in self._unsteady):
            return array.ravel().reshape(array.shape)  # also gives the usual strides to axes of size 1
        return array

    def run(self, call: Call, tensors: Sequence[torch.Tensor]) -> None:
        """Adds the outputs to the call's values. `tensors` are the parameters."""
        key = tuple(map(address_of, tensors))
        found = before = self._modules.get(key)  # `before` keeps the packs of those that have not changed
        if not found or not found[0].are_unchanged(tensors):
            parameters = Parameters(tensors, lambda _: self._modules.pop(key, None))
            function = Jitted(lambda *given: self._trace(parameters, *given), None, _constants)
            found = self._modules[key] = parameters, function
        arrays = [self._argument(call, value) for value in self._inputs]
        results = with_state(call, found[1], _HANDLE, *arrays, *map(call.sizes.symbols.get, self._hidden))
        for value, array in zip(self._results, results, strict=True):
            order = order_of(call.sizes[value.layout][1])
            call.values[value] = np.asarray(array).transpose([*map(order.index, range(len(order)))])
        del before


def _detached(model: Model) -> Model:
    """A copy of some of a graph's operators, whose inputs have no makers."""
    new = {value: Value(value.layout) for value in model.inputs}
    ops = []
    for old in model.ops:
        arguments, keywords = old.given(new.__getitem__, lambda size: size)
        op = Op(old.target, tuple(arguments), keywords, [], old.has_several, old.common_type)
        op.results = [value and new.setdefault(value, Value(value.layout, op)) for value in old.results]
        ops.append(op)
    return Model([new[value] for value in model.inputs], ops, [new[value] for value in model.outputs], model.bound)
