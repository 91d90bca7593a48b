"""What a model may hold: the check at load, and the same facts as a table for the docs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from ..kernels.simd import ELEMENTS
from ._model import Model, Node
from ._table import COUNT, LOWERINGS, Lowering

NEWEST_OPSET = 29  # a later one may change what an operator means


class UnsupportedModelError(ValueError):
    """A model holds something that zenjit cannot run. `reasons` has a line for each such node."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return "\n  ".join(["zenjit cannot run this model:", *self.reasons])


@cache
def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _foreign_types(model: Model, names: list[str]) -> list[str]:
    found = set(map(model.type_name, names)) - ELEMENTS.keys() - {""}
    return [f"type {name.replace('object', 'string')} is not supported" for name in sorted(found)]


def _misfits(lowering: Lowering, node: Node) -> Iterator[str]:
    """What a schema would find, for an operator that the `onnx` package has none for."""
    parameters = inspect.signature(lowering.run).parameters.values()
    inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(node.inputs) > len(inputs) and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        yield f"inputs after the first {len(inputs)} are not supported"
    # An input that may be left out is annotated as `Any`.
    needed = [
        i for i, p in enumerate(inputs) if p.default is p.empty and (p.annotation != "Any" or i >= len(node.inputs))
    ]
    yield from (f"input {i} is missing" for i in needed if not node.input(i))
    attributes = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    yield from (f"attribute {name} is missing" for name in attributes if name not in (*node.attrs, "outputs"))
    if not 0 < len(node.outputs) <= len(lowering.types):
        yield f"it has {len(node.outputs)} outputs"


def _reasons(model: Model, node: Node) -> Iterator[str]:
    if node.op not in LOWERINGS or node.op == COUNT:
        yield "the operator is not supported"
        return
    lowering = LOWERINGS[node.op]
    if node.opset < lowering.since:
        yield f"opset {node.opset} is not supported; it needs {lowering.since} or later"
        return
    yield from _foreign_types(model, node.inputs + node.outputs)
    # A lowering takes each attribute that it honours as a parameter.
    known = parameters_of(lowering.run)
    yield from (f"attribute {name} is not supported" for name in node.attrs if name not in known)
    yield from _misfits(lowering, node) if lowering.types else ()
    yield from (f"not supported: {form}" for form, found in lowering.refuses.items() if found(model, node))


def refuse_unsupported(model: Model, faults: list[str]) -> None:
    """Raise one error for these faults and for every node that cannot run."""
    for node in model.nodes:
        if reasons := "; ".join(_reasons(model, node)):
            faults.append(f"{node.label}: {reasons}")
    if not faults:  # a tensor that passes through no node
        faults = [
            f"tensor {name!r}: {why}" for name in model.inputs + model.outputs for why in _foreign_types(model, [name])
        ]
    if faults:
        raise UnsupportedModelError(list(dict.fromkeys(faults)))  # an If is a node for each output


def support_table() -> str:
    """The lowerings in Markdown. Operators with the same facts share a row."""
    rows: dict[tuple[str, int, str], list[str]] = {}
    for op, lowering in sorted(LOWERINGS.items()):
        if op == COUNT:
            continue
        rows.setdefault((lowering.engine, lowering.since, "; ".join(lowering.refuses)), []).append(op)
    lines = ["| Operators | Run as | From opset | Refused at load |", "|---|---|---|---|"]
    for (engine, since, refused), ops in sorted(rows.items(), key=lambda row: (row[0][0].lower(), row[1])):
        lines.append(f"| {', '.join(ops)} | {engine} | {since} | {refused} |")
    return "\n".join(lines)
