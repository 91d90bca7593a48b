"""Which operators go into the program, and which run in its pauses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from .._graph.pauses import stages
from ._model import Model, Op, Value
from ._simplifying import ATTENTION
from ._tracing import can_fold, is_lowered

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
GROWING = "a size in it changes from call to call"
_SCATTERS = ("index_put", "_unsafe_index_put", "scatter", "scatter_add", "slice_scatter", "select_scatter")


def _constants(model: Model, parameters: Collection[Value]) -> set[Value]:
    found = {*parameters, *(value for op in model.ops for value in op.reads if value.constant is not None)}
    for op in model.ops:
        if can_fold(op) and found.issuperset(op.reads):
            found.update(op.writes)
    return found


def growing_symbols(model: Model, parameters: Collection[Value]) -> frozenset[Any]:
    """The sizes that a program is not traced again for, such as a cache's length or a position.

    No product with a weight has them. If the graph extends no cache, they are also in the shape of no input.
    """
    weights = set(parameters)
    for op in model.ops:
        if op.reads and weights.issuperset(op.reads):
            weights.update(op.writes)
    heavy = [op for op in model.ops if op.name in PRODUCTS and weights.intersection(op.reads)]
    light = frozenset(model.bound).difference(*(op.symbols for op in heavy))
    for op in model.ops:
        if op.name == "cat" and any(not x.maker and x.layout and x.layout.symbols & light for x in op.reads):
            return light
    shapes = (x.layout.symbols for x in model.inputs if type(x) is Value and x.layout)
    return light.difference(*shapes) if heavy else frozenset()


def reasons(model: Model, parameters: Collection[Value], growing: frozenset[Any]) -> dict[Op, str]:
    """The operators that cannot go into the program, and why."""
    constants, found = _constants(model, parameters), dict[Op, str]()
    for op in model.ops:
        if not is_lowered(op) and not (op.writes and constants.issuperset(op.writes)):
            found[op] = "it draws from PyTorch's random numbers" if op.is_random else "zenjit has no such operator"
        elif not op.writes or not all(value.layout for value in op.reads + op.writes):
            found[op] = "it takes or gives something other than dense, real CPU tensors"
        elif not op.symbols <= model.bound.keys():
            found[op] = "a size in it depends on data"
        elif op.symbols & growing:
            found[op] = GROWING
        if op in found or not constants.issuperset(op.reads):
            constants.difference_update(op.writes)
    return found | dict.fromkeys(_between_pauses(model, found), GROWING)


def _readers(model: Model) -> dict[Value, list[Op]]:
    readers = defaultdict[Value, list[Op]](list)
    for op in model.ops:
        for value in op.reads:
            readers[value].append(op)
    return readers


def _between_pauses(model: Model, why: dict[Op, str]) -> list[Op]:
    """Light operators that only lead from growing ones to others, as in making a mask. Each would split a pause."""
    growing, readers = {op for op in why if why[op] == GROWING}, _readers(model)
    leading, outputs = set(growing), set(model.outputs)
    for op in reversed(model.ops):
        is_light = op not in why and op.name not in (*PRODUCTS, ATTENTION, "copy_")
        if is_light and all(value not in outputs and leading.issuperset(readers[value]) for value in op.writes):
            leading.add(op)
    for op in model.ops:
        if op in leading and any(value.maker in growing for value in op.reads):
            growing.add(op)
    return [op for op in growing if op not in why]


def in_stages(model: Model, paused: Collection[Op]) -> list[list[Op]]:
    """Operators that may have an effect keep their order, and inputs are written back last."""
    needs: dict[Op, list[Op]] = {op: [value.maker for value in op.reads if value.maker] for op in model.ops}
    writes, others = [op for op in model.ops if op.name == "copy_"], [op for op in model.ops if op.name != "copy_"]
    for first, second in pairwise([*(op for op in others if op in paused and not can_fold(op)), *writes]):
        needs[second].append(first)
    for op in writes[:1]:
        needs[op] += others
    return stages(others + writes, needs.__getitem__, paused.__contains__)


def scatters_in_place(model: Model) -> set[Op]:
    """Those whose result replaces an input that nothing else reads, as a cache of fixed size is filled."""
    readers, found = _readers(model), set()
    for op in model.ops:
        maker = op.reads[1].maker if op.name == "copy_" else None
        if maker and maker.name in _SCATTERS and maker.arguments[0] is op.reads[0] and len(readers[op.reads[0]]) == 2:
            found.add(maker)
    return found
