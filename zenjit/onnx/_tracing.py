"""From nodes to programs: a model's functions are called on traced arrays, once for each set of input shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.jitted import Jitted
from .._graph.nodes import Graph
from .._graph.traced import Traced
from ._model import FAULTS, Model, Node
from ._table import CONSTANT, LOWERINGS
from ._values import Deferred, converted, plain


def evaluate(model: Model, node: Node, values: dict[str, Any]) -> None:
    """Add the node's outputs to `values`."""
    try:
        results = node.run(*[values[name] if name else None for name in node.inputs])
        for name, result in zip(node.outputs, results if type(results) is tuple else (results,), strict=False):
            if name and name not in values:
                if not isinstance(result, Deferred):
                    result = plain(converted(result, model.types.get(name, result.dtype)))
                values[name] = result
    except FAULTS as error:
        raise node.failure(error) from error


def trace(model: Model, outputs: Sequence[str], known: dict[str, np.ndarray], inputs: Sequence[Traced]) -> list[Any]:
    """The outputs. The tensors in `known` are constants of this trace."""
    values = model.constants | dict(zip(model.inputs, inputs, strict=True)) | known
    graph = inputs[0]._graph if inputs else Graph(None)
    with np.errstate(all="ignore"):
        for node in model.needed_for(outputs, known):
            graph.origin = node
            evaluate(model, node, values)
        return [plain(values[name]) for name in outputs]


def stages(model: Model, outputs: Sequence[str]) -> list[list[str]]:
    """The shapes, axes and the like that depend on the inputs' values. Each list needs those before it to be known."""
    # How many stages a tensor's shape waits for. Those in `data` have no values while they are traced.
    depth, data, found = defaultdict[str, int](int), set(model.inputs), defaultdict[int, dict[str, None]](dict)
    for node in model.needed_for(outputs):
        lowering = LOWERINGS[node.op]
        needed = [name for name in map(node.input, lowering.static) if name in data]
        for name in needed:
            found[depth[name]][name] = None
        level = max((depth[name] + (name in needed) for name in node.inputs), default=0)
        depth.update(dict.fromkeys(filter(None, node.outputs), level))
        if lowering.engine != CONSTANT and data.intersection(node.inputs):
            data.update(filter(None, node.outputs))
    return [list(found[level]) for level in sorted(found)]


class Runner:
    """Gives some of a model's outputs. A value that decides a shape is computed first, and then picks the trace."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self._inputs = model.inputs
        self._stages = [
            (names, self._program(model, [n for n in names if n not in model.inputs]))
            for names in stages(model, outputs)
        ]
        self._last = self._program(model, outputs)

    @staticmethod
    def _program(model: Model, outputs: Sequence[str]) -> Jitted | None:
        def run(*inputs: Traced, known: Any = ()) -> list[Any]:
            arrays = {name: np.frombuffer(data, dtype).reshape(shape).copy() for name, dtype, shape, data in known}
            return trace(model, outputs, arrays, inputs)

        return Jitted(run) if outputs else None

    def __call__(self, feeds: list[np.ndarray]) -> list[np.ndarray]:
        """`feeds` are in the order of the model's inputs."""
        keywords: dict[str, Any] = {}
        try:
            for names, program in self._stages:
                given = dict(zip(self._inputs, feeds, strict=True))
                computed = iter(program(*feeds, **keywords) if program else ())
                values = [np.asarray(given[name] if name in given else next(computed)) for name in names]
                more = [(name, x.dtype, x.shape, x.tobytes()) for name, x in zip(names, values, strict=True)]
                keywords["known"] = [*keywords.get("known", ()), *more]
            return [np.asarray(result) for result in self._last(*feeds, **keywords)]  # type: ignore[misc]
        except FAULTS as error:
            if isinstance(origin := getattr(error, "origin", None), Node):
                raise origin.failure(error) from error
            raise
