"""Operators that exporters write out as primitives, recognized again."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from . import _layers
from ._graph import FLOATS, Graph, Matcher, Node, Pattern


def _halved_product(factor: Pattern) -> list[Pattern]:
    """x * factor / 2, in each order."""
    return [("Mul", ("Mul", "x", factor), 0.5), ("Mul", ("Mul", "x", 0.5), factor), ("Mul", "x", ("Mul", factor, 0.5))]


_SQUARE = ("Pow", "x", 2.0), ("Mul", "x", "x")
_CUBE = ("Pow", "x", 3.0), *(("Mul", "x", square) for square in _SQUARE)
_GELU = [
    pattern
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))
    for pattern in _halved_product(("Add", ("Erf", scaled), 1.0))
]
_GELU_TANH = [
    pattern
    for cube in _CUBE
    for pattern in _halved_product(
        ("Add", ("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))), 1.0)
    )
]
_CENTERED = ("Sub", "x", ("ReduceMean=mean", "x"))  # each use must find the same mean
_LAYER_NORM = [
    ("Div", _CENTERED, ("Sqrt", ("Add", ("ReduceMean=variance", square), "epsilon")))
    for square in (("Pow", _CENTERED, 2.0), ("Mul", _CENTERED, _CENTERED))
]
_ROOT_MEAN_SQUARES = [("Sqrt", ("Add", ("ReduceMean=variance", square), "epsilon")) for square in _SQUARE]
_RMS_NORM = [
    pattern
    for root in _ROOT_MEAN_SQUARES
    for pattern in (("Div", "x", root), ("Mul", "x", ("Div", 1.0, root)), ("Mul", "x", ("Reciprocal", root)))
]
_SOFTMAX = ("Softmax=softmax", "scores")
# PyTorch writes the second, so that a fully masked row gives zeros.
_WEIGHTED_SUM = [("MatMul", _SOFTMAX, "v"), ("MatMul", ("Where", ("IsNaN", _SOFTMAX), "zero", _SOFTMAX), "v")]
_MAX_SCALE = 2.0**16  # a more extreme factor may be what keeps a product in range, so it stays where it is
_MAX_DEVIATIONS = 16  # a mean this far from zero costs four bits when it is folded into the bias


def _activation(graph: Graph, match: Matcher, node: Node) -> None:
    if found := match(node.outputs[0], *_GELU):
        node.become("Gelu", [found["x"]])
    elif found := match(node.outputs[0], *_GELU_TANH):
        node.become("Gelu", [found["x"]], approximate="tanh")
    elif found := match(node.outputs[0], ("Mul", "x", ("Sigmoid", "x"))):
        node.become("Swish", [found["x"]])


def _first_of_trailing_axes(graph: Graph, mean: Node) -> int | None:
    """Counted from the end, if a ReduceMean takes whole trailing axes and keeps them."""
    axes: Any = graph.constants.get(mean.input(1), mean.attrs.get("axes", ()))
    rank = graph.rank(mean.inputs[0]) or 0
    axes = sorted(axis - rank if axis >= 0 else axis for axis in np.ravel(axes).tolist())
    return axes[0] if axes and axes == list(range(-len(axes), 0)) and mean.attrs.get("keepdims", 1) else None


def _norm(graph: Graph, match: Matcher, node: Node) -> None:
    """The bare normalization first; its weight and bias join it when their nodes come."""
    for op, patterns in (("LayerNormalization", _LAYER_NORM), ("RMSNormalization", _RMS_NORM)):
        if found := match(node.outputs[0], *patterns):
            axes = {_first_of_trailing_axes(graph, found[key]) for key in ("mean", "variance") if key in found}
            epsilon = graph.number(found["epsilon"])
            if len(axes) == 1 and None not in axes and epsilon is not None and epsilon >= 0:
                node.become(op, [found["x"]], axis=axes.pop(), epsilon=epsilon)
                return
    for op, last, taken in (
        ("LayerNormalization", "Mul", 1),
        ("LayerNormalization", "Add", 2),
        ("RMSNormalization", "Mul", 1),
    ):
        if found := match(node.outputs[0], (last, (f"{op}=norm",), "operand")):
            norm, operand = found["norm"], graph.constants.get(found["operand"])
            if operand is not None and len(norm.inputs) <= taken and operand.ndim <= -norm.attrs.get("axis", -1):
                node.become(op, [*[*norm.inputs, ""][:taken], found["operand"]], **norm.attrs)


def _unscaled(graph: Graph, match: Matcher, name: str) -> tuple[str, float]:
    """The tensor before any constant factors and divisors, and the scale that they come to."""
    scale = 1.0
    while (node := match.producers.get(name)) and node.op in ("Mul", "Div"):
        swapped = node.op == "Mul" and graph.number(node.inputs[1]) is None
        tensor, constant = node.inputs[:: -1 if swapped else 1]
        if not (number := graph.number(constant)):
            break
        moved = scale * number if node.op == "Mul" else scale / number
        if not 1 / _MAX_SCALE <= abs(moved) <= _MAX_SCALE:
            break
        name, scale = tensor, moved
    return name, scale


def _is_zero(graph: Graph, name: str) -> bool:
    value = graph.constants.get(name)
    return value is not None and value.ndim <= 1 and value.size == 1 and not value.any()


def _attention(graph: Graph, match: Matcher, node: Node) -> None:
    found = match(node.outputs[0], *_WEIGHTED_SUM)
    if found and "zero" in found and not _is_zero(graph, found["zero"]):
        return
    if not found or node.attrs:
        return
    add = match.producers.get(found["scores"])
    choices = [add.inputs, add.inputs[::-1]] if add and add.op == "Add" else [[found["scores"]]]
    for scores, *mask in choices:
        scores, scale = _unscaled(graph, match, scores)
        product = match.producers.get(scores)
        if product and product.op == "MatMul" and not product.attrs:
            (q, q_scale), (keys, key_scale) = (_unscaled(graph, match, name) for name in product.inputs)
            how = {"scale": scale * q_scale * key_scale, "axis": found["softmax"].attrs.get("axis")}
            inputs = [q, keys, found["v"], *mask]
            node.become("FusedAttention", inputs, _layers.attention, nan_to_zero="zero" in found, **how)
            return


def _reshape(graph: Graph, match: Matcher, node: Node) -> None:
    """A shape that is put together from constants and the input's own sizes becomes a constant."""
    found = match(node.outputs[0], ("Reshape", "x", ("Concat=parts",)))
    if not found or node.attrs.get("allowzero"):
        return
    sizes: list[int] = []
    for part in found["parts"].inputs:
        own = match(part, ("Unsqueeze", ("Gather", ("Shape=shape", "x"), "axis")))
        if part in graph.constants:
            sizes += graph.constants[part].ravel().tolist()
        elif own and own["x"] == found["x"] and not own["shape"].attrs and graph.number(own["axis"]) == len(sizes):
            sizes.append(0)
        else:
            return
    node.inputs[1] = graph.constant(np.array(sizes, np.int64))


def _batch_norm(graph: Graph, match: Matcher, node: Node) -> None:
    """After a convolution it becomes a product and a sum, which can be post-ops."""
    if match(node.inputs[0], ("Conv=conv",)) and graph.is_fixed(*node.inputs[1:]):
        scale, bias, mean, var = (graph.constants[name].astype(np.float64) for name in node.inputs[1:])
        dtype = graph.types[node.outputs[0]]
        if dtype.itemsize >= 4 and scale.shape == bias.shape == mean.shape == var.shape:
            x = node.inputs[0]

            def constant(values: np.ndarray) -> str:
                return graph.constant(values.astype(dtype).reshape(-1, 1, 1))

            with np.errstate(all="ignore"):
                deviation = np.sqrt(var + node.attrs.get("epsilon", 1e-5))
                factor = scale / deviation
                if (abs(mean) < _MAX_DEVIATIONS * deviation).all():
                    bias -= mean * factor
                else:
                    x = graph.insert(node, "Sub", [x, constant(mean)])
                node.become("Add", [graph.insert(node, "Mul", [x, constant(factor)]), constant(bias)])


def _padding(graph: Graph, match: Matcher, node: Node) -> None:
    """A Pad with zeros, as models from TensorFlow have, becomes the convolution's own padding."""
    found = match(node.inputs[0], ("Pad=pad",))
    if not found or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return
    pad = found["pad"]
    pads = np.ravel(graph.constants.get(pad.input(1), pad.attrs.get("pads", ())))
    zeros = _is_zero(graph, pad.input(2)) if pad.input(2) else not pad.attrs.get("value")
    plain = zeros and pad.attrs.get("mode", "constant") == "constant" and not pad.input(3)
    if plain and len(pads) == 8 and (pads >= 0).all() and not pads[[0, 1, 4, 5]].any():
        own = 0 if node.attrs.pop("auto_pad", "") == "VALID" else node.attrs.get("pads", 0)
        node.inputs[0], node.attrs["pads"] = pad.inputs[0], (pads[[2, 3, 6, 7]] + own).tolist()


# In order: an earlier rule reads nodes that a later one would change.
_RULES = [
    (_activation, ("Mul",)),
    (_norm, ("Div", "Mul", "Add")),
    (_attention, ("MatMul",)),
    (_batch_norm, ("BatchNormalization",)),
    (_padding, ("Conv",)),
    (_reshape, ("Reshape",)),
]


def recognize(graph: Graph) -> None:
    for rule, ops in _RULES:
        match = Matcher(graph)
        for node in list(graph.nodes):
            if node.op in ops and (rule is _reshape or graph.types.get(node.outputs[0]) in FLOATS):
                rule(graph, match, node)
        graph.prune()
