"""A model's nodes and constants, in the form that the rewrites work on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FLOATS = frozenset(map(np.dtype, ("float16", "bfloat16", "float32", "float64")))
Shape = tuple[int | str | None, ...]


@dataclass(eq=False)
class Node:
    """An operator applied to named tensors. An empty name is an optional input or output that is left out."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # how errors name it
    opset: int = 0
    run: Callable[..., Any] | None = None  # for an operator that only a rewrite makes
    # Nodes that run as this one's post-ops, in order. Their inputs leave out the value handed down the chain.
    followers: list[Node] = field(default_factory=list)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def reads(self) -> list[str]:
        return [name for node in (self, *self.followers) for name in node.inputs]

    def become(self, op: str, inputs: list[str], run: Callable[..., Any] | None = None, **attrs: Any) -> None:
        """Compute the same outputs in another way."""
        self.op, self.inputs, self.run, self.attrs = op, inputs, run, attrs


@dataclass
class Graph:
    """`nodes` are in an order that can run. `types` and `shapes` hold only what is known before a run."""

    nodes: list[Node]
    constants: dict[str, Any]
    inputs: list[str]
    outputs: list[str]
    types: dict[str, np.dtype] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set)
    _inserted: dict[Node, list[Node]] = field(default_factory=dict)  # by the node that they go before

    def __post_init__(self) -> None:
        self._names = {*self.constants, *self.inputs, *(name for node in self.nodes for name in node.outputs)}

    def new_name(self) -> str:
        name = f"tensor {len(self._names)}"
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def constant(self, value: Any) -> str:
        name = self.new_name()
        self.constants[name] = value
        return name

    def insert(self, before: Node, op: str, inputs: list[str], run: Any = None, **attrs: Any) -> str:
        """Add a node, and return the name of its output. It takes its place in `nodes` at the next `prune`."""
        node = Node(op, inputs, [self.new_name()], attrs, before.label, before.opset, run)
        self._inserted.setdefault(before, []).append(node)
        return node.outputs[0]

    def rank(self, name: str) -> int | None:
        if name in self.constants:
            return self.constants[name].ndim
        return len(self.shapes[name]) if name in self.shapes else None

    def type_name(self, name: str) -> str:
        return self.types[name].name if name in self.types else ""

    def is_fixed(self, *names: str) -> bool:
        """Whether each of them is a constant, or left out."""
        return all(not name or name in self.constants for name in names)

    def number(self, name: str) -> float | None:
        """The value of a constant scalar."""
        value = self.constants.get(name)
        return float(value) if isinstance(value, np.ndarray) and not value.ndim else None

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.reads)])

    def prune(self) -> None:
        """Bypass Identity nodes, and drop the nodes and constants that no output depends on."""
        self.nodes = [part for node in self.nodes for part in (*self._inserted.pop(node, ()), node)]
        same: dict[str, str] = {}
        for node in self.nodes:
            node.inputs = [same.get(name, name) for name in node.inputs]
            if node.op == "Identity":
                same[node.outputs[0]] = node.inputs[0]
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in needed}


# A pattern is a name, which binds any tensor; a float, which matches a constant scalar; or (op, *input patterns),
# where "Op=name" also binds the node.
Pattern = str | float | tuple[Any, ...]
_COMMUTATIVE = ("Add", "Mul")
# How far off, relatively, an exporter may write a constant that the type cannot hold, such as sqrt(2).
_CLOSE = {"float32": 2e-7, "float64": 4e-16}


class Matcher:
    """Finds patterns. A rewrite changes only the node at the root, so the others stay right for their other readers."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers = graph, graph.producers()

    def __call__(self, name: str, *patterns: Pattern) -> dict[str, Any] | None:
        """What the first pattern that fits this tensor binds."""
        return next((found for pattern in patterns for found in self._fits(name, pattern, {})), None)

    def _fits(self, name: str, pattern: Pattern, bound: dict[str, Any]) -> list[dict[str, Any]]:
        if isinstance(pattern, str):
            return [bound | {pattern: name}] if bound.get(pattern, name) == name else []
        if isinstance(pattern, float):
            value = self.graph.number(name)
            if value is None:
                return []
            dtype = self.graph.constants[name].dtype
            rounded = float(dtype.type(pattern))
            slack = 0 if (2 * pattern).is_integer() else _CLOSE.get(dtype.name, 0)
            return [bound] if value == rounded or abs(value - pattern) <= slack * abs(pattern) else []
        (op, _, key), node = pattern[0].partition("="), self.producers.get(name)
        if node is None or node.op != op or node.outputs[0] != name or len(node.inputs) < len(pattern) - 1:
            return []
        if bound.get(key, node) is not node:
            return []
        results = []
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (op in _COMMUTATIVE)]:
            found = [bound | {key: node} if key else bound]
            for operand, part in zip(inputs, pattern[1:], strict=False):
                found = [more for so_far in found for more in self._fits(operand, part, so_far)]
            results += found
        return results
