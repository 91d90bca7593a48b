"""Running a graph with NumPy in place of its formulas' kernels, so that thousands of graphs need no compiler."""

import numpy as np

from tests.support import ACTIVATIONS, f64
from zenjit._graph import passes
from zenjit._graph.compiled import _as_result
from zenjit._graph.constants import Constants
from zenjit._graph.formulas import FORMULA
from zenjit._graph.nodes import Graph
from zenjit._graph.traced import Traced
from zenjit._graph.views import Buffer, View
from zenjit.dispatch.program import programs
from zenjit.kernels.formulas.expression import REDUCTIONS

_POST_OPS = {name: lambda x, step=step: step(f64(x)) for name, step in ACTIVATIONS.items()}


def _term(term, values, shape, reduced):
    if term.op == "cast":
        return values[0]
    if term.op in REDUCTIONS:
        x = np.broadcast_to(values[0], shape)
        if not term.op.startswith("arg"):
            return getattr(np, term.op)(x, reduced, keepdims=True)
        last = np.moveaxis(x, reduced, range(-len(reduced), 0))
        places = getattr(np, term.op)(
            last.reshape(*last.shape[: x.ndim - len(reduced)], np.prod([shape[a] for a in reduced], dtype=int)), -1
        )
        return np.expand_dims(places, reduced)
    if term.op[-2:] in ("_0", "_1"):
        return getattr(np, term.op[:-2])(*values)[int(term.op[-1])]
    return (getattr(np, term.op, None) or _POST_OPS[term.op])(*values)


def _evaluate(node, array):
    for result in node.results:
        whole = result.broadcast_to(node["shape"], "")
        assert all(view.same_elements(whole) or not np.shares_memory(array(view), array(result)) for view in node.reads)
    inputs, values = iter(node.inputs), []
    for term in node["formula"].terms:
        if term.op == "input":
            value = array(next(inputs))
            assert (value.dtype, value.shape) == (term.dtype, node["shape"])
        else:
            value = _term(term, [values[n] for n in term.operands], node["shape"], node["reduced"])
        values.append(np.array(value).astype(term.dtype))
    for n, result in zip(node["formula"].outputs, node.results, strict=True):
        assert result.dtype == values[n].dtype
        array(result)[...] = values[n][(*map(slice, result.shape), ...)]


def traced_arguments(graph, arguments, memory):
    """Those that are views of one array share a buffer, whose bytes go into `memory`."""
    buffers, traced = {}, []
    for n, given in enumerate(arguments):
        x = np.asarray(given)
        owner = x if x.base is None else x.base
        buffer = buffers.setdefault(id(owner), Buffer(argument=n))
        memory[buffer] = owner, owner.reshape(-1).view(np.uint8)
        offset = x.ctypes.data - owner.ctypes.data if x.size else 0
        traced.append(Traced(graph, View(buffer, x.dtype.name, x.shape, x.strides, offset), given is not x))
    return traced


def interpret(function, *arguments):
    """Like `jit(function)(*arguments)`, for a function that returns a tuple."""
    graph, memory = Graph(Constants()), {}
    results = [_as_result(graph, value) for value in function(*traced_arguments(graph, arguments, memory))]
    passes.optimize(graph)

    def bytes_of(buffer):
        if buffer not in memory:
            values = buffer.constant.frozen().ravel("K") if buffer.constant else np.full(buffer.nbytes, 0xFF, np.uint8)
            memory[buffer] = None, values.view(np.uint8)
        return memory[buffer][1]

    def array(view):
        if not view.size:
            return np.empty(view.shape, view.dtype)
        return np.ndarray(view.shape, view.dtype, bytes_of(view.buffer), view.offset, view.strides)

    for node in graph:
        if node.operator is FORMULA:
            with np.errstate(all="ignore"):
                _evaluate(node, array)
        else:
            views = (*node.inputs, *node.results)
            places = [view and (programs.Buffer(array=bytes_of(view.buffer)), view.offset) for view in views]
            programs.Program([programs.Step(node.plan(), places)]).run()
    return tuple(array(x._view)[() if x._is_scalar else ...] for x in results)
