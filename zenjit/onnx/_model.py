"""A model's nodes and constants, as they are loaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

FLOATS = frozenset(map(np.dtype, ("float16", "bfloat16", "float32", "float64")))
FAULTS = (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError)  # what shapes and values can cause
Shape = tuple[int | str | None, ...]


def numpy_type(onnx_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type))


@dataclass(eq=False)
class Node:
    """An operator applied to named tensors. An empty name is an optional input or output that is left out."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # how errors name it
    opset: int = 0
    guards: tuple[tuple[str, bool], ...] = ()  # inside an If: each condition, and the value under which it runs
    run: Callable[..., Any] = field(init=False, repr=False)  # from its inputs to its outputs; see `_preparing`

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(name for name, _ in self.guards)]

    def failure(self, error: Exception) -> ValueError:
        return ValueError(f"{self.label}: {error}")

    def __str__(self) -> str:
        return self.label


@dataclass
class Model:
    """`nodes` are in an order that can run. `types` and `shapes` hold only what is known before a run."""

    nodes: list[Node]
    constants: dict[str, Any]
    inputs: list[str]
    outputs: list[str]
    types: dict[str, np.dtype] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    generators: dict[str, np.random.Generator] = field(default_factory=dict)  # of each random node's hidden input
    metadata: Any = None

    def unused_name(self) -> str:
        names = [*self.constants, *self.inputs, *(name for node in self.nodes for name in node.outputs)]
        return max(names, key=len, default="") + "'"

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

    def needed_for(self, outputs: Any, known: Any = ()) -> list[Node]:
        """The nodes that these tensors depend on, in order, short of the tensors that are `known`."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name and name in needed and name not in known for name in node.outputs):
                needed.update(node.reads)
                nodes.append(node)
        return nodes[::-1]
