"""The work of one call of a `jit` function. It runs step by step, since values such as ids decide what is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._custom.tasks import Body
from ..._graph.jitted import Jitted
from ..._graph.nodes import Node
from ..._graph.pauses import reader_of
from ..._graph.views import Buffer, View
from ..._tensors.arguments import read
from ...dispatch.runtime import pool
from .traffic import distinct_bytes, keys_used, named

Values = list[Any]  # a node's inputs, as arrays


def _places(node: Node, first: int, *descriptions: Any) -> list[tuple[range, tuple[int, ...]]]:
    """The places among the inputs, and the shape, of each of the tensors that follow one another from `first`."""
    rest, found = iter(node.inputs[first:]), []
    for description in descriptions:
        shape = read("", description, rest).shape
        end = len(node.inputs) - rest.__length_hint__()  # type: ignore[attr-defined]
        found.append((range(first, end), shape))
        first = end
    return found


def _lookup(first: int) -> Callable[[Node, Values], dict[int, float]]:
    def shares(node: Node, values: Values) -> dict[int, float]:
        ((places, shape),) = _places(node, first, node["layout"])
        return dict.fromkeys(places, named(values[0], shape[0]))

    return shares


def _experts(node: Node, values: Values) -> dict[int, float]:
    _, (gate_up, shape), (down, _) = _places(node, 4, *node["forms"])
    return dict.fromkeys([2, 3, *gate_up, *down], named(values[0], shape[0]))


def _groups(node: Node, values: Values) -> dict[int, float]:
    _, (weights, _) = _places(node, 2, *node.static[:2])
    return dict.fromkeys([1, *weights], np.count_nonzero(values[0]) / max(values[0].size, 1))


def _attention(node: Node, values: Values) -> dict[int, float]:
    share = keys_used(values[0].shape[-2], node.plan().shown[1][0][-2], values[4], node["window"])
    return dict.fromkeys([1, 2, *range(5, len(values))], share)


def _picked(count: int, values: Values) -> dict[int, float]:
    return {0: min(1, count * values[0].itemsize / max(distinct_bytes(values[0]), 1))}


# By operator: for each input that is not moved whole, the part that is.
_SHARES: dict[str, Callable[[Node, Values], dict[int, float]]] = {
    "embedding": _lookup(1),
    "embedding_bag": _lookup(3),
    "fused_moe": _experts,
    "group_matmul": _groups,
    "attention": _attention,
    "gather": lambda node, values: _picked(node.results[0].size, values),
    "scatter": lambda node, values: _picked(values[1].size, values),
}


def _touched(node: Node, values: Values) -> Iterator[tuple[View, bool, float]]:
    """Each view, whether it is written, and the part that is moved."""
    if any(isinstance(part, Body) for part in node.static):  # a user's kernel, which ends with a table of its numbers
        yield from ((view, False, 1.0) for view in node.reads[:-1])
        return
    name = node.operator.name
    shares = _SHARES[name](node, values) if name in _SHARES else {}
    yield from ((view, True, 1.0) for view in node.results)
    for i, view in enumerate(node.inputs):
        if view and i in node.operator.updates:
            yield view, True, shares.get(i, 1.0)
        if view and (name != "scatter" or i or node["op"]):  # an assignment does not read its target
            yield view, False, shares.get(i, 1.0)


def work_of(function: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[float, list[int]]:
    """The bytes that it reads and writes of its arguments, constants and results, and each step's operations."""
    compiled, arrays, packs = function._compiled_for(*args, **kwargs)
    arrays += [*(np.empty(*result) for result in compiled.results), *packs]
    workspace = pool.large_workspace(compiled.program.workspace_bytes)

    def whole(buffer: Buffer) -> Any:
        return buffer.array if buffer.argument is None else arrays[buffer.argument]

    def array(view: View) -> np.ndarray:
        return reader_of(compiled.program, view)(workspace, arrays)

    moved: dict[tuple[Buffer, bool], dict[View, float]] = defaultdict(dict)  # by whether it is written
    flops = []
    for n, (node, step) in enumerate(zip(compiled.nodes, compiled.program.steps, strict=True)):
        values = [view and array(view) for view in node.inputs]
        for view, written, share in _touched(node, values):
            if not view.buffer.is_temporary:
                amounts, size = moved[view.buffer, written], distinct_bytes(array(view))
                amounts[view] = min(amounts.get(view, 0) + share * size, size)
        flops.append(step.plan.count_flops(values) if step.plan.count_flops else step.plan.flops)
        compiled._runner.run_step(n, workspace, *arrays)
    return sum(min(sum(views.values()), distinct_bytes(whole(buffer))) for (buffer, _), views in moved.items()), flops
