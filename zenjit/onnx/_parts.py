"""Some of a model's nodes as one `jit` function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.jitted import Jitted
from ._model import Model, Node
from ._table import LOWERINGS
from ._tracing import trace


def static_reads(node: Node) -> list[str]:
    """The tensors whose values a trace of it needs."""
    return [*map(node.input, LOWERINGS[node.op].static), *(name for name, _ in node.guards)]


def key_of(x: np.ndarray | None) -> Any:
    return None if x is None else (x.dtype, x.shape, x.tobytes())


class Part:
    """It reads the tensors that are `ready`, and is traced for each set of their shapes and of the `known` values."""

    def __init__(
        self, model: Model, nodes: list[Node], ready: set[str], outputs: Sequence[str], values: Any = ()
    ) -> None:
        """`values` are further tensors that are given, and known."""
        self.model, self.nodes, self.outputs = model, nodes, list(outputs)
        self.reads = dict.fromkeys(name for node in nodes for name in node.reads) | dict.fromkeys(outputs)
        static = {name for node in nodes for name in static_reads(node)}
        self.known = [name for name in self.reads if name in values or (name in ready and name in static)]
        self.inputs = [name for name in self.reads if name in ready and name not in static]
        self.program = Jitted(self._trace)

    def _trace(self, *inputs: Any, known: Sequence[Any] = ()) -> list[Any]:
        given = dict(zip(self.inputs, inputs, strict=True))
        for name, key in zip(self.known, known, strict=True):
            given[name] = key and np.frombuffer(key[2], key[0]).reshape(key[1]).copy()
        return trace(self.model, self.nodes, given, self.outputs)

    def __call__(self, values: dict[str, Any]) -> list[Any]:
        known = {"known": [key_of(values[name]) for name in self.known]} if self.known else {}
        results = self.program(*[values[name] for name in self.inputs], **known)
        return [x if x is None else np.asarray(x) for x in results]


def pass_on(parts: Sequence[Part], data: set[str], wanted: Sequence[str] = ()) -> None:
    """Add to each part's outputs the data that it makes and a later part reads, so that no node runs twice."""
    later = set(wanted)
    for part in reversed(parts):
        made = (name for node in part.nodes for name in node.outputs if name in data and name in later)
        part.outputs += [name for name in made if name not in part.outputs]
        later.update(part.reads)
