"""From nodes to Python calls, and the loop that runs them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _codes
from ._graph import Graph, Node
from ._steps import channels_last
from ._table import LOWERINGS

_FAULTS = (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError)  # what shapes and values can cause


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _alone(node: Node) -> Callable[..., Any]:
    run: Any = node.run or LOWERINGS[node.op].run
    facts = {"opset": node.opset, "outputs": len(node.outputs)}
    keywords = node.attrs | {name: fact for name, fact in facts.items() if name in _parameters(run)}
    return functools.partial(run, **keywords) if keywords else run


def _link(graph: Graph, node: Node, arrange: Callable[[Any], Any], start: int) -> Any:
    """A follower's post-ops; or, if its operands come only at run time, a function of the inputs that gives them."""
    step: Any = _codes.quantize_step if node.op == "QuantizeLinear" else LOWERINGS[node.op].step
    if graph.is_fixed(*node.inputs):
        operands = (arrange(graph.constants.get(name)) for name in node.inputs)
        return step(*(x if x is None else x.copy() for x in operands), **node.attrs)
    stop = start + len(node.inputs)
    return lambda inputs: step(*map(arrange, inputs[start:stop]), **node.attrs)


def bind(graph: Graph, node: Node) -> Callable[..., Any]:
    """The node as a function of its `reads`."""
    head, count = _alone(node), len(node.inputs)
    if not node.followers:
        return head
    arrange = channels_last if node.op == "Conv" else lambda operand: operand
    links, separate, start = [], [], count
    for follower in node.followers:
        links.append(_link(graph, follower, arrange, start))
        separate.append((_alone(follower), slice(start, start := start + len(follower.inputs))))
    fixed = None if any(map(callable, links)) else [step for link in links for step in link]

    def run(*inputs: Any) -> Any:
        try:
            steps = fixed or [step for link in links for step in (link(inputs) if callable(link) else link)]
            return head(*inputs[:count], post_ops=steps)
        except ValueError:  # an operand may be larger than the product, which no post-op allows
            value = head(*inputs[:count])
        for follower, operands in separate:
            value = np.asarray(follower(value, *inputs[operands]))
        return value

    return run


def failure(node: Node, error: Exception) -> ValueError:
    return ValueError(f"{node.label}: {error}")


def evaluate(graph: Graph, node: Node) -> dict[str, Any]:
    """The outputs of a node whose inputs are constants."""
    with np.errstate(all="ignore"):
        try:
            results = bind(graph, node)(*(graph.constants.get(name) for name in node.reads))
        except _FAULTS as error:
            raise failure(node, error) from error
    results = map(_as_value, results if type(results) is tuple else (results,))
    return {name: result for name, result in zip(node.outputs, results, strict=False) if name}


def _as_value(result: Any) -> Any:
    return np.asarray(result) if isinstance(result, np.generic) else result


class Program:
    """The calls that give some of a graph's outputs. A tensor is dropped after its last reader."""

    def __init__(self, graph: Graph, calls: dict[Node, Callable[..., Any]], outputs: Sequence[str]) -> None:
        slots = {name: slot for slot, name in enumerate(["", *graph.inputs])}
        needed = set(outputs)
        self.calls: list[Any] = []  # a function, the slots that it reads, writes and frees, and its node
        slot = lambda name: slots.setdefault(name, len(slots))  # noqa: E731
        for node in reversed(graph.nodes):
            if needed.intersection(filter(None, node.outputs)):
                writes = [name or None for name in node.outputs]  # a result that is left out gets a slot of its own
                dead = {name for name in (*filter(None, node.reads), *writes) if name not in graph.constants} - needed
                needed.update(filter(None, node.reads))
                self.calls.append((calls[node], *([*map(slot, names)] for names in (node.reads, writes, dead)), node))
        self.calls.reverse()
        self.outputs = [slot(name) for name in outputs]
        self.start: list[Any] = [graph.constants.get(name) for name in slots]

    def __call__(self, feeds: list[np.ndarray]) -> list[np.ndarray]:
        """`feeds` are in the order of the graph's inputs."""
        values = self.start.copy()
        values[1 : 1 + len(feeds)] = feeds
        with np.errstate(all="ignore"):
            try:
                for call, reads, writes, dead, node in self.calls:  # noqa: B007
                    result = call(*[values[slot] for slot in reads])
                    if type(result) is np.ndarray:
                        values[writes[0]] = result
                    else:
                        self._store(values, writes, result)
                    del result
                    for slot in dead:
                        values[slot] = None
            except _FAULTS as error:
                raise failure(node, error) from error
        return [values[slot] for slot in self.outputs]

    @staticmethod
    def _store(values: list[Any], writes: list[int], result: Any) -> None:
        for slot, part in zip(writes, result if type(result) is tuple else (result,), strict=False):
            values[slot] = _as_value(part)
