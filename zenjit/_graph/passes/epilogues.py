"""Moving the elementwise work that follows an operator into its epilogue."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._chains import Quantizing
from ..._checks import compute_type
from ...dispatch.program.operands import replace
from ...kernels.formulas.expression import Formula, Term
from ...kernels.formulas.steps import as_step
from ...kernels.post_ops import Step
from ...kernels.quant.codes import SMALL_INTEGERS
from ...kernels.simd import FLOAT8, FLOATS
from ..formulas import FORMULA, add_copy
from ..nodes import Graph, Node, is_written, producer
from ..views import View, fresh, rebased
from .copies import can_write
from .matching import operation
from .products import PRODUCTS, has_short_rows, unbroadcast, values_of, weight_of
from .rewriting import readers_moved, swap

_WITH_BIAS = (*PRODUCTS, "conv1d", "conv2d", "conv_transpose2d")
_WITH_STEPS = (*_WITH_BIAS, "gated_mlp", "fused_moe", "batch_norm", "group_norm")
_MAX_NODES, _MAX_OPERANDS = 32, 12  # an epilogue is unrolled, and keeps each operand's address in a register
_LEAST_COLUMNS = 8  # an epilogue takes a row at a time, so shorter ones would leave its vectors part empty


class Addition(NamedTuple):
    """Steps that do the work of some nodes. Views have the shape of the operator's result."""

    nodes: Sequence[Node]
    steps: tuple[Step, ...]
    operands: Sequence[View]
    result: View


def aligned(value: View, read: View, other: View) -> View | None:
    """A node reads all of `value`'s buffer as `read`. This is another of its views, with the axes of `value`."""
    if read.dtype != value.dtype or not read.is_whole:
        return None
    return other if read.same_elements(value) else rebased(value, read, other)


def _holds(compute: str, dtype: str) -> bool:
    """Whether an epilogue, which loads everything in one type, would keep such values."""
    narrow = ("bool", "float16", "bfloat16", "float32", *SMALL_INTEGERS)
    return dtype in narrow or (compute == "float64" and dtype in ("float64", "int32", "uint32"))


def _is_private(view: View, node: Node) -> bool:
    return view.buffer.is_temporary and producer(view) is node


def _followers(maker: Node) -> Iterator[tuple[Node, list[View], View]]:
    """In order, the elementwise nodes that continue from the result, with their inputs and result along its axes."""
    (result,), compute = maker.results, compute_type(maker.results[0].dtype)
    values, seen = {result.buffer: result}, set(result.buffer.readers)
    waiting = sorted((node.position, node) for node in seen)
    while waiting:
        node = heapq.heappop(waiting)[1]
        if node.operator is not FORMULA or node["reduced"] or len(node.results) > 1:
            return
        read = next(view for view in node.reads if view.buffer in values)
        views: list[Any] = [aligned(values[read.buffer], read, view) for view in (*node.reads, *node.results)]
        if not all(views):
            return
        *inputs, made = views
        for view in inputs:
            own = values.get(view.buffer)
            if not (own.same_elements(view) and own.dtype == view.dtype if own else _holds(compute, view.dtype)):
                return
        yield node, inputs, made
        if not _is_private(made, node):
            return
        values[made.buffer] = made
        for reader in made.buffer.readers.keys() - seen:
            seen.add(reader)
            heapq.heappush(waiting, (reader.position, reader))


def _formula(maker: Node, group: Sequence[tuple[Node, list[View], View]]) -> Addition:
    (result,) = maker.results
    terms, operands = [Term("input", result.dtype)], list[View]()
    places: dict[Any, int] = {result.buffer: 0}
    for node, inputs, made in group:
        formula, unread, own = node["formula"], iter(inputs), list[int]()
        for term in formula.terms:
            if term.op != "input":
                own.append(len(terms))
                terms.append(term._replace(operands=tuple(own[i] for i in term.operands)))
            elif (view := next(unread)).buffer in places:
                own.append(places[view.buffer])
            else:
                own.append(len(terms))
                terms.append(term)
                operands.append(view)
        places[made.buffer] = own[formula.outputs[0]]
    steps = (as_step(Formula(tuple(terms), (places[made.buffer],))),) if len(terms) > 1 else ()
    return Addition([node for node, _, _ in group], steps, operands, made)


def _formulas(graph: Graph, maker: Node, most: int = _MAX_NODES) -> Addition | None:
    """The longest run of followers from which only the last one's value gets out."""
    (result,) = maker.results
    group: list[tuple[Node, list[View], View]] = []
    best, unserved = 0, set(result.buffer.readers)
    read, room = [(maker, view) for view in maker.reads], _MAX_OPERANDS - sum(step.operands for step in maker["steps"])
    inner = {result.buffer}
    for node, inputs, made in _followers(maker):
        outer = [(node, view) for view in inputs if view.buffer not in inner]
        room -= len(outer)
        if room < 0 or len(group) == most or any(is_written(view, reader, node) for reader, view in read):
            break
        group.append((node, inputs, made))
        read += outer
        inner.add(made.buffer)
        unserved.discard(node)
        storable = made.dtype in FLOATS and compute_type(made.dtype) == compute_type(result.dtype)
        if not unserved and storable:
            best = len(group)
        unserved.update(made.buffer.readers)
    return _formula(maker, group[:best]) if best else None


def _batch_norm(graph: Graph, node: Node, compute: str) -> tuple[tuple[Step, ...], list[View]] | None:
    """The mean goes first, since folding a large one into the bias would lose digits."""
    x, parameters = node.reads[0], node.inputs[1:5]
    if not all(view.buffer.constant for view in parameters if view):
        return None
    shape = [-1, *[1] * (x.ndim - 1 - node["axis"] % x.ndim)]
    mean, var, weight, bias = (
        values_of(view).astype(np.float64).reshape(shape) if view else np.array(absent)
        for view, absent in zip(parameters, (0.0, 1.0, 1.0, -0.0), strict=True)
    )
    with np.errstate(all="ignore"):
        arrays = [array.astype(compute) for array in (-mean, weight / np.sqrt(var + node["eps"]), bias)]
    steps = Step("add", 1), Step("mul", 1), Step("add", 1)
    return (*steps, *node["steps"]), [*map(graph.constants.view, arrays), *filter(None, node.inputs[5:])]


def _as_steps(graph: Graph, node: Node, compute: str) -> tuple[tuple[Step, ...], list[View]] | None:
    """The work of one of zenjit's elementwise operators."""
    name = node.operator.name
    if name == "apply":
        return node["steps"], node.reads[1:]
    if name == "batch_norm":
        return _batch_norm(graph, node, compute)
    if name == "quantize" and len(node.inputs) == 3 and node["layout"].code in (*SMALL_INTEGERS, *FLOAT8):
        scale, zero = node.reads[1], node.inputs[2] or graph.constants.view(np.zeros((), np.int32))
        if scale.size == 1 and scale.dtype == "float32":
            return (Step(Quantizing(node["layout"].code), 2),), [scale.view(()), zero.view(())]
    return None


def _operator(graph: Graph, maker: Node) -> Addition | None:
    (result,) = maker.results
    node, *others = result.buffer.readers
    if others or node.operator is FORMULA or result.dtype != compute_type(result.dtype):
        return None
    x, found = node.reads[0], _as_steps(graph, node, result.dtype)
    if not found or [view for view in node.reads if view.buffer is result.buffer] != [x]:
        return None
    operands: list[Any] = [view.broadcast_to(x.shape, "") for view in found[1]]
    views: list[Any] = [aligned(result, x, view) for view in (*operands, node.results[0])]
    if not all(views) or compute_type(views[-1].dtype) != result.dtype:
        return None
    if any(is_written(view, maker, node) for view in maker.reads):
        return None
    return Addition([node], found[0], views[:-1], views[-1])


def _absorb(graph: Graph, maker: Node, addition: Addition, as_bias: bool = False) -> Node:
    """The operator moves to the place of the last node, where all operands are ready."""
    last, result = addition.nodes[-1], addition.result
    operands = [unbroadcast(view) for view in addition.operands]
    steps = maker["steps"] if as_bias else maker["steps"] + addition.steps
    inputs = [*operands, *maker.inputs[1:]] if as_bias else [*maker.inputs, *operands]
    static = maker.static_with(steps=steps, dtype=None if _quantizes(steps) else result.dtype)
    fused = replace(maker, static=static, inputs=inputs, results=[result], position=())
    for node in (maker, *addition.nodes):
        graph.remove(node)
    with graph.inserting(last):
        if can_write(fused):
            return graph.add(fused)
        fused.results = [fresh(result.shape, result.dtype)]
        graph.add(fused)
        if not _readers_follow(graph, result, fused.results[0]):
            add_copy(graph, fused.results[0], result)
    return fused


def _readers_follow(graph: Graph, old: View, new: View) -> bool:
    """Have a value's readers take it in the operator's own layout, unless one would lose its contiguous rows."""
    moved = readers_moved(old, new) if old.buffer.is_temporary and old.is_whole and not old.buffer.writers else None
    for before, after in (moved or {}).items():
        pairs = zip(before.reads, after.reads, strict=True)
        if before.operator is not FORMULA and any(a.is_contiguous(-1) > b.is_contiguous(-1) for a, b in pairs):
            return False
    swap(graph, moved or {})
    return bool(moved)


def _quantizes(steps: Sequence[Step]) -> bool:
    return bool(steps) and isinstance(steps[-1].formula, Quantizing)


def _is_open(node: Node) -> bool:
    """Whether its epilogue can take more."""
    (result,) = node.results
    if result.dtype not in FLOATS or _quantizes(node["steps"]) or not result.ndim or not result.size:
        return False
    by_vector = node.operator.name in PRODUCTS and not node["right"] and weight_of(node).ndim == 1
    if has_short_rows(result, 1 if by_vector else result.shape[-1], _LEAST_COLUMNS):
        return False
    return _is_private(result, node) and bool(result.buffer.readers)


def fuse_biases(graph: Graph) -> None:
    """A product that has only a bias can still join its siblings, or a gated MLP."""
    for node in graph:
        if node.operator.name not in _WITH_BIAS or node.inputs[0] or node["steps"] or not _is_open(node):
            continue
        dtype, readers = node.results[0].dtype, node.results[0].buffer.readers
        if [operation(reader) for reader in readers] != ["add"] or dtype != compute_type(dtype):
            continue
        addition = _formulas(graph, node, 1)
        if addition and addition.operands and math.prod(unbroadcast(addition.operands[0]).shape[:-1]) == 1:
            _absorb(graph, node, addition, as_bias=True)


def fuse(graph: Graph) -> None:
    for node in graph:
        while node.operator.name in _WITH_STEPS and _is_open(node):
            addition = _formulas(graph, node) or _operator(graph, node)
            if not addition or (not addition.steps and not addition.result.is_contiguous()):  # only copies
                break
            node = _absorb(graph, node, addition)
            if any(addition.result in reader.results for reader in node.results[0].buffer.readers):
                break  # it cannot write there itself, and would take in the copy that does so without end
